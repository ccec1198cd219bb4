"""Convolutions, in the forms that a CPU runs quickly.

Inside a loop, XLA's CPU backend is quick only on a convolution that has one group and its channels last. A gradient's
convolutions never do, and `vmap` makes groups. Even the quick kind is slow on few channels.

Here an input `x` is (channels, *space, batch) and a kernel is (features, *taps, channels), which makes the rows of
every matrix product long. A kernel's gradient is a convolution too: its batch is the layer's channels, its channels are
the layer's batch, and its window is the cotangent of the layer's output.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core.xla import opaque
from gradx.drivers.rewriting.patches import overlapped, patches
from gradx.drivers.rewriting.windows import Axis, padded, sliced, tap_slices, widened

# With more channels than this, XLA's own kernel is as quick as patches.
_MOST_CHANNELS = 64
# Patches copy an image once for each tap. This bounds what one convolution may take.
_MOST_PATCH_BYTES = 2**24
# Each slice takes time to compile.
_MOST_SLICES = 49


def convolve(
    result: Any,
    lhs: Array,
    rhs: Array,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: jax.lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Array | None:
    """`lax.conv_general_dilated`. A CPU ignores its `precision`."""
    if not window_strides:
        return None
    lhs_spec, rhs_spec, out_spec = dimension_numbers
    lows, positions = [low for low, _ in padding], [result.shape[axis] for axis in out_spec[2:]]
    sizes, taps = [lhs.shape[axis] for axis in lhs_spec[2:]], [rhs.shape[axis] for axis in rhs_spec[2:]]
    axes = list(map(Axis, sizes, lhs_dilation, lows, positions, window_strides, taps, rhs_dilation))
    # Any convolution can be read as a layer or as a kernel's gradient, so this decides only which form is quicker.
    is_gradient = _positions(axes) < _taps(axes)
    layer = [axis.swapped() for axis in axes] if is_gradient else axes
    batch_axis, channel_axis = (lhs_spec[1], lhs_spec[0]) if is_gradient else lhs_spec[:2]
    x = widened(lhs, result).transpose(channel_axis, *lhs_spec[2:], batch_axis)
    kernel = widened(rhs, result).transpose(rhs_spec[0], *rhs_spec[2:], rhs_spec[1])

    groups = feature_group_count * batch_group_count
    grouped_axis = lhs_spec[0] if batch_group_count > 1 else lhs_spec[1]
    # One group is split in the same way for a layer and for its gradient, so that XLA shares their patches.
    xs = _split(x, 0 if groups == 1 or grouped_axis == channel_axis else x.ndim - 1, groups)
    out = _each_group(layer, is_gradient, xs, _split(kernel, 0, groups))
    out = out.reshape(-1, *out.shape[2:])
    return out.transpose(np.argsort([*out_spec[1:], out_spec[0]])).astype(result.dtype)


def _split(x: Array, axis: int, groups: int) -> Array:
    """`x`, with the groups that lie along `axis` on a new first axis."""
    return jnp.moveaxis(x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :]), axis, 0)


def _each_group(layer: Sequence[Axis], is_gradient: bool, xs: Array, kernels: Array) -> Array:
    """Chooses a form by the sizes of the layer. The operands and the result have a first axis of groups.

    For a kernel's gradient, `kernels` are the cotangents of the layer's output.
    """
    groups, channels, *_, batch = xs.shape
    features = kernels.shape[1]
    if groups > 1 and channels == features == 1 and _taps(layer) <= _MOST_SLICES:
        depthwise = _depthwise_gradient if is_gradient else _depthwise
        return depthwise(layer, xs[:, 0], kernels[:, 0])[:, None]

    # Patches can be taken of the input or of the output, and the smaller are quicker.
    of_input, of_output = _positions(layer) * channels, math.prod(axis.size for axis in layer) * features
    # With the output's, a gradient multiplies the input by padding, and would spread a NaN that the layer never read.
    if of_input <= of_output or (is_gradient and not all(axis.reads_every_entry for axis in layer)):
        entries, width = of_input, channels
        form = _gradient_by_input_patches if is_gradient else _by_input_patches
    else:
        entries, width = of_output, features
        form = _gradient_by_output_patches if is_gradient else _by_output_patches
    patch_bytes = batch * _taps(layer) * entries * xs.dtype.itemsize
    fits = patch_bytes <= _MOST_PATCH_BYTES and sum(axis.taps for axis in layer) <= _MOST_SLICES
    if not fits or (width > _MOST_CHANNELS and _taps(layer) > 1):
        form = _gradient_channels_last if is_gradient else _channels_last
    # One group at a time, so the patches of many mapped trials take no more memory than those of one.
    if groups == 1:
        return form(layer, xs[0], kernels[0])[None]
    return jax.lax.map(lambda operands: form(layer, *operands), (xs, kernels))


def _positions(axes: Sequence[Axis]) -> int:
    return math.prod(axis.positions for axis in axes)


def _taps(axes: Sequence[Axis]) -> int:
    return math.prod(axis.taps for axis in axes)


def _channels_last(axes: Sequence[Axis], x: Array, kernel: Array) -> Array:
    """XLA's own kernel. The barriers keep it from folding the transposes around it back in."""
    x, kernel = x.swapaxes(0, -1), jnp.moveaxis(kernel, 0, -1)
    # Given a window longer than the input, XLA would swap the operands, and has no quick kernel for the result. And
    # on jax 0.10, it can get negative padding wrong.
    if any(axis.taps > axis.size or axis.crops for axis in axes):
        x = padded(x, axes, 1)
        axes = [
            axis._replace(size=size, input_dilation=1, low_padding=0)
            for axis, size in zip(axes, x.shape[1:-1], strict=True)
        ]
    image_spec = (0, x.ndim - 1, *range(1, x.ndim - 1))
    out = jax.lax.conv_general_dilated(
        opaque(x),
        opaque(kernel),
        window_strides=[axis.stride for axis in axes],
        padding=[(axis.low_padding, max(axis.padding[1], 0)) for axis in axes],
        lhs_dilation=[axis.input_dilation for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=jax.lax.ConvDimensionNumbers(
            image_spec, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), image_spec
        ),
        precision="highest",
    )
    return opaque(out).swapaxes(0, -1)


def _gradient_channels_last(layer: Sequence[Axis], x: Array, cotangent: Array) -> Array:
    return _channels_last([axis.swapped() for axis in layer], x.swapaxes(0, -1), cotangent)


def _by_input_patches(axes: Sequence[Axis], x: Array, kernel: Array) -> Array:
    """One matrix product, with a column for each window."""
    out = jax.lax.dot(_as_rows(kernel), patches(axes, x), precision="highest")
    return out.reshape(len(kernel), *(axis.positions for axis in axes), x.shape[-1])


def _by_output_patches(axes: Sequence[Axis], x: Array, kernel: Array) -> Array:
    """The transpose of the convolution that leads back: one matrix product, whose columns are added into the output."""
    columns = jax.lax.dot(_as_rows(_leading_back(kernel)).T, _as_rows(x), precision="highest")
    return overlapped([axis.transposed() for axis in axes], columns, x.shape[-1])


def _gradient_by_input_patches(layer: Sequence[Axis], x: Array, cotangent: Array) -> Array:
    """A kernel's gradient. XLA finds that the layer itself has taken the same patches."""
    # XLA copies the right operand of a product, so the patches must be the left one, and stay so.
    gradient = opaque(jax.lax.dot(patches(layer, x), _as_rows(cotangent).T, precision="highest"))
    return gradient.T.reshape(len(cotangent), *(axis.taps for axis in layer), len(x))


def _gradient_by_output_patches(layer: Sequence[Axis], x: Array, cotangent: Array) -> Array:
    return _leading_back(_gradient_by_input_patches([axis.transposed() for axis in layer], cotangent, x))


def _as_rows(x: Array) -> Array:
    return x.reshape(len(x), -1)


def _leading_back(kernel: Array) -> Array:
    """The kernel of the convolution that leads from the output back to the input."""
    return jnp.flip(kernel, range(1, kernel.ndim - 1)).swapaxes(0, -1)


def _depthwise(axes: Sequence[Axis], x: Array, kernel: Array) -> Array:
    """A sum of shifted products. Each group is one channel of `x`, and one feature of `kernel`."""
    x = opaque(padded(x, axes, 1))
    weights = _as_rows(kernel).T.reshape(-1, len(x), *[1] * (x.ndim - 1))
    products = (sliced(x, tap, 1) * weights[number] for number, tap in enumerate(tap_slices(axes)))
    return opaque(functools.reduce(jnp.add, products))


def _depthwise_gradient(layer: Sequence[Axis], x: Array, cotangent: Array) -> Array:
    """One sum for each tap. They are taken in a loop, or XLA would hold a copy of the image for each."""
    x = opaque(padded(x, layer, 1))
    first = next(tap_slices(layer))

    def at_tap(starts: Array) -> Array:
        sizes = (len(x), *(part.stop for part in first), x.shape[-1])
        zero = np.int32(0)
        shifted = jax.lax.dynamic_slice(x, (zero, *starts, zero), sizes, allow_negative_indices=False)
        return _as_rows(sliced(shifted, first, 1) * cotangent).sum(1)

    sums = jax.lax.map(
        at_tap, np.array([[part.start for part in tap] for tap in tap_slices(layer)], np.int32)
    )
    return sums.T.reshape(len(x), *(axis.taps for axis in layer), 1)
