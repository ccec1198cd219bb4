"""Keeping a model's small leaves in one flat array while a driver trains it.

Each leaf costs the optimizer a few kernels, whatever its size, and kernels are what take time to compile and to
call. Nobody sees the params or the optimizer's state between steps, so they can be laid out for speed.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import Stage
from gradx.core.grouping import split

# Above this, copying a leaf in and out at each step costs more than its own kernels do.
_SMALL_ENTRIES = 4096


class Packed(NamedTuple):
    """The leaves that stay apart, by position, and one flat array for each dtype."""

    apart: dict[int, Any]
    flat: list[Any]


@dataclass(frozen=True)
class Packing:
    """Which leaves of the params share an array. With no `groups`, packing changes nothing."""

    structure: Any = None
    shapes: tuple[tuple[int, ...], ...] = ()
    groups: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def of(cls, params: Any, tx: Stage, fewest: int) -> "Packing":
        """Packs each dtype that has at least `fewest` small leaves, if `tx` cannot tell the difference."""
        leaves, structure = jax.tree.flatten(params)
        by_dtype = defaultdict(list)
        for index, leaf in enumerate(leaves if tx.sees_only_entries else ()):
            if leaf.size <= _SMALL_ENTRIES and jnp.issubdtype(leaf.dtype, jnp.floating):
                by_dtype[leaf.dtype].append(index)
        groups = tuple(tuple(group) for group in by_dtype.values() if len(group) >= fewest)
        return cls(structure, tuple(leaf.shape for leaf in leaves), groups)

    def pack(self, tree: Any) -> Any:
        """`tree` is the params, or a slot like them in which `None` stands for leaves without state."""
        if not self.groups:
            return tree
        apart = dict(enumerate(self.structure.flatten_up_to(tree)))
        members = [[apart.pop(index) for index in group] for group in self.groups]
        return Packed(apart, [None if row[0] is None else jnp.concatenate(row, axis=None) for row in members])

    def unpack(self, packed: Any, count: Any = None) -> Any:
        """Undoes `pack`. A traced step `count` makes the result quicker to compile."""
        if not self.groups:
            return packed
        leaves = dict(packed.apart)
        for group, flat in zip(self.groups, packed.flat, strict=True):
            if flat is not None:
                leaves |= zip(group, split(flat, [self.shapes[index] for index in group], count), strict=True)
        return self.structure.unflatten(map(leaves.get, range(len(self.shapes))))

    def pack_carry(self, carry: Any, tx: Stage) -> Any:
        """Packs the params, and each slot that `tx` would have made like packed ones."""
        if not self.groups:
            return carry
        params = self.pack(carry.params)
        outline = jax.eval_shape(lambda params: tx.init(params), params)
        state = _map_packed(lambda _, slot: self.pack(slot), outline, carry.opt_state)
        return carry._replace(params=params, opt_state=state)

    def unpack_carry(self, carry: Any, count: Any = None) -> Any:
        """Undoes `pack_carry`."""
        return _map_packed(lambda packed, _: self.unpack(packed, count), carry, carry)


def _map_packed(function: Any, outline: Any, tree: Any) -> Any:
    """`tree`, with `function(packed, subtree)` wherever `outline` has a `Packed`."""

    def is_packed(node: Any) -> bool:
        return isinstance(node, Packed)

    return jax.tree.map(lambda a, b: function(a, b) if is_packed(a) else b, outline, tree, is_leaf=is_packed)
