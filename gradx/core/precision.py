"""Arithmetic runs in 32 bits or more, whatever the type in which values are stored."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.sharding import sharded_like
from gradx.core.types import Array


def is_float(leaf: Any) -> bool:
    """Whether `leaf` is a real or complex floating-point value, which an optimizer can move."""
    if isinstance(leaf, float | complex):
        return True
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_narrow(dtype: Any) -> bool:
    """Whether `dtype` is a float of fewer than 32 bits."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4


def wide(dtype: Any) -> Any:
    """The type in which to compute with values of `dtype`."""
    return jnp.dtype(jnp.float32) if is_narrow(dtype) else dtype


def cast(x: Any, dtype: Any) -> Array:
    """`x` as a strongly typed array of `dtype`."""
    if isinstance(x, jax.Array) and x.dtype == dtype and not x.weak_type:  # type: ignore[attr-defined]
        return x
    return jnp.asarray(x, dtype)


def widen(x: Any) -> Array:
    """`x` as an array, in float32 if it is a narrower float."""
    return cast(x, wide(dtype_of(x)))


def dtype_of(x: Any) -> Any:
    """The type that `x` has as a JAX array."""
    return x.dtype if isinstance(x, jax.Array) else jnp.result_type(x)


def storage_dtype(dtype: Any) -> Any:
    """A user's choice of type for a slot, in hashable form."""
    return None if dtype is None else jnp.dtype(dtype)


def slot_like(param: Array, dtype: Any) -> Array:
    """Zeros shaped like `param`, of the user's choice of type if there is one."""
    if dtype is None:
        return jnp.zeros_like(param)
    if not jnp.issubdtype(dtype, jnp.inexact) or (jnp.iscomplexobj(param) and dtype.kind != "c"):
        raise TypeError(f"A slot of type {dtype} cannot hold {param.dtype} values. Leave its dtype as None.")
    return jnp.zeros_like(param, jax.dtypes.canonicalize_dtype(dtype))


def real_like(param: Array, value: Any = 0) -> Array:
    """A slot for squared magnitudes, which is real even if `param` is complex."""
    return jnp.full_like(param, value, jnp.finfo(param.dtype).dtype)


def reduced_like(param: Array, axes: tuple[int, ...]) -> Array:
    """A real slot that keeps only `axes` of `param`, sharded as they are."""
    return jnp.sum(
        sharded_like(real_like(param), param), [axis for axis in range(param.ndim) if axis not in axes]
    )
