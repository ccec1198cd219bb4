"""A pytree as named arrays and a JSON outline, from which it can be built again without the code that made it."""

import collections
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from gradx.drivers.leaves import host_array, is_key, leaf_name

_OUTLINE = "outline"
_PLAIN = {"builtins.list": list, "builtins.tuple": tuple}


def to_arrays(tree: Any, **notes: Any) -> dict[str, np.ndarray]:
    """Each leaf under "position path", and the outline, with any `notes` that JSON can hold, as bytes."""
    leaves = enumerate(jax.tree.leaves_with_path(tree))
    arrays = {f"{index} {leaf_name(path)}": host_array(leaf) for index, (path, leaf) in leaves}
    text = json.dumps({"tree": _outline(tree), "notes": notes})
    return arrays | {_OUTLINE: np.frombuffer(text.encode(), np.uint8)}


def named(arrays: Mapping[str, np.ndarray]) -> list[tuple[str, np.ndarray]]:
    """The path and the array of each leaf that `to_arrays` stored."""
    parts = ((*name.partition(" "), array) for name, array in arrays.items())
    return [(path, array) for position, _, path, array in parts if position.isdecimal()]


def notes_in(arrays: Mapping[str, np.ndarray]) -> dict[str, Any] | None:
    """None if they have no outline, as before format 3."""
    return json.loads(arrays[_OUTLINE].tobytes())["notes"] if _OUTLINE in arrays else None


def from_arrays(arrays: Mapping[str, np.ndarray], examples: Any) -> Any:
    """The tree again. A node of another library's class is made like one in `examples`, or else becomes a dict."""
    leaves: Iterator[Any] = iter(array for _, array in named(arrays))
    models = collections.defaultdict(list)
    for path, kind, keys, structure in _nodes(examples, ()):
        models[kind, tuple(map(str, keys))].append((path, structure))

    def build(outline: Any, path: tuple) -> Any:
        if outline is None:
            return None
        if "children" not in outline:
            return jax.random.wrap_key_data(next(leaves), impl=outline["key"]) if outline else next(leaves)
        kind, keys = outline["type"], outline["keys"]
        children = [build(child, (*path, key)) for key, child in zip(keys, outline["children"], strict=True)]
        if alike := models[kind, tuple(map(str, keys))]:
            return max(alike, key=lambda one: _shared_end(one[0], path))[1].unflatten(children)
        if kind in _PLAIN:
            return _PLAIN[kind](children)
        # Nothing is imported or called but a NamedTuple of a module that is loaded already.
        module, _, name = kind.rpartition(".")
        found: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if (
            isinstance(found, type)
            and issubclass(found, tuple)
            and list(getattr(found, "_fields", ())) == keys
        ):
            return tuple.__new__(found, children)
        return dict(zip(keys, children, strict=True))

    return build(json.loads(arrays[_OUTLINE].tobytes())["tree"], ())


def from_names(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Nested dicts, for arrays that have no outline."""
    tree: dict[str, Any] = {}
    for path, array in named(arrays):
        *parents, last = path.split("/")
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = array
    return tree


def _opened(node: Any) -> tuple[str, list[Any], list[Any], Any] | None:
    """The type, keys, children and structure of one level, or None for a leaf."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda inner: inner is not node)
    if pairs and not pairs[0][0]:
        return None
    keys = [
        path[0].key if type(getattr(path[0], "key", None)) is int else leaf_name(path) for path, _ in pairs
    ]
    return f"{type(node).__module__}.{type(node).__name__}", keys, [child for _, child in pairs], structure


def _outline(node: Any) -> Any:
    if node is None:
        return None
    if (opened := _opened(node)) is None:
        return {"key": str(jax.random.key_impl(node))} if is_key(node) else {}
    kind, keys, children, _ = opened
    return {"type": kind, "keys": keys, "children": list(map(_outline, children))}


def _nodes(node: Any, path: tuple) -> Iterator[tuple[tuple, str, list[Any], Any]]:
    if node is not None and (opened := _opened(node)):
        kind, keys, children, structure = opened
        yield path, kind, keys, structure
        for key, child in zip(keys, children, strict=True):
            yield from _nodes(child, (*path, key))


def _shared_end(first: tuple, second: tuple) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next((count for count, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
