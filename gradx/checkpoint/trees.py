"""The one encoder and decoder: a pytree as arrays and an outline, from which it is built again without its code.

In an outline, a node has a "type", "keys" and "children". A leaf is either a plain "value" or the number of an
"array", with its "dtype" and, for a random key, the "key" implementation.
"""

import collections
import json
import sys
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradx.drivers.leaves import Flat, host_array, is_key, leaf_name, matched_by_name

_PLAIN_NODES = {"builtins.list": list, "builtins.tuple": tuple}
_PLAIN_LEAVES = bool, int, float, str


class Encoded(NamedTuple):
    outline: Any
    arrays: list[np.ndarray]


class Mismatch(Exception):
    """Saved arrays do not fit a tree. `there` and `here` say what each has at `path`."""

    def __init__(self, path: str, there: str, here: str) -> None:
        super().__init__(f"{path!r} ({there} there, {here} here)")
        self.path, self.there, self.here = path, there, here


def encode(tree: Any) -> Encoded:
    """An array that is in several places of the tree is stored once."""
    leaves: dict[int, tuple[int, Any]] = {}

    def outline(node: Any) -> Any:
        if node is None:
            return None
        if type(node) in _PLAIN_LEAVES:
            return {"value": node}
        if opened := _opened(node):
            kind, keys, children, _ = opened
            return {"type": kind, "keys": keys, "children": list(map(outline, children))}
        number, _ = leaves.setdefault(id(node), (len(leaves), node))
        if is_key(node):
            return {"array": number, "dtype": "uint32", "key": str(jax.random.key_impl(node))}
        return {"array": number, "dtype": node.dtype.name}

    return Encoded(outline(tree), [host_array(leaf) for _, leaf in leaves.values()])


def decode(encoded: Encoded, examples: Any = None) -> Any:
    """The tree again. A node of another library's class is made like one in `examples`, or else becomes a dict."""
    models = collections.defaultdict(list)
    for path, kind, keys, structure in _nodes(examples, ()):
        models[kind, tuple(map(str, keys))].append((path, structure))

    def build(outline: Any, path: tuple) -> Any:
        if outline is None:
            return None
        if "value" in outline:
            return outline["value"]
        if "array" in outline:
            array = encoded.arrays[outline["array"]].view(jnp.dtype(outline["dtype"]))
            return jax.random.wrap_key_data(array, impl=outline["key"]) if "key" in outline else array
        kind, keys = outline["type"], outline["keys"]
        children = [build(child, (*path, key)) for key, child in zip(keys, outline["children"], strict=True)]
        if alike := models[kind, tuple(map(str, keys))]:
            return max(alike, key=lambda one: _shared_end(one[0], path))[1].unflatten(children)
        if kind in _PLAIN_NODES:
            return _PLAIN_NODES[kind](children)
        if named_tuple := _loaded_named_tuple(kind, keys):
            return tuple.__new__(named_tuple, children)
        return dict(zip(keys, children, strict=True))

    return build(encoded.outline, ())


def write(stream: IO[bytes], encoded: Encoded) -> None:
    """As an .npz file, whose first array is the outline. A type that NumPy lacks goes as unsigned integers."""
    arrays = (
        array if array.dtype.type.__module__ == "numpy" else array.view(f"u{array.itemsize}")
        for array in encoded.arrays
    )
    np.savez(stream, as_bytes(encoded.outline), *arrays)


def read(stream: IO[bytes]) -> Encoded:
    with np.load(stream) as stored:
        outline, *arrays = (stored[f"arr_{index}"] for index in range(len(stored)))
    return Encoded(from_bytes(outline), arrays)


def as_bytes(value: Any) -> np.ndarray:
    """What JSON can hold, as an array."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def from_bytes(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


def filled(like: Any, saved: Any, untrained: tuple[str, ...] = ()) -> Any:
    """A tree `like` this one, with the leaves that the tree `saved` has at the same paths."""
    theirs, ours = Flat(saved), Flat(like)
    if theirs.describe() == ours.describe():
        return ours.unflatten(theirs.flatten(saved))
    try:
        return matched_by_name(theirs.by_name(saved), like, untrained)
    except KeyError as error:
        (path,) = error.args
        raise Mismatch(path, _type_at(path, theirs), _type_at(path, ours)) from None


def _type_at(path: str, layout: Flat) -> str:
    leaf = dict(zip(layout.names, layout.shapes, strict=True)).get(path)
    return "nothing" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"


def _opened(node: Any) -> tuple[str, list[Any], list[Any], Any] | None:
    """The type, keys, children and structure of one level, or None for a leaf."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda inner: inner is not node)
    if pairs and not pairs[0][0]:
        return None
    keys = [
        path[0].key if type(getattr(path[0], "key", None)) is int else leaf_name(path) for path, _ in pairs
    ]
    return f"{type(node).__module__}.{type(node).__name__}", keys, [child for _, child in pairs], structure


def _loaded_named_tuple(kind: str, fields: list[Any]) -> Any:
    """Nothing that a folder names is imported or called, so the class must be in a module that is loaded already."""
    module, _, name = kind.rpartition(".")
    found: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    return found if is_tuple and list(getattr(found, "_fields", ())) == fields else None


def _nodes(node: Any, path: tuple) -> Iterator[tuple[tuple, str, list[Any], Any]]:
    if node is not None and (opened := _opened(node)):
        kind, keys, children, structure = opened
        yield path, kind, keys, structure
        for key, child in zip(keys, children, strict=True):
            yield from _nodes(child, (*path, key))


def _shared_end(first: tuple, second: tuple) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next((count for count, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
