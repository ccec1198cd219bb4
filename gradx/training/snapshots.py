"""What the folder of a `fit` holds: snapshots, each of which is a whole `Run`, and the records of its history."""

import itertools
import operator
from typing import Any

import jax
import numpy as np

from gradx.checkpoint.folder import Snapshot
from gradx.checkpoint.template import Template
from gradx.drivers.loop import ENDINGS, Best, History, TrainState, joined
from gradx.drivers.scoring import Goal, Scores
from gradx.training.host_loop import HostLoop
from gradx.training.run import FitState, Run, metrics_and_readings, stacked


def as_tree(loop: HostLoop, state: TrainState, status: int) -> dict[str, Any]:
    """A state and the result there. It is all dicts, so that the format names none of the drivers' classes."""
    return {
        "step": int(state.step),
        "state": {**state.weights._asdict(), "opt_state": state.opt_state},
        "best": None if state.best is None else state.best._asdict(),
        "weights_to_use": loop.weights_to_use(state)._asdict(),
        "result": result_notes(loop, state, status),
    }


def result_notes(loop: HostLoop, state: TrainState, status: int) -> dict[str, Any]:
    """The fields of the result that neither the state nor the history gives."""
    best, problem = loop.best_at(state), loop.problem
    return {
        "status": ENDINGS[status],
        "end_evaluation": loop.end_evaluation.get(state.step),
        "best_step": int(best.step) if best else None,
        "best_evaluation": float(best.evaluation) if best else None,
        "diagnosis": loop.diagnosis if state is loop.state else None,
        "sampling_rate": problem.sampling_rate,
        "evaluates_loss": problem.evaluate_fn is None,
        "monitor": problem.goal.monitor,
        "maximize": problem.goal.maximize,
    }


def as_record(loop: HostLoop, start: int, evaluations_before: int) -> dict[str, Any]:
    """The history from step `start` on, and the evaluations after the first so many. The rest is not touched."""
    begins = loop.first.step + sum(len(stretch.losses) for stretch in loop.stretches)
    pieces: list[History] = []
    for stretch in reversed(loop.stretches):
        begins -= len(stretch.losses)
        pieces.append(jax.tree.map(operator.itemgetter(slice(max(0, start - begins), None)), stretch))
        if begins <= start:
            break
    steps = sorted(itertools.islice(reversed(loop.evaluations), len(loop.evaluations) - evaluations_before))
    return {
        "start": start,
        "history": joined(pieces[::-1]).head(loop.state.step - start)._asdict(),
        "evaluation_steps": np.array(steps, np.int64),
        "evaluations": stacked([loop.evaluations[step] for step in steps], np.float64),
    }


def history_in(snapshot: Snapshot) -> tuple[History, dict[int, Scores]]:
    """The history and the evaluations up to the snapshot's step. After Ctrl-C, two records may overlap."""
    records, last = snapshot.records, snapshot.tree["step"]
    stops = [*(record["start"] for record in records[1:]), last]
    pieces, evaluations = [], {}
    for record, stop in zip(records, stops, strict=True):
        pieces.append(History(**record["history"]).head(max(0, min(stop, last) - record["start"])))
        for place, step in enumerate(record["evaluation_steps"].tolist()):
            if step <= last:
                evaluations[step] = jax.tree.map(
                    lambda column, place=place: column[place], record["evaluations"]
                )
    return joined(pieces), evaluations


def as_run(snapshot: Snapshot, template: Template) -> Run:
    tree, (history, evaluations) = snapshot.tree, history_in(snapshot)
    step, state, to_use, notes = tree["step"], tree["state"], tree["weights_to_use"], tree["result"]
    if notes["end_evaluation"] is not None:
        evaluations[step] = notes["end_evaluation"]
    best = None if tree["best"] is None else Best(**jax.tree.map(scalar_if_0d, tree["best"]))
    return Run(
        params=template.model(state),
        state=FitState(np.int32(step), jax.device_put(state["opt_state"]), template.model_state(state), best),
        eval_params=None if to_use is None else template.model(to_use, inference=True),
        model_state=None if to_use is None else template.model_state(to_use),
        losses=history.losses,
        metrics=metrics_and_readings(history),
        readings=history.readings,
        evaluations=stacked(list(evaluations.values()), history.losses.dtype),
        evaluation_steps=np.array(list(evaluations), np.int64),
        first_step=step - len(history.losses),
        ending=ENDINGS.index(notes["status"]),
        goal=Goal(notes["monitor"], notes["maximize"]),
        **{name: notes[name] for name in ("best_step", "best_evaluation", "diagnosis", "sampling_rate")},
        evaluates_loss=notes.get("evaluates_loss", False),
    )


def scalar_if_0d(leaf: Any) -> Any:
    return leaf[()] if isinstance(leaf, np.ndarray) else leaf
