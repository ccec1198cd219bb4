"""What tells one sweep from another, between processes and in a checkpoint."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gradx.drivers import cache, descriptions
from gradx.drivers.fingerprints import of_function, quickly
from gradx.drivers.leaves import digest
from gradx.drivers.models import Weights
from gradx.drivers.objective import Objective
from gradx.drivers.tracing import trace
from gradx.sweeps.dimensions import Interval
from gradx.sweeps.spaces import Space
from gradx.sweeps.strategies import Strategy
from gradx.sweeps.structures import Structure
from gradx.sweeps.study import Study, TracedTrial


def outline(study: Study, space: Space, strategy: Strategy) -> dict[str, Any]:
    """The part of the description that is quick to make."""
    return {
        "steps": study.steps,
        "batch_size": study.batch_size,
        "seeds": len(study.seeds),
        "key": study.seeds.words[0].tolist(),
        "strategy": {"name": type(strategy).__name__, **dataclasses.asdict(strategy)},
        "space": [f"{name}: {_digest(space, name)}" for name in space.names],
    }


def describe(
    study: Study, space: Space, strategy: Strategy, structures: Sequence[Structure[TracedTrial]]
) -> dict[str, Any]:
    parts = [_describe_structure(study, space, structure) for structure in structures]
    return {
        **outline(study, space, strategy),
        "data": descriptions.of_dataset(study.dataset),
        **{name: [part[name] for part in parts] for name in parts[0]},
    }


def _describe_structure(study: Study, space: Space, structure: Structure[TracedTrial]) -> dict[str, Any]:
    trial, words = structure.traced, study.seeds.words[0]
    key, ends = study.seeds.wrap(words), np.unique(structure.points[[0, len(structure.points) // 2, -1]])
    points = [{name: space[point][name] for name in trial.values} for point in ends]

    def first_weights(values: Any, words: Any) -> Any:
        return jax.tree.leaves(trial.first_weights(values, words)[0])

    def objective(values: Any) -> Objective:
        return trial.objective(values, packed=False)

    def measure(values: Any, weights: Weights, batch: Any, key: Any) -> Any:
        return trial.measure(objective(values), values, weights, batch, key)

    start = cache.compiled(trace(first_weights, points[0], words), **quickly(trial.carry.params))
    like = jax.eval_shape(
        lambda weights: weights._replace(params=trial.packing.unpack(weights.params)), trial.carry.weights
    )
    first = jax.tree.unflatten(jax.tree.structure(like), start(points[0], words))
    near = descriptions.at_two_points(first)
    batch = study.dataset.take(slice(trial.batch_size))
    inputs = [
        (values, near[min(number, 1)], batch, key) for number, values in enumerate([points[0], *points])
    ]
    return {
        "init_fn": of_function(first_weights, [(values, words) for values in points]),
        "loss_fn": descriptions.of_loss(objective, inputs),
        "evaluate": study.evaluate and of_function(measure, inputs),
        "the optimizer": descriptions.of_optimizer(
            trial.optimizer, points, first.params, study.optimizer_at(space[ends[0]])
        ),
        "the shapes of the params and state": trial.layout.describe(),
    }


def _digest(space: Space, name: str) -> str:
    column, dimension = space[name], space.dimensions[name]
    if column.dtype == object:
        # A function's repr holds its address, which differs from one process to the next.
        data = re.sub(
            r" at 0x[0-9a-fA-F]+", "", repr([getattr(value, "__name__", value) for value in column])
        ).encode()
    else:
        # In single precision, because another machine's exp may differ in the last bit of a double.
        data = (column.astype(np.float32) if column.dtype.kind == "f" else column).tobytes()
    bounds = repr(dataclasses.astuple(dimension)) if isinstance(dimension, Interval) else ""
    return digest(data + bounds.encode())
