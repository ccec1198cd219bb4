"""Finding the hyperparameters whose best value is at an end of the range that was tried."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from gradx.sweeps.dimensions import Choice, Dimension, codes, is_numeric
from gradx.sweeps.spaces import Space


class Edges:
    """The edges of a space's ranges, given each point's mean score."""

    def __init__(self, space: Space, scores: np.ndarray) -> None:
        self._space, self._scores = space, scores
        # These take a pass over the space in Python, and every group's winner needs them.
        self._part = functools.cache(space.part)
        self._codes = functools.cache(lambda name: codes(space[name]))

    def at(self, point: int, held: Collection[str] = ()) -> dict[str, str]:
        """The side of its range, "low" or "high", that each of this point's values is at, if any.

        Args:
            point: The best point, of the sweep or of a group.
            held: The names that define the group, which are compared and not tuned.
        """
        space, values, sides = self._space, self._space[point], {}
        numbers = [name for name, value in values.items() if _is_number(value) and name not in held]
        is_rival = self._differ_only_in(point, numbers)
        elsewhere = is_rival & (space.part_of != space.part_of[point])
        tied = is_rival & (self._scores == self._scores[point])
        for name in numbers:
            dimension, value = self._range_of(point, name, is_rival), values[name]
            side = dimension.edge(value)
            if side is None:
                continue
            # Another part of a sum may extend the range.
            others = _numbers_in(space[name][elsewhere])
            if any(other < value if side == "low" else other > value for other in others):
                continue
            # If a value away from this edge does just as well, the score is not improving towards it.
            if any(dimension.edge(other) != side for other in _numbers_in(space[name][tied])):
                continue
            sides[name] = side
        return sides

    def _differ_only_in(self, point: int, names: list[str]) -> np.ndarray:
        """Whether each point has the same hyperparameters as this one, and equal values outside `names`."""
        space, own = self._space, self._space[point].keys()
        is_alike = np.array([part.dimensions.keys() == own for part in space.parts])[space.part_of]
        for name in own - names:
            is_alike &= self._codes(name) == self._codes(name)[point]
        return is_alike

    def _range_of(self, point: int, name: str, is_rival: np.ndarray) -> Dimension:
        """A space that lists its points one by one has no ranges but the values listed for each method."""
        rows, part = self._part(self._space.part_of[point])
        dimension, column = part.parts[0].dimensions[name], part[name]
        if isinstance(dimension, Choice) and is_numeric(column) and np.array_equal(dimension.values, column):
            return Choice(column[is_rival[rows]])
        return dimension


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _numbers_in(column: np.ndarray) -> list[Any]:
    return [value for value in column.tolist() if _is_number(value)]
