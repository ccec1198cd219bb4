"""Check a loss's arguments, and bring them to one float type and one rank.

Checks of shapes and types run inside the compiled function, so a repeated call does not pay for them.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from gradx.core.ranges import is_traced

Axis = int | tuple[int, ...] | None
P = ParamSpec("P")
R = TypeVar("R")


def compiled(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`jax.jit` for a public function. The result is a plain function, so it pickles by name."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        jitted = jax.jit(function, static_argnames=static)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return jitted(*args, **kwargs)

        return call

    return decorate


def known(value: Any) -> np.ndarray | None:
    """The value on the host, or None if it is absent, traced or spread over several processes."""
    if value is None or is_traced(value):
        return None
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return None
    return np.asarray(value)


def require_floats(loss: str, **arrays: ArrayLike) -> None:
    for name, array in arrays.items():
        if not jnp.issubdtype(dtype := jnp.asarray(array).dtype, jnp.floating):
            raise TypeError(f"{loss}: `{name}` must hold real floats, not {dtype}. Cast it with `astype`.")


def require_integers(loss: str, labels: Array) -> None:
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"{loss}: `labels` must hold integer class indices, not {labels.dtype}.")


def widened(loss: str, **arrays: ArrayLike) -> list[Array]:
    """The arrays in their common float type, which is float32 at least."""
    values = [jnp.asarray(array) for array in arrays.values()]
    for name, value in zip(arrays, values, strict=True):
        if jnp.iscomplexobj(value):
            raise TypeError(
                f"{loss}: `{name}` is complex. Pass its real and imaginary parts, or its modulus."
            )
    floats = [value for value in values if jnp.issubdtype(value.dtype, jnp.floating)]
    strong = [value for value in floats if not jax.typeof(value).weak_type]
    double = any(value.dtype == jnp.float64 for value in strong or floats)
    return [value.astype(jnp.float64 if double else jnp.float32) for value in values]


def paired(loss: str, axis: Axis = (), **pair: ArrayLike) -> tuple[Array, Array]:
    """Two arrays, widened and broadcast together, unless the broadcast looks like a mistake.

    Allowed: equal ranks with axes of length 1 stretched, or one shape equal to the end of the other. Refused:
    `(n, 1)` against `(n,)` or `(1, n)`, and a stretch of the classes or features along `axis`.
    """
    first, second = widened(loss, **pair)
    rank = max(first.ndim, second.ndim)
    sizes = list(zip(_at_rank(first, rank).shape, _at_rank(second, rank).shape, strict=True))
    if first.ndim == second.ndim:
        fits = all(m == n or 1 in (m, n) for m, n in sizes)
        both_stretch = any(m < n for m, n in sizes) and any(m > n for m, n in sizes)
        fits &= not (both_stretch and all(1 in size for size in sizes))
    else:
        fits = all(m == n for m, n in sizes[abs(first.ndim - second.ndim) :])
    if not fits or any(sizes[i][0] != sizes[i][1] for i in axes_of(loss, axis, rank)):
        first_name, second_name = pair
        raise ValueError(
            f"{loss}: `{first_name}` has shape {first.shape}, but `{second_name}` has shape {second.shape}. "
            "Give them one shape, with `reshape` or `squeeze`, or with `jnp.broadcast_arrays` if you mean it."
        )
    first, second = jnp.broadcast_arrays(first, second)
    return first, second


def spread(loss: str, name: str, value: ArrayLike, like: Array, dtype: Any = None) -> Array:
    """An option or a mask at the rank and type of `like`, whose shape it must not enlarge."""
    array = _at_rank(jnp.asarray(value), like.ndim)
    if array.ndim > like.ndim or any(m not in (1, n) for m, n in zip(array.shape, like.shape, strict=True)):
        raise ValueError(
            f"{loss}: `{name}` has shape {jnp.shape(value)}, which does not broadcast to {like.shape}."
        )
    return array.astype(dtype or like.dtype)


def mask_for(loss: str, where: ArrayLike, like: Array) -> Array:
    if jnp.issubdtype(jnp.asarray(where).dtype, jnp.inexact):
        raise TypeError(f"{loss}: `where` must be boolean. To weight examples, multiply the loss instead.")
    return jnp.broadcast_to(spread(loss, "where", where, like, bool), like.shape)


def axes_of(loss: str, axis: Axis, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank, f"{loss}: `axis`")


def _at_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)
