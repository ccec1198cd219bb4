"""Losses on the order of items."""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradx.core.numerics import sqrt
from gradx.core.ranges import ANY, NONNEGATIVE, check_range
from gradx.losses.inputs import Axis, known, mask_for, paired, require_floats, spread, widened
from gradx.losses.logspace import cross_entropy


def ranking_softmax_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduce_fn: Callable[..., ArrayLike] | None = jnp.mean,
) -> Array:
    """The cross-entropy of a softmax over each list of items, against their relevance (Bruch et al., 2019).

    Args:
        logits: Scores, with each list along the last axis.
        labels: How relevant each item is. They need not sum to 1.
        where: Which items count, whatever the others hold. A list with none is left out, and a batch with
            none costs 0.
        weights: A factor on each item's label.
        reduce_fn: Called as `reduce_fn(losses, where=...)` on the lists' losses. `None` returns them all.
    """
    losses, counted = _listwise(logits, labels, where, weights)
    return losses if reduce_fn is None else jnp.asarray(reduce_fn(losses, where=counted))


@jax.jit
def _listwise(
    logits: ArrayLike, labels: ArrayLike, where: ArrayLike | None, weights: ArrayLike | None
) -> tuple[Array, Array | None]:
    name = "ranking_softmax_loss"
    require_floats(name, logits=logits)
    logits, labels = paired(name, -1, logits=logits, labels=labels)
    factors = [labels] if weights is None else [labels, spread(name, "weights", weights, labels)]
    counted = None
    if where is not None:
        mask = mask_for(name, where, logits)
        logits, factors = jnp.where(mask, logits, -jnp.inf), [jnp.where(mask, x, 0) for x in factors]
        counted = jnp.any(mask, -1) | ~jnp.any(mask)  # A mean over no lists would be NaN.
    return cross_entropy(logits, reduce(jnp.multiply, factors), (-1,), where is not None), counted


def triplet_margin_loss(
    anchors: ArrayLike,
    positives: ArrayLike,
    negatives: ArrayLike,
    axis: int = -1,
    norm_degree: ArrayLike = 2,
    margin: ArrayLike = 1.0,
    eps: ArrayLike = 1e-6,
) -> Array:
    """How far each anchor is from being `margin` nearer its positive than its negative (Balntas et al., 2016).

    A distance is `(sum(|difference| ** p) + eps) ** (1 / p)`, and that sum must be within the float range.

    Args:
        anchors: Embeddings along `axis`.
        positives: For each anchor, an embedding that should be near it.
        negatives: For each anchor, one that should be far from it.
        axis: The axis of the features.
        norm_degree: p, which is 1 or more: 2 for the Euclidean distance.
        margin: The lead, in distance, beyond which a triplet costs nothing.
        eps: Rounds off the corner that a distance has at 0. With 0, the gradient there is 0.
    """
    name = "triplet_margin_loss"
    check_range(norm_degree, "[1, inf)", f"{name}: `norm_degree`")
    check_range(margin, ANY, f"{name}: `margin`")
    check_range(eps, NONNEGATIVE, f"{name}: `eps`")
    if jnp.ndim(norm_degree):
        raise ValueError(
            f"{name}: `norm_degree` must be a scalar, but it has shape {jnp.shape(norm_degree)}."
        )
    # A square and a root are several times quicker than powers.
    degree = None if known(norm_degree) == 2 else norm_degree
    return _triplet_loss(anchors, positives, negatives, axis, degree, margin, eps)


@partial(jax.jit, static_argnames="axis")
def _triplet_loss(
    anchors: ArrayLike,
    positives: ArrayLike,
    negatives: ArrayLike,
    axis: Axis,
    degree: ArrayLike | None,
    margin: ArrayLike,
    eps: ArrayLike,
) -> Array:
    name = "triplet_margin_loss"
    require_floats(name, anchors=anchors, positives=positives, negatives=negatives)
    anchors, positives, negatives = widened(name, anchors=anchors, positives=positives, negatives=negatives)

    def distance(**other: Array) -> Array:
        difference = jnp.subtract(*paired(name, axis, anchors=anchors, **other))
        if degree is None:
            total = jnp.sum(jnp.square(difference), axis)
            return sqrt(total + spread(name, "eps", eps, total))
        power = jnp.asarray(degree).astype(difference.dtype)
        total = jnp.sum(jnp.abs(difference) ** power, axis)
        total += spread(name, "eps", eps, total)
        return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / power))

    near, far = distance(positives=positives), distance(negatives=negatives)
    gap = jnp.subtract(*paired(name, positives=near, negatives=far))
    return jnp.maximum(gap + spread(name, "margin", margin, gap), 0)
