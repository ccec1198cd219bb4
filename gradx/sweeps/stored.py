"""A sweep's result as the arrays of a snapshot, and back. The books beside them are what a sweep resumes from."""

import dataclasses
from typing import Any

import jax
import numpy as np

from gradx.drivers import outlines
from gradx.drivers.examples import Example
from gradx.drivers.folder import CheckpointError
from gradx.drivers.models import Weights
from gradx.drivers.scoring import Goal
from gradx.sweeps.dimensions import Choice, Dimension, Interval
from gradx.sweeps.reports.tables import label
from gradx.sweeps.results import SweepResult
from gradx.sweeps.spaces import Part, Space
from gradx.sweeps.standings import Winner
from gradx.sweeps.strategies import Copy
from gradx.sweeps.study import Folds, Seeds

_TABLES = "scores", "metrics", "diverged", "steps", "curves", "curve_steps", "evaluations", "evaluation_steps"


def as_arrays(result: SweepResult, weights: Weights | None) -> dict[str, np.ndarray]:
    """`weights` are the winner's."""
    columns: list[np.ndarray] = []

    def column(values: np.ndarray) -> Any:
        if values.dtype == object:
            return list(map(_to_json, values))
        columns.append(values)
        return len(columns) - 1

    def dimension(one: Any) -> Any:
        return dataclasses.asdict(one) if isinstance(one, Interval) else column(one.values)

    def space(one: Space) -> Any:
        return {"columns": {name: column(one[name]) for name in one.names}, "part_of": column(one.part_of)}

    best, seeds = result.best if result.has_winner else None, result._seeds
    notes = {
        "space": space(result.space),
        "ended": space(result._ended) if result.lineage else None,
        "parts": [
            {name: dimension(one) for name, one in part.dimensions.items()} for part in result.space.parts
        ],
        "lineage": _to_json([list(copy) for copy in result.lineage]),
        "invalid": list(result.invalid.items()),
        "winner": best and _to_json([best.index, best.hyperparams, best.score, best.seed, best.schedule]),
        "seeds": [seeds.count, seeds.folds],
        "rows": result._folds and result._folds.rows,
        "finished": result.finished,
        "unit": result.unit,
        "goal": vars(result.goal),
    }
    tree = {name: getattr(result, name) for name in _TABLES} | {
        "columns": columns,
        "estimates": result._estimates,
    }
    tree |= {"key": seeds.wrap(seeds.words[0]), "weights": weights and weights._asdict()}
    return outlines.to_arrays(tree, **notes)


def as_result(arrays: dict[str, np.ndarray], example: Example) -> SweepResult:
    if (notes := outlines.notes_in(arrays)) is None:
        raise CheckpointError(
            "This folder of a sweep is older than format 3, and holds only a digest of its space. Make the call of "
            "sweep that wrote it once more: that trains nothing again, and adds what load needs."
        )
    tree = outlines.from_arrays(arrays, example.weights)

    def column(stored: Any) -> np.ndarray:
        is_array = isinstance(stored, int)
        return (
            tree["columns"][stored] if is_array else np.fromiter(map(_from_json, stored), object, len(stored))
        )

    def dimension(stored: Any) -> Dimension:
        return Interval(**stored) if isinstance(stored, dict) else Choice(column(stored))

    def space(stored: Any) -> Space:
        parts = [Part({name: dimension(one) for name, one in part.items()}) for part in notes["parts"]]
        return Space(
            {name: column(one) for name, one in stored["columns"].items()}, parts, column(stored["part_of"])
        )

    winner = None
    if notes["winner"]:
        *standing, schedule = _from_json(notes["winner"])
        params = example.model(tree["weights"], inference=True, hint=f" The winner has {standing[1]}.")
        winner = Winner(*standing, params, example.model_state(tree["weights"]), schedule)  # type: ignore[call-arg]
    seeds, ended = Seeds(tree["key"], *notes["seeds"]), space(notes["ended"] or notes["space"])
    return SweepResult(
        **{name: tree[name] for name in _TABLES},
        space=space(notes["space"]),
        hyperparams=ended.columns,
        lineage=tuple(map(Copy._make, _from_json(notes["lineage"]))),
        finished=notes["finished"],
        invalid=dict(notes["invalid"]),
        unit=notes["unit"],
        goal=Goal(**notes["goal"]),
        _ended=ended,
        _seeds=seeds,
        _folds=seeds.folds and Folds(seeds.folds, notes["rows"]),  # type: ignore[arg-type]
        _winner=winner,
        _estimates=tree["estimates"],
    )


def _to_json(value: Any) -> Any:
    """A value of the space. A function, or any other object that is not data, is kept as its label."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        plain = _to_json(value.tolist())
        return {"array": plain} if value.ndim else plain
    if type(value) is list:
        return list(map(_to_json, value))
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if type(value) in (tuple, dict):
        return {type(value).__name__: _to_json(list(value.items() if isinstance(value, dict) else value))}
    return value if type(value) in (bool, int, float, str, type(None)) else label(value)


def _from_json(stored: Any) -> Any:
    if isinstance(stored, list):
        return list(map(_from_json, stored))
    if not isinstance(stored, dict):
        return stored
    ((kind, members),) = stored.items()
    makers: dict[str, Any] = {
        "array": np.array,
        "tuple": tuple,
        "dict": dict,
        "complex": lambda xy: complex(*xy),
    }
    return makers[kind](_from_json(members))
