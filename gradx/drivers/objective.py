"""One training step. `fit` and `sweep` both run this one, which is why their results agree."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import Stage, apply_updates, as_stage, eval_params
from gradx.core.context import Withheld
from gradx.drivers.batches import rows_at
from gradx.drivers.guards import loss_scale, skipped_all, survives_bad_steps
from gradx.drivers.leaves import as_arrays, is_key, is_trainable, leaf_name
from gradx.drivers.models import Skeleton, Weights, fresh
from gradx.drivers.packing import Packing

# Sets the loss's keys apart from those that an initialiser splits off the same key.
_LOSS_STREAM = 0x1055_1055
# Statistics are refreshed on a cycle of this many batches.
REFRESH_BATCHES = 64
PER_EXAMPLE = "per_example_grads"
_NOT_PRIVATE = Withheld("Under DP-SGD no stage may read the loss or its gradient, which have no noise.")


class Carry(NamedTuple):
    """Everything that a step changes."""

    params: Any
    opt_state: Any
    model_state: Any
    buffers: dict[str, Any]

    @property
    def weights(self) -> Weights:
        return Weights(self.params, self.model_state, self.buffers)

    def to_evaluate(self, tx: Stage) -> Weights:
        return self.weights._replace(params=eval_params(tx, self.opt_state, self.params))


@dataclass(frozen=True, eq=False)
class Objective:
    """A user's loss and the way to call it.

    Attributes:
        check_every: For `reduce_on_plateau`, the steps whose losses make one check, or 0 if evaluations do.
        takes_batch: False for a plain function of the params.
        inference: Whether `loss_fn` gets the model in inference mode.
    """

    loss_fn: Callable[..., Any]
    has_key: bool
    has_aux: bool
    skeleton: Skeleton
    check_every: int = 1
    packing: Packing = Packing()  # noqa: RUF009
    takes_batch: bool = True
    inference: bool = False

    def model(self, weights: Weights, inference: bool = False) -> Any:
        return self.skeleton.fill(self.packing.unpack(weights.params), weights.buffers, inference)

    def __call__(
        self, weights: Weights, batch: Any, key: Array, index: Any
    ) -> tuple[Array, tuple[Any, Weights]]:
        """The loss, its metrics, and what the call made of the weights. Params that it left alone are `None`."""
        params, has_state = self.packing.unpack(weights.params), weights.model_state is not None
        model = self.skeleton.fill(params, weights.buffers, self.inference)
        arguments = [model, *[batch] * self.takes_batch]
        if self.has_key:
            arguments.append(jax.random.fold_in(jax.random.fold_in(key, _LOSS_STREAM), index))
        if has_state:
            arguments.append(fresh(weights.model_state))
        result = self.loss_fn(*arguments)
        parts = _named(result, ["loss"] + ["metrics"] * self.has_aux + ["model_state"] * has_state)
        hint = " To return metrics beside it, pass has_aux=True." if isinstance(parts["loss"], tuple) else ""
        params, buffers = self.skeleton.after_call(model, params, weights.buffers)
        after = Weights(
            None if params is None else self.packing.pack(params),
            _like("model_state", parts.get("model_state"), weights.model_state),
            _like("model", buffers, weights.buffers),
        )
        return real_scalar("loss_fn", parts["loss"], hint), (parts.get("metrics"), after)

    def gradient(self, carry: Carry, batch: Any, key: Array, index: Any) -> tuple[tuple[Array, Any], Any]:
        """What a call gives, and the gradient of the loss times any scale that the optimizer's state holds."""
        scale = loss_scale(carry.opt_state)

        def scaled(params: Any) -> tuple[Array, Any]:
            loss, rest = self(carry.weights._replace(params=params), batch, key, index)
            return loss if scale is None else at_least_float32(loss) * scale, (loss, rest)

        grads, results = jax.grad(scaled, has_aux=True, allow_int=True)(carry.params)
        return results, jax.tree.map(lambda grad: jnp.conj(grad) if jnp.iscomplexobj(grad) else grad, grads)

    def _gradient_of_each(self, carry: Carry, batch: Any, key: Array, index: Any) -> tuple[Any, Any]:
        """`gradient` on each row alone, with random numbers of its own. The loss and the metrics are their means."""
        if jax.tree.leaves(carry.model_state) or self.skeleton.has_statistics:
            raise ValueError(
                "DP-SGD cannot train a model with statistics or a model_state, which would record the data "
                "without noise. Use layer or group normalisation in place of batch normalisation."
            )
        if len(rows := {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}) != 1 or () in rows:
            raise ValueError("DP-SGD needs data whose arrays all have one first axis of examples.")

        def one(number: Any, row: Any) -> Any:
            own = jax.tree.map(
                lambda x: jax.random.fold_in(x, number) if is_key(x) else x, (carry.buffers, key)
            )
            alone = jax.tree.map(lambda leaf: leaf[None], row)
            (loss, (metrics, after)), grads = self.gradient(
                carry._replace(buffers=own[0]), alone, own[1], index
            )
            return (loss, metrics), after.buffers, grads

        each, buffers, grads = jax.vmap(one)(np.arange(*rows.pop()), batch)
        loss, metrics = jax.tree.map(lambda values: jnp.mean(values, 0), each)
        buffers = jax.tree.map(lambda new, old: old if is_key(old) else new[0], buffers, carry.buffers)
        return (loss, (metrics, Weights(None, carry.model_state, buffers))), grads

    def inputs(
        self, carry: Carry, tx: Stage, batch: Any, key: Array, index: Any
    ) -> tuple[Any, Any, dict[str, Any]]:
        """What `gradient` gives, and the extra keywords that `tx` needs."""
        is_private = PER_EXAMPLE in tx.needs
        results, grads = (self._gradient_of_each if is_private else self.gradient)(carry, batch, key, index)
        extra = {
            "value": results[0],
            "grad": grads,
            "value_fn": lambda params: self(carry.weights._replace(params=params), batch, key, index)[0],
        }
        extra = (dict.fromkeys(extra, _NOT_PRIVATE) if is_private else extra) | {
            "check_every": self.check_every
        }
        return results, grads, {name: value for name, value in extra.items() if name in tx.needs}

    def step(self, carry: Carry, tx: Stage, batch: Any, key: Array, index: Any) -> tuple[Carry, Array, Any]:
        """Step number `index`: the new carry, and the loss and metrics at the old one."""
        (loss, (metrics, after)), grads, extra = self.inputs(carry, tx, batch, key, index)
        params = carry.params if after.params is None else after.params
        updates, opt_state = tx.update(grads, carry.opt_state, params, **extra)
        if survives_bad_steps(opt_state):
            after = self._unless(skipped_all(carry.opt_state, opt_state, 1), loss, after, carry.weights)
        moved = Carry(apply_updates(params, updates), opt_state, after.model_state, after.buffers)
        return jax.tree.map(keep_dtype, moved, carry), at_least_float32(loss), as_arrays(metrics)

    def _unless(self, skipped: Any, loss: Array, new: Weights, old: Weights) -> Weights:
        """The new statistics, unless their batch was bad. Random streams go on, or it might come again."""
        bad = skipped | ~jnp.isfinite(loss)
        for after, before in zip(jax.tree.leaves(new[1:]), jax.tree.leaves(old[1:]), strict=True):
            if is_trainable(after):
                bad |= jnp.any(~jnp.isfinite(after) & jnp.isfinite(before))

        def choose(after: Array, before: Array) -> Array:
            return after if is_key(after) else jnp.where(bad, before, after)

        model_state, buffers = jax.tree.map(choose, new[1:], old[1:])
        streams = {name: new.buffers[name] for name in self.skeleton.streams}
        return Weights(new.params, model_state, buffers | streams)

    def has_stale_statistics(self, carry: Carry, tx: Stage) -> bool:
        """Whether training gathers statistics at other params than those that are scored and returned."""
        if not (jax.tree.leaves(carry.model_state) or self.skeleton.has_statistics):
            return False
        return (
            jax.eval_shape(lambda c: None if c.to_evaluate(tx).params is c.params else 0, carry) is not None
        )

    def refresh(self, weights: Weights, batch: Any, key: Array, index: Any) -> Weights:
        """`weights`, with statistics that have seen one more batch."""
        loss, (_, after) = self(weights, batch, key, index)
        return self._unless(False, loss, after, weights)._replace(params=weights.params)

    def refresh_on_rows(
        self, weights: Weights, batch_of: Any, table: Any, key: Array, step: Array
    ) -> Weights:
        """All the passes of a refresh after `step` steps, on the rows that `table` lists."""

        def once(index: Array, weights: Weights) -> Weights:
            return self.refresh(weights, batch_of(rows_at(table, index)), key, index)

        return jax.lax.fori_loop(np.int32(0), refresh_passes(step), once, weights)

    def score(self, evaluate: Callable[..., Any], weights: Weights) -> Any:
        """What `evaluate` returns for the model in inference mode."""
        state = () if weights.model_state is None else (fresh(weights.model_state),)
        return evaluate(self.model(weights, inference=True), *state)


def refresh_passes(step: Any) -> Any:
    """Enough to renew all but 1% of an average of momentum 0.99, yet not far more work than the run so far."""
    return 5 * (min(step, 100) if isinstance(step, int | np.integer) else jnp.minimum(step, 100))


def as_optimizer(name: str, tx: Any) -> Stage:
    try:
        return as_stage(tx)
    except TypeError as error:
        raise TypeError(f"{name} must be an optimizer, such as gradx.adam(1e-3). {error}") from None


def real_scalar(name: str, value: Any, hint: str = "", kind: Any = jnp.floating) -> Any:
    """`value`, if it is what a loss or a score must be."""
    if not (hasattr(value, "__array__") or isinstance(value, int | float)):
        raise TypeError(f"{name} must return a scalar, but it returned {_describe(value)}.{hint}")
    value = value if isinstance(value, Array) else np.asarray(value)
    if value.shape:
        raise ValueError(
            f"{name} must return a scalar, but it returned an array of shape {value.shape}. "
            "Reduce it to one number, with jnp.mean or jnp.sum for instance."
        )
    if not jnp.issubdtype(value.dtype, kind) or jnp.iscomplexobj(value):
        raise TypeError(f"{name} must return a real floating-point scalar, but it returned {value.dtype}.")
    return value


def at_least_float32(value: Any) -> Array:
    value = jnp.asarray(value)
    return value if value.dtype == jnp.float64 else value.astype(jnp.float32)


def _named(result: Any, names: list[str]) -> dict[str, Any]:
    if len(names) == 1:
        return {names[0]: result}
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise TypeError(
            f"With these has_aux and model_state options, loss_fn must return ({', '.join(names)}), "
            f"but it returned {_describe(result)}."
        )
    return dict(zip(names, result, strict=True))


def _describe(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return (
        "one array" if hasattr(value, "dtype") else "None" if value is None else f"a {type(value).__name__}"
    )


def keep_dtype(new: Any, old: Array) -> Array:
    new = as_arrays(new)
    return new if new.dtype == old.dtype else new.astype(old.dtype)


def _like(name: str, new: Any, old: Any) -> Any:
    """`new` in the types of `old`, which it must otherwise match."""
    if jax.tree.structure(new) != jax.tree.structure(old):  # type: ignore[operator]
        raise ValueError(
            f"loss_fn returned a {name} of structure {jax.tree.structure(new)}, but was given "
            f"{jax.tree.structure(old)}. The two must match."
        )

    def convert(path: tuple, after: Any, before: Array) -> Array:
        after = as_arrays(after)
        if after.shape != before.shape or is_trainable(after) != is_trainable(before):
            raise ValueError(
                f"loss_fn turned the {name} at {leaf_name(path)!r} from "
                f"{before.dtype}{list(before.shape)} into {after.dtype}{list(after.shape)}. "
                "Start it with the shape and type that it will keep."
            )
        return keep_dtype(after, before)

    return jax.tree.map_with_path(convert, new, old)
