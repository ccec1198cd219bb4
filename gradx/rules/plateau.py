"""Shortening steps when the loss stops falling."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.context import Context
from gradx.core.factors import scaled
from gradx.core.module import hyper
from gradx.core.numerics import safe_increment, zero_count
from gradx.core.ranges import COUNT, UNIT
from gradx.core.stage import Stage
from gradx.core.traits import ISOTROPIC
from gradx.core.types import Hyper, Leaves


class ReduceLROnPlateauState(NamedTuple):
    scale: Any
    best_value: Any
    plateau_count: Any
    cooldown_count: Any
    values_seen: Any
    avg_value: Any


def observe(slots: ReduceLROnPlateauState, value: Any) -> ReduceLROnPlateauState:
    """`slots`, with one more value toward the next check."""
    seen = safe_increment(slots.values_seen)
    count = slots.values_seen.astype(slots.avg_value.dtype)
    return slots._replace(values_seen=seen, avg_value=(count * slots.avg_value + value) / (count + 1))


def with_value(opt_state: Any, value: Any) -> Any:
    """An optimizer's state, once each `reduce_on_plateau` in it has observed `value`."""

    def is_plateau(node: Any) -> bool:
        return isinstance(node, ReduceLROnPlateauState)

    def told(node: Any) -> Any:
        return observe(node, jnp.asarray(value, node.avg_value.dtype)) if is_plateau(node) else node

    return jax.tree.map(told, opt_state, is_leaf=is_plateau)


class reduce_on_plateau(Stage):
    """Multiply updates by a scale that falls when the loss stalls. Pass it as `update(..., value=loss)`.

    It goes after the optimizer, and `tree.get(state, "scale")` reads the scale. In a `fit` or `sweep` that
    evaluates on the way, its values are the evaluations. In any other they are the losses, and unless
    you raise `accumulation_size`, each check takes the mean over an epoch.

    Args:
        factor: What multiplies the scale at each plateau.
        patience: The number of checks without improvement that make a plateau.
        rtol: An improvement must exceed this share of the best value's size, plus `atol`.
        atol: See `rtol`.
        cooldown: The number of checks to ignore after each fall.
        accumulation_size: The number of values to average for each check.
        min_scale: The lowest scale.
    """

    factor: Hyper = hyper(default=0.1, within="(0, 1)")
    patience: Hyper = hyper(default=10, whole=True)
    rtol: Hyper = hyper(default=1e-4, within=UNIT)
    atol: Hyper = hyper(default=0.0)
    cooldown: Hyper = hyper(default=0, whole=True)
    accumulation_size: Hyper = hyper(default=1, within=COUNT, whole=True)
    min_scale: Hyper = hyper(default=0.0)

    keywords = ("value", "check_every")
    traits = ISOTROPIC

    def start(self, ctx: Context) -> ReduceLROnPlateauState:
        scale, best, average = (jnp.full((), value, ctx.dtype) for value in (1, jnp.inf, 0))
        return ReduceLROnPlateauState(scale, best, zero_count(), zero_count(), zero_count(), average)

    def step(self, updates: Leaves, slots: Any, ctx: Context) -> tuple[Leaves, ReduceLROnPlateauState]:
        dtype = slots.scale.dtype
        rule = self.resolved(ctx.count, dtype)
        # A driver says how many losses make one check, or passes 0 and calls `with_value` itself.
        if period := ctx.extra.get("check_every", 1):
            value = jnp.asarray(ctx.keyword("value", self.title), dtype)
            if value.ndim:
                raise ValueError(
                    f"{self.title}: value must be a scalar, but has shape {value.shape}. Pass its mean."
                )
            slots = observe(slots, value)
        size = jnp.where(rule.accumulation_size == 1, max(period, 1), rule.accumulation_size)
        due = slots.values_seen >= size
        slots = jax.tree.map(
            lambda new, old: jnp.where(due, new, old).astype(old.dtype), rule._check(slots), slots
        )
        return scaled(updates, slots.scale), slots

    def _check(self, slots: ReduceLROnPlateauState) -> ReduceLROnPlateauState:
        best = slots.best_value
        margin = self.rtol * jnp.where(jnp.isfinite(best), jnp.abs(best), 0) + self.atol
        improved, cooling = slots.avg_value < best - margin, slots.cooldown_count > 0
        stalled = jnp.where(improved | cooling, 0, safe_increment(slots.plateau_count))
        falls = stalled >= jnp.maximum(self.patience, 1)
        return ReduceLROnPlateauState(
            scale=jnp.maximum(jnp.where(falls, slots.scale * self.factor, slots.scale), self.min_scale),
            best_value=jnp.where(improved, slots.avg_value, best),
            plateau_count=jnp.where(falls, 0, stalled),
            cooldown_count=jnp.where(falls, self.cooldown, slots.cooldown_count - cooling),
            values_seen=0,
            avg_value=0,
        )
