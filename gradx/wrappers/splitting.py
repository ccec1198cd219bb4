"""Showing a transformation each complex leaf as two real ones."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.context import Context, each, overlay
from gradx.core.gaps import pending_sums
from gradx.core.layout import Layout
from gradx.core.module import child
from gradx.core.stage import Stage
from gradx.core.traits import ISOTROPIC
from gradx.core.types import Array, Leaves
from gradx.wrappers.rearranging import Rearranging


class RealAndImaginary(NamedTuple):
    """Two trees like the params. The second has `None` for real leaves."""

    real: Any
    imaginary: Any


def _joined(parts: Leaves) -> Leaves:
    real, imaginary = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    return overlay(each(jax.lax.complex, real, imaginary), real)


class SplitRealAndImaginaryState(NamedTuple):
    inner_state: Any

    def pending(self) -> Iterator[tuple[Any, Array]]:
        for sums, under_way in pending_sums(self.inner_state):
            parts = each(lambda part: part.astype(jnp.promote_types(part.dtype, "f")), Layout(sums).leaves)
            yield Layout(sums.real).bare(_joined(parts)), under_way


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _SplitContext(Context):
    """Masks and labels are asked about the params as the user has them, and both parts share the answer."""

    whole: Any = None

    def choose(self, selector: Any) -> list[Any]:
        return (
            self.whole.only([x is not None for x in self.like[: len(self.whole.like)]]).choose(selector) * 2
        )


class split_real_and_imaginary(Rearranging):
    """Run `inner` on the real and the imaginary part of each complex leaf as on two real leaves.

    Adam then keeps a second moment for each part, and a rule that compares entries, such as Rprop, can take them.
    Each slot is a pair of trees like the params, `real` and `imaginary`.

    Args:
        inner: The transformation. Its masks and labels are for the params as you have them.
    """

    inner: Stage = child()

    traits = ISOTROPIC.but(replayable=True, handles_shards=True)

    def _context(self, ctx: Context) -> Context:
        like, count = self._inward(ctx.like, ctx), len(ctx.like)
        layout = Layout(RealAndImaginary(ctx.layout.tree(like[:count]), ctx.layout.tree(like[count:])))
        active = ctx.active | {count + index: flag for index, flag in ctx.active.items()}
        return _SplitContext(
            layout, like, ctx.has_params, ctx.count, {}, ctx.replay, ctx.axes, ctx.split, active, whole=ctx
        )

    def _inward(self, leaves: Leaves, ctx: Context) -> Leaves:
        imaginary = each(lambda x, like: jnp.imag(x) if jnp.iscomplexobj(like) else None, leaves, ctx.like)
        return each(jnp.real, leaves) + imaginary

    def _outward(self, leaves: Leaves, ctx: Context) -> Leaves:
        return _joined(leaves)

    def start(self, ctx: Context) -> SplitRealAndImaginaryState:
        return SplitRealAndImaginaryState(self.wrapped.start(self._context(ctx)))
