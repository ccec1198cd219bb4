"""Finding the hyperparameters whose best value is at an end of the range that was tried."""

from collections.abc import Collection
from typing import Any

import numpy as np

from gradx.sweeps.dimensions import Choice, Dimension, codes, is_numeric
from gradx.sweeps.spaces import Space


def edges_at(space: Space, point: int, is_tied: np.ndarray, held: Collection[str] = ()) -> dict[str, str]:
    """The side of its range, "low" or "high", that each of this point's values is at, if any.

    Args:
        space: The points.
        point: The best point, of the sweep or of a group.
        is_tied: Whether each point has exactly its score.
        held: The names that define the group, which are compared and not tuned.
    """
    values, sides = space[point], {}
    numbers = [name for name, value in values.items() if _is_number(value) and name not in held]
    is_rival = _differ_only_in(space, point, numbers)
    is_elsewhere = space.part_of != space.part_of[point]
    for name in numbers:
        dimension, value = _range_of(space, point, name, is_rival), values[name]
        side = dimension.edge(value)
        if side is None:
            continue
        # Another part of a sum may extend the range.
        others = _numbers_in(space[name][is_rival & is_elsewhere])
        if any(other < value if side == "low" else other > value for other in others):
            continue
        # If a value away from this edge does just as well, the score is not improving towards it.
        if any(dimension.edge(other) != side for other in _numbers_in(space[name][is_rival & is_tied])):
            continue
        sides[name] = side
    return sides


def _differ_only_in(space: Space, point: int, names: list[str]) -> np.ndarray:
    """Whether each point has the same hyperparameters as this one, and equal values outside `names`."""
    own = space[point].keys()
    is_alike = np.array([part.dimensions.keys() == own for part in space.parts])[space.part_of]
    for name in own - names:
        kinds = codes(space[name])
        is_alike &= kinds == kinds[point]
    return is_alike


def _range_of(space: Space, point: int, name: str, is_rival: np.ndarray) -> Dimension:
    """A space that lists its points one by one has no ranges but the values listed for each method."""
    rows, part = space.part(space.part_of[point])
    dimension, column = part.parts[0].dimensions[name], part[name]
    if isinstance(dimension, Choice) and is_numeric(column) and np.array_equal(dimension.values, column):
        return Choice(column[is_rival[rows]])
    return dimension


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _numbers_in(column: np.ndarray) -> list[Any]:
    return [value for value in column.tolist() if _is_number(value)]
