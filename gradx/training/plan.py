"""What a call of `fit` is to train, and what it is to do on the way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradx.core import Stage
from gradx.drivers.models import Weights
from gradx.drivers.objective import Carry, Objective
from gradx.drivers.scoring import Goal
from gradx.training.evaluation import EarlyStopping, Judge
from gradx.training.run import Best, Report

ENDLESS = 2**31 - 1


class Periods(NamedTuple):
    evaluate: int | None
    callback: int | None
    checkpoint: int | None


@dataclass(frozen=True, eq=False)
class Plan:
    objective: Objective
    tx: Stage
    periods: Periods
    judge: Judge | None
    goal: Goal
    stopping: EarlyStopping | None
    callback: Callable[[Report], Any] | None


class Scored(NamedTuple):
    """The sum of the last evaluation's scores, and its weights, by which a folder knows `evaluate` again."""

    evaluation: Any
    weights: Weights


class Point(NamedTuple):
    """Where a run stands. It is replaced in one assignment, so that Ctrl-C never finds it half updated."""

    step: int
    carry: Carry
    best: Best | None
    scored: Scored | None = None
