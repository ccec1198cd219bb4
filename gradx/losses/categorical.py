"""Losses on a distribution over classes."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradx.core.ranges import ANY, UNIT, check_range
from gradx.core.shortcuts import unguarded_if_finite
from gradx.losses.inputs import (
    Axis,
    axes_of,
    compiled,
    mask_for,
    paired,
    require_floats,
    spread,
    widened,
)
from gradx.losses.labels import as_indices, check_classes, chosen, is_outside
from gradx.losses.logspace import Softmax, cross_entropy, weighted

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
    return cross_entropy(
        *_distributions("softmax_cross_entropy", logits, labels, axis, where), where is not None
    )


@compiled()
def safe_softmax_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """`softmax_cross_entropy` over the last axis. In gradx the two are equally safe.

    Args:
        logits: Scores of the classes. One of -inf rules its class out, and costs nothing if its label is 0.
        labels: Probabilities of the classes, such as one-hot rows.
    """
    return cross_entropy(*_distributions("safe_softmax_cross_entropy", logits, labels, -1, None))


def poly_loss_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    epsilon: ArrayLike = 2.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> Array:
    """Cross-entropy plus `epsilon` times the probability of a wrong answer: Poly-1 (Leng et al., 2022).

    Args:
        logits: Scores of the classes. One of -inf rules its class out, and costs nothing if its label is 0.
        labels: Probabilities of the classes, such as one-hot rows.
        epsilon: Above 0 it pushes towards confident answers, and from -1 to 0 away from them.
        axis: The axis or axes of the classes.
        where: Which classes or examples count, as in `softmax_cross_entropy`.
    """
    check_range(epsilon, ANY, "poly_loss_cross_entropy: `epsilon`")
    return _poly_loss(logits, labels, epsilon, axis, where)


@partial(jax.jit, static_argnames="axis")
def _poly_loss(
    logits: ArrayLike, labels: ArrayLike, epsilon: ArrayLike, axis: Axis, where: ArrayLike | None
) -> Array:
    name = "poly_loss_cross_entropy"
    logits, labels, axes = _distributions(name, logits, labels, axis, where)
    softmax = Softmax.of(logits, axes)
    missed = jnp.sum(labels * (1 - softmax.probability(logits)), axes)
    return (
        jnp.sum(weighted(labels, softmax.surprisal(logits)), axes)
        + spread(name, "epsilon", epsilon, missed) * missed
    )


def _distributions(
    loss: str, logits: ArrayLike, labels: ArrayLike, axis: Axis, where: ArrayLike | None
) -> tuple[Array, Array, tuple[int, ...]]:
    """Logits and labels of one shape, in which excluded classes are impossible, and the axes of the classes."""
    require_floats(loss, logits=logits)
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if labels.ndim < logits.ndim and jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(
            f"{loss}: `logits` has shape {logits.shape}, but `labels` holds integers of shape "
            f"{labels.shape}. For class indices, use `{_WITH_INTEGER_LABELS}`, or `jax.nn.one_hot`."
        )
    logits, labels = paired(loss, axis, logits=logits, labels=labels)
    axes = axes_of(loss, axis, logits.ndim)
    if where is not None:
        mask = _class_mask(loss, where, logits, axes)
        logits, labels = jnp.where(mask, logits, -jnp.inf), jnp.where(mask, labels, 0)
    return logits, labels, axes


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
    name, shape = _WITH_INTEGER_LABELS, np.shape(logits)
    losses, counted = _integer_cross_entropy(logits, labels, axis, where)
    classes = math.prod(shape[i] for i in axes_of(name, axis, len(shape)))
    check_classes(name, labels, "logits", classes, "exclude it with `where`", counted)
    return losses


@partial(jax.jit, static_argnames="axis")
def _integer_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: Axis, where: ArrayLike | None
) -> tuple[Array, Array | None]:
    name = _WITH_INTEGER_LABELS
    require_floats(name, logits=logits)
    (logits,) = widened(name, logits=logits)
    axes = axes_of(name, axis, logits.ndim)
    labels = as_indices(name, labels, "logits", logits, axes, "`softmax_cross_entropy`")
    if where is not None:
        mask = _class_mask(name, where, logits, axes)
        logits = jnp.where(mask, logits, -jnp.inf)
    classes = math.prod(logits.shape[i] for i in axes)
    logits = jnp.moveaxis(logits, axes, range(-len(axes), 0))
    logits = logits.reshape(*logits.shape[: labels.ndim], classes)
    if where is None:
        losses = unguarded_if_finite(_plain_surprisal, _surprisal, logits, labels, with_gradient=False)
    else:
        losses = _surprisal(logits, labels)
    losses = jnp.where(is_outside(labels, classes), jnp.nan, losses)
    if where is None:
        return losses, None
    counted = jnp.any(mask, axes)
    return jnp.where(counted, losses, 0), counted


def _surprisal(logits: Array, labels: Array) -> Array:
    return Softmax.of(logits, -1).surprisal(chosen(logits, labels))[..., 0]


def _plain_surprisal(logits: Array, labels: Array) -> Array:
    peak = jnp.max(logits, -1, keepdims=True, initial=-jnp.inf)
    return jnp.log(jnp.sum(jnp.exp(logits - peak), -1)) + (peak - chosen(logits, labels))[..., 0]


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
