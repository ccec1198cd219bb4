"""Rules that only rescale. They pass on one factor, which XLA folds into the next pass over the leaf."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core import precision, xla
from gradx.core.context import Context, each, lift
from gradx.core.grouping import LARGE, map_stacked, small_groups
from gradx.core.sharding import Axes
from gradx.core.stage import Stage
from gradx.core.traits import DIAGONAL, LINEAR
from gradx.core.types import Array, Leaves


class LeafScale(Stage):
    """A rule that multiplies each leaf by one factor, which depends on that leaf alone."""

    traits = DIAGONAL.but(handles_shards=True)

    def factor(self, grad: Array, param: Any, across: Axes) -> Array:
        """The factor, which is not negative. Hyperparameters are scalars here, as in a `Rule`."""
        raise NotImplementedError

    def step(self, updates: Leaves, slots: None, ctx: Context) -> tuple[Leaves, None]:
        params = ctx.params(self.title) if self.reads_params else [None] * len(updates)
        resolved = functools.cache(lambda dtype: self.resolved(ctx.count, dtype))
        previous = jnp.zeros((), ctx.dtype)

        def run(dtype: Any, grads: Leaves, params: Leaves) -> Leaves:
            nonlocal previous
            if self.traits.reads_updates and grads[0].size >= LARGE and not ctx.axes:
                result, previous = _scale_after(resolved(dtype), grads[0], params[0], previous)
                return [result]
            rows = list(zip(grads, params, strict=True))
            factors = map_stacked(functools.partial(_factor, resolved(dtype), ctx.axes), rows, ctx.count)
            return each(operator.mul, grads, factors)

        batches = small_groups(updates, lambda index: None if ctx.axes else updates[index].shape)
        return lift(run, batches, updates, params), None


@functools.partial(jax.jit, static_argnums=1)
def _factor(rule: LeafScale, across: Axes, grad: Array, param: Any) -> Array:
    return rule.factor(grad, param, across)


@jax.jit
def _scale_after(rule: LeafScale, grad: Array, param: Any, previous: Array) -> tuple[Array, Array]:
    grad = xla.after(
        grad, previous
    )  # Otherwise XLA writes out every leaf's incoming update before it reduces any.
    factor = rule.factor(grad, param, ())
    return grad * factor, factor


class TreeScale(Stage):
    """A rule that multiplies every leaf by one factor, which depends on their global norm."""

    traits = LINEAR

    def factor(self, norm: Array, ctx: Context) -> Array:
        """The factor. Hyperparameters are scalars here, as in a `Rule`."""
        raise NotImplementedError

    def step(self, updates: Leaves, slots: None, ctx: Context) -> tuple[Leaves, None]:
        norm = ctx.norm(updates)
        return scaled(updates, self.resolved(ctx.count, norm.dtype).factor(norm, ctx)), None


def scaled(updates: Leaves, factor: Any) -> Leaves:
    """Each leaf times one real `factor`, in the leaf's own precision."""
    as_type = functools.cache(lambda dtype: precision.cast(factor, dtype))
    return each(lambda leaf: leaf * as_type(leaf.dtype), updates)
