"""Grouping points by structure, so that each structure compiles once.

A number is traced, and so shares a program with its other values, unless the user's code needs to know it,
as it does a width, or does arithmetic with it that needs Python's integers. Anything else, such as a name or a
function, is static.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, cast

import jax
import numpy as np

from gradx.sweeps.dimensions import Choice, Interval, codes
from gradx.sweeps.spaces import Space
from gradx.sweeps.trials import may_overflow


class _HasFunctions(Protocol):
    @property
    def functions(self) -> list[Any]: ...


Trial = TypeVar("Trial", bound=_HasFunctions)
_MANY_PROGRAMS = 16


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
        return {name: space[name][points].astype(shape.dtype) for name, shape in shapes.items()}


def find_structures(
    space: Space, static: Iterable[str], trace: Callable[[dict[str, Any], dict[str, Any]], Trial]
) -> list[Structure[Trial]]:
    """`trace(static_values, traced_shapes)` must raise if the code needs the value of a traced name.

    The `functions` of its result take the traced values first.
    """

    def attempt(point: int, names: tuple[str, ...]) -> Trial:
        values = {name: value for name, value in space[point].items() if name not in names}
        traced, sizes = (
            trace(values, value_shapes(space, names)),
            [_largest(space, name) for name in sorted(names)],
        )
        if any(sizes) and any(may_overflow(function, sizes) for function in traced.functions):
            raise OverflowError("Traced integers have 32 bits, so these must be Python's.")
        return traced

    def works(point: int, names: tuple[str, ...]) -> Trial | None:
        try:
            return attempt(point, names)
        except Exception:  # Whatever is not a tracer's fault comes back when nothing is traced.
            return None

    def find(points: np.ndarray, names: tuple[str, ...]) -> Iterator[Structure[Trial]]:
        for group in _split(space, points, [name for name in space.names if name not in names]):
            first = int(group[0])
            traced = works(first, names) if names else attempt(first, ())
            if traced is not None:
                yield Structure(group, names, traced)
                continue
            kept = tuple(name for name in names if space[name].dtype.kind != "i")
            if not kept or kept == names or works(first, kept) is None:
                kept = ()
                attempt(first, kept)
            for name in [name for name in names if name not in kept]:
                if len(kept) + 1 < len(names) and works(first, (*kept, name)) is not None:
                    kept += (name,)
            _warn_if_many(space, group, [name for name in names if name not in kept])
            yield from find(group, kept)

    def varies(name: str) -> bool:
        dimension = space.dimensions[name]
        return not isinstance(dimension, Choice) or len(dimension.values) > 1

    numbers = (name for name in space.names if space[name].dtype.kind in "iufc" and name not in static)
    return list(find(np.arange(len(space)), tuple(filter(varies, numbers))))


def _largest(space: Space, name: str) -> float | None:
    """The largest magnitude that a name of Python integers may take, in a population too."""
    column, dimension = space[name], space.dimensions[name]
    if column.ndim > 1 or column.dtype.kind != "i":
        return None
    ends = (
        [dimension.low, dimension.high] if isinstance(dimension, Interval) else cast(Choice, dimension).values
    )
    return float(np.abs(ends).max())


def _split(space: Space, points: np.ndarray, names: list[str]) -> list[np.ndarray]:
    if not names:
        return [points]
    table = np.stack([codes(space[name][points]) for name in names], axis=1)
    _, group, counts = np.unique(table, axis=0, return_inverse=True, return_counts=True)
    return np.split(points[np.argsort(group.ravel(), kind="stable")], np.cumsum(counts)[:-1])


def _warn_if_many(space: Space, points: np.ndarray, names: list[str]) -> None:
    count = len(_split(space, points, names))
    if count > _MANY_PROGRAMS:
        warnings.warn(
            f"Your code needs the concrete value of {', '.join(names)}, so {count} programs will be "
            "compiled. Use fewer values, or no Python `if` or shape that depends on them. To accept it, "
            "name them in static.",
            RuntimeWarning,
            stacklevel=2,
        )
