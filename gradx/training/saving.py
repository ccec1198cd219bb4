"""When a `fit` saves, and which snapshots it keeps: the last, the one before it and the best."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from gradx.checkpoint import checks
from gradx.checkpoint.folder import Folder
from gradx.drivers.leaves import size_in_bytes
from gradx.drivers.loop import INTERRUPTED, TrainState, recent_means
from gradx.drivers.models import Weights
from gradx.drivers.scoring import Scores
from gradx.training import snapshots
from gradx.training.host_loop import HostLoop

# A larger state is never held on the device just to be saved later.
_HELD_BYTES = 2**28
# Without evaluations, the best snapshot is the one with the lowest mean loss over this many steps before it.
_RECENT_STEPS = 20


class Evaluated(NamedTuple):
    """The last evaluation on the schedule, by which a later call knows `evaluate` again."""

    step: int
    weights: Weights
    scores: Scores


class Saver:
    """The `Checkpointer` of a loop.

    Args:
        describe: Gives the description of the study, to which a loader adds as it is read.
        batch: The arrays of a loader's batch for `loss_at`, which the history begins with.
        loss_at: The loss on the recorded batch, from weights and their step.

    Attributes:
        saved: The step and the result's notes of the last snapshot, or None if that must be written anew.
    """

    def __init__(
        self,
        loop: HostLoop,
        folder: Folder,
        every: int | None,
        describe: Callable[[], dict[str, Any]],
        batch: Any,
        loss_at: Callable[[Weights, int], Any],
    ) -> None:
        self._loop, self._folder, self.every = loop, folder, every
        self._describe, self._batch, self._loss_at = describe, batch, loss_at
        self.evaluated: Evaluated | None = None
        self.saved: tuple[int, dict[str, Any]] | None = None
        self._candidate: tuple[TrainState, float] | None = None
        self._recorded = loop.state.step, len(loop.evaluations)

    def after_stretch(self) -> None:
        self._look()
        step, candidate = self._loop.state.step, self._candidate
        is_due = step % self.every == 0 if self.every else self._folder.seconds_left() <= 0
        is_heavy = candidate and size_in_bytes((candidate[0].weights, candidate[0].opt_state)) > _HELD_BYTES
        if is_due or (is_heavy and step in self._loop.evaluations):
            self.save(INTERRUPTED)
        elif is_heavy:
            self._candidate = None

    def save(self, status: int) -> None:
        self._look()
        loop, folder, state = self._loop, self._folder, self._loop.state
        notes = snapshots.result_notes(loop, state, status)
        if not self._is_news(notes, status):
            return
        folder.claim(self._describe())
        with folder.saving() as kept:
            if folder.has_history:
                folder.append(snapshots.as_record(loop, *self._recorded))
            else:
                folder.append(snapshots.as_record(loop, loop.first.step, 0) | {"batch": self._batch})
            self._recorded = state.step, len(loop.evaluations)
            if "last" in kept and kept["last"].get("step", state.step) != state.step:
                kept["previous"] = kept["last"]
            kept["last"] = folder.write(
                snapshots.as_tree(loop, state, status) | self._checks(), step=state.step
            )
            if self._candidate:
                best, cost = self._candidate
                entry = next((one for one in kept.values() if one.get("step") == best.step), None)
                entry = entry or folder.write(snapshots.as_tree(loop, best, INTERRUPTED), step=best.step)
                kept["best"] = entry | {"cost": cost}
        self.saved, self._candidate = (state.step, notes), None

    def _is_news(self, notes: dict[str, Any], status: int) -> bool:
        state = self._loop.state
        if self.saved is None:
            has_work = state.step > self._loop.first.step or status != INTERRUPTED
            return has_work and (self._folder.is_writable or not self._is_at_the_last_snapshot())
        step, saved_notes = self.saved
        if step != state.step:
            return True
        return status != INTERRUPTED and self._folder.is_writable and _as_text(notes) != _as_text(saved_notes)

    def _is_at_the_last_snapshot(self) -> bool:
        return self._folder.snapshots.get("last", {}).get("step") in (self._loop.state.step, None)

    def _checks(self) -> dict[str, Any]:
        """What a later call computes again, to show that it is the same study."""
        state, evaluated = self._loop.state, None
        if self.evaluated:
            evaluated = self.evaluated._asdict() | {"weights": self.evaluated.weights._asdict()}
        return {"loss": checks.recorded(self._loss_at, state.weights, state.step), "evaluated": evaluated}

    def _look(self) -> None:
        """Notes the weights of a new evaluation, and holds the state for the next save if it is the best so far."""
        loop, goal = self._loop, self._loop.problem.goal
        for state in (loop.first, loop.state):
            if state.step in loop.evaluations and (not self.evaluated or self.evaluated.step < state.step):
                self.evaluated = Evaluated(
                    state.step, loop.weights_to_score(state), loop.evaluations[state.step]
                )
                if (score := goal.watched(self.evaluated.scores)) is not None:
                    self._offer(state, float(goal.cost(score)))
        is_unwatched = self.evaluated and goal.watched(self.evaluated.scores) is None
        # Under DP-SGD the loss has no noise, so it must not choose a snapshot.
        if (is_unwatched or not loop.problem.evaluates_on_the_way) and not loop.problem.is_private:
            self._offer(loop.state, float(recent_means(loop.stretches, _RECENT_STEPS).losses))

    def _offer(self, state: TrainState, cost: float) -> None:
        saved = self._folder.snapshots.get("best", {}).get("cost", math.inf)
        if math.isfinite(cost) and cost < (self._candidate[1] if self._candidate else saved):
            self._candidate = state, cost


def _as_text(notes: dict[str, Any]) -> str:
    """As text, a NaN equals itself."""
    return repr(jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), notes))
