"""An inverse Hessian learnt from secant pairs: a step s, and the change y of the gradient over it.

The dense form is a matrix. The limited form keeps the last few pairs as rows, two matrices a leaf, with their
inner products, so the two-loop recursion runs on a few scalars between two passes over the history
(Byrd, Nocedal and Schnabel, 1994).
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from gradx.core.grouping import is_small
from gradx.core.numerics import divide
from gradx.core.products import exact_product
from gradx.core.types import Array
from gradx.core.xla import add_up
from gradx.solvers.vectors import sums

_LONG, _BLOCK = 2**20, 2**13


def _in_blocks(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector` by partial sums. One running sum of millions of float32 terms is off by a percent."""
    whole = len(vector) // _BLOCK * _BLOCK

    def block(start: Array) -> Array:
        return exact_product(
            *(jax.lax.dynamic_slice_in_dim(x, start, _BLOCK, x.ndim - 1) for x in (matrix, vector))
        )

    return jax.lax.map(block, jnp.arange(0, whole, _BLOCK)).sum(0) + exact_product(
        matrix[:, whole:], vector[whole:]
    )


def times(matrix: Array, other: Array) -> Array:
    """`matrix @ other`. A tiny one is a sum of products, which fuses with its neighbours, also under `vmap`."""
    if len(other) > _LONG:
        return _in_blocks(matrix, other)
    if len(other) > 12:
        return exact_product(matrix, other)
    return jnp.sum(matrix.reshape(matrix.shape + (1,) * (other.ndim - 1)) * other, axis=1)


def inner(a: Array, b: Array) -> Array:
    """The inner product of two vectors."""
    return times(a[None], b)[0]


def bfgs_update(inverse: Array, s: Array, y: Array) -> Array:
    """`inverse`, changed as little as possible to map y to s. It stays as it is unless s·y is positive."""
    image = times(inverse, y)
    curvature, stretch = sums(s * y, y * image)
    divisor = jnp.where(
        curvature > 0, curvature, 1
    )  # An update that goes unused must have a finite derivative.
    unit, partner = s / divisor, (1 + stretch / divisor) / 2 * s - image
    usable = (curvature > 0) & jnp.isfinite(inner(unit, partner))
    return jnp.where(usable, inverse + (jnp.outer(unit, partner) + jnp.outer(partner, unit)), inverse)


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


@jax.jit
def _row_products(rows: Array, leaf: Array) -> Array:
    return jnp.sum((rows * leaf.conj()).real, tuple(range(1, rows.ndim)))


def row_products(rows: Any, vector: Any, dtype: Any) -> Array:
    """The inner product of the tree `vector` with each row of a tree that has one more, leading, axis."""
    parts = jax.tree.leaves(jax.tree.map(_row_products, rows, vector))
    return add_up(part.astype(dtype) for part in parts) + jnp.zeros(1, dtype)


@jax.jit
def _put(rows: Array, new: Array, row: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(rows, new, row, 0, allow_negative_indices=False)


def _mix(weights: Array, rows: Array) -> Array:
    """The weighted sum of the rows, in the form that is quickest on a CPU for their size."""
    if is_small(rows[0]):  # The fewest instructions to compile.
        return jnp.sum(weights[:, None] * rows.reshape(len(rows), -1), 0).reshape(rows.shape[1:])
    if len(rows) > 32:
        return jnp.tensordot(weights, rows, 1, precision=jax.lax.Precision.HIGHEST)
    # One parallel loop, which needs no temporary.
    return functools.reduce(jnp.add, (weights[row] * rows[row] for row in range(len(rows))))


@jax.jit
def _combine(leaf: Array, steps: Array, changes: Array, weights: tuple[Array, Array, Array]) -> Array:
    scale, alpha, beta = (jnp.asarray(weight, leaf.real.dtype) for weight in weights)
    return scale * (leaf - _mix(alpha, changes)) + _mix(beta, steps)


class History(NamedTuple):
    """The last pairs, in a ring. Its vectors may be trees."""

    steps: Any
    changes: Any
    step_change: Array
    """Entry (i, j) is s_i·y_j, where pair i is no newer than pair j."""
    change_change: Array
    newest: Array
    """The row of the last pair, or -1 before the first."""

    @classmethod
    def empty(cls, pairs: int, like: Any, dtype: Any) -> Self:
        """Room for `pairs` pairs of vectors `like` the one given."""
        rows = jax.tree.map(lambda leaf: jnp.broadcast_to(jnp.zeros_like(leaf), (pairs, *leaf.shape)), like)
        square = jnp.zeros((pairs, pairs), dtype)
        return cls(rows, rows, square, square, jnp.full((), -1, jnp.int32))

    def pushed(self, s: Any, y: Any) -> Self:
        """With a new pair in place of the oldest. `linked` must follow."""
        row = (self.newest + 1) % len(self.step_change)
        steps, changes = jax.tree.map(lambda *x: _put(*x, row), (self.steps, self.changes), (s, y))
        return self._replace(steps=steps, changes=changes, newest=row)

    def products(self, vector: Any) -> Array:
        """Each step, and then each change, times `vector`: one pass over the history."""
        # If both sums read one array, XLA would write it out once for each row.
        dtype, negated = self.step_change.dtype, jax.tree.map(jnp.negative, vector)
        both = [row_products(self.steps, vector, dtype), -row_products(self.changes, negated, dtype)]
        return jnp.broadcast_to(jnp.stack(both), (2, len(self.step_change)))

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

    def solve(self, vector: Any, products: Array, scale: Any) -> Any:
        """The inverse Hessian, built on `scale` times the identity, times `vector`, given its `products`."""
        pairs, (with_steps, with_changes) = len(self.step_change), _finite(products)
        curvatures = jnp.diagonal(self.step_change)
        oldest_first = (self.newest + 1 + jnp.arange(pairs, dtype=jnp.int32)) % pairs

        def weights(target: Array, coupling: Array, reverse: bool, base: Array) -> Array:
            def one(found: Array, row: Array) -> tuple[Array, None]:
                share = divide(target[row] - jnp.sum(coupling[row] * found), curvatures[row])
                return found.at[row].set(base[row] + _finite(share)), None

            return jax.lax.scan(one, jnp.zeros_like(target), oldest_first, reverse=reverse)[0]

        alpha = weights(with_steps, self.step_change, True, jnp.zeros_like(with_steps))
        beta = weights(
            scale * (exact_product(self.change_change, alpha) - with_changes),
            self.step_change.T,
            False,
            alpha,
        )
        return jax.tree.map(lambda *x: _combine(*x, (scale, alpha, beta)), vector, self.steps, self.changes)
