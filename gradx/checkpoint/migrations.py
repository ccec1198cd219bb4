"""Formats 1 and 3, converted as they are read. Only `folder.py` knows of this file.

Their descriptions of a function cannot be made again. So its numbers are compared where they were kept, and it counts
as unproven, which has the study's first steps taken again.
"""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.checkpoint import files, identity, trees
from gradx.core import Stage, hyperparams, precision
from gradx.core.extras import require
from gradx.drivers.leaves import digest, host_array, is_trainable
from gradx.drivers.models import Weights
from gradx.drivers.problem import Problem

VERSIONS = 1, 3
# The key under which a converted study keeps its description as it was written.
_AS_WRITTEN = "as written"
_WEIGHTS = "params", "model_state", "buffers"
# What every study had for the options that came later.
_LATER_OPTIONS = {"monitor": None, "maximize": False, "has_step": False, "folds": None, "counting in epochs": False}
_SAME_IN_FIT = "key", "batch_size", "the first step", "evaluate_every", "patience"

Arrays = dict[str, np.ndarray]


# The manifest


def manifest(old: dict[str, Any]) -> dict[str, Any]:
    """The manifest in today's terms. Its snapshots' entries stay as they are, and have no "history"."""
    written = old["study"] | {"version": old["version"]}
    study = {name: written.get(name, default) for name, default in _LATER_OPTIONS.items()}
    study |= _fit_study(written) if old["kind"] == "fit" else _sweep_study(written)
    if old["version"] == 1 and written["data"] != "an iterable":
        study["data"] = [written["data"]]
    if old["version"] == 3:
        loss = written["loss_fn"] if old["kind"] == "fit" else written["loss_fn"][0]
        study["environment"] = {"backend": loss["backend"]}
    return {"kept": {}, "overruled": []} | old | {"study": study | {_AS_WRITTEN: written}}


def _fit_study(written: dict[str, Any]) -> dict[str, Any]:
    return {name: written[name] for name in _SAME_IN_FIT} | {"min_delta": written["min_delta"][0], "evaluate_at": []}


def _sweep_study(written: dict[str, Any]) -> dict[str, Any]:
    return {}


# The study


def compared(
    found: identity.Comparison, saved: dict[str, Any], study: dict[str, Any], problem: Problem, weights: Weights
) -> identity.Comparison:
    """`found`, and what else an older description of a `saved` study can tell."""
    if (written := saved.get(_AS_WRITTEN)) is None:
        return found
    code = study["the optimizer"]["code"]
    differences = found.differences + _of_the_optimizer(written["the optimizer"], problem.tx, code)
    if problem.is_private:
        differences.append("DP-SGD's batches, which were shuffled there and are Poisson samples here")
    if problem.batch_weight is not None:
        differences.append("batch_weight")
    unproven = ["loss_fn", "the optimizer", "the data", "the first params"]
    if written["version"] == 1:
        # Then every number of a model was trained, a plateau watched the training loss, and no mode was switched.
        is_alike = not problem.skeleton.untrained and "check_every" not in problem.tx.needs
        steps = found.steps if is_alike else 1
        return identity.Comparison(differences, unproven, steps, not _has_modes(problem, weights))
    was, now = set(_numbers_read(written["loss_fn"])), study["loss_fn"]
    # JAX has written the slope at a tie both as a half and as a division by two.
    gone, new = was - {*now["gradient's numbers"], "0.5", "2.0"}, set(now["numbers"]) - was
    if gone or new:
        differences.append("loss_fn" + identity.changed_numbers(gone, new))
    if problem.rows and not _may_be(written["data"], problem.data):
        differences.append("data")
    return identity.Comparison(differences, unproven)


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


def snapshot(kind: str | None, arrays: Arrays, examples: Any) -> tuple[dict[str, Any], list[Any]]:
    """The tree and the records that today's gradx would have saved."""
    tree, notes = _tree_and_notes(arrays, examples)
    return _fit_snapshot(tree, notes) if kind == "fit" else _sweep_snapshot(arrays, tree, notes)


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
        return dict.fromkeys(_WEIGHTS) | {"buffers": {}} | {name: holder[name] for name in _WEIGHTS if name in holder}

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
        "history": {"losses": old["losses"], "metrics": old.get("metrics"), "readings": old.get("readings", {})},
        "evaluation_steps": old["evaluation_steps"],
        "evaluations": old["evaluations"],
    }
    return tree, [record]


def _sweep_snapshot(arrays: Arrays, old: dict[str, Any], notes: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    raise NotImplementedError
