"""Keeping the state of small leaves in flat buffers."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import grouping
from gradx.core.context import Context, each
from gradx.core.gaps import pending_sums
from gradx.core.layout import Layout
from gradx.core.module import child
from gradx.core.pipeline import Step
from gradx.core.stage import Stage
from gradx.core.traits import ISOTROPIC
from gradx.core.types import Leaves
from gradx.wrappers.base import Wrapper

# Past this size, copying a leaf into a buffer costs more than the kernel calls that it saves.
_LARGEST = 2**14


class PackedState(NamedTuple):
    inner_state: Any

    def pending(self) -> tuple[()]:
        return ()  # Sums inside are not shaped like the params, so `packed` refuses gaps.


class _Buffers:
    """Which leaves share a buffer: small ones of one type and one `kind`, not split along explicit axes."""

    def __init__(self, ctx: Context, kinds: Sequence[Hashable]) -> None:
        def kind(index: int) -> Hashable:
            leaf = ctx.like[index]
            return kinds[index] if leaf.size <= _LARGEST and not any(jax.typeof(leaf).sharding.spec) else None

        self.whole, self.groups = ctx, grouping.groups(ctx.like, kind)
        # Each buffer and what it was made from, so that a round trip costs nothing.
        self._sources: dict[int, tuple[Any, Leaves]] = {}

    def context(self) -> Context:
        """The context in which each buffer is one leaf."""
        if not self.whole.like:
            return self.whole  # Keeps the tree, by which `tree.map_params` finds the slots.
        like = self.pack(self.whole.like)
        inside = self.whole.but(layout=Layout(like), like=like, active={})
        # The context may be a subclass, with fields of its own.
        fields = {field.name: getattr(inside, field.name) for field in dataclasses.fields(Context)}
        return _PackedContext(**fields, buffers=self)

    def pack(self, leaves: Leaves) -> Leaves:
        for group in self.groups:
            if 0 < len(missing := [index for index in group if leaves[index] is None]) < len(group):
                raise ValueError(
                    f"packed: the leaf at {self.whole.layout.name(missing[0])} has no gradient, but shares its state "
                    "with leaves that have one. Leave it out with gradx.frozen."
                )
        buffers = grouping.pack(leaves, self.groups)
        self._sources |= {id(buffer): (buffer, leaves) for buffer in buffers if buffer is not None}
        return buffers

    def unpack(self, buffers: Leaves) -> Leaves:
        new = [None if id(buffer) in self._sources else buffer for buffer in buffers]
        leaves = grouping.unpack(new, self.groups, each(jnp.shape, self.whole.like), self.whole.count)
        for group, buffer in zip(self.groups, buffers, strict=True):
            for index in group if id(buffer) in self._sources else ():
                leaves[index] = self._sources[id(buffer)][1][index]
        return leaves

    def of_groups(self, values: Sequence[Any]) -> list[Any]:
        """From a value for each leaf, on which a group agrees, to one for each buffer."""
        return [values[group[0]] for group in self.groups]


@dataclasses.dataclass(frozen=True)
class _PackedContext(Context):
    buffers: Any = None

    def of_leaves(self) -> Context:
        whole = self.buffers.whole
        same = {
            name: value
            for name, value in vars(self).items()
            if name not in ("layout", "like", "buffers", "_norms")
        }
        return whole.but(like=self.buffers.unpack(self.like), **same)

    def selected_extra(self) -> dict[str, Any]:
        return self.of_leaves().selected_extra()

    def choose(self, selector: Any) -> list[Any]:
        return self.buffers.of_groups(self.of_leaves().choose(selector))

    def stand_in(self, stage: Step) -> Any:
        return stage if stage.traits.ignores_layout else _OnLeaves(stage, self.buffers, stage.stateful)


class _OnLeaves(NamedTuple):
    """A stage that must see each leaf by itself, among stages that work on buffers."""

    stage: Step
    buffers: _Buffers
    stateful: bool

    def start(self, ctx: _PackedContext) -> Any:
        return self.stage.start(ctx.of_leaves())

    def step(self, updates: Leaves, slots: Any, ctx: _PackedContext) -> tuple[Leaves, Any]:
        updates, slots = self.stage.step(self.buffers.unpack(updates), slots, ctx.of_leaves())
        return self.buffers.pack(updates), slots

    def report(self, params: Leaves, slots: Any, ctx: _PackedContext) -> Leaves:
        return self.buffers.pack(self.stage.report(self.buffers.unpack(params), slots, ctx.of_leaves()))

    def roles(self, ctx: _PackedContext) -> list[Any]:
        return self.buffers.of_groups(self.stage.roles(ctx.of_leaves()))


class packed(Wrapper):
    """`tx`, with the state of small leaves in a few flat buffers. It is faster on trees of many small leaves.

    Results are the same: leaves share a buffer only if the masks treat them alike, and rules that reduce over
    a leaf still see each one. But the slots are no longer shaped like the params, so a checkpoint fits only the
    same tree with its leaves in the same order, and sharding annotations are lost. Use it on one device.

    Args:
        tx: The whole optimizer. One that keeps no state gains nothing.
    """

    tx: Stage = child()

    traits = ISOTROPIC.but(replayable=True)

    def _packing(self, ctx: Context) -> _Buffers:
        # With no state there is nothing to gain, so each leaf is then a kind of its own.
        return _Buffers(ctx, self.roles(ctx) if self.wrapped.stateful else range(len(ctx.like)))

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
