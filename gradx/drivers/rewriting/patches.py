"""Every window of an image as a column of one matrix, and the way back. An image is (channels, *space, batch)."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from gradx.core.xla import opaque, unfused
from gradx.drivers.rewriting.windows import Axis, sliced, spread, tap_slices


def patches(axes: Sequence[Axis], x: Array) -> Array:
    """A row for each tap and channel, and a column for each window. One gather takes them, however many taps."""
    channels, batch = len(x), x.shape[-1]
    phases = _by_phase(axes, x)
    strides = [axis.stride for axis in axes]
    starts = np.array([[part.start for part in tap] for tap in tap_slices(axes)])
    table = np.column_stack([np.ravel_multi_index(tuple((starts % strides).T), strides), starts // strides])
    sizes = [1, channels, *(axis.positions for axis in axes)]
    table[:, -1] *= batch
    sizes[-1] *= batch
    numbers = jax.lax.GatherDimensionNumbers(
        offset_dims=tuple(range(1, phases.ndim)),
        collapsed_slice_dims=(0,),
        start_index_map=(0, *range(2, phases.ndim)),
    )

    def shifted(phases: Array) -> Array:
        return jax.lax.gather(phases, table.astype(np.int32), numbers, sizes, mode="promise_in_bounds")

    # Fused, it would compute the image again for each tap.
    return unfused(shifted, phases).reshape(len(table) * channels, -1)


def _by_phase(axes: Sequence[Axis], x: Array) -> Array:
    """The padded image, as a stack of the smaller ones that begin at each place within a stride.

    A gather cannot skip entries, and in these it need not. The batch is joined to the last axis of space, since XLA
    vectorizes only a last axis that is long.
    """
    widths, folded = [], []
    for axis in axes:
        low, high, interior = axis.padding
        extra = -axis.reach % axis.stride
        widths.append((low, high + extra, interior))
        folded += [(axis.reach + extra) // axis.stride, axis.stride]
    x = jax.lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
    x = x.reshape(len(x), *folded, x.shape[-1])
    x = x.transpose(*range(2, x.ndim - 1, 2), 0, *range(1, x.ndim, 2))
    return x.reshape(-1, *x.shape[len(axes) : -2], x.shape[-2] * x.shape[-1])


def overlapped(axes: Sequence[Axis], columns: Array, batch: int) -> Array:
    """The transpose of `patches`, which adds each window into its place. It takes an axis at a time, for fewer pads."""
    x = columns.reshape(*(axis.taps for axis in axes), -1, *(axis.positions for axis in axes), batch)
    # Each turn sums the first axis of taps away, and so finds its own axis of space in the same place.
    place = len(axes)
    for axis in axes:
        parts = (spread(x[tap], [axis], [axis.at(tap)], place) for tap in range(axis.taps))
        total = functools.reduce(jax.lax.add, parts)
        x = opaque(sliced(total, [slice(0, total.shape[place], axis.input_dilation)], place))
    return x
