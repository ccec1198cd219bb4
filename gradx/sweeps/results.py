"""What `sweep` returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradx.core.extras import require
from gradx.sweeps import pictures
from gradx.sweeps.ledger import Ledger
from gradx.sweeps.spaces import Space
from gradx.sweeps.standings import Standings, Winner, changes_of
from gradx.sweeps.study import Study, TracedTrial
from gradx.sweeps.tables import label, summary


class SweepResult(Standings):
    """The outcome of `sweep`. Print it for a table of the best points. Each `plot_` method returns its axes."""

    __repr__ = summary
    plot_curves = pictures.plot_curves
    plot_sensitivity = pictures.plot_sensitivity
    plot_heatmap = pictures.plot_heatmap
    plot_parallel_coordinates = pictures.plot_parallel_coordinates
    plot_schedule = pictures.plot_schedule

    @classmethod
    def of(
        cls, study: Study, space: Space, trials: Sequence[TracedTrial], ledger: Ledger, finished: bool
    ) -> "SweepResult":
        stops = np.array([one.stop for one in ledger.rounds])
        scored = ~np.isnan(ledger.evaluations)
        last = len(stops) - 1 - np.argmax(scored[::-1], axis=0)
        scores = np.take_along_axis(ledger.evaluations, last[None], axis=0)[0]
        curves, curve_steps = _mean_curves(study, trials, ledger)
        winner, champion, lineage = None, ledger.champion, ledger.cohort.lineage
        if champion and (champion.round == len(stops) - 1 or not finished):
            trial = trials[champion.structure]
            params, model_state, buffers = trial.weights_of(champion.weights)
            schedule = changes_of(space, lineage, champion.point, stops[champion.round])
            score = float(ledger.evaluations[champion.round, champion.point].mean(dtype=np.float64))
            params = trial.skeleton.fill(params, buffers, inference=True)
            winner = Winner(
                champion.point, schedule[-1][1], score, champion.seed, params, model_state, schedule
            )
        return cls(
            space=space,
            hyperparams=ledger.cohort.space.columns,
            scores=np.where(np.isnan(scores), np.inf, scores),
            diverged=np.isinf(scores),
            steps=np.where(np.isnan(scores), 0, stops[last]),
            curves=curves,
            curve_steps=curve_steps,
            evaluations=ledger.evaluations,
            evaluation_steps=stops,
            lineage=lineage,
            finished=finished,
            _seeds=study.seeds,
            _winner=winner,
        )

    def to_dataframe(self) -> Any:
        """One row a trial, in the order of the space. A name that is also a column's gains a `_`."""
        points, seeds = self.scores.shape
        own = {
            "point": np.arange(points).repeat(seeds),
            "seed": np.tile(np.arange(seeds), points),
            "score": self.scores.ravel(),
            "diverged": self.diverged.ravel(),
            "steps": self.steps.ravel(),
            "rank": (np.argsort(self.ranking) + 1).repeat(seeds),
        }
        values = {
            name + "_" * (name in own): [
                label(value) if callable(value) else value for value in column.repeat(seeds, axis=0)
            ]
            for name, column in self.hyperparams.items()
        }
        return require("pandas", "dataframe").DataFrame(values | own)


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
