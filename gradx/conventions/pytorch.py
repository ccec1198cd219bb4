"""The optimizers of `torch.optim`, with PyTorch's argument names, defaults and steps.

Numeric arguments also take schedules. `weight_decay` is an L2 penalty, added to the gradient, except in
`adamw` and under `decoupled_weight_decay`. A complex entry is treated as two real ones.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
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
from gradx.core.context import Context
from gradx.core.module import Named
from gradx.core.numerics import Decay, divide, sqrt
from gradx.core.ranges import UNIT
from gradx.core.types import Array, Leaves, ScalarOrSchedule
from gradx.optimizers.pieces import decayed, rate
from gradx.rules.momentum import TraceState
from gradx.rules.rms import ScaleByRssState
from gradx.rules.scaling import ascend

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
    direction = pytorch_adagrad(initial_accumulator_value, eps, lr_decay=lr_decay)
    return _optimizer([direction], lr, weight_decay, maximize)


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
    rule = _centered_rmsprop if centered else _rmsprop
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
    return _optimizer([_adadelta(rho, eps)], lr, weight_decay, maximize)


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
    return chain(*([ascend()] if maximize else []), *stages, rate(named("lr", lr)))


def _split(betas: Betas) -> tuple[Named, Named]:
    try:
        first, second = betas
    except (TypeError, ValueError):
        raise TypeError(f"betas must be a pair, such as (0.9, 0.999), but is {betas!r}.") from None
    return Named("betas[0]", first), Named("betas[1]", second)


class _ByParts(Elementwise):
    """Runs the rule on the real and the imaginary parts apart, as PyTorch does. Slots pair the two up."""

    def _on_parts(self, method: Callable[..., Any], array: Array, slots: Any, *rest: Any) -> Any:
        shared = {field: getattr(slots, field) for field in self.shared if slots}
        own = slots._replace(**dict.fromkeys(shared)) if slots else None
        # A stored state may have one real second moment for both parts, and then carries on with it.
        if not all(map(jnp.iscomplexobj, jax.tree.leaves((array, own)))):
            return method(array, slots, *rest)
        real, imaginary = (
            method(part(array), own and jax.tree.map(part, own)._replace(**shared), *rest)
            for part in (jnp.real, jnp.imag)
        )
        paired = jax.tree.map(jax.lax.complex, real, imaginary)
        is_slots = isinstance(paired, tuple)
        return (
            paired._replace(**{field: getattr(real, field) for field in self.shared}) if is_slots else paired
        )

    def init_slots(self, param: Array) -> Any:
        first = super().init_slots
        return self._on_parts(lambda part, _: first(part), param, None)

    def advance(self, grad: Array, slots: Any, at: At) -> Any:
        return self._on_parts(super().advance, grad, slots, at)

    def emit(self, grad: Array, slots: Any, at: At) -> Array:
        return self._on_parts(super().emit, grad, slots, at)


class _Counting(Elementwise):
    """PyTorch counts each leaf's gradients, and gradx counts steps. The two differ once a gradient is `None`."""

    _: dataclasses.KW_ONLY
    reads_count: bool = dataclasses.field(default=True, repr=False)

    def step(self, updates: Leaves, slots: Any, ctx: Context) -> tuple[Leaves, Any]:
        for index, row in enumerate(self.rows(slots, ctx) if self.reads_count else ()):
            in_play = (ctx.like[index] is not None or not ctx.has_params) and index not in ctx.layout.settings
            if in_play and row is not None and (updates[index] is None or index in ctx.active):
                raise ValueError(
                    f"{self.title}: the gradient at {ctx.layout.name(index)} is None. PyTorch would stop that "
                    "leaf's step count, but gradx has one for all leaves, so later steps would differ. Hold "
                    "the leaf still with gradx.frozen, pass zeros, or start it later with a count of its own: "
                    "gradx.conditionally_mask(tx, lambda step: step >= start) as a group of gradx.partition."
                )
        return super().step(updates, slots, ctx)


def _is_zero(value: Any) -> bool:
    return isinstance(value, float) and value == 0


class _rmsprop(_ByParts, rms_from_zero):
    title = "rms_from_zero"


class _centered_rmsprop(_ByParts, stddev_from_zero):
    title = "stddev_from_zero"


class _adadelta(_ByParts, rules.scale_by_adadelta):
    title = "scale_by_adadelta"


class damped_trace(_Counting, rules.trace):
    """`trace`, with each gradient but the first scaled by `1 - dampening` as long as there is momentum."""

    dampening: Hyper = hyper(0.0, UNIT)

    def validate(self) -> None:
        momentum, dampening = (x if isinstance(x, float) else None for x in (self.decay, self.dampening))
        if self.nesterov and (momentum == 0 or dampening):
            raise ValueError(
                "pytorch.sgd: nesterov needs a momentum above 0 and no dampening, as in PyTorch."
            )
        self.assign(reads_count=not _is_zero(self.dampening))

    def advance(self, grad: Array, slots: TraceState, at: At) -> TraceState:
        share = jnp.where((at.step == 1) | (self.decay == 0), 1, 1 - self.dampening)
        return super().advance(share * grad, slots, at)


class _DecayingRss(rules.scale_by_rss):
    lr_decay: Hyper = hyper(0.0)

    def emit(self, grad: Array, slots: ScaleByRssState, at: At) -> Array:
        return divide(grad, sqrt(slots.sum_of_squares) + self.eps) * (1 / (1 + (at.step - 1) * self.lr_decay))


class pytorch_adagrad(_Counting, _ByParts, _DecayingRss):
    """`scale_by_rss` with `eps` outside the root, and step k divided by `1 + (k - 1) * lr_decay`."""

    def validate(self) -> None:
        self.assign(reads_count=not _is_zero(self.lr_decay))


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


class pytorch_adam(_Counting, _ByParts, _PairedBetas, RawMaximum):
    """The direction of PyTorch's Adam."""


class pytorch_nadam(_Counting, _ByParts, _PairedBetas, WarmingNadam):
    """The direction of PyTorch's NAdam."""

    momentum_decay: Hyper = hyper()
