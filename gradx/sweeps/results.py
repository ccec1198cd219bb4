"""What `sweep` returns."""

from collections.abc import Sequence

import numpy as np

from gradx.drivers.models import Weights
from gradx.sweeps import exports, importance, pictures
from gradx.sweeps.ledger import Ledger
from gradx.sweeps.roster import Roster
from gradx.sweeps.spaces import Part, Space
from gradx.sweeps.standings import Standings, Winner, changes_of
from gradx.sweeps.study import Study
from gradx.sweeps.tables import summary
from gradx.sweeps.traced_trial import TracedTrial


class SweepResult(Standings):
    """The outcome of `sweep`. Print it for a table of the best points. Each `plot_` method returns its axes.

    Attributes:
        space: The points, as they began. In a search, those that it chose.
        hyperparams: Each name's value at each point, or None where it has none. In a population, as they ended.
        scores: (points, seeds). Each trial's last score; the worst infinity if it diverged or was never scored. With
            k folds, column `seed * k + fold` is one trial, here and wherever there is a seed.
        metrics: If there are several scores, each by name, as (points, seeds), with NaN where there is none.
        diverged: (points, seeds). Whether its loss, params or score turned non-finite.
        steps: (points, seeds). The step at which it was last scored, or 0.
        curves: (points, seeds, at most 100). Its mean training loss over each span of steps, or NaN.
        curve_steps: The step at which each span ends.
        evaluations: (rounds, points, seeds). The scores of each round, or NaN where there is none.
        evaluation_steps: The step at which each round ends.
        lineage: In a population, who copied whom.
        finished: False after Ctrl-C or an exception.
        invalid: For each point whose values do not go together, the reason. Such a point is not run.
        unit: What all the steps above count: "step", or "epoch" if `epochs` was given and batch sizes differ.
        goal: Its `monitor` and `maximize`.
    """

    __repr__ = summary
    importance = importance.importance
    to_dataframe = exports.to_dataframe
    to_optuna = exports.to_optuna
    plot_curves = pictures.plot_curves
    plot_sensitivity = pictures.plot_sensitivity
    plot_heatmap = pictures.plot_heatmap
    plot_parallel_coordinates = pictures.plot_parallel_coordinates
    plot_schedule = pictures.plot_schedule

    @classmethod
    def of(
        cls, roster: Roster, ledger: Ledger, finished: bool, estimates: np.ndarray | None
    ) -> "SweepResult":
        study, trials = roster.study, [structure.traced for structure in roster.structures]
        space, ended = (
            Space(one.columns, [Part(part.dimensions) for part in one.parts], one.part_of)
            for one in (roster.space, ledger.cohort.space)
        )
        stops = np.array([one.stop for one in ledger.rounds])
        scored = ~np.isnan(ledger.evaluations)
        last = len(stops) - 1 - np.argmax(scored[::-1], axis=0)
        sign, scores = study.goal.sign, np.take_along_axis(ledger.evaluations, last[None], axis=0)[0]
        metrics = {
            name: np.take_along_axis(table, last[None], axis=0)[0] for name, table in ledger.metrics.items()
        }
        curves, curve_steps = _mean_curves(study, trials, ledger)
        steps = np.where(np.isnan(scores), 0, stops[last])
        if finished and len(stops) > 1:  # Before the study grew, a trial may have gone further.
            curves[steps[..., None] <= np.arange(study.curve_length) * study.curve_stride] = np.nan
        winner, champion, lineage = None, ledger.champion, ledger.cohort.lineage
        if champion and (weights := winning_weights(roster, ledger, finished)):
            trial, (params, model_state, buffers) = trials[champion.structure], weights
            schedule = changes_of(space, lineage, champion.point, stops[champion.round])
            score = sign * float(ledger.evaluations[champion.round, champion.point].mean(dtype=np.float64))
            params = trial.skeleton.fill(params, buffers, inference=True)
            winner = Winner(
                champion.point, schedule[-1][1], score, champion.seed, params, model_state, schedule
            )
        return cls(
            space=space,
            hyperparams=ended.columns,
            scores=sign * np.where(np.isnan(scores), np.inf, scores),
            metrics={name: np.where(np.isnan(scores), np.nan, values) for name, values in metrics.items()},
            diverged=np.isinf(scores),
            steps=steps,
            curves=curves,
            curve_steps=curve_steps,
            evaluations=sign * ledger.evaluations,
            evaluation_steps=stops,
            lineage=lineage,
            finished=finished,
            invalid={point: _reason(error) for point, error in sorted(roster.invalid.items())},
            unit=study.unit,
            goal=study.goal,
            _ended=ended,
            _seeds=study.seeds,
            _folds=study.folds,
            _winner=winner,
            _estimates=estimates,
        )


def winning_weights(roster: Roster, ledger: Ledger, finished: bool) -> Weights | None:
    champion = ledger.champion
    if champion is None or (finished and champion.round < len(ledger.rounds) - 1):
        return None
    return roster.structures[champion.structure].traced.weights_of(champion.weights)


def _reason(error: Exception) -> str:
    return str(error) or type(error).__name__


def _mean_curves(
    study: Study, trials: Sequence[TracedTrial], ledger: Ledger
) -> tuple[np.ndarray, np.ndarray]:
    """The books hold each span's sum over the full stride, although a trial may stop within a span."""
    stride = study.curve_stride
    starts = np.arange(study.curve_length, dtype=np.int32) * stride
    counts = np.clip(ledger.reached.astype(np.int32)[..., None] - starts, 0, stride).astype(
        ledger.curves.dtype
    )
    strict = np.array([trial.strict for trial in trials])[ledger.cohort.structures, None, None]
    failed = ~np.isfinite(ledger.curves)
    counts[failed | (strict & np.logical_or.accumulate(failed, axis=-1))] = 0
    with np.errstate(all="ignore"):
        curves = np.where(counts > 0, ledger.curves * (stride / counts), np.nan)
    return curves, np.minimum(starts + stride, study.steps)
