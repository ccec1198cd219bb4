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
    """Gradient descent under `schedule_free`, with the state of plain momentum. Evaluate `eval_params`."""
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
    """AdamW under `schedule_free`, for runs of unknown length, with AdamW's state. Evaluate `eval_params`."""
    direction = rules.scale_by_rms(named("b2", b2), eps, eps_in_sqrt=False, bias_correction=True)
    base = chain(direction, decayed(weight_decay), _warmed_rate(learning_rate, warmup_steps))
    return schedule_free(base, None, b1, weight_lr_power, state_dtype)
