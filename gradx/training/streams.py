"""Minibatches from an iterable, loaded ahead of the step that needs them."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gradx.training.batches import is_array, numeric_array
from gradx.training.leaves import leaf_name

END = object()
# Handing a batch over from a thread costs about this much, so a loader that is quicker gets no thread.
_QUICK_SECONDS = 2e-4
_QUICK_STREAK = 8


def epochs(source: Iterable[Any], first_step: int, repeat: bool) -> Iterator[Any]:
    """The source's batches, pass after pass if it can be iterated again. A list resumes at its step."""
    offset = first_step % len(source) if isinstance(source, list) and source and repeat else 0
    while True:
        batches, empty = iter(source), True
        for batch in itertools.islice(batches, offset, None):
            empty = False
            yield batch
        if empty or not repeat or batches is source:
            return
        offset = 0


def own_copy(batch: Any) -> Any:
    """Loaders reuse their buffers, and a transfer to the CPU may keep pointing at them."""

    def copy(path: tuple, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub" and leaf.dtype.isnative:
            return leaf.copy()
        return numeric_array(f"A batch of data at {leaf_name(path)!r}", leaf).copy()

    return jax.tree.map_with_path(copy, batch, is_leaf=is_array)


class Prefetcher:
    """Keeps `depth` batches on their way, and never takes more than `limit` from the iterator."""

    def __init__(self, batches: Iterator[Any], place: Callable[[Any], Any], depth: int, limit: int) -> None:
        self._batches, self._place, self._depth, self._left = batches, place, depth, limit
        self._x64, self._streak = jax.enable_x64.value, 0
        self._thread = ThreadPoolExecutor(1, "gradx-prefetch")
        self._coming: deque[Future] = deque()

    def _load(self) -> Any:
        began = time.perf_counter()
        batch = next(self._batches, END)
        batch = batch if batch is END else self._place(own_copy(batch))
        self._streak = self._streak + 1 if time.perf_counter() - began < _QUICK_SECONDS else 0
        return batch

    def _load_on_thread(self) -> Any:
        with jax.enable_x64(self._x64):
            return self._load()

    def take(self) -> Any:
        """The next batch, or END. Whatever the iterator raised is raised here."""
        while self._left and self._streak < _QUICK_STREAK and 0 < self._depth >= len(self._coming):
            self._coming.append(self._thread.submit(self._load_on_thread))
            self._left -= 1
        if self._coming:
            return self._coming.popleft().result()
        if not self._left:
            return END
        self._left -= 1
        return self._load()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
