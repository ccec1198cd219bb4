"""Leaving out the guards against infinities and extreme sizes, until an input turns out to need them.

On a CPU, XLA fuses plain arithmetic into the sum that follows it, but writes a `where` out to memory. On an
accelerator guards are free, whereas a branch would visit the host.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from gradx.core.context import overlay
from gradx.core.grouping import LARGE
from gradx.core.xla import OWN_VMAP_RULE, by_platform


def with_shortcut(
    attempt: Callable[..., tuple[Array, Callable[[], Any]]], guarded: Callable[..., Any], *arrays: Any
) -> Any:
    """`guarded(*arrays)`. `attempt(*arrays)` says whether the guards can be left out, and how to go on then."""
    if sum(leaf.size for leaf in jax.tree.leaves(arrays)) < LARGE:
        return guarded(*arrays)

    def on_cpu(*arrays: Any) -> Any:
        is_safe, go_on = attempt(*arrays)
        with jax.named_scope(OWN_VMAP_RULE):
            is_safe = _in_every_lane(is_safe)
        return jax.lax.cond(is_safe, go_on, lambda: guarded(*arrays))

    return by_platform(*arrays, cpu=on_cpu, accelerator=guarded)


def unguarded_if_finite(
    plain: Callable[..., Array], guarded: Callable[..., Array], *arrays: Array, with_gradient: bool = True
) -> Array:
    """`guarded(*arrays)` and its derivatives, where `plain` gives the same or something that is not finite.

    If the gradient needs most of what `guarded` computes anyway, turn `with_gradient` off.
    """

    def attempt(*arrays: Array) -> tuple[Array, Callable[[], Array]]:
        result = plain(*arrays)
        return jnp.isfinite(result).all(), lambda: result

    value = jax.custom_jvp(lambda *arrays: with_shortcut(attempt, guarded, *arrays))

    @functools.partial(value.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        # An input that is held fixed must stay out, since its zero could meet an infinite slope.
        moved = [None if isinstance(tangent, SymbolicZero) else tangent for tangent in tangents]
        start = [None if tangent is None else x for x, tangent in zip(primals, moved, strict=True)]
        result, change = jax.jvp(lambda x: guarded(*overlay(x, list(primals))), (start,), (moved,))
        return value(*primals) if with_gradient else result, change

    return value(*arrays)


@jax.custom_batching.custom_vmap
def _in_every_lane(flag: Array) -> Array:
    """One answer for all of a `vmap`, under which a `cond` would otherwise run both of its branches."""
    return flag


_in_every_lane.def_vmap(
    lambda _, __, flags: (jax.named_scope(OWN_VMAP_RULE)(_in_every_lane)(flags.all()), False)
)
