"""Gradient descent and AdamW under the Schedule-Free wrapper."""

from __future__ import annotations

from typing import Any

from gradx import rules
from gradx.core import Stage, chain, named
from gradx.core.types import Scalar, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate
from gradx.schedules import warmup_constant_schedule
from gradx.wrappers import schedule_free


def _warmed_rate(learning_rate: Any, warmup_steps: Scalar | None) -> Stage:
    if warmup_steps is not None and callable(learning_rate):
        raise ValueError(
            "warmup_steps needs a constant learning_rate. Put the warm-up in your schedule instead."
        )
    return rate(
        learning_rate if warmup_steps is None else warmup_constant_schedule(0, learning_rate, warmup_steps)
    )


def schedule_free_sgd(
    learning_rate: ScalarOrSchedule = 1.0,
    warmup_steps: Scalar | None = None,
    b1: ScalarOrSchedule = 0.9,
    weight_decay: ScalarOrSchedule | None = None,
    weight_lr_power: ScalarOrSchedule = 2.0,
    state_dtype: Any = None,
) -> Stage:
    """Gradient descent that averages its path in place of decaying its rate (Defazio et al., 2024).

        z  ← z − learning_rate · (g + weight_decay · θ)
        x  ← (1 − c) · x + c · z
        θ  ← b1 · x + (1 − b1) · z

    z and x start at the params, and c is this step's share of all the steps' weights so far. Evaluate and keep the
    average x, which `eval_params` gives.

    Start from a rate of 1, and search downward if that diverges. It keeps 4 bytes a parameter.

    Args:
        learning_rate: The step of z for a gradient of 1. It needs no decay, so the run may have any length.
        warmup_steps: The steps over which the rate rises from 0. `learning_rate` must then be a number.
        b1: How near to the average gradients are taken. It plays the part of momentum.
        weight_decay: Adds this share of each param to its gradient.
        weight_lr_power: Each step's weight in the average is the highest rate so far, to this power.
        state_dtype: The type that stores z. In 16 bits it loses small steps.
    """
    decay = [] if weight_decay is None else [decayed(weight_decay)]
    base = chain(*decay, _warmed_rate(learning_rate, warmup_steps))
    return schedule_free(base, None, b1, weight_lr_power, state_dtype)


def schedule_free_adamw(
    learning_rate: ScalarOrSchedule = 0.0025,
    warmup_steps: Scalar | None = None,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_lr_power: ScalarOrSchedule = 2.0,
    state_dtype: Any = None,
) -> Stage:
    """AdamW that averages its path in place of decaying its rate (Defazio et al., 2024).

        nu ← b2 · nu + (1 − b2) · g²
        z  ← z − learning_rate · (g / (√(nu / (1 − b2ᵏ)) + eps) + weight_decay · θ)
        x  ← (1 − c) · x + c · z
        θ  ← b1 · x + (1 − b1) · z

    z and x start at the params, and c is this step's share of all the steps' weights so far. Evaluate and keep the
    average x, which `eval_params` gives.

    Start from a rate of 2.5e-3, or 1 to 10 times AdamW's, with a warm-up. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far an entry of z moves in a step. It needs no decay, so the run may have any
            length.
        warmup_steps: The steps over which the rate rises from 0. `learning_rate` must then be a number.
        b1: How near to the average gradients are taken. It plays the part of momentum.
        b2: How much of `nu` survives a step. Lower it, say to 0.95, if the loss spikes.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away from z.
        weight_lr_power: Each step's weight in the average is the highest rate so far, to this power.
        state_dtype: The type that stores z. In 16 bits it loses small steps.
    """
    direction = rules.scale_by_rms(named("b2", b2), eps, eps_in_sqrt=False, bias_correction=True)
    base = chain(direction, decayed(weight_decay), _warmed_rate(learning_rate, warmup_steps))
    return schedule_free(base, None, b1, weight_lr_power, state_dtype)
