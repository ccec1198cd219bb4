"""Resuming a sweep from a folder of format 1, whose rows of bytes held every number of a model among the params."""

import itertools
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gradx.drivers import format_1
from gradx.drivers.fingerprints import differences
from gradx.drivers.folder import Folder
from gradx.drivers.leaves import Flat, as_arrays, from_rows, to_row
from gradx.drivers.objective import Carry
from gradx.drivers.packing import Packing
from gradx.sweeps.description import LAYOUTS, describe_column, describe_strategy
from gradx.sweeps.dimensions import codes
from gradx.sweeps.ledger import pack_rows, unpack_rows
from gradx.sweeps.programs import Job, Program
from gradx.sweeps.roster import Roster
from gradx.sweeps.spaces import Space
from gradx.sweeps.strategies import GentleHalving, Halving, Strategy
from gradx.sweeps.traced_trial import TracedTrial

_REPLAYED_STEPS = 8
_SHORT_AXIS = 10


def missing_parts(saved: dict[str, Any], points: int, strategy: Strategy) -> dict[str, Any]:
    """What format 2 would say too. `halving()` was `halving(3)` then, so it stands for that, with those rounds."""
    parts: dict[str, Any] = {"folds": None, "searches": [], "rounds": []}
    if saved["strategy"]["name"] == "Halving":
        began = Halving(saved["strategy"]["factor"], saved["strategy"]["min_steps"])
        parts["rounds"] = began.rounds(points, saved["steps"])
        if began == Halving(3, None) and isinstance(strategy, GentleHalving):
            parts["strategy"] = describe_strategy(strategy)
    return parts


def find_points(saved: list[str], count: int, roster: Roster) -> np.ndarray | None:
    """Where the saved points now are. Only a digest of each column was kept, so they must come first or be a grid."""
    space, dimensions = roster.space, roster.space.dimensions

    def matches(rows: np.ndarray) -> bool:
        is_chosen = bool(np.isin(rows, roster.chosen()).all())
        return is_chosen and saved == [
            describe_column(name, space[name][rows], dimensions[name]) for name in space.names
        ]

    if len(space) < count or len(saved) != len(space.names):
        return None
    if matches(rows := np.arange(count)):
        return rows
    inside, repeats = np.ones(len(space), bool), count
    for name in space.names:
        kinds = codes(space[name])
        values = space[name][np.unique(kinds, return_index=True)[1]]
        for axis in _sublists(len(values)):
            if repeats % len(axis) == 0:
                column = np.resize(values[axis].repeat(repeats // len(axis)), count)
                if describe_column(name, column, dimensions[name]) in saved:
                    inside, repeats = inside & np.isin(kinds, axis), repeats // len(axis)
                    break
    return rows if matches(rows := np.flatnonzero(inside)) else None


def _sublists(length: int) -> Iterator[list[int]]:
    """Every choice from a short axis, and the beginnings and ends of a long one."""
    for size in range(length, 0, -1):
        ends = range(size), range(length - size, length)
        yield from map(list, itertools.combinations(range(length), size) if length <= _SHORT_AXIS else ends)


def load(
    folder: Folder,
    entries: dict[str, np.ndarray],
    outline: dict[str, Any],
    roster: Roster,
    points: np.ndarray | None,
    may_grow: bool,
) -> dict[str, np.ndarray]:
    """The ledger's entries, as today's gradx would have saved them. `points` says where the saved ones now are."""
    study, saved, programs, is_population = roster.study, folder.saved_study, roster.programs, not may_grow
    as_saved = outline | {"data": format_1.digest_of_arrays(study.dataset.arrays)}
    as_saved["validation"] = study.validation and study.validation.rows
    if points is not None and roster.structure_of[points[0]] >= 0:
        first = study.optimizer_at(roster.space[points[0]])
        as_saved["the optimizer"] = {"0": format_1.of_optimizer(first, saved["the optimizer"]["0"])}
    if is_population:  # Its choices depend on which names are traced.
        as_saved["the number of structures"] = len(programs)
    folder.require_same(differences(saved, as_saved))
    assert points is not None
    space, structure_of = roster.space.take(points), roster.structure_of[points]
    if (structure_of < 0).any():
        raise folder.refusal(f"holds a study that trained {space[structure_of.argmin()]}, which is not valid")

    layouts = list(saved[LAYOUTS].values())
    converters = {
        number: _converter(programs[number].trial, space[first], layouts)
        for number, first in zip(*np.unique(structure_of, return_index=True), strict=True)
    }
    if None in converters.values():
        folder.require_same([LAYOUTS])
    # A population's member may have taken on another's structure, which its size then tells.
    for name in ("states", "candidates", "champion"):
        labels, rows = [], []
        for label, row in unpack_rows(name, entries):
            if name == "states":
                own = [converters[structure_of[label[0]]], *converters.values()]
                rows.append(next(new for convert in own if (new := convert(row, False)) is not None))
            else:
                label = label if is_population else (*label[:3], int(structure_of[label[1]]))
                rows.append(converters[label[3]](row, True))
            labels.append(label)
        entries |= pack_rows(name, labels, rows)
    for (round, point, seed, structure), weights in unpack_rows("champion", entries):
        if not (is_population and entries["round"]):
            folder.require_same(_replay(programs[structure], space, entries, round, point, seed, weights))
    return entries


def _converter(trial: TracedTrial, point: dict[str, Any], layouts: list[list[str]]) -> Any:
    """A function from a saved row of state, or of weights alone, to today's. None if no saved layout fits."""
    if trial.layout.describe() in layouts:
        return lambda row, weights_only: row if weights_only or len(row) == trial.layout.bytes else None
    tx, values = trial.study.optimizer_at(point), {name: point[name] for name in trial.values}

    def all_numbers(words: Any) -> Any:
        model, model_state = trial.first_model(values, words)
        is_number = (jax.Array, np.ndarray, np.number, np.bool_, int, float, complex)
        return as_arrays(
            (jax.tree.map(lambda x: x if isinstance(x, is_number) else None, model), model_state)
        )

    params, model_state = jax.eval_shape(all_numbers, trial.study.seeds.shape)
    packing = Packing.of(params, tx, fewest=3)
    params = jax.eval_shape(packing.pack, params)
    state = jax.eval_shape(lambda params: as_arrays(tx.init(params)), params)
    # An Optax stage kept no carry for 16-bit params.
    carries = (Carry(params, slots, model_state, {}) for slots in (state, state._replace(carry=None)))
    if (old := next((carry for carry in carries if Flat(carry).describe() in layouts), None)) is None:
        return None
    like = jax.eval_shape(trial.packing.unpack_carry, trial.carry)

    def convert(row: np.ndarray, weights_only: bool) -> np.ndarray | None:
        was, now = (carry._replace(opt_state=None) if weights_only else carry for carry in (old, like))
        if len(row) != (layout := Flat(was)).bytes:
            return None
        saved = packing.unpack_carry(layout.unflatten(from_rows(row, layout.shapes)))
        carry = format_1.transplant(Flat(saved).by_name(saved), now, trial.skeleton.untrained)
        packed = (
            carry._replace(params=trial.packing.pack(carry.params))
            if weights_only
            else trial.packing.pack_carry(carry, tx)
        )
        return to_row(Flat(packed).flatten(packed))

    return convert


def _replay(
    program: Program,
    space: Space,
    entries: dict[str, Any],
    round: int,
    point: int,
    seed: int,
    row: np.ndarray,
) -> list[str]:
    """Its description of a function held for one version of JAX and gradx. The best trial's numbers stand in for it."""
    trial, study = program.trial, program.trial.study
    values = {name: space[point][name] for name in trial.values}
    weights, objective = trial.weights_of(row), trial.objective(values, packed=False)
    carry = Carry(weights.params, None, *weights[1:])
    if study.evaluate is None or format_1.scores_alike(objective, carry):
        key = study.seeds.wrap(study.seeds.words[seed])
        score = trial.measure(objective, values, weights, jax.device_put(study.scoring_data.arrays), key)
        if not format_1.is_close(
            entries["evaluations"][round, point, seed], study.goal.required(score), carry
        ):
            return ["evaluate" if study.evaluate else "loss_fn"]
    spans = min(
        -(-_REPLAYED_STEPS // study.curve_stride), entries["reached"][point, seed] // study.curve_stride
    )
    if spans and format_1.repeats(trial.optimizer(values), objective, carry):
        for build in program.builders():
            build()
        job, blank = Job(0, np.array([point]), np.array([seed]), 0), np.zeros_like(entries["curves"])
        again = program.run(
            job, spans * study.curve_stride, space, {}, blank, threading.Event(), lambda steps: None
        )
        if not format_1.is_close(
            entries["curves"][point, seed, :spans], again.curves[0, 0, :spans], carry, 1e-2
        ):
            return ["loss_fn, init_fn or the optimizer"]
    return []
