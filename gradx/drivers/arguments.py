"""Checks of the drivers' plain arguments, made before anything is traced."""

import operator
from typing import Any

import jax
import numpy as np

from gradx.core.ranges import is_traced


def whole(name: str, value: Any, at_least: int = 1) -> int:
    """`value` as an int. A float such as 1e4 passes if it is whole."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, but is {value!r}.")
    if not at_least <= number < 2**31:
        raise ValueError(f"{name} must be at least {at_least} and below 2**31, but is {number}.")
    return number


def optional_whole(name: str, value: Any) -> int | None:
    return None if value is None else whole(name, value)


def require_function(name: str, value: Any, usage: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, {usage}, but is a {type(value).__name__}.")


def require_concrete(driver: str, tree: Any) -> None:
    if is_traced(tree):
        raise TypeError(
            f"{driver} compiles its own loop, and cannot run inside jit, vmap, grad or map_trials. "
            "Use gradx.sweep for many runs, or write the loop with tx.update and jax.lax.scan."
        )


def as_key(key: Any) -> jax.Array:
    """One typed random key, from a key of either kind, an integer seed or None."""
    if key is None or isinstance(key, int | np.integer):
        return jax.random.key(0 if key is None else key)
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jax.device_put(key))
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            return key  # type: ignore[return-value]
    raise TypeError(f"key must be one random key, such as jax.random.key(0), or an integer, but is {key!r}.")


def key_words(key: jax.Array) -> np.ndarray:
    return np.asarray(jax.random.key_data(key))
