"""Grouping points by structure, so that each structure compiles once.

A number is traced, and so shares a program with its other values, unless the user's code needs to know it,
as it does a width, or does arithmetic with it that needs Python's integers. Anything else, such as a name or a
function, is static.
"""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar, cast

import jax
import numpy as np

from gradx.sweeps.dimensions import Choice, Dimension, Interval, codes
from gradx.sweeps.spaces import Space
from gradx.sweeps.trials import may_overflow


class _HasFunctions(Protocol):
    @property
    def functions(self) -> list[Any]: ...


Trial = TypeVar("Trial", bound=_HasFunctions)
# More programs than these earn a warning: for values that were listed, and for those drawn from a wide range.
_MANY_LISTED, _MANY_DRAWN = 16, 4
# What code raises for values that do not go together. JAX's complaints about shapes are among them.
INVALID = (ArithmeticError, AssertionError, TypeError, ValueError)


@dataclass(frozen=True, eq=False)
class Structure(Generic[Trial]):
    points: np.ndarray
    traced_names: tuple[str, ...]
    traced: Trial


def known_names(argument: str, names: str | Iterable[str], space: Space) -> tuple[str, ...]:
    names = (names,) if isinstance(names, str) else tuple(names)
    if missing := [name for name in names if name not in space.names]:
        raise ValueError(f"{argument} names {missing[0]!r}, but the space has only {', '.join(space.names)}.")
    return names


def value_shapes(space: Space, names: Iterable[str]) -> dict[str, jax.ShapeDtypeStruct]:
    """Numbers are weakly typed, like the Python numbers that `fit` would get, so bfloat16 stays bfloat16."""
    columns = {name: space[name] for name in names}
    return {
        name: jax.ShapeDtypeStruct(
            column.shape[1:], jax.dtypes.canonicalize_dtype(column.dtype), weak_type=column.ndim == 1
        )
        for name, column in columns.items()
    }


def values_at(space: Space, shapes: dict[str, Any], points: np.ndarray) -> dict[str, np.ndarray]:
    with np.errstate(over="ignore"):  # A value past float32 becomes infinity, as it does in JAX.
        return {name: _typed(space[name][points], shape.dtype) for name, shape in shapes.items()}


def _typed(column: np.ndarray, dtype: Any) -> np.ndarray:
    return (np.array(column.tolist()) if column.dtype == object else column).astype(dtype)


def find_structures(
    space: Space,
    static: Iterable[str],
    trace: Callable[[dict[str, Any], dict[str, Any]], Trial],
    points: np.ndarray | None = None,
    invalid: dict[int, Exception] | None = None,
    warned: set[str] | None = None,
) -> list[Structure[Trial]]:
    """`trace(point, traced_shapes)` must raise if the code needs the value of a traced name.

    The `functions` of its result take the traced values first. With `invalid`, points whose values cannot be traced
    together are entered there and left out. If a single hyperparameter is to blame, it raises. `warned`
    collects the names that `warn_if_many` has reported, so that a search's later batches do not repeat it.
    """
    structures, warned = [], set() if warned is None else warned
    for number in range(len(space.parts)):
        rows, part = space.part(number)
        wanted = np.arange(len(rows)) if points is None else np.flatnonzero(np.isin(rows, points))
        errors = None if invalid is None else dict[int, Exception]()
        if len(wanted):
            found = _find_in_part(part, static, trace, wanted, errors, warned)
            structures += [replace(one, points=rows[one.points]) for one in found]
        if invalid is not None and errors:
            invalid.update({int(rows[point]): error for point, error in errors.items()})
    return structures


def _find_in_part(
    space: Space,
    static: Iterable[str],
    trace: Callable[[dict[str, Any], dict[str, Any]], Trial],
    points: np.ndarray,
    invalid: dict[int, Exception] | None,
    warned: set[str],
) -> list[Structure[Trial]]:
    def attempt(point: int, names: tuple[str, ...]) -> Trial:
        traced = trace(space[point], value_shapes(space, names))
        sizes = [_largest(space, name) for name in sorted(names)]
        if any(sizes) and any(may_overflow(function, sizes) for function in traced.functions):
            raise OverflowError("Traced integers have 32 bits, so these must be Python's.")
        return traced

    def outcome(point: int, names: tuple[str, ...]) -> Trial | Exception:
        try:
            return attempt(point, names)
        except Exception as error:  # Whatever is not a tracer's fault comes back when nothing is traced.
            return error

    def works(point: int, names: tuple[str, ...]) -> bool:
        return not isinstance(outcome(point, names), Exception)

    def rest_of(group: np.ndarray, error: Exception, names: tuple[str, ...]) -> np.ndarray:
        """Marks the points that fail as the group's first does, since tracing the names they differ in is no help."""
        if invalid is None or not isinstance(error, INVALID):
            raise error
        unread = next(
            (some for some in (names, floats(names)) if some and str(outcome(group[0], some)) == str(error)),
            (),
        )
        blamed = [name for name in space.names if name not in unread and dimensions[name].varies]
        if len(blamed) < 2:
            raise error
        alike = next(one for one in split_by(space, group, blamed) if one[0] == group[0])
        invalid.update(dict.fromkeys(alike.tolist(), error))
        return np.setdiff1d(group, alike)

    def floats(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if space[name].dtype.kind != "i")

    def find(points: np.ndarray, names: tuple[str, ...]) -> Iterator[Structure[Trial]]:
        groups = split_by(space, points, [name for name in space.names if name not in names])[::-1]
        while groups:
            group = groups.pop()
            first = int(group[0])
            if not isinstance(traced := outcome(first, names), Exception):
                yield Structure(group, names, traced)
                continue
            kept = floats(names)
            if not kept or kept == names or not works(first, kept):
                kept = ()
                if isinstance(error := outcome(first, ()) if names else traced, Exception):
                    groups += [rest] if len(rest := rest_of(group, error, names)) else []
                    continue
            for name in [name for name in names if name not in kept]:
                if len(kept) + 1 < len(names) and works(first, (*kept, name)):
                    kept += (name,)
            needed = [name for name in names if name not in kept]
            if not warned.issuperset(needed) and warn_if_many(space, needed, kept):
                warned.update(needed)
            yield from find(group, kept)

    def has_many(name: str) -> bool:
        return not isinstance(dimension := dimensions[name], Choice) or len(dimension.values) > 1

    dimensions = space.dimensions
    numbers = (name for name in space.names if space[name].dtype.kind in "iufc" and name not in static)
    return list(find(points, tuple(filter(has_many, numbers))))


def _largest(space: Space, name: str) -> float | None:
    """The largest magnitude that a name of Python integers may take, in a population too."""
    column, dimension = space[name], space.dimensions[name]
    if column.ndim > 1 or column.dtype.kind != "i":
        return None
    ends = (
        [dimension.low, dimension.high] if isinstance(dimension, Interval) else cast(Choice, dimension).values
    )
    return float(np.abs(ends).max())


def split_by(space: Space, points: np.ndarray, names: list[str]) -> list[np.ndarray]:
    if not names:
        return [points]
    table = np.stack([codes(space[name][points]) for name in names], axis=1)
    _, group, counts = np.unique(table, axis=0, return_inverse=True, return_counts=True)
    return np.split(points[np.argsort(group.ravel(), kind="stable")], np.cumsum(counts)[:-1])


def alike(space: Space, structure: Structure[Any], points: np.ndarray) -> np.ndarray:
    """Those of `points` that can run on this structure's programs."""
    first = structure.points[0]
    points = np.r_[first, points[space.part_of[points] == space.part_of[first]]]
    static = [name for name in space[first] if name not in structure.traced_names]
    return next(group for group in split_by(space, points, static) if group[0] == first)[1:]


def warn_if_many(part: Space, needed: list[str], traced: Collection[str]) -> bool:
    """Warns, and returns True, if compiling for each value of the `needed` names will be slow.

    It counts the whole part. The rows that a search has yet to choose hold a sample of its ranges, so the warning comes
    before its first program is compiled.
    """
    rows, dimensions = np.arange(len(part)), part.dimensions
    is_drawn = any(_is_wide(dimensions[name]) for name in needed)
    if len(split_by(part, rows, needed)) <= (_MANY_DRAWN if is_drawn else _MANY_LISTED):
        return False
    count = len(split_by(part, rows, [name for name in part.names if name not in traced]))
    varying = [name for name in needed if dimensions[name].varies]
    remedy = "List a few values in place of a range" if is_drawn else "Use fewer values"
    warnings.warn(
        f"Your code needs the concrete value of {', '.join(varying)}, so {count} programs may be compiled, "
        f"which can take far longer than training. {remedy}, or let one program serve them all: keep the value "
        f"out of shapes, Python's `if` and a model's attributes. To accept the wait, pass static={varying}.",
        RuntimeWarning,
        stacklevel=2,
    )
    return True


def warn_of_batch_sizes(space: Space, static: Collection[str]) -> None:
    """A batch size is a shape, so it is never traced, and `find_structures` has nothing to find out."""
    if "batch_size" in static:
        return
    for number, part in enumerate(space.parts):
        if "batch_size" in part.dimensions:
            own = space.part(number)[1]
            numbers = [name for name in own.names if name != "batch_size" and own[name].dtype != object]
            if warn_if_many(own, ["batch_size"], numbers):
                return


def _is_wide(dimension: Dimension) -> bool:
    """Whether nearly every point that is drawn has a value of its own."""
    if not isinstance(dimension, Interval):
        return False
    return not dimension.whole or dimension.high - dimension.low >= _MANY_LISTED
