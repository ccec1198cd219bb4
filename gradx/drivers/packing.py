"""Keeping a model's small leaves in one flat array while a driver trains it.

Each leaf costs the optimizer a few kernels, whatever its size, and kernels are what take time to compile and to
call. Nobody sees the params or the optimizer's state between steps, so they can be laid out for speed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import Stage, grouping

# Above this, copying a leaf in and out at each step costs more than its own kernels do.
_SMALL_ENTRIES = 4096


class Packed(NamedTuple):
    """The leaves that stay apart, by position, and one flat array for each dtype."""

    apart: dict[int, Any]
    flat: list[Any]


@dataclass(frozen=True)
class Packing:
    """Which leaves of the params share an array."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, params: Any, tx: Stage, fewest: int) -> "Packing | None":
        """Packs each dtype that has at least `fewest` small leaves, if `tx` cannot tell the difference."""
        leaves, structure = jax.tree.flatten(params)
        small = [
            x if x.size <= _SMALL_ENTRIES and jnp.issubdtype(x.dtype, jnp.floating) else None for x in leaves
        ]
        found = (
            grouping.groups(small, lambda _: ())
            if tx.pipeline.sees_only_entries() and not tx.traits.outermost
            else ()
        )
        groups = tuple(tuple(group) for group in found if len(group) >= fewest)
        return cls(structure, tuple(leaf.shape for leaf in leaves), groups) if groups else None

    def pack(self, tree: Any) -> Any:
        """`tree` is the params, or a slot like them in which `None` stands for leaves without state."""
        leaves, joined = self.structure.flatten_up_to(tree), set().union(*self.groups)
        return Packed(
            {i: x for i, x in enumerate(leaves) if i not in joined}, grouping.pack(leaves, self.groups)
        )

    def unpack(self, packed: Any, count: Any = None) -> Any:
        """Undoes `pack`. A traced step `count` makes the result quicker to compile."""
        leaves = grouping.unpack(packed.flat, self.groups, self.shapes, count)
        return self.structure.unflatten(packed.apart.get(index, leaf) for index, leaf in enumerate(leaves))

    def pack_state(self, state: Any, tx: Stage) -> Any:
        """Packs the params of a `TrainState`, and each slot that `tx` would have made like packed ones."""
        params = self.pack(state.weights.params)
        outline = jax.eval_shape(lambda params: tx.init(params), params)
        opt_state = _map_packed(lambda _, slot: self.pack(slot), outline, state.opt_state)
        return state._replace(weights=state.weights._replace(params=params), opt_state=opt_state)

    def unpack_state(self, state: Any, count: Any = None) -> Any:
        """Undoes `pack_state`."""
        return _map_packed(lambda packed, _: self.unpack(packed, count), state, state)


def _map_packed(function: Any, outline: Any, tree: Any) -> Any:
    """`tree`, with `function(packed, subtree)` wherever `outline` has a `Packed`."""

    def is_packed(node: Any) -> bool:
        return isinstance(node, Packed)

    return jax.tree.map(lambda a, b: function(a, b) if is_packed(a) else b, outline, tree, is_leaf=is_packed)
