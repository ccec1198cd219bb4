"""Taking a sweep through its rounds.

Work goes in waves. At the end of one the workers stop, the processes exchange what they have done, and the
table is saved. With one process and no checkpoints, a wave is a whole round.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradx.drivers.progress import Bar
from gradx.sweeps.points import Points
from gradx.sweeps.pool import run_jobs
from gradx.sweeps.processes import gather, sharing_errors
from gradx.sweeps.reporting import Reporter, TrialReport
from gradx.sweeps.resuming import Checkpoints
from gradx.sweeps.search_halving import SearchHalving
from gradx.sweeps.strategies import Cohort, Strategy
from gradx.sweeps.sweep_result import SweepResult
from gradx.sweeps.trial_table import Candidate, Job, TrialTable

_SELECTION_STREAM = 0x5E1EC7
_EXCHANGE_SECONDS = 10.0


class Scheduler:
    """Decides which trials run next, and hands them to the workers."""

    def __init__(self, points: Points, strategy: Strategy, table: TrialTable) -> None:
        self.table, self.is_finished = table, False
        self._points, self._study, self._strategy = points, points.study, strategy
        self._checkpoints: Checkpoints | None = None
        self._unsaved = self._has_trained = False
        self._from_folder = 0
        self._halving: SearchHalving | None = None
        if points.is_halved_search:
            self._halving = SearchHalving(points, strategy.in_a_search(self._study.steps)[1])

    def resume(self, checkpoints: Checkpoints) -> None:
        """Saves from now on, and carries on from what was saved."""
        self._checkpoints, table = checkpoints, self.table
        if (saved := checkpoints.restore(table)) is not None:
            table.columns["costs"][saved["points"]] = saved["costs"]
            while not self._halving and table.round < saved["round"]:
                table.cohort = self._select()
                table.round += 1
            table.absorb(saved)
            if not self._halving:
                table.settle()
            self._from_folder = int((~np.isnan(table.columns["costs"][..., 0])).sum())

    def run(self, progress: bool | None, callback: Callable[[TrialReport], Any] | None) -> None:
        self._follow_halving()
        reporter = Reporter(callback, self.table, self._study.goal, self._strategy)
        total = self._work_until(len(self.table.rounds))
        if self._halving:
            total = self._halving.budget() * len(self._study.seeds) * self._study.steps
        with Bar(self._study.driver, total, self._work_done(), progress, self._study.unit) as bar:
            while self._advance(bar, reporter):
                with sharing_errors():
                    reporter.report(self.table)
                    if self._seconds_left() <= 0:
                        self.save()
                if any(gather(reporter.was_asked_to_stop)) and not self._is_done():
                    self.save()
                    return
        self._recover_best_weights()
        self.is_finished = True
        self._unsaved |= self._has_trained or bool(self._checkpoints and self._checkpoints.lacks_result)
        self.save()

    def result(self) -> SweepResult:
        return SweepResult.of(self._points, self.table, self.is_finished, self._from_folder)

    def save(self) -> None:
        # Until a trial has returned, the errors may have one cause that the user will mend.
        if self._checkpoints and self._unsaved and not (self.table.has_only_errors and self.table.errors()):
            self._checkpoints.save(self.table, self.is_finished)
            self._unsaved = False

    def _seconds_left(self) -> float:
        return self._checkpoints.seconds_left() if self._checkpoints else math.inf

    def _is_done(self) -> bool:
        table = self.table
        if self._halving:
            return not len(table.unfinished()) and not self._halving.next_batch(table)
        is_last_round = table.round + 1 == len(table.rounds) or not len(table.cohort.live)
        return is_last_round and self._points.is_complete and not len(table.unfinished())

    def _advance(self, bar: Bar, reporter: Reporter) -> bool:
        """Does the next piece of work, if there is one."""
        table, points = self.table, self._points
        if self._is_done():
            return False
        if len(table.unfinished()):
            points.build()
            self._wave(bar, reporter)
        elif self._halving:
            points.extend(self._halving.scores(table), self._halving.next_batch(table))
            points.plan(table.rounds)
            self._unsaved = True
        elif not points.is_complete:
            points.extend(table.mean_costs(table.round))
            points.plan(table.rounds)
            table.cohort, self._unsaved = points.cohort(), True
        else:
            self.table = table.next_round(self._select())
        self._follow_halving()
        return True

    def _follow_halving(self) -> None:
        if self._halving:
            self.table = self._halving.next_stage(self.table)

    def _recover_best_weights(self) -> None:
        """Retrains the best trial if its weights were discarded to save memory, before the study grew."""
        table = self.table
        if not len(ranked := table.ranked()):
            return
        point = int(ranked[0])
        if table.best and table.best[:2] == (table.round, point):
            return
        structure, seed = int(table.cohort.structures[point]), int(np.argmin(table.costs[point]))
        job = Job(structure, np.array([point]), np.array([seed]), 0)
        self._points.build()
        runner = self._points.runners[structure]
        outcome = runner.run(job, self._study.steps, table, threading.Event(), lambda steps: None)
        table.best = Candidate(table.round, point, seed, structure, outcome.weights(0, 0))
        self._unsaved = True

    def _select(self) -> Cohort:
        def mutable(structure: int) -> set[str]:
            return set(self._points.structures[structure].traced_names) - set(self._study.init_args)

        table = self.table
        generator = np.random.default_rng([*table.seeds.words[0].tolist(), table.round, _SELECTION_STREAM])
        return self._strategy.select(
            table.cohort, table.ranked(), table.rounds[table.round], generator, mutable
        )

    def _wave(self, bar: Bar, reporter: Reporter) -> None:
        table, runners, halt, done = self.table, self._points.runners, threading.Event(), [self._work_done()]
        unfinished = table.unfinished()
        by_structure = unfinished[np.argsort(table.cohort.structures[unfinished], kind="stable")]
        mine = np.sort(by_structure[jax.process_index() :: jax.process_count()])
        before = table.reached[mine]
        seconds = self._seconds_left()
        if jax.process_count() > 1:
            seconds = gather(seconds if self._checkpoints else _EXCHANGE_SECONDS)[0]
        deadline = time.monotonic() + seconds

        def advanced(steps: int) -> None:
            done.append(steps)
            if time.monotonic() > deadline:
                halt.set()

        def work(job: Job) -> None:
            table.record(
                job, runners[job.structure].run(job, table.rounds[table.round].stop, table, halt, advanced)
            )

        def tick() -> None:
            figures = {}
            if best := table.best:
                figures["best"] = float(self._study.goal.score(table.mean_costs(best.round, best.point)))
            bar.show(sum(done), **figures)
            reporter.report(table)
            if reporter.was_asked_to_stop:
                halt.set()

        self._unsaved = self._has_trained = True
        jobs = table.jobs(mine, [runner.chunk for runner in runners])
        with sharing_errors():
            run_jobs(work, jobs, min(self._points.threads, len(jobs)), halt, tick)
        if jax.process_count() > 1:
            changed = mine[(table.reached[mine] != before).any(axis=1)]
            messages = gather(table.export(changed))
            self._unsaved = False  # A table that Ctrl-C finds half merged must not be saved.
            for sender, entries in enumerate(messages):
                if sender != jax.process_index():
                    table.absorb(entries)
            self._unsaved = True

    def _work_until(self, round: int) -> int:
        """The steps of all trials in the rounds before that one."""
        rounds = self.table.rounds[:round]
        lengths = np.diff([0, *(one.stop for one in rounds)]).tolist()
        return len(self._study.seeds) * sum(
            one.points * length for one, length in zip(rounds, lengths, strict=True)
        )

    def _work_done(self) -> Any:
        table = self.table
        if self._halving:
            return int(table.reached.sum(dtype=np.int64))
        start = table.rounds[table.round - 1].stop if table.round else 0
        reached = table.reached[table.cohort.live].clip(start, table.rounds[table.round].stop)
        return self._work_until(table.round) + int((reached - start).sum(dtype=np.int64))
