"""Stages that many optimizers have, under the names and ranges that they give their arguments."""

from typing import Any

from gradx.core import Stage, chain, named
from gradx.core.ranges import NONNEGATIVE
from gradx.core.types import MaskOrFn, ScalarOrSchedule
from gradx.core.views import Matrices
from gradx.rules import add_decayed_weights, scale_by_adam, scale_by_learning_rate
from gradx.wrappers import masked


def rate(learning_rate: ScalarOrSchedule) -> Stage:
    """The stage that turns a direction into a descent step."""
    if learning_rate is None:
        raise TypeError("learning_rate must be a number or a schedule, but is None. Pass 1.0 for unit steps.")
    return scale_by_learning_rate(learning_rate)


def decayed(weight_decay: ScalarOrSchedule, mask: MaskOrFn = None, name: str = "weight_decay") -> Stage:
    """Weight decay, which inside an optimizer cannot be negative."""
    return add_decayed_weights(named(name, weight_decay, NONNEGATIVE), mask)


def side_adam(b1: Any, b2: Any, eps: Any = 1e-8, eps_root: Any = 0.0, **options: Any) -> Stage:
    """Adam for the leaves that a matrix method leaves alone, with "adam_" before each of its names."""
    values = {"b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root}
    return scale_by_adam(**{name: named(f"adam_{name}", x) for name, x in values.items()}, **options)


def with_adamw(
    matrices: MaskOrFn,
    direction: Stage,
    decay: Stage,
    learning_rate: ScalarOrSchedule,
    adam: Stage,
    adam_weight_decay: ScalarOrSchedule,
    adam_learning_rate: ScalarOrSchedule | None,
) -> Stage:
    """One flat chain, with both directions before any decay, as `cautious` needs."""
    chosen = Matrices.of(matrices)

    def split(ours: Stage, adams: Stage) -> Stage:
        return chain(masked(ours, chosen), masked(adams, ~chosen))

    step = rate(learning_rate)
    if adam_learning_rate is not None:
        step = split(step, rate(named("adam_learning_rate", adam_learning_rate)))
    return chain(
        split(direction, adam), split(decay, decayed(adam_weight_decay, name="adam_weight_decay")), step
    )
