"""Keeping the state of small leaves in flat buffers."""

from typing import Any, NamedTuple

from gradx.core.context import Context
from gradx.core.gaps import pending_sums
from gradx.core.module import child
from gradx.core.packing import Packing
from gradx.core.stage import Stage
from gradx.core.types import Leaves
from gradx.wrappers.base import Wrapper


class PackedState(NamedTuple):
    inner_state: Any

    def pending(self) -> tuple[()]:
        return ()  # Sums inside are not shaped like the params, so `packed` refuses gaps.


class packed(Wrapper):
    """`tx`, with the state of small leaves in a few flat buffers. It is faster on trees of many small leaves.

    Results are the same: leaves share a buffer only if the masks treat them alike, and rules that reduce over
    a leaf still see each one. But the slots are no longer shaped like the params, so a checkpoint fits only the
    same tree with its leaves in the same order, and sharding annotations are lost. Use it on one device.

    Args:
        tx: The whole optimizer. One that keeps no state gains nothing.
    """

    tx: Stage = child()

    inner_field = "tx"

    @property
    def replayable(self) -> bool:
        return self.wrapped.replayable

    def _packing(self, ctx: Context) -> Packing:
        # With no state there is nothing to gain, so each leaf is then a kind of its own.
        return Packing(ctx, self.marks(ctx) if self.wrapped.stateful else range(len(ctx.like)))

    def start(self, ctx: Context) -> PackedState:
        return PackedState(self.wrapped.start(self._packing(ctx).context()))

    def step(self, updates: Leaves, slots: PackedState, ctx: Context) -> tuple[Leaves, PackedState]:
        updates = [x if i in ctx.layout.settings else updates[i] for i, x in enumerate(ctx.filled(updates))]
        for index, (like, update) in enumerate(zip(ctx.like, updates, strict=True)):
            gap = like is not None and (update is None or index in ctx.active.keys() - ctx.layout.settings)
            if gap and (ctx.active or any(pending_sums(slots.inner_state))):
                raise ValueError(
                    f"packed: the leaf at {ctx.layout.name(index)} has no gradient, which packed cannot "
                    "accumulate. Pass zeros for it, or leave it out with gradx.frozen."
                )
        packing = self._packing(ctx)
        buffers, state = self.wrapped.step(packing.pack(updates), slots.inner_state, packing.context())
        return packing.unpack(buffers), PackedState(state)

    def report(self, params: Leaves, slots: PackedState, ctx: Context) -> Leaves:
        packing = self._packing(ctx)
        return packing.unpack(self.wrapped.report(packing.pack(params), slots.inner_state, packing.context()))
