"""Variations on gradient descent: by sign, with noise, with optimism, and with a step from the loss."""

from __future__ import annotations  # So that `help` shows the aliases by name.

from typing import Any

from gradx import rules
from gradx.core import Stage, chain, named
from gradx.core.types import MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate
from gradx.rules.layerwise import polyak_step
from gradx.rules.scaling import negate


def sign_sgd(learning_rate: ScalarOrSchedule) -> Stage:
    """Move every entry the same distance, against the sign of its gradient (Bernstein et al., 2018).

        θ ← θ − learning_rate · sign(g)

    Start from a rate of 1e-4. It keeps 0 bytes a parameter.

    Args:
        learning_rate: Exactly how far an entry moves. Steps never shrink by themselves, so let it decay.
    """
    return chain(rules.scale_by_sign(), rate(learning_rate))


def signum(
    learning_rate: ScalarOrSchedule, beta: ScalarOrSchedule = 0.9, accumulator_dtype: Any = None
) -> Stage:
    """Signum: `sign_sgd` on a moving average of gradients, which noise flips less (Bernstein et al., 2018).

        m ← beta · m + (1 − beta) · g
        θ ← θ − learning_rate · sign(m)

    Start from a rate of 1e-4. It keeps 4 bytes a parameter.

    Args:
        learning_rate: Exactly how far an entry moves. Steps never shrink by themselves, so let it decay.
        beta: How much of `m` survives a step. Raise it for small, noisy batches.
        accumulator_dtype: The type that stores the momentum. `jnp.bfloat16` halves it, but rounds each step.
    """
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
    """Lion: steps by sign, with half of Adam's state (Chen et al., 2023).

        θ  ← θ − learning_rate · (sign(b1 · mu + (1 − b1) · g) + weight_decay · θ)
        mu ← b2 · mu + (1 − b2) · g

    Start from a rate of 1e-4, a third to a tenth of AdamW's. It keeps 4 bytes a parameter.

    Args:
        learning_rate: Exactly how far an entry moves, weight decay aside. Let it fall, so that the params
            settle.
        b1: The share of `mu` in the blend whose sign is taken. Lower follows the latest gradient more.
        b2: How much of `mu` survives a step. If training is unstable, try 0.98 with `b1=0.95`.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away. Coming from AdamW, raise
            it by the factor by which you lower the rate.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params
            to one. Biases and the scales of norms are usually left out.
    """
    return chain(rules.scale_by_lion(b1, b2, mu_dtype), decayed(weight_decay, mask), rate(learning_rate))


def rprop(
    learning_rate: ScalarOrSchedule,
    eta_minus: ScalarOrSchedule = 0.5,
    eta_plus: ScalarOrSchedule = 1.2,
    min_step_size: ScalarOrSchedule = 1e-6,
    max_step_size: ScalarOrSchedule = 50.0,
) -> Stage:
    """Rprop: a step size for each entry, for full-batch gradients only (Riedmiller and Braun, 1993).

        size ← size · eta_plus if g kept its sign, or size · eta_minus if it flipped
        θ    ← θ − size · sign(g), or stays where g flipped

    The step after a flip leaves the size alone. The noise of minibatches flips signs, and stalls the method.

    Start from a rate of 1e-2. It keeps 8 bytes a parameter.

    Args:
        learning_rate: Every entry's first step size. Sizes soon adapt, so it matters little. Not a schedule.
        eta_minus: Shrinks an entry's step size when its gradient changes sign. 0.5 rarely needs tuning.
        eta_plus: Grows the size while the sign holds. Keep `eta_plus * eta_minus` below 1, so that it
            settles.
        min_step_size: The floor on step sizes, and so about the finest accuracy that can be reached.
        max_step_size: The ceiling on step sizes. Lower it if long slopes end in overshoot.
    """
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
    """Gradient descent with fading Gaussian noise, to shake it off plateaus (Neelakantan et al., 2015).

        θ ← θ − learning_rate · (g + noise of variance eta / k^gamma), at step k

    Start from a rate of 0.1. It keeps 0 bytes a parameter, and one random key.

    Args:
        learning_rate: The step for a gradient of 1, as in `sgd`. It scales the noise too.
        eta: The variance of the noise at the first step, in the units of a squared gradient.
        gamma: How fast the variance fades. With 0 it stays at `eta`.
        key: A JAX key or an integer seed, by default 0. Give each independent run its own.
        seed: Another name for an integer `key`. Pass only one of the two.
    """
    return chain(rules.add_noise(eta, gamma, key, seed=seed), rate(learning_rate))


def optimistic_gradient_descent(
    learning_rate: ScalarOrSchedule, alpha: ScalarOrSchedule = 1.0, beta: ScalarOrSchedule = 1.0
) -> Stage:
    """Gradient descent that extrapolates the gradient, for min-max games (Daskalakis et al., 2018).

        θ ← θ − learning_rate · (alpha · g + beta · (g − the last g))

    The first step has no `beta` term.

    Start from a rate of 1e-2. It keeps 4 bytes a parameter.

    Args:
        learning_rate: The step for a gradient of 1. Too high a rate diverges, so search by factors of 3.
        alpha: The weight of the present direction, which scales the ordinary step.
        beta: The weight of the change since the last step. Raise it if the players circle; 0 removes it.
    """
    return chain(rules.scale_by_optimistic_gradient(alpha, beta), rate(learning_rate))


def polyak_sgd(
    max_learning_rate: ScalarOrSchedule = 1.0,
    scaling: ScalarOrSchedule = 1.0,
    f_min: ScalarOrSchedule = 0.0,
    eps: ScalarOrSchedule = 0.0,
    variant: str = "sps",
) -> Stage:
    """Gradient descent whose rate comes from how far the loss is above its floor (Loizou et al., 2021).

        ratio = (value − f_min) / (‖scaling · g‖² + eps)
        θ ← θ − min(ratio, max_learning_rate) · scaling · g

    Pass the loss as `update(..., value=loss)`. The norm is over all leaves.

    Start from a rate of 1 as the cap, which is the default. It keeps 0 bytes a parameter.

    Args:
        max_learning_rate: The cap on Polyak's ratio, which matters where the gradient is small and the loss
            is not.
        scaling: Multiplies the gradient before the ratio is found. So a capped step grows with it, while a
            step under the cap shrinks as 1 / scaling.
        f_min: The lowest loss that can be reached: 0 for a model that can fit its data exactly.
        eps: Shortens the step where the squared norm of the gradient is below it.
        variant: With "sps", a loss below `f_min` gives a step uphill. With "sps+" it gives no step.
    """
    return polyak_step(f_min, max_learning_rate, eps, variant, scaling)
