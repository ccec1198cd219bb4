"""Rules that keep second moments along a leaf's axes instead of for each entry, to save memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.module import decay, hyper
from gradx.core.numerics import (
    Decay,
    abs_square,
    below_overflow,
    divide,
    divide_by_root,
    ema,
    largest_squarable,
    saturate,
    sqrt,
)
from gradx.core.precision import real_like, reduced_like
from gradx.core.ranges import ANY, UNIT, check_size
from gradx.core.rule import At, PerLeaf
from gradx.core.traits import DIAGONAL
from gradx.core.types import Array, Hyper


class FactoredState(NamedTuple):
    v_row: Any
    v_col: Any
    v: Any


def _mean_square(grad: Array, axis: int, negated: bool) -> Array:
    # Limited after the sum, since XLA would write out a saturated copy of the gradient to reduce it.
    # The same goes for squares that two sums share, so one of them sums their negatives.
    total = -jnp.sum((grad * -grad.conj()).real, axis) if negated else jnp.sum(abs_square(grad), axis)
    mean = total / max(grad.shape[axis], 1)
    return jnp.minimum(mean, largest_squarable(grad.dtype) ** 2)


class scale_by_factored_rms(PerLeaf):
    """Adafactor's RMSProp, with a row and a column of averages for each matrix (Shazeer and Stern, 2018).

    Args:
        factored: Whether to factor at all. If false, every entry keeps its own average, in 4 bytes.
        decay_rate: The averages decay by 1 − k^−decay_rate at step k. Lower forgets sooner; 1 gives a plain
            mean.
        step_offset: The step from which k is counted. Until then, the averages hold only the latest square.
        min_dim_size_to_factor: A leaf is factored if its two longest axes both reach this length. Lower it to
            save memory on small matrices too.
        epsilon: A floor on squared gradients, which keeps rows of zeros from dividing by zero.
        decay_rate_fn: Your own decay for step k, called as `decay_rate_fn(k - 1, decay_rate)`.
    """

    factored: bool = True
    decay_rate: Hyper = hyper(default=0.8)
    step_offset: Hyper = hyper(default=0, within=ANY)
    min_dim_size_to_factor: int = 128
    epsilon: Hyper = hyper(default=1e-30)
    decay_rate_fn: Callable[[Any, Any], Any] | None = None

    traits = DIAGONAL

    def validate(self) -> None:
        check_size(self.min_dim_size_to_factor, "min_dim_size_to_factor", least=0)

    def _factored_axes(self, shape: tuple[int, ...]) -> list[int]:
        """The second longest axis and the longest, or none."""
        axes = sorted(range(len(shape)), key=shape.__getitem__)[-2:]
        return (
            axes if self.factored and len(axes) == 2 and shape[axes[0]] >= self.min_dim_size_to_factor else []
        )

    def slot_axes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        dropped = zip(("v_col", "v_row"), self._factored_axes(shape), strict=False)
        return {slot: tuple(axis for axis in range(len(shape)) if axis != gone) for slot, gone in dropped}

    def init_slots(self, param: Array) -> FactoredState:
        if not (axes := self.slot_axes(param.shape)):
            return FactoredState(None, None, real_like(param))
        return FactoredState(reduced_like(param, axes["v_row"]), reduced_like(param, axes["v_col"]), None)

    def common(self, step: Array) -> Decay:
        step = jnp.maximum(step - self.step_offset, 1)
        if self.decay_rate_fn is None:
            return Decay(None, step**-self.decay_rate)
        return Decay(None, 1 - self.decay_rate_fn(step.astype(jnp.int32) - 1, self.decay_rate))

    def advance(self, grad: Array, slots: FactoredState, at: At) -> FactoredState:
        if not (axes := self._factored_axes(grad.shape)):
            return slots._replace(v=ema(slots.v, abs_square(saturate(grad)) + self.epsilon, at.common))
        v_col, v_row = (
            ema(average, _mean_square(grad, axis, axis == axes[0]) + self.epsilon, at.common)
            for average, axis in zip((slots.v_col, slots.v_row), axes, strict=True)
        )
        return slots._replace(v_row=v_row, v_col=v_col)

    def emit(self, grad: Array, slots: FactoredState, at: At) -> Array:
        if not (axes := self._factored_axes(grad.shape)):
            return divide_by_root(saturate(grad), slots.v)
        shorter, longer = axes
        rows, columns = jnp.expand_dims(slots.v_row, longer), jnp.expand_dims(slots.v_col, shorter)
        overall = jnp.sum(rows / max(grad.shape[shorter], 1), shorter, keepdims=True)
        return saturate(grad) * divide_by_root(1.0, columns) * divide_by_root(sqrt(overall), rows)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _largest(squares: Array, axes: tuple[int, ...]) -> Array:
    return jnp.max(squares, axes, initial=0)


@_largest.defjvp
def _largest_jvp(axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # JAX's own rule looks for entries equal to the maximum. If XLA recomputes them with other rounding it
    # finds none, and divides 0 by 0.
    largest = _largest(*primals, axes)
    near = primals[0] >= jnp.expand_dims(largest, axes) * (1 - 4 * jnp.finfo(largest.dtype).eps)
    return largest, divide(jnp.sum(tangents[0], axes, where=near), jnp.sum(near, axes, largest.dtype))


class ScaleBySM3State(NamedTuple):
    mu: Any
    nu: Any


class scale_by_sm3(PerLeaf):
    """SM3: Adagrad with one vector of bounds for each axis, then momentum (Anil et al., 2019).

    Args:
        b1: The decay of the moving average of the results. Higher is smoother; 0 means no momentum.
        b2: At 1 the bounds are of a sum, so steps shrink for good. Below 1 they are of a moving average.
        eps: Keeps the step short where gradients have been near zero.
    """

    b1: Hyper = decay(default=0.9, within=UNIT)
    b2: Hyper = decay(default=1.0, within=UNIT)
    eps: Hyper = hyper(default=1e-8)

    squares_gradient = True
    traits = DIAGONAL

    def init_slots(self, param: Array) -> ScaleBySM3State:
        bounds = [reduced_like(param, (axis,)) for axis in range(param.ndim)] or [real_like(param)]
        return ScaleBySM3State(bounds, jnp.zeros_like(param))

    def advance(self, grad: Array, slots: ScaleBySM3State, at: At) -> ScaleBySM3State:
        others = [tuple(axis for axis in range(grad.ndim) if axis != kept) for kept in range(len(slots.mu))]
        tightest = functools.reduce(jnp.minimum, map(jnp.expand_dims, slots.mu, others))
        weight = jnp.where(self.b2.rest == 0, 1, self.b2.rest)
        total = self.b2.value * tightest + weight * abs_square(grad)
        bounds = [below_overflow(_largest(total, axes)) for axes in others]
        return ScaleBySM3State(bounds, ema(slots.nu, divide_by_root(grad, total + self.eps), self.b1))

    def emit(self, grad: Array, slots: ScaleBySM3State, at: At) -> Array:
        return slots.nu
