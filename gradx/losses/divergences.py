"""How far one distribution is from another."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradx.core.shortcuts import unguarded_if_finite
from gradx.losses.inputs import Axis, compiled, mask_for, paired, require_floats
from gradx.losses.logspace import weighted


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
    pair = _masked("kl_divergence", axis, where, 0, log_predictions=log_predictions, targets=targets)
    return jnp.sum(_relative_entropy(*pair), axis)


@compiled("axis")
def kl_divergence_with_log_targets(
    log_predictions: ArrayLike, log_targets: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """`kl_divergence` between two sets of log-probabilities, such as a student's and its teacher's.

    Args:
        log_predictions: Log-probabilities, as from `jax.nn.log_softmax`.
        log_targets: Log-probabilities too. One of -inf adds nothing, whatever the prediction.
        axis: The axis or axes of the classes.
        where: Which entries count; it broadcasts against the inputs.
    """
    name = "kl_divergence_with_log_targets"
    pair = _masked(name, axis, where, 0, log_predictions=log_predictions, log_targets=log_targets)

    def plain(predicted: Array, wanted: Array) -> Array:
        return jnp.sum(jnp.exp(wanted) * (wanted - predicted), axis)

    def guarded(predicted: Array, wanted: Array) -> Array:
        return jnp.sum(weighted(jnp.exp(wanted), jnp.where(wanted == -jnp.inf, 0, wanted - predicted)), axis)

    return unguarded_if_finite(plain, guarded, *pair)


@compiled("axis")
def generalized_kl_divergence(
    log_predictions: ArrayLike, targets: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """`kl_divergence + sum(predictions - targets)`, for amounts that need not sum to 1, such as counts.

    It is never negative, and is 0 only where the two agree.

    Args:
        log_predictions: The logarithms of the predicted amounts.
        targets: The true amounts, none negative. A zero costs just its prediction.
        axis: The axis or axes to sum over.
        where: Which entries count; it broadcasts against the inputs.
    """
    return _generalized("generalized_kl_divergence", log_predictions, targets, axis, where)


@compiled("axis")
def convex_kl_divergence(
    log_predictions: ArrayLike, targets: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """Optax's older name for `generalized_kl_divergence`.

    Args:
        log_predictions: The logarithms of the predicted amounts.
        targets: The true amounts, none negative. A zero costs just its prediction.
        axis: The axis or axes to sum over.
        where: Which entries count; it broadcasts against the inputs.
    """
    return _generalized("convex_kl_divergence", log_predictions, targets, axis, where)


def _generalized(
    loss: str, log_predictions: ArrayLike, targets: ArrayLike, axis: Axis, where: ArrayLike | None
) -> Array:
    predicted, wanted = _masked(loss, axis, where, 1, log_predictions=log_predictions, targets=targets)
    return jnp.sum(_relative_entropy(predicted, wanted) + (jnp.exp(predicted) - wanted), axis)


def _relative_entropy(log_predictions: Array, targets: Array) -> Array:
    return weighted(targets, jnp.log(jnp.where(targets == 0, 1, targets)) - log_predictions)


def _masked(
    loss: str, axis: Axis, where: ArrayLike | None, free_target: int, **pair: ArrayLike
) -> tuple[Array, Array]:
    """The pair, with a log-prediction of 0 where it is excluded, and the target against which that costs nothing."""
    require_floats(loss, **pair)
    log_predictions, targets = paired(loss, axis, **pair)
    if where is None:
        return log_predictions, targets
    mask = mask_for(loss, where, targets)
    return jnp.where(mask, log_predictions, 0), jnp.where(mask, targets, free_target)
