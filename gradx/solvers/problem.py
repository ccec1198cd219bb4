"""The problem as the solvers see it: a function of one real vector, inside a box."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import subjaxprs

from gradx.core.types import Array
from gradx.solvers.traced import Traced


class Sample(NamedTuple):
    """A point, with the value and the gradient there."""

    x: Array
    value: Array
    grad: Array

    @property
    def finite(self) -> Array:
        """Whether none of the three holds a NaN or an infinity."""
        return jnp.isfinite(self.value) & (jnp.isfinite(self.grad) & jnp.isfinite(self.x)).all()


def largest(values: Array) -> Array:
    """The largest magnitude."""
    return jnp.max(jnp.abs(values))


def _primitives(jaxpr: Any) -> Iterator[str]:
    yield from (step.primitive.name for step in jaxpr.eqns)
    for inner in subjaxprs(jaxpr):
        yield from _primitives(inner)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A function, a start, and perhaps lower and upper bounds. `eps` is that of the coarsest type involved."""

    function: Traced
    start: Array
    bounds: tuple[Array, Array] | None
    eps: float = dataclasses.field(metadata={"static": True})

    def sample(self, x: Array) -> Sample:
        """Evaluate at `x`."""
        return Sample(x, *jax.value_and_grad(self.function)(x))

    @property
    def typical(self) -> Array:
        """Each variable's size as far as the start tells it."""
        return jnp.where(self.start == 0, 1, jnp.abs(self.start))

    def size(self, x: Array) -> Array:
        """The unit in which each variable's step is measured."""
        return jnp.maximum(jnp.abs(x), self.typical)

    def clip(self, x: Array) -> Array:
        """The nearest point of the box."""
        return x if self.bounds is None else jnp.clip(x, *self.bounds)

    def held(self, at: Sample, margin: Any = 0) -> Array:
        """Which variables the gradient presses against a bound that is no further than `margin`."""
        if self.bounds is None:
            return jnp.zeros(at.x.shape, bool)
        lower, upper = self.bounds
        low, high = (at.x - lower <= margin) & (at.grad > 0), (upper - at.x <= margin) & (at.grad < 0)
        return low | high | (lower == upper)

    def steepness(self, at: Sample) -> Array:
        """The largest entry of the gradient that no bound holds."""
        return largest(jnp.where(self.held(at), 0, at.grad))

    @functools.cached_property
    def exact(self) -> bool:
        """Whether JAX can differentiate the gradient, which a `custom_vjp` or a callback may prevent."""
        try:
            traced = jax.make_jaxpr(lambda x: jax.jvp(jax.grad(self.function), (x,), (x,)))(self.start)
        except (TypeError, ValueError, NotImplementedError):
            return False
        return "custom_lin" not in _primitives(traced.jaxpr)

    @property
    def product_cost(self) -> int:
        """The gradients that one `curvature` counts as."""
        return 1 if self.exact else 2

    def curvature(self, x: Array, direction: Array) -> Array:
        """The Hessian times `direction`."""
        gradient = jax.grad(self.function)
        if self.exact:
            return jax.jvp(gradient, (x,), (direction,))[1]
        unit = jnp.maximum(jnp.abs(x), 0.01 * self.typical)
        reach = self.eps ** (1 / 3) / jnp.maximum(largest(direction / unit), self.eps**2)
        ahead, behind = jax.lax.map(gradient, jnp.stack([x + reach * direction, x - reach * direction]))
        return (ahead - behind) / (2 * reach)

    def hessian(self, x: Array) -> Array:
        """The Hessian, a few rows at a time to bound the memory."""
        batches = -(-x.size // 16)
        rows = -(-x.size // batches)
        basis = jnp.eye(batches * rows, x.size, dtype=x.dtype)
        product = jax.vmap(functools.partial(self.curvature, x))
        matrix = product(basis) if batches == 1 else jax.lax.map(product, basis.reshape(batches, rows, -1))
        matrix = matrix.reshape(-1, x.size)[: x.size]
        return (matrix + matrix.T) / 2
