"""Losses of the form `max(scores) - the label's score`, for a hard or a smoothed maximum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradx.core.shortcuts import unguarded_if_finite
from gradx.losses.inputs import axes_of, paired, widened
from gradx.losses.labels import as_indices, check_classes, chosen, is_outside
from gradx.losses.logspace import weighted
from gradx.losses.simplex import onto_simplex


def multiclass_hinge_loss(scores: ArrayLike, labels: ArrayLike) -> Array:
    """How far the right class is from leading every other by 1 (Crammer and Singer, 2001).

    Args:
        scores: Raw scores, with the classes along the last axis. One of -inf rules its class out.
        labels: Indices from 0 up, shaped like the result. One out of range raises a `ValueError`, or, when
            traced, gives a loss of NaN.
    """
    return _checked("multiclass_hinge_loss", _hinge, scores, labels)


def multiclass_perceptron_loss(scores: ArrayLike, labels: ArrayLike) -> Array:
    """How far the right class is behind the highest score (Collins, 2002).

    Args:
        scores: Raw scores, with the classes along the last axis. One of -inf rules its class out.
        labels: Indices from 0 up, shaped like the result. One out of range raises a `ValueError`, or, when
            traced, gives a loss of NaN.
    """
    return _checked("multiclass_perceptron_loss", _perceptron, scores, labels)


def multiclass_sparsemax_loss(scores: ArrayLike, labels: ArrayLike) -> Array:
    """The counterpart of cross-entropy for probabilities with exact zeros (Martins and Astudillo, 2016).

    The probabilities are each row's `projection_simplex`, and the gradient is those less the one-hot label.

    Args:
        scores: Raw scores, with the classes along the last axis. One of -inf rules its class out.
        labels: Indices from 0 up, shaped like the result. One out of range raises a `ValueError`, or, when
            traced, gives a loss of NaN.
    """
    return _checked("multiclass_sparsemax_loss", _sparsemax, scores, labels)


def make_fenchel_young_loss(max_fun: Callable[..., ArrayLike]) -> Callable[..., Array]:
    """The loss `max_fun(scores) - sum(targets * scores)` over the last axis (Blondel et al., 2020).

    `jax.nn.logsumexp` gives the cross-entropy, and `jnp.max` the perceptron's loss. The term that depends on the
    targets alone is left out.

    Args:
        max_fun: From one vector of scores to a number: a maximum, perhaps smoothed.

    Returns:
        `loss(scores, targets, *args, **kwargs)`, which hands its further arguments to `max_fun` as they are.
    """

    def fenchel_young_loss(scores: ArrayLike, targets: ArrayLike, *args: Any, **kwargs: Any) -> Array:
        wide, expected = _expected_score(scores, targets)
        largest = jnp.vectorize(lambda row: max_fun(row, *args, **kwargs), signature="(n)->()")(wide)
        return jnp.broadcast_to(largest, expected.shape) - expected

    return fenchel_young_loss


@jax.jit
def _expected_score(scores: ArrayLike, targets: ArrayLike) -> tuple[Array, Array]:
    scores, targets = paired("fenchel_young_loss", -1, scores=scores, targets=targets)
    return scores, unguarded_if_finite(
        lambda *pair: jnp.sum(jnp.multiply(*pair), -1),
        lambda *pair: jnp.sum(weighted(*pair), -1),
        targets,
        scores,
    )


def _checked(
    loss: str, of_rows: Callable[[Array, Array], Array], scores: ArrayLike, labels: ArrayLike
) -> Array:
    losses = _by_label(loss, of_rows, scores, labels)
    check_classes(loss, labels, "scores", np.shape(scores)[-1], "give it a class and mask its loss")
    return losses


@partial(jax.jit, static_argnums=(0, 1))
def _by_label(
    loss: str, of_rows: Callable[[Array, Array], Array], scores: ArrayLike, labels: ArrayLike
) -> Array:
    (scores,) = widened(loss, scores=scores)
    labels = as_indices(loss, labels, "scores", scores, axes_of(loss, -1, scores.ndim), "their `argmax`")
    return jnp.where(is_outside(labels, scores.shape[-1]), jnp.nan, of_rows(scores, labels))


def _hinge(scores: Array, labels: Array) -> Array:
    return jnp.max(jnp.where(_is_label(scores, labels), 0, 1 + _lead(scores, chosen(scores, labels))), -1)


def _perceptron(scores: Array, labels: Array) -> Array:
    return _lead(jnp.max(scores, -1), chosen(scores, labels)[..., 0])


@jax.custom_jvp
def _sparsemax(scores: Array, labels: Array) -> Array:
    return _sparsemax_with_gradient(scores, labels)[0]


@_sparsemax.defjvp
def _sparsemax_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    losses, gradient = _sparsemax_with_gradient(*primals)
    return losses, jnp.sum(gradient * tangents[0], -1)


def _sparsemax_with_gradient(scores: Array, labels: Array) -> tuple[Array, Array]:
    probabilities = onto_simplex(scores, jnp.ones((), scores.dtype))
    gradient = jnp.where(_is_label(scores, labels), probabilities - 1, probabilities)
    # Scores exceed their probabilities by one level. Written with the label's distance below it, no terms cancel.
    below = _lead(jnp.max(scores, -1), chosen(scores, labels)[..., 0]) - jnp.max(probabilities, -1)
    return jnp.sum(jnp.square(gradient), -1) / 2 + jnp.maximum(below, 0), gradient


def _is_label(scores: Array, labels: Array) -> Array:
    return jax.lax.broadcasted_iota(labels.dtype, scores.shape, scores.ndim - 1) == labels[..., None]


@jax.custom_jvp
def _lead(score: Array, other: Array) -> Array:
    """`score - other`, where equal infinities tie."""
    return jnp.where(score == other, 0, score - other)


_lead.defjvp(lambda primals, tangents: (_lead(*primals), tangents[0] - tangents[1]))
