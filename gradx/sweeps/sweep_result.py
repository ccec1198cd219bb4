"""What `sweep` returns."""

import functools

import numpy as np

from gradx.drivers.loop import DIVERGED, ENDINGS
from gradx.drivers.models import Weights
from gradx.sweeps.points import Points
from gradx.sweeps.repeating import repeated
from gradx.sweeps.reporting import Latest
from gradx.sweeps.reports import curves, exports, heatmap, importance, parallel, scores, sensitivity, tables
from gradx.sweeps.results import Results, Winner, changes_of
from gradx.sweeps.spaces import Part, Space
from gradx.sweeps.study import Study
from gradx.sweeps.trial_table import TrialTable


class SweepResult(Results):
    """The outcome of `sweep` or `tune`. Print it for a table of the best points. Each `plot_` method returns its axes.

    Attributes:
        space: The points, as they began. In a search, those that it chose.
        hyperparams: Each name's value at each point, or None where it has none. In a population, as they ended.
        scores: (points, seeds). Each trial's last score, or under `patience` its best. It is the worst infinity if
            there is none. With k folds, column `seed * k + fold` is one trial, here and wherever there is a seed.
        metrics: If there are several scores, each by name, as (points, seeds), from that same evaluation or NaN.
        diverged: (points, seeds). Whether its loss, weights or score turned non-finite, or it skipped every step.
        status: (points, seeds). Why it ended, as `Run.status` says it. One that halving cut has "stopped early".
        steps: (points, seeds). The step at which it was last scored, or 0.
        best_steps: (points, seeds). The step that its score and weights come from, or -1.
        curves: (points, seeds, at most 100). Its mean training loss over each span of steps, or NaN.
        curve_steps: The step at which each span ends.
        evaluations: (evaluations, points, seeds). The monitored score at each evaluation, or NaN where none was made.
        evaluation_steps: The step of each evaluation: those of the schedule, and the end of each round.
        history: If there are several scores, each by name, in the form of `evaluations`.
        lineage: In a population, who copied whom.
        finished: False after Ctrl-C or an exception.
        invalid: For each point whose values do not go together, the reason. Such a point is not run.
        errors: In `tune`, by (point, seed), the error of each trial that raised. Its status is "failed".
        from_folder: How many trials already had a score in `checkpoint_dir`.
        unit: What all the steps above count: "step", or "epoch" if `epochs` was given and batch sizes differ.
        goal: Its `monitor` and `maximize`.
        sampling_rate: Under DP-SGD, for each point, a row's chance to be in a batch. Otherwise None.
    """

    __repr__ = tables.summary
    importance = importance.importance
    to_dataframe = exports.to_dataframe
    to_optuna = exports.to_optuna
    plot_curves = curves.plot_curves
    plot_scores = scores.plot_scores
    plot_sensitivity = sensitivity.plot_sensitivity
    plot_heatmap = heatmap.plot_heatmap
    plot_parallel_coordinates = parallel.plot_parallel_coordinates
    plot_schedule = curves.plot_schedule

    @classmethod
    def of(cls, points: Points, table: TrialTable, finished: bool, from_folder: int = 0) -> "SweepResult":
        study, goal, table = points.study, points.study.goal, table.head(points.size)
        space, ended = (
            Space(one.columns, [Part(part.dimensions) for part in one.parts], one.part_of)
            for one in (points.used_space(), table.cohort.space)
        )
        latest = Latest.of(table, *np.indices(table.reached.shape))
        round_steps, evaluation_steps = (
            np.array([one.stop for one in table.rounds]),
            np.array(table.evaluation_steps),
        )
        round_scores = goal.score(np.moveaxis(table.columns["costs"], 2, 0))
        # Before the study grew, a trial may have gone further than it now counts.
        counted = latest.round_ends if finished else table.reached

        def by_evaluation(column: np.ndarray) -> np.ndarray:
            values = np.moveaxis(column, 2, 0).copy()
            values[evaluation_steps[:, None, None] > counted] = np.nan
            return values

        evaluations, ends = (
            by_evaluation(table.columns["evaluations"]),
            np.searchsorted(evaluation_steps, round_steps),
        )
        evaluations[ends] = np.where(np.isinf(round_scores), round_scores, evaluations[ends])
        curves, curve_steps = _mean_curves(study, table, counted)
        return cls(
            space=space,
            hyperparams=ended.columns,
            scores=goal.score(np.where(np.isnan(latest.costs), np.inf, latest.costs)),
            metrics=latest.metrics,
            diverged=latest.has_diverged,
            status=np.array(ENDINGS)[latest.endings],
            steps=latest.steps,
            best_steps=latest.scored_at,
            curves=curves,
            curve_steps=curve_steps,
            evaluations=evaluations,
            evaluation_steps=evaluation_steps,
            history={name: by_evaluation(column) for name, column in table.history.items()},
            lineage=table.cohort.lineage,
            finished=finished,
            invalid={point: _reason(error) for point, error in sorted(points.invalid.items())},
            errors=table.errors(),
            from_folder=from_folder,
            unit=study.unit,
            goal=goal,
            sampling_rate=_sampling_rates(points, table),
            _round_scores=round_scores,
            _round_steps=round_steps,
            _ended=ended,
            _seeds=study.seeds,
            _folds=study.folds,
            _winner=_winner(points, table, space, finished),
            _is_search=bool(points.searches),
            _repeat=functools.partial(repeated, study),
        )


def winning_weights(points: Points, table: TrialTable, finished: bool) -> Weights | None:
    best = table.best
    if best is None or (finished and best.round < len(table.rounds) - 1):
        return None
    return points.structures[best.structure].traced.weights_of(best.weights)


def _winner(points: Points, table: TrialTable, space: Space, finished: bool) -> Winner | None:
    best, weights = table.best, winning_weights(points, table, finished)
    if best is None or weights is None:
        return None
    schedule = changes_of(space, table.cohort.lineage, best.point, table.rounds[best.round].stop)
    score = float(points.study.goal.score(table.mean_costs(best.round, best.point)))
    weights, skeleton = points.structures[best.structure].traced.model_parts(weights, schedule[0][1])
    model = skeleton.model(weights, inference=True)
    return Winner(best.point, schedule[-1][1], score, best.seed, model, weights.model_state, schedule)


def _sampling_rates(points: Points, table: TrialTable) -> np.ndarray | None:
    rows, rates = points.study.training_rows, np.full(points.size, np.nan)
    for number, structure in enumerate(points.structures):
        if structure.traced.secret is not None:
            rates[table.cohort.structures == number] = (structure.traced.batch_size or rows) / rows
    return None if np.isnan(rates).all() else rates


def _reason(error: Exception) -> str:
    return str(error) or type(error).__name__


def _mean_curves(study: Study, table: TrialTable, counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The table holds each span's sum over the full stride, although a trial may stop within a span."""
    stride = study.curve_stride
    starts = np.arange(study.curve_length) * stride
    taken = np.minimum(table.reached, table.ended_at)
    counts = np.clip(taken[..., None] - starts.astype(np.int32), 0, stride).astype(table.curves.dtype)
    is_bad = ~np.isfinite(table.curves)
    is_past_the_end = (table.endings == DIVERGED)[..., None] & np.logical_or.accumulate(is_bad, axis=-1)
    counts[is_bad | is_past_the_end | (counted[..., None] <= starts)] = 0
    with np.errstate(all="ignore"):
        curves = np.where(counts > 0, table.curves * (stride / counts), np.nan)
    return curves, np.minimum(starts + stride, study.steps)
