"""Labels that are class indices: their shape, their range, and the scores that they choose."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradx.losses.inputs import known, require_integers


def as_indices(
    loss: str, labels: ArrayLike, name: str, scores: Array, axes: tuple[int, ...], hint: str
) -> Array:
    """`labels`, which must be shaped like `scores` without its `axes` of classes."""
    labels = jnp.asarray(labels)
    require_integers(loss, labels)
    batch = tuple(size for i, size in enumerate(scores.shape) if i not in axes)
    if labels.ndim != len(batch) or any(m not in (1, n) for m, n in zip(labels.shape, batch, strict=True)):
        raise ValueError(
            f"{loss}: `{name}` has shape {scores.shape}, so `labels` must have shape {batch}, not "
            f"{labels.shape}. For one-hot labels, use {hint}."
        )
    return labels.astype(int)  # A narrow type may be unable to hold the number of classes.


def chosen(scores: Array, labels: Array) -> Array:
    """Each label's score, with a last axis of length 1."""
    return jnp.take_along_axis(scores, labels[..., None], -1, mode="clip")


def is_outside(labels: Array | np.ndarray, classes: int) -> Array | np.ndarray:
    return (labels < 0) | (labels >= classes)


def check_classes(
    loss: str, labels: ArrayLike, name: str, classes: int, hint: str, counted: Array | None = None
) -> None:
    """Raise if a label is known to be no class, unless its example is not `counted`."""
    if (indices := known(labels)) is None or not (outside := np.asarray(is_outside(indices, classes))).any():
        return
    if counted is not None:
        if (mask := known(counted)) is None:
            return
        outside = outside & mask
    if outside.any():
        label = np.broadcast_to(indices, outside.shape)[outside][0]
        raise ValueError(
            f"{loss}: `labels` holds {label}, but `{name}` has classes 0 to {classes - 1}. If that is padding, {hint}."
        )
