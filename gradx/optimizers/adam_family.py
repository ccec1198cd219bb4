"""Relatives of Adam. Each names the rule that describes its arguments."""

from typing import Any

from gradx import rules
from gradx.core import Stage, chain
from gradx.core.types import MaskOrFn, ScalarOrSchedule
from gradx.optimizers.pieces import decayed, rate


def adabelief(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-16,
    eps_root: ScalarOrSchedule = 1e-16,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: MaskOrFn = None,
    *,
    nesterov: bool = False,
) -> Stage:
    """AdaBelief, which takes long steps where gradients agree: see `scale_by_belief`."""
    decay = [] if weight_decay is None else [decayed(weight_decay, weight_decay_mask)]
    return chain(rules.scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov), *decay, rate(learning_rate))


def adamax(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
) -> Stage:
    """Adam under the infinity norm: see `scale_by_adamax`."""
    return chain(rules.scale_by_adamax(b1, b2, eps), rate(learning_rate))


def adamaxw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn = None,
) -> Stage:
    """`adamax` with decoupled weight decay."""
    return chain(rules.scale_by_adamax(b1, b2, eps), decayed(weight_decay, mask), rate(learning_rate))


def adan(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.98,
    b2: ScalarOrSchedule = 0.92,
    b3: ScalarOrSchedule = 0.99,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
) -> Stage:
    """Adan, with twice Adam's state: see `scale_by_adan`."""
    return chain(
        rules.scale_by_adan(b1, b2, b3, eps, eps_root), decayed(weight_decay, mask), rate(learning_rate)
    )


def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> Stage:
    """Adam whose denominators never shrink: see `scale_by_amsgrad`."""
    direction = rules.scale_by_amsgrad(
        b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu
    )
    return chain(direction, rate(learning_rate))


def radam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    threshold: ScalarOrSchedule = 5.0,
    *,
    nesterov: bool = False,
) -> Stage:
    """Adam with a warm-up built in: see `scale_by_radam`."""
    return chain(
        rules.scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov), rate(learning_rate)
    )


def yogi(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-3,
) -> Stage:
    """Adam whose denominators change gently: see `scale_by_yogi`."""
    return chain(rules.scale_by_yogi(b1, b2, eps), rate(learning_rate))


def optimistic_adam_v2(
    learning_rate: ScalarOrSchedule,
    *,
    alpha: ScalarOrSchedule = 1.0,
    beta: ScalarOrSchedule = 1.0,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    nesterov: bool = True,
) -> Stage:
    """Adam's direction through `scale_by_optimistic_gradient`, for games such as GANs."""
    direction = rules.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return chain(direction, rules.scale_by_optimistic_gradient(alpha, beta), rate(learning_rate))
