"""Connectionist temporal classification (Graves et al., 2006)."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradx.core.ranges import check_range
from gradx.losses.inputs import known, require_floats, require_integers, widened
from gradx.losses.labels import is_outside
from gradx.losses.logspace import Softmax


def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike = -1e5,
) -> Array:
    """Minus the log-probability of each label sequence, summed over its alignments with the frames.

    An alignment gives each frame a class, and spells the labels once its repeats are merged and its blanks
    dropped.

    Args:
        logits: Scores of shape `(batch, frames, classes)`; the blank is one of the classes.
        logit_paddings: Shape `(batch, frames)`: 1 for a frame to ignore, whatever it holds, and 0 otherwise.
        labels: Class indices of shape `(batch, length)`. A blank or an index out of range raises a
            `ValueError`, or, when traced, gives a loss of NaN.
        label_paddings: Shape `(batch, length)`: 1 for a label to ignore, whatever it holds, and 0 otherwise.
        blank_id: The index of the blank.
        log_epsilon: Stands in for log 0, so a sequence with no alignment costs about `-log_epsilon` or a
            multiple of it.

    Returns:
        One loss for each sequence.
    """
    return _checked("ctc_loss", logits, logit_paddings, labels, label_paddings, blank_id, log_epsilon, False)[
        0
    ]


def ctc_loss_with_forward_probs(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike = -1e5,
) -> tuple[Array, Array, Array]:
    """`ctc_loss`, with the log-probabilities that its recursion reaches after each frame.

    Args:
        logits: Scores of shape `(batch, frames, classes)`; the blank is one of the classes.
        logit_paddings: Shape `(batch, frames)`: 1 for a frame to ignore, and 0 otherwise.
        labels: Class indices of shape `(batch, length)`, none of them the blank.
        label_paddings: Shape `(batch, length)`: 1 for a label to ignore, and 0 otherwise.
        blank_id: The index of the blank.
        log_epsilon: Stands in for log 0, so what cannot be reached is near it or a multiple of it.

    Returns:
        The losses, `in_blank` and `in_label`. `in_blank[t, b, n]` is for the alignments that have spelled n
        labels by frame t and end in a blank, or at the last frame in anything. `in_label[t, b, n]` is for those
        that end in label n, counted from 0. Entries past a sequence's own length mean nothing.
    """
    name = "ctc_loss_with_forward_probs"
    return _checked(name, logits, logit_paddings, labels, label_paddings, blank_id, log_epsilon, True)


def _checked(
    loss: str,
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    blank_id: int,
    log_epsilon: ArrayLike,
    keep: bool,
) -> Any:
    check_range(log_epsilon, "(-inf, 0)", f"{loss}: `log_epsilon`")
    results = _ctc_loss(loss, logits, logit_paddings, labels, label_paddings, blank_id, log_epsilon, keep)
    if (indices := known(labels)) is not None and (padded := known(label_paddings)) is not None:
        classes = np.shape(logits)[-1]
        if (unusable := indices[_unusable(indices, classes, blank_id) & (padded == 0)]).size:
            raise ValueError(
                f"{loss}: `labels` holds {unusable[0]}, but a label must be a class from 0 to "
                f"{classes - 1} other than the blank, {blank_id}. Mark any padding in `label_paddings`."
            )
    return results


@partial(jax.jit, static_argnames=("loss", "blank_id", "keep"))
def _ctc_loss(
    loss: str,
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    blank_id: int,
    log_epsilon: ArrayLike,
    keep: bool,
) -> tuple[Array, ...]:
    require_floats(loss, logits=logits)
    (logits,), labels = widened(loss, logits=logits), jnp.asarray(labels)
    skipped, padded = jnp.asarray(logit_paddings).astype(bool), jnp.asarray(label_paddings).astype(bool)
    _check_layout(loss, logits, skipped, labels, padded, blank_id)
    log_zero = jnp.asarray(log_epsilon).astype(logits.dtype)
    labels = labels.astype(int)
    invalid = jnp.any(_unusable(labels, logits.shape[-1], blank_id) & ~padded, axis=1)
    labels = jnp.take_along_axis(labels, jnp.argsort(padded, axis=1), axis=1)  # Padding goes last.

    logits = jnp.where(skipped[..., None], 0, logits)
    wanted = jnp.pad(labels, ((0, 0), (1, 0)), constant_values=blank_id)
    log_probs = -Softmax.of(logits, 2).surprisal(jnp.take_along_axis(logits, wanted[:, None], 2, mode="clip"))
    log_probs = jnp.where(log_probs < -1e30, log_zero, log_probs)  # A few of these would sum to -inf.

    spelled, history = _spell(log_probs, skipped, labels, log_zero, keep)
    losses = -jnp.take_along_axis(spelled, jnp.sum(~padded, axis=1, keepdims=True), axis=1)[:, 0]
    losses = jnp.where(invalid, jnp.nan, jnp.where(losses < 0, 0, losses))
    if not keep:
        return (losses,)
    highest = jnp.where(invalid, jnp.nan, jnp.zeros_like(losses))[None, :, None]
    return losses, *(jnp.minimum(x, highest) for x in (history[0].at[-1:].set(spelled[None]), history[1]))


def _spell(log_probs: Array, skipped: Array, labels: Array, log_zero: Array, keep: bool) -> tuple[Array, Any]:
    """The log-probability that the frames spell the first n labels, for each n, and if `keep` each frame's paths.

    `log_probs[b, t]` holds the blank and then each label. The recursion keeps, for each n, the paths that
    have spelled n labels and end in a blank, and those that end in label n itself.
    """
    repeat_cost = jnp.where(labels == jnp.roll(labels, 1, axis=1), log_zero, 0)  # Only a blank parts twins.

    def behind(in_label: Array) -> Array:
        """Indexed by the number of labels spelled; no path ends in a label before the first."""
        return jnp.pad(in_label, ((0, 0), (1, 0)), constant_values=-jnp.inf)

    def read_frame(paths: tuple[Array, Array], frame: tuple[Array, Array]) -> tuple[tuple[Array, Array], Any]:
        (in_blank, in_label), (log_prob, skip) = paths, frame
        to_blank = _log_add(in_blank, behind(in_label)) + log_prob[:, :1]
        to_label = (
            _log_add(in_label, in_blank[:, :-1], behind(in_label)[:, :-1] + repeat_cost) + log_prob[:, 1:]
        )
        paths = jnp.where(skip, in_blank, to_blank), jnp.where(skip, in_label, to_label)
        return paths, paths if keep else None

    unreached = jnp.zeros_like(log_probs[:, 0, 1:]) + log_zero  # Made from the data, so sharded like it.
    start = jnp.pad(unreached, ((0, 0), (1, 0))), unreached
    (in_blank, in_label), history = jax.lax.scan(
        read_frame, start, (log_probs.swapaxes(0, 1), skipped.T[..., None])
    )
    return _log_add(in_blank, behind(in_label)), history


def _log_add(*terms: Array) -> Array:
    """`log(sum(exp(term)))` with one logarithm, where nested `logaddexp` would take one for each term."""
    peak = jax.lax.stop_gradient(reduce(jnp.maximum, terms))
    return peak + jnp.log(sum(jnp.exp(term - peak) for term in terms))


def _unusable(labels: Array | np.ndarray, classes: int, blank_id: int) -> Array | np.ndarray:
    return is_outside(labels, classes) | (labels == blank_id)


def _check_layout(
    loss: str, logits: Array, skipped: Array, labels: Array, padded: Array, blank_id: int
) -> None:
    require_integers(loss, labels)
    if logits.ndim != 3 or labels.ndim != 2 or len(logits) != len(labels):
        raise ValueError(
            f"{loss}: `logits` must have shape (batch, frames, classes) and `labels` shape (batch, length), "
            f"but they have shapes {logits.shape} and {labels.shape}."
        )
    for name, found, shape in ("logit", skipped, logits.shape[:2]), ("label", padded, labels.shape):
        if found.shape != shape:
            raise ValueError(f"{loss}: `{name}_paddings` must have shape {shape}, not {found.shape}.")
    check_range(blank_id, f"[0, {logits.shape[-1]})", f"{loss}: `blank_id`")
