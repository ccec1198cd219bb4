"""Wrappers that skip some steps. A skipped step leaves the inner state, and its step count, as they were."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp

from gradx.core.context import Context
from gradx.core.module import child, hyper, value_at
from gradx.core.norms import all_finite
from gradx.core.numerics import safe_increment, zero_count
from gradx.core.ranges import LIMIT
from gradx.core.stage import Stage
from gradx.core.traits import LINEAR, ONE_FACTOR
from gradx.core.types import Hyper, Leaves
from gradx.wrappers.base import Wrapper


class ApplyIfFiniteState(NamedTuple):
    notfinite_count: Any
    last_finite: Any
    total_notfinite: Any
    inner_state: Any


class apply_if_finite(Wrapper):
    """Skip any step whose gradients hold a NaN or an infinity.

    Args:
        inner: The whole optimizer. A skipped step leaves its state and its step count as they were.
        max_consecutive_errors: How many steps in a row may be skipped. Further ones are let through, so that
            a run which cannot recover fails where you can see it.
    """

    inner: Stage = child()
    max_consecutive_errors: Hyper = hyper(within=LIMIT, whole=True)

    traits = LINEAR

    def start(self, ctx: Context) -> ApplyIfFiniteState:
        return ApplyIfFiniteState(
            zero_count(), jnp.ones((), bool), zero_count(), self.wrapped.start(ctx, zero_count())
        )

    def step(
        self, updates: Leaves, slots: ApplyIfFiniteState, ctx: Context
    ) -> tuple[Leaves, ApplyIfFiniteState]:
        if not ctx.replay:
            finite = all_finite(updates, ctx.axes)
            slots = slots._replace(
                notfinite_count=jnp.where(finite, 0, safe_increment(slots.notfinite_count)),
                last_finite=finite,
                total_notfinite=jnp.where(
                    finite, slots.total_notfinite, safe_increment(slots.total_notfinite)
                ),
            )
        go = slots.last_finite | (slots.notfinite_count > value_at(self.max_consecutive_errors, ctx.count))
        updates, inner_state = self.wrapped.step_if(go, updates, slots.inner_state, ctx, likely=True)
        return updates, slots._replace(inner_state=inner_state)


class ConditionalState(NamedTuple):
    inner_state: Any


class conditionally_mask(Wrapper):
    """Apply `inner` when `should_transform_fn(count)` is true, and give zero updates otherwise.

    Args:
        inner: The transformation. Its state and its schedules advance only on the steps that it takes.
        should_transform_fn: From the number of calls so far to a bool. The count may be traced, so combine
            tests with `&` and `|`.
        forward_extra_args: Whether that function also gets the extra keywords of `update`, such as a loss.
    """

    inner: Stage = child()
    should_transform_fn: Callable[..., Any]
    forward_extra_args: bool = False

    traits = ONE_FACTOR
    passes_through: ClassVar[bool] = False

    def start(self, ctx: Context) -> ConditionalState:
        return ConditionalState(self.wrapped.start(ctx, zero_count()))

    def step(self, updates: Leaves, slots: ConditionalState, ctx: Context) -> tuple[Leaves, ConditionalState]:
        go = jnp.asarray(
            self.should_transform_fn(ctx.count, **(ctx.extra if self.forward_extra_args else {})), bool
        )
        updates, state = self.wrapped.step_if(
            go, updates, slots.inner_state, ctx, updates if self.passes_through else None
        )
        return updates, ConditionalState(state)


class conditionally_transform(conditionally_mask):
    """Apply `inner` when `should_transform_fn(count)` is true, and pass updates on unchanged otherwise.

    Args:
        inner: The transformation. Its state and its schedules advance only on the steps that it takes.
        should_transform_fn: From the number of calls so far to a bool. The count may be traced, so combine
            tests with `&` and `|`.
        forward_extra_args: Whether that function also gets the extra keywords of `update`, such as a loss.
    """

    passes_through = True
