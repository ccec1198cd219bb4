"""Schedule-Free: step from a fast point z, report the average x, and take gradients at y between them.

The params are y = b1 x + (1 - b1) z and the state holds z, so x needs no memory (Defazio et al., 2024).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import Stage, boundary, hyperparams, named, precision
from gradx.core.context import Context, columns, each, overlay
from gradx.core.eval_points import Reader, schedule_free_average
from gradx.core.module import child, hyper
from gradx.core.numerics import divide, safe_increment
from gradx.core.state import find_slots
from gradx.core.traits import ISOTROPIC
from gradx.core.types import Array, Hyper, Leaves, OptState, Params
from gradx.wrappers.averaging import Averaging


class ScheduleFreeState(NamedTuple):
    b1: Any
    weight_sum: Any
    max_lr: Any
    base_optimizer_state: Any
    z: Any

    def eval_point(self, params: Leaves, read: Reader) -> Leaves:
        return schedule_free_average(params, read(self.z), self.b1)


class schedule_free(Averaging):
    """Replace a decaying rate, and momentum, by averaging. Evaluate and keep `eval_params`, not the params.

    Args:
        base_optimizer: A whole optimizer, best without momentum, at a constant rate after its warm-up. A constraint
            such as `projected` goes here, and the base then sees z in place of the params.
        learning_rate: The rate that weights the average, called "averaging_rate" in `hyperparams`. By
            default it is the base optimizer's, and follows `replace`.
        b1: How near to the average gradients are taken. It plays the part of momentum.
        weight_lr_power: Each step's weight is the highest rate so far, to this power.
        state_dtype: The type of z. In 16 bits it loses small steps.
    """

    base_optimizer: Stage = child()
    learning_rate: Hyper = hyper(default=None)
    b1: Hyper = hyper(default=0.9, within="(0, 1]")
    weight_lr_power: Hyper = hyper(default=2.0)
    state_dtype: Any = None

    traits = ISOTROPIC.but(
        keeps_iterate=True,
        alters_steps=True,
        keeps_constraints=True,
        remedy="Put {other} inside schedule_free: apply it to a base optimizer without momentum, such as "
        "adamw(rate, b1=0), and pass the result to gradx.schedule_free.",
    )

    def __post_init__(self) -> None:
        self.assign(learning_rate=named("averaging_rate", self.learning_rate))
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        self.assign(state_dtype=precision.storage_dtype(self.state_dtype))

    def _rate(self, state: Any, count: Any) -> Any:
        if self.learning_rate is not None:
            return self.at(count).learning_rate
        try:
            return hyperparams(self.base_optimizer, state._replace(count=count))["learning_rate"]
        except KeyError:
            raise ValueError(
                "schedule_free cannot find the one rate of its base optimizer. Pass learning_rate too."
            ) from None

    def start(self, ctx: Context) -> ScheduleFreeState:
        base_state = self.wrapped.start(ctx)
        self._rate(base_state, ctx.count)
        z = each(lambda p: p.astype(precision.slot_like(p, self.state_dtype).dtype), self.moving_params(ctx))
        b1, zero = precision.cast(self.at(ctx.count).b1, ctx.dtype), jnp.zeros((), ctx.dtype)
        return ScheduleFreeState(b1, zero, zero, base_state, ctx.layout.slot(z))

    def step(
        self, updates: Leaves, slots: ScheduleFreeState, ctx: Context
    ) -> tuple[Leaves, ScheduleFreeState]:
        dtype = slots.b1.dtype
        params, rule = ctx.params(self.title), self.resolved(ctx.count, dtype)
        rate = self._rate(slots.base_optimizer_state, safe_increment(ctx.count))
        highest = jnp.maximum(slots.max_lr, precision.cast(rate, dtype))
        weight = highest**rule.weight_lr_power
        share, change = divide(weight, slots.weight_sum + weight), rule.b1 / slots.b1
        # The new y, written without x. `change` is 1 unless b1 has moved since y was formed.
        pull, push = share + (1 - change) * (1 - share), (1 - share) * (change - rule.b1)
        z, inner = self.copy_in(slots.z, ctx), ctx
        if any(stage.traits.constrains for stage in self.wrapped.descendants()):
            # The steps are added to z, so z is what a constraint must see. Its averages x and y then stay inside.
            inner = ctx.but(like=overlay(each(lambda z, y: z.astype(y.dtype), z, params), params))
        steps, base_state = self.wrapped.step(updates, slots.base_optimizer_state, inner)
        pairs = each(lambda *leaf: _move(*leaf, pull, push), steps, params, z)
        moves, z = columns(pairs, 2)
        updates, z = overlay(moves, steps), ctx.advanced(slots.z, z)
        return updates, ScheduleFreeState(rule.b1, slots.weight_sum + weight, highest, base_state, z)

    def report(self, params: Leaves, slots: ScheduleFreeState, ctx: Context) -> Leaves:
        return slots.eval_point(params, ctx.layout.read)


@jax.jit
def _move(step: Array, y: Array, z: Array, pull: Array, push: Array) -> tuple[Array, Array]:
    moved = (z.astype(y.dtype) + step).astype(z.dtype)
    if z.dtype != y.dtype:
        step = moved.astype(y.dtype) - z.astype(y.dtype)
    return pull.astype(y.dtype) * (moved.astype(y.dtype) - y) + push.astype(y.dtype) * step, moved


def schedule_free_eval_params(state: OptState, params: Params) -> Params:
    """The weights to evaluate under a Schedule-Free optimizer. `eval_params` does this for any optimizer.

    Args:
        state: The optimizer's state, which holds z and `b1`.
        params: The params that go with that state.
    """
    found = find_slots(state, lambda node: isinstance(node, ScheduleFreeState))
    if not found:
        raise ValueError(
            "This is not a Schedule-Free optimizer's state. Use gradx.eval_params(tx, state, params)."
        )
    with boundary.lenient_promotion():
        ctx = boundary.open_params(params, state)
        points = ctx.like
        for slots in found:
            points = slots.eval_point(points, ctx.layout.read)
        rounded = each(
            lambda x, param: precision.cast(x, precision.dtype_of(param)), points, ctx.layout.leaves
        )
        return ctx.layout.tree(overlay(rounded, ctx.layout.leaves))
