"""Adding random noise to updates."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.context import Context, each
from gradx.core.module import child, hyper
from gradx.core.numerics import sqrt
from gradx.core.ranges import is_traced
from gradx.core.stage import Stage
from gradx.core.traits import ISOTROPIC
from gradx.core.types import Array, Hyper, Leaves


def hashable_key(key: Any) -> Any:
    """A seed or a key in a form that a transformation can hold: Python integers, unless it is traced."""
    if isinstance(key, int) and not -(2**31) <= key < 2**31:  # `jit` would refuse it.
        with jax.ensure_compile_time_eval():
            return hashable_key(jax.random.key(key))
    if isinstance(key, int | tuple):
        return key
    data = jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key
    if is_traced(data):
        return data
    # As signed integers, since `jit` would refuse a Python integer past the int32 limit.
    return tuple(data.view(jnp.int32).tolist()) if data.ndim else int(data)


def given_key(owner: str, key: Any, seed: Any) -> Any:
    """`hashable_key` of whichever was given, or `None`."""
    given = [one for one in (key, seed) if one is not None]
    if len(given) == 2:
        raise ValueError(f"{owner} got both key and seed. Pass only key.")
    return hashable_key(given[0]) if given else None


def key_data(key: Any) -> Array:
    """The result of `hashable_key` as plain uint32 data, which every checkpoint format can store."""
    if isinstance(key, tuple):
        return jnp.array(key, jnp.int32).view(jnp.uint32)
    return key if jnp.ndim(key) else jax.random.key_data(jax.random.key(key))


class AddNoiseState(NamedTuple):
    rng_key: Any


class add_noise(Stage):
    """Add Gaussian noise of variance `eta / k**gamma` at step k (Neelakantan et al., 2015).

    Args:
        eta: The variance at the first step. Ahead of the rate, try 0.01.
        gamma: How fast the variance fades. The paper uses 0.55, and with 0 it stays at `eta`.
        key: A JAX key or an integer seed, by default 0. Give each independent run its own.
        seed: Another name for an integer `key`. Pass only one of the two.
    """

    eta: Hyper = hyper()
    gamma: Hyper = hyper()
    key: Any = child(default=None)
    _: dataclasses.KW_ONLY
    seed: int | None = dataclasses.field(default=None, repr=False)

    traits = ISOTROPIC

    def validate(self) -> None:
        key = given_key(self.title, self.key, self.seed)
        self.assign(key=0 if key is None else key, seed=None)

    def start(self, ctx: Context) -> AddNoiseState:
        return AddNoiseState(key_data(self.key))

    def step(self, updates: Leaves, slots: AddNoiseState, ctx: Context) -> tuple[Leaves, AddNoiseState]:
        key, subkey = jax.random.split(slots.rng_key)
        keys = iter(jax.random.split(subkey, sum(leaf is not None for leaf in updates)))
        rule = self.resolved(ctx.count, ctx.dtype)
        deviation = sqrt(rule.eta) * (jnp.asarray(ctx.count, ctx.dtype) + 1) ** (-rule.gamma / 2)
        return each(lambda update: perturbed(update, next(keys), deviation), updates), AddNoiseState(key)


@jax.jit
def perturbed(update: Array, key: Array, deviation: Array) -> Array:
    noise = jax.random.normal(key, update.shape, update.dtype, out_sharding=jax.typeof(update).sharding)
    return update + deviation.astype(update.dtype) * noise
