"""Keeping a model's small leaves in one flat array while a driver trains it.

Each leaf costs the optimizer a few kernels, whatever its size, and kernels are what take time to compile and to
call. Nobody sees the params or the optimizer's state between steps, so they can be laid out for speed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import Stage, grouping
from gradx.drivers.leaves import floats_in_numpy

# Above this, copying a leaf in and out at each step costs more than its own kernels do.
_SMALL_ENTRIES = 4096
# In one compiled loop, a leaf above this is quicker apart: a second core updates it while the gradient goes on.
_TINY_ENTRIES = 1024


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

    def unpack_state(self, state: Any, count: Any = None) -> Any:
        """Undoes `pack_state`."""
        return _map_packed(lambda packed, _: self.unpack(packed, count), state, state)


class HostPacking(NamedTuple):
    """Packs a `TrainState` that is on a CPU, and unpacks it, in NumPy. So neither has to be compiled."""

    packing: Packing
    outline: Any

    @classmethod
    def of(cls, state: Any, tx: Stage) -> "HostPacking | None":
        packing = Packing.of(state.weights.params, tx, fewest=2, largest=_TINY_ENTRIES)
        if packing is None:
            return None
        outline = packing.outline(state.weights.params, tx)
        # An optimizer without slots has one kernel for each leaf, and unpacking would only take its place.
        has_slots = any(map(_is_packed, jax.tree.leaves(outline, is_leaf=_is_packed)))
        return cls(packing, outline) if has_slots else None

    def pack(self, state: Any) -> Any:
        def in_numpy(leaf: Any) -> Any:
            return floats_in_numpy(leaf) if leaf.size <= _TINY_ENTRIES else leaf

        return self.packing.pack_state(jax.tree.map(in_numpy, state), self.outline)

    def unpack(self, state: Any) -> Any:
        def unpacked(packed: Packed, _: Any) -> Any:
            flat = floats_in_numpy(packed.flat)
            return jax.device_put(self.packing.unpack(packed._replace(flat=flat)))

        return _map_packed(unpacked, state, state)


def _is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def _map_packed(function: Any, outline: Any, tree: Any) -> Any:
    """`tree`, with `function(packed, subtree)` wherever `outline` has a `Packed`."""
    return jax.tree.map(lambda a, b: function(a, b) if _is_packed(a) else b, outline, tree, is_leaf=_is_packed)
