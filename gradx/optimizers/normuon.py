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
    """Divide each output by its running root mean square, keeping the matrix's norm (Li et al., 2025)."""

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
    """Muon with even steps for all neurons, at AdamW's rate: see `scale_by_neuron_rms`.

    The decays and each `eps` are the authors' defaults. Their code scales steps as `consistent_rms=None` does, and
    then needs two rates: 0.02, and 3e-4 for Adam.
    """
    direction = chain(
        rules.trace(named("beta", beta, BELOW_ONE), nesterov),
        orthogonalize(ns_coeffs, ns_steps, consistent_rms=consistent_rms, matrices=matrices),
        scale_by_neuron_rms(b2, named("neuron_eps", 1e-10), matrices),
    )
    decay, adam = decayed(weight_decay, weight_decay_mask), side_adam(adam_b1, adam_b2, 1e-10)
    return with_adamw(matrices, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)
