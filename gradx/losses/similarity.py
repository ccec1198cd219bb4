"""Losses on the angles between vectors."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradx.core.ranges import NONNEGATIVE, POSITIVE, check_range
from gradx.losses.inputs import Axis, mask_for, paired, require_floats, spread, widened
from gradx.losses.logspace import Softmax


def cosine_similarity(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    epsilon: ArrayLike = 0.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> Array:
    """The cosine of the angle between two vectors of any length; 0 if either is zero.

    Args:
        predictions: Vectors along `axis`.
        targets: The vectors to compare them with.
        epsilon: A floor on each squared norm, which bounds the gradient for short vectors.
        axis: The axis or axes of the features.
        where: Which features count; it broadcasts against the inputs.
    """
    check_range(epsilon, NONNEGATIVE, "cosine_similarity: `epsilon`")
    return _cosine("cosine_similarity", predictions, targets, epsilon, axis, where)


def cosine_distance(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    epsilon: ArrayLike = 0.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> Array:
    """One minus `cosine_similarity`: 0 for vectors that point the same way, and 2 for opposite ones.

    Args:
        predictions: Vectors along `axis`. Their lengths do not matter.
        targets: The vectors to compare them with.
        epsilon: A floor on each squared norm, which bounds the gradient for short vectors.
        axis: The axis or axes of the features.
        where: Which features count; it broadcasts against the inputs.
    """
    check_range(epsilon, NONNEGATIVE, "cosine_distance: `epsilon`")
    return 1 - _cosine("cosine_distance", predictions, targets, epsilon, axis, where)


@partial(jax.jit, static_argnames=("loss", "axis"))
def _cosine(
    loss: str,
    predictions: ArrayLike,
    targets: ArrayLike,
    epsilon: ArrayLike,
    axis: Axis,
    where: ArrayLike | None,
) -> Array:
    require_floats(loss, predictions=predictions, targets=targets)
    first, second = paired(loss, axis, predictions=predictions, targets=targets)
    if where is not None:
        mask = mask_for(loss, where, first)
        first, second = jnp.where(mask, first, 0), jnp.where(mask, second, 0)
    epsilon = spread(loss, "epsilon", epsilon, first)
    (scale_a, scale_b), (aa, bb, ab) = _scaled_products(first, second, epsilon, axis)
    cosine = (
        ab * _inverse_norm(aa, epsilon * scale_a * scale_a) * _inverse_norm(bb, epsilon * scale_b * scale_b)
    )
    return jnp.squeeze(cosine, axis)


def ntxent(embeddings: ArrayLike, labels: ArrayLike, temperature: ArrayLike = 0.07) -> Array:
    """The contrastive loss of SimCLR (Chen et al., 2020), as a mean over the pairs that share a label.

    Each such pair competes, by cosine similarity, with the embeddings of other labels. A batch without a
    pair costs 0.

    Args:
        embeddings: One row for each example.
        labels: One label for each row.
        temperature: Divides the similarities; a lower one puts more weight on the closest rivals.
    """
    check_range(temperature, POSITIVE, "ntxent: `temperature`")
    return _ntxent(embeddings, labels, temperature)


@jax.jit
def _ntxent(embeddings: ArrayLike, labels: ArrayLike, temperature: ArrayLike) -> Array:
    require_floats("ntxent", embeddings=embeddings)
    (embeddings,), labels = widened("ntxent", embeddings=embeddings), jnp.asarray(labels)
    if embeddings.ndim != 2 or labels.shape != embeddings.shape[:1]:
        raise ValueError(
            f"ntxent: `embeddings` must have shape (n, features) and `labels` shape (n,), but they have "
            f"shapes {embeddings.shape} and {labels.shape}."
        )
    scaled, _ = _rescaled(embeddings, -1)
    directions = scaled * _inverse_norm(_dot(scaled, scaled, -1))
    scores = jnp.matmul(directions, directions.T, precision="highest")
    scores /= spread("ntxent", "temperature", temperature, scores)
    alike = labels[:, None] == labels[None, :]
    pairs = alike & ~jnp.eye(len(labels), dtype=bool)

    rivals = Softmax.of(jnp.where(alike, -jnp.inf, scores), -1)
    losses = jax.nn.softplus(rivals.surprisal(scores))
    return jnp.sum(jnp.where(pairs, losses, 0)) / jnp.maximum(jnp.sum(pairs, dtype=scores.dtype), 1)


def _rescaled(vectors: Array, axis: Axis, least_size: ArrayLike = 0.0) -> tuple[Array, Array]:
    """The vectors, each scaled so that its squares are within the float range, and the scales."""
    tiny = jnp.finfo(vectors.dtype).tiny
    size = jnp.maximum(jnp.max(jnp.abs(vectors), axis, keepdims=True, initial=0), least_size)
    scale = jax.lax.stop_gradient(1 / jnp.clip(size, tiny, 1 / tiny))
    # Without the barrier, XLA squares constant vectors and their scales apart, and overflows.
    return jax.lax.optimization_barrier(vectors * scale), scale


def _inverse_norm(squared: Array, floor: ArrayLike = 0.0) -> Array:
    """`1 / sqrt(max(squared, floor))`; zero, with a zero gradient, in place of infinity."""
    squared = jnp.where(squared < floor, floor, squared)
    return jnp.where(squared == 0, 0, jax.lax.rsqrt(jnp.where(squared == 0, 1, squared)))


def _dot(a: Array, b: Array, axis: Axis) -> Array:
    return jnp.sum(a * b, axis, keepdims=True)


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _scaled_products(a: Array, b: Array, epsilon: Array, axis: Axis) -> tuple[tuple[Array, ...], ...]:
    """A scale for `a` and one for `b`, and a·a, b·b and a·b once scaled. Ordinary sizes skip the scaling."""

    def products(a: Array, b: Array) -> tuple[Array, ...]:
        return _dot(a, a, axis), _dot(b, b, axis), _dot(a, b, axis)

    def rescaled() -> tuple[tuple[Array, ...], ...]:
        scaled, scales = zip(
            *(_rescaled(vectors, axis, jnp.sqrt(epsilon)) for vectors in (a, b)), strict=True
        )
        return scales, products(*scaled)

    aa, bb, ab = products(a, b)
    ordinary = jnp.all((jnp.minimum(aa, bb) > 1e-16) & (jnp.maximum(aa, bb) < 1e16))
    return jax.lax.cond(ordinary, lambda: ((jnp.ones_like(aa),) * 2, (aa, bb, ab)), rescaled)


@_scaled_products.defjvp
def _scaled_products_jvp(axis: Axis, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
    scales, products = _scaled_products(primals[0], primals[1], primals[2], axis)
    a, b, da, db = (x * scale for x, scale in zip((*primals[:2], *tangents[:2]), scales * 2, strict=True))
    changes = 2 * _dot(a, da, axis), 2 * _dot(b, db, axis), _dot(da, b, axis) + _dot(a, db, axis)
    return (scales, products), (tuple(map(jnp.zeros_like, scales)), changes)
