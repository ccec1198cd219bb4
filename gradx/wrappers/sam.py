"""Sharpness-aware minimisation: climb a little, and descend from the start along the gradient found there."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from gradx.core import GradientTransformation, Stage, as_stage, precision
from gradx.core.context import Context, each, overlay
from gradx.core.eval_points import Reader, before_climb, sam_eval_point
from gradx.core.factors import TreeScale
from gradx.core.module import Module, child, hyper, rebuilt
from gradx.core.numerics import divide, zero_count
from gradx.core.ranges import COUNT, check_size
from gradx.core.roles import Role, has_role
from gradx.core.state import State
from gradx.core.traits import ISOTROPIC
from gradx.core.types import Array, Hyper, Leaves, ScalarOrSchedule
from gradx.wrappers.averaging import Averaging


class normalize(TreeScale):
    """Scale all updates together to norm 1. `chain(normalize(), sgd(rho))` is SAM's usual ascent."""

    def factor(self, norm: Array, ctx: Context) -> Array:
        return divide(1.0, norm)


class SAMState(NamedTuple):
    steps_since_sync: Any
    opt_state: Any
    adv_state: Any
    cache: Any

    def eval_point(self, params: Leaves, read: Reader) -> Leaves:
        return sam_eval_point(self, params, read)


class _Sam(Averaging):
    inner: Stage = child()
    ascent: Stage = child()
    reset_state: bool = dataclasses.field()

    title = "sam"
    traits = ISOTROPIC

    def climbing(self, ctx: Context) -> Context:
        """`ctx`, without the leaves that the optimizer holds still."""
        return ctx.only([leaf is not None for leaf in self.moving_params(ctx)])

    def uphill(self, grads: Leaves, ctx: Context) -> Leaves:
        """The gradients to climb along. For an optimizer that maximizes, the worse point lies against them."""
        turned = [
            has_role(ours, Role.MAXIMIZES) and not has_role(climber, Role.MAXIMIZES)
            for ours, climber in zip(self.roles(ctx), self.ascent.pipeline.roles(ctx), strict=True)
        ]
        return each(lambda grad, turn: -grad if turn else grad, ctx.select(grads), turned)

    def fresh_ascent(self, ctx: Context) -> State:
        return self.ascent.pipeline.start(self.climbing(ctx).but(count=zero_count()), zero_count())

    def start(self, ctx: Context) -> SAMState:
        return SAMState(zero_count(), self.wrapped.start(ctx, zero_count()), self.fresh_ascent(ctx), None)


class _SamAcrossCalls(_Sam):
    sync_period: Hyper = hyper(within=COUNT, whole=True)

    traits = ISOTROPIC.but(jumps_back=True)

    def start(self, ctx: Context) -> SAMState:
        return super().start(ctx)._replace(cache=ctx.layout.slot(self.moving_params(ctx)))

    def _origin(self, params: Leaves, slots: SAMState, ctx: Context) -> Leaves:
        """Where the current climb began."""
        return before_climb(params, self.copy_in(slots.cache, ctx), slots.steps_since_sync)

    def step(self, updates: Leaves, slots: SAMState, ctx: Context) -> tuple[Leaves, SAMState]:
        params = ctx.params(self.title)
        origin, steps = self._origin(params, slots, ctx), slots.steps_since_sync + 1
        descends = steps >= self.resolved(ctx.count, ctx.dtype).sync_period
        moving = self.climbing(ctx)
        up, adv_state = self.ascent.pipeline.step_if(
            ~descends, self.uphill(updates, moving), slots.adv_state, moving
        )
        down, opt_state = self.wrapped.step_if(
            descends, updates, slots.opt_state, ctx.but(like=overlay(origin, params))
        )
        if self.reset_state:
            fresh = self.fresh_ascent(ctx)
            adv_state = jax.tree.map(lambda new, old: jnp.where(descends, new, old), fresh, adv_state)
        moves = each(
            lambda down, up, start, param: jnp.where(descends, (start - param) + down, -up),
            *(down, moving.filled(up), origin, params),
        )
        cache = ctx.layout.write(slots.cache, origin)
        return overlay(moves, down), SAMState(jnp.where(descends, 0, steps), opt_state, adv_state, cache)

    def report(self, params: Leaves, slots: SAMState, ctx: Context) -> Leaves:
        return super().report(overlay(self._origin(params, slots, ctx), params), slots, ctx)


class _SamInOneCall(_Sam):
    sync_period: int
    batch_axis_name: str | None

    keywords = ("grad_fn", "value_fn")

    def _gradient(self, point: Leaves, index: int, ctx: Context) -> Leaves:
        if "value_fn" in ctx.extra and "grad_fn" not in ctx.extra:
            grads = each(jnp.conj, jax.grad(lambda moved: ctx.extra["value_fn"](ctx.as_params(moved)))(point))
        else:
            tree = ctx.keyword("grad_fn", self.title)(ctx.as_params(point), index)
            grads = ctx.layout.align(tree, "What grad_fn returns")
        grads = each(lambda grad, like: precision.cast(grad, like.dtype), grads, point)
        ctx.layout.check_like(grads, self.title, "gradient")
        return grads if self.batch_axis_name is None else jax.lax.pmean(grads, self.batch_axis_name)

    def step(self, updates: Leaves, slots: SAMState, ctx: Context) -> tuple[Leaves, SAMState]:
        point, adv_state = ctx.params(self.title), slots.adv_state
        moving = self.climbing(ctx)
        for index in range(self.sync_period - 1):
            there = moving.but(like=moving.select(point))
            up, adv_state = self.ascent.pipeline.step(self.uphill(updates, moving), adv_state, there)
            point = overlay(each(jnp.subtract, point, up), point)
            updates = each(lambda grad, _: grad, self._gradient(point, index, ctx), updates)
        updates, opt_state = self.wrapped.step(updates, slots.opt_state, ctx)
        adv_state = slots.adv_state if self.reset_state else adv_state
        return updates, slots._replace(opt_state=opt_state, adv_state=adv_state)


def _adversarial(module: Module) -> Module:
    """A stage with "adv_" before the names of its hyperparameters."""
    if not isinstance(module, Stage):
        return module
    ranges, fields = {field: within for field, _, within in module._aliases}, module.settings(None, None)
    return module.unchecked(
        _aliases=tuple((f, f"adv_{module.public_name(f)}", ranges.get(f)) for f in fields)
    )


def sam(
    optimizer: GradientTransformation,
    adv_optimizer: GradientTransformation,
    sync_period: ScalarOrSchedule = 2,
    reset_state: bool = True,
    opaque_mode: bool = False,
    batch_axis_name: str | None = None,
) -> Stage:
    """Seek flat minima, at `sync_period` gradients for each step (Foret et al., 2021).

    By default each `update` is one move: `sync_period - 1` of them climb, and the next returns and descends.
    `eval_params` gives the point from which the climb began.

    Args:
        optimizer: The optimizer that descends.
        adv_optimizer: The one whose steps are reversed to climb, such as `chain(normalize(), sgd(0.05))`.
            `hyperparams` puts "adv_" before its names.
        sync_period: The number of gradients for each descent.
        reset_state: Whether each climb starts from a fresh state.
        opaque_mode: Whether one `update` does the whole round, on one batch. It then needs
            `grad_fn=lambda params, index: ...`, or the `value_fn` that `fit` and `sweep` pass.
        batch_axis_name: In opaque mode, a named axis over which to average those gradients.
    """
    shared = as_stage(optimizer), rebuilt(as_stage(adv_optimizer), _adversarial), reset_state
    if not opaque_mode:
        return _SamAcrossCalls(*shared, sync_period)
    check_size(sync_period, "sam: in opaque mode, sync_period")
    return _SamInOneCall(*shared, cast(int, sync_period), batch_axis_name)
