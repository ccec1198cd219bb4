"""NorMuon: Muon, with steps of even size for all neurons."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx import rules
from gradx.core import Stage, chain, named
from gradx.core.matrix import MatrixRule
from gradx.core.module import decay, hyper
from gradx.core.numerics import (
    abs_square,
    divide,
    ema,
    sqrt,
)
from gradx.core.precision import real_like
from gradx.core.products import size
from gradx.core.ranges import BELOW_ONE
from gradx.core.rule import At
from gradx.core.types import Array, Hyper, MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, side_adam, with_adamw
from gradx.optimizers.muon import STANDARD, orthogonalize


class ScaleByNeuronRmsState(NamedTuple):
    neuron_nu: Any


class scale_by_neuron_rms(MatrixRule):
    """Divide each output by its running root mean square, keeping the matrix's norm (Li et al., 2025).

    Args:
        b2: How much of each output's mean square survives a step.
        eps: Added to the root, so that an output whose updates are nearly zero is not blown up.
        matrices: The leaves to take, as in `matrix_shapes`. Others pass unchanged.
    """

    b2: Hyper = decay(default=0.95)
    eps: Hyper = hyper(default=1e-10)
    matrices: MaskOrFn = "hidden"

    squares_gradient = True

    def init_slots(self, zeros: Array) -> ScaleByNeuronRmsState:
        return ScaleByNeuronRmsState(real_like(zeros[:, 0]))

    def transform(self, grad: Array, slots: Any, at: At, count: Array) -> tuple[Array, Any]:
        nu = ema(slots.neuron_nu, jnp.mean(abs_square(grad), 1), self.b2)
        even = divide(grad, sqrt(nu[:, None]) + self.eps)
        return even * divide(size(grad), size(even)), ScaleByNeuronRmsState(nu)


def normuon(
    learning_rate: ScalarOrSchedule,
    beta: ScalarOrSchedule = 0.95,
    b2: ScalarOrSchedule = 0.95,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
    *,
    nesterov: bool = True,
    ns_coeffs: Any = STANDARD,
    ns_steps: int = 5,
    consistent_rms: ScalarOrSchedule | None = 0.2,
    matrices: MaskOrFn = "hidden",
    adam_b1: ScalarOrSchedule = 0.9,
    adam_b2: ScalarOrSchedule = 0.95,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
) -> Stage:
    """NorMuon: Muon, with steps of even size for all of a layer's outputs (Li et al., 2025).

        v  ← beta · v + g
        X  ← orthogonalize(g + beta · v)
        nu ← b2 · nu + (1 − b2) · the mean of X² over each output's inputs
        θ  ← θ − learning_rate · (X / √nu, rescaled to the norm of X, + weight_decay · θ)

    The decays and each `eps` are the authors' defaults. Their code scales steps as `consistent_rms=None` does, and then
    needs two rates: 0.02, and 3e-4 for Adam. Like `muon`, it does not pay where the model's own step is cheap.

    Start from a rate of 1e-3. It keeps 4 bytes a parameter for a matrix, square or not, and 4 more for each output.
    Other leaves take 8.

    Args:
        learning_rate: Multiplies the step. At the default `consistent_rms`, AdamW's rate carries over.
        beta: How much of the momentum `v` survives a step.
        b2: How much of `nu` survives a step. It remembers about 1 / (1 − b2) steps.
        weight_decay: Each step takes `learning_rate * weight_decay` of a matrix away. It leaves AdamW's leaves
            alone.
        weight_decay_mask: The matrices to decay, by default all: path globs, a tree of bools, or a function
            from the params to one.
        nesterov: Whether to orthogonalize g + beta · v, which reacts sooner, and not v itself.
        ns_coeffs: The iteration's coefficients: one row (a, b, c), a table of rows, or a name, as in
            `orthogonalize`.
        ns_steps: The number of iterations, which are most of what a step costs.
        consistent_rms: The root mean square that X aims for. With `None`, X is scaled by √max(1, outputs /
            inputs).
        matrices: The leaves to take, as in `matrix_shapes`. The others get AdamW.
        adam_b1: AdamW's `b1`, for the other leaves.
        adam_b2: AdamW's `b2`, for the other leaves.
        adam_weight_decay: The weight decay of the other leaves.
        adam_learning_rate: The rate of the other leaves, by default `learning_rate`.
    """
    direction = chain(
        rules.trace(named("beta", beta, BELOW_ONE), nesterov),
        orthogonalize(ns_coeffs, ns_steps, consistent_rms=consistent_rms, matrices=matrices),
        scale_by_neuron_rms(b2, named("neuron_eps", 1e-10), matrices),
    )
    decay, adam = decayed(weight_decay, weight_decay_mask), side_adam(adam_b1, adam_b2, 1e-10)
    return with_adamw(matrices, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)
