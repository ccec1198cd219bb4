"""Checks of concrete numbers against the range that their argument allows."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ANY = "(-inf, inf)"
NONNEGATIVE = "[0, inf)"
POSITIVE = "(0, inf)"
LIMIT = "[0, inf]"
UNIT = "[0, 1]"
BELOW_ONE = "[0, 1)"
COUNT = "[1, 2147483647]"

_LARGEST_EXACT_FLOAT32 = 2**24


def is_traced(*values: Any) -> bool:
    """Whether any leaf of `values` is a tracer, whose value is unknown until the program runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def is_staged() -> bool:
    """Whether an outer `jit` or `scan` is tracing, under which even a constant is a tracer."""
    return is_traced(jax.device_put(0))


def as_number(value: Any, where: str) -> Any:
    """A concrete scalar as a Python number; a tracer or a batch of values as it is."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if is_array:
        real = jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)
    else:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real:
        raise TypeError(f"{where} must be a real number, but is {value!r}.")
    if is_array and (value.ndim or is_traced(value)):
        return value
    # Floats throughout, so that 1 and 0.5 share a compilation, unless float32 would round a step count.
    number = value.item() if is_array else value
    if isinstance(number, int) and _LARGEST_EXACT_FLOAT32 < number < 2**31:
        return number
    return float(number)


def check_range(value: Any, interval: str, where: str, *, whole: bool = False) -> None:
    """Raise unless `value` is traced or lies in `interval`, which is written like "[0, 1)"."""
    if is_traced(value):
        return
    low, high = map(float, interval[1:-1].split(","))
    values = np.asarray(value, np.float64)
    inside = values >= low if interval[0] == "[" else values > low
    inside &= values <= high if interval[-1] == "]" else values < high
    if whole:
        inside &= values == np.floor(values)
    if not inside.all():
        kind = "a whole number " if whole else ""
        raise ValueError(f"{where} must be {kind}in {interval}, but is {values[~inside][0]:.12g}.")


def check_size(value: Any, where: str, least: int = 1) -> None:
    """Raise unless `value` is a plain integer, as an argument that decides shapes must be."""
    if not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{where} decides shapes, so it must be a Python integer, but is {value!r}. "
            "Under inject_hyperparams, name it in static_args."
        )
    check_range(value, f"[{least}, inf)", where)


def check_choice(value: Any, choices: tuple[Any, ...], where: str) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{where} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")
