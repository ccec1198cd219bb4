"""The optimizers of `torch.optim`, with PyTorch's argument names, defaults and steps.

Numeric arguments also take schedules. `weight_decay` is an L2 penalty, added to the gradient, except in
`adamw` and under `decoupled_weight_decay`.
"""

from typing import Any, Self

import jax.numpy as jnp

from gradx import rules
from gradx.conventions.variants import (
    AdamArguments,
    RawMaximum,
    WarmingNadam,
    rms_from_zero,
    stddev_from_zero,
)
from gradx.core import At, Elementwise, Hyper, Stage, chain, hyper, named
from gradx.core.module import Named
from gradx.core.numerics import Decay, divide, sqrt
from gradx.core.ranges import UNIT
from gradx.core.types import Array, ScalarOrSchedule
from gradx.optimizers.pieces import decayed, rate
from gradx.rules.momentum import TraceState
from gradx.rules.rms import ScaleByRssState
from gradx.rules.scaling import negate

__all__ = ["adadelta", "adagrad", "adam", "adamw", "nadam", "rmsprop", "sgd"]

Betas = tuple[ScalarOrSchedule, ScalarOrSchedule]


def sgd(
    lr: ScalarOrSchedule = 1e-3,
    momentum: ScalarOrSchedule = 0,
    dampening: ScalarOrSchedule = 0,
    weight_decay: ScalarOrSchedule = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Stage:
    """`torch.optim.SGD`: b ← momentum b + (1 − dampening) g, with the first step undamped; θ ← θ − lr b.

    With `nesterov`, θ ← θ − lr (g + momentum b).
    """
    buffer = damped_trace(named("momentum", momentum), nesterov, dampening=dampening)
    return _optimizer([buffer], lr, weight_decay, maximize)


def adagrad(
    lr: ScalarOrSchedule = 1e-2,
    lr_decay: ScalarOrSchedule = 0,
    weight_decay: ScalarOrSchedule = 0,
    initial_accumulator_value: float = 0,
    eps: ScalarOrSchedule = 1e-10,
    *,
    maximize: bool = False,
) -> Stage:
    """`torch.optim.Adagrad`: `eps` is outside the root, and step k's rate is lr / (1 + (k − 1) lr_decay)."""
    stages = [pytorch_adagrad(initial_accumulator_value, eps), scale_by_inverse_time(lr_decay)]
    return _optimizer(stages, lr, weight_decay, maximize)


def rmsprop(
    lr: ScalarOrSchedule = 1e-2,
    alpha: ScalarOrSchedule = 0.99,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    momentum: ScalarOrSchedule = 0,
    centered: bool = False,
    *,
    maximize: bool = False,
) -> Stage:
    """`torch.optim.RMSprop`: `eps` is outside the root, and the rate comes after the momentum."""
    rule = stddev_from_zero if centered else rms_from_zero
    stages = [rule(named("alpha", alpha), eps, eps_in_sqrt=False), rules.trace(named("momentum", momentum))]
    return _optimizer(stages, lr, weight_decay, maximize)


def adadelta(
    lr: ScalarOrSchedule = 1.0,
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-6,
    weight_decay: ScalarOrSchedule = 0,
    *,
    maximize: bool = False,
) -> Stage:
    """`torch.optim.Adadelta`."""
    return _optimizer([rules.scale_by_adadelta(rho, eps)], lr, weight_decay, maximize)


def adam(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> Stage:
    """`torch.optim.Adam`. With `amsgrad`, the maximum is taken before the bias correction."""
    direction = pytorch_adam(*_split(betas), eps, amsgrad)
    return _optimizer([direction], lr, weight_decay, maximize, decoupled_weight_decay)


def adamw(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Stage:
    """`torch.optim.AdamW`: `adam` with decoupled weight decay."""
    return adam(lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)


def nadam(
    lr: ScalarOrSchedule = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    momentum_decay: ScalarOrSchedule = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
) -> Stage:
    """`torch.optim.NAdam`, whose momentum rises from `betas[0] / 2` at a pace set by `momentum_decay`."""
    direction = pytorch_nadam(*_split(betas), eps, momentum_decay)
    return _optimizer([direction], lr, weight_decay, maximize, decoupled_weight_decay)


def _optimizer(
    stages: list[Any],
    lr: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule,
    maximize: bool,
    decoupled: bool = False,
) -> Stage:
    if lr is None:
        raise TypeError("lr must be a number or a schedule, but is None.")
    stages = [*stages, decayed(weight_decay)] if decoupled else [decayed(weight_decay), *stages]
    return chain(*([negate()] if maximize else []), *stages, rate(named("lr", lr)))


def _split(betas: Betas) -> tuple[Named, Named]:
    try:
        first, second = betas
    except (TypeError, ValueError):
        raise TypeError(f"betas must be a pair, such as (0.9, 0.999), but is {betas!r}.") from None
    return Named("betas[0]", first), Named("betas[1]", second)


class damped_trace(rules.trace):
    """`trace`, with each gradient but the first scaled by `1 - dampening` as long as there is momentum."""

    dampening: Hyper = hyper(0.0, UNIT)

    def validate(self) -> None:
        momentum, dampening = (x if isinstance(x, float) else None for x in (self.decay, self.dampening))
        if self.nesterov and (momentum == 0 or dampening):
            raise ValueError(
                "pytorch.sgd: nesterov needs a momentum above 0 and no dampening, as in PyTorch."
            )

    def advance(self, grad: Array, slots: TraceState, at: At) -> TraceState:
        share = jnp.where((at.step == 1) | (self.decay == 0), 1, 1 - self.dampening)
        return super().advance(share * grad, slots, at)


class pytorch_adagrad(rules.scale_by_rss):
    """`scale_by_rss` with `eps` outside the root."""

    def emit(self, grad: Array, slots: ScaleByRssState, at: At) -> Array:
        return divide(grad, sqrt(slots.sum_of_squares) + self.eps)


class scale_by_inverse_time(Elementwise):
    """Divide the updates of step k by `1 + (k - 1) * lr_decay`."""

    lr_decay: Hyper = hyper()

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return grad * (1 / (1 + (at.step - 1) * self.lr_decay))


class _PairedBetas(AdamArguments):
    """Shows `b1` and `b2` to `hyperparams` and `replace` as the one argument that they came from."""

    def settings(self, slots: Any, count: Any) -> dict[str, Any]:
        values = super().settings(slots, count)
        pair = values.pop("b1"), values.pop("b2")
        return {"betas": tuple(beta.value if isinstance(beta, Decay) else beta for beta in pair), **values}

    def with_setting(self, field: str, value: Any) -> Self:
        if field != "betas":
            return super().with_setting(field, value)
        first, second = _split(value)
        return self.checked(b1=first.value, b2=second.value)


class pytorch_adam(_PairedBetas, RawMaximum):
    """The direction of PyTorch's Adam."""


class pytorch_nadam(_PairedBetas, WarmingNadam):
    """The direction of PyTorch's NAdam."""

    momentum_decay: Hyper = hyper()
