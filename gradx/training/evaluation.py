"""How `fit` scores a model, and what it does with the result: early stopping, and telling `reduce_on_plateau`."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradx.core.ranges import is_traced
from gradx.drivers import cache, scoring
from gradx.drivers.data import Dataset
from gradx.drivers.models import Weights
from gradx.drivers.objective import Objective
from gradx.drivers.scoring import Goal, Scores
from gradx.drivers.tracing import trace
from gradx.rules.plateau import ReduceLROnPlateauState, observe
from gradx.training.placement import Placement
from gradx.training.run import Best
from gradx.training.stream_loop import ByShape
from gradx.training.streams import own_copy


class TracedScores(Exception):
    """`evaluate` alone reads a value that an outer `vmap` or `grad` is tracing."""


class Judge:
    """Scores weights by `validation`, a Dataset or an iterable of batches; by `evaluate`; or by both."""

    def __init__(
        self,
        objective: Objective,
        placement: Placement,
        key: jax.Array,
        evaluate: Any,
        validation: Any,
        batch_size: int | None,
    ) -> None:
        self._objective, self._placement, self._key = objective, placement, key
        self._evaluate, self.validation, self._batch_size = evaluate, validation, batch_size
        self._on_rows: Callable[..., Scores] | None = None
        self._on_batch = ByShape(functools.partial(scoring.on_held_out_batch, objective), placement)

    def prepare(self, weights: Weights, goal: Goal, batch: Any) -> None:
        """Traces the loss on the validation data, so that what does not fit fails before any step.

        A `batch` from the training's iterable gives the size of its batches.
        """
        self._batch_size = next((len(leaf) for leaf in jax.tree.leaves(batch) if leaf.ndim), self._batch_size)
        if isinstance(self.validation, Dataset):
            arrays = self._placement.put(self.validation.arrays)
            try:
                traced = trace(self._mean, weights, self._key, arrays)
            except Exception as error:
                error.add_note(
                    "This came from loss_fn on a batch of validation, the last of which may be short."
                )
                raise
            if self._evaluate is None:
                goal.watched(traced.shapes)
            run = cache.compiled(traced)
            self._on_rows = lambda weights: run(weights, self._key, arrays)

    def _mean(self, weights: Weights, key: jax.Array, arrays: Any) -> Scores:
        return scoring.on_all_rows(self._objective, weights, key, arrays, self._batch_size)

    def scores(self, weights: Weights, goal: Goal) -> Scores:
        validated = evaluated = None
        if isinstance(self.validation, Dataset):
            on_rows = self._on_rows
            validated = (
                on_rows(weights) if on_rows else self._mean(weights, self._key, self.validation.arrays)
            )
        elif self.validation is not None:
            validated = self._on_batches(weights)
        if self._evaluate is not None:
            evaluated = scoring.checked(self._objective.score(self._evaluate, weights))
        goal.watched(scores := scoring.joined(validated, evaluated))
        return scores

    def numbers(self, weights: Weights, goal: Goal) -> Scores:
        """The scores as Python floats."""
        if is_traced(scores := self.scores(weights, goal)):
            raise TracedScores
        return jax.tree.map(float, scores)

    def _on_batches(self, weights: Weights) -> Scores:
        scores, sizes = [], []
        for number, batch in enumerate(self.validation):
            batch = own_copy(batch)
            arguments = weights, self._key, np.int32(number), self._placement.put_batch(batch)
            scores.append(self._on_batch.at(*arguments)[1](*arguments))
            sizes.append(_rows_in(batch))
        if not scores:
            raise ValueError("validation yielded no batch. Pass arrays, or a loader that can be read again.")
        return jax.tree.map(lambda *values: np.average(np.array(values, float), weights=sizes), *scores)


def _rows_in(batch: Any) -> int:
    lengths = {len(leaf) for leaf in jax.tree.leaves(batch) if leaf.ndim}
    if len(lengths) != 1:
        raise ValueError(
            f"A batch of validation must have one number of rows, but its arrays have {sorted(lengths)}. "
            "Score such data in evaluate."
        )
    return lengths.pop()


@dataclass(frozen=True)
class EarlyStopping:
    """`sign` is -1 if higher is better."""

    patience: float
    min_delta: float
    sign: int

    def start(self, weights: Weights) -> Best:
        worst = np.float64(self.sign * np.inf)
        return Best(worst, np.int32(-1), np.int32(0), *weights, worst)

    def after(self, best: Best, evaluation: float, step: int, weights: Weights) -> Best:
        """Small gains add up: patience runs out only if they never reach `min_delta` together."""
        best, sign = best._replace(waited=np.int32(best.waited + 1)), self.sign
        if not math.isfinite(evaluation):
            return best
        if sign * evaluation < sign * best.to_beat - self.min_delta:
            best = best._replace(waited=np.int32(0), to_beat=np.float64(evaluation))
        if sign * evaluation < sign * best.evaluation:
            best = best._replace(evaluation=np.float64(evaluation), step=np.int32(step), **weights._asdict())
        return best

    def is_due(self, best: Best | None) -> bool:
        return best is not None and best.waited >= self.patience


def weights_of(best: Best) -> Weights:
    return Weights(best.params, best.model_state, best.buffers)


def with_evaluation(opt_state: Any, evaluation: Any) -> Any:
    """`opt_state`, once each `reduce_on_plateau` in it has seen `evaluation`."""

    def is_plateau(node: Any) -> bool:
        return isinstance(node, ReduceLROnPlateauState)

    return jax.tree.map(
        lambda node: observe(node, evaluation) if is_plateau(node) else node, opt_state, is_leaf=is_plateau
    )
