"""Losses on the difference between a prediction and its target, entry by entry."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradx.core.ranges import LIMIT, check_range
from gradx.losses.inputs import compiled, paired, require_floats, spread, widened


@compiled()
def squared_error(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """`(predictions - targets)²`, whose mean is the mean squared error.

    Args:
        predictions: The model's outputs, as floats. The result has a loss for each entry.
        targets: The right values, in exactly the same shape. Without them, `predictions` are the errors.
    """
    return jnp.square(_errors("squared_error", predictions, targets, same_shape=True))


@compiled()
def l2_loss(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """Half of `squared_error`, so that its gradient is the error itself.

    Args:
        predictions: The model's outputs, as floats. The result has a loss for each entry.
        targets: The right values, in exactly the same shape. Without them, `predictions` are the errors.
    """
    return 0.5 * jnp.square(_errors("l2_loss", predictions, targets, same_shape=True))


def huber_loss(predictions: ArrayLike, targets: ArrayLike | None = None, *, delta: ArrayLike = 1.0) -> Array:
    """`l2_loss` for errors up to `delta`, and a straight line beyond (Huber, 1964).

    Its gradient is the error clipped to `[-delta, delta]`, which limits the pull of outliers.

    Args:
        predictions: The model's outputs, as floats. The result has a loss for each entry.
        targets: The right values, which may broadcast. Without them, `predictions` are the errors.
        delta: The size of error beyond which an example counts as an outlier, in the targets' units.
    """
    check_range(delta, LIMIT, "huber_loss: `delta`")
    return _huber_loss(predictions, targets, delta)


@jax.jit
def _huber_loss(predictions: ArrayLike, targets: ArrayLike | None, delta: ArrayLike) -> Array:
    size = jnp.abs(_errors("huber_loss", predictions, targets))
    delta = spread("huber_loss", "delta", delta, size)
    slope = jnp.where(size > delta, delta, size)
    return slope * (size - 0.5 * slope)


@compiled()
def log_cosh(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """`log(cosh(predictions - targets))`: a smooth `huber_loss`, accurate for errors of any size.

    Args:
        predictions: The model's outputs, as floats. The result has a loss for each entry.
        targets: The right values, which may broadcast. Without them, `predictions` are the errors.
    """
    return _log_cosh(_errors("log_cosh", predictions, targets))


@jax.custom_jvp
def _log_cosh(errors: Array) -> Array:
    size, square = jnp.abs(errors), jnp.square(errors)
    closed_form = size + jnp.log(0.5 + 0.5 * jnp.exp(-2 * size))
    # The closed form cancels near 0, just where five terms of the Taylor series are exact to rounding.
    series = square * (
        1 / 2 - square * (1 / 12 - square * (1 / 45 - square * (17 / 2520 - square * (31 / 14175))))
    )
    return jnp.where(size < 1.5 * float(jnp.finfo(errors.dtype).eps) ** (1 / 12), series, closed_form)


_log_cosh.defjvps(lambda tangent, _, errors: tangent * jnp.tanh(errors))


def _errors(loss: str, predictions: ArrayLike, targets: ArrayLike | None, same_shape: bool = False) -> Array:
    require_floats(loss, predictions=predictions)
    if targets is None:
        return widened(loss, predictions=predictions)[0]
    shapes = jnp.asarray(predictions).shape, jnp.asarray(targets).shape
    if same_shape and shapes[0] != shapes[1]:
        raise ValueError(
            f"{loss}: `predictions` has shape {shapes[0]}, but `targets` has shape {shapes[1]}. "
            "Give them one shape, with `reshape` or `squeeze`."
        )
    return jnp.subtract(*paired(loss, predictions=predictions, targets=targets))
