"""Recent optimizers that treat every leaf alike."""

from typing import Any

from gradx import rules
from gradx.core import Stage, chain, named
from gradx.core.types import MaskOrFn, Scalar, ScalarOrSchedule
from gradx.modern.adaptive import fourth_root, scale_by_adam_atan2, scale_by_ademamix, scale_by_adopt
from gradx.modern.iterate_averaging import schedule_free
from gradx.optimizers.pieces import decayed, rate
from gradx.schedules import warmup_constant_schedule

_FOURTH_ROOT = fourth_root()


def ademamix(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 5.0,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
) -> Stage:
    """AdamW that also remembers very old gradients, for long runs: see `scale_by_ademamix`."""
    direction = scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype)
    return chain(direction, decayed(weight_decay, mask), rate(learning_rate))


def adopt(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.9999,
    eps: ScalarOrSchedule = 1e-6,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: ScalarOrSchedule = _FOURTH_ROOT,
) -> Stage:
    """A reordered Adam that converges with any `b2`: see `scale_by_adopt`."""
    direction = scale_by_adopt(
        b1, b2, eps, mu_dtype, nesterov=nesterov, use_clipping=use_clipping, clip_value_fn=clip_value_fn
    )
    return chain(direction, rate(learning_rate))


def adam_atan2(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    a: ScalarOrSchedule = 1.27,
    b: ScalarOrSchedule = 1.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
) -> Stage:
    """AdamW with no `eps` to tune as the model grows: see `scale_by_adam_atan2`."""
    return chain(scale_by_adam_atan2(b1, b2, a, b), decayed(weight_decay, mask), rate(learning_rate))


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
