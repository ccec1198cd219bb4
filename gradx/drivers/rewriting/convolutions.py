"""Convolutions, in the forms that a CPU runs quickly.

Inside a loop, XLA's CPU backend is quick only on a convolution that has one group and its channels last. A gradient's
convolutions never do, and `vmap` makes groups. Even the quick kind is slow on few channels.

Here an input `x` is (batch, *space, channels) and a kernel is (*taps, channels, features). A kernel's gradient is a
convolution too: its batch is the layer's channels, its channels are the layer's batch, and its window is an image.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core.xla import opaque
from gradx.drivers.rewriting.windows import Axis, padded, sliced, tap_slices, widened

# With more channels than this, XLA's own kernel is as quick as patches.
_MOST_CHANNELS = 16
# Patches copy an image once for each tap. This bounds what one convolution may take.
_MOST_PATCH_BYTES = 2**24
# Each slice takes time to compile.
_MOST_SLICES = 49

Form = Callable[[Sequence[Axis], Array, Array], Array]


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
    x = widened(lhs, result).transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
    kernel = widened(rhs, result).transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
    lows, positions = [low for low, _ in padding], [result.shape[axis] for axis in out_spec[2:]]
    axes = list(
        map(Axis, x.shape[1:-1], lhs_dilation, lows, positions, window_strides, kernel.shape, rhs_dilation)
    )

    groups = feature_group_count * batch_group_count
    xs = _split(x, 0 if batch_group_count > 1 else x.ndim - 1, groups)
    out = _each_group(axes, xs, _split(kernel, kernel.ndim - 1, groups))
    out = jnp.moveaxis(out, 0, -2).reshape(*out.shape[1:-1], -1)
    return out.transpose(np.argsort([out_spec[0], *out_spec[2:], out_spec[1]])).astype(result.dtype)


def _split(x: Array, axis: int, groups: int) -> Array:
    """`x`, with the groups that lie along `axis` on a new first axis."""
    return jnp.moveaxis(x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :]), axis, 0)


def _each_group(axes: Sequence[Axis], xs: Array, kernels: Array) -> Array:
    """Chooses a form by the sizes of the layer. The operands and the result have a first axis of groups."""
    groups, batch, *_, channels = xs.shape
    features, layer = kernels.shape[-1], axes
    # Any convolution can be read either way, so this decides only which form is quicker.
    is_gradient = _positions(axes) < _taps(axes)
    if is_gradient:
        batch, channels, layer = channels, batch, [axis.swapped() for axis in axes]
    if groups > 1 and channels == features == 1 and _taps(layer) <= _MOST_SLICES:
        return (_depthwise_gradient if is_gradient else _depthwise)(layer, xs, kernels)

    # Patches can be taken of the input or of the output, and the smaller are quicker.
    of_input, of_output = _positions(layer) * channels, math.prod(axis.size for axis in layer) * features
    form, width = (_by_input_patches, channels) if of_input <= of_output else (_by_output_patches, features)
    patch_bytes = batch * _taps(layer) * min(of_input, of_output) * xs.dtype.itemsize
    fits = patch_bytes <= _MOST_PATCH_BYTES and sum(axis.taps for axis in layer) <= _MOST_SLICES
    channels_last = _in_turn(_channels_last, axes)
    if not fits or (width > _MOST_CHANNELS and _taps(layer) > 1):
        return channels_last(xs, kernels)
    if not is_gradient:
        return _in_turn(form, layer)(xs, kernels)
    gradient = _in_turn(functools.partial(_kernel_gradient, form), layer)
    if form is _by_input_patches:
        return gradient(xs, kernels)
    # Here `xs` is multiplied by the output's padding, which would spread a NaN to taps that never read it.
    return jax.lax.cond(jnp.isfinite(xs).all(), gradient, channels_last, xs, kernels)


def _positions(axes: Sequence[Axis]) -> int:
    return math.prod(axis.positions for axis in axes)


def _taps(axes: Sequence[Axis]) -> int:
    return math.prod(axis.taps for axis in axes)


def _in_turn(form: Form, axes: Sequence[Axis]) -> Callable[[Array, Array], Array]:
    """`form` on one group at a time. So the patches of many mapped trials take no more memory than those of one."""

    def run(xs: Array, kernels: Array) -> Array:
        if len(xs) == 1:
            return form(axes, xs[0], kernels[0])[None]
        return jax.lax.map(lambda operands: form(axes, *operands), (xs, kernels))

    return run


def _channels_last(axes: Sequence[Axis], x: Array, kernel: Array) -> Array:
    """XLA's own kernel. The barriers keep it from folding the transposes around it back in."""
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
    return opaque(out)


def _by_input_patches(axes: Sequence[Axis], x: Array, kernel: Array) -> Array:
    """One matrix product, with a row for each window. The rows are gathered an axis at a time, for fewer slices."""
    x = padded(x, axes, 1)
    for number, axis in reversed(list(enumerate(axes, 1))):
        x = opaque(jnp.concatenate([sliced(x, tap, number) for tap in tap_slices([axis])], -1))
    out = jax.lax.dot(x.reshape(-1, x.shape[-1]), kernel.reshape(x.shape[-1], -1), precision="highest")
    return out.reshape(*x.shape[:-1], -1)


def _by_output_patches(axes: Sequence[Axis], x: Array, kernel: Array) -> Array:
    """The transpose of the convolution that leads back: one matrix product, whose rows are added into the output."""
    back = [axis.transposed() for axis in axes]
    kernel = jnp.flip(kernel, range(len(axes))).swapaxes(-1, -2)
    out = jax.ShapeDtypeStruct((len(x), *(axis.positions for axis in axes), kernel.shape[-2]), x.dtype)
    return jax.linear_transpose(lambda out: _by_input_patches(back, out, kernel), out)(x)[0]


def _kernel_gradient(form: Form, layer: Sequence[Axis], x: Array, cotangent: Array) -> Array:
    """The transpose of `form` in its kernel. XLA finds that the layer itself has taken the same patches."""
    kernel = jax.ShapeDtypeStruct((*(axis.taps for axis in layer), len(x), cotangent.shape[-1]), x.dtype)
    transpose = jax.linear_transpose(functools.partial(form, layer, x.swapaxes(0, -1)), kernel)
    return jnp.moveaxis(transpose(jnp.moveaxis(cotangent, -2, 0))[0], -2, 0)


def _depthwise(axes: Sequence[Axis], xs: Array, kernels: Array) -> Array:
    """A sum of shifted products, with the groups last."""
    x = opaque(padded(jnp.moveaxis(xs[..., 0], 0, -1), axes, 1))
    weights = kernels.reshape(len(kernels), -1).T.reshape(-1, *[1] * (x.ndim - 1), len(kernels))
    products = (sliced(x, tap, 1) * weights[number] for number, tap in enumerate(tap_slices(axes)))
    return jnp.moveaxis(opaque(functools.reduce(jnp.add, products)), -1, 0)[..., None]


def _depthwise_gradient(layer: Sequence[Axis], xs: Array, cotangents: Array) -> Array:
    """One sum for each tap. They are taken in a loop, or XLA would hold a copy of the image for each."""
    groups = len(xs)
    x = opaque(padded(xs[:, 0].swapaxes(0, -1), layer, 1))
    cotangent = cotangents[..., 0].swapaxes(0, -1)
    first = next(tap_slices(layer))

    def at_tap(starts: Array) -> Array:
        sizes = (len(x), *(part.stop for part in first), groups)
        zero = np.int32(0)
        shifted = jax.lax.dynamic_slice(x, (zero, *starts, zero), sizes, allow_negative_indices=False)
        # A sum of long rows is quicker, so the last axis of space is summed afterwards.
        rows = (sliced(shifted, first, 1) * cotangent).reshape(-1, layer[-1].positions * groups)
        return rows.sum(0)

    sums = jax.lax.map(
        at_tap, np.array([[part.start for part in tap] for tap in tap_slices(layer)], np.int32)
    )
    sums = sums.reshape(*(axis.taps for axis in layer), -1, groups).sum(-2)
    return jnp.moveaxis(sums, -1, 0)[:, None, ..., None]
