"""Checking a tree's leaves, and bringing them to one precision and back."""

import jax.numpy as jnp
from jax import Array

from gradx.core.boundary import lenient_promotion


def in_one_precision(name: str, leaves: list[Array], scale: Array) -> tuple[list[Array], Array]:
    require_scalar(name, scale)
    with lenient_promotion():
        dtype = jnp.result_type(jnp.float32, *leaves)
    return [leaf.astype(dtype) for leaf in leaves], scale.astype(jnp.finfo(dtype).dtype)


def require_scalar(name: str, scale: Array, called: str = "scale") -> None:
    if scale.ndim:
        raise ValueError(f"{name}: `{called}` must be a scalar, but it has shape {scale.shape}.")


def stored_like(value: Array, leaf: Array) -> Array:
    value = value if jnp.iscomplexobj(leaf) else value.real
    return value.astype(leaf.dtype) if jnp.issubdtype(leaf.dtype, jnp.inexact) else value


def ordered(name: str, leaf: Array) -> Array:
    if jnp.iscomplexobj(leaf):
        raise TypeError(f"{name}: complex numbers have no order. Project the real and imaginary parts apart.")
    return leaf
