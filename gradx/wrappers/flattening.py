"""Showing a transformation the whole tree as one vector."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import grouping
from gradx.core.context import Context, each
from gradx.core.layout import Layout
from gradx.core.module import child
from gradx.core.sharding import gathered, placed_like
from gradx.core.stage import Stage
from gradx.core.traits import ISOTROPIC
from gradx.core.types import Array, Leaves
from gradx.wrappers.rearranging import Rearranging


class FlattenState(NamedTuple):
    inner_state: Any

    def pending(self) -> tuple[()]:
        return ()  # Sums inside are not shaped like the params, so `flatten` refuses gaps.


def _in_play(ctx: Context) -> list[int]:
    return [index for index, like in enumerate(ctx.like) if like is not None]


class flatten(Rearranging):
    """Run `inner` on one vector that holds every leaf, so that what it does for each leaf it does for the whole.

    Its slots are vectors, of the widest type among the leaves, and whole on every device. The copies cost more than
    they save on large leaves: for speed alone use `packed`, which changes no result.

    Args:
        inner: The transformation. It cannot have masks or groups, so put `frozen` and `partition` outside.
    """

    inner: Stage = child()

    traits = ISOTROPIC.but(replayable=True)

    def validate(self) -> None:
        super().validate()
        held = [inner for stage in self.wrapped.descendants() for inner in stage.nested(None)]
        pipelines = self.wrapped, *(inner.stage.pipeline for inner in held)
        if any(inner.confine for inner in held) or any(part.masks for one in pipelines for part in one.parts):
            raise ValueError(
                "flatten leaves one vector, among whose entries a mask, a label or a matrix method cannot choose. "
                "Put flatten inside masked, frozen or partition, or use gradx.packed, which keeps masks."
            )

    def _context(self, ctx: Context) -> Context:
        like = self._inward(ctx.like, ctx)
        return Context(Layout(like[0]), like, ctx.has_params, ctx.count, replay=ctx.replay, split=ctx.split)

    def _inward(self, leaves: Leaves, ctx: Context) -> Leaves:
        present = [placed_like(jnp.asarray(leaves[index]), None) for index in _in_play(ctx)]
        return [gathered(jnp.concatenate(present or [jnp.zeros(0, ctx.dtype)], axis=None))]

    def _outward(self, leaves: Leaves, ctx: Context) -> Leaves:
        def restored(piece: Array, like: Array) -> Array:
            piece = (piece if jnp.iscomplexobj(like) else piece.real).astype(like.dtype)
            return placed_like(piece.reshape(like.shape), like)

        if not (members := _in_play(ctx)):
            return ctx.like
        pieces = grouping.unpack(each(gathered, leaves), [members], each(jnp.shape, ctx.like))
        return each(restored, pieces, ctx.like)

    def start(self, ctx: Context) -> FlattenState:
        return FlattenState(self.wrapped.start(self._context(ctx)))

    def step(self, updates: Leaves, slots: FlattenState, ctx: Context) -> tuple[Leaves, FlattenState]:
        for index in _in_play(ctx):
            if (updates[index] is None or index in ctx.active) and index not in ctx.layout.settings:
                raise ValueError(
                    f"flatten: the leaf at {ctx.layout.name(index)} has no gradient, but shares its state with "
                    "leaves that have one. Pass zeros for it, or leave it out with gradx.frozen."
                )
        return super().step(ctx.filled(updates), slots, ctx)
