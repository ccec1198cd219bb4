"""What a folder can know of a loader: its length, its shapes, and its first batch if it repeats its order.

The loader is only watched as the run reads it. Reading it once more would change the order of one that shuffles.
"""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from gradx.checkpoint.identity import of_arrays
from gradx.drivers.data import as_tree, is_array

_WATCHED_PASSES, _WATCHED_BATCHES, _MOST_SHAPES = 4, 8, 32


def watched(source: Iterable[Any]) -> Iterable[Any]:
    """What to read in place of `source`. A list needs no watching, since all of it can be compared."""
    if isinstance(source, list):
        return source
    return _WatchedIterator(source) if isinstance(source, Iterator) else WatchedLoader(source)


class WatchedLoader:
    """Yields what `source` does, and has yielded `count` batches."""

    def __init__(self, source: Iterable[Any]) -> None:
        self._source, self.count = source, 0
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()
        self._first_shapes: tuple[tuple[int, ...], ...] = ()
        self._first_batch: list[str] = []
        self._orders: list[list[list[str]]] = []
        self._repeated = False

    def __length_hint__(self) -> int:
        return 0 if isinstance(self._source, Iterator) else operator.length_hint(self._source)

    def __iter__(self) -> Iterator[Any]:
        order: list[list[str]] = []
        is_watched = len(self._orders) < _WATCHED_PASSES
        if is_watched:
            self._orders.append(order)
        for batch in self._source:
            shapes = tuple(map(np.shape, jax.tree.leaves(batch, is_leaf=is_array)))
            if is_watched and len(order) < _WATCHED_BATCHES:
                order.append(of_arrays(as_tree("A batch of data", batch)))
                if not self._first_batch:
                    self._first_batch, self._first_shapes = order[0], shapes
            if len(self._shapes) < _MOST_SHAPES:
                self._shapes.add(shapes)
            self.count += 1
            yield batch

    def describe(self) -> dict[str, Any]:
        """What has been seen of it so far."""
        orders = [list(order) for order in self._orders if len(order) == len(self._orders[0])]
        repeats = orders.count(orders[0]) == len(orders) if len(orders) > 1 else self._repeated
        return {
            "length": self.__length_hint__(),
            "shapes": sorted([list(map(list, shapes)) for shapes in list(self._shapes)]),
            "first batch": self._first_batch if repeats else None,
        }

    def differences(self, saved: dict[str, Any]) -> list[str]:
        """How its length and its first batch differ from a `saved` description, which it then adds to."""
        found = []
        if saved["length"] != self.__length_hint__():
            found.append(f"the length of data ({saved['length']} there, {self.__length_hint__()} here)")
        if not _could_be_among(self._first_shapes, saved["shapes"]):
            found.append("the shapes of data's batches")
        elif saved["first batch"] not in (None, self._first_batch):
            found.append("data, which repeated its order but now begins with another batch")
        if not found:
            self._repeated = saved["first batch"] is not None
            self._shapes.update(tuple(map(tuple, shapes)) for shapes in saved["shapes"])
        return found


class _WatchedIterator(WatchedLoader):
    def __init__(self, source: Iterator[Any]) -> None:
        super().__init__(source)
        self._only_pass = super().__iter__()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._only_pass)


def _could_be_among(shapes: tuple[tuple[int, ...], ...], seen: list[list[list[int]]]) -> bool:
    """An axis has one length, or two if a pass ends in a short batch. One that was seen with more may have any."""
    alike = [itertools.chain(*one) for one in seen if list(map(len, one)) == list(map(len, shapes))]
    lengths = map(set, zip(*alike, strict=True))
    pairs = zip(itertools.chain(*shapes), lengths, strict=False)
    return bool(alike) and all(length in known or len(known) > 2 for length, known in pairs)
