"""Losses on a distribution over classes."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradx.core.ranges import UNIT, check_range
from gradx.losses.inputs import (
    Axis,
    axes_of,
    compiled,
    known,
    mask_for,
    paired,
    require_floats,
    require_integers,
    spread,
    widened,
)
from gradx.losses.logspace import Softmax, weighted

_WITH_INTEGER_LABELS = "softmax_cross_entropy_with_integer_labels"


@compiled("axis")
def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """The cross-entropy of `softmax(logits)` against a distribution over the classes.

    Args:
        logits: Scores of the classes. One of -inf rules its class out, and costs nothing if its label is 0.
        labels: Probabilities of the classes, such as one-hot rows.
        axis: The axis or axes of the classes.
        where: Which classes count (at the rank of `logits`) or which examples do (at the rank of the
            result). Whatever the others hold, they add nothing to the loss or its gradient.
    """
    name = "softmax_cross_entropy"
    require_floats(name, logits=logits)
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if labels.ndim < logits.ndim and jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(
            f"{name}: `logits` has shape {logits.shape}, but `labels` holds integers of shape "
            f"{labels.shape}. For class indices, use `{_WITH_INTEGER_LABELS}`."
        )
    logits, labels = paired(name, axis, logits=logits, labels=labels)
    axes = axes_of(name, axis, logits.ndim)
    if where is not None:
        mask = _class_mask(name, where, logits, axes)
        logits, labels = jnp.where(mask, logits, -jnp.inf), jnp.where(mask, labels, 0)
    return jnp.sum(weighted(labels, Softmax.of(logits, axes).surprisal(logits)), axes)


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike, labels: ArrayLike, axis: int | tuple[int, ...] = -1, where: ArrayLike | None = None
) -> Array:
    """The cross-entropy of `softmax(logits)` against the index of the right class.

    Args:
        logits: Scores of the classes. One of -inf rules its class out.
        labels: Indices from 0 up, shaped like the result. One out of range raises a `ValueError`, or, when
            traced, gives a loss of NaN. For padding labels such as -1, pass `where=labels >= 0`.
        axis: The axis of the classes. With several, a label indexes them flattened in the order given.
        where: Which classes count (at the rank of `logits`) or which examples do (at the rank of the
            result). An example with no class left costs 0; a label on an excluded class costs infinity.
    """
    losses, unknown_class = _integer_cross_entropy(logits, labels, axis, where)
    if (indices := known(labels)) is not None:
        shape = np.shape(logits)
        classes = math.prod(shape[i] for i in axes_of(_WITH_INTEGER_LABELS, axis, len(shape)))
        outside: np.ndarray | None = (indices < 0) | (indices >= classes)
        if where is not None and np.any(outside):
            outside = known(unknown_class)  # The mask may excuse them.
        if outside is not None and outside.any():
            label = np.broadcast_to(indices, outside.shape)[outside][0]
            raise ValueError(
                f"{_WITH_INTEGER_LABELS}: `labels` holds {label}, but `logits` has classes 0 to "
                f"{classes - 1}. If that is padding, exclude it with `where`."
            )
    return losses


@partial(jax.jit, static_argnames="axis")
def _integer_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: Axis, where: ArrayLike | None
) -> tuple[Array, Array | None]:
    name = _WITH_INTEGER_LABELS
    require_floats(name, logits=logits)
    (logits,), labels = widened(name, logits=logits), jnp.asarray(labels)
    require_integers(name, labels)
    axes = axes_of(name, axis, logits.ndim)
    batch = tuple(size for i, size in enumerate(logits.shape) if i not in axes)
    if labels.ndim != len(batch) or any(m not in (1, n) for m, n in zip(labels.shape, batch, strict=True)):
        raise ValueError(
            f"{name}: `logits` has shape {logits.shape}, so `labels` must have shape {batch}, not "
            f"{labels.shape}. For one-hot labels, use `softmax_cross_entropy`."
        )
    if where is not None:
        mask = _class_mask(name, where, logits, axes)
        logits = jnp.where(mask, logits, -jnp.inf)
    classes = math.prod(logits.shape[i] for i in axes)
    logits = jnp.moveaxis(logits, axes, range(-len(axes), 0)).reshape(*batch, classes)
    labels = labels.astype(int)  # A narrow type may be unable to hold the number of classes.

    chosen = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")
    outside = (labels < 0) | (labels >= classes)
    losses = jnp.where(outside, jnp.nan, Softmax.of(logits, -1).surprisal(chosen)[..., 0])
    if where is None:
        return losses, None
    counted = jnp.any(mask, axes)
    return jnp.where(counted, losses, 0), outside & counted


@compiled("axis")
def kl_divergence(
    log_predictions: ArrayLike, targets: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """The Kullback-Leibler divergence `sum(targets * (log(targets) - log_predictions))`.

    Args:
        log_predictions: Log-probabilities, as from `jax.nn.log_softmax`.
        targets: Probabilities. A zero adds nothing, even against a log-probability of -inf.
        axis: The axis or axes of the classes.
        where: Which entries count; it broadcasts against the inputs.
    """
    name = "kl_divergence"
    require_floats(name, log_predictions=log_predictions, targets=targets)
    log_predictions, targets = paired(name, axis, log_predictions=log_predictions, targets=targets)
    if where is not None:
        mask = mask_for(name, where, targets)
        log_predictions, targets = jnp.where(mask, log_predictions, 0), jnp.where(mask, targets, 0)
    log_targets = jnp.log(jnp.where(targets == 0, 1, targets))
    return jnp.sum(weighted(targets, log_targets - log_predictions), axis)


def smooth_labels(
    labels: ArrayLike, alpha: ArrayLike, *, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """Mix one-hot labels with the uniform distribution (Szegedy et al., 2016).

    Args:
        labels: Probabilities of the classes.
        alpha: The uniform distribution's share, from 0 to 1.
        axis: The axis or axes of the classes.
        where: Which classes take part; it broadcasts against `labels`. The others keep their labels.
    """
    check_range(alpha, UNIT, "smooth_labels: `alpha`")
    return _smooth_labels(labels, alpha, axis, where)


@partial(jax.jit, static_argnames="axis")
def _smooth_labels(labels: ArrayLike, alpha: ArrayLike, axis: Axis, where: ArrayLike | None) -> Array:
    name = "smooth_labels"
    require_floats(name, labels=labels)
    (labels,) = widened(name, labels=labels)
    alpha = spread(name, "alpha", alpha, labels)
    axes = axes_of(name, axis, labels.ndim)
    if where is None:
        return (1 - alpha) * labels + alpha / math.prod(labels.shape[i] for i in axes)
    mask = mask_for(name, where, labels)
    classes = jnp.sum(mask, axes, dtype=labels.dtype, keepdims=True)
    return jnp.where(mask, (1 - alpha) * labels + alpha / jnp.maximum(classes, 1), labels)


def _class_mask(loss: str, where: ArrayLike, logits: Array, axes: tuple[int, ...]) -> Array:
    where = jnp.asarray(where)
    if where.ndim == logits.ndim - len(axes):
        where = jnp.expand_dims(where, axes)
    elif where.ndim not in (0, logits.ndim):
        raise ValueError(
            f"{loss}: `where` has shape {where.shape}, but `logits` has shape {logits.shape}. Give it the "
            "rank of `logits` to select classes, or the rank of the result to select examples."
        )
    return mask_for(loss, where, logits)
