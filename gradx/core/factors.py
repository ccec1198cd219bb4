"""Rules that only rescale. They pass on one factor, which XLA folds into the next pass over the leaf."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from gradx.core import precision
from gradx.core.context import Context, each
from gradx.core.grouping import LARGE, groups, map_stacked
from gradx.core.resolving import resolve
from gradx.core.sharding import Axes
from gradx.core.stage import Stage
from gradx.core.types import Array, Leaves


class LeafScale(Stage):
    """A rule that multiplies each leaf by one factor, which depends on that leaf alone."""

    reads_params: ClassVar[bool] = False
    reads_updates: ClassVar[bool] = True
    handles_shards: ClassVar[bool] = True

    def factor(self, grad: Array, param: Any, across: Axes) -> Array:
        """The factor, which is not negative. Hyperparameters are scalars here, as in a `Rule`."""
        raise NotImplementedError

    def step(self, updates: Leaves, slots: None, ctx: Context) -> tuple[Leaves, None]:
        params = ctx.params(self.title) if self.reads_params else [None] * len(updates)
        resolved = functools.cache(lambda dtype: resolve(self, ctx.count, dtype))
        results, previous = list(updates), jnp.zeros((), ctx.dtype)
        for members in groups(updates, lambda index: index if ctx.axes else updates[index].shape):
            first = updates[members[0]]
            rule = resolved(jnp.finfo(first.dtype).dtype)
            if self.reads_updates and first.size >= LARGE and not ctx.axes:
                results[members[0]], previous = _scale_after(rule, first, params[members[0]], previous)
                continue
            rows = [(updates[index], params[index]) for index in members]
            factors = map_stacked(functools.partial(_factor, rule, ctx.axes), rows, ctx.count)
            for index, factor in zip(members, factors, strict=True):
                results[index] = updates[index] * factor
        return results, None


@functools.partial(jax.jit, static_argnums=1)
def _factor(rule: LeafScale, across: Axes, grad: Array, param: Any) -> Array:
    return rule.factor(grad, param, across)


@jax.jit
def _scale_after(rule: LeafScale, grad: Array, param: Any, previous: Array) -> tuple[Array, Array]:
    # The divisor is always 1, but it makes this leaf wait for the last. Otherwise XLA writes out every
    # leaf's incoming update before it reduces any. It would rewrite a scalar divisor, and undo that.
    grad = grad / jnp.where(previous < 0, grad, 1)
    factor = rule.factor(grad, param, ())
    return grad * factor, factor


class TreeScale(Stage):
    """A rule that multiplies every leaf by one factor, which depends on their global norm."""

    ignores_layout: ClassVar[bool] = True
    replayable: ClassVar[bool] = True

    def factor(self, norm: Array, ctx: Context) -> Array:
        """The factor. Hyperparameters are scalars here, as in a `Rule`."""
        raise NotImplementedError

    def step(self, updates: Leaves, slots: None, ctx: Context) -> tuple[Leaves, None]:
        norm = ctx.norm(updates)
        return scaled(updates, resolve(self, ctx.count, norm.dtype).factor(norm, ctx)), None


def scaled(updates: Leaves, factor: Any) -> Leaves:
    """Each leaf times one real `factor`, in the leaf's own precision."""
    as_type = functools.cache(lambda dtype: precision.cast(factor, dtype))
    return each(lambda leaf: leaf * as_type(leaf.dtype), updates)
