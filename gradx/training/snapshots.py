"""The snapshots in a folder of `fit`: the last, the one before it and the best, each of which is a whole `Run`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradx.drivers import outlines
from gradx.drivers.examples import Example
from gradx.drivers.folder import Folder
from gradx.drivers.leaves import size_in_bytes
from gradx.drivers.models import Weights
from gradx.drivers.scoring import Goal
from gradx.training.plan import Point
from gradx.training.run import ENDINGS, Best, Ending, FitState, Run

Arrays = dict[str, np.ndarray]
# A larger state is never held on the device just to be saved later.
_HELD_BYTES = 2**28


def as_tree(at: Point, history: dict[str, Any]) -> dict[str, Any]:
    """What a run needs to carry on. It is all dicts, so that the format names none of the drivers' classes."""
    best = at.best and at.best._asdict()
    scored = at.scored and {"evaluation": at.scored.evaluation, "weights": at.scored.weights._asdict()}
    return {"step": np.int64(at.step), "carry": at.carry._asdict(), "best": best, "scored": scored, **history}


def as_arrays(at: Point, history: dict[str, Any], run: Run, weights: Weights) -> Arrays:
    """`run` is the result at this point, and `weights` are those that it says to use."""
    tree = as_tree(at, history)
    held = {
        "carry": at.carry.weights,
        "best": at.best and at.best[3:6],
        "scored": at.scored and at.scored.weights,
    }
    same = next((name for name, other in held.items() if other and _is_same(other, weights)), None)
    tree["result"] = {
        "weights": None if same else weights._asdict(),
        "evaluations": run.evaluations,
        "evaluation_steps": run.evaluation_steps,
    }
    notes = {name: getattr(run, name) for name in ("status", "diagnosis", "best_step", "best_evaluation")}
    return outlines.to_arrays(
        tree, weights=same, monitor=run.goal.monitor, maximize=run.goal.maximize, **notes
    )


def _is_same(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(*map(jax.tree.leaves, (first, second)), strict=True))


def as_run(arrays: Arrays, example: Example) -> Run:
    """The run that a snapshot holds. Before format 3 it had no outline, no status and no weights to use."""
    notes = outlines.notes_in(arrays) or {}
    tree = outlines.from_arrays(arrays, example.weights) if notes else outlines.from_names(arrays)
    step, carry, best, scored = int(tree["step"]), tree["carry"], tree.get("best"), tree.get("scored")
    result = tree.get("result", {})
    if notes:
        sources = {
            None: result["weights"],
            "carry": carry,
            "best": best,
            "scored": scored and scored["weights"],
        }
        weights = sources[notes["weights"]]
    elif best and best["step"] >= 0:
        weights, notes = best, {"best_step": int(best["step"]), "best_evaluation": float(best["evaluation"])}
    else:
        weights = scored["weights"] if scored and step in tree["evaluation_steps"] else None
    if best:
        best = Best(**{"model_state": None} | jax.tree.map(lambda x: x[()], best))
    history = {"metrics": None, "readings": {}} | tree | result
    return Run.of(
        history,
        Goal(notes.get("monitor"), notes.get("maximize", False)),
        params=example.model(carry),
        state=FitState(np.int32(step), jax.device_put(carry["opt_state"]), example.model_state(carry), best),
        eval_params=weights and example.model(weights, inference=True),
        model_state=weights and example.model_state(weights),
        first_step=step - len(tree["losses"]),
        ending=ENDINGS.index(notes.get("status", "interrupted")),
        **{name: notes.get(name) for name in ("best_step", "best_evaluation", "diagnosis")},
    )


class Keeper:
    """Saves to a folder. `arrays_at(point, status)` makes a snapshot. `saved` is the last one's step and status."""

    def __init__(
        self, folder: Folder, arrays_at: Callable[[Point, Ending], Arrays], saved: tuple[int, Any]
    ) -> None:
        self.folder, self._arrays_at, self._saved = folder, arrays_at, saved
        self._cost = folder.snapshots.get("best", {}).get("cost", math.inf)
        self._candidate: tuple[Point, float] | None = None

    def would_keep(self, cost: float) -> bool:
        return cost < (self._candidate[1] if self._candidate else self._cost)

    def offer(self, at: Point, cost: float) -> None:
        """Holds this point for the next save, if no other has cost as little."""
        if math.isfinite(cost) and self.would_keep(cost):
            self._candidate = at, cost

    def holds_too_much(self) -> bool:
        return self._candidate is not None and size_in_bytes(self._candidate[0].carry) > _HELD_BYTES

    def let_go(self) -> None:
        self._candidate = None

    def save(self, at: Point, status: Ending) -> None:
        is_news = self._saved[0] != at.step or status not in (self._saved[1], "interrupted")
        if not is_news or (self._saved[0] == at.step and not self.folder.is_writable):
            return
        with self.folder.saving() as snapshots:
            if "last" in snapshots and snapshots["last"]["step"] != at.step:
                snapshots["previous"] = snapshots["last"]
            snapshots["last"] = self.folder.write(self._arrays_at(at, status), step=at.step)
            if self._candidate:
                point, cost = self._candidate
                same = [one for one in snapshots.values() if one["step"] == point.step]
                best = (
                    same[0]
                    if same
                    else self.folder.write(self._arrays_at(point, "interrupted"), step=point.step)
                )
                snapshots["best"] = best | {"cost": cost}
        self._cost = self._candidate[1] if self._candidate else self._cost
        self._saved, self._candidate = (at.step, status), None
