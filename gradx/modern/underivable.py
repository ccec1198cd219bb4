"""Refusing a derivative that would otherwise come out wrong."""

import functools
from typing import Any

import jax

from gradx.core.types import Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def underivable(x: Array, cause: str) -> Array:
    """`x`. Differentiating through it raises a TypeError that gives `cause`."""
    return x


@underivable.defjvp
def _refuse(cause: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(f"{cause} Differentiate another optimizer, or tune this one with gradx.sweep.")
