"""Formats 1 and 3, converted as they are read. Only `folder.py` knows of this file.

Their descriptions of a function cannot be made again. So its numbers are compared where they were kept, and it counts
as unproven, which has the study's first steps taken again.
"""

import ast
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.checkpoint import files, identity, rows, tables, trees
from gradx.core import Stage, hyperparams, precision
from gradx.core.extras import require
from gradx.drivers.leaves import as_arrays, digest, host_array, is_trainable
from gradx.drivers.loop import DIVERGED, FINISHED, INTERRUPTED, STOPPED_EARLY
from gradx.drivers.models import Skeleton, Weights
from gradx.drivers.problem import Problem

VERSIONS = 1, 3
# The key under which a converted study keeps its description as it was written.
_AS_WRITTEN = "as written"
_WEIGHTS = "params", "model_state", "buffers"
# What every study had for the options that came later.
_LATER_OPTIONS: dict[str, Any] = {
    "monitor": None,
    "maximize": False,
    "has_step": False,
    "evaluate_at": [],
    "folds": None,
    "counting in epochs": False,
}
_SAME_IN_FIT = "key", "batch_size", "the first step", "evaluate_every", "patience"
_SAME_IN_SWEEP = "key", "batch_size", "steps", "seeds", "strategy", "space"
_LAYOUTS = "the shapes of the params and state"
_SHORT_AXIS = 10

Arrays = dict[str, np.ndarray]


# The manifest


def manifest(old: dict[str, Any]) -> dict[str, Any]:
    """The manifest in today's terms. Its snapshots' entries stay as they are, and have no "history"."""
    written = old["study"] | {"version": old["version"]}
    study = {name: written.get(name, default) for name, default in _LATER_OPTIONS.items()}
    study |= _fit_study(written) if old["kind"] == "fit" else _sweep_study(written)
    if old["version"] == 1 and written["data"] != "an iterable":
        study["data"] = [written["data"]]
    # Scores were computed by other programs, so they get the slack of another backend.
    study["environment"] = {"backend": None}
    return {"kept": {}, "overruled": []} | old | {"study": study | {_AS_WRITTEN: written}}


def _fit_study(written: dict[str, Any]) -> dict[str, Any]:
    return {name: written[name] for name in _SAME_IN_FIT} | {"min_delta": written["min_delta"][0]}


def _sweep_study(written: dict[str, Any]) -> dict[str, Any]:
    study = {name: written[name] for name in _SAME_IN_SWEEP} | {"searches": written.get("searches", [])}
    study |= {"evaluate_every": None, "patience": None, "structures": []}
    for number, probe in enumerate(written.get("structures", [])):
        functions = {name: written[name][number] for name in ("loss_fn", "the optimizer")}
        functions |= {"version": 3, "data": written["data"]}
        study["structures"].append(
            probe | {"point": probe["points"][0], "functions": {_AS_WRITTEN: functions}}
        )
    return study


# The study


def compare(saved: dict[str, Any], study: dict[str, Any], *trial: Any) -> identity.Comparison:
    """`identity.compare`, and what an older description can tell of a `trial`'s problem and weights."""
    if (written := saved.get(_AS_WRITTEN)) is None:
        return identity.compare(saved, study)
    if written["version"] == 1 and study.get("strategy") == {"name": "GentleHalving"}:
        study = study | {
            "strategy": {"name": "Halving", "factor": 3, "min_steps": None}
        }  # As `halving()` was.
    found = identity.compare(saved, study)
    return found.joined(_of_functions(written, study, *trial)) if trial else found


def _of_functions(
    written: dict[str, Any], study: dict[str, Any], problem: Problem, weights: Weights
) -> identity.Comparison:
    differences, unproven = [], ["loss_fn", "the optimizer", "the data", "the first params"]
    if written["the optimizer"] is not None:
        differences += _of_the_optimizer(written["the optimizer"], problem.tx, study["the optimizer"]["code"])
    if problem.is_private:
        differences.append("DP-SGD's batches, which were shuffled there and are Poisson samples here")
    if problem.batch_weight is not None:
        differences.append("batch_weight")
    # Validation went by each trial's own batch size.
    found = identity.Comparison(
        differences, unproven, scores_alike=problem.validation_batch_size == problem.batch_size
    )
    if written["version"] == 1:
        # Then every number of a model was trained, a plateau watched the training loss, and no mode was switched.
        is_alike = not problem.skeleton.untrained and "check_every" not in problem.tx.needs
        return found._replace(
            steps=found.steps if is_alike else 1, scores_alike=not _has_modes(problem, weights)
        )
    was, now = set(_numbers_read(written["loss_fn"])), study["loss_fn"]
    # JAX has written the slope at a tie both as a half and as a division by two.
    gone, new = was - {*now["gradient's numbers"], "0.5", "2.0"}, set(now["numbers"]) - was
    if gone or new:
        differences.append("loss_fn" + identity.changed_numbers(gone, new))
    if problem.rows and not _may_be(written["data"], problem.data):
        differences.append("data")
    return found


def _numbers_read(function: dict[str, Any]) -> list[str]:
    """The real scalars among a function's constants. Of one that it closed over, the size and the opposite sign."""
    numbers = [one for one in function["reads"] if isinstance(one, float)]
    for one in function["reads"]:
        if isinstance(one, dict) and "float" in one["type"] and one["type"].endswith("[]"):
            numbers.append(np.copysign(one["sums"][-1][0], -one["sums"][0][0]))
    return identity.numbers_text(numbers)


def _of_the_optimizer(written: dict[str, Any], tx: Stage, code: dict[str, Any]) -> list[str]:
    """Its arguments must have the same values, and anyone else's code may read no new number."""
    new: set[str] = set()
    now: Any
    if "steps" in written:  # Format 3.
        was, now = written["values"], dict(hyperparams(tx, None))
        new = set(code["numbers"]) - set(_numbers_read(written["steps"]))
    else:
        was, now = [ast.literal_eval(text.replace("inf", "0")) for text in written["values"].values()], tx
    there, here = (
        identity.numbers_text(number for leaf in jax.tree.leaves(tree) for number in np.ravel(leaf))
        for tree in (was, now)
    )
    if there == here and not new:
        return []
    return ["the optimizer" + identity.changed_numbers(there, [*here, *new])]


def _may_be(written: Any, data: Any) -> bool:
    """Whether these arrays have the shapes, the integers and the norms that format 3 noted."""
    leaves = list(map(host_array, jax.tree.leaves(data)))
    leaves = [leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False) for leaf in leaves]
    if not isinstance(written[0], list) or len(written) != 1 + len(leaves):
        return False
    for noted, leaf in zip(written[1:], leaves, strict=True):
        if noted["type"] != f"{leaf.dtype}{list(leaf.shape)}":
            return False
        if not is_trainable(leaf) and noted["exact"] != digest(leaf):
            return False
        if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size:
            norm = np.linalg.norm(np.nan_to_num(leaf.astype(np.float64), posinf=0, neginf=0))
            slack = 1e-3 if precision.is_narrow(leaf.dtype) else 1e-6
            if not np.isclose(norm, np.linalg.norm(noted["sums"][-1]), rtol=slack, atol=0):
                return False
    return True


def _has_modes(problem: Problem, weights: Weights) -> bool:
    def outline(inference: bool) -> Any:
        leaves, structure = jax.tree.flatten(problem.skeleton.model(weights, inference))
        return structure, [leaf for leaf in leaves if isinstance(leaf, bool)]

    return outline(False) != outline(True)


# The snapshots


def read_arrays(folder: Path, entry: dict[str, Any]) -> Arrays:
    file = folder / f"snapshot-{entry['number']}"
    stored = _from_orbax(file, entry["arrays"]) if file.is_dir() else _from_numpy(file.with_suffix(".npz"))
    arrays = {}
    for noted, array in zip(entry["arrays"], stored, strict=True):
        if files.checksum(array) != noted["crc32"]:
            raise ValueError(f"{noted['name']} does not match its checksum")
        arrays[noted["name"]] = array.view(jnp.dtype(noted["dtype"]))
    return arrays


def _from_numpy(file: Path) -> Iterator[np.ndarray]:
    with open(file, "rb") as stream, np.load(stream) as stored:
        yield from (stored[f"arr_{index}"] for index in range(len(stored)))


def _from_orbax(snapshot: Path, entries: list[dict[str, Any]]) -> Iterator[np.ndarray]:
    """Orbax itself reads brackets in a path as a pattern, so its store is used."""
    tensorstore = require("tensorstore", "checkpoint")
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{snapshot}/"}}
    for index, entry in enumerate(entries):
        if 0 in entry["shape"]:
            yield np.zeros(entry["shape"], jnp.dtype(entry["dtype"]))
        else:
            spec = {"driver": "zarr", "kvstore": store | {"path": f"{index}/"}}
            yield np.asarray(tensorstore.open(spec, read=True).result().read().result())


def snapshot(
    kind: str | None, study: dict[str, Any], arrays: Arrays, examples: Any
) -> tuple[dict[str, Any], list[Any]]:
    """The tree and the records that today's gradx would have saved."""
    tree, notes = _tree_and_notes(arrays, examples)
    return (
        _fit_snapshot(tree, notes)
        if kind == "fit"
        else _sweep_snapshot(study[_AS_WRITTEN], arrays, tree, notes)
    )


def _tree_and_notes(arrays: Arrays, examples: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A leaf was stored under "position path". Format 1 had no outline and no notes, and gives nested dicts."""
    named = [(name.partition(" ")[2], array) for name, array in arrays.items() if name[0].isdecimal()]
    if "outline" not in arrays:
        tree: dict[str, Any] = {}
        for path, array in named:
            *parents, last = path.split("/")
            node = tree
            for key in parents:
                node = node.setdefault(key, {})
            node[last] = array
        return tree, {}
    leaves = iter(enumerate(array for _, array in named))

    def numbered(outline: Any) -> Any:
        if outline is None:
            return None
        if "children" in outline:
            return outline | {"children": list(map(numbered, outline["children"]))}
        number, array = next(leaves)
        return outline | {"array": number, "dtype": array.dtype.name}

    written = trees.from_bytes(arrays["outline"])
    encoded = trees.Encoded(numbered(written["tree"]), [array for _, array in named])
    return trees.decode(encoded, examples), written["notes"]


def _fit_snapshot(old: dict[str, Any], notes: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    def weights_in(holder: dict[str, Any]) -> dict[str, Any]:
        return (
            dict.fromkeys(_WEIGHTS)
            | {"buffers": {}}
            | {name: holder[name] for name in _WEIGHTS if name in holder}
        )

    def last_of(evaluations: Any) -> Any:
        return jax.tree.map(lambda column: float(column[-1]), evaluations)

    step, best, scored = int(old["step"]), old.get("best"), old.get("scored")
    best = best and {"to_beat": best["evaluation"]} | best | weights_in(best)
    evaluated = end_evaluation = to_use = None
    if scored and len(old["evaluation_steps"]):
        last = int(old["evaluation_steps"][-1])
        evaluated = {"step": last, "weights": scored["weights"], "scores": last_of(old["evaluations"])}
    if notes:
        holders = {"carry": old["carry"], "best": best, "scored": scored and scored["weights"]}
        to_use = holders.get(notes["weights"], old["result"]["weights"])
        if len(old["result"]["evaluation_steps"]) > len(old["evaluation_steps"]):
            end_evaluation = last_of(old["result"]["evaluations"])
    elif best and best["step"] >= 0:
        to_use, notes = best, {"best_step": int(best["step"]), "best_evaluation": float(best["evaluation"])}
    result = {name: notes.get(name) for name in ("best_step", "best_evaluation", "diagnosis", "monitor")}
    result |= {"status": notes.get("status", "interrupted"), "maximize": notes.get("maximize", False)}
    tree = {
        "step": step,
        "state": weights_in(old["carry"]) | {"opt_state": old["carry"]["opt_state"]},
        "best": best,
        "weights_to_use": to_use and weights_in(to_use),
        "result": result | {"end_evaluation": end_evaluation, "sampling_rate": None},
        "loss": None,
        "evaluated": evaluated,
    }
    record = {
        "start": step - len(old["losses"]),
        "history": {
            "losses": old["losses"],
            "metrics": old.get("metrics"),
            "readings": old.get("readings", {}),
        },
        "evaluation_steps": old["evaluation_steps"],
        "evaluations": old["evaluations"],
    }
    return tree, [record]


def _sweep_snapshot(
    written: dict[str, Any], arrays: Arrays, old: dict[str, Any], notes: dict[str, Any]
) -> tuple[dict[str, Any], list[Any]]:
    rounds = np.array(written.get("rounds") or _rounds_of_format_1(written, len(arrays["points"])))
    columns = _table_columns(written, arrays, rounds[:, 0])
    saved = {f"table/{name}": column for name, column in columns.items()}
    saved |= {"rounds": rounds, "evaluation_steps": rounds[:, 0]}
    saved |= {name: array for name, array in arrays.items() if name.startswith("tried/")}
    packed = {
        name.replace("champion/", "best/"): array
        for name, array in arrays.items()
        if name.startswith(("champion/", "candidates/", "states/"))
    }
    tree = {"rows": packed, "result": None, "witness": _witness(written, packed, columns, notes)}
    if notes:
        saved |= {name: arrays[name] for name in ("identities", "structures")}
        saved["layouts"] = trees.as_bytes(list(map(_layout, written[_LAYOUTS])))
        saved |= {f"result/{name}": table for name, table in _result_tables(old, notes, columns).items()}
        tree["result"] = _result_tree(written, old, notes)
    return tree, [tables.changes({}, saved)]


def _rounds_of_format_1(written: dict[str, Any], points: int) -> list[tuple[int, int, int]]:
    strategy, steps = written["strategy"], written["steps"]
    stops, sizes = [steps], [points]
    if strategy["name"] == "Population":
        interval = strategy["interval"] or -(-steps // 10)
        stops = [*range(interval, steps, interval), steps]
        sizes = [points] * len(stops)
    if strategy["name"] == "Halving":
        shortest, factor = strategy["min_steps"] or max(5, steps // 100), strategy["factor"]
        while factor ** len(stops) <= min(points, steps // shortest):
            sizes.append(points // factor ** len(stops))
            stops.insert(0, steps // factor ** len(stops))
    return list(zip(stops, sizes, [*sizes[1:], 0], strict=True))


def _table_columns(written: dict[str, Any], arrays: Arrays, stops: np.ndarray) -> Arrays:
    """Rounds were the first axis, and a trial's ending followed from its costs."""
    costs = np.moveaxis(arrays["evaluations"], 0, 2)
    if (
        written["strategy"]["name"] == "Population"
    ):  # A member that diverged before has become a copy of another.
        latest = np.full(costs.shape[:2], arrays["round"])
    else:
        latest = len(stops) - 1 - np.argmax(~np.isnan(costs[..., ::-1]), axis=2)
    has_diverged = np.isinf(np.take_along_axis(costs, latest[..., None], axis=2)[..., 0])
    endings = np.where(has_diverged, DIVERGED, np.where(np.isnan(costs[..., -1]), INTERRUPTED, FINISHED))
    named = {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith("metrics/")}
    return {
        **{name: arrays[name] for name in ("round", "points", "reached", "curves")},
        **{f"history/{name}": np.moveaxis(array, 0, 2) for name, array in named.items()},
        "costs": costs,
        "scored_at": np.where(np.isnan(costs), 0, stops),
        "evaluations": np.where(np.isinf(costs), np.nan, -costs if written.get("maximize") else costs),
        "endings": endings,
        "ended_at": np.where(has_diverged, stops[latest], stops[-1]),
    }


def _witness(written: dict[str, Any], packed: Arrays, columns: Arrays, notes: dict[str, Any]) -> Any:
    """The trial of the first row, with its score if it has one. No loss was recorded."""
    scored = [*packed["best/labels"].tolist(), *packed["candidates/labels"].tolist()]
    if scored:
        round, point, seed, _ = scored[0]
        score = float(columns["evaluations"][columns["points"].tolist().index(point), seed, round])
    elif len(packed["states/labels"]):
        round, point, score = int(columns["round"]), int(packed["states/labels"][0, 0]), None
    else:
        return None
    if written["strategy"]["name"] == "Population" and columns["round"]:
        if not notes:  # Nothing says what it began as.
            return None
        until = written["rounds"][round][0]
        for step, member, donor, _ in reversed(notes["lineage"]):
            if member == point and step < until:
                point, until, score = donor, step, None
    return {"point": point, "loss": None, "scores": score}


def _layout(described: list[str]) -> rows.Layout:
    """Each leaf was "path: dtype[shape]"."""
    parts = (text.rpartition(": ") for text in described)
    return [[path, kind[: kind.index("[")], json.loads(kind[kind.index("[") :])] for path, _, kind in parts]


def _result_tables(old: dict[str, Any], notes: dict[str, Any], columns: Arrays) -> Arrays:
    kept = "scores", "diverged", "steps", "curves", "curve_steps", "evaluations", "evaluation_steps"
    found = {name: old[name] for name in kept}
    found |= {"_round_scores": old["evaluations"], "_round_steps": old["evaluation_steps"]}
    found |= {f"metrics/{name}": array for name, array in old["metrics"].items()}
    found |= {f"columns/{number}": array for number, array in enumerate(old["columns"])}
    for name in filter(lambda name: name.startswith("history/"), columns):
        found[name] = np.full_like(old["evaluations"], np.nan)
        found[name][:, columns["points"]] = np.moveaxis(columns[name], 2, 0)
    was_cut = (old["steps"] > 0) & notes["finished"]
    cases = old["diverged"], old["steps"] == old["evaluation_steps"][-1], was_cut
    found["status"] = np.select(cases, (DIVERGED, FINISHED, STOPPED_EARLY), INTERRUPTED)
    found["best_steps"] = np.where(np.isfinite(old["scores"]), old["steps"], -1)
    parts = [
        {
            name: one if isinstance(one, dict) else {"values": one, "integers": []}
            for name, one in part.items()
        }
        for part in notes["parts"]
    ]
    texts = {name: notes[name] for name in ("space", "ended", "lineage", "invalid")} | {"parts": parts}
    return found | {name: trees.as_bytes(text) for name, text in texts.items()}


def _result_tree(written: dict[str, Any], old: dict[str, Any], notes: dict[str, Any]) -> dict[str, Any]:
    winner = None
    if notes["winner"]:
        index, _, score, seed, schedule = notes["winner"]
        winner = {"index": index, "score": score, "seed": seed, "since": schedule[-1]["tuple"][0]}
    found = {name: notes[name] for name in ("rows", "finished", "unit", "goal")}
    found |= {"winner": winner, "seeds": notes["seeds"], "is a search": bool(written["searches"])}
    return {"notes": found, "key": old["key"], "weights": old["weights"]}


# What a sweep of format 1 left to the call that wrote it


def complete(
    study: dict[str, Any],
    saved: Arrays,
    packed: Arrays,
    points: Any,
    identities_of: Callable[[np.ndarray], np.ndarray],
    layout_of: Callable[[int], rows.Layout],
    model_at: Callable[[int], tuple[Weights, Skeleton]],
) -> None:
    """Finds the saved points among a sweep's `points`, and gives them the identities and structures that those have."""
    if (written := study.get(_AS_WRITTEN, {})).get("version") != 1:
        return
    count = len(saved["table/points"])
    saved |= {
        "identities": np.zeros(count, np.uint64),
        "structures": np.full(count, -1),
        "layouts": trees.as_bytes([]),
    }
    if (found := _find_points(written["space"], count, points.space)) is None:
        return
    saved |= {"identities": identities_of(found), "structures": points.structure_of[found]}
    layouts, old_layouts = [], list(map(_layout, written[_LAYOUTS].values()))
    for number, structure in enumerate(points.structures):
        weights, skeleton = model_at(structure.points[0])
        params = jax.eval_shape(functools.partial(_all_numbers, skeleton), weights)
        choices = [rows.unpacked(one, params) for one in old_layouts]
        fitting = (one for one in choices if _fits(one, layout_of(number), skeleton.untrained))
        layouts.append(next(fitting, choices[0]))
        optimizer = written["the optimizer"]["0"] if number == saved["structures"][0] else None
        functions = {_AS_WRITTEN: {"version": 1, "the optimizer": optimizer}}
        study["structures"].append(
            {"point": 0, "traced": list(structure.traced_names), "types": {}, "functions": functions}
        )
    saved["layouts"] = trees.as_bytes(layouts)
    for name in ("best/labels", "candidates/labels"):
        if len(packed[name]) and written["strategy"]["name"] != "Population":
            packed[name] = np.column_stack([packed[name][:, :3], saved["structures"][packed[name][:, 1]]])


def _all_numbers(skeleton: Skeleton, weights: Weights) -> Any:
    """What the params were: every number of the model."""
    numbers = jax.Array, np.ndarray, np.number, np.bool_, int, float, complex
    return as_arrays(
        jax.tree.map(lambda leaf: leaf if isinstance(leaf, numbers) else None, skeleton.model(weights))
    )


def _fits(old: rows.Layout, new: rows.Layout, untrained: tuple[str, ...]) -> bool:
    try:
        rows.converted(np.zeros(rows.size_of(old), np.uint8), old, new, untrained)
    except trees.Mismatch:
        return False
    return True


def _find_points(digests: list[str], count: int, space: Any) -> np.ndarray | None:
    """Where the saved points now are. Only a digest of each column was kept, so they must come first or be a grid."""
    dimensions = space.dimensions

    def matches(found: np.ndarray) -> bool:
        return digests == [
            identity.of_column(name, space[name][found], one) for name, one in dimensions.items()
        ]

    if len(space) < count:
        return None
    if matches(found := np.arange(count)):
        return found
    inside, repeats = np.ones(len(space), bool), count
    for name, dimension in dimensions.items():
        texts = np.array(list(map(repr, space[name])))
        firsts = np.sort(np.unique(texts, return_index=True)[1])
        for axis in _sublists(firsts.tolist()):
            column = space[name][np.resize(np.repeat(axis, repeats // len(axis)), count)]
            if repeats % len(axis) == 0 and identity.of_column(name, column, dimension) in digests:
                inside, repeats = inside & np.isin(texts, texts[axis]), repeats // len(axis)
                break
    return found if matches(found := np.flatnonzero(inside)) else None


def _sublists(axis: list[int]) -> Iterator[list[int]]:
    """Every choice from a short axis, and the beginnings and ends of a long one."""
    for size in range(len(axis), 0, -1):
        ends = axis[:size], axis[-size:]
        yield from map(list, itertools.combinations(axis, size) if len(axis) <= _SHORT_AXIS else ends)
