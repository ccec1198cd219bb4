"""The parts of a study's description that `fit` and `sweep` share. Changing an input here changes the format."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import Stage, eval_params, hyperparams, precision
from gradx.core.module import rebuilt
from gradx.drivers.data import Dataset
from gradx.drivers.fingerprints import displaced, of_arrays, of_function
from gradx.drivers.leaves import Flat, as_arrays, is_trainable
from gradx.drivers.models import Weights
from gradx.drivers.objective import PER_EXAMPLE, Objective, keep_dtype
from gradx.rules.privacy import differentially_private_aggregate

_WARM_STEPS = 24
# After its first steps an optimizer's clocks jump ahead, which shows the later parts of its schedules.
_CLOCK = np.concatenate([np.arange(_WARM_STEPS), np.geomspace(32, 2**21, 24).round()]).astype(np.int32)
_GRADIENT_SIZES = np.resize(np.array([1, 1e-3, 1e-7, 30, 1], np.float32), len(_CLOCK))
_PARAM_SIZE = 100  # So that a small weight decay shows beside the rest of a step.
_MOST_ENTRIES, _SHORT_SIDE = 2**17, 16


def at_two_points(weights: Weights) -> list[Weights]:
    """The first weights and others nearby, since zeros may hide a part of a function."""
    return [weights, weights._replace(params=displaced(weights.params, relative=0.3, absolute=0.03))]


def of_dataset(dataset: Dataset) -> list[Any]:
    return [Flat(dataset.arrays).names, *of_arrays(dataset.arrays)]


def of_loss(objective_at: Callable[[Any], Objective], inputs: Sequence[tuple[Any, Weights, Any, Any]]) -> Any:
    """The value, gradient and other results of a loss. Each input is (swept values, weights, batch, key)."""

    def loss(values: Any, weights: Weights, batch: Any, key: Any) -> Any:
        def at(params: Any) -> Any:
            return objective_at(values)(weights._replace(params=params), batch, key, np.int32(0))

        (value, (metrics, after)), grads = jax.value_and_grad(at, has_aux=True, allow_int=True)(
            weights.params
        )
        return value, list(filter(is_trainable, jax.tree.leaves(grads))), metrics, after

    return of_function(loss, inputs)


def of_optimizer(optimizer_at: Callable[[Any], Stage], points: Sequence[Any], params: Any, tx: Stage) -> Any:
    """How `optimizer_at(values)` answers a fixed series of gradients. `tx` is the first point's optimizer."""

    def example(side: float) -> Any:
        def zeros(leaf: Any) -> Any:
            if not is_trainable(leaf):
                return leaf
            return np.zeros([min(length, side) for length in leaf.shape], precision.wide(leaf.dtype))

        return jax.tree.map(zeros, params)

    def answers(values: Any, point: Any) -> Any:
        return _answers(rebuilt(optimizer_at(values), _without_secrets), point)

    def described(side: float, like: Any = None) -> Any:
        point = displaced(example(side), absolute=1.0)
        return of_function(answers, [(values, point) for values in points], like)

    named = {name: jax.tree.leaves(value) for name, value in hyperparams(tx, None).items()}
    numbers = {name: [np.asarray(leaf).tolist() for leaf in leaves] for name, leaves in named.items()}
    if sum(leaf.size for leaf in jax.tree.leaves(params)) > _MOST_ENTRIES:
        # An optimizer that holds arrays shaped like the params cannot run on smaller ones.
        with contextlib.suppress(TypeError, ValueError):
            return {"values": numbers, "steps": described(_SHORT_SIDE, (points[0], example(math.inf)))}
    return {"values": numbers, "steps": described(math.inf)}


def _without_secrets(stage: Any) -> Any:
    """A key that is drawn anew at each `init` is no part of a study. The saved state has the one in use."""
    is_secret = isinstance(stage, differentially_private_aggregate) and stage.key is None
    return stage.unchecked(key=np.int32(0)) if is_secret else stage


def _answers(tx: Stage, point: Any) -> tuple[jax.Array, jax.Array]:
    """For each leaf and step, the update's mean size and its mean product with the params."""

    def each(function: Callable[..., Any], *trees: Any) -> Any:
        return jax.tree.map(lambda x, *rest: function(x, *rest) if is_trainable(x) else x, *trees)

    def summary(tree: Any) -> jax.Array:
        structure: Any = jax.tree.structure(point)
        rows = zip(jax.tree.leaves(point), structure.flatten_up_to(tree), strict=True)
        pairs = [(x, leaf) for x, leaf in rows if is_trainable(x) and x.size]
        return jnp.stack([mean for x, leaf in pairs for mean in (abs(leaf).mean(), (x * leaf).real.mean())])

    def step(state: Any, when: Any) -> tuple[Any, jax.Array]:
        number, clock, size = when

        def wound(slot: Any) -> Any:
            is_clock = slot.dtype == jnp.int32 and not slot.ndim
            return jnp.where(number < _WARM_STEPS, slot, clock) if is_clock else slot

        def value_fn(moved: Any) -> jax.Array:
            gaps = each(lambda x, start, slope: x - start + slope, moved, params, slopes)
            return (
                sum(jnp.sum(abs(gap) ** 2) for gap in jax.tree.leaves(gaps) if is_trainable(gap)) * size / 2
            )

        slopes = each(lambda x: jnp.cos(x * (3 + number % 7) + number), point)
        grads = each(lambda slope: size * slope, slopes)
        extra = {"value": value_fn(params), "grad": grads, "value_fn": value_fn}
        extra = {name: value for name, value in extra.items() if name in tx.needs}
        if PER_EXAMPLE in tx.needs:
            grads = each(lambda grad: grad[None], grads)
        updates, new = tx.update(grads, jax.tree.map(wound, state), params, **extra)
        return jax.tree.map(keep_dtype, new, state), summary(updates)

    with jax.numpy_dtype_promotion("standard"):
        params = each(lambda x: _PARAM_SIZE * x, point)
        first = as_arrays(tx.init(params))
        last, answers = jax.lax.scan(
            step, first, (np.arange(len(_CLOCK), dtype=np.int32), _CLOCK, _GRADIENT_SIZES)
        )
        return answers.T, summary(each(jnp.subtract, eval_params(tx, last, params), params))
