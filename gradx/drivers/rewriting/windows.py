"""A sliding window, as a pad and some slices."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array


class Axis(NamedTuple):
    """How a window slides along one axis. In the padded input, it reads `position * stride + tap * dilation`."""

    size: int
    """The input's length before padding."""
    input_dilation: int
    low_padding: int
    positions: int
    stride: int
    taps: int
    dilation: int

    @property
    def dilated_size(self) -> int:
        return (self.size - 1) * self.input_dilation + 1

    @property
    def reach(self) -> int:
        """Where the last window ends, in the padded input."""
        return self.at(self.taps - 1).stop

    @property
    def padding(self) -> tuple[int, int, int]:
        """As `lax.pad` takes it. The padded input ends with the last window."""
        high = self.reach - self.low_padding - self.dilated_size
        return self.low_padding, high, self.input_dilation - 1

    @property
    def crops(self) -> bool:
        """Whether it needs negative padding, since there would be other windows without it."""
        return self.low_padding < 0 or self.padding[1] <= -self.stride

    @property
    def reads_every_entry(self) -> bool:
        """Whether each entry of the input is in some window."""
        read = np.add.outer(np.arange(self.positions) * self.stride, np.arange(self.taps) * self.dilation)
        return bool(np.isin(self.low_padding + np.arange(self.size) * self.input_dilation, read).all())

    def at(self, tap: int) -> slice:
        """That tap of every window, in the padded input."""
        start = tap * self.dilation
        return slice(start, start + (self.positions - 1) * self.stride + 1, self.stride)

    def swapped(self) -> "Axis":
        """The axis that reads the same entries, with taps and positions in each other's roles."""
        return self._replace(
            positions=self.taps, stride=self.dilation, taps=self.positions, dilation=self.stride
        )

    def transposed(self) -> "Axis":
        """The axis that leads from the output back to the input. Its taps are in reverse order."""
        return self._replace(
            size=self.positions,
            input_dilation=self.stride,
            low_padding=(self.taps - 1) * self.dilation - self.low_padding,
            positions=self.size,
            stride=self.input_dilation,
        )


def tap_slices(axes: Sequence[Axis]) -> Iterator[tuple[slice, ...]]:
    """For each tap of the window in row-major order, its place in every window."""
    return itertools.product(*([axis.at(tap) for tap in range(axis.taps)] for axis in axes))


def widened(x: Array, result: Any) -> Array:
    """`x` in the type to compute `result` in, which has at least 32 bits."""
    return x.astype(np.float64 if np.float64 in (x.dtype, result.dtype) else np.float32)


def padded(x: Array, axes: Sequence[Axis], first_axis: int = 0, value: float = 0.0) -> Array:
    """`x`, padded with `value` along the axes from `first_axis` on."""
    widths = [(0, 0, 0)] * x.ndim
    widths[first_axis : first_axis + len(axes)] = [axis.padding for axis in axes]
    return jax.lax.pad(x, np.asarray(value, x.dtype), widths)


def sliced(x: Array, slices: Sequence[slice], first_axis: int = 0) -> Array:
    """`x`, sliced along the axes from `first_axis` on. Indexing with a step could become a gather."""
    starts, stops, steps = [0] * x.ndim, list(x.shape), [1] * x.ndim
    for axis, part in enumerate(slices, first_axis):
        starts[axis], stops[axis], steps[axis] = part.start, part.stop, part.step
    return jax.lax.slice(x, starts, stops, steps)


def spread(x: Array, axes: Sequence[Axis], tap: Sequence[slice], first_axis: int = 0) -> Array:
    """A value for each window, put where that window reads this tap of the dilated input. All else is 0."""
    widths = [(0, 0, 0)] * x.ndim
    for number, (axis, part) in enumerate(zip(axes, tap, strict=True), first_axis):
        widths[number] = (
            part.start - axis.low_padding,
            axis.dilated_size + axis.low_padding - part.stop,
            part.step - 1,
        )
    return jax.lax.pad(x, np.zeros((), x.dtype), widths)
