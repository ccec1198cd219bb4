"""Checks of the drivers' plain arguments, made before anything is traced."""

import contextlib
import inspect
import math
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import Stage, as_stage
from gradx.core.ranges import is_staged, is_traced
from gradx.drivers.leaves import is_key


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


def steps_or_epochs(driver: str, steps: Any, epochs: Any, is_needed: bool = True) -> None:
    if steps is not None and epochs is not None:
        raise TypeError(f"{driver} got both steps and epochs. Pass one of them.")
    if is_needed and steps is None and epochs is None:
        raise TypeError(
            f"{driver} needs steps, the number of steps to take, or epochs, the passes over the data."
        )


def takes_batch(loss_fn: Any, others: int, keywords: Iterable[str] = ()) -> bool:
    """Whether a loss without data still wants its batch of None, before `others` further arguments."""
    try:
        signature = inspect.signature(loss_fn)
    except (TypeError, ValueError):
        return True
    try:
        given = signature.bind(*[None] * (2 + others), **dict.fromkeys(keywords)).arguments
    except TypeError:
        return False
    # The second argument of `f(x, a=1.0)` is no batch.
    second = list(given)[1:2]
    return bool(others) or not second or signature.parameters[second[0]].default is inspect.Parameter.empty


def require_concrete(driver: str, tree: Any) -> None:
    if is_traced(tree) or is_staged():
        raise TypeError(
            f"{driver} schedules its trials on the host, and cannot run inside jit, vmap, grad or map_trials. "
            "Use gradx.fit there, which can."
        )


def as_key(key: Any) -> jax.Array:
    """One typed random key, from a key of either kind, an integer seed or None."""
    is_array = isinstance(key, jax.Array | np.ndarray | np.generic)
    # Under an outer `jit`, a key that is known stays so. Elsewhere that would only compile the seeding again.
    with jax.ensure_compile_time_eval() if is_staged() else contextlib.nullcontext():
        if (
            key is None
            or isinstance(key, int)
            or (is_array and not key.ndim and jnp.issubdtype(key.dtype, np.integer))
        ):
            return jax.random.key(0 if key is None else key)
        if is_array and key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jax.device_put(key))
    if is_array and is_key(key) and not key.ndim:
        return key
    raise TypeError(f"key must be one random key, such as jax.random.key(0), or an integer, but is {key!r}.")


def key_words(key: jax.Array) -> np.ndarray:
    return np.asarray(jax.random.key_data(key))


def as_optimizer(name: str, tx: Any) -> Stage:
    try:
        return as_stage(tx)
    except TypeError as error:
        raise TypeError(f"{name} must be an optimizer, such as gradx.adam(1e-3). {error}") from None


def real_scalar(name: str, value: Any, hint: str = "", kind: Any = jnp.floating) -> Any:
    """`value`, if it is what a loss or a score must be."""
    if not (hasattr(value, "__array__") or isinstance(value, int | float)):
        raise TypeError(f"{name} must return a scalar, but it returned {describe(value)}.{hint}")
    value = value if isinstance(value, Array) else np.asarray(value)
    if value.shape:
        raise ValueError(
            f"{name} must return a scalar, but it returned an array of shape {value.shape}. "
            "Reduce it to one number, with jnp.mean or jnp.sum for instance."
        )
    if not jnp.issubdtype(value.dtype, kind) or jnp.iscomplexobj(value):
        raise TypeError(f"{name} must return a real floating-point scalar, but it returned {value.dtype}.")
    return value


def describe(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if hasattr(value, "dtype"):
        return f"one array of {value.dtype}"
    return "None" if value is None else f"a {type(value).__name__}"


def listed_steps(evaluate_at: Any) -> tuple[int, ...]:
    """`evaluate_at` in rising order."""
    if evaluate_at is None:
        return ()
    if np.ndim(evaluate_at) != 1:
        raise TypeError(f"evaluate_at must be a list of steps, such as [0, 10, 100], but is {evaluate_at!r}.")
    steps = np.asarray(evaluate_at).tolist()
    return tuple(sorted({whole("Each step of evaluate_at", step, at_least=0) for step in steps}))


def checked_patience(patience: Any, min_delta: float, evaluates_on_the_way: bool) -> float | None:
    if not min_delta >= 0:
        raise ValueError(f"min_delta must be at least 0, but is {min_delta}.")
    if patience is None:
        return None
    if not evaluates_on_the_way:
        raise ValueError(
            "patience counts evaluations. Pass validation or evaluate, and evaluate_every, evaluate_at or epochs."
        )
    return patience if patience == math.inf else whole("patience", patience)


def require_companion(companion: str, is_given: bool, **options: Any) -> None:
    """Raises for an option that is given without the one that it serves."""
    for name, value in options.items():
        if value and not is_given:
            raise ValueError(f"{name} has no effect without {companion}. Pass {companion} too.")


def require_functions(**given: Any) -> None:
    """Checks the optional functions that `fit` and `sweep` share."""
    usages = {
        "evaluate": "evaluate(params)",
        "callback": "callback(report)",
        "batch_weight": "batch_weight(batch)",
    }
    for name, value in given.items():
        if value is not None:
            require_function(name, value, usages[name])


def refuse_host_options(**options: Any) -> None:
    """Each option is given with whether it was used."""
    remedies = {
        "callback": "Read run.losses and run.metrics afterwards",
        "checkpoint_dir": "Save the result, or use gradx.sweep",
        "progress": "Leave it out",
        "mesh": "Shard the arguments of your jit instead",
        "data": "Pass arrays and batch_size",
        "validation": "Pass arrays",
    }
    for name in filter(options.get, options):
        what = f"an iterable as {name}" if name in ("data", "validation") else name
        raise TypeError(
            f"Under jit, vmap or grad, fit cannot take {what}, which needs the host. {remedies[name]}."
        )
