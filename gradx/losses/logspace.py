"""Arithmetic on logits and log-probabilities that stays right at infinity.

Each guard has a derivative rule of its own, which keeps it out of the backward pass.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradx.core.shortcuts import unguarded_if_finite


@jax.custom_jvp
def weighted(weight: Array, value: Array) -> Array:
    """`weight * value`, where a zero weight cancels an infinite value."""
    return weight * _unless_cancelled(weight, value)


weighted.defjvps(
    lambda tangent, _, weight, value: tangent * _unless_cancelled(weight, value),
    lambda tangent, _, weight, value: weight * tangent,
)


def _unless_cancelled(weight: Array, value: Array) -> Array:
    return jnp.where((weight == 0) & jnp.isinf(value), 0, value)


class Softmax(NamedTuple):
    """The normalizer of a softmax, in two parts so that a huge peak does not round the rest away.

    Logits of +inf share all the probability. In a row of -inf, every class has probability 0.
    """

    peak: Array
    log_total: Array

    @classmethod
    def of(cls, logits: Array, axis: int | tuple[int, ...]) -> "Softmax":
        largest = jnp.finfo(logits.dtype).max
        peak = jnp.max(jax.lax.stop_gradient(logits), axis, keepdims=True, initial=-largest)
        total = jnp.sum(jnp.exp(_capped(logits) - _capped(peak)), axis, keepdims=True)
        return cls(peak, jnp.log(jnp.where(total == 0, 1, total)))

    def surprisal(self, logits: Array) -> Array:
        """Minus the log-probability of the classes with these logits."""
        return self.log_total + _below(self.peak, logits)

    def probability(self, logits: Array) -> Array:
        return jnp.exp(_capped(logits) - _capped(self.peak)) * jnp.exp(-self.log_total)


def cross_entropy(logits: Array, labels: Array, axes: tuple[int, ...], is_masked: bool = False) -> Array:
    """The sum over `axes`. Logits that are masked hold -inf, and are sure to need the guards."""

    def guarded(logits: Array, labels: Array) -> Array:
        return jnp.sum(weighted(labels, Softmax.of(logits, axes).surprisal(logits)), axes)

    def plain(logits: Array, labels: Array) -> Array:
        below = logits - jnp.max(logits, axes, keepdims=True, initial=-jnp.inf)
        return jnp.sum(labels * (jnp.log(jnp.sum(jnp.exp(below), axes, keepdims=True)) - below), axes)

    if is_masked:
        return guarded(logits, labels)
    return unguarded_if_finite(plain, guarded, logits, labels, with_gradient=False)


@jax.custom_jvp
def _capped(logits: Array) -> Array:
    # On a CPU, XLA fuses a minimum into the sum that follows, but writes a `where` out to memory.
    return jnp.minimum(logits, jnp.finfo(logits.dtype).max)


@jax.custom_jvp
def _below(peak: Array, logits: Array) -> Array:
    return jnp.where(logits == jnp.inf, 0, peak - logits)


_capped.defjvps(lambda tangent, *_: tangent)
_below.defjvps(None, lambda tangent, *_: -tangent)
