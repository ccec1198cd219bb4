"""One trial of a sweep, trained again by `fit`'s own loop."""

import dataclasses
from typing import Any

import jax
import numpy as np

from gradx.drivers import privacy
from gradx.drivers.data import Dataset
from gradx.drivers.models import Weights, split_model
from gradx.sweeps.study import Study
from gradx.training.fitting import train
from gradx.training.run import Run

# From a step on, the index and the values of the point that a trial trains as. Only in a population are there several.
Spans = list[tuple[int, int, dict[str, Any]]]
_BY_STEP = "losses", "metrics", "readings"


def repeated(study: Study, spans: Spans, seed: int, steps: int) -> Run:
    """The whole run of a trial, up to the sweep's step `steps`."""
    words, held_out, data = study.seeds.words[seed], study.held_out(seed), study.dataset
    if study.folds:
        data = Dataset(data.take(study.folds.training(seed % study.folds.count)), study.training_rows)
    weights, skeleton = study.first_weights(spans[0][2], words)
    runs: list[Run] = []
    stops = [start for start, _, _ in spans[1:]] + [steps]
    for (start, index, point), stop in zip(spans, stops, strict=True):
        problem = study.problem(point, words, skeleton, held_out)
        if problem.is_private and not privacy.has_secret_key(problem.tx):
            problem = problem.but(noise_entropy=study.noise_entropy(b"", index, point, seed))
        validation = study.validation
        if validation is None and (problem.validation is not None or problem.scores_training_loss):
            validation = Dataset(held_out, study.folds.size if study.folds else study.scoring_data.rows)
        earlier = runs[-1].state if runs else None
        if earlier is not None:
            params, buffers, _ = split_model("params", runs[-1].params)
            weights = Weights(params, earlier.model_state, buffers)
        length = (stop - start) * study.span_at(point)
        runs.append(train(problem, weights, data, length, validation=validation, earlier=earlier))
        if runs[-1].diverged:
            break
    return _joined(runs)


def _joined(runs: list[Run]) -> Run:
    def column(name: str, parts: list[Run]) -> Any:
        return jax.tree.map(lambda *pieces: np.concatenate(pieces), *(getattr(run, name) for run in parts))

    if len(runs) == 1:
        return runs[0]
    columns = {name: column(name, runs) for name in _BY_STEP}
    if evaluated := [run for run in runs if len(run.evaluation_steps)]:
        columns |= {name: column(name, evaluated) for name in ("evaluations", "evaluation_steps")}
    return dataclasses.replace(runs[-1], first_step=0, **columns)
