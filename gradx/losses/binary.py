"""Losses for independent yes-or-no predictions, entry by entry."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradx.core.ranges import NONNEGATIVE, UNIT, check_range
from gradx.losses.inputs import compiled, paired, require_floats, spread
from gradx.losses.logspace import weighted


@compiled()
def hinge_loss(predictor_outputs: ArrayLike, targets: ArrayLike) -> Array:
    """`max(0, 1 - predictor_outputs * targets)`, for targets of -1 and 1.

    Args:
        predictor_outputs: Raw scores, whose sign is the predicted class. Beyond a margin of 1 they cost
            nothing.
        targets: -1 or 1 for each score. Convert labels of 0 and 1 with `2 * labels - 1`.
    """
    outputs, signs = paired("hinge_loss", predictor_outputs=predictor_outputs, targets=targets)
    return jnp.maximum(0, 1 - outputs * signs)


@compiled()
def perceptron_loss(predictor_outputs: ArrayLike, targets: ArrayLike) -> Array:
    """`max(0, -predictor_outputs * targets)`: `hinge_loss` without its margin (Rosenblatt, 1958).

    Args:
        predictor_outputs: Raw scores, whose sign is the predicted class. The right sign costs nothing.
        targets: -1 or 1 for each score. Convert labels of 0 and 1 with `2 * labels - 1`.
    """
    outputs, signs = paired("perceptron_loss", predictor_outputs=predictor_outputs, targets=targets)
    return jnp.maximum(0, -outputs * signs)


@compiled()
def sparsemax_loss(logits: ArrayLike, labels: ArrayLike) -> Array:
    """A hinge with a rounded corner: the sparsemax loss for two classes (Martins and Astudillo, 2016).

    With m the logit's margin on the side of its label, it is 0 above 1, `-m` below -1, and `(1 - m)² / 4` between.

    Args:
        logits: Raw scores. `jax.nn.sparse_sigmoid` turns them into probabilities.
        labels: Booleans, or 0 and 1. Any label other than 0 counts as positive, -1 included.
    """
    logits, labels = paired("sparsemax_loss", logits=logits, labels=labels)
    wrong = jnp.where(labels == 0, logits, -logits)
    return jnp.where(wrong >= 1, wrong, jnp.square(jnp.where(jnp.abs(wrong) >= 1, 0, wrong + 1)) / 4)


@compiled()
def sigmoid_binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """The cross-entropy of `sigmoid(logits)` against `labels`, entry by entry.

    An infinite logit costs 0 if its label agrees with it, and infinity otherwise.

    Args:
        logits: Log-odds of the positive class: the model's output before any sigmoid.
        labels: Probabilities of the positive class, or booleans. A row may have several positives.
    """
    require_floats("sigmoid_binary_cross_entropy", logits=logits)
    return _cross_entropy(*paired("sigmoid_binary_cross_entropy", logits=logits, labels=labels))[0]


def sigmoid_focal_loss(
    logits: ArrayLike, labels: ArrayLike, *, alpha: ArrayLike | None = None, gamma: ArrayLike = 2.0
) -> Array:
    """Binary cross-entropy that plays down the examples already classified well (Lin et al., 2017).

    Args:
        logits: Log-odds of the positive class.
        labels: Probabilities of the positive class, or booleans.
        alpha: The weight of positive labels; negative ones get `1 - alpha`. None gives both a weight of 1.
        gamma: Each loss is multiplied by the probability of a wrong answer, raised to this power.
    """
    if alpha is not None:
        check_range(alpha, UNIT, "sigmoid_focal_loss: `alpha`")
    check_range(gamma, NONNEGATIVE, "sigmoid_focal_loss: `gamma`")
    return _focal_loss(logits, labels, alpha, gamma)


@jax.jit
def _focal_loss(logits: ArrayLike, labels: ArrayLike, alpha: ArrayLike | None, gamma: ArrayLike) -> Array:
    name = "sigmoid_focal_loss"
    require_floats(name, logits=logits)
    logits, labels = paired(name, logits=logits, labels=labels)
    entropy, odds, dissent = _cross_entropy(logits, labels)
    wrong = (dissent + (1 - dissent) * odds) / (1 + odds)
    focus = jnp.exp(spread(name, "gamma", gamma, logits) * jnp.log(jnp.where(wrong == 0, 1, wrong)))
    # So far out the focus is flat, and its zero slope must not meet an infinite entropy.
    focus = jnp.where(entropy > 1e30, jax.lax.stop_gradient(focus), focus)
    if alpha is None:
        return focus * entropy
    alpha = spread(name, "alpha", alpha, logits)
    return weighted(alpha * labels + (1 - alpha) * (1 - labels), focus * entropy)


def _cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array, Array]:
    """The cross-entropy, the odds of the less likely answer, and the label's weight on that answer."""
    # One comparison picks both branches, so derivatives of every order are right at 0 too.
    positive = logits > 0
    margin = jnp.where(positive, logits, -logits)
    dissent = jnp.where(positive, 1 - labels, labels)
    odds = jnp.exp(-margin)
    return jnp.log1p(odds) + weighted(dissent, margin), odds, dissent
