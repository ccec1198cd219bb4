"""The repeats of each point: its seeds and folds."""

from typing import Any

import jax
import numpy as np
from jax import Array

from gradx.drivers.arguments import key_words
from gradx.sweeps.memory import require_memory


class Seeds:
    """The key of each seed. Seed 0 has the key that was passed in, and every point shares them all.

    With `folds`, each key comes that many times in a row, and its words end in the number of the fold. Folds count
    equally in a mean, unless they have `fold_weights`.
    """

    def __init__(
        self, key: Array, count: int, folds: int | None = None, fold_weights: list[float] | None = None
    ) -> None:
        require_memory(f"{count:,} seeds", 1000 * count, "Use fewer.")
        first = key_words(key)
        others = [
            np.random.SeedSequence(first.tolist(), spawn_key=(seed,)).generate_state(len(first))
            for seed in range(1, count)
        ]
        self.words = np.stack([first, *others])
        self.count, self.folds, self.fold_weights, self._width = count, folds, fold_weights, len(first)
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

    def mean(self, values: np.ndarray) -> Any:
        """The mean over the last axis, which has an entry for each seed and fold."""
        if self.fold_weights is None:
            return values.mean(axis=-1, dtype=np.float64)
        return np.average(values, axis=-1, weights=np.tile(self.fold_weights, self.count))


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
