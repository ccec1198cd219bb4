"""Minibatches from an iterable, loaded ahead of the step that needs them."""

import itertools
import operator
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gradx.drivers.contexts import JaxSettings
from gradx.drivers.data import as_tree, is_array

END = object()
# Handing a batch over from a thread costs about this much, so a loader that is quicker gets no thread.
_QUICK_SECONDS = 2e-4
_QUICK_STREAK = 8
_PLAIN = set(map(np.dtype, ["float32", "int32", "uint8", "bool"]))  # These need no check.


def repeating(source: Iterable[Any], first_step: int) -> Iterator[Any]:
    """The source's batches. One that can be iterated again repeats, and carries on at `first_step`."""
    if isinstance(source, Iterator):
        yield from source
        return
    offset = first_step % length if (length := batches_per_epoch(source)) else first_step
    while True:
        count = 0
        for count, batch in enumerate(source, 1):
            if count > offset:
                yield batch
        if not count:
            return
        offset = offset % count if offset >= count else 0


def passes(source: Iterable[Any], count: int) -> Iterator[Any]:
    """`count` passes over a source of unknown length."""
    if count > 1 and isinstance(source, Iterator):
        raise TypeError(
            f"epochs is {count}, but data is an iterator, which can be read only once. "
            "Pass a list or a loader, or give steps."
        )
    return itertools.chain.from_iterable(itertools.repeat(source, count))


def batches_per_epoch(source: Iterable[Any]) -> int:
    """The length of a source, or 0 if it cannot tell."""
    return 0 if isinstance(source, Iterator) else operator.length_hint(source)


def own_copy(batch: Any) -> Any:
    """Loaders reuse their buffers, and a transfer to the CPU may keep pointing at them."""
    structure: Any
    leaves, structure = jax.tree.flatten(batch, is_leaf=is_array)
    if not all(
        isinstance(leaf, jax.Array) or (type(leaf) is np.ndarray and leaf.dtype in _PLAIN) for leaf in leaves
    ):
        leaves, structure = jax.tree.flatten(as_tree("A batch of data", batch))
    return structure.unflatten(leaf if isinstance(leaf, jax.Array) else leaf.copy() for leaf in leaves)


class Prefetcher:
    """Keeps `depth` batches on their way, and never takes more than `limit` from the iterator."""

    def __init__(self, batches: Iterator[Any], place: Callable[[Any], Any], depth: int, limit: int) -> None:
        self._batches, self._place, self._depth, self._left = batches, place, depth, limit
        self._settings, self._streak = JaxSettings.current(), 0
        self._thread = ThreadPoolExecutor(1, "gradx-prefetch")
        self._coming: deque[Future] = deque()

    def _load(self) -> Any:
        began = time.perf_counter()
        batch = next(self._batches, END)
        batch = batch if batch is END else self._place(own_copy(batch))
        self._streak = self._streak + 1 if time.perf_counter() - began < _QUICK_SECONDS else 0
        return batch

    def _load_on_thread(self) -> Any:
        with self._settings.applied():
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
