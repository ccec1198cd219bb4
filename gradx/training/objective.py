"""One training step. `fit` and `sweep` both run this one, which is why their results agree."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradx.core import apply_updates, as_stage
from gradx.training.leaves import Static, as_arrays, is_trainable, leaf_name

# Sets the loss's keys apart from those that an initialiser splits off the same key.
_LOSS_STREAM = 0x1055_1055
# Slots that mark an optimizer as built to survive a non-finite step.
_GUARD_SLOTS = {"notfinite_count", "found_nan", "should_skip"}


class Carry(NamedTuple):
    """Everything that a step changes."""

    params: Any
    opt_state: Any
    model_state: Any


@dataclass(frozen=True)
class Objective:
    """A user's loss and the way to call it."""

    loss_fn: Static
    has_key: bool
    has_aux: bool
    has_model_state: bool
    packing: Any  # Its `fill` turns the params that the optimizer sees into the model.

    def __call__(
        self, params: Any, batch: Any, key: Array, index: Any, model_state: Any
    ) -> tuple[Array, tuple[Any, Any]]:
        arguments = [self.packing.fill(params), batch]
        if self.has_key:
            arguments.append(jax.random.fold_in(jax.random.fold_in(key, _LOSS_STREAM), index))
        if self.has_model_state:
            arguments.append(model_state)
        result = self.loss_fn.value(*arguments)
        names = ["loss"] + ["metrics"] * self.has_aux + ["model_state"] * self.has_model_state
        if len(names) == 1:
            hint = " To return metrics beside it, pass has_aux=True." if isinstance(result, tuple) else ""
            return real_scalar("loss_fn", result, hint), (None, None)
        if not isinstance(result, tuple | list) or len(result) != len(names):
            raise TypeError(
                f"With these has_aux and model_state options, loss_fn must return ({', '.join(names)}), "
                f"but it returned {_describe(result)}."
            )
        parts = dict(zip(names, result, strict=True))
        return real_scalar("loss_fn", parts["loss"]), (parts.get("metrics"), parts.get("model_state"))

    def step(self, carry: Carry, tx: Any, batch: Any, key: Array, index: Any) -> tuple[Carry, Array, Any]:
        """Step number `index`: the new carry, and the loss and metrics at the old one."""

        def loss_at(params: Any) -> tuple[Array, tuple[Any, Any]]:
            return self(params, batch, key, index, carry.model_state)

        with_gradient = jax.value_and_grad(loss_at, has_aux=True, allow_int=True)
        (loss, (metrics, model_state)), grads = with_gradient(carry.params)
        grads = jax.tree.map(lambda grad: jnp.conj(grad) if jnp.iscomplexobj(grad) else grad, grads)
        extra = {"value": loss, "grad": grads, "value_fn": lambda params: loss_at(params)[0]}
        extra = {name: value for name, value in extra.items() if name in tx.needs}
        updates, opt_state = tx.update(grads, carry.opt_state, carry.params, **extra)
        _check_model_state(model_state, carry.model_state)
        moved = Carry(apply_updates(carry.params, updates), opt_state, model_state)
        return jax.tree.map(_keep_dtype, moved, carry), at_least_float32(loss), as_arrays(metrics)


def as_optimizer(name: str, tx: Any) -> Any:
    try:
        return as_stage(tx)
    except TypeError as error:
        raise TypeError(f"{name} must be an optimizer, such as gradx.adam(1e-3). {error}") from None


def require_trainable(name: str, params: Any) -> None:
    if not any(is_trainable(leaf) for leaf in jax.tree.leaves(params)):
        raise ValueError(f"{name} holds no floating-point array to train. Write 0.0 for 0, for instance.")


def survives_bad_steps(opt_state: Any) -> bool:
    """Whether the optimizer skips or repairs non-finite steps, so that such a loss is no divergence."""
    paths = (path for path, _ in jax.tree.leaves_with_path(opt_state))
    return any(_GUARD_SLOTS.intersection(leaf_name(path).split("/")) for path in paths)


def score_of(evaluate: Callable[..., Any], model: Any, model_state: Any) -> Array:
    result = evaluate(model) if model_state is None else evaluate(model, model_state)
    return at_least_float32(real_scalar("evaluate", result, kind=jnp.number))


def real_scalar(name: str, value: Any, hint: str = "", kind: Any = jnp.floating) -> Array:
    if not (hasattr(value, "dtype") or isinstance(value, int | float)):
        raise TypeError(f"{name} must return a scalar, but it returned {_describe(value)}.{hint}")
    value = jnp.asarray(value)
    if value.shape:
        raise ValueError(
            f"{name} must return a scalar, but it returned an array of shape {value.shape}. "
            "Reduce it, with jnp.mean for instance."
        )
    if not jnp.issubdtype(value.dtype, kind) or jnp.iscomplexobj(value):
        raise TypeError(f"{name} must return a real floating-point scalar, but it returned {value.dtype}.")
    return value


def at_least_float32(value: Array) -> Array:
    return value if value.dtype == jnp.float64 else value.astype(jnp.float32)


def _describe(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return (
        "one array" if hasattr(value, "dtype") else "None" if value is None else f"a {type(value).__name__}"
    )


def _keep_dtype(new: Any, old: Array) -> Array:
    new = as_arrays(new)
    return new if new.dtype == old.dtype else new.astype(old.dtype)


def _check_model_state(new: Any, old: Any) -> None:
    if jax.tree.structure(new) != jax.tree.structure(old):  # type: ignore[operator]
        raise ValueError(
            f"loss_fn returned a model_state of structure {jax.tree.structure(new)}, but was given "
            f"{jax.tree.structure(old)}. The two must match."
        )
    for (path, before), after in zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True):
        after = as_arrays(after)
        if after.shape != before.shape or is_trainable(after) != is_trainable(before):
            raise ValueError(
                f"loss_fn turned the model_state at {leaf_name(path)!r} from "
                f"{before.dtype}{list(before.shape)} into {after.dtype}{list(after.shape)}. "
                "Start it with the shape and type that it will keep."
            )
