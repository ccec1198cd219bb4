"""Search spaces: tables with one row for each point to try."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradx.drivers.arguments import as_key, key_words, whole
from gradx.sweeps.dimensions import BYTES_A_POINT, Dimension, as_choice, count, is_many, spanning
from gradx.sweeps.memory import require_memory


class Part(NamedTuple):
    """What some rows of a space share: their names and ranges, and the search that chooses them, if one does."""

    dimensions: dict[str, Dimension]
    search: Any = None


class Space:
    """Points to try. `space[i]` is one point's keywords, and `space["name"]` is one column.

    `a + b` has the points of both, each with its own names. A column holds None where a point lacks the name.

    Args:
        columns: Each name's value at each point.
        parts: The names and ranges of each of the spaces that were added up.
        part_of: The part that each point belongs to. The default is the first.
    """

    def __init__(
        self, columns: dict[str, np.ndarray], parts: Sequence[Part], part_of: np.ndarray | None = None
    ) -> None:
        self.columns, self.parts = columns, tuple(parts)
        self.part_of = np.zeros(len(self), np.int32) if part_of is None else part_of

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.columns)

    @property
    def dimensions(self) -> dict[str, Dimension]:
        """The range of each name, over all the parts that have it."""
        found = {}
        for name in self.names:
            own = [part.dimensions[name] for part in self.parts if name in part.dimensions]
            found[name] = own[0] if len(own) == 1 else spanning(own, self.given(name)[1])
        return found

    def given(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The points that have this name, and their values."""
        has = np.array([name in part.dimensions for part in self.parts])
        points = np.flatnonzero(has[self.part_of])
        column = self.columns[name][points]
        is_mixed = column.dtype == object and len(self.parts) > 1 and len(points)
        return points, as_choice(name, list(column)).values if is_mixed else column

    def part(self, number: int) -> tuple[np.ndarray, "Space"]:
        """The points of one part, and those as a space with columns of their own types."""
        points, part = np.flatnonzero(self.part_of == number), self.parts[number]
        if len(self.parts) == 1:
            return points, self
        columns = {}
        for name, dimension in part.dimensions.items():
            column, dtype = self.columns[name][points], dimension.at(np.zeros(1)).dtype
            columns[name] = column if column.dtype == dtype else np.array(list(column), dtype)
        return points, Space(columns, [part])

    def take(self, points: np.ndarray) -> "Space":
        """A copy of these points."""
        columns = {name: column[points] for name, column in self.columns.items()}
        return Space(columns, self.parts, self.part_of[points])

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: int | str) -> Any:
        if isinstance(index, str):
            return self.columns[index]
        dimensions = self.parts[self.part_of[index]].dimensions
        return {name: dimension.as_given(self.columns[name][index]) for name, dimension in dimensions.items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def __add__(self, other: Any) -> "Space":
        return _joined([self, as_space(other)])

    def __radd__(self, other: Any) -> "Space":
        return (
            self if isinstance(other, int) and other == 0 else as_space(other) + self
        )  # `sum` begins with 0.

    def __repr__(self) -> str:
        return f"Space({len(self)} points over {', '.join(self.names)})"


def _joined(spaces: Sequence[Space]) -> Space:
    columns = {}
    for name in dict.fromkeys(name for space in spaces for name in space.names):
        pieces = [space.columns.get(name, np.full(len(space), None)) for space in spaces]
        if len({(piece.dtype, piece.shape[1:]) for piece in pieces}) > 1:
            pieces = [np.fromiter(one.tolist() if one.ndim == 1 else one, object, len(one)) for one in pieces]
        columns[name] = np.concatenate(pieces)
    firsts = np.cumsum([0, *(len(space.parts) for space in spaces)])
    part_of = np.concatenate([space.part_of + first for space, first in zip(spaces, firsts, strict=False)])
    return Space(columns, [part for space in spaces for part in space.parts], part_of)


def grid(**values: Any) -> Space:
    """Every combination of the values, the last name varying fastest.

    Args:
        **values: The values of each name, or a lone value to hold constant.
    """
    _require_names("grid", values)
    # An iterator can be counted only by reading it.
    read = {name: as_choice(name, axis) for name, axis in values.items() if isinstance(axis, Iterator)}
    points = math.prod(
        len(read[name].values) if name in read else count(axis) for name, axis in values.items()
    )
    require_memory(
        f"A grid of {points:,} points", (BYTES_A_POINT + 16 * len(values)) * points, "Use gradx.sample."
    )
    axes = {name: read.get(name) or as_choice(name, axis) for name, axis in values.items()}
    shape = [len(axis.values) for axis in axes.values()]
    places = np.indices(shape).reshape(len(shape), -1)
    columns = {name: axis.values[place] for (name, axis), place in zip(axes.items(), places, strict=True)}
    return Space(columns, [Part(dict(axes))])


def sample(n: int, *, key: Any = None, sobol: bool = True, **dimensions: Any) -> Space:
    """`n` points drawn from ranges such as `log_uniform(1e-4, 1e-1)`. A list is a `choice`.

    Args:
        n: How many points. With the same key, a larger sample begins with the smaller one.
        key: A random key or an integer. Without one, the sample is still reproducible.
        sobol: Whether to use a scrambled Sobol sequence, which covers the space more evenly than
            independent draws.
        **dimensions: The range of each name, or a lone value to hold constant.
    """
    n = whole("n, the number of points in the space,", n)
    priors = as_priors("sample", dimensions)
    require_memory(f"A sample of {n:,} points", 32 * len(priors) * n, "Draw fewer.")
    return Space(columns_at(priors, draw(n, len(priors), words_of(key), sobol)), [Part(priors)])


def as_priors(where: str, dimensions: dict[str, Any]) -> dict[str, Dimension]:
    _require_names(where, dimensions)
    for name, given in dimensions.items():
        if type(given) is tuple and len(given) == 2 and all(isinstance(end, int | float) for end in given):
            raise TypeError(
                f"{name}={given} could be a range or two values. "
                f"Write gradx.uniform{given}, gradx.log_uniform{given} or {list(given)}."
            )
    return {
        name: given if isinstance(given, Dimension) else as_choice(name, given)
        for name, given in dimensions.items()
    }


def words_of(key: Any) -> list[int]:
    return [0, 0] if key is None else key_words(as_key(key)).tolist()


def draw(n: int, width: int, words: list[int], sobol: bool) -> np.ndarray:
    """`n` rows of fractions from [0, 1)."""
    generator = np.random.default_rng(words)
    if not sobol:
        return generator.random((n, width))
    from scipy.stats import qmc

    return qmc.Sobol(width, rng=generator).random_base2((n - 1).bit_length())[:n]


def columns_at(priors: dict[str, Dimension], fractions: np.ndarray) -> dict[str, np.ndarray]:
    return {name: prior.at(axis) for (name, prior), axis in zip(priors.items(), fractions.T, strict=True)}


def as_space(space: Any) -> Space:
    if isinstance(space, Space):
        return space
    if isinstance(space, list | tuple) and all(isinstance(point, Mapping) for point in space):
        return _of_points(space)
    if not (isinstance(space, Mapping) or hasattr(space, "columns")):
        raise TypeError(
            "space must be gradx.grid(...), gradx.sample(...), gradx.search(...), a dict of equal-length "
            f"arrays or a list of dicts, but is a {type(space).__name__}."
        )
    given = dict(space.items())
    _require_names("space", given)
    choices = {name: as_choice(f"space[{name!r}]", values) for name, values in given.items()}
    columns = {name: choice.values for name, choice in choices.items()}
    lengths = {name: len(column) for name, column in columns.items() if is_many(given[name])}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"A dict as space has one point a row, so its arrays need one length, but they have {lengths}. "
            "For every combination, use gradx.grid(**space)."
        )
    size = max(lengths.values(), default=1)
    full = {name: column if name in lengths else column.repeat(size) for name, column in columns.items()}
    return Space(full, [Part(dict(choices))])


def _of_points(points: Sequence[Mapping[str, Any]]) -> Space:
    """Points with the same names share a part."""
    if not points:
        raise ValueError("The space is empty: the list has no points.")
    groups: dict[frozenset[str], list[int]] = {}
    for index, point in enumerate(points):
        groups.setdefault(frozenset(point), []).append(index)
    spaces = [
        as_space({name: [points[index][name] for index in group] for name in points[group[0]]})
        for group in groups.values()
    ]
    return _joined(spaces).take(np.argsort(np.concatenate(list(groups.values()))))


def _require_names(where: str, values: dict[Any, Any]) -> None:
    if not values:
        raise ValueError(f"The space is empty: {where} needs at least one name, such as learning_rate.")
    if odd := [name for name in values if not isinstance(name, str)]:
        raise TypeError(
            f"The names in {where} become keywords, so they must be strings, but one is {odd[0]!r}."
        )
