"""Keeping one lane's NaN out of the derivatives of the others.

A run that diverged has NaN among its intermediate values. In reverse mode even a zero cotangent times those is NaN,
and under `vmap` that would be added to the gradient of every input that the lanes share.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from gradx.core.context import each, overlay
from gradx.drivers.leaves import is_trainable
from gradx.drivers.tracing import Program, trace


def isolated(function: Callable[[], tuple[Array, Any]], derivative: float) -> tuple[Array, Any]:
    """`function()`, which gives a flag and a result. Where the flag is set, the result has this `derivative`.

    That is 0 or NaN. Either way, a cotangent of zero adds nothing.
    """
    traced = trace(function)
    return traced.results.unflatten(_isolated(traced.program, derivative, traced.constants))


def _results(program: Program, inputs: list[Any]) -> list[Any]:
    flag, *results = program([], inputs)
    # Under `vmap` a result must be mapped if its derivative is, which depends on the flag.
    return [flag, *(jnp.where(flag, leaf, leaf) if is_trainable(leaf) else leaf for leaf in results)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _isolated(program: Program, derivative: float, inputs: list[Any]) -> list[Any]:
    return _results(program, inputs)


@functools.partial(_isolated.defjvp, symbolic_zeros=True)
def _(program: Program, derivative: float, primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> Any:
    (inputs,), (slopes,) = primals, tangents
    slopes = [
        None if isinstance(slope, SymbolicZero) or not is_trainable(slope) else slope for slope in slopes
    ]
    moving = each(lambda value, _: value, inputs, slopes)
    results, linear = jax.linearize(lambda values: _results(program, overlay(values, inputs)), moving)
    flag = results[0]
    # This selection, transposed, is what drops the NaN.
    moved = linear(each(lambda slope: jnp.where(flag, 0, slope), slopes))
    moved = [jnp.where(flag, 0, slope) if is_trainable(slope) else None for slope in moved]
    if derivative != 0:
        source = sum(jnp.sum(slope).real.astype(jnp.float32) for slope in slopes if slope is not None)
        undefined = _nan_where(flag, each(lambda slope: jnp.full_like(slope, source), moved))
        moved = each(jnp.add, moved, undefined)
    return results, overlay(moved, list(map(zero_from_primal, results)))


def _nan_where(flag: Array, slopes: list[Any]) -> list[Any]:
    """NaN where `flag` is set, and else zero. Transposed, it is NaN only for a cotangent that is not zero.

    A linear solve is the one operation of JAX's whose transpose can be chosen freely, and which `vmap` can map.
    """

    def forward(_: Any, slopes: list[Any]) -> list[Any]:
        return each(lambda slope: jnp.where(flag, jnp.nan, jnp.zeros_like(slope)), slopes)

    def backward(_: Any, cotangents: list[Any]) -> list[Any]:
        return each(lambda slope: jnp.where(flag & (slope != 0), jnp.nan, jnp.zeros_like(slope)), cotangents)

    return jax.lax.custom_linear_solve(lambda slopes: slopes, slopes, forward, backward)
