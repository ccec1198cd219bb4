"""Stages under the names and ranges that optimizers give their arguments."""

from gradx.core import Stage, named
from gradx.core.ranges import NONNEGATIVE
from gradx.core.types import MaskOrFn, ScalarOrSchedule
from gradx.rules import add_decayed_weights, scale_by_learning_rate


def rate(learning_rate: ScalarOrSchedule) -> Stage:
    """The stage that turns a direction into a descent step."""
    if learning_rate is None:
        raise TypeError("learning_rate must be a number or a schedule, but is None. Pass 1.0 for unit steps.")
    return scale_by_learning_rate(learning_rate)


def decayed(weight_decay: ScalarOrSchedule, mask: MaskOrFn = None, name: str = "weight_decay") -> Stage:
    """Weight decay, which inside an optimizer cannot be negative."""
    return add_decayed_weights(named(name, weight_decay, NONNEGATIVE), mask)
