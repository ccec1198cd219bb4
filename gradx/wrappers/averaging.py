"""Wrappers that keep a second, slower copy of the weights, which `eval_params` returns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.context import Context, columns, each, overlay
from gradx.core.eval_points import Reader
from gradx.core.module import child, decay, hyper
from gradx.core.numerics import Decay, ema, safe_increment, zero_count
from gradx.core.ranges import COUNT, UNIT
from gradx.core.roles import DOUBTFUL, Role, has_role
from gradx.core.stage import Stage
from gradx.core.traits import ONE_FACTOR
from gradx.core.types import Array, Hyper, Leaves
from gradx.wrappers.base import Wrapper


class Averaging(Wrapper):
    """A wrapper that keeps a copy of the weights."""

    reads_params = True

    def moving_params(self, ctx: Context) -> Leaves:
        """The params, without those that the inner optimizer holds still."""
        still = [
            has_role(roles, Role.HOLDS_STILL) and not has_role(roles, Role.SETS_STEP, *DOUBTFUL)
            for roles in self.roles(ctx)
        ]
        return [None if held else param for param, held in zip(ctx.like, still, strict=True)]

    def copy_in(self, slot: Any, ctx: Context) -> Leaves:
        """The copy of the weights that `slot` holds, which every leaf that may move must have."""
        copy = ctx.layout.read(slot)
        if any(kept is None and like is not None for kept, like in zip(copy, ctx.like, strict=True)):
            ctx.require_slots(copy, self.moving_params(ctx), self.title)
        return copy


class LookaheadState(NamedTuple):
    fast_state: Any
    steps_since_sync: Any
    slow: Any

    def eval_point(self, params: Leaves, read: Reader) -> Leaves:
        return overlay(read(self.slow), params)


class lookahead(Averaging):
    """Lookahead: every `sync_period` steps, go back to `slow_step_size` of the way travelled (Zhang et al., 2019).

    The params are the fast weights, and `eval_params` returns the slow ones, which take 4 bytes a parameter.

    Args:
        fast_optimizer: The whole optimizer that explores between synchronisations, at its usual rate.
        sync_period: The number of steps between synchronisations. Try 5 to 10.
        slow_step_size: The share of the way that is kept. Try 0.5; with 1, the params follow
            `fast_optimizer`.
        reset_state: Whether `fast_optimizer` starts afresh at each synchronisation, its schedules included.
    """

    fast_optimizer: Stage = child()
    sync_period: Hyper = hyper(within=COUNT, whole=True)
    slow_step_size: Hyper = hyper()
    reset_state: bool = False

    traits = ONE_FACTOR.but(jumps_back=True)

    def start(self, ctx: Context) -> LookaheadState:
        fast_state = self.wrapped.start(ctx, zero_count() if self.reset_state else None)
        return LookaheadState(fast_state, zero_count(), ctx.layout.slot(self.moving_params(ctx)))

    def step(self, updates: Leaves, slots: LookaheadState, ctx: Context) -> tuple[Leaves, LookaheadState]:
        params, rule = ctx.params(self.title), self.resolved(ctx.count, ctx.dtype)
        updates, fast_state = self.wrapped.step(updates, slots.fast_state, ctx)
        steps = slots.steps_since_sync + 1
        sync = steps >= rule.sync_period
        pairs = each(
            lambda *leaf: _synchronise(*leaf, sync, rule.slow_step_size),
            updates,
            params,
            self.copy_in(slots.slow, ctx),
        )
        if self.reset_state:
            fresh = self.wrapped.start(ctx.but(count=zero_count()), zero_count())
            fast_state = jax.tree.map(lambda new, old: jnp.where(sync, new, old), fresh, fast_state)
        moves, slow = columns(pairs, 2)
        slow = ctx.advanced(slots.slow, slow)
        return overlay(moves, updates), LookaheadState(fast_state, jnp.where(sync, 0, steps), slow)

    def report(self, params: Leaves, slots: LookaheadState, ctx: Context) -> Leaves:
        return slots.eval_point(params, ctx.layout.read)


@jax.jit
def _synchronise(update: Array, param: Array, slow: Array, sync: Array, share: Array) -> tuple[Array, Array]:
    slow = jnp.where(sync, slow + share.astype(slow.dtype) * (param - slow + update), slow)
    return jnp.where(sync, slow - param, update), slow


class AveragedState(NamedTuple):
    inner_state: Any
    average: Any
    average_mass: Any

    def eval_point(self, params: Leaves, read: Reader) -> Leaves:
        return overlay(read(self.average), params)


class averaged(Averaging):
    """Train with `inner`, and keep an average of the weights after each step for `eval_params`.

    Args:
        inner: The whole optimizer.
        average_decay: The decay of the moving average, which gives the starting weights no share. With 1, all
            steps count equally, as in Polyak averaging, SWA and PyTorch's `AveragedModel`.
        average_from: The number of steps to leave out at the start.
    """

    inner: Stage = child()
    average_decay: Hyper = decay(default=0.999, within=UNIT)
    average_from: Hyper = hyper(default=0, whole=True)

    traits = ONE_FACTOR

    def start(self, ctx: Context) -> AveragedState:
        return AveragedState(
            self.wrapped.start(ctx), ctx.layout.slot(self.moving_params(ctx)), jnp.zeros((), ctx.dtype)
        )

    def step(self, updates: Leaves, slots: AveragedState, ctx: Context) -> tuple[Leaves, AveragedState]:
        params, rule = ctx.params(self.title), self.resolved(ctx.count, slots.average_mass.dtype)
        updates, inner_state = self.wrapped.step(updates, slots.inner_state, ctx)
        moved = overlay(each(jnp.add, params, updates), params)
        points = self.wrapped.report(moved, inner_state, ctx.but(like=moved, count=safe_increment(ctx.count)))
        mass = slots.average_mass - rule.average_decay.rest * slots.average_mass
        mass = jnp.where(ctx.count > rule.average_from, mass, 0) + 1
        average = each(lambda *pair: _include(*pair, 1 / mass), self.copy_in(slots.average, ctx), points)
        return updates, AveragedState(inner_state, ctx.layout.write(slots.average, average), mass)

    def report(self, params: Leaves, slots: AveragedState, ctx: Context) -> Leaves:
        return slots.eval_point(params, ctx.layout.read)


@jax.jit
def _include(average: Array, point: Array, share: Array) -> Array:
    return ema(average, point, Decay(None, share.astype(average.dtype)))
