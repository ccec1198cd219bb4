"""The optimizers of `keras.optimizers`, with Keras's argument names, defaults and steps.

Numeric arguments also take schedules. Every optimizer takes a decoupled `weight_decay`, and at most one of
`clipnorm` (a limit on each leaf's norm), `clipvalue` (on each entry) and `global_clipnorm` (on the norm of
the whole tree).
"""

from __future__ import annotations  # So that `help` shows the aliases by name.

from typing import Any

from gradx import rules
from gradx.conventions.variants import RawMaximum, WarmingNadam, rms_from_zero, stddev_from_zero
from gradx.core import At, Hyper, PerLeaf, Stage, chain, hyper, named, norms
from gradx.core.numerics import sqrt
from gradx.core.roles import Role
from gradx.core.traits import DIAGONAL
from gradx.core.types import Array, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate
from gradx.rules.clipping import shrinkage
from gradx.rules.momentum import TraceState

__all__ = ["adadelta", "adagrad", "adam", "adamw", "nadam", "rmsprop", "sgd"]

# Keras reads a limit of 0 as no limit, where clipping to 0 would stop training without a word.
_ABOVE_ZERO = "(0, inf]"


def sgd(
    learning_rate: ScalarOrSchedule = 0.01,
    momentum: ScalarOrSchedule = 0.0,
    nesterov: bool = False,
    weight_decay: ScalarOrSchedule | None = None,
    clipnorm: ScalarOrSchedule | None = None,
    clipvalue: ScalarOrSchedule | None = None,
    global_clipnorm: ScalarOrSchedule | None = None,
) -> Stage:
    """`keras.optimizers.SGD`: gradient descent with the rate inside the momentum (Polyak, 1964).

        m ← momentum · m − learning_rate · g
        θ ← θ + m

    Start from a rate of 0.01. It keeps 4 bytes a parameter, even with no momentum.

    Args:
        learning_rate: The step for a gradient of 1. Too high a rate diverges, so search by factors of 3.
        momentum: How much of the velocity survives a step. At the usual 0.9, steady gradients go 10 times as
            far.
        nesterov: Whether to step by momentum · m − learning_rate · g, which damps overshoot.
        weight_decay: Each step also takes `learning_rate * weight_decay` of every param away.
        clipnorm: A limit on the norm of each leaf's gradient. Set at most one of the three limits.
        clipvalue: A limit on the size of each entry of the gradient, which can change its direction.
        global_clipnorm: A limit on the norm of the whole gradient, which keeps its direction. 1 is usual.
    """
    step = velocity(
        named("momentum", momentum), nesterov, learning_rate=learning_rate, weight_decay=weight_decay
    )
    return chain(*_clipping(clipnorm, clipvalue, global_clipnorm), step)


def adagrad(
    learning_rate: ScalarOrSchedule = 0.001,
    initial_accumulator_value: float = 0.1,
    epsilon: ScalarOrSchedule = 1e-7,
    weight_decay: ScalarOrSchedule | None = None,
    clipnorm: ScalarOrSchedule | None = None,
    clipvalue: ScalarOrSchedule | None = None,
    global_clipnorm: ScalarOrSchedule | None = None,
) -> Stage:
    """`keras.optimizers.Adagrad` (Duchi et al., 2011), with `epsilon` inside the root.

        s ← s + g²
        θ ← θ − learning_rate · g / √(s + epsilon)

    Start from a rate of 0.1, well above the default. It keeps 4 bytes a parameter.

    Args:
        learning_rate: The farthest that an entry can move in a step. Steady steps fall as 1 / √k from there.
        initial_accumulator_value: Where the sum of squares starts. A larger value softens the first steps.
        epsilon: Guards the root where the sum is near zero, so it matters only if the sum starts there.
        weight_decay: Each step also takes `learning_rate * weight_decay` of every param away.
        clipnorm: A limit on the norm of each leaf's gradient. Set at most one of the three limits.
        clipvalue: A limit on the size of each entry of the gradient, which can change its direction.
        global_clipnorm: A limit on the norm of the whole gradient, which keeps its direction. 1 is usual.
    """
    direction = rules.scale_by_rss(initial_accumulator_value, named("epsilon", epsilon))
    return chain(
        *_clipping(clipnorm, clipvalue, global_clipnorm), direction, *_step(learning_rate, weight_decay)
    )


def rmsprop(
    learning_rate: ScalarOrSchedule = 0.001,
    rho: ScalarOrSchedule = 0.9,
    momentum: ScalarOrSchedule = 0.0,
    epsilon: ScalarOrSchedule = 1e-7,
    centered: bool = False,
    weight_decay: ScalarOrSchedule | None = None,
    clipnorm: ScalarOrSchedule | None = None,
    clipvalue: ScalarOrSchedule | None = None,
    global_clipnorm: ScalarOrSchedule | None = None,
) -> Stage:
    """`keras.optimizers.RMSprop` (Tieleman and Hinton, 2012), with the rate inside the momentum.

        v ← rho · v + (1 − rho) · g²
        m ← momentum · m − learning_rate · g / √(v + epsilon)
        θ ← θ + m

    Start from a rate of 1e-3. It keeps 8 bytes a parameter, or 12 if centred.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        rho: How much of `v` survives a step. It remembers about 1 / (1 − rho) steps.
        momentum: How much of the velocity survives a step. At the usual 0.9, steady gradients go 10 times as
            far.
        epsilon: It is inside the root, so gradients well below √epsilon get shorter steps.
        centered: Whether to use the gradient's variance for `v`, which lengthens steps where it is steady.
        weight_decay: Each step also takes `learning_rate * weight_decay` of every param away.
        clipnorm: A limit on the norm of each leaf's gradient. Set at most one of the three limits.
        clipvalue: A limit on the size of each entry of the gradient, which can change its direction.
        global_clipnorm: A limit on the norm of the whole gradient, which keeps its direction. 1 is usual.
    """
    direction = (stddev_from_zero if centered else rms_from_zero)(
        named("rho", rho), named("epsilon", epsilon)
    )
    step = velocity(named("momentum", momentum), learning_rate=learning_rate, weight_decay=weight_decay)
    return chain(*_clipping(clipnorm, clipvalue, global_clipnorm), direction, step)


def adadelta(
    learning_rate: ScalarOrSchedule = 0.001,
    rho: ScalarOrSchedule = 0.95,
    epsilon: ScalarOrSchedule = 1e-7,
    weight_decay: ScalarOrSchedule | None = None,
    clipnorm: ScalarOrSchedule | None = None,
    clipvalue: ScalarOrSchedule | None = None,
    global_clipnorm: ScalarOrSchedule | None = None,
) -> Stage:
    """`keras.optimizers.Adadelta`, which sizes each step from the steps before it (Zeiler, 2012).

        s ← rho · s + (1 − rho) · g²
        d = g · √(r + epsilon) / √(s + epsilon)
        r ← rho · r + (1 − rho) · d²
        θ ← θ − learning_rate · d

    Start from a rate of 1, far above the default. It keeps 8 bytes a parameter.

    Args:
        learning_rate: A multiplier on the method's own step. 1 gives the method as published.
        rho: How much of both averages survives a step. They remember about 1 / (1 − rho) steps.
        epsilon: Sets the first d, which is a few times √epsilon. Raise it if the start is slow.
        weight_decay: Each step also takes `learning_rate * weight_decay` of every param away.
        clipnorm: A limit on the norm of each leaf's gradient. Set at most one of the three limits.
        clipvalue: A limit on the size of each entry of the gradient, which can change its direction.
        global_clipnorm: A limit on the norm of the whole gradient, which keeps its direction. 1 is usual.
    """
    direction = rules.scale_by_adadelta(rho, named("epsilon", epsilon))
    return chain(
        *_clipping(clipnorm, clipvalue, global_clipnorm), direction, *_step(learning_rate, weight_decay)
    )


def adam(
    learning_rate: ScalarOrSchedule = 0.001,
    beta_1: ScalarOrSchedule = 0.9,
    beta_2: ScalarOrSchedule = 0.999,
    epsilon: ScalarOrSchedule = 1e-7,
    amsgrad: bool = False,
    weight_decay: ScalarOrSchedule | None = None,
    clipnorm: ScalarOrSchedule | None = None,
    clipvalue: ScalarOrSchedule | None = None,
    global_clipnorm: ScalarOrSchedule | None = None,
) -> Stage:
    """`keras.optimizers.Adam` (Kingma and Ba, 2015): `epsilon` joins the root before the correction.

        m ← beta_1 · m + (1 − beta_1) · g
        v ← beta_2 · v + (1 − beta_2) · g²
        θ ← θ − learning_rate · c · m / (√v + epsilon)

    At step k, c = √(1 − beta_2ᵏ) / (1 − beta_1ᵏ). So `epsilon` counts for more in the first steps.

    Start from a rate of 1e-3. It keeps 8 bytes a parameter, or 12 with `amsgrad`.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        beta_1: How much of `m` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        beta_2: How much of `v` survives a step. Lower it, say to 0.95, if the loss spikes.
        epsilon: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        amsgrad: Whether to use the largest `v` so far, taken before its correction, so that spikes are not
            forgotten.
        weight_decay: Each step also takes `learning_rate * weight_decay` of every param away.
        clipnorm: A limit on the norm of each leaf's gradient. Set at most one of the three limits.
        clipvalue: A limit on the size of each entry of the gradient, which can change its direction.
        global_clipnorm: A limit on the norm of the whole gradient, which keeps its direction. 1 is usual.
    """
    direction = keras_adam(
        named("beta_1", beta_1), named("beta_2", beta_2), named("epsilon", epsilon), amsgrad
    )
    return chain(
        *_clipping(clipnorm, clipvalue, global_clipnorm), direction, *_step(learning_rate, weight_decay)
    )


def adamw(
    learning_rate: ScalarOrSchedule = 0.001,
    weight_decay: ScalarOrSchedule = 0.004,
    beta_1: ScalarOrSchedule = 0.9,
    beta_2: ScalarOrSchedule = 0.999,
    epsilon: ScalarOrSchedule = 1e-7,
    amsgrad: bool = False,
    clipnorm: ScalarOrSchedule | None = None,
    clipvalue: ScalarOrSchedule | None = None,
    global_clipnorm: ScalarOrSchedule | None = None,
) -> Stage:
    """`keras.optimizers.AdamW`: `adam` with weight decay by default (Loshchilov and Hutter, 2019).

        m ← beta_1 · m + (1 − beta_1) · g
        v ← beta_2 · v + (1 − beta_2) · g²
        θ ← θ − learning_rate · (c · m / (√v + epsilon) + weight_decay · θ)

    At step k, c = √(1 − beta_2ᵏ) / (1 − beta_1ᵏ).

    Start from a rate of 1e-3. It keeps 8 bytes a parameter, or 12 with `amsgrad`.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        weight_decay: Each step takes `learning_rate * weight_decay` of every param away. Try up to 0.1.
        beta_1: How much of `m` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        beta_2: How much of `v` survives a step. Lower it, say to 0.95, if the loss spikes.
        epsilon: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        amsgrad: Whether to use the largest `v` so far, taken before its correction, so that spikes are not
            forgotten.
        clipnorm: A limit on the norm of each leaf's gradient. Set at most one of the three limits.
        clipvalue: A limit on the size of each entry of the gradient, which can change its direction.
        global_clipnorm: A limit on the norm of the whole gradient, which keeps its direction. 1 is usual.
    """
    return adam(
        learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay, clipnorm, clipvalue, global_clipnorm
    )


def nadam(
    learning_rate: ScalarOrSchedule = 0.001,
    beta_1: ScalarOrSchedule = 0.9,
    beta_2: ScalarOrSchedule = 0.999,
    epsilon: ScalarOrSchedule = 1e-7,
    weight_decay: ScalarOrSchedule | None = None,
    clipnorm: ScalarOrSchedule | None = None,
    clipvalue: ScalarOrSchedule | None = None,
    global_clipnorm: ScalarOrSchedule | None = None,
) -> Stage:
    """`keras.optimizers.Nadam`: Adam with a Nesterov momentum μ that rises to `beta_1` (Dozat, 2016).

        m ← beta_1 · m + (1 − beta_1) · g
        v ← beta_2 · v + (1 − beta_2) · g²
        m̂ = μ(k + 1) · m / (1 − μ(1) ⋯ μ(k + 1)) + (1 − μ(k)) · g / (1 − μ(1) ⋯ μ(k))
        θ ← θ − learning_rate · m̂ / (√v̂ + epsilon)

    At step k, μ(k) = beta_1 · (1 − 0.5 · 0.96ᵏ) and v̂ = v / (1 − beta_2ᵏ).

    Start from a rate of 1e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        beta_1: How much of `m` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        beta_2: How much of `v` survives a step. Lower it, say to 0.95, if the loss spikes.
        epsilon: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        weight_decay: Each step also takes `learning_rate * weight_decay` of every param away.
        clipnorm: A limit on the norm of each leaf's gradient. Set at most one of the three limits.
        clipvalue: A limit on the size of each entry of the gradient, which can change its direction.
        global_clipnorm: A limit on the norm of the whole gradient, which keeps its direction. 1 is usual.
    """
    direction = keras_nadam(named("beta_1", beta_1), named("beta_2", beta_2), named("epsilon", epsilon))
    return chain(
        *_clipping(clipnorm, clipvalue, global_clipnorm), direction, *_step(learning_rate, weight_decay)
    )


def _clipping(clipnorm: Any, clipvalue: Any, global_clipnorm: Any) -> list[Stage]:
    choices = {
        "clipnorm": (clip_by_leaf_norm, clipnorm),
        "clipvalue": (rules.clip, clipvalue),
        "global_clipnorm": (rules.clip_by_global_norm, global_clipnorm),
    }
    given = {name: choice for name, choice in choices.items() if choice[1] is not None}
    if len(given) > 1:
        raise ValueError(f"As in Keras, only one kind of clipping can be set, but got {' and '.join(given)}.")
    return [rule(named(name, limit, _ABOVE_ZERO)) for name, (rule, limit) in given.items()]


def _step(learning_rate: ScalarOrSchedule, weight_decay: ScalarOrSchedule | None) -> list[Stage]:
    return [*([] if weight_decay is None else [decayed(weight_decay)]), rate(learning_rate)]


class clip_by_leaf_norm(PerLeaf):
    """Scale each leaf so that its norm is at most `max_norm`."""

    max_norm: Hyper = hyper(within=_ABOVE_ZERO)

    traits = DIAGONAL

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return grad * shrinkage(norms.norm(grad), self.max_norm)


class velocity(rules.trace):
    """A `trace` of descent steps, plus weight decay that bypasses it.

    The rate acts on both sides of the momentum. It is one stage so that the rate is one hyperparameter.
    """

    learning_rate: Hyper = hyper(default=1.0)
    weight_decay: Hyper = hyper(default=None)

    @property
    def reads_params(self) -> bool:  # type: ignore[override]
        return self.weight_decay is not None

    def role(self) -> Role:
        return Role.SETS_STEP

    def advance(self, grad: Array, slots: TraceState, at: At) -> TraceState:
        return super().advance(-self.learning_rate * grad, slots, at)

    def emit(self, grad: Array, slots: TraceState, at: At) -> Array:
        step = super().emit(-self.learning_rate * grad, slots, at)
        return step if self.weight_decay is None else step - self.learning_rate * self.weight_decay * at.param


class keras_adam(RawMaximum):
    """The direction of Keras's Adam, in which `eps` counts for more in the first steps."""

    def denominator(self, slots: Any) -> Array:
        return (sqrt(slots.nu) + self.eps) * (1 / sqrt(self.b2.mass))  # type: ignore[operator, union-attr]


class keras_nadam(WarmingNadam):
    """The direction of Keras's Nadam."""
