"""What tells one sweep from another, between processes and in a checkpoint."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gradx.drivers import cache, descriptions
from gradx.drivers.fingerprints import displaced, of_function, quickly
from gradx.drivers.leaves import digest
from gradx.drivers.models import Weights
from gradx.drivers.objective import Objective, at_least_float32
from gradx.drivers.scoring import Goal
from gradx.drivers.sketches import sketch
from gradx.drivers.tracing import trace
from gradx.sweeps.dimensions import Dimension, Interval, identity
from gradx.sweeps.roster import Roster
from gradx.sweeps.spaces import Space
from gradx.sweeps.strategies import Round, Strategy
from gradx.sweeps.structures import INVALID
from gradx.sweeps.study import Study
from gradx.sweeps.traced_trial import TracedTrial

LAYOUTS = "the shapes of the params and state"
# What a study had for the options that came with format 3.
LATER_OPTIONS = {"counting in epochs": False, "validation": None, **vars(Goal())}
_NUMBERS = {"int": int, "float": float}


def outline(study: Study, space: Space, strategy: Strategy) -> dict[str, Any]:
    """The part of the description that is quick to make."""
    return {
        "steps": study.steps,
        "counting in epochs": study.counts_epochs,
        **vars(study.goal),
        "batch_size": study.batch_size,
        "seeds": study.seeds.count,
        "folds": study.seeds.folds,
        "key": list(study.seeds.key_words(0)),
        "strategy": describe_strategy(strategy),
        "space": [describe_column(name, space[name], one) for name, one in space.dimensions.items()],
        "searches": [part.search.describe() for part in space.parts if part.search],
    }


def describe_strategy(strategy: Strategy) -> dict[str, Any]:
    return {"name": type(strategy).__name__, **dataclasses.asdict(strategy)}


def identities(space: Space, points: np.ndarray) -> list[int]:
    """For each point, 64 bits that stand for its names and values."""
    texts = (
        repr(sorted((name, identity(value)) for name, value in space[point].items())) for point in points
    )
    return [int(digest(text), 16) for text in texts]


class Description:
    """A study's description. Each structure is described at a few of its points, which its probe lists."""

    def __init__(self, roster: Roster, strategy: Strategy) -> None:
        self._roster, self._outline = roster, outline(roster.study, roster.space, strategy)
        self._probes, self._parts = dict[int, list[int]](), dict[int, dict[str, Any]]()
        self._data: Any = None

    def whole(self, rounds: Sequence[Round]) -> dict[str, Any]:
        return {**self._outline, "rounds": [list(one) for one in rounds], **self._of_structures()}

    def as_saved(self, saved: dict[str, Any], moved: dict[int, int], may_grow: bool) -> dict[str, Any]:
        """The data, and today's functions at the `saved` probes, whose points have `moved` to other rows."""
        if not (moved and may_grow):
            return self._of_structures()
        try:
            return self._joined([self._at_probe(probe, moved) for probe in saved["structures"]])
        except INVALID:
            return {"structures": []}

    def _of_structures(self) -> dict[str, Any]:
        numbers = range(len(self._roster.structures))
        return self._joined(list(map(self._part, numbers))) | {"structures": list(map(self._probe, numbers))}

    def _joined(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        study = self._roster.study
        self._data = self._data or {
            "data": descriptions.of_dataset(study.dataset),
            "validation": study.validation and descriptions.of_dataset(study.validation),
        }
        return {**self._data, **{name: [part[name] for part in parts] for name in parts[0]}}

    def _rows(self, number: int) -> list[int]:
        points = self._roster.structures[number].points
        return self._probes.setdefault(number, np.unique(points[[0, len(points) // 2, -1]]).tolist())

    def _probe(self, number: int) -> dict[str, Any]:
        structure = self._roster.structures[number]
        types = {
            name: type(value).__name__ for name, value in self._roster.space[structure.points[0]].items()
        }
        return {"points": self._rows(number), "traced": sorted(structure.traced_names), "types": types}

    def _part(self, number: int) -> dict[str, Any]:
        if number not in self._parts:
            points = [self._roster.space[row] for row in self._rows(number)]
            self._parts[number] = _describe_trial(self._roster.structures[number].traced, points)
        return self._parts[number]

    def _at_probe(self, probe: dict[str, Any], moved: dict[int, int]) -> dict[str, Any]:
        roster, rows = self._roster, [moved[point] for point in probe["points"]]
        number = int(roster.structure_of[rows[0]])
        if number >= 0 and number not in self._parts and (roster.structure_of[rows] == number).all():
            self._probes[number] = rows
            if self._probe(number) == probe | {"points": rows}:
                return self._part(number)
        # More values may have turned a constant into a traced number, or a column of integers into one of floats.
        points = [
            {
                name: _NUMBERS.get(probe["types"][name], lambda x: x)(value)
                for name, value in roster.space[row].items()
            }
            for row in rows
        ]
        static = {name: value for name, value in points[0].items() if name not in probe["traced"]}
        shapes = jax.eval_shape(lambda values: values, {name: points[0][name] for name in probe["traced"]})
        return _describe_trial(TracedTrial(roster.study, static, shapes), points)


def _describe_trial(trial: TracedTrial, whole_points: list[dict[str, Any]]) -> dict[str, Any]:
    study, words = trial.study, trial.study.seeds.words[0]
    key, points = (
        study.seeds.wrap(words),
        [{name: point[name] for name in trial.values} for point in whole_points],
    )

    def first_weights(values: Any, words: Any) -> Any:
        return jax.tree.leaves(trial.first_weights(values, words)[0])

    def objective(values: Any) -> Objective:
        return trial.objective(values, packed=False)

    def measure(values: Any, weights: Weights, batch: Any, key: Any) -> Any:
        return jax.tree.map(at_least_float32, trial.measure(objective(values), values, weights, batch, key))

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
        "evaluate": study.evaluate
        and (_of_host_evaluate(trial, near) if trial.evaluates_on_host else of_function(measure, inputs)),
        "the optimizer": descriptions.of_optimizer(
            trial.optimizer, points, first.params, study.optimizer_at(whole_points[0])
        ),
        LAYOUTS: trial.layout.describe(),
    }


def _of_host_evaluate(trial: TracedTrial, weights: list[Weights]) -> list[Any]:
    """It is known by its results. One that draws random numbers or keeps a state cannot be compared."""

    def results(relative: float) -> np.ndarray:
        moved = (one._replace(params=jax.device_put(displaced(one.params, relative))) for one in weights)
        return np.array([jax.tree.leaves(trial.on_host(one, 0)) for one in moved])

    first = results(0)
    is_steady = np.array_equal(first, results(0), equal_nan=True)
    return [{"results": sketch(first, 1e-4, results(1e-5))} if is_steady else {}]


def describe_column(name: str, column: np.ndarray, dimension: Dimension) -> str:
    if column.dtype == object:
        # A function's repr holds its address, which differs from one process to the next.
        data = re.sub(
            r" at 0x[0-9a-fA-F]+", "", repr([getattr(value, "__name__", value) for value in column])
        ).encode()
    else:
        # In single precision, because another machine's exp may differ in the last bit of a double.
        data = (column.astype(np.float32) if column.dtype.kind == "f" else column).tobytes()
    bounds = repr(dataclasses.astuple(dimension)) if isinstance(dimension, Interval) else ""
    return f"{name}: {digest(data + bounds.encode())}"
