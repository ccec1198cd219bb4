"""A sweep's result for other libraries."""

from typing import Any

import numpy as np

from gradx.core.extras import require
from gradx.sweeps.dimensions import Dimension, Interval, is_numeric
from gradx.sweeps.reports.tables import label, scalar_metrics
from gradx.sweeps.results import Results

_MOST_CATEGORIES = 16


def to_dataframe(result: Results) -> Any:
    """One row a trial, in the order of the space. A name that is also a column's gains a `_`.

    A value that a point lacks is missing. There is a column `fold` if there were folds, and `invalid` if a point is.
    """
    (points, seeds), folds = result.scores.shape, result._seeds.folds
    point, column = np.arange(points).repeat(seeds), np.tile(np.arange(seeds), points)
    own = {
        "point": point,
        **({"seed": column // folds, "fold": column % folds} if folds else {"seed": column}),
        "score": result.scores.ravel(),
        **{f"metrics/{name}": values.ravel() for name, values in scalar_metrics(result).items()},
        "diverged": result.diverged.ravel(),
        f"{result.unit}s": result.steps.ravel(),
        "rank": (np.argsort(result.ranking) + 1).repeat(seeds),
        **({"invalid": list(map(result.invalid.get, point.tolist()))} if result.invalid else {}),
    }
    if result.errors:
        own["error"] = list(map(result.errors.get, np.ndindex(points, seeds)))
    if result._is_of_tune:
        del own["calls"]
    values = {
        name + "_" * (name in own): [
            label(value) if callable(value) else value for value in column.repeat(seeds, axis=0)
        ]
        for name, column in result.hyperparams.items()
    }
    return require("pandas", "dataframe").DataFrame(values | own)


def to_optuna(result: Results, storage: Any = None, study_name: str | None = None) -> Any:
    """A new Optuna study with one trial for each point, whose value is the mean over the seeds.

    A point that halving cut is pruned, and one that diverged, was invalid or never ran has failed.

    Args:
        storage: Where Optuna keeps the study, such as "sqlite:///study.db" for its dashboard. The default is memory.
        study_name: The name of the study in that storage.
    """
    optuna = require("optuna", "optuna")
    states, space, means = optuna.trial.TrialState, result._ended, result.mean_scores
    ranges = {
        name: _distribution(optuna.distributions, dimension, space.given(name)[1])
        for name, dimension in result.space.dimensions.items()
        if len(space.given(name)[0])
    }
    trials, is_complete = [], result._progress == result._round_steps[-1]
    for point, values in enumerate(space):
        state = states.COMPLETE if is_complete[point] else states.PRUNED
        state = state if np.isfinite(means[point]) else states.FAIL
        made = zip(
            result.evaluation_steps.tolist(), result._seeds.mean(result.evaluations[:, point]), strict=True
        )
        notes = {"scores": result.scores[point].tolist()} if state != states.FAIL else {}
        reason = result.invalid.get(point, "diverged" if result.diverged[point].any() else "not run")
        reason = next(
            (
                result.errors[point, seed]
                for seed in np.flatnonzero(result.status[point] == "failed").tolist()
            ),
            reason,
        )
        trials.append(
            optuna.trial.create_trial(
                state=state,
                value=None if state == states.FAIL else float(means[point]),
                params={name: _plain(value) for name, value in values.items()},
                distributions={name: ranges[name] for name in values},
                intermediate_values={step: float(score) for step, score in made if np.isfinite(score)},
                user_attrs=notes or {"reason": reason},
            )
        )
    direction = "maximize" if result.goal.maximize else "minimize"
    study = optuna.create_study(storage=storage, study_name=study_name, direction=direction)
    study.add_trials(trials)
    return study


def _distribution(distributions: Any, dimension: Dimension, column: np.ndarray) -> Any:
    choices = list(dict.fromkeys(map(_plain, column.tolist())))
    if isinstance(dimension, Interval):
        low, high = dimension.low, dimension.high
    elif is_numeric(column) and len(choices) > _MOST_CATEGORIES and np.isfinite(column).all():
        low, high = min(choices), max(choices)
    else:
        return distributions.CategoricalDistribution(choices)
    kind = distributions.IntDistribution if column.dtype.kind == "i" else distributions.FloatDistribution
    return kind(low, high, log=dimension.is_logarithmic)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return value if isinstance(value, int | float | str | None) else label(value)
