"""What the two compiled loops of `fit` share.

A run is a series of short stretches. Their bounds are traced, so one program serves them all. None gives
up the carry that it starts from, so a stretch can be run again to find the step at which it went wrong.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from gradx.core import Stage
from gradx.drivers.models import Weights
from gradx.drivers.objective import Carry, Objective
from gradx.training.logbook import Log
from gradx.training.readings import readings


class Stretch(NamedTuple):
    carry: Carry
    log: Log
    finite_params: bool


class Batch(NamedTuple):
    """The batch of one step. `rows` are its rows in the data, or None if it came from an iterable."""

    step: int
    arrays: Any
    rows: np.ndarray | None

    def row(self, place: int) -> str:
        return (
            f"row {place} of the batch of step {self.step}"
            if self.rows is None
            else f"row {self.rows[place]} of data"
        )


class Loop(Protocol):
    def first_batch(self) -> Any:
        """The batch of the first step."""

    def batch_at(self, step: int) -> Batch | None:
        """The batch of a step that was taken or tried, if it can still be had."""

    def record(self, carry: Carry) -> Log:
        """The shapes of what a step leaves. A bad loss has failed by now, before anything is compiled."""

    def advance(self, carry: Carry, start: int, stop: int) -> Stretch | None:
        """Runs from step `start` to `stop` or short of it. None means that the data has run out."""

    def refresh(self, weights: Weights, step: int) -> Weights:
        """`weights`, with statistics gathered at their own params."""

    def skip(self, steps: int) -> None:
        """Passes over the batches of steps that a checkpoint already holds."""

    def close(self) -> None: ...


def logged_step(objective: Objective, carry: Carry, tx: Stage, *rest: Any) -> tuple[Carry, Log]:
    moved, loss, metrics = objective.step(carry, tx, *rest)
    return moved, Log(loss, metrics, readings(tx, carry.opt_state, moved.opt_state))


def last_finite(loop: Loop, carry: Carry, start: int, failed: Stretch, strict: bool) -> Stretch:
    """The longest part of a failed stretch with finite params and, if `strict`, finite losses."""
    bad_losses = np.flatnonzero(~np.isfinite(failed.log.losses) & strict)
    good = Stretch(carry, failed.log.head(0), True)
    low, high = 0, int(bad_losses[0]) if len(bad_losses) else len(failed.log.losses) - 1
    # Params usually fail on the step before the loss does, so bisection starts with those two.
    guesses = [high - 1, high]
    while low < high:
        length = guesses.pop() if guesses else (low + high + 1) // 2
        stretch = loop.advance(carry, start, start + length)
        assert stretch is not None
        if stretch.finite_params:
            low, good = length, stretch
        else:
            high = length - 1
    return good
