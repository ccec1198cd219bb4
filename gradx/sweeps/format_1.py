"""Resuming a sweep from a folder of format 1, whose rows of bytes held every number of a model among the params."""

import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gradx.drivers import format_1
from gradx.drivers.folder import Folder
from gradx.drivers.leaves import Flat, as_arrays, from_rows, to_row
from gradx.drivers.objective import Carry
from gradx.drivers.packing import Packing
from gradx.sweeps.description import outline
from gradx.sweeps.ledger import pack_rows, unpack_rows
from gradx.sweeps.programs import Job, Program
from gradx.sweeps.spaces import Space
from gradx.sweeps.strategies import Population, Strategy
from gradx.sweeps.study import TracedTrial

_REPLAYED_STEPS = 8


def load(
    folder: Folder,
    description: dict[str, Any],
    space: Space,
    strategy: Strategy,
    programs: Sequence[Program],
    structure_of: np.ndarray,
) -> dict[str, np.ndarray]:
    """The ledger's entries, as today's gradx would have saved them."""
    study, saved = programs[0].trial.study, folder.saved_study
    as_saved = outline(study, space, strategy) | {"data": format_1.digest_of_arrays(study.dataset.arrays)}
    as_saved["the optimizer"] = {
        "0": format_1.of_optimizer(study.optimizer_at(space[0]), saved["the optimizer"]["0"])
    }
    if isinstance(strategy, Population):  # Its choices depend on which names are traced.
        as_saved["the number of structures"] = len(programs)
    entries = folder.load(description, as_saved)
    assert entries is not None

    layouts = list(saved["the shapes of the params and state"].values())
    firsts = [space[int(np.argmax(structure_of == number))] for number in range(len(programs))]
    converters = [_converter(one.trial, first, layouts) for one, first in zip(programs, firsts, strict=True)]
    if None in converters:
        folder.require_same(["the shapes of the params and state"])
    # A population's member may have taken on another's structure, which its size then tells.
    for name in ("states", "candidates", "champion"):
        labels, rows = [], []
        for label, row in unpack_rows(name, entries):
            if name == "states":
                own = [converters[structure_of[label[0]]], *converters]
                rows.append(next(new for convert in own if (new := convert(row, False)) is not None))
            else:
                label = (
                    label if isinstance(strategy, Population) else (*label[:3], int(structure_of[label[1]]))
                )
                rows.append(converters[label[3]](row, True))
            labels.append(label)
        entries |= pack_rows(name, labels, rows)
    for (round, point, seed, structure), weights in unpack_rows("champion", entries):
        if not (isinstance(strategy, Population) and entries["round"]):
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
        carry = format_1.transplant(Flat(saved).by_name(saved), now, trial.skeleton)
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
        if not format_1.is_close(entries["evaluations"][round, point, seed], score, carry):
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
