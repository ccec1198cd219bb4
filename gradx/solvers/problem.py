"""The problem as the solvers see it: a function of one real vector, inside a box."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradx.core.types import Array
from gradx.drivers.tracing import Traced, equations

Product: TypeAlias = Callable[[Array], Array]
_NO_DERIVATIVE = (TypeError, ValueError, NotImplementedError)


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


def has_forward_mode(function: Callable[[Any], Any], x: Any) -> bool:
    """Whether JAX can differentiate `function` in forward mode. A `custom_vjp` fails only when it is run."""
    try:
        traced = jax.make_jaxpr(lambda x: jax.jvp(function, (x,), (x,)))(x)
    except _NO_DERIVATIVE:
        return False
    return all(step.primitive.name != "custom_lin" for step in equations(traced.jaxpr))


def has_reverse_mode(function: Callable[[Any], Any], x: Any) -> bool:
    """Whether JAX can differentiate `function` in reverse mode."""

    def pull_back(x: Any) -> Any:
        result, backward = jax.vjp(function, x)
        return backward(result)

    try:
        jax.eval_shape(pull_back, x)
    except _NO_DERIVATIVE:
        return False
    return True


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

    def pressed(self, at: Sample, stiffness: Array) -> tuple[Array, Array]:
        """The variables at or about to hit a bound, and the step that takes them there (Bertsekas, 1982)."""
        if self.bounds is None:
            return self.held(at), jnp.zeros_like(at.x)
        held = self.held(at, jnp.minimum(jnp.abs(at.grad) / stiffness / stiffness, 1e-3 * self.size(at.x)))
        return held, jnp.where(held, jnp.where(at.grad > 0, *self.bounds) - at.x, 0)

    def steepness(self, at: Sample) -> Array:
        """The largest entry of the gradient that no bound holds."""
        return largest(jnp.where(self.held(at), 0, at.grad))

    @functools.cached_property
    def exact(self) -> bool:
        """Whether JAX can differentiate the gradient, which a `custom_vjp` or a callback may prevent."""
        return has_forward_mode(jax.grad(self.function), self.start)

    @property
    def curvature_error(self) -> float:
        """The relative error of a product with the Hessian."""
        return 4 * self.eps if self.exact else self.eps ** (2 / 3)

    def expand(self, x: Array) -> tuple[Sample, Product]:
        """Evaluate at `x`, and give the product with the Hessian there."""
        if self.exact:
            found, linear = jax.linearize(jax.value_and_grad(self.function), x)
            return Sample(x, *found), lambda direction: linear(direction)[1]
        return self.sample(x), functools.partial(self.difference, jax.grad(self.function), x)

    def difference(self, function: Callable[[Array], Any], x: Array, direction: Array) -> Any:
        """The derivative of `function` along `direction`, from a central difference."""
        unit = jnp.maximum(jnp.abs(x), 0.01 * self.typical)
        reach = self.eps ** (1 / 3) / jnp.maximum(largest(direction / unit), self.eps**2)
        ends = jax.lax.map(function, jnp.stack([x + reach * direction, x - reach * direction]))
        return jax.tree.map(lambda end: (end[0] - end[1]) / (2 * reach), ends)


def hessian(product: Product, x: Array) -> Array:
    """The Hessian, a few rows at a time to bound the memory."""
    batches = -(-x.size // 16)
    rows = -(-x.size // batches)
    basis, products = jnp.eye(batches * rows, x.size, dtype=x.dtype), jax.vmap(product)
    matrix = products(basis) if batches == 1 else jax.lax.map(products, basis.reshape(batches, rows, -1))
    matrix = matrix.reshape(-1, x.size)[: x.size]
    return (matrix + matrix.T) / 2
