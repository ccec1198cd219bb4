"""SOAP: Adam, run in the eigenbasis of Shampoo's two factors."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import Stage, lapack
from gradx.core.matrix import MatrixRule
from gradx.core.module import decay, hyper
from gradx.core.numerics import (
    divide,
    ema,
    gathered_mass,
    sqrt,
    underivable,
)
from gradx.core.precision import real_like
from gradx.core.products import SIDES, both_sides, diagonal_like, exact_product, gram, size
from gradx.core.ranges import COUNT, check_size
from gradx.core.rule import At
from gradx.core.traits import MIXING
from gradx.core.types import Array, Hyper, MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, side_adam, with_adamw
from gradx.rules.adam import adam_direction, adam_moments


class ScaleBySoapState(NamedTuple):
    mu: Any
    nu: Any
    left: Any
    right: Any
    left_basis: Any
    right_basis: Any


class scale_by_soap(MatrixRule):
    """Adam in the eigenbasis of the gradient's row and column covariances (Vyas et al., 2024).

    The first gradient only finds the bases, so the first update is zero. It cannot be differentiated.

    Args:
        b1: The decay of the first moment.
        b2: The decay of the second moment.
        eps: Added to the root of the second moment, before bias correction.
        shampoo_beta: The decay of the covariances, by default `b2`.
        precondition_every: The number of steps between refreshes of the bases.
        max_dim: A longer side is not rotated, and costs no state.
        matrices: The leaves to take, as in `matrix_shapes`. Others pass unchanged.
    """

    b1: Hyper = decay(default=0.95)
    b2: Hyper = decay(default=0.95)
    eps: Hyper = hyper(default=1e-8)
    _: dataclasses.KW_ONLY
    shampoo_beta: Hyper = decay(default=None)
    precondition_every: Hyper = hyper(default=10, within=COUNT, whole=True)
    max_dim: int = 10_000
    matrices: MaskOrFn = "all"

    squares_gradient = True
    traits = MIXING.but(either_way=True, like_param=("mu", "nu"))

    def validate(self) -> None:
        super().validate()
        check_size(self.max_dim, f"{self.title}: max_dim")

    def init_slots(self, zeros: Array) -> ScaleBySoapState:
        factors = [
            diagonal_like(zeros, side, value) if zeros.shape[side] <= self.max_dim else None
            for value in (0, 1)
            for side in SIDES
        ]
        return ScaleBySoapState(zeros, real_like(zeros), *factors)

    def transform(self, grad: Array, slots: Any, at: At, count: Array) -> tuple[Array, Any]:
        # The refresh that follows a step is put off until the next needs it, so that it can work in place.
        due = (count > 1) & ((count - 1) % self.precondition_every.astype(count.dtype) == 0)
        factors = slots.left, slots.right
        mu, nu, bases = jax.lax.switch(
            jnp.where(count == 1, 1, 2 * due),
            [lambda _, *kept: kept, _decomposed, _refreshed],
            *(factors, slots.mu, slots.nu, (slots.left_basis, slots.right_basis)),
        )
        rotated = jnp.where(count == 0, 0, both_sides(bases, grad, adjoint=True))
        steps = jnp.maximum(at.step - 1, 1)
        b1, b2 = (b._replace(mass=gathered_mass(b.value, b.rest, steps)) for b in (self.b1, self.b2))
        eps = self.eps / sqrt(b2.mass)
        moments = adam_moments(rotated, slots._replace(mu=mu, nu=nu), b1, b2)
        left, right = (
            None if factor is None else ema(factor, gram(grad, side), self.shampoo_beta or self.b2)
            for factor, side in zip(factors, SIDES, strict=True)
        )
        update = both_sides(bases, adam_direction(moments, b1, b2, eps))
        return update, ScaleBySoapState(moments.mu, moments.nu, left, right, *bases)


def _unit(factor: Array) -> Array:
    factor = underivable(factor, "SOAP's bases have no derivative where eigenvalues repeat.")
    return divide(factor, size(factor))


def _eigenbasis(factor: Array) -> Array:
    """Eigenvectors, by falling eigenvalue.

    One gradient leaves the longer side a null space, whose basis would be rounding noise, and so differ from
    device to device. There, the basis is the one that diagonalises a fixed ramp.
    """
    values, vectors = lapack.eigh(_unit(factor))
    null = values < 8 * jnp.finfo(values.dtype).eps
    ramp = jnp.linspace(0, 1, values.shape[1], dtype=values.dtype)
    within = gram(vectors.conj() * null[:, None] * jnp.sqrt(ramp)[:, None], 2)
    apart = jax.vmap(jnp.diag)(jnp.where(null, 0, 2 + ramp))
    return exact_product(vectors, lapack.eigh(within + apart)[1])[..., ::-1]


def _decomposed(factors: Any, mu: Array, nu: Array, bases: Any) -> tuple[Array, Array, Any]:
    return mu, nu, jax.tree.map(_eigenbasis, factors)


def _refreshed(factors: Any, mu: Array, nu: Array, bases: Any) -> tuple[Array, Array, Any]:
    """One power iteration on each basis. `mu` is rotated along, and `nu` only reordered."""
    fresh = list(bases)
    for index, (factor, basis, side) in enumerate(zip(factors, bases, SIDES, strict=True)):
        if factor is not None:
            image = exact_product(_unit(factor), basis)
            order = jnp.argsort(-jnp.sum(basis.conj() * image, 1).real)
            nu = jnp.take_along_axis(nu, jnp.expand_dims(order, 3 - side), side)
            fresh[index] = lapack.orthonormal_basis(jnp.take_along_axis(image, order[:, None], 2))
    return both_sides(fresh, both_sides(bases, mu), adjoint=True), nu, tuple(fresh)


def soap(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.95,
    b2: ScalarOrSchedule = 0.95,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.01,
    weight_decay_mask: MaskOrFn = None,
    *,
    shampoo_beta: ScalarOrSchedule | None = None,
    precondition_every: ScalarOrSchedule = 10,
    max_dim: int = 10_000,
    matrices: MaskOrFn = "all",
    adam_b1: ScalarOrSchedule = 0.95,
    adam_b2: ScalarOrSchedule = 0.95,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
) -> Stage:
    """SOAP: AdamW, run in the eigenbasis of each matrix's row and column covariances (Vyas et al., 2024).

        θ ← θ − learning_rate · (P · adam(Pᵀ g Q) · Qᵀ + weight_decay · θ)
        L ← shampoo_beta · L + (1 − shampoo_beta) · g gᵀ
        R ← shampoo_beta · R + (1 − shampoo_beta) · gᵀ g

    P and Q follow the eigenvectors of L and R. The first gradient only finds them. Do not use it where memory is short
    or the model's own step is cheap, nor under `jax.grad`: it cannot be differentiated.

    Start from a rate of 3e-3. It keeps 24 bytes a parameter for a square matrix, 8 + 8 (n/m + m/n) for one of n × m,
    and 8 for other leaves.

    Args:
        learning_rate: About how far a steady gradient moves each entry in a step, in the rotated basis.
        b1: How much of Adam's first moment survives a step.
        b2: How much of Adam's second moment survives a step.
        eps: Added to the root of the second moment, before bias correction.
        weight_decay: Each step takes `learning_rate * weight_decay` of a matrix away. It leaves AdamW's leaves
            alone.
        weight_decay_mask: The matrices to decay, by default all: path globs, a tree of bools, or a function
            from the params to one.
        shampoo_beta: How much of L and R survives a step, by default `b2`.
        precondition_every: The steps between refreshes of P and Q, each a QR decomposition. Raise it to save
            time.
        max_dim: A longer side, such as a vocabulary, is not rotated, and costs no factor.
        matrices: The leaves to take, as in `matrix_shapes`. The others get AdamW.
        adam_b1: AdamW's `b1`, for the other leaves.
        adam_b2: AdamW's `b2`, for the other leaves.
        adam_weight_decay: The weight decay of the other leaves.
        adam_learning_rate: The rate of the other leaves, by default `learning_rate`.
    """
    direction = scale_by_soap(
        b1,
        b2,
        eps,
        shampoo_beta=shampoo_beta,
        precondition_every=precondition_every,
        max_dim=max_dim,
        matrices=matrices,
    )
    decay, adam = decayed(weight_decay, weight_decay_mask), side_adam(adam_b1, adam_b2)
    return with_adamw(matrices, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)
