"""An inverse Hessian learnt from secant pairs: a step s, and the change y of the gradient over it.

The dense form is a matrix. The limited form keeps the last few pairs as rows of two matrices, along with their
inner products, so the two-loop recursion runs on a few scalars between two passes over the history
(Byrd, Nocedal and Schnabel, 1994).
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from gradx.core.numerics import divide
from gradx.core.types import Array
from gradx.solvers.vectors import dot

_LONG, _BLOCK = 2**20, 2**13


def _in_blocks(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector` by partial sums. One running sum of millions of float32 terms is off by a percent."""
    whole = len(vector) // _BLOCK * _BLOCK

    def block(start: Array) -> Array:
        return dot(*(jax.lax.dynamic_slice_in_dim(x, start, _BLOCK, x.ndim - 1) for x in (matrix, vector)))

    return jax.lax.map(block, jnp.arange(0, whole, _BLOCK)).sum(0) + dot(matrix[:, whole:], vector[whole:])


def times(matrix: Array, other: Array) -> Array:
    """`matrix @ other`. A tiny one is a sum of products, which fuses with its neighbours, also under `vmap`."""
    if len(other) > _LONG:
        return _in_blocks(matrix, other)
    if len(other) > 12:
        return dot(matrix, other)
    return jnp.sum(matrix.reshape(matrix.shape + (1,) * (other.ndim - 1)) * other, axis=1)


def inner(a: Array, b: Array) -> Array:
    """The inner product of two vectors."""
    return times(a[None], b)[0]


def bfgs_update(inverse: Array, s: Array, y: Array) -> Array:
    """`inverse`, changed as little as possible to map y to s. It stays as it is unless s·y is positive."""
    curvature, image = inner(s, y), times(inverse, y)
    unit = divide(s, curvature)
    partner = (1 + divide(inner(y, image), curvature)) / 2 * s - image
    usable = (curvature > 0) & jnp.isfinite(inner(unit, partner))
    return jnp.where(usable, inverse + (jnp.outer(unit, partner) + jnp.outer(partner, unit)), inverse)


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


class History(NamedTuple):
    """The last pairs, in a ring."""

    steps: Array
    changes: Array
    step_change: Array
    """Entry (i, j) is s_i·y_j, where pair i is no newer than pair j."""
    change_change: Array
    newest: Array
    """The row of the last pair, or -1 before the first."""

    @classmethod
    def empty(cls, pairs: int, size: int, dtype: Any) -> Self:
        """Room for `pairs` pairs of vectors of `size` entries."""
        shapes = (pairs, size), (pairs, size), (pairs, pairs), (pairs, pairs)
        return cls(*(jnp.zeros(shape, dtype) for shape in shapes), jnp.full((), -1, jnp.int32))

    def pushed(self, s: Array, y: Array) -> Self:
        """With a new pair in place of the oldest. `linked` must follow."""
        row = (self.newest + 1) % len(self.steps)
        steps, changes = (
            jax.lax.dynamic_update_index_in_dim(rows, new, row, 0, allow_negative_indices=False)
            for rows, new in ((self.steps, s), (self.changes, y))
        )
        return self._replace(steps=steps, changes=changes, newest=row)

    def products(self, vector: Array) -> Array:
        """Each step, and then each change, times `vector`: one pass over the history."""
        return jnp.stack([times(self.steps, vector), times(self.changes, vector)])

    def linked(self, products: Array) -> Self:
        """With the `products` of the newest change recorded. A pair whose products overflow has no effect."""
        row = self.newest
        with_steps, with_changes = jnp.where(jnp.isfinite(products[:, row]).all(), _finite(products), 0)
        return self._replace(
            step_change=self.step_change.at[:, row].set(with_steps),
            change_change=self.change_change.at[:, row].set(with_changes).at[row].set(with_changes),
        )

    def scale(self, otherwise: Any) -> Array:
        """The inverse curvature along the newest pair, or `otherwise` if the gradient did not change."""
        square = self.change_change[self.newest, self.newest]
        return jnp.where(square > 0, divide(self.step_change[self.newest, self.newest], square), otherwise)

    def solve(self, vector: Array, products: Array, scale: Any) -> Array:
        """The inverse Hessian, built on `scale` times the identity, times `vector`, given its `products`."""
        pairs, (with_steps, with_changes) = len(self.steps), _finite(products)
        curvatures = jnp.diagonal(self.step_change)
        oldest_first = (self.newest + 1 + jnp.arange(pairs, dtype=jnp.int32)) % pairs

        def weights(target: Array, coupling: Array, reverse: bool, base: Array) -> Array:
            def one(found: Array, row: Array) -> tuple[Array, None]:
                share = divide(target[row] - jnp.sum(coupling[row] * found), curvatures[row])
                return found.at[row].set(base[row] + _finite(share)), None

            return jax.lax.scan(one, jnp.zeros_like(target), oldest_first, reverse=reverse)[0]

        alpha = weights(with_steps, self.step_change, True, jnp.zeros_like(with_steps))
        beta = weights(
            scale * (dot(self.change_change, alpha) - with_changes), self.step_change.T, False, alpha
        )
        # Summed row by row, this is one parallel loop, and twice as fast on a CPU as a product with a matrix.
        if pairs > 32:
            return scale * (vector - dot(alpha, self.changes)) + dot(beta, self.steps)
        for row in range(pairs):
            vector = vector - alpha[row] * self.changes[row]
        return sum((beta[row] * self.steps[row] for row in range(pairs)), scale * vector)
