"""Losses on the overlap between predicted and true regions."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradx.core.grouping import LARGE
from gradx.core.numerics import divide
from gradx.core.ranges import NONNEGATIVE, check_choice, check_range
from gradx.core.xla import by_platform
from gradx.losses.inputs import Axis, axes_of, known, spread, widened


def dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    class_weights: ArrayLike | None = None,
    smooth: ArrayLike = 1.0,
    alpha: ArrayLike = 0.5,
    beta: ArrayLike = 0.5,
    apply_softmax: bool = True,
    reduction: str = "mean",
    ignore_background: bool = False,
    axis: Axis = None,
) -> Array:
    """One minus the soft Dice overlap (Milletari et al., 2016), or Tversky's (Salehi et al., 2017).

    For each example and class it is `errors / (hits + errors + smooth)`, where `hits = sum(p * targets)` and
    `errors = alpha * false positives + beta * false negatives`.

    Args:
        predictions: Logits of shape `(batch, *pixels, classes)`. With one class, they go through a sigmoid.
        targets: One-hot rows in the same shape. With one class, either input may lack the last axis.
        class_weights: A factor on each class's loss, the background included.
        smooth: Hits added to each class, which soften the loss of a small or absent region.
        alpha: The cost of a false positive.
        beta: The cost of a false negative. Raise it above `alpha` to favour recall.
        apply_softmax: With `False`, `predictions` are probabilities already.
        reduction: "mean" or "sum" over the classes, or "none" to keep their axis.
        ignore_background: Whether to leave out class 0, if there are others.
        axis: The axes of the pixels: by default, all but the first and the last. Add 0 to pool the batch.
    """
    name = "dice_loss"
    check_choice(reduction, ("mean", "sum", "none"), f"{name}: `reduction`")
    numbers = {"smooth": smooth, "alpha": alpha, "beta": beta, "class_weights": class_weights}
    _check_values(name, predictions, apply_softmax, **numbers)
    axis = tuple(axis) if isinstance(axis, list) else axis
    return _dice(predictions, targets, numbers, apply_softmax, reduction, ignore_background, axis)


def binary_dice_loss(
    predictions: ArrayLike, targets: ArrayLike, *, smooth: ArrayLike = 1.0, apply_sigmoid: bool = True
) -> Array:
    """`dice_loss` for one region in each example.

    Args:
        predictions: Logits of shape `(batch, *pixels)`, with or without a last axis of length 1.
        targets: 1 inside the region and 0 outside, shaped likewise.
        smooth: Hits added to each example, which soften the loss of a small or absent region.
        apply_sigmoid: With `False`, `predictions` are probabilities already.
    """
    _check_values("binary_dice_loss", predictions, apply_sigmoid, smooth=smooth)
    return _binary_dice(predictions, targets, smooth, apply_sigmoid)


def multiclass_generalized_dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    smooth: ArrayLike = 1.0,
    apply_softmax: bool = True,
    ignore_background: bool = False,
) -> Array:
    """The mean `dice_loss` of a batch, with each class weighted by 1 / its area² (Sudre et al., 2017).

    Areas are those of the whole batch, and the weights average 1. A class that is absent weighs as much as the
    rarest that is present. As in Optax, the weights go on the classes' losses, not inside one ratio as in the paper.

    Args:
        predictions: Logits of shape `(batch, *pixels, classes)`.
        targets: One-hot rows in the same shape.
        smooth: Hits added to each class, which soften the loss of a small or absent region.
        apply_softmax: With `False`, `predictions` are probabilities already.
        ignore_background: Whether to leave out class 0, if there are others.
    """
    _check_values("multiclass_generalized_dice_loss", predictions, apply_softmax, smooth=smooth)
    return _generalized_dice(predictions, targets, smooth, apply_softmax, ignore_background)


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _dice(
    predictions: ArrayLike,
    targets: ArrayLike,
    numbers: dict[str, ArrayLike],
    from_logits: bool,
    reduction: str,
    ignore_background: bool,
    axis: Axis,
) -> Array:
    name, weights = "dice_loss", numbers.pop("class_weights")
    predictions, targets = _aligned(name, predictions, targets)
    classes = targets.shape[-1]
    axes = None if axis is None else axes_of(name, axis, targets.ndim)
    if axes and targets.ndim - 1 in axes:
        raise ValueError(
            f"{name}: `axis` is {axis}, but the last axis holds the classes. Name the pixels' axes."
        )
    losses = _of_each_class(name, predictions, targets, from_logits, axes, **numbers)
    if weights is not None:
        if (shape := jnp.asarray(weights).shape) != (classes,):
            raise ValueError(f"{name}: `class_weights` must have shape ({classes},), not {shape}.")
        losses *= spread(name, "class_weights", weights, losses)
    losses = _foreground(losses) if ignore_background else losses
    return losses if reduction == "none" else getattr(jnp, reduction)(losses, -1)


@partial(jax.jit, static_argnums=3)
def _binary_dice(predictions: ArrayLike, targets: ArrayLike, smooth: ArrayLike, from_logits: bool) -> Array:
    predictions, targets = _aligned("binary_dice_loss", predictions, targets)
    pair = predictions[..., None], targets[..., None]
    return _of_each_class("binary_dice_loss", *pair, from_logits, None, smooth)[..., 0]


@partial(jax.jit, static_argnums=(3, 4))
def _generalized_dice(
    predictions: ArrayLike, targets: ArrayLike, smooth: ArrayLike, from_logits: bool, ignore_background: bool
) -> Array:
    name = "multiclass_generalized_dice_loss"
    predictions, targets = _aligned(name, predictions, targets)
    losses = _of_each_class(name, predictions, targets, from_logits, None, smooth)
    areas = jnp.sum(jnp.sum(targets, tuple(range(1, targets.ndim - 1))), tuple(range(losses.ndim - 1)))
    weights = jnp.where(areas == 0, 0, 1 / (jnp.square(areas) + 1e-7))
    weights = jnp.where(areas == 0, jnp.where(weights.any(), weights.max(), 1), weights)
    losses *= jnp.broadcast_to(divide(weights, weights.mean()), losses.shape)
    return jnp.mean(_foreground(losses) if ignore_background else losses)


def _of_each_class(
    loss: str,
    predictions: Array,
    targets: Array,
    from_logits: bool,
    axes: tuple[int, ...] | None,
    smooth: ArrayLike,
    alpha: ArrayLike = 0.5,
    beta: ArrayLike = 0.5,
) -> Array:
    axes = tuple(range(1, targets.ndim - 1)) if axes is None else axes

    def totals(predictions: Array, targets: Array, place: int = -1) -> list[Array]:
        """The sums over the pixels, taken with the classes along the axis `place`."""
        predictions, targets = (jnp.moveaxis(x, -1, place) for x in (predictions, targets))
        if from_logits and classes == 1:
            predictions = jax.nn.sigmoid(predictions)
        elif from_logits:
            largest = jnp.finfo(predictions.dtype).max
            predictions = jax.nn.softmax(jnp.clip(predictions, -largest, largest), place)
        pixels = [axis + (place == 0) for axis in axes]
        return [
            jnp.moveaxis(jnp.sum(x, pixels), place, -1) for x in (predictions * targets, predictions, targets)
        ]

    # A CPU is several times slower along a short last axis than it is at moving that axis away.
    classes = targets.shape[-1]
    on_cpu = partial(totals, place=0 if classes < 32 and targets.size >= LARGE else -1)
    hits, predicted, wanted = by_platform(predictions, targets, cpu=on_cpu, accelerator=totals)
    errors = spread(loss, "alpha", alpha, hits) * (predicted - hits)
    errors += spread(loss, "beta", beta, hits) * (wanted - hits)
    return divide(errors, hits + errors + spread(loss, "smooth", smooth, hits))


def _foreground(losses: Array) -> Array:
    return losses[..., 1:] if losses.shape[-1] > 1 else losses


def _aligned(loss: str, predictions: ArrayLike, targets: ArrayLike) -> tuple[Array, Array]:
    predictions, targets = widened(loss, predictions=predictions, targets=targets)
    shape = max(predictions.shape, targets.shape, key=len)
    if not shape or any(shape not in (x.shape, (*x.shape, 1)) for x in (predictions, targets)):
        raise ValueError(
            f"{loss}: `predictions` has shape {predictions.shape}, but `targets` has shape {targets.shape}. "
            "Give them one shape, with at least one axis. Class indices need `jax.nn.one_hot`."
        )
    return predictions.reshape(shape), targets.reshape(shape)


def _check_values(loss: str, predictions: ArrayLike, from_logits: bool, **numbers: ArrayLike | None) -> None:
    for name, value in numbers.items():
        if value is not None:
            check_range(value, NONNEGATIVE, f"{loss}: `{name}`")
    values = None if from_logits else known(predictions)
    # A probability may have been rounded past 1.
    if values is not None and (outside := values[(values < 0) | (values > 1.01)]).size:
        raise ValueError(
            f"{loss}: `predictions` holds {outside[0]}, which is no probability. For logits, leave the "
            "softmax or sigmoid on."
        )
