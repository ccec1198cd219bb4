"""Pooling and its gradient, as arithmetic on one slice for each tap of the window, which XLA vectorizes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradx.core.xla import opaque
from gradx.drivers.rewriting.windows import Axis, padded, sliced, tap_slices, widened

# A larger window takes long to compile as slices, and gains little.
_MOST_TAPS = 25


def pool(
    combine: Callable[[Array, Array], Array],
    identity: float,
    result: Any,
    x: Array,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Array | None:
    """`lax.reduce_window` with a sum, a maximum or a minimum."""
    if math.prod(window_dimensions) > _MOST_TAPS:
        return None
    lows = [low for low, _ in padding]
    axes = list(
        map(
            Axis,
            x.shape,
            base_dilation,
            lows,
            result.shape,
            window_strides,
            window_dimensions,
            window_dilation,
        )
    )
    x = padded(widened(x, result), axes, value=identity)
    return functools.reduce(combine, (sliced(x, tap) for tap in tap_slices(axes))).astype(result.dtype)


def scatter_to_selected(
    result: Any,
    source: Array,
    x: Array,
    *,
    select_prim: Any,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> Array | None:
    """The gradient of max or min pooling: each entry of `source` goes to the entry of `x` that its window selects."""
    if math.prod(window_dimensions) > _MOST_TAPS:
        return None
    lows, ones = [low for low, _ in padding], [1] * x.ndim
    axes = list(map(Axis, x.shape, ones, lows, source.shape, window_strides, window_dimensions, ones))
    x = widened(x, result)
    x = padded(x if select_prim is jax.lax.ge_p else -x, axes, value=-math.inf)
    selected = opaque(_first_largest([sliced(x, tap) for tap in tap_slices(axes)]))
    source = opaque(widened(source, result))

    parts = []
    for number, tap in enumerate(tap_slices(axes)):
        widths = [
            (part.start - axis.low_padding, axis.size + axis.low_padding - part.stop, axis.stride - 1)
            for part, axis in zip(tap, axes, strict=True)
        ]
        parts.append(jax.lax.pad(jnp.where(selected == number, source, 0), source.dtype.type(0), widths))
    return functools.reduce(jnp.add, parts).astype(result.dtype)


def _first_largest(candidates: list[Array]) -> Array:
    """The index that XLA selects: it keeps its choice while that is `>=` the next. So a NaN restarts the search."""
    largest, index = candidates[0], jnp.zeros(candidates[0].shape, jnp.int32)
    for number, candidate in enumerate(candidates[1:], 1):
        index = jnp.where(largest >= candidate, index, number)
        # This reads `largest` once. If it did so twice, the work would double with each tap on jax 0.10.
        largest = jnp.where(jnp.isnan(candidates[number - 1]), candidate, jnp.maximum(largest, candidate))
    return index
