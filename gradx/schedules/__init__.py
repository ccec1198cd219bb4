"""Functions from the step count, which starts at 0, to a value.

Schedules are pytrees, and every number in one may be traced, lengths included. A phase of no steps is over
before it starts, and past its end a schedule keeps its last value.
"""

from typing import TYPE_CHECKING

from gradx.core.module import constant_schedule
from gradx.core.types import Schedule
from gradx.schedules.decays import (
    cosine_decay_schedule,
    exponential_decay,
    linear_schedule,
    polynomial_schedule,
)
from gradx.schedules.piecewise import (
    cosine_onecycle_schedule,
    join_schedules,
    linear_onecycle_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    sgdr_schedule,
)
from gradx.schedules.warmups import (
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
    warmup_stable_decay_schedule,
)
from gradx.vocabulary import explain_missing
from gradx.wrappers import inject_hyperparams

__all__ = [
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "exponential_decay",
    "join_schedules",
    "linear_onecycle_schedule",
    "linear_schedule",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polynomial_schedule",
    "sgdr_schedule",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
