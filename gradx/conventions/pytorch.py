"""The optimizers of `torch.optim`, with PyTorch's argument names, defaults and steps.

Numeric arguments also take schedules. `weight_decay` is an L2 penalty, added to the gradient, except in
`adamw` and under `decoupled_weight_decay`. A complex entry is treated as two real ones.
"""

from __future__ import annotations  # So that `help` shows the aliases by name.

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
from gradx.optimizers.common_stages import decayed, rate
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
    """`torch.optim.SGD`: gradient descent with momentum (Polyak, 1964; Sutskever et al., 2013).

        b ← momentum · b + (1 − dampening) · g, with the first step undamped
        θ ← θ − lr · b

    Start from a rate of 0.01 with a momentum of 0.9. It keeps 4 bytes a parameter, even with no momentum.

    Args:
        lr: The step for a gradient of 1. Too high a rate diverges, so search by factors of 3.
        momentum: How much of the velocity survives a step. At the usual 0.9, steady gradients go 10 times as
            far.
        dampening: The share of each gradient left out of `b`, if there is momentum. Set it to `momentum` to
            make `b` an average and not a sum.
        weight_decay: The strength of an L2 penalty: this times the param joins the gradient. Try 1e-4.
        nesterov: Whether to step by g + momentum · b, which damps overshoot. It needs momentum and no
            dampening.
        maximize: Whether to climb the objective, as for a reward. Weight decay still pulls toward zero.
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
    """`torch.optim.Adagrad` (Duchi et al., 2011), with `eps` outside the root.

        s ← s + g²
        θ ← θ − lr / (1 + (k − 1) · lr_decay) · g / (√s + eps), at step k

    Start from a rate of 1e-2. It keeps 4 bytes a parameter.

    Args:
        lr: The farthest that an entry can move in a step. Steady steps fall as 1 / √k from there.
        lr_decay: Lowers the rate further: it has halved after 1 / lr_decay steps.
        weight_decay: The strength of an L2 penalty: this times the param joins the gradient. Try 1e-4.
        initial_accumulator_value: Where the sum of squares starts. A larger value softens the first steps.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        maximize: Whether to climb the objective, as for a reward. Weight decay still pulls toward zero.
    """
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
    """`torch.optim.RMSprop` (Tieleman and Hinton, 2012): `eps` is outside the root, and the rate comes last.

        v ← alpha · v + (1 − alpha) · g²
        b ← momentum · b + g / (√v + eps)
        θ ← θ − lr · b

    Start from a rate of 1e-3, below the default. It keeps 8 bytes a parameter, or 12 if centred.

    Args:
        lr: About how far each entry moves in a step while its gradient is steady.
        alpha: How much of `v` survives a step. The first step is 1 / √(1 − alpha) times the rate.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        weight_decay: The strength of an L2 penalty: this times the param joins the gradient. Try 1e-4.
        momentum: How much of the velocity survives a step. At the usual 0.9, steady gradients go 10 times as
            far.
        centered: Whether to use the gradient's variance for `v`, which lengthens steps where it is steady.
        maximize: Whether to climb the objective, as for a reward. Weight decay still pulls toward zero.
    """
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
    """`torch.optim.Adadelta`, which sizes each step from the steps before it (Zeiler, 2012).

        s ← rho · s + (1 − rho) · g²
        d = g · √(r + eps) / √(s + eps)
        r ← rho · r + (1 − rho) · d²
        θ ← θ − lr · d

    Start from a rate of 1. It keeps 8 bytes a parameter.

    Args:
        lr: A multiplier on the method's own step. 1 gives the method as published.
        rho: How much of both averages survives a step. They remember about 1 / (1 − rho) steps.
        eps: Sets the first steps, which are a few times √eps long. Raise it if the start is slow.
        weight_decay: The strength of an L2 penalty: this times the param joins the gradient. Try 1e-4.
        maximize: Whether to climb the objective, as for a reward. Weight decay still pulls toward zero.
    """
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
    """`torch.optim.Adam` (Kingma and Ba, 2015).

        m ← β₁ · m + (1 − β₁) · g
        v ← β₂ · v + (1 − β₂) · g²
        θ ← θ − lr · m̂ / (√v̂ + eps)

    At step k, m̂ = m / (1 − β₁ᵏ) and v̂ = v / (1 − β₂ᵏ).

    Start from a rate of 1e-3. It keeps 8 bytes a parameter, or 12 with `amsgrad`.

    Args:
        lr: About how far each entry moves in a step while its gradient is steady.
        betas: The decays (β₁, β₂) of `m` and `v`. A higher β₁ is smoother; lower β₂, say to 0.95, if the loss
            spikes.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        weight_decay: The strength of an L2 penalty: this times the param joins the gradient. Try 1e-4.
        amsgrad: Whether to use the largest `v` so far, taken before its correction, so that spikes are not
            forgotten.
        maximize: Whether to climb the objective, as for a reward. Weight decay still pulls toward zero.
        decoupled_weight_decay: Whether each step takes `lr * weight_decay` of a param away, in place of the
            penalty.
    """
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
    """`torch.optim.AdamW`: `adam` with weight decay that bypasses the averages (Loshchilov and Hutter, 2019).

        m ← β₁ · m + (1 − β₁) · g
        v ← β₂ · v + (1 − β₂) · g²
        θ ← θ − lr · (m̂ / (√v̂ + eps) + weight_decay · θ)

    At step k, m̂ = m / (1 − β₁ᵏ) and v̂ = v / (1 − β₂ᵏ).

    Start from a rate of 1e-3. It keeps 8 bytes a parameter, or 12 with `amsgrad`.

    Args:
        lr: About how far each entry moves in a step while its gradient is steady.
        betas: The decays (β₁, β₂) of `m` and `v`. A higher β₁ is smoother; lower β₂, say to 0.95, if the loss
            spikes.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        weight_decay: Each step takes `lr * weight_decay` of every param away. Try 0.01 to 0.1.
        amsgrad: Whether to use the largest `v` so far, taken before its correction, so that spikes are not
            forgotten.
        maximize: Whether to climb the objective, as for a reward. Weight decay still pulls toward zero.
    """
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
    """`torch.optim.NAdam`: Adam with a Nesterov momentum μ that rises from about β₁ / 2 to β₁ (Dozat, 2016).

        m ← β₁ · m + (1 − β₁) · g
        v ← β₂ · v + (1 − β₂) · g²
        m̂ = μ(k + 1) · m / (1 − μ(1) ⋯ μ(k + 1)) + (1 − μ(k)) · g / (1 − μ(1) ⋯ μ(k))
        θ ← θ − lr · m̂ / (√v̂ + eps)

    At step k, μ(k) = β₁ · (1 − 0.5 · 0.96^(k · momentum_decay)) and v̂ = v / (1 − β₂ᵏ).

    Start from a rate of 2e-3. It keeps 8 bytes a parameter.

    Args:
        lr: About how far each entry moves in a step while its gradient is steady.
        betas: The decays (β₁, β₂) of `m` and `v`. A higher β₁ is smoother; lower β₂, say to 0.95, if the loss
            spikes.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        weight_decay: The strength of an L2 penalty: this times the param joins the gradient. Try 1e-4.
        momentum_decay: How fast μ rises. Its gap to β₁ halves every 17 / momentum_decay steps.
        decoupled_weight_decay: Whether each step takes `lr * weight_decay` of a param away, in place of the
            penalty.
        maximize: Whether to climb the objective, as for a reward. Weight decay still pulls toward zero.
    """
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


def _split(betas: Betas) -> tuple[Any, Any]:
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

    dampening: Hyper = hyper(default=0.0, within=UNIT)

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
    lr_decay: Hyper = hyper(default=0.0)

    def emit(self, grad: Array, slots: ScaleByRssState, at: At) -> Array:
        return divide(grad, sqrt(slots.sum_of_squares) + self.eps) * (1 / (1 + (at.step - 1) * self.lr_decay))  # type: ignore[operator]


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
