"""Muon: momentum, made nearly orthogonal by the Newton-Schulz iteration."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from gradx.core import Stage, chain, lapack, named
from gradx.core.matrix import MatrixRule
from gradx.core.module import decay, hyper
from gradx.core.numerics import (
    divide,
    ema,
    sqrt,
)
from gradx.core.precision import slot_like
from gradx.core.products import along, exact_product, gram, quick_product, size
from gradx.core.ranges import check_choice, check_size
from gradx.core.rule import At
from gradx.core.types import Array, Hyper, MaskOrFn, ScalarOrSchedule
from gradx.core.views import View
from gradx.core.xla import by_platform
from gradx.optimizers.common_stages import decayed, side_adam, with_adamw
from gradx.rules.adam import Moments

Rows: TypeAlias = Sequence[Sequence[float]]


STANDARD = (3.4445, -4.775, 2.0315)

# Jiacheng You, 2025. Optax calls them "dion".
_TUNED = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)

# Amsel et al., 2025.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)

_CONVERGED = (1.875, -1.25, 0.375)

# Polar Express diverges just past the range that it was fitted to, so each row's input is shrunk by this.
_SAFETY = 1.05


def coefficient_rows(ns_coeffs: Any, ns_steps: int) -> Rows:
    """One row (a, b, c) for each iteration."""
    check_size(ns_steps, "ns_steps")
    if isinstance(ns_coeffs, str):
        safe = [(a / _SAFETY, b / _SAFETY**3, c / _SAFETY**5) for a, b, c in _POLAR_EXPRESS]
        presets = {
            "standard": STANDARD,
            "dion": _TUNED,
            "polar_express": [*safe, *[_CONVERGED] * ns_steps][:ns_steps],
        }
        check_choice(ns_coeffs, tuple(presets), "ns_coeffs")
        ns_coeffs = presets[ns_coeffs]
    table = np.asarray(ns_coeffs, float)
    table = np.tile(table, (ns_steps, 1)) if table.ndim == 1 else table
    if table.shape[1:] != (3,) or not 1 <= len(table) <= ns_steps or not np.isfinite(table).all():
        raise ValueError(
            f"ns_coeffs must be three finite numbers, or up to ns_steps={ns_steps} rows of three, "
            f"but is {ns_coeffs}."
        )
    return tuple(map(tuple, table.tolist()))


def newton_schulz(x: Array, rows: Rows, side: int) -> Array:
    """Map each singular value s of `x` to a s + b s³ + c s⁵, once for each row. `side` is the shorter one.

    No singular value may be above 1.
    """
    return by_platform(
        x, cpu=lambda x: _restarting(x, rows, side), accelerator=lambda x: _in_float16(x, rows, side)
    )


def _in_float16(x: Array, rows: Rows, side: int) -> Array:
    """Only the products' operands are narrow. Rounding `x` itself would drown its small singular values."""
    for a, b, c in rows:
        square = quick_product(x, x.conj().mT) if side == 1 else quick_product(x.conj().mT, x)
        terms = _even_terms(square, b, c, quick_product)
        x = a * x + (quick_product(terms, x) if side == 1 else quick_product(x, terms))
    return x


def _restarting(x: Array, rows: Rows, side: int) -> Array:
    """The Gram form, begun afresh every few rows, since its rounding errors grow with each."""
    if x.shape[3 - side] <= 1.5 * x.shape[side]:  # The Gram matrix is hardly the smaller.
        starts = list(range(len(rows)))
    elif len(rows) <= 5 and set(rows) == {STANDARD}:  # These gentle rows keep three digits with no restart.
        starts = [0]
    else:
        starts = [0, *range(2, len(rows), 3)]
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
        x = _through_gram(x, rows[start:end], side)
    return x


def _even_terms(square: Array, b: float, c: float, times: Any) -> Array:
    return b * square + c * times(square, square)


def _through_gram(x: Array, rows: Rows, side: int) -> Array:
    """The same map, iterating on the small Gram matrix and touching `x` only twice (Zhang et al., 2026)."""
    square, total = gram(x, side), jnp.eye(x.shape[side], dtype=x.dtype)
    for index, (a, b, c) in enumerate(rows):
        terms = _even_terms(square, b, c, exact_product)
        total = a * total + (exact_product(total, terms) if index else terms)
        if index < len(rows) - 1:
            half = a * square + exact_product(square, terms)
            square = a * half + exact_product(terms, half)
    return along(total, x, side)


class orthogonalize(MatrixRule):
    """Bring each matrix's singular values near 1, keeping its singular vectors (Jordan et al., 2024).

    Args:
        ns_coeffs: One row (a, b, c) of the iteration to repeat, a table of rows, "standard", "dion" (five
            tuned rows) or "polar_express". Five rows leave values 30% from 1; ten of the last converge.
        ns_steps: The number of iterations. A table may hold fewer.
        eps: Added to the norm that divides each matrix first.
        consistent_rms: The root mean square to aim for; with 0.2, AdamW's rate and weight decay carry over.
            By default the result is scaled by √max(1, outputs / inputs).
        preconditioning: The first divisor: the "frobenius", "spectral" or "schatten" 4-norm, or "aol", one
            for each row.
        adaptive: Whether to multiply each leaf by its inner product with the input.
        matrices: The leaves to take, as in `matrix_shapes`. Others pass unchanged.
    """

    ns_coeffs: Any = STANDARD
    ns_steps: int = 5
    eps: Hyper = hyper(default=1e-8)
    _: dataclasses.KW_ONLY
    consistent_rms: Hyper = hyper(default=None)
    preconditioning: str = "frobenius"
    adaptive: bool = False
    matrices: MaskOrFn = "hidden"

    def validate(self) -> None:
        super().validate()
        self.assign(ns_coeffs=coefficient_rows(self.ns_coeffs, self.ns_steps))
        check_choice(self.preconditioning, ("frobenius", "spectral", "aol", "schatten"), "preconditioning")

    def _divisor(self, x: Array, side: int) -> Array:
        norm = size(x)
        if self.preconditioning == "frobenius":
            return norm + self.eps
        unit = divide(x, norm)
        if self.preconditioning == "spectral":
            return norm * lapack.singular_values(unit)[:, :1, None] + self.eps
        square = gram(unit, side)
        bound = (
            size(square)
            if self.preconditioning == "schatten"
            else jnp.abs(square).sum(3 - side, keepdims=True)
        )
        return jnp.maximum(norm * sqrt(bound), sqrt(self.eps))

    def transform(self, grad: Array, slots: None, at: At, count: Array) -> tuple[Array, None]:
        side = 1 if grad.shape[1] <= grad.shape[2] else 2
        return newton_schulz(divide(grad, self._divisor(grad, side)), self.ns_coeffs, side), None

    def finish(self, update: Array, grad: Array, view: View) -> Array:
        if self.adaptive:
            update = jnp.sum(grad.conj() * update) * update
        return self._lengthened(update, *view.shape[1:])

    def _lengthened(self, update: Array, inputs: int, outputs: int) -> Array:
        if self.consistent_rms is None:
            return update * max(1, outputs / inputs) ** 0.5
        return update * (self.consistent_rms * max(inputs, outputs) ** 0.5)


class orthogonalize_only(orthogonalize):
    """`orthogonalize`, with no factor for a matrix's shape."""

    def _lengthened(self, update: Array, inputs: int, outputs: int) -> Array:
        return update


class MuonState(NamedTuple):
    mu: Any


class muon_momentum(Moments):
    """Adam's corrected first moment, by itself."""

    b1: Hyper = decay()
    mu_dtype: Any = None
    nesterov: bool = True

    squares_gradient = False

    def init_slots(self, param: Array) -> MuonState:
        return MuonState(slot_like(param, self.mu_dtype))

    def advance(self, grad: Array, slots: MuonState, at: At) -> MuonState:
        return MuonState(ema(slots.mu, grad, self.b1))

    def emit(self, grad: Array, slots: MuonState, at: At) -> Array:
        return self.numerator(grad, slots)


def scale_by_muon(
    ns_coeffs: Any = STANDARD,
    ns_steps: int = 5,
    beta: ScalarOrSchedule = 0.95,
    eps: ScalarOrSchedule = 1e-8,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    weight_dimension_numbers: MaskOrFn = None,
) -> Stage:
    """Muon's direction: momentum, made nearly orthogonal (Jordan et al., 2024).

        mu ← beta · mu + (1 − beta) · g
        X  ← orthogonalize(m), where m is mu corrected for its start, or with `nesterov` its forecast

    It has no rate, and unlike `muon` no factor for a matrix's shape. A leaf that is not taken for a matrix gets m
    itself. It keeps 4 bytes a parameter.

    Args:
        ns_coeffs: The iteration's coefficients, as in `orthogonalize`.
        ns_steps: The number of iterations, which are most of what a step costs.
        beta: How much of `mu` survives a step. Higher is smoother but slower to turn.
        eps: Added to the norm that divides each matrix.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        nesterov: Whether to take a forecast of the next `mu`, which reacts sooner.
        adaptive: Whether to multiply each leaf's result by its inner product with m.
        preconditioning: What divides m first, as in `orthogonalize`.
        weight_dimension_numbers: The leaves to take, as in `matrix_shapes`. The default is "2d".
    """
    matrices = "2d" if weight_dimension_numbers is None else weight_dimension_numbers
    return chain(
        muon_momentum(named("beta", beta), mu_dtype=mu_dtype, nesterov=nesterov),
        orthogonalize_only(
            ns_coeffs, ns_steps, eps, preconditioning=preconditioning, adaptive=adaptive, matrices=matrices
        ),
    )


def muon(
    learning_rate: ScalarOrSchedule,
    ns_coeffs: Any = STANDARD,
    ns_steps: int = 5,
    beta: ScalarOrSchedule = 0.95,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: ScalarOrSchedule = 0.9,
    adam_b2: ScalarOrSchedule = 0.999,
    adam_eps_root: ScalarOrSchedule = 0.0,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: MaskOrFn = None,
    consistent_rms: ScalarOrSchedule | None = None,
    matrices: MaskOrFn = None,
) -> Stage:
    """Muon: step each matrix by its momentum, made nearly orthogonal (Jordan et al., 2024).

        mu ← beta · mu + (1 − beta) · g
        X  ← m / (‖m‖ + eps), where m is mu corrected for its start, or with `nesterov` its forecast
        X  ← a · X + b · (X Xᵀ) X + c · (X Xᵀ)² X, `ns_steps` times
        θ  ← θ − learning_rate · (√max(1, outputs / inputs) · X + weight_decay · θ)

    As in Optax, it takes every leaf with two axes, embeddings too, and gives the others AdamW. It is meant for hidden
    layers, so for a whole model pass `matrices="hidden"` and `consistent_rms=0.2`. Do not use it where the model's own
    step is cheap, as with small batches: the iteration then costs more time than the fewer steps save.

    Start from a rate of 1e-3 with `consistent_rms=0.2`, or else from 0.02 with a lower `adam_learning_rate`. It keeps
    4 bytes a parameter for a matrix, square or not, and 8 for other leaves.

    Args:
        learning_rate: Multiplies the orthogonal step, and is AdamW's rate too unless that is given.
        ns_coeffs: The iteration's coefficients: one row (a, b, c), a table of rows, or a name, as in
            `orthogonalize`.
        ns_steps: The number of iterations, which are most of what a step costs.
        beta: How much of `mu` survives a step. Higher is smoother but slower to turn.
        eps: Added to the norm that divides each matrix. It is also AdamW's `eps`, which `hyperparams` calls
            "adam_eps".
        weight_decay: Each step takes `learning_rate * weight_decay` of a matrix away. It leaves AdamW's leaves
            alone.
        weight_decay_mask: The matrices to decay, by default all: path globs, a tree of bools, or a function
            from the params to one.
        mu_dtype: The type that stores both momenta. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each
            step.
        nesterov: Whether Muon and AdamW both step by a forecast of the next `mu`, which reacts sooner.
        adaptive: Whether to multiply each leaf's step by its inner product with m, so that it shrinks with the
            gradient.
        preconditioning: What divides m first: "frobenius", "spectral", "schatten" or "aol", as in
            `orthogonalize`.
        adam_b1: AdamW's `b1`, for the other leaves.
        adam_b2: AdamW's `b2`, for the other leaves.
        adam_eps_root: AdamW's `eps_root`, for the other leaves.
        adam_weight_decay: The weight decay of the other leaves.
        adam_learning_rate: The rate of the other leaves, by default `learning_rate`.
        muon_weight_dimension_numbers: Optax's name for `matrices`. Pass only one of them.
        consistent_rms: The root mean square to aim for, in place of the factor above. With 0.2, AdamW's rate
            and weight decay carry over.
        matrices: The leaves to take, as in `matrix_shapes`. The default is "2d".
    """
    given = [choice for choice in (matrices, muon_weight_dimension_numbers) if choice is not None]
    if len(given) == 2:
        raise ValueError("muon got both matrices and muon_weight_dimension_numbers. Pass only one.")
    matrices = given[0] if given else "2d"
    options = {"consistent_rms": consistent_rms, "preconditioning": preconditioning, "adaptive": adaptive}
    direction = chain(
        muon_momentum(named("beta", beta), mu_dtype=mu_dtype, nesterov=nesterov),
        orthogonalize(ns_coeffs, ns_steps, eps, matrices=matrices, **options),  # type: ignore[arg-type]
    )
    adam = side_adam(adam_b1, adam_b2, eps, adam_eps_root, mu_dtype=mu_dtype, nesterov=nesterov)
    decay = decayed(weight_decay, weight_decay_mask)
    return with_adamw(matrices, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)
