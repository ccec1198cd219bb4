"""What a sweep was asked to train, and the `Problem` of each of its trials."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradx.core import Stage
from gradx.drivers import accumulating, privacy, scoring
from gradx.drivers.arguments import as_optimizer, whole
from gradx.drivers.data import Dataset
from gradx.drivers.leaves import as_arrays, digest
from gradx.drivers.models import Skeleton, Weights, fresh, split_model
from gradx.drivers.problem import Problem
from gradx.drivers.scoring import Goal
from gradx.sweeps.dimensions import identity
from gradx.sweeps.seeds import Folds, Seeds

CURVE_POINTS = 100
_SCORING_ROWS = 4096


@dataclass(frozen=True, eq=False)
class Study:
    """Fields that `sweep` also takes mean what they do there. A `point` maps each hyperparameter to its value.

    Attributes:
        optimizer_args: The names that `optimizer` is passed. The three like it include those found in signatures.
        evaluate_every: As `fit` would have it, so with `epochs` it is one epoch by default.
        is_schedule_given: If not, only trials that act on their evaluations make them before a round ends.
        counts_epochs: Whether batch sizes differ, so that what the sweep calls a step is an epoch of each trial's own.
    """

    loss_fn: Callable[..., Any]
    init_fn: Callable[..., Any]
    optimizer: Callable[..., Any]
    evaluate: Callable[..., Any] | None
    dataset: Dataset
    validation: Dataset | None
    steps: int
    batch_size: int | None
    validation_batch_size: int | None
    seeds: Seeds
    folds: Folds | None
    takes_batch: bool
    has_key: bool
    has_aux: bool
    has_step: bool
    model_state: Any
    batch_weight: Callable[[Any], Any] | None
    optimizer_args: tuple[str, ...]
    loss_args: tuple[str, ...]
    init_args: tuple[str, ...]
    evaluate_args: tuple[str, ...]
    goal: Goal
    evaluate_every: int | None
    evaluate_at: tuple[int, ...]
    is_schedule_given: bool
    patience: float | None
    min_delta: float
    counts_epochs: bool

    driver = "sweep"

    def settings(self) -> dict[str, Any]:
        """The declared values that decide its results, by the names that a user knows."""
        return {
            "steps": self.steps,
            "counting in epochs": self.counts_epochs,
            **vars(self.goal),
            "batch_size": self.batch_size,
            "seeds": self.seeds.count,
            "folds": self.seeds.folds,
            "key": list(self.seeds.key_words(0)),
            "evaluate_every": self.evaluate_every,
            "evaluate_at": list(self.evaluate_at),
            "patience": self.patience,
            "min_delta": self.min_delta,
        }

    @property
    def unit(self) -> str:
        return "epoch" if self.counts_epochs else "step"

    @property
    def score_dtype(self) -> Any:
        return jax.dtypes.canonicalize_dtype(np.float64)

    @property
    def training_rows(self) -> int:
        return self.dataset.rows - (self.folds.size if self.folds else 0)

    @property
    def curve_stride(self) -> int:
        """The steps that each point of a learning curve averages over."""
        return -(-self.steps // CURVE_POINTS)

    @property
    def curve_length(self) -> int:
        return -(-self.steps // self.curve_stride)

    @functools.cached_property
    def schedule(self) -> list[int]:
        """The steps at which `fit` would evaluate on the way."""
        return scoring.evaluation_steps(0, self.steps, self.evaluate_every, self.evaluate_at)

    @property
    def scores_training_loss(self) -> bool:
        return not (self.validation or self.folds or self.evaluate)

    @functools.cached_property
    def scoring_data(self) -> Dataset:
        """The rows that a trial is scored on. With folds, each holds out some of them."""
        dataset = self.dataset
        if self.folds or self.validation:
            return self.validation or dataset
        if self.evaluate is not None:
            return Dataset(None, 0)
        if dataset.rows <= _SCORING_ROWS or self.batch_size is None:
            return dataset
        rows = np.sort(np.random.default_rng(0).choice(dataset.rows, _SCORING_ROWS, replace=False))
        return Dataset(jax.tree.map(lambda leaf: leaf[rows], dataset.arrays), _SCORING_ROWS)

    def batch_size_at(self, point: dict[str, Any]) -> int | None:
        return Dataset(None, self.training_rows).check_batch_size(point.get("batch_size", self.batch_size))

    def span_at(self, point: dict[str, Any]) -> int:
        """How many of a trial's steps make one of the sweep's."""
        if not self.counts_epochs:
            return 1
        span = Dataset(None, self.training_rows).steps_to_cover(self.batch_size_at(point))
        whole("The number of steps in these epochs", self.steps * span)
        return span

    def optimizer_at(self, point: dict[str, Any]) -> Stage:
        keywords = _picked(point, self.optimizer_args)
        try:
            tx = self.optimizer(**keywords)
        except TypeError as error:
            error.add_note(
                f"sweep called the optimizer with the keywords {list(keywords)}. Send a name elsewhere with "
                "loss_args or init_args, and fix other arguments with functools.partial."
            )
            raise
        tx = as_optimizer("The result of optimizer(...)", tx)
        if "weight" in tx.needs:
            accumulating.require_a_step(tx, None, self.steps * self.span_at(point))
        return tx

    def first_weights(self, point: dict[str, Any], words: Any) -> tuple[Weights, Skeleton]:
        try:
            model = self.init_fn(self.seeds.wrap(words), **_picked(point, self.init_args))
        except Exception as error:
            error.add_note(
                "sweep called init_fn(key). To start every trial from one model, pass lambda key: model."
            )
            raise
        model_state = fresh(self.model_state)
        if self.model_state is True:
            if not isinstance(model, tuple | list) or len(model) != 2:
                raise TypeError("With model_state=True, init_fn must return (params, model_state).")
            model, model_state = model
        params, buffers, skeleton = split_model("The result of init_fn", model)
        return Weights(params, as_arrays(model_state), buffers), skeleton

    def first_shapes(self, point: dict[str, Any]) -> tuple[Weights, Skeleton]:
        """The shapes of the weights, and the skeleton, that `init_fn` makes from a point's plain values."""
        skeletons = []

        def start(words: Any) -> Weights:
            weights, skeleton = self.first_weights(point, words)
            skeletons.append(skeleton)
            return weights

        return jax.eval_shape(start, self.seeds.shape), skeletons[0]

    def problem(self, point: dict[str, Any], words: Any, skeleton: Skeleton, held_out: Any = None) -> Problem:
        """The problem of one trial, less its training data. It is scored on the arrays `held_out`."""
        batch_size, span = self.batch_size_at(point), self.span_at(point)
        evaluate, validation = self.evaluate_fn(point, held_out), held_out
        if self.folds and self.evaluate:
            validation = None
        return Problem(
            functools.partial(self.loss_fn, **_picked(point, self.loss_args)),
            self.optimizer_at(point),
            skeleton,
            self.seeds.wrap(words),
            rows=self.training_rows,
            batch_size=batch_size,
            takes_batch=self.takes_batch,
            has_key=self.has_key,
            has_aux=self.has_aux,
            has_step=self.has_step,
            batch_weight=self.batch_weight,
            steps_per_check=Dataset(None, self.training_rows).steps_per_epoch(batch_size),
            validation=validation,
            validation_batch_size=self.validation_batch_size,
            scores_training_loss=self.scores_training_loss,
            evaluate_fn=evaluate,
            evaluate_every=self.evaluate_every and self.evaluate_every * span,
            evaluate_at=tuple(step * span for step in self.evaluate_at),
            goal=self.goal,
            patience=self.patience,
            min_delta=self.min_delta,
        )

    def evaluate_fn(self, point: dict[str, Any], held_out: Any) -> Callable[..., Any] | None:
        """`evaluate` as `fit` would call it."""
        if self.evaluate is None:
            return None
        evaluate = functools.partial(self.evaluate, **_picked(point, self.evaluate_args))
        if self.folds:
            return lambda model, *model_state: evaluate(model, held_out, *model_state)
        return evaluate

    def held_out(self, seed: int) -> Any:
        """The arrays that a trial is scored on."""
        if self.folds:
            return self.dataset.take(self.folds.held_out(seed % self.folds.count))
        return self.scoring_data.arrays

    def noise_entropy(self, secret: bytes, index: int, point: dict[str, Any], seed: int) -> np.ndarray:
        """Under DP-SGD, what gives a trial noise and batches of its own."""
        values = sorted((name, identity(value)) for name, value in point.items())
        bits = bytes.fromhex(digest(secret, repr((index, values)), self.seeds.words[seed]))
        return np.frombuffer(bits, privacy.ENTROPY.dtype)


def _picked(point: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in point.items() if name in names}
