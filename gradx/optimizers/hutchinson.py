"""Hutchinson's estimate of the Hessian's diagonal, from one product with random signs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import Stage
from gradx.core.context import Context, each
from gradx.core.module import child
from gradx.core.traits import DIAGONAL
from gradx.core.types import Array, Leaves
from gradx.rules.noise import hashable_key, key_data


class HutchinsonState(NamedTuple):
    rng_key: Any


class hutchinson_estimator_diag_hessian(Stage):
    """Replace the updates by `z · (H z)` for random signs z, whose mean is the diagonal of the Hessian H.

    Pass the loss as a function of the params, with `update(..., obj_fn=)` or the `value_fn=` of `fit` and `sweep`.
    A call costs about two more gradients (Hutchinson, 1989).

    Args:
        random_seed: A JAX key or an integer seed, by default 0.
    """

    random_seed: Any = child(default=None)

    keywords = ("obj_fn", "value_fn")
    reads_params = True
    traits = DIAGONAL

    def validate(self) -> None:
        self.assign(random_seed=hashable_key(0 if self.random_seed is None else self.random_seed))

    def start(self, ctx: Context) -> HutchinsonState:
        ctx.require_real(ctx.like, self.title)
        return HutchinsonState(key_data(self.random_seed))

    def step(self, updates: Leaves, slots: HutchinsonState, ctx: Context) -> tuple[Leaves, HutchinsonState]:
        name = "value_fn" if "value_fn" in ctx.extra and "obj_fn" not in ctx.extra else "obj_fn"
        loss, point = ctx.keyword(name, self.title), each(lambda x, _: x, ctx.params(self.title), updates)
        key, subkey = jax.random.split(slots.rng_key)
        keys = iter(jax.random.split(subkey, sum(leaf is not None for leaf in point)))
        signs = each(lambda leaf: _signs(leaf, next(keys)), point)
        _, curved = jax.jvp(jax.grad(lambda moved: loss(ctx.as_params(moved))), (point,), (signs,))
        return each(jnp.multiply, signs, curved), HutchinsonState(key)


@jax.jit
def _signs(like: Array, key: Array) -> Array:
    heads = jax.random.bernoulli(key, 0.5, like.shape, out_sharding=jax.typeof(like).sharding)
    return 2 * heads.astype(like.dtype) - 1
