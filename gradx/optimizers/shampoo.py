"""Shampoo: whiten both sides of a matrix, and graft on another method's step length."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import Stage, lapack
from gradx.core.matrix import MatrixRule
from gradx.core.module import decay, hyper
from gradx.core.numerics import (
    Decay,
    debiased,
    divide,
    ema,
)
from gradx.core.precision import real_like
from gradx.core.products import SIDES, along, both_sides, diagonal_like, gram, size
from gradx.core.ranges import COUNT, UNIT, check_choice, check_size
from gradx.core.rule import At
from gradx.core.traits import MIXING, Traits
from gradx.core.types import Array, Hyper, MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, side_adam, with_adamw
from gradx.rules.adam import adam_direction, adam_moments


class ScaleByShampooState(NamedTuple):
    mu: Any
    nu: Any
    left: Any
    right: Any
    left_root: Any
    right_root: Any


class scale_by_shampoo(MatrixRule):
    """Momentum, between inverse fourth roots of the gradient's covariances (Gupta et al., 2018).

    Args:
        b1: The decay of the momentum.
        b2: The decay of Adam's second moment.
        eps: Adam's `eps`.
        graft: Whose step length each block takes: that of "adam", "sgd", or with `None` its own. Until the
            first roots are ready, steps are that method's, or plain momentum.
        shampoo_beta: The decay of the covariances, by default `b2`. With 1 they are sums, as in Adagrad.
        precondition_every: The number of steps between decompositions, and before the first.
        matrix_eps: Eigenvalues are raised to this share of their matrix's norm. Below, they are noise.
        block_size: Longer sides are cut into equal blocks, each with factors of its own.
        matrices: The leaves to take, as in `matrix_shapes`. Others pass unchanged.
    """

    b1: Hyper = decay(default=0.9)
    b2: Hyper = decay(default=0.999)
    eps: Hyper = hyper(default=1e-8)
    _: dataclasses.KW_ONLY
    graft: str | None = "adam"
    shampoo_beta: Hyper = decay(default=None, within=UNIT)
    precondition_every: Hyper = hyper(default=10, within=COUNT, whole=True)
    matrix_eps: Hyper = hyper(default=1e-6, within="(0, 1]")
    block_size: int = 1024
    matrices: MaskOrFn = "all"

    squares_gradient = True

    @property
    def traits(self) -> Traits:
        return MIXING.but(either_way=True, like_param=("mu", "nu"), block_size=self.block_size)

    def validate(self) -> None:
        super().validate()
        check_choice(self.graft, ("adam", "sgd", None), f"{self.title}: graft")
        check_size(self.block_size, f"{self.title}: block_size")

    def init_slots(self, zeros: Array) -> ScaleByShampooState:
        factors = [diagonal_like(zeros, side, value) for value in (0, 1) for side in SIDES]
        return ScaleByShampooState(zeros, real_like(zeros) if self.graft == "adam" else None, *factors)

    def transform(self, grad: Array, slots: Any, at: At, count: Array) -> tuple[Array, Any]:
        if self.graft == "adam":
            slots = adam_moments(grad, slots, self.b1, self.b2)
            guide = adam_direction(slots, self.b1, self.b2, self.eps)
        else:
            slots = slots._replace(mu=ema(slots.mu, grad, self.b1))
            guide = debiased(slots.mu, self.b1)

        # The factors are kept as means, already corrected, since a sum would overflow.
        beta = self.shampoo_beta or self.b2
        summing = beta.rest == 0
        share = Decay(None, jnp.where(summing, 1 / at.step, divide(beta.rest, beta.mass)))
        factors = [
            ema(old, gram(grad, side), share)
            for old, side in zip((slots.left, slots.right), SIDES, strict=True)
        ]

        def decompose(old: list[Array]) -> list[Array]:
            new = [
                _inverse_root(f, self.matrix_eps) * jnp.where(summing, at.step, 1) ** -0.25 for f in factors
            ]
            return [
                jnp.where(jnp.isfinite(size(root)), root, kept) for root, kept in zip(new, old, strict=True)
            ]

        period = self.precondition_every.astype(count.dtype)
        roots = jax.lax.cond(
            count % period == period - 1, decompose, list, [slots.left_root, slots.right_root]
        )
        update = both_sides(roots, debiased(slots.mu, self.b1))
        if self.graft is not None:
            update = divide(update, size(update)) * size(guide)
        update = jnp.where(count < period - 1, guide, update)
        return update, ScaleByShampooState(slots.mu, slots.nu, *factors, *roots)


def _inverse_root(factor: Array, floor: Array) -> Array:
    norm = size(factor)
    norm = jnp.where(norm == 0, 1, norm)
    return _unit_inverse_root(factor / norm, floor) * jnp.exp(-0.25 * jnp.log(norm))


@jax.custom_jvp
def _unit_inverse_root(factor: Array, floor: Array) -> Array:
    values, vectors = lapack.eigh(factor)
    return gram(along(jnp.maximum(values, floor) ** -0.125, vectors, 2), 1)


@_unit_inverse_root.defjvp
def _unit_inverse_root_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Daleckii and Krein's formula, which unlike the derivative of `eigh` holds where eigenvalues repeat."""
    factor, floor = primals
    values, vectors = lapack.eigh(factor)
    raised = jnp.maximum(values, floor)
    (r, s), (e, f), (c, d) = ((x[:, :, None], x[:, None, :]) for x in (raised**-0.25, values, raised))
    # (r - s) / (c - d), without the subtractions.
    slope = -(r**4 / (r + s)) * (s**4 / (r**2 + s**2))
    through_floor = jnp.where((e > floor) & (f > floor), 1, divide(c - d, e - f))
    rotate = functools.partial(both_sides, (vectors, vectors.conj()))
    floored = jnp.eye(values.shape[1], dtype=values.dtype) * (e <= floor)
    change = through_floor * rotate(tangents[0], adjoint=True) + floored * tangents[1]
    return _unit_inverse_root(*primals), rotate(slope * change)


def shampoo(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
    *,
    graft: str | None = "adam",
    shampoo_beta: ScalarOrSchedule | None = None,
    precondition_every: ScalarOrSchedule = 10,
    matrix_eps: ScalarOrSchedule = 1e-6,
    block_size: int = 1024,
    matrices: MaskOrFn = "all",
    adam_b1: ScalarOrSchedule = 0.9,
    adam_b2: ScalarOrSchedule = 0.999,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
) -> Stage:
    """Shampoo: whiten both sides of each matrix's momentum, and step as far as Adam would (Gupta et al., 2018).

        L ← shampoo_beta · L + (1 − shampoo_beta) · g gᵀ
        R ← shampoo_beta · R + (1 − shampoo_beta) · gᵀ g
        D ← L^(−1/4) · m · R^(−1/4), where m is Adam's first moment
        θ ← θ − learning_rate · (D · ‖Adam's direction‖ / ‖D‖ + weight_decay · θ)

    L, R and m are corrected for starting at zero. Until the first roots are ready, the steps are Adam's. Do not use it
    where memory is short, or where the model's own step is too cheap to hide two eigendecompositions for each block.

    Start from a rate of 1e-3. It keeps 24 bytes a parameter for a square matrix, 8 + 8 (n/m + m/n) for a block of
    n × m, and 8 for other leaves.

    Args:
        learning_rate: Multiplies the step. With Adam's graft, AdamW's rate carries over.
        b1: How much of the momentum survives a step.
        b2: How much of Adam's second moment survives a step.
        eps: Adam's `eps`, in the direction whose length is taken.
        weight_decay: Each step takes `learning_rate * weight_decay` of a matrix away. It leaves AdamW's leaves
            alone.
        weight_decay_mask: The matrices to decay, by default all: path globs, a tree of bools, or a function
            from the params to one.
        graft: Whose step length each block takes: that of "adam", of "sgd", or with `None` its own. The last
            two keep 4 bytes fewer.
        shampoo_beta: How much of L and R survives a step, by default `b2`. With 1 they are sums, as in the
            paper.
        precondition_every: The steps between decompositions, and before the first. Raise it to save time.
        matrix_eps: Eigenvalues are raised to this share of their matrix's norm. Below, they are noise.
        block_size: Longer sides are cut into equal blocks, each with factors of its own.
        matrices: The leaves to take, as in `matrix_shapes`. The others get AdamW.
        adam_b1: AdamW's `b1`, for the other leaves.
        adam_b2: AdamW's `b2`, for the other leaves.
        adam_weight_decay: The weight decay of the other leaves.
        adam_learning_rate: The rate of the other leaves, by default `learning_rate`.
    """
    direction = scale_by_shampoo(
        b1,
        b2,
        eps,
        graft=graft,
        shampoo_beta=shampoo_beta,
        precondition_every=precondition_every,
        matrix_eps=matrix_eps,
        block_size=block_size,
        matrices=matrices,
    )
    decay, adam = decayed(weight_decay, weight_decay_mask), side_adam(adam_b1, adam_b2)
    return with_adamw(matrices, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)
