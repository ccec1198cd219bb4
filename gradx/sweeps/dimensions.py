"""The ranges that a hyperparameter can be drawn from."""

import itertools
import math
import operator
import re
from collections.abc import Hashable, Iterable, Sized
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradx.drivers.leaves import digest, numeric_array
from gradx.sweeps.memory import require_memory

# The share of a continuous range, at each end, that counts as its edge.
_MARGIN = 0.05
# The fractions that a search keeps between. Like a sample, it never takes an end itself, which may be invalid.
INSIDE = (1e-6, 1 - 1e-6)
# The least that a sweep keeps in its table for one trial.
BYTES_A_POINT = 256
_LONGEST_ITERATOR = 10**6


class Dimension:
    """A prior over one hyperparameter."""

    def as_given(self, value: Any) -> Any:
        """An entry of a column, as the Python value that the user's functions get."""
        return value.item() if isinstance(value, np.generic) else value

    def at(self, fractions: np.ndarray) -> np.ndarray:
        """The values at these fractions, from [0, 1), of the way through the prior."""
        raise NotImplementedError

    def locate(self, values: np.ndarray) -> np.ndarray:
        """The fractions at which `at` gives these values, or NaN where a value has no place on its scale."""
        raise NotImplementedError

    def coordinates(self, fractions: np.ndarray) -> np.ndarray:
        """A row for each fraction. Equal values have equal rows, and the most unlike are a distance of 1 apart."""
        raise NotImplementedError

    def nudge(self, value: Any, factor: float) -> Any:
        """A value near `value` and inside the range, for a population to try."""
        raise NotImplementedError

    def edge(self, value: Any) -> str | None:
        """`"low"` or `"high"` if the range may end too soon on that side of `value`."""
        raise NotImplementedError

    @property
    def is_logarithmic(self) -> bool:
        return False

    @property
    def varies(self) -> bool:
        return True


@dataclass(frozen=True)
class Interval(Dimension):
    low: float
    high: float
    log: bool = False
    whole: bool = False

    def _scale(self, value: Any) -> Any:
        return np.log(value) if self.log else value

    def at(self, fractions: np.ndarray) -> np.ndarray:
        low, high = self._scale(self.low), self._scale(self.high + self.whole)
        values = low + fractions * (high - low)
        values = np.clip(np.exp(values) if self.log else values, self.low, self.high)
        return np.floor(values).astype(np.int64) if self.whole else values

    def locate(self, values: np.ndarray) -> np.ndarray:
        numbers = np.array([value if _is_number(value) else np.nan for value in values.tolist()], float)
        low, high = self._scale(self.low), self._scale(self.high + self.whole)
        with np.errstate(all="ignore"):
            fractions = (self._scale(numbers + self.whole / 2) - low) / (high - low)
        return np.where(np.isfinite(fractions), fractions, np.nan)

    def coordinates(self, fractions: np.ndarray) -> np.ndarray:
        if self.whole:
            low, high = self._scale(self.low), self._scale(self.high + 1)
            values = low + fractions * (high - low)
            middles = np.floor(np.exp(values) if self.log else values) + 0.5
            fractions = (self._scale(middles) - low) / (high - low)
        return fractions[:, None]

    def nudge(self, value: Any, factor: float) -> Any:
        if self.whole:
            moved = round(value * factor)
            moved = moved if moved != value else value + (1 if factor > 1 else -1)
        elif self.low >= 0.5 and self.high <= 1:
            moved = 1 - (1 - value) * factor  # A decay rate: what matters is its distance from 1.
        else:
            moved = value * factor
        return min(max(moved, self.low), self.high)

    def edge(self, value: Any) -> str | None:
        low, high = self._scale(self.low), self._scale(self.high)
        if self.whole and self.high - self.low < 2:
            return None
        place = (self._scale(value) - low) / (high - low)
        return "low" if place <= _MARGIN and self.low != 0 else "high" if place >= 1 - _MARGIN else None

    @property
    def is_logarithmic(self) -> bool:
        return self.log


class Choice(Dimension):
    """One of some `values`. If these are floats, `integers` are those of them that the user wrote as `int`."""

    def __init__(self, values: np.ndarray, integers: Iterable[int] = ()) -> None:
        self.values, self.integers = values, frozenset(integers)
        self._ordered = np.unique(values) if is_numeric(values) else None

    def as_given(self, value: Any) -> Any:
        value = super().as_given(value)
        return int(value) if self.integers and value in self.integers else value

    def at(self, fractions: np.ndarray) -> np.ndarray:
        return self.values[(fractions * len(self.values)).astype(np.int64)]

    def locate(self, values: np.ndarray) -> np.ndarray:
        if self._ordered is not None:
            own, given = self.values.tolist(), [one if _is_number(one) else None for one in values.tolist()]
        else:
            kinds = codes(np.fromiter(map(_plain, [*self.values, *values]), object)).tolist()
            own, given = kinds[: len(self.values)], kinds[len(self.values) :]
        places = {value: place for place, value in enumerate(own)}
        return (np.array([places.get(value, np.nan) for value in given]) + 0.5) / len(own)

    def coordinates(self, fractions: np.ndarray) -> np.ndarray:
        places = (fractions * len(self.values)).astype(np.int64)
        if self._ordered is not None:
            return np.searchsorted(self._ordered, self.values[places, None]) / max(1, len(self._ordered) - 1)
        kinds = codes(self.values)
        return (kinds[places, None] == np.arange(kinds.max() + 1)) / np.sqrt(2)

    @property
    def varies(self) -> bool:
        return bool(codes(self.values).any()) if self._ordered is None else len(self._ordered) > 1

    def nudge(self, value: Any, factor: float) -> Any:
        if self._ordered is None:
            return value
        place = np.searchsorted(self._ordered, value) + (1 if factor > 1 else -1)
        return self._ordered[np.clip(place, 0, len(self._ordered) - 1)]

    def edge(self, value: Any) -> str | None:
        # Of two values, both are edges. Zero is where most hyperparameters end anyway.
        if self._ordered is None or len(self._ordered) < 3 or value == 0:
            return None
        return "low" if value == self._ordered[0] else "high" if value == self._ordered[-1] else None

    @property
    def is_logarithmic(self) -> bool:
        values = self._ordered
        if values is None or len(values) < 3 or values[0] <= 0:
            return False
        middle = np.median(values)
        linear = (middle - values[0]) / (values[-1] - values[0])
        return bool(values[-1] >= 8 * values[0] and linear < 0.35)

    def __repr__(self) -> str:
        return f"choice({list(map(self.as_given, self.values.tolist()))!r})"


def uniform(low: float, high: float) -> Dimension:
    """Real numbers from `low` to `high`, all equally likely.

    Args:
        low: The least value.
        high: The greatest value.
    """
    return Interval(*_bounds("uniform", float(low), float(high), log=False))


def log_uniform(low: float, high: float) -> Dimension:
    """Real numbers from `low` to `high`, each decade equally likely. The usual prior for a rate.

    Args:
        low: The least value, above zero.
        high: The greatest value.
    """
    return Interval(*_bounds("log_uniform", float(low), float(high), log=True), log=True)


def integer(low: int, high: int, *, log: bool = False) -> Dimension:
    """Whole numbers from `low` to `high`, both included.

    Args:
        low: The least value.
        high: The greatest value.
        log: Whether each decade is equally likely, rather than each number.
    """
    try:
        low, high = operator.index(low), operator.index(high)
    except TypeError:
        raise TypeError(f"integer needs whole bounds, but got low={low!r} and high={high!r}.") from None
    if max(abs(low), abs(high)) >= 2**31:
        raise ValueError(f"integer needs bounds that fit in 32 bits, but got low={low} and high={high}.")
    return (
        choice([low]) if low == high else Interval(*_bounds("integer", low, high, log), log=log, whole=True)
    )


def choice(*values: Any) -> Dimension:
    """One of some values, of any type.

    Args:
        *values: The values, as a list or one by one.
    """
    return as_choice("choice", values[0] if len(values) == 1 else values)


def spanning(dimensions: list[Dimension], column: np.ndarray) -> Dimension:
    """One dimension for a name that has these in the parts of a space, and the values in `column`."""
    intervals = [one for one in dimensions if isinstance(one, Interval)]
    if not intervals or not is_numeric(column) or not np.isfinite(column).all():
        return Choice(column)
    low = min(column.min().item(), *(one.low for one in intervals))
    high = max(column.max().item(), *(one.high for one in intervals))
    return Interval(low, high, low > 0 and any(one.log for one in intervals), column.dtype.kind == "i")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _bounds(name: str, low: float, high: float, log: bool) -> tuple[float, float]:
    if not (0 if log else -math.inf) < low < high < math.inf:
        rule = "0 < low < high" if log else "low < high"
        raise ValueError(f"{name} needs finite bounds with {rule}, but got low={low} and high={high}.")
    return low, high


def is_numeric(column: np.ndarray) -> bool:
    """Whether the column holds one real number a point, which can be ordered and drawn on an axis."""
    return column.ndim == 1 and column.dtype.kind in "if"


def is_many(values: Any) -> bool:
    # A NamedTuple, such as an Optax optimizer, is one value.
    is_one = isinstance(values, str | bytes | dict) or hasattr(values, "_fields") or hasattr(values, "init")
    return isinstance(values, Iterable) and not is_one and getattr(values, "ndim", 1) > 0


def count(values: Any) -> int:
    """How many values there are, without making them. An iterator counts as one."""
    if isinstance(values, range):
        return values.index(values[-1]) + 1 if values else 0  # `len` overflows.
    return len(values) if is_many(values) and isinstance(values, Sized) else 1


def as_choice(name: str, values: Any) -> Choice:
    """Its values are a float64, int64 or object array. An array of more dimensions has one row a value."""
    require_memory(
        f"The list of {name}", BYTES_A_POINT * count(values), "Draw some with gradx.sample and a range."
    )
    if is_many(values) and not isinstance(values, Sized):
        values = list(itertools.islice(values, _LONGEST_ITERATOR + 1))
        if len(values) > _LONGEST_ITERATOR:
            raise ValueError(
                f"{name} yields over {_LONGEST_ITERATOR:,} values, and may never end. Pass an array."
            )
    if isinstance(values, range) and values and max(abs(values[0]), abs(values[-1])) < 2**31:
        return Choice(np.arange(values.start, values.stop, values.step, dtype=np.int64))
    if isinstance(values, set | frozenset):
        values = sorted(values, key=repr)  # A set's own order changes from one process to the next.
    if isinstance(values, jax.Array):
        is_key = jax.dtypes.issubdtype(values.dtype, jax.dtypes.prng_key)
        values = np.asarray(jax.random.key_data(values) if is_key else values)
    if isinstance(values, np.ndarray) and values.ndim > 1 and len(values):
        return Choice(numeric_array(name, values).copy() if values.dtype.kind in "iu" else values.copy())
    items = [_plain(item) for item in (values if is_many(values) else [values])]
    if not items:
        raise ValueError(f"The space is empty, because {name} has no values. Give it at least one.")
    if any(isinstance(item, Dimension) for item in items):
        raise TypeError(
            f"{name} is a range, where values are needed. Draw from it with gradx.sample(n, ...)."
        )
    types = set(map(type, items))
    if types == {int} and max(map(abs, items)) < 2**31:
        return Choice(np.array(items, np.int64))
    if float in types and types <= {int, float}:
        column = np.array(items, np.float64)
        if np.isnan(column).any():
            raise ValueError(f"{name} has a NaN among its values. Remove that point from the space.")
        integers = {item for item in items if type(item) is int}
        # 1 beside 1.0 is two values, as it is to scikit-learn, and only objects can tell them apart.
        if integers.isdisjoint(item for item in items if type(item) is float) and integers <= set(
            column.tolist()
        ):
            return Choice(column, integers)
    return Choice(np.fromiter(items, object, len(items)))


def _plain(item: Any) -> Any:
    return item.item() if isinstance(item, np.generic | np.ndarray | jax.Array) and item.ndim == 0 else item


def identity(value: Any) -> str:
    """A text that stands for the value in any process."""
    value = _plain(value)
    if isinstance(value, float):
        # In single precision, because another machine's exp may differ in the last bit of a double.
        with np.errstate(over="ignore"):
            return repr(value if value.is_integer() and abs(value) < 2**31 else float(np.float32(value)))
    if isinstance(value, np.ndarray | jax.Array):
        return digest(np.asarray(value))
    if _is_number(value):
        return f"{value}.0"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(getattr(value, "__name__", value)))


def codes(column: np.ndarray) -> np.ndarray:
    """For each entry, a number that equal entries share, counted in order of first appearance."""

    def key(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, value.tobytes()
        if isinstance(value, list):
            return list, *map(key, value)
        try:
            hash(value)
        except TypeError:
            return id(value)  # At worst, equal values are traced apart.
        return type(value), value

    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(key(value), len(seen)) for value in column], np.int64)
