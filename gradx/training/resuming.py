"""Describing a `fit` to its folder, and carrying on from what that holds."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from gradx.checkpoint import checks, identity
from gradx.checkpoint.folder import Folder, Snapshot
from gradx.checkpoint.loaders import WatchedLoader
from gradx.checkpoint.trees import Mismatch, filled
from gradx.drivers.arguments import key_words
from gradx.drivers.data import Dataset, as_tree
from gradx.drivers.leaves import is_trainable, leaf_name
from gradx.drivers.loop import INTERRUPTED, Best, History, TrainState
from gradx.drivers.models import Weights
from gradx.drivers.scoring import Goal, Scores
from gradx.training import snapshots
from gradx.training.host_loop import ENDLESS, HostLoop
from gradx.training.saving import Evaluated, Saver


@contextlib.contextmanager
def checkpointing(
    loop: HostLoop, data: Any, validation: Any, is_continued: bool, path: Any, every: int | None, anyway: bool
) -> Iterator[None]:
    """Resumes the loop from the folder at `path`, and saves it there. `is_continued` says that it got a `state`."""
    with Folder(path, "fit") as folder:
        folder.private = loop.problem.is_private
        snapshot = folder.read() if folder.snapshots else None
        differences = _of_a_loader(data, folder.study)
        batch = _recorded_batch(loop, data, None if differences else snapshot)
        study = _describe(loop, data, validation, batch, is_continued)

        def describe() -> dict[str, Any]:
            return study | {"loader": data.describe() if isinstance(data, WatchedLoader) else None}

        loss_at = checks.loss_on(loop.problem, loop.first.weights, batch)
        stored = jax.tree.leaves(batch) if isinstance(data, WatchedLoader) else None
        saver = functools.partial(Saver, loop, folder, every, describe, stored, loss_at)
        if snapshot is None:
            folder.claim(describe())
            loop.checkpointer = saver()
        else:
            resumption = _Resumption(loop, folder, snapshot, data, study)
            differences += resumption.differences(loss_at)
            folder.require_same(differences, anyway)
            loop.checkpointer = resumption.resume(saver, was_overruled=bool(differences))
        yield


def _of_a_loader(data: Any, saved: dict[str, Any]) -> list[str]:
    if isinstance(data, WatchedLoader) and saved.get("loader"):
        return data.differences(saved["loader"])
    return []


def _recorded_batch(loop: HostLoop, data: Any, snapshot: Snapshot | None) -> Any:
    """The batch that the loss is traced and checked on. A loader may shuffle, so the folder keeps its first."""
    if isinstance(data, Dataset):
        size = loop.problem.batch_size
        return loop.problem.data if size is None else data.take(slice(size))
    first = loop.stepper.batch_at(loop.first.step)
    assert first is not None
    leaves, structure = jax.tree.flatten(first.arrays)
    saved = snapshot.records[0].get("batch") if snapshot and isinstance(data, WatchedLoader) else None
    if saved is None or [(leaf.dtype, leaf.ndim) for leaf in saved] != [
        (leaf.dtype, leaf.ndim) for leaf in leaves
    ]:
        # No row of private data may be written down.
        saved = list(map(np.zeros_like, leaves)) if loop.problem.is_private else leaves
    return jax.tree.unflatten(structure, saved)


def _describe(loop: HostLoop, data: Any, validation: Any, batch: Any, is_continued: bool) -> dict[str, Any]:
    problem, first = loop.problem, loop.first
    return {
        "environment": identity.environment(),
        **identity.of_problem(
            lambda key: problem.but(key=key), lambda _: problem.tx, problem.key, first.weights, batch
        ),
        "the first params": identity.of_arrays(first.weights),
        "state": identity.of_arrays((first.opt_state, first.best)) if is_continued else None,
        "data": _of_data(data),
        # An evaluation that is made only at the end has changed nothing, and is made again.
        "validation": _of_data(validation) if problem.evaluates_on_the_way else None,
        "key": key_words(problem.key).tolist(),
        "batch_size": problem.batch_size,
        "the first step": first.step,
        "has_step": problem.has_step,
        "evaluate_every": problem.evaluate_every,
        "evaluate_at": list(problem.evaluate_at),
        "patience": problem.patience,
        "min_delta": float(problem.min_delta),
        "monitor": problem.goal.monitor,
        "maximize": problem.goal.maximize,
    }


def _of_data(data: Any) -> Any:
    if isinstance(data, Dataset):
        return identity.of_arrays(data.arrays)
    if isinstance(data, list):
        return identity.of_arrays([as_tree("A batch of data", batch) for batch in data])
    return None if data is None else ["a loader"]


class _Resumption:
    """A snapshot in the terms of a loop that has yet to start."""

    def __init__(
        self, loop: HostLoop, folder: Folder, snapshot: Snapshot, data: Any, study: dict[str, Any]
    ) -> None:
        self._loop, self._folder, self._tree, self._data = loop, folder, snapshot.tree, data
        self._history, self._evaluations = snapshots.history_in(snapshot)
        study = _as_far_as(self._tree["step"], study, folder.study)
        self._comparison = folder.compare(folder.study, study, loop.problem, loop.first.weights)
        self._state: TrainState
        self._evaluated: Evaluated | None = None

    def differences(self, loss_at: Callable[[Weights, int], Any]) -> list[str]:
        """What shows this to be another study. If the saved work cannot be continued at all, it raises."""
        loop, saved, tree = self._loop, self._folder.study, self._tree
        differences = self._comparison.differences
        if saved["the first step"] != loop.first.step:
            raise self._folder.misfit(differences)
        try:
            self._restore()
        except Mismatch as error:
            raise self._folder.misfit([*differences, str(error)]) from None
        if not differences and tree["loss"] is not None:
            differences = checks.differences(
                "loss_fn",
                tree["loss"],
                lambda weights: loss_at(weights, tree["step"]),
                self._state.weights,
                saved,
            )
        return differences or self._of_scores() or self._of_a_replay(self._comparison.unproven)

    def resume(self, make_saver: Callable[[], Saver], was_overruled: bool) -> Saver:
        loop, state = self._loop, self._state
        if state.step > loop.end:
            raise self._too_long(f"steps is {loop.end - loop.first.step}")
        if was_overruled or not self._comparison.scores_alike:
            state = self._scored_anew(state)
        if state.step < loop.end or loop.problem.needs_refresh(state):
            loop.stepper.skip(state.step - loop.first.step)
        is_open_ended = loop.end == ENDLESS and isinstance(self._data, WatchedLoader)
        if is_open_ended and self._data.count < state.step - loop.first.step:
            raise self._too_long(f"data ends after {self._data.count}")
        loop.resume(state, _in_columns_of(loop.stretches[0], self._history), self._evaluations)
        saver = make_saver()
        saver.evaluated = self._evaluated
        if was_overruled:
            self._folder.restart_history()  # It may have other columns from now on.
            saver.save(INTERRUPTED)
        elif self._folder.has_history:
            saver.saved = self._tree["step"], self._tree["result"]
        return saver

    def _too_long(self, limit: str) -> Exception:
        steps = self._tree["step"] - self._loop.first.step
        return self._folder.refusal(
            f"holds a run of {steps} steps, but {limit}", "Ask for as many, or pass another folder."
        )

    def _restore(self) -> None:
        tree, first = self._tree, self._loop.first
        untrained = self._loop.problem.skeleton.untrained

        def like(ours: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
            found = filled(ours, {name: saved.get(name) for name in ours}, untrained)
            return jax.tree.map(_placed_like, found, ours)

        def weights_in(saved: dict[str, Any]) -> Weights:
            return Weights(**like(first.weights._asdict(), saved))

        weights, best, saw_finite_loss = weights_in(tree["state"]), first.best, first.saw_finite_loss
        opt_state = like({"opt_state": first.opt_state}, tree["state"])["opt_state"]
        if best is not None and tree["best"] is not None:
            best = Best(
                **jax.tree.map(snapshots.scalar_if_0d, tree["best"]) | weights_in(tree["best"])._asdict()
            )
        if saw_finite_loss is not None:
            saw_finite_loss = saw_finite_loss | np.isfinite(self._history.losses).any()
        self._state = TrainState(tree["step"], weights, opt_state, best, saw_finite_loss)
        if tree["evaluated"] is not None:
            self._evaluated = Evaluated(
                **tree["evaluated"] | {"weights": weights_in(tree["evaluated"]["weights"])}
            )

    def _of_scores(self) -> list[str]:
        """`evaluate` is any Python function, so it is known by what it gives for weights that it has scored."""
        loop, last, best, found = self._loop, self._evaluated, self._state.best, list[str]()
        name = "evaluate" if loop.problem.evaluate_fn else "validation"
        if last is not None:
            scores = functools.partial(loop.scores, step=last.step)
            found = checks.differences(name, last.scores, scores, last.weights, self._folder.study)
        if (
            found
            or best is None
            or best.step in (-1, last and last.step)
            or not self._comparison.scores_alike
        ):
            return found
        score = functools.partial(self._watched_score, step=int(best.step))
        return checks.differences(name, best.evaluation, score, best.weights, self._folder.study)

    def _watched_score(self, weights: Weights, step: int) -> np.float64:
        return np.float64(self._loop.problem.goal.required(self._loop.scores(weights, step)))

    def _of_a_replay(self, unproven: list[str]) -> list[str]:
        """Where the functions' operations prove nothing, the run's first losses must come again."""
        loop, first, problem = self._loop, self._loop.first, self._loop.problem
        may_shuffle = isinstance(self._data, WatchedLoader) and not self._data.describe()["first batch"]
        if may_shuffle or self._folder.overruled:  # Then those steps were another study's.
            return []
        steps = checks.steps_to_replay(problem, first.weights, self._comparison.steps)
        stop = min(first.step + steps, self._state.step, loop.end)
        if "check_every" in problem.tx.needs:  # An evaluation would change the optimizer's state.
            stop = int(min(stop, problem.next_evaluation(first.step + 1)))
        if not unproven or stop == first.step or (stretch := loop.stepper.advance(first, stop)) is None:
            return []
        again = stretch[1].losses
        return checks.replay_differences(
            unproven, self._history.losses[: len(again)], again, first.weights, len(again)
        )

    def _scored_anew(self, state: TrainState) -> TrainState:
        """Later scores are compared with the best and the last, so those two are made again under this call."""
        loop, goal, last, best = self._loop, self._loop.problem.goal, self._evaluated, state.best
        if loop.validate is None and loop.problem.evaluate_fn is None:
            self._evaluated = None
        elif last is not None:
            scores = loop.scores(last.weights, last.step)
            self._evaluated = last._replace(scores=scores)
            self._evaluations = {
                at: _with_names_of(scores, one, goal) for at, one in self._evaluations.items()
            }
            is_alike = goal.watched(_with_names_of(scores, last.scores, goal)) == goal.watched(scores)
            if not is_alike or self._tree["result"]["maximize"] != goal.maximize:
                self._folder.snapshots.get("best", {}).pop("cost", None)
        if best is None or best.step < 0:
            return state._replace(best=loop.first.best)
        if (score := self._watched_score(best.weights, int(best.step))) == best.evaluation:
            return state
        return state._replace(best=best._replace(evaluation=score, to_beat=score))


def _as_far_as(step: int, study: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """`study`, with the saved values in place of changes that cannot alter the steps up to this one."""
    study = dict(study)
    if None not in (study["patience"], saved["patience"]) and study["patience"] > saved["patience"]:
        study["patience"] = saved["patience"]
    was, now = ([one for one in side["evaluate_at"] if one <= step] for side in (saved, study))
    if was == now and bool(saved["evaluate_at"]) == bool(study["evaluate_at"]):
        study["evaluate_at"] = saved["evaluate_at"]
    return study


def _placed_like(saved: Any, like: jax.Array) -> jax.Array:
    return jax.device_put(saved, like.sharding if like.committed else None)


def _in_columns_of(empty: History, saved: History) -> History:
    """The saved history, with NaN or 0 in each column that it lacks, and without those that are logged no more."""
    columns = {leaf_name(path): column for path, column in jax.tree.leaves_with_path(saved)}

    def column(path: tuple, like: np.ndarray) -> np.ndarray:
        found = columns.get(leaf_name(path))
        if found is not None and found.shape[1:] == like.shape[1:]:
            return found.astype(like.dtype, copy=False)
        return np.full((len(saved.losses), *like.shape[1:]), np.nan if is_trainable(like) else 0, like.dtype)

    return jax.tree.map_with_path(column, empty)


def _with_names_of(scores: Scores, saved: Scores, goal: Goal) -> Scores:
    """A saved evaluation, with NaN for each of these scores that it lacks. One without a name is the watched one."""
    if not isinstance(scores, dict):
        return saved.get("loss", math.nan) if isinstance(saved, dict) else saved
    named = saved if isinstance(saved, dict) else {goal.name_in(scores): saved}
    missing = {name: np.full(np.shape(score), np.nan)[()] for name, score in scores.items()}
    return missing | {
        name: one for name, one in named.items() if name in scores and np.shape(one) == np.shape(scores[name])
    }
