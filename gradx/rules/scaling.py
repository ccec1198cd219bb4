"""Rules that keep no state and multiply, shift or replace the updates."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import numerics
from gradx.core.context import Context
from gradx.core.module import hyper, value_at
from gradx.core.ranges import ANY, NONNEGATIVE, check_range, is_traced
from gradx.core.roles import Role
from gradx.core.rule import At, Elementwise, PerLeaf
from gradx.core.stage import Stage
from gradx.core.traits import LINEAR, MIXING, ORDERED
from gradx.core.types import Array, Hyper, Leaves

# Where a schedule is probed for its sign. Several steps, since a warm-up starts at zero.
_PROBES = (0, 1, 30, 1000, 100_000)


def role_of_factor(factor: Any) -> Role | None:
    """The role of a stage that multiplies by `factor`, which is a number or a schedule."""
    values: list[Any] = []
    with jax.ensure_compile_time_eval(), contextlib.suppress(IndexError):  # A schedule may be a short table.
        values.extend(value_at(factor, np.int32(count)) for count in _PROBES)
    if is_traced(values):
        return Role.MAY_SET_STEP
    return Role.SETS_STEP if any(np.any(np.asarray(value) < 0) for value in values) else None


class identity(Stage):
    """Pass updates on unchanged."""

    traits = LINEAR

    def step(self, updates: Leaves, slots: None, ctx: Context) -> tuple[Leaves, None]:
        return updates, None


class set_to_zero(Elementwise):
    """Replace updates by zeros. As a group of `partition`, it holds that group still."""

    traits = LINEAR

    def role(self) -> Role:
        return Role.HOLDS_STILL

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return jnp.full_like(grad, -0.0)


class scale(Elementwise):
    """Multiply updates by `step_size`.

    Args:
        step_size: A number or a schedule. A negative one turns gradients into descent steps.
    """

    step_size: Hyper = hyper(within=ANY)

    traits = LINEAR

    def role(self) -> Role | None:
        return role_of_factor(self.step_size)

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return grad * self.step_size


class scale_by_schedule(Elementwise):
    """Multiply updates by `step_size_fn(count)`, keeping its sign.

    Args:
        step_size_fn: From the step count, which starts at 0, to the factor. To descend at a positive rate,
            use `scale_by_learning_rate`.
    """

    step_size_fn: Hyper = hyper(within=ANY)

    traits = LINEAR

    def role(self) -> Role | None:
        return role_of_factor(self.step_size_fn)

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return grad * self.step_size_fn


class scale_by_learning_rate(Elementwise):
    """Multiply updates by minus the rate, so that adding them descends.

    Args:
        learning_rate: A number or a schedule. With `None`, updates pass unchanged.
        flip_sign: Set it to false to keep the sign, as when another stage negates the updates.
    """

    learning_rate: Hyper = hyper(default=None, within=ANY)
    _: dataclasses.KW_ONLY
    flip_sign: bool = True

    traits = LINEAR

    def validate(self) -> None:
        rate = self.learning_rate
        if rate is not None and self.flip_sign:
            for level in rate.levels() if callable(rate) else [rate]:
                check_range(level, NONNEGATIVE, f"{self.title}: {self.public_name('learning_rate')}")

    def role(self) -> Role | None:
        if self.learning_rate is None:
            return None
        return Role.SETS_STEP if self.flip_sign else role_of_factor(self.learning_rate)

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        if self.learning_rate is None:
            return grad
        return grad * (-self.learning_rate if self.flip_sign else self.learning_rate)


class negate(Elementwise):
    """Turn a step uphill into the same step downhill."""

    traits = LINEAR

    def role(self) -> Role:
        return Role.SETS_STEP

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return -grad


class ascend(negate):
    """Turn the gradient round, so that the optimizer which follows maximizes."""

    def role(self) -> Role:
        return Role.MAXIMIZES


class scale_by_sign(Elementwise):
    """Keep only the sign of each entry."""

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return numerics.sign(grad)


class centralize(PerLeaf):
    """Subtract from each leaf of two or more axes its mean over all axes but the first (Yong et al., 2020)."""

    traits = MIXING

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        if grad.ndim < 2:
            return grad
        return grad - jnp.mean(grad, range(1, grad.ndim), keepdims=True)


class keep_params_nonnegative(Elementwise):
    """Shorten any update that would take its param below zero. It belongs at the end of a chain."""

    reads_params = True
    traits = ORDERED.but(constrains=True)

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return jnp.maximum(grad, -at.param)
