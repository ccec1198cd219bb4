"""Pooling and its gradient, as arithmetic on one slice for each tap of the window, which XLA vectorizes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core.xla import opaque
from gradx.drivers.rewriting.windows import Axis, padded, sliced, spread, tap_slices, widened

# A larger window takes long to compile as slices, and gains little.
_MOST_TAPS = 25
# The convolutions around a larger image are XLA's own, which leave its layout as it is.
_MOST_TRANSPOSED_BYTES = 2**22
# An axis of one entry, as `vmap` leaves. It would keep a transpose from cancelling its neighbour.
_UNIT = Axis(size=1, input_dilation=1, low_padding=0, positions=1, stride=1, taps=1, dilation=1)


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

    def reduced(axes: Sequence[Axis], x: Array) -> Array:
        x = padded(x, axes, value=identity)
        return functools.reduce(combine, (sliced(x, tap) for tap in tap_slices(axes)))

    return _with_batch_last(reduced, result, axes, x)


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

    def scattered(axes: Sequence[Axis], x: Array, source: Array) -> Array:
        x = padded(x if select_prim is jax.lax.ge_p else -x, axes, value=-math.inf)
        selected = opaque(_first_largest([sliced(x, tap) for tap in tap_slices(axes)]))
        # A barrier alone would let a transposed layout through, which is slow to read once for each tap.
        source = opaque(source.ravel()).reshape(source.shape)
        parts = (
            spread(jnp.where(selected == number, source, 0), axes, tap)
            for number, tap in enumerate(tap_slices(axes))
        )
        return functools.reduce(jnp.add, parts)

    return _with_batch_last(scattered, result, axes, x, source)


def _with_batch_last(
    form: Callable[..., Array], result: Any, axes: Sequence[Axis], *operands: Array
) -> Array:
    """`form(axes, *operands)`, in the layout of the convolutions around it, so that XLA drops the transposes between.

    The channels are taken to be the last axis that no window slides along, and the batch the one before it.
    """
    operands = tuple(widened(operand, result) for operand in operands)
    if operands[0].nbytes > _MOST_TRANSPOSED_BYTES:
        return form(axes, *operands).astype(result.dtype)
    kept = [number for number, axis in enumerate(axes) if axis != _UNIT]
    axes = [axes[number] for number in kept]
    still = [number for number, axis in enumerate(axes) if axis.taps == 1]
    sliding = [number for number, axis in enumerate(axes) if axis.taps > 1]
    order = [*still[:-2], *still[-1:], *sliding, *still[-2:-1]]
    moved = (x.reshape([x.shape[number] for number in kept]).transpose(order) for x in operands)
    out = opaque(form([axes[number] for number in order], *moved))
    return out.transpose(np.argsort(order).tolist()).reshape(result.shape).astype(result.dtype)


def _first_largest(candidates: list[Array]) -> Array:
    """The index that XLA selects: it keeps its choice while that is `>=` the next. So a NaN restarts the search."""
    largest, index = candidates[0], jnp.zeros(candidates[0].shape, jnp.int32)
    for number, candidate in enumerate(candidates[1:], 1):
        index = jnp.where(largest >= candidate, index, number)
        # This reads `largest` once. If it did so twice, the work would double with each tap on jax 0.10.
        largest = jnp.where(jnp.isnan(candidates[number - 1]), candidate, jnp.maximum(largest, candidate))
    return index
