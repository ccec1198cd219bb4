"""Keeping a model's small leaves in one flat array while a driver trains it.

Each leaf costs the optimizer a few kernels, whatever its size, and kernels are what take time to compile and to
call. Nobody sees the params or the optimizer's state between steps, so they can be laid out for speed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import Stage, grouping

# Above this, copying a leaf in and out at each step costs more than its own kernels do.
_SMALL_ENTRIES = 4096

Members = tuple[tuple[int, ...], ...]
"""For each of some arrays, the positions of the leaves that it holds."""


class Packed(NamedTuple):
    """The leaves that stay apart, by position, and one flat array for each dtype."""

    apart: dict[int, Any]
    flat: list[Any]


@dataclass(frozen=True)
class Packing:
    """Which leaves of the params share an array."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    groups: Members

    @classmethod
    def of(cls, params: Any, tx: Stage, fewest: int, largest: int = _SMALL_ENTRIES) -> "Packing | None":
        """Packs each dtype that has at least `fewest` leaves of up to `largest` entries, if `tx` cannot tell."""
        leaves, structure = jax.tree.flatten(params)
        small = [x if x.size <= largest and jnp.issubdtype(x.dtype, jnp.floating) else None for x in leaves]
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

    def outline(self, params: Any, tx: Stage) -> Any:
        """The shapes of the state that `tx` makes for packed params, which show the slots to pack."""
        return jax.eval_shape(lambda params: tx.init(self.pack(params)), params)

    def pack_state(self, state: Any, outline: Any) -> Any:
        """Packs the params and the slots of a `TrainState`."""
        params = self.pack(state.weights.params)
        opt_state = _map_packed(lambda _, slot: self.pack(slot), outline, state.opt_state)
        return state._replace(weights=state.weights._replace(params=params), opt_state=opt_state)

    def layout(self, state: Any, outline: Any) -> tuple[Any, Members]:
        """The shapes of what `pack_state` gives, and for each of its arrays the leaves of `state` that it holds."""
        leaves, structure = jax.tree.flatten(state)
        numbered = jax.tree.unflatten(structure, np.arange(len(leaves))[:, None])
        packed = self.pack_state(numbered, outline)

        def shape(numbers: np.ndarray) -> Any:
            first, size = leaves[numbers[0]], sum(leaves[number].size for number in numbers)
            return first if len(numbers) == 1 else jax.ShapeDtypeStruct((size,), first.dtype)

        members = tuple(tuple(numbers.tolist()) for numbers in jax.tree.leaves(packed))
        return jax.tree.map(shape, packed), members

    def unpack_state(self, state: Any, count: Any = None) -> Any:
        """Undoes `pack_state`."""
        return _map_packed(lambda packed, _: self.unpack(packed, count), state, state)


def has_packed(tree: Any) -> bool:
    return any(map(_is_packed, jax.tree.leaves(tree, is_leaf=_is_packed)))


def _is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def _map_packed(function: Any, outline: Any, tree: Any) -> Any:
    """`tree`, with `function(packed, subtree)` wherever `outline` has a `Packed`."""
    return jax.tree.map(
        lambda a, b: function(a, b) if _is_packed(a) else b, outline, tree, is_leaf=_is_packed
    )
