"""Each trick that steers the compiler, and each choice by platform. None changes a result beyond rounding."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core.types import Array


def by_platform(*arguments: Any, cpu: Callable[..., Any], accelerator: Callable[..., Any]) -> Any:
    """One of two forms of a function, chosen when the program is compiled for a device."""
    return jax.lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def opaque(x: Array) -> Array:
    """`x`, hidden from algebra. For a constant x, XLA would turn (x * s)**2 into x**2 * s**2, and undo a scaling."""
    return jax.lax.optimization_barrier(x)


def add_up(parts: Iterable[Any]) -> Array:
    """The sum of one small array for each leaf, or `None` for one that is out of play.

    XLA would repeat a chain of additions inside every kernel that reads the result, which takes a time quadratic
    in the number of leaves to compile. It computes a reduction once, if a barrier keeps it from becoming such a chain.
    """
    parts = [part for part in parts if part is not None]
    return jnp.sum(opaque(jnp.stack(parts)), 0) if parts else jnp.zeros((), jnp.float32)


def after(x: Array, earlier: Array) -> Array:
    """`x`, computed only once the non-negative scalar `earlier` has been.

    The divisor is always 1. XLA would rewrite a scalar one, and so lose the order.
    """
    return x / jnp.where(earlier < 0, x, 1)


@functools.partial(jax.jit, static_argnums=3)
def piece(buffer: Any, starts: Any, zero: Any, shape: tuple[int, ...]) -> Any:
    """The part of a flat buffer at `starts[zero]`.

    XLA compiles a kernel for each constant offset, but one for all that it must read from a table.
    """
    start = jax.lax.dynamic_index_in_dim(starts, zero, keepdims=False, allow_negative_indices=False)
    return jax.lax.dynamic_slice_in_dim(
        buffer, start, math.prod(shape), allow_negative_indices=False
    ).reshape(shape)
