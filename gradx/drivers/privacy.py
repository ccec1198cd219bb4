"""A step of DP-SGD: a Poisson sample, a gradient for each of its rows, and noise that no other run has.

The key in the optimizer's state is mixed with a run's *entropy* for the length of each step. So the state, and any
checkpoint of it, never holds the key that the noise and the samples came from.
"""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import Stage
from gradx.core.context import Withheld
from gradx.core.ranges import is_staged, is_traced
from gradx.drivers.data import rows_in
from gradx.drivers.leaves import is_key
from gradx.drivers.loop import History, TrainState
from gradx.drivers.models import Weights
from gradx.rules.privacy import DifferentiallyPrivateAggregateState, differentially_private_aggregate

PER_EXAMPLE = "per_example_grads"
ENTROPY = jax.ShapeDtypeStruct((2,), np.uint32)
_SAMPLING_STREAM = 0x5A3B_1E00
# A sample is padded to one size. This is the chance, at each step, that it is larger and gets cut.
_CHANCE_OF_OVERFLOW = 1e-15
_NOT_PRIVATE = Withheld("Under DP-SGD no stage may read the loss or its gradient, which have no noise.")


def has_secret_key(tx: Stage) -> bool:
    stages = tx.pipeline.descendants()
    return any(isinstance(stage, differentially_private_aggregate) and stage.key is None for stage in stages)


def entropy_for(problem: Any) -> Any:
    """A run's entropy: secret, or else what its key gives. The default key gives zero, and so changes no noise."""
    if has_secret_key(problem.tx):
        return _from_the_system()
    own, default = (
        jax.random.bits(key, ENTROPY.shape, ENTROPY.dtype) for key in (problem.key, jax.random.key(0))
    )
    return own ^ default


def secret_entropy(inputs: Any = ()) -> Any:
    """Entropy from the operating system. Under a transformation, each call and each lane of `inputs` draws anew."""
    if not (is_staged() or is_traced(inputs)):
        return _from_the_system()
    from jax.experimental import io_callback

    # `vmap` makes a call for each lane only if the callback has an argument that it maps.
    traced = [leaf for leaf in jax.tree.leaves(inputs) if is_traced(leaf)]
    samples = [jnp.ravel(jax.random.key_data(leaf) if is_key(leaf) else leaf)[:1] for leaf in traced]
    return io_callback(_from_the_system, ENTROPY, *jax.lax.stop_gradient(samples))


def _from_the_system(*_: Any) -> np.ndarray:
    return np.frombuffer(os.urandom(ENTROPY.size * ENTROPY.dtype.itemsize), ENTROPY.dtype)


def step_on_a_sample(problem: Any, state: TrainState) -> tuple[TrainState, History]:
    """A step on rows that each joined the batch by their own coin, as accountants assume."""
    (holder,) = filter(_holds_key, jax.tree.leaves(_mixed(state, problem).opt_state, is_leaf=_holds_key))
    key = jax.random.fold_in(holder.rng_key, _SAMPLING_STREAM)
    rows, is_present = poisson_sample(key, problem.rows, problem.batch_size)
    return step(problem, state, problem.read_batch(problem.data, rows), is_present)


def poisson_sample(key: Array, rows: int, expected: int) -> tuple[Array, Array]:
    """Some rows in rising order, padded to a fixed number, and which of them are no padding."""
    if expected == rows:
        return jnp.arange(rows), jnp.ones(rows, bool)
    # Bernstein's inequality bounds the size.
    rarity = -math.log(_CHANCE_OF_OVERFLOW)
    size = min(rows, math.ceil(expected + rarity / 3 + math.sqrt(rarity**2 / 9 + 2 * rarity * expected)))
    # The gaps between chosen rows are geometric, so drawing them costs the batch's size and not the data's.
    uniform = jax.random.bits(key, (size,), jnp.uint32).astype(jnp.float32) / 2.0**32
    gaps = jnp.log1p(-uniform) / math.log1p(-expected / rows)
    chosen = jnp.cumsum(jnp.minimum(gaps, rows).astype(jnp.uint32) + 1) - 1
    is_present = chosen < rows
    return jnp.where(is_present, chosen, 0).astype(jnp.int32), is_present


def step(problem: Any, state: TrainState, batch: Any, is_present: Any = None) -> tuple[TrainState, History]:
    """`Problem.step` under DP-SGD. The loss and metrics are means over the rows on which the loss is finite."""
    (losses, metrics), buffers, grads = _gradient_of_each(problem, state, batch)
    extra = dict.fromkeys(("value", "grad", "value_fn"), _NOT_PRIVATE) | {"check_every": problem.check_every}
    counts = jnp.isfinite(losses)
    if is_present is not None:
        counts &= is_present
        extra["expected_batch_size"] = problem.batch_size

    def mean(values: Array) -> Array:
        return jnp.mean(values, axis=0, where=_by_row(counts, values))

    def unless_absent(grad: Array) -> Array:
        return grad if grad.dtype == jax.dtypes.float0 else jnp.where(_by_row(counts, grad), grad, 0)

    record = History(mean(losses), jax.tree.map(mean, metrics), {})
    extra = {name: value for name, value in extra.items() if name in problem.tx.needs}
    after = Weights(None, state.weights.model_state, buffers)
    moved, record = problem.update(
        _mixed(state, problem), record, after, jax.tree.map(unless_absent, grads), extra
    )
    return _mixed(moved, problem), record


def _gradient_of_each(problem: Any, state: TrainState, batch: Any) -> tuple[Any, dict[str, Any], Any]:
    """The loss and metrics of each row alone, with random numbers of its own; the next buffers; the gradients."""
    if problem.batch_weight is not None:
        raise ValueError("Under DP-SGD every example weighs the same. Leave out batch_weight.")
    if (rows := rows_in(batch)) is None or not all(leaf.ndim for leaf in jax.tree.leaves(batch)):
        raise ValueError("DP-SGD needs data whose arrays all have one first axis of examples.")
    weights, streams = state.weights, problem.skeleton.streams

    def of_one(number: Any, row: Any) -> Any:
        buffers, key = jax.tree.map(lambda leaf: _folded(leaf, number), (weights.buffers, problem.key))
        own = state._replace(weights=weights._replace(buffers=buffers))
        batch = jax.tree.map(lambda leaf: leaf[None], row)
        (loss, (metrics, after)), grads = problem.but(key=key).gradient(own, batch)
        return (loss, metrics), {name: after.buffers[name] for name in streams}, grads

    jax.eval_shape(lambda: _require_no_statistics(problem, state, jax.tree.map(lambda x: x[:1], batch)))
    results, advanced, grads = jax.vmap(of_one)(np.arange(rows, dtype=np.int32), batch)
    counters = {name: leaf[0] for name, leaf in advanced.items() if not is_key(leaf)}
    return results, weights.buffers | counters, grads


def _require_no_statistics(problem: Any, state: TrainState, batch: Any) -> None:
    """A constant that a model holds is no statistic. One that a call changes is."""
    weights = state.weights
    changed = []
    if problem.skeleton.has_statistics:
        after = problem.loss(weights, batch, state.step)[1][1]
        changed = [name for name, leaf in after.buffers.items() if leaf is not weights.buffers[name]]
    if jax.tree.leaves(weights.model_state) or set(changed) - problem.skeleton.streams:
        raise ValueError(
            "DP-SGD cannot train a model with statistics or a model_state, which would record the data "
            "without noise. Use layer or group normalisation in place of batch normalisation."
        )


def _folded(leaf: Array, number: Array) -> Array:
    """Stacked layers hold an array of keys."""
    if not is_key(leaf):
        return leaf
    return jax.vmap(jax.random.fold_in, (0, None))(leaf.ravel(), number).reshape(leaf.shape)


def _by_row(mask: Array, like: Array) -> Array:
    return jnp.expand_dims(mask, range(1, like.ndim))


def _holds_key(node: Any) -> bool:
    return isinstance(node, DifferentiallyPrivateAggregateState)


def _mixed(state: TrainState, problem: Any) -> TrainState:
    """The state with the entropy mixed into its key, or out of it again."""

    def mix(node: Any) -> Any:
        if not _holds_key(node):
            return node
        return node._replace(rng_key=node.rng_key ^ jnp.resize(problem.noise_entropy, node.rng_key.shape))

    return state._replace(opt_state=jax.tree.map(mix, state.opt_state, is_leaf=_holds_key))
