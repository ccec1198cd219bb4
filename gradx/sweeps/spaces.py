"""Search spaces: tables with one row for each point to try."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gradx.drivers.arguments import as_key, key_words, whole
from gradx.sweeps.dimensions import BYTES_A_POINT, Choice, Dimension, as_column, count, is_many
from gradx.sweeps.memory import require_memory


class Space:
    """Points to try. `space[i]` is one point's keywords, and `space["name"]` is one column."""

    def __init__(self, columns: dict[str, np.ndarray], dimensions: dict[str, Dimension]) -> None:
        self.columns, self.dimensions = columns, dimensions

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.columns)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: int | str) -> Any:
        if isinstance(index, str):
            return self.columns[index]
        values = {name: column[index] for name, column in self.columns.items()}
        return {
            name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()
        }

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Space({len(self)} points over {', '.join(self.names)})"


def grid(**values: Any) -> Space:
    """Every combination of the values, the last name varying fastest. A lone value is held constant."""
    _require_names("grid", values)
    values = {
        name: as_column(name, axis) if isinstance(axis, Iterator) else axis for name, axis in values.items()
    }
    points = math.prod(map(count, values.values()))
    require_memory(
        f"A grid of {points:,} points", (BYTES_A_POINT + 16 * len(values)) * points, "Use gradx.sample."
    )
    axes = {name: as_column(name, axis) for name, axis in values.items()}
    shape = [len(axis) for axis in axes.values()]
    places = np.indices(shape).reshape(len(shape), -1)
    columns = {name: axis[place] for (name, axis), place in zip(axes.items(), places, strict=True)}
    return Space(columns, {name: Choice(axis) for name, axis in axes.items()})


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
    _require_names("sample", dimensions)
    for name, given in dimensions.items():
        if type(given) is tuple and len(given) == 2 and all(isinstance(end, int | float) for end in given):
            raise TypeError(
                f"{name}={given} could be a range or two values. "
                f"Write gradx.uniform{given}, gradx.log_uniform{given} or {list(given)}."
            )
    priors = {
        name: given if isinstance(given, Dimension) else Choice(as_column(name, given))
        for name, given in dimensions.items()
    }
    require_memory(f"A sample of {n:,} points", 32 * len(priors) * n, "Draw fewer.")
    generator = np.random.default_rng([0, 0] if key is None else key_words(as_key(key)).tolist())
    if sobol:
        from scipy.stats import qmc

        fractions = qmc.Sobol(len(priors), rng=generator).random_base2((n - 1).bit_length())[:n]
    else:
        fractions = generator.random((n, len(priors)))
    columns = {name: prior.at(axis) for (name, prior), axis in zip(priors.items(), fractions.T, strict=True)}
    return Space(columns, priors)


def as_space(space: Any) -> Space:
    if isinstance(space, Space):
        return space
    if not (isinstance(space, Mapping) or hasattr(space, "columns")):
        raise TypeError(
            "space must be gradx.grid(...), gradx.sample(...) or a dict of equal-length arrays, "
            f"but is a {type(space).__name__}."
        )
    given = dict(space.items())
    _require_names("space", given)
    columns = {name: as_column(f"space[{name!r}]", values) for name, values in given.items()}
    lengths = {name: len(column) for name, column in columns.items() if is_many(given[name])}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"A dict as space has one point a row, so its arrays need one length, but they have {lengths}. "
            "For every combination, use gradx.grid(**space)."
        )
    size = max(lengths.values(), default=1)
    full = {name: column if name in lengths else column.repeat(size) for name, column in columns.items()}
    return Space(full, {name: Choice(column) for name, column in columns.items()})


def _require_names(where: str, values: dict[Any, Any]) -> None:
    if not values:
        raise ValueError(f"The space is empty: {where} needs at least one name, such as learning_rate.")
    if odd := [name for name in values if not isinstance(name, str)]:
        raise TypeError(
            f"The names in {where} become keywords, so they must be strings, but one is {odd[0]!r}."
        )
