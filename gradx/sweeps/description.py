"""What tells one sweep from another, between processes and in a checkpoint."""

import dataclasses
import hashlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradx.sweeps.dimensions import Interval
from gradx.sweeps.spaces import Space
from gradx.sweeps.strategies import Strategy
from gradx.sweeps.structures import Structure
from gradx.sweeps.study import Study, TracedTrial
from gradx.training import identity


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
        "data": identity.digest_of_arrays(study.dataset.arrays),
        "the number of structures": len(structures),
        **{name: {str(number): part[name] for number, part in enumerate(parts)} for name in parts[0]},
    }


def _describe_structure(study: Study, space: Space, structure: Structure[TracedTrial]) -> dict[str, Any]:
    trial, words = structure.traced, study.seeds.shape
    weights = trial.carry.params, trial.carry.model_state

    def loss(weights: Any, values: Any, batch: Any, words: Any) -> Any:
        return trial.objective(values)(weights[0], batch, study.seeds.wrap(words), 0, weights[1])

    return {
        "init_fn": identity.digest_of_function(trial.initialise, trial.values, words),
        "loss_fn": identity.digest_of_function(loss, weights, trial.values, trial.batch, words),
        "evaluate": identity.digest_of_function(
            trial.measure, weights, trial.values, trial.scoring_batch, words
        ),
        "the optimizer": identity.portrait_of_optimizer(
            study.optimizer_at(space[structure.points[0]]), weights[0]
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
    return hashlib.sha256(data + bounds.encode()).hexdigest()[:16]
