"""Running stages on a few flat buffers in place of many small leaves."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from gradx.core.grouping import split
from gradx.core.layout import Layout
from gradx.core.types import Leaves

if TYPE_CHECKING:
    from gradx.core.context import Context
    from gradx.core.stage import Stage

# Past this size, copying a leaf into a buffer costs more than the kernel calls that it saves.
LARGEST_PACKED = 2**14


class Packing:
    """Which leaves share a buffer: small ones of one type and one `kind`, not split along explicit axes."""

    def __init__(self, ctx: "Context", kinds: Sequence[Hashable]) -> None:
        groups: dict[Hashable, list[int]] = {}
        for index, (leaf, kind) in enumerate(zip(ctx.like, kinds, strict=True)):
            if leaf is not None:
                shares = leaf.size <= LARGEST_PACKED and not any(jax.typeof(leaf).sharding.spec)
                groups.setdefault((leaf.dtype, kind) if shares else index, []).append(index)
        self._ctx, self._groups = ctx, list(groups.values())
        # Each buffer and what it was made from, so that a round trip costs nothing.
        self._sources: dict[int, tuple[Any, Leaves]] = {}

    def context(self) -> "Context":
        """The context in which each buffer is one leaf."""
        if not self._ctx.like:
            return self._ctx  # Keeps the tree, by which `tree.map_params` finds the slots.
        like = self.pack(self._ctx.like)
        return self._ctx.but(layout=Layout(like), like=like, packing=self, active={})

    def loosen(self, ctx: "Context") -> "Context":
        """A context of buffers as one of leaves."""
        return ctx.but(layout=self._ctx.layout, like=self.unpack(ctx.like), packing=None)

    def pack(self, leaves: Leaves) -> Leaves:
        """One buffer for each group."""
        return [self._join(group, [leaves[index] for index in group]) for group in self._groups]

    def _join(self, group: list[int], members: Leaves) -> Any:
        missing = [index for index, member in zip(group, members, strict=True) if member is None]
        if len(group) == 1 or len(missing) == len(group):
            return members[0]
        if missing:
            raise ValueError(
                f"packed: the leaf at {self._ctx.layout.name(missing[0])} has no gradient, but shares its state "
                "with leaves that have one. Leave it out with gradx.frozen."
            )
        buffer = jnp.concatenate(members, axis=None)
        self._sources[id(buffer)] = buffer, members
        return buffer

    def unpack(self, buffers: Leaves) -> Leaves:
        """The leaves of each buffer."""
        leaves: Leaves = [None] * len(self._ctx.like)
        for group, buffer in zip(self._groups, buffers, strict=True):
            if buffer is not None:
                for index, member in zip(group, self._split(group, buffer), strict=True):
                    leaves[index] = member
        return leaves

    def _split(self, group: list[int], buffer: Any) -> Leaves:
        if len(group) == 1:
            return [buffer]
        if id(buffer) in self._sources:
            return self._sources[id(buffer)][1]
        return split(buffer, [self._ctx.like[index].shape for index in group], self._ctx.count)

    def of_groups(self, values: Sequence[Any]) -> list[Any]:
        """From a value for each leaf, on which a group agrees, to one for each buffer."""
        return [values[group[0]] for group in self._groups]


@dataclasses.dataclass
class Loosened:
    """A stage that must see each leaf by itself, among stages that work on buffers."""

    stage: "Stage"
    packing: Packing

    @property
    def stateful(self) -> bool:
        return self.stage.stateful

    def start(self, ctx: "Context") -> Any:
        return self.stage.start(self.packing.loosen(ctx))

    def step(self, updates: Leaves, slots: Any, ctx: "Context") -> tuple[Leaves, Any]:
        updates, slots = self.stage.step(self.packing.unpack(updates), slots, self.packing.loosen(ctx))
        return self.packing.pack(updates), slots

    def report(self, params: Leaves, slots: Any, ctx: "Context") -> Leaves:
        return self.packing.pack(
            self.stage.report(self.packing.unpack(params), slots, self.packing.loosen(ctx))
        )

    def marks(self, ctx: "Context") -> list[Any]:
        return self.packing.of_groups(self.stage.marks(self.packing.loosen(ctx)))
