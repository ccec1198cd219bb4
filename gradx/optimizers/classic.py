"""The classic methods, from gradient descent to Adam."""

import functools
from typing import Any

from gradx import rules
from gradx.core import Stage, chain, named
from gradx.core.types import MaskOrFn, ScalarOrSchedule
from gradx.optimizers.pieces import decayed, rate


def _momentum(momentum: ScalarOrSchedule | None, nesterov: bool, dtype: Any = None) -> list[Stage]:
    return [] if momentum is None else [rules.trace(named("momentum", momentum), nesterov, dtype)]


def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> Stage:
    """Gradient descent, with heavy-ball or Nesterov momentum if `momentum` is given.

    The rate multiplies the momentum, as in PyTorch, so a change of rate acts at once.
    """
    return chain(*_momentum(momentum, nesterov, accumulator_dtype), rate(learning_rate))


def adagrad(
    learning_rate: ScalarOrSchedule, initial_accumulator_value: float = 0.1, eps: ScalarOrSchedule = 1e-7
) -> Stage:
    """Adagrad. Rarely seen features get long steps, but every step shrinks for good: see `scale_by_rss`."""
    return chain(rules.scale_by_rss(initial_accumulator_value, eps), rate(learning_rate))


def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Stage:
    """RMSProp, which is Adagrad that forgets: see `scale_by_rms`. Momentum comes after the rate."""
    rule = rules.scale_by_stddev if centered else rules.scale_by_rms
    scaling = rule(decay, eps, initial_scale, eps_in_sqrt, bias_correction)
    return chain(scaling, rate(learning_rate), *_momentum(momentum, nesterov))


def adadelta(
    learning_rate: ScalarOrSchedule | None = None,
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
) -> Stage:
    """Adadelta, which finds its own step size, so the rate defaults to 1. Its weight decay is an L2 penalty."""
    step = rate(1.0 if learning_rate is None else learning_rate)
    return chain(decayed(weight_decay, weight_decay_mask), rules.scale_by_adadelta(rho, eps), step)


def adam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Stage:
    """Adam. Each entry moves by about `learning_rate` or less per step, whatever the gradient's scale.

    Args:
        learning_rate: The step size, in the units of the params.
        b1: The decay of the average of gradients.
        b2: The decay of the average of squared gradients.
        eps: Added to the root of the second average.
        eps_root: Added inside that root.
        mu_dtype: A narrower type in which to store the first average, to save memory.
        nesterov: Whether to use Nesterov momentum, as `nadam` does.
    """
    return chain(rules.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov), rate(learning_rate))


def adamw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn = None,
    *,
    nesterov: bool = False,
) -> Stage:
    """`adam` with decoupled weight decay (Loshchilov and Hutter, 2019).

    Each step shrinks the leaves that `mask` chooses, by default all, by `learning_rate * weight_decay`.
    """
    direction = rules.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return chain(direction, decayed(weight_decay, mask), rate(learning_rate))


nadam = functools.partial(adam, nesterov=True)
"""`adam` with Nesterov momentum (Dozat, 2016)."""

nadamw = functools.partial(adamw, nesterov=True)
"""`adamw` with Nesterov momentum."""
