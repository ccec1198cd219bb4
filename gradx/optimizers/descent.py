"""Variations on gradient descent: by sign, with noise, with optimism, and with a step from the loss."""

from typing import Any

from gradx import rules
from gradx.core import Stage, chain, named
from gradx.core.types import MaskOrFn, ScalarOrSchedule
from gradx.optimizers.pieces import decayed, rate
from gradx.rules.layerwise import polyak_step
from gradx.rules.scaling import negate


def sign_sgd(learning_rate: ScalarOrSchedule) -> Stage:
    """Move every entry by `learning_rate` against the sign of its gradient (Bernstein et al., 2018)."""
    return chain(rules.scale_by_sign(), rate(learning_rate))


def signum(
    learning_rate: ScalarOrSchedule, beta: ScalarOrSchedule = 0.9, accumulator_dtype: Any = None
) -> Stage:
    """`sign_sgd` on a moving average of gradients, of decay `beta`."""
    average = rules.ema(named("beta", beta), debias=False, accumulator_dtype=accumulator_dtype)
    return chain(average, rules.scale_by_sign(), rate(learning_rate))


def lion(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: MaskOrFn = None,
) -> Stage:
    """Lion, with half of Adam's state: see `scale_by_lion`. Its steps are longer, so use a lower rate."""
    return chain(rules.scale_by_lion(b1, b2, mu_dtype), decayed(weight_decay, mask), rate(learning_rate))


def rprop(
    learning_rate: ScalarOrSchedule,
    eta_minus: ScalarOrSchedule = 0.5,
    eta_plus: ScalarOrSchedule = 1.2,
    min_step_size: ScalarOrSchedule = 1e-6,
    max_step_size: ScalarOrSchedule = 50.0,
) -> Stage:
    """Rprop, for full-batch gradients only: see `scale_by_rprop`."""
    return chain(
        rules.scale_by_rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size), negate()
    )


def noisy_sgd(
    learning_rate: ScalarOrSchedule,
    eta: ScalarOrSchedule = 0.01,
    gamma: ScalarOrSchedule = 0.55,
    key: Any = None,
    *,
    seed: int | None = None,
) -> Stage:
    """Gradient descent with fading Gaussian noise: see `add_noise`."""
    return chain(rules.add_noise(eta, gamma, key, seed=seed), rate(learning_rate))


def optimistic_gradient_descent(
    learning_rate: ScalarOrSchedule, alpha: ScalarOrSchedule = 1.0, beta: ScalarOrSchedule = 1.0
) -> Stage:
    """Gradient descent for min-max games: see `scale_by_optimistic_gradient`."""
    return chain(rules.scale_by_optimistic_gradient(alpha, beta), rate(learning_rate))


def polyak_sgd(
    max_learning_rate: ScalarOrSchedule = 1.0,
    scaling: ScalarOrSchedule = 1.0,
    f_min: ScalarOrSchedule = 0.0,
    eps: ScalarOrSchedule = 0.0,
    variant: str = "sps",
) -> Stage:
    """Gradient descent with `scale_by_polyak` choosing the step. Pass the loss as `update(..., value=loss)`."""
    return polyak_step(f_min, max_learning_rate, eps, variant, scaling)
