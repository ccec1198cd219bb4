"""Inner products of trees, in a unit that keeps them within the float range."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradx.core.numerics import nan_unless_finite
from gradx.core.shortcuts import with_shortcut
from gradx.core.xla import add_up, opaque

_FEW_LEAVES = 8


class Products(NamedTuple):
    """A factor u that gives a vector a an ordinary length, `1 / ‖u a‖` or 0, and `(u a)·x` if there is an x."""

    unit: Array
    inverse: Array
    across: Any


@jax.custom_jvp
def products(a: list[Array], x: list[Array] | None) -> Products:
    """The unit counts as a constant, so what is made of the products must not depend on it."""
    return with_shortcut(_unscaled, _by_largest_entry, a, x)


@products.defjvp
def _products_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Products, Products]:
    found, x, dx = products(*primals), primals[1], tangents[1]
    a, da = ([leaf * found.unit for leaf in leaves] for leaves in (primals[0], tangents[0]))
    across = None if x is None else _dot(da, x) + _dot(a, dx)
    return found, Products(jnp.zeros_like(found.unit), -(found.inverse**3) * _dot(a, da).real, across)


def _unscaled(a: list[Array], x: list[Array] | None) -> tuple[Array, Callable[[], Products]]:
    square, across = _both(a, x)
    is_safe = (square > 1e-12) & (square < 1e12) & (x is None or jnp.abs(across) < 1e24)
    return is_safe, lambda: Products(jnp.ones_like(square), jax.lax.rsqrt(square), across)


def _by_largest_entry(a: list[Array], x: list[Array] | None) -> Products:
    largest = jnp.max(jnp.stack([jnp.max(jnp.abs(leaf), initial=0) for leaf in a]))
    tiny = jnp.finfo(largest.dtype).tiny
    unit = 1 / jnp.clip(jnp.where(largest == 0, 1, largest), tiny, 1 / tiny)
    square, across = _both([opaque(leaf) * unit for leaf in a], x)
    return Products(
        unit, jnp.where(square == 0, 0, jax.lax.rsqrt(square) + nan_unless_finite(square)), across
    )


def _both(a: list[Array], x: list[Array] | None) -> tuple[Array, Any]:
    return _dot(a, a).real, None if x is None else _dot(a, x)


def _dot(a: list[Array], b: list[Array]) -> Array:
    parts = [jnp.sum(left.conj() * right) for left, right in zip(a, b, strict=True)]
    return sum(parts[1:], parts[0]) if len(parts) < _FEW_LEAVES else add_up(parts)
