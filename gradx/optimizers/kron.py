"""PSGD Kron: fit one triangular factor for each side, by gradient descent, until they whiten the input."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx import rules
from gradx.core import Stage, chain, lapack, named
from gradx.core.matrix import MatrixRule
from gradx.core.module import BaseSchedule, child, hyper
from gradx.core.numerics import (
    abs_square,
    divide,
    safe_increment,
    sqrt,
    zero_count,
)
from gradx.core.precision import real_like
from gradx.core.products import SIDES, along, both_sides, diagonal_like, gram, size
from gradx.core.ranges import POSITIVE, UNIT, check_size
from gradx.core.rule import At
from gradx.core.traits import MIXING
from gradx.core.types import Array, Hyper, MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, side_adam, with_adamw
from gradx.rules.clipping import shrinkage
from gradx.rules.noise import hashable_key, key_data

_LARGEST_RMS = 1.1

_RELATIVE_NOISE = 2**-11.5  # The root of float32's epsilon.


class fading_fits(BaseSchedule):
    """1 for 500 steps, then falling to 0.03 by step 4,000."""

    def __call__(self, count: Any) -> Array:
        return jnp.clip(jnp.exp(-0.001 * (jnp.asarray(count, jnp.float32) - 500)), 0.03, 1)


class ScaleByKronState(NamedTuple):
    left: Any
    right: Any
    steps_since_fit: Any


class scale_by_kron(MatrixRule):
    """Whiten each matrix with two fitted factors, then limit its root mean square to 1.1 (Li, 2015 and 2024).

    Args:
        precond_lr: The step size of the fit.
        fit_share: The share of steps on which to fit. By default it falls from 1 at step 500 to 0.03.
        eps: The least noise that a fit adds. It bounds the factors when gradients vanish.
        max_dim: A longer side gets a diagonal factor.
        key: A JAX key or an integer seed, for the noise.
        matrices: The leaves to take, as in `matrix_shapes`. Others pass unchanged.
    """

    precond_lr: Hyper = hyper(default=0.1, within="[0, 1)")
    _: dataclasses.KW_ONLY
    fit_share: Hyper = hyper(default=fading_fits(), within=UNIT)
    eps: Hyper = hyper(default=1e-9, within=POSITIVE)
    max_dim: int = 8192
    key: Any = child(default=0)
    matrices: MaskOrFn = "all"

    squares_gradient = True
    traits = MIXING.but(either_way=True)
    shared = ("steps_since_fit",)

    def validate(self) -> None:
        super().validate()
        check_size(self.max_dim, f"{self.title}: max_dim")
        self.assign(key=hashable_key(self.key))

    def init_slots(self, zeros: Array) -> ScaleByKronState:
        left, right = (
            diagonal_like(zeros, side, 1)
            if 1 < zeros.shape[side] <= self.max_dim
            else real_like(jnp.take(zeros, 0, 3 - side), 1)
            for side in SIDES
        )
        return ScaleByKronState(left, right, zero_count())

    def transform(self, grad: Array, slots: Any, at: At, count: Array) -> tuple[Array, Any]:
        waited = safe_increment(slots.steps_since_fit)
        # In float32 for every batch, so that all agree. The margin absorbs the rounding of 1 / n.
        due = waited * self.fit_share.astype(jnp.float32) >= 1 - 1e-6
        factors = jax.lax.cond(due, lambda old: self._fit(old, grad, count), list, [slots.left, slots.right])
        # The factors may have grown while gradients were tiny, so the size is put back only after the limit.
        norm = size(grad)
        white = both_sides(factors, both_sides(factors, divide(grad, norm)), adjoint=True)
        limit = divide(_LARGEST_RMS * grad[0].size ** 0.5, size(white))
        update = white * (norm * shrinkage(norm, limit))
        return update, ScaleByKronState(factors[0], factors[1], jnp.where(due, 0, waited))

    def _fit(self, factors: list[Array], grad: Array, count: Array) -> list[Array]:
        # The matrices of a batch are fitted independently, so one draw serves them all.
        key = jax.random.fold_in(key_data(self.key), count)
        noise = jax.random.normal(
            key, grad.shape[1:], jnp.complex64 if jnp.iscomplexobj(grad) else jnp.float32
        )
        noise = jnp.broadcast_to(noise.astype(grad.dtype), grad.shape)
        damping = self.eps + _RELATIVE_NOISE * jnp.mean(jnp.abs(grad), SIDES, keepdims=True)
        signal, probe = both_sides(factors, grad + damping * noise), noise
        for factor, side in zip(factors, SIDES, strict=True):
            probe = _solve_adjoint(factor, probe, side)
        # The step depends only on their ratio, and at this scale their squares are safe.
        scale = jax.lax.stop_gradient(jnp.maximum(size(signal), size(probe)))
        left, right = (
            factor - self.precond_lr * _descent(factor, signal / scale, probe / scale, side)
            for factor, side in zip(factors, SIDES, strict=True)
        )
        # Only the product of their sizes matters, so they would drift apart.
        largest = [jnp.abs(jax.lax.stop_gradient(q)).reshape(len(q), -1).max(1) for q in (left, right)]
        ratio = sqrt(largest[1]) / sqrt(largest[0])
        return [(left.T * ratio).T, (right.T / ratio).T]


def _solve_adjoint(factor: Array, x: Array, side: int) -> Array:
    if factor.ndim == 2:
        return along(1 / factor, x, side)
    solve = functools.partial(jax.lax.linalg.triangular_solve, left_side=side == 1, transpose_a=side == 1)
    return lapack.in_small_batches(solve)(factor.conj(), x)


def _descent(factor: Array, signal: Array, probe: Array, side: int) -> Array:
    """The fit's gradient for one factor, over a bound on its curvature."""
    if factor.ndim == 2:
        a, b = (jnp.sum(abs_square(x), 3 - side) for x in (signal, probe))
        return factor * (a - b) / jnp.max(a + b, 1, keepdims=True)
    a, b = gram(signal, side), gram(probe, side)
    return along(jnp.triu(a - b), factor, 1) / _spectral_norm_from_below(a + b)


def _spectral_norm_from_below(square: Array) -> Array:
    """Two power iterations from the longest column."""
    longest = jnp.argmax(jnp.sum(abs_square(square), 1, keepdims=True), 2, keepdims=True)
    image = along(square, jnp.take_along_axis(square, longest, 2), 1)
    return size(along(square, image / size(image), 1))


def kron(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
    *,
    precond_lr: ScalarOrSchedule = 0.1,
    fit_share: ScalarOrSchedule | None = None,
    max_dim: int = 8192,
    key: Any = 0,
    matrices: MaskOrFn = "all",
    adam_b1: ScalarOrSchedule = 0.9,
    adam_b2: ScalarOrSchedule = 0.999,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
) -> Stage:
    """PSGD Kron: whiten each matrix's momentum with two triangular factors, fitted as it goes (Li, 2015).

        mu   ← b1 · mu + (1 − b1) · g
        P, Q ← one step of a fit that whitens m = mu / (1 − b1ᵏ), on a share of the steps
        D    ← Pᵀ P · m · Qᵀ Q, shrunk to a root mean square of at most 1.1
        θ    ← θ − learning_rate · (D + weight_decay · θ)

    P and Q start as identities. Do not use it for short runs or where the model's own step is cheap: by default it fits
    on each of the first 500 steps, and a step that fits is several times as slow as one that does not.

    Start from a rate of 3e-4, a third of AdamW's. It keeps 12 bytes a parameter for a square matrix, 4 + 4 (n/m + m/n)
    for one of n × m, and 8 for other leaves.

    Args:
        learning_rate: About the root mean square of a step, once the factors have settled.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn.
        weight_decay: Each step takes `learning_rate * weight_decay` of a matrix away. It leaves AdamW's leaves
            alone.
        weight_decay_mask: The matrices to decay, by default all: path globs, a tree of bools, or a function
            from the params to one.
        precond_lr: The step size of the fit. Higher adapts sooner, but leaves noisier factors.
        fit_share: The share of steps on which to fit. By default it falls from 1 at step 500 to 0.03.
        max_dim: A longer side, such as a vocabulary, gets a diagonal factor.
        key: A JAX key or an integer seed, for the noise that the fit uses.
        matrices: The leaves to take, as in `matrix_shapes`. The others get AdamW.
        adam_b1: AdamW's `b1`, for the other leaves.
        adam_b2: AdamW's `b2`, for the other leaves.
        adam_weight_decay: The weight decay of the other leaves.
        adam_learning_rate: The rate of the other leaves, by default `learning_rate`.
    """
    share = fading_fits() if fit_share is None else fit_share
    direction = chain(
        rules.ema(named("b1", b1)),
        scale_by_kron(precond_lr, fit_share=share, max_dim=max_dim, key=key, matrices=matrices),
    )
    decay, adam = decayed(weight_decay, weight_decay_mask), side_adam(adam_b1, adam_b2)
    return with_adamw(matrices, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)
