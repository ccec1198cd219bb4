"""A sweep's problem: its functions, data, seeds and folds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import Stage
from gradx.drivers.arguments import key_words
from gradx.drivers.data import Dataset
from gradx.drivers.objective import (
    as_optimizer,
)
from gradx.drivers.scoring import Goal
from gradx.sweeps.memory import require_memory

CURVE_POINTS = 100
_SCORING_ROWS = 4096


class Seeds:
    """The key of each seed. Seed 0 has the key that was passed in, and every point shares them all.

    With `folds`, each key comes that many times in a row, and its words end in the number of the fold.
    """

    def __init__(self, key: Array, count: int, folds: int | None = None) -> None:
        require_memory(f"{count:,} seeds", 1000 * count, "Use fewer.")
        first = key_words(key)
        others = [
            np.random.SeedSequence(first.tolist(), spawn_key=(seed,)).generate_state(len(first))
            for seed in range(1, count)
        ]
        self.words = np.stack([first, *others])
        self.count, self.folds, self._width = count, folds, len(first)
        if folds:
            numbers = np.tile(np.arange(folds, dtype=first.dtype), count)
            self.words = np.column_stack([self.words.repeat(folds, axis=0), numbers])
        self._dtype: Any = key.dtype
        self.shape = jax.ShapeDtypeStruct(self.words.shape[1:], first.dtype)

    def __len__(self) -> int:
        return len(self.words)

    def wrap(self, words: Any) -> Array:
        return jax.random.wrap_key_data(words[: self._width] if self.folds else words, dtype=self._dtype)

    def key_words(self, seed: int) -> tuple[int, ...]:
        return tuple(self.words[seed, : self._width].tolist())


class Folds:
    """The rows of the data, shuffled once and cut into equal parts. The few that are left over always train."""

    def __init__(self, count: int, rows: int) -> None:
        if count > rows:
            raise ValueError(f"folds is {count}, but data has only {rows} rows. Use fewer folds.")
        self.count, self.rows, self.size = count, rows, rows // count
        self._order = np.random.RandomState(0).permutation(rows).astype(np.int32)

    def training(self, fold: Any, places: Any = None, xp: Any = np) -> Any:
        """The rows at these places of the fold's training data, or all of them."""
        places = xp.arange(len(self._order) - self.size) if places is None else places
        return xp.asarray(self._order)[places + self.size * (places >= fold * self.size)]

    def held_out(self, fold: Any, xp: Any = np) -> Any:
        return xp.asarray(self._order)[fold * self.size + xp.arange(self.size)]


@dataclass(frozen=True, eq=False)
class Study:
    """With `counts_epochs`, batch sizes differ, and what the sweep calls a step is an epoch of each trial's own."""

    loss_fn: Callable[..., Any]
    init_fn: Callable[..., Any]
    optimizer: Callable[..., Any]
    evaluate: Callable[..., Any] | None
    dataset: Dataset
    steps: int
    batch_size: int | None
    seeds: Seeds
    has_key: bool
    has_aux: bool
    model_state: Any
    loss_args: tuple[str, ...]
    init_args: tuple[str, ...]
    evaluate_args: tuple[str, ...]
    folds: Folds | None = None
    packs: bool = True
    validation: Dataset | None = None
    goal: Goal = Goal()  # noqa: RUF009
    counts_epochs: bool = False
    takes_batch: bool = True

    @property
    def unit(self) -> str:
        return "epoch" if self.counts_epochs else "step"

    @property
    def training_rows(self) -> int:
        return self.dataset.rows - (self.folds.size if self.folds else 0)

    def rows_to_train(self, words: Array, places: Any) -> Any:
        """The rows of the data at these places of what a trial trains on. None stands for all of them."""
        return self.folds.training(words[-1].astype(np.int32), places, jnp) if self.folds else places

    def for_optimizer(self, values: dict[str, Any]) -> dict[str, Any]:
        elsewhere = {"batch_size", *self.loss_args, *self.init_args, *self.evaluate_args}
        return {name: value for name, value in values.items() if name not in elsewhere}

    def optimizer_at(self, values: dict[str, Any]) -> Stage:
        keywords = self.for_optimizer(values)
        try:
            tx = self.optimizer(**keywords)
        except TypeError as error:
            error.add_note(
                f"sweep called the optimizer with the keywords {list(keywords)}. Send a name elsewhere with "
                "loss_args or init_args, and fix other arguments with functools.partial."
            )
            raise
        return as_optimizer("The result of optimizer(...)", tx)

    @property
    def curve_stride(self) -> int:
        """The steps that each point of a learning curve averages over."""
        return -(-self.steps // CURVE_POINTS)

    @property
    def curve_length(self) -> int:
        return -(-self.steps // self.curve_stride)

    @functools.cached_property
    def scoring_data(self) -> Dataset:
        """The rows that a trial is scored on."""
        dataset = self.dataset
        if self.folds or self.validation:
            return self.validation or dataset
        if self.evaluate is not None:
            return Dataset(None, 0)
        if dataset.rows <= _SCORING_ROWS or self.batch_size is None:
            return dataset
        rows = np.sort(np.random.default_rng(0).choice(dataset.rows, _SCORING_ROWS, replace=False))
        return Dataset(jax.tree.map(lambda leaf: leaf[rows], dataset.arrays), _SCORING_ROWS)
