"""The optimizers of `keras.optimizers`, with Keras's argument names, defaults and steps.

Numeric arguments also take schedules. Every optimizer takes a decoupled `weight_decay`, and at most one of
`clipnorm` (a limit on each leaf's norm), `clipvalue` (on each entry) and `global_clipnorm` (on the norm of
the whole tree).
"""

from typing import Any

from gradx import rules
from gradx.conventions.variants import RawMaximum, WarmingNadam, rms_from_zero, stddev_from_zero
from gradx.core import At, Hyper, PerLeaf, Stage, chain, hyper, named, norms
from gradx.core.numerics import sqrt
from gradx.core.roles import Role
from gradx.core.types import Array, ScalarOrSchedule
from gradx.optimizers.pieces import decayed, rate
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
    """`keras.optimizers.SGD`: m ← momentum m − t g; θ ← θ + m.

    With `nesterov`, θ ← θ + momentum m − t g.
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
    """`keras.optimizers.Adagrad`: `epsilon` is inside the root."""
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
    """`keras.optimizers.RMSprop`: `epsilon` is inside the root, and the rate comes before the momentum."""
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
    """`keras.optimizers.Adadelta`. A rate of 1 gives the method as published."""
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
    """`keras.optimizers.Adam`: `epsilon` is added to the root of the second moment before its correction."""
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
    """`keras.optimizers.AdamW`: `adam` with weight decay by default."""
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
    """`keras.optimizers.Nadam`, whose momentum at step k is `beta_1 * (1 - 0.5 * 0.96 ** k)`."""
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

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return grad * shrinkage(norms.norm(grad), self.max_norm)


class velocity(rules.trace):
    """A `trace` of descent steps, plus weight decay that bypasses it.

    The rate acts on both sides of the momentum. It is one stage so that the rate is one hyperparameter.
    """

    learning_rate: Hyper = hyper(1.0)
    weight_decay: Hyper = hyper(None)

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
        return (sqrt(slots.nu) + self.eps) * (1 / sqrt(self.b2.mass))


class keras_nadam(WarmingNadam):
    """The direction of Keras's Nadam."""
