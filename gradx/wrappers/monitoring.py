"""Keeping the norms of gradients and updates in the state, for logging."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core.context import Context
from gradx.core.module import child
from gradx.core.stage import Stage
from gradx.core.traits import ONE_FACTOR
from gradx.core.types import Leaves
from gradx.wrappers.base import Wrapper


class NormsState(NamedTuple):
    inner_state: Any
    grad_norm: Any
    update_norm: Any


class with_norms(Wrapper):
    """Run `inner`, and keep the global norms of its input and output as `state.grad_norm` and `state.update_norm`.

    If `inner` begins by clipping, the gradient's norm is computed once for both.

    Args:
        inner: Usually the whole optimizer, so that the norms are those of the raw gradient and the final
            step.
    """

    inner: Stage = child()

    traits = ONE_FACTOR

    def start(self, ctx: Context) -> NormsState:
        return NormsState(self.wrapped.start(ctx), jnp.zeros((), ctx.dtype), jnp.zeros((), ctx.dtype))

    def step(self, updates: Leaves, slots: NormsState, ctx: Context) -> tuple[Leaves, NormsState]:
        results, inner_state = self.wrapped.step(updates, slots.inner_state, ctx)
        # Frozen leaves, which come back as None, count toward no norm.
        moving = [None if result is None else update for update, result in zip(updates, results, strict=True)]
        return results, NormsState(
            inner_state, *(ctx.norm(x).astype(slots.grad_norm.dtype) for x in (moving, results))
        )
