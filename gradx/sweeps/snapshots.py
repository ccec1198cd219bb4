"""A sweep's result as tables and notes for its folder, and back."""

import dataclasses
from typing import Any

import jax
import numpy as np

from gradx.checkpoint import tables, trees
from gradx.checkpoint.folder import CheckpointError, Snapshot
from gradx.checkpoint.tables import Tables
from gradx.checkpoint.template import Template
from gradx.drivers.loop import ENDINGS
from gradx.drivers.models import Weights
from gradx.drivers.scoring import Goal
from gradx.sweeps.dimensions import Choice, Dimension, Interval
from gradx.sweeps.reports.tables import label
from gradx.sweeps.results import Winner, changes_of
from gradx.sweeps.seeds import Folds, Seeds
from gradx.sweeps.spaces import Part, Space
from gradx.sweeps.strategies import Copy
from gradx.sweeps.sweep_result import SweepResult

_ARRAYS = (
    *(
        "scores",
        "diverged",
        "steps",
        "best_steps",
        "curves",
        "curve_steps",
        "evaluations",
        "evaluation_steps",
    ),
    *("sampling_rate", "_round_scores", "_round_steps"),
)
_BY_NAME = "metrics", "history"


def as_tables(result: SweepResult) -> Tables:
    """All of a result that grows with the study. What is no array is JSON, which mostly changes at its end."""
    found = {name: array for name in _ARRAYS if (array := getattr(result, name)) is not None}
    found["status"] = np.select([result.status == one for one in ENDINGS], range(len(ENDINGS))).astype(
        np.int8
    )
    for field in _BY_NAME:
        found |= {f"{field}/{name}": array for name, array in getattr(result, field).items()}
    columns: list[np.ndarray] = []

    def column(values: np.ndarray) -> Any:
        if values.dtype == object:
            return list(map(_to_json, values))
        columns.append(values)
        return len(columns) - 1

    def dimension(one: Any) -> Any:
        if isinstance(one, Interval):
            return dataclasses.asdict(one)
        return {"values": column(one.values), "integers": sorted(one.integers)}

    def space(one: Space) -> Any:
        return {"columns": {name: column(one[name]) for name in one.names}, "part_of": column(one.part_of)}

    texts = {
        "parts": [
            {name: dimension(one) for name, one in part.dimensions.items()} for part in result.space.parts
        ],
        "space": space(result.space),
        "ended": space(result._ended) if result.lineage else None,
        "lineage": _to_json([list(copy) for copy in result.lineage]),
        "invalid": list(result.invalid.items()),
    }
    if result.errors:
        texts["errors"] = [[*trial, text] for trial, text in result.errors.items()]
    found |= {name: trees.as_bytes(text) for name, text in texts.items()}
    found |= {f"columns/{number}": values for number, values in enumerate(columns)}
    return {f"result/{name}": table for name, table in found.items()}


def as_tree(result: SweepResult, weights: Weights | None) -> dict[str, Any]:
    """The rest of it. `weights` are the winner's."""
    seeds, winner = result._seeds, None
    if result.has_winner:
        best = result.best
        winner = {"index": best.index, "score": best.score, "seed": best.seed, "since": best.schedule[-1][0]}
    notes = {
        "winner": winner,
        "seeds": [seeds.count, seeds.folds, seeds.fold_weights],
        "rows": result._folds and result._folds.rows,
        "finished": result.finished,
        "unit": result.unit,
        "goal": vars(result.goal),
        "is a search": result._is_search,
    }
    return {"notes": notes, "key": seeds.wrap(seeds.words[0]), "weights": weights and weights._asdict()}


def as_result(snapshot: Snapshot, template: Template) -> SweepResult:
    if (tree := snapshot.tree["result"]) is None:
        raise CheckpointError(
            "This folder of a sweep is older than format 3, and holds only a digest of its space. Make the call of "
            "sweep that wrote it once more: that trains nothing again, and adds what load needs."
        )
    notes, saved = tree["notes"], tables.under("result", tables.replayed(snapshot.records))

    def column(stored: Any) -> np.ndarray:
        if isinstance(stored, int):
            return saved[f"columns/{stored}"]
        return np.fromiter(map(_from_json, stored), object, len(stored))

    def dimension(stored: dict[str, Any]) -> Dimension:
        return (
            Choice(column(stored["values"]), stored["integers"]) if "values" in stored else Interval(**stored)
        )

    def space_in(stored: dict[str, Any]) -> Space:
        columns = {name: column(one) for name, one in stored["columns"].items()}
        return Space(columns, parts, column(stored["part_of"]))

    texts = {
        name: trees.from_bytes(saved[name]) for name in ("parts", "space", "ended", "lineage", "invalid")
    }
    parts = [Part({name: dimension(one) for name, one in part.items()}) for part in texts["parts"]]
    space, ended = space_in(texts["space"]), space_in(texts["ended"] or texts["space"])
    lineage, winner = tuple(map(Copy._make, _from_json(texts["lineage"]))), None
    if best := notes["winner"]:
        schedule = changes_of(space, lineage, best["index"], best["since"] + 1)
        values, weights = schedule[-1][1], tree["weights"]
        params = template.model(weights, inference=True, hint=f" The winner has {values}.")
        model_state = template.model_state(weights)
        winner = Winner(best["index"], values, best["score"], best["seed"], params, model_state, schedule)
    errors = trees.from_bytes(saved["errors"]) if "errors" in saved else []
    seeds = Seeds(tree["key"], *notes["seeds"])
    arrays: dict[str, Any] = {name: saved.get(name) for name in _ARRAYS}
    arrays |= {field: tables.under(field, saved) for field in _BY_NAME}
    return SweepResult(
        **arrays,
        status=np.array(ENDINGS)[saved["status"]],
        space=space,
        hyperparams=ended.columns,
        lineage=lineage,
        finished=notes["finished"],
        invalid=dict(texts["invalid"]),
        errors={(point, seed): text for point, seed, text in errors},
        from_folder=0,
        unit=notes["unit"],
        goal=Goal(**notes["goal"]),
        _ended=ended,
        _seeds=seeds,
        _folds=Folds(seeds.folds, notes["rows"]) if seeds.folds else None,
        _winner=winner,
        _is_search=notes["is a search"],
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
