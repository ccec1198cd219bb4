"""The one place that walks a params tree. Everything else works on flat lists of leaves."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from gradx.core.settings import has_settings, without_settings
from gradx.core.sharding import sharded_like
from gradx.core.types import Leaves

Path: TypeAlias = tuple[str, ...]


@functools.cache
def _is_box_type(kind: type) -> bool:
    # Flax wraps arrays in Linen's `Partitioned` and NNX's `Variable`, and `update` may see them without.
    return hasattr(kind, "replace_boxed") or hasattr(kind, "get_metadata")


def is_position(node: Any) -> bool:
    """Whether `node` stands for one leaf, though JAX would look inside it."""
    return node is None or _is_box_type(type(node))  # type: ignore[arg-type]


def unbox(node: Any) -> Any:
    """The value inside one of Flax's boxes, or `node` itself."""
    if node is not None and is_position(node):
        return next(iter(jax.tree.leaves(node)), None)
    return node


def _rebox(box: Any, value: Any) -> Any:
    if value is None or box is None or not is_position(box):
        return value
    return jax.tree.map(lambda _: value, box)


def _keep_axes(box: Any, axes: Sequence[int]) -> Any:
    """A box whose partitioning names cover only `axes`."""

    def pick(names: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(names[axis] if axis < len(names) else None for axis in axes)

    if hasattr(box, "get_metadata"):
        specs = {key: names for key, names in box.get_metadata().items() if key.endswith("_sharding")}
        return box.replace(**{key: pick(names) for key, names in specs.items() if isinstance(names, tuple)})
    return box.replace(names=pick(box.names)) if hasattr(box, "names") else None


def with_paths(tree: Any) -> list[tuple[Path, Any]]:
    """Each position of `tree`, with its path and its unboxed value."""
    return [
        (tuple(jax.tree_util.keystr((key,), simple=True) for key in keys), unbox(node))
        for keys, node in jax.tree.leaves_with_path(tree, is_leaf=is_position)
    ]


def show_paths(paths: Iterable[Path], most: int = 8) -> str:
    """A few paths, for an error."""
    names = [repr("/".join(path)) for path in paths]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


class Layout:
    """The positions of a tree's leaves, `None` leaves included."""

    def __init__(self, tree: Any) -> None:
        self.source = tree
        self._structure: Any
        self._nodes, self._structure = jax.tree.flatten(tree, is_leaf=is_position)
        self.leaves: Leaves = [unbox(node) for node in self._nodes]

    @functools.cached_property
    def paths(self) -> list[Path]:
        """Each leaf's keys, from the root."""
        return [path for path, _ in with_paths(self.source)]

    @functools.cached_property
    def settings(self) -> frozenset[int]:
        """The positions of floats that never move. They have slots like params, which stored states rely on."""
        if not has_settings(self.source, self.leaves):
            return frozenset()
        pairs = enumerate(zip(self.leaves, Layout(without_settings(self.source)).leaves, strict=True))
        return frozenset(index for index, (leaf, kept) in pairs if kept is not leaf)

    def but_settings(self, values: Leaves) -> Leaves:
        """`values`, with `None` for the settings. Adding even a zero would turn one into an array."""
        return [None if index in self.settings else value for index, value in enumerate(values)]

    def name(self, index: int) -> str:
        """One leaf's path, for an error."""
        return show_paths([self.paths[index]]) if self.paths[index] else "the root"

    def bare(self, leaves: Leaves) -> Any:
        """`leaves` as a tree of this shape, without boxes."""
        return self._structure.unflatten(leaves)

    def tree(self, leaves: Leaves) -> Any:
        """`leaves` as a tree of this shape, in this tree's boxes."""
        return self.bare(list(map(_rebox, self._nodes, leaves)))

    def slot(self, values: Leaves, axes: Sequence[Sequence[int] | None] | None = None) -> Any:
        """A new per-parameter slot. One that is not shaped like its param keeps the `axes` given, or no box."""
        nodes = []
        for index, (box, value) in enumerate(zip(self._nodes, values, strict=True)):
            if is_position(box) and box is not None and value is not None:
                if axes is not None and (kept := axes[index]) is not None:
                    box = _keep_axes(box, kept)
                elif getattr(value, "shape", None) != jnp.shape(self.leaves[index]):
                    box = None
            nodes.append(_rebox(box, sharded_like(value, self.leaves[index])))
        return self.bare(nodes)

    def _slot_nodes(self, slot: Any) -> list[Any]:
        try:
            return self._structure.flatten_up_to(slot)
        except ValueError as error:
            raise ValueError(
                "The optimizer's state was made for a tree of another structure. "
                f"Call init with the params that you pass to update. {str(error)[:300]}"
            ) from None

    def read(self, slot: Any) -> Leaves:
        """The values of a slot, one for each leaf."""
        return [unbox(node) for node in self._slot_nodes(slot)]

    def write(self, slot: Any, values: Leaves) -> Any:
        """`slot` with new values in its own boxes. Where a value is `None`, the old one stays."""
        pairs = zip(self._slot_nodes(slot), values, strict=True)
        return self.bare([old if new is None else _rebox(old, new) for old, new in pairs])

    def align(self, tree: Any, what: str) -> Leaves:
        """The leaves of a tree of this structure, in which `None` may stand for a whole subtree."""
        other = Layout(tree)
        if other._structure == self._structure:
            return other.leaves
        entries = with_paths(tree)
        exact = {path for path, _ in entries}
        covering = [(path, value) for path, value in entries if value is None or path in set(self.paths)]
        strays = exact - {path for path, _ in covering}
        return [value for _, value in self.spread(covering, what, strays=strays)]

    def spread(
        self,
        entries: Iterable[tuple[Path, Any]],
        what: str,
        wanted: Sequence[bool] | None = None,
        strays: Iterable[Path] = (),
    ) -> list[tuple[Path, Any]]:
        """For each leaf, the entry whose path is a prefix of its own. Only `wanted` leaves must have one."""
        table, paths = dict(entries), self.paths
        found = [next((p[:n] for n in range(len(p) + 1) if p[:n] in table), None) for p in paths]
        wanted = [leaf is not None for leaf in self.leaves] if wanted is None else wanted
        missing = [p for p, prefix, need in zip(paths, found, wanted, strict=True) if need and prefix is None]
        holes = {path for path, leaf in zip(paths, self.leaves, strict=True) if leaf is None}
        unused = table.keys() - set(found)
        extra = [p for p in (*strays, *unused) if not any(p[:n] in holes for n in range(len(p) + 1))]
        extra = sorted(path for path in extra if table.get(path, True) is not None)
        if missing or extra:
            faults = [f"nothing for {show_paths(missing)}"] * bool(missing)
            faults += [f"{show_paths(extra)}, which the params lack"] * bool(extra)
            raise ValueError(
                f"{what} must have the structure of the params, but has {', and '.join(faults)}."
            )
        return [((), None) if prefix is None else (prefix, table[prefix]) for prefix in found]

    def check_like(self, values: Leaves, owner: str, noun: str) -> None:
        """Raise if a value would change the shape of its leaf, or make a real one complex."""
        for index, (param, value) in enumerate(zip(self.leaves, values, strict=True)):
            if param is None or value is None:
                continue
            if jnp.shape(value) != jnp.shape(param):
                fault = f"has shape {jnp.shape(value)}, but its parameter has shape {jnp.shape(param)}"
            elif jnp.iscomplexobj(value) and not jnp.iscomplexobj(param):
                fault = "is complex, but its parameter is real"
            else:
                continue
            raise ValueError(
                f"{owner}: the {noun} at {self.name(index)} {fault}. Pass {noun}s made for these params."
            )
