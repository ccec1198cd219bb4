"""Taking a sweep through its rounds.

Work goes in waves. At the end of one the workers stop, the processes exchange what they have done, and the
books are saved. With one process and no checkpoints, a wave is a whole round.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from gradx.drivers.folder import Folder
from gradx.drivers.progress import Bar
from gradx.sweeps.ledger import Ledger
from gradx.sweeps.pool import run_jobs
from gradx.sweeps.processes import gather, sharing_errors
from gradx.sweeps.programs import Job, Program
from gradx.sweeps.strategies import Cohort, Strategy
from gradx.sweeps.study import Study

_SELECTION_STREAM = 0x5E1EC7
_EXCHANGE_SECONDS = 10.0


class Runner:
    def __init__(
        self, study: Study, strategy: Strategy, programs: Sequence[Program], ledger: Ledger, workers: int
    ) -> None:
        self.ledger = ledger
        self._study, self._strategy, self._programs, self._workers = study, strategy, programs, workers
        self._folder: Folder | None = None
        self._seconds: float | None = None
        self._unsaved = False

    @property
    def is_finished(self) -> bool:
        ledger = self.ledger
        return not len(ledger.unfinished()) and (
            ledger.round + 1 == len(ledger.rounds) or not len(ledger.cohort.live)
        )

    def resume(self, open_folder: Callable[[], tuple[Folder, Any]], seconds: float | None) -> None:
        """Saves from now on, and carries on from what was saved. Only process 0 touches the folder."""
        self._seconds, saved = seconds, None
        with sharing_errors():
            if jax.process_index() == 0:
                self._folder, saved = open_folder()
        if (saved := gather(saved)[0]) is not None:
            self.ledger.evaluations[:] = saved["evaluations"]
            while self.ledger.round < saved["round"]:
                self.ledger.cohort = self._select()
                self.ledger.round += 1
            self.ledger.absorb(saved)

    def run(self, progress: bool | None) -> None:
        if self.is_finished:
            return
        with Bar("sweep", self._work_until(len(self.ledger.rounds)), self._work_done(), progress) as bar:
            builders = [build for program in self._programs for build in program.builders()]
            run_jobs(lambda build: build(), builders, max(3, self._workers))
            while not self.is_finished:
                if len(self.ledger.unfinished()):
                    self._wave(bar)
                else:
                    self.ledger = self.ledger.next_round(self._select())
                with sharing_errors():
                    if self._folder and self._folder.seconds_left(self._seconds) <= 0:
                        self.save()
        self.save()

    def save(self) -> None:
        if self._folder and self._unsaved:
            self._folder.save(self.ledger.export(np.arange(len(self.ledger.reached))))
            self._unsaved = False

    def _select(self) -> Cohort:
        def mutable(structure: int) -> set[str]:
            return set(self._programs[structure].trial.values) - set(self._study.init_args)

        ledger = self.ledger
        generator = np.random.default_rng(
            [*self._study.seeds.words[0].tolist(), ledger.round, _SELECTION_STREAM]
        )
        ended = ledger.rounds[ledger.round]
        return self._strategy.select(ledger.cohort, ledger.ranked(ledger.round), ended, generator, mutable)

    def _wave(self, bar: Bar) -> None:
        ledger, halt, done = self.ledger, threading.Event(), [self._work_done()]
        unfinished = ledger.unfinished()
        by_structure = unfinished[np.argsort(ledger.cohort.structures[unfinished], kind="stable")]
        mine = np.sort(by_structure[jax.process_index() :: jax.process_count()])
        before = ledger.reached[mine]
        seconds = self._folder.seconds_left(self._seconds) if self._folder else math.inf
        if jax.process_count() > 1:
            seconds = gather(seconds if self._folder else _EXCHANGE_SECONDS)[0]
        deadline = time.monotonic() + seconds

        def advanced(steps: int) -> None:
            done.append(steps)
            if time.monotonic() > deadline:
                halt.set()

        def work(job: Job) -> None:
            stop, program = ledger.rounds[ledger.round].stop, self._programs[job.structure]
            ledger.record(
                job, program.run(job, stop, ledger.cohort.space, ledger.states, ledger.curves, halt, advanced)
            )

        def tick() -> None:
            best = ledger.champion
            figures = {"best": float(ledger.evaluations[best.round, best.point].mean())} if best else {}
            bar.show(sum(done), **figures)

        self._unsaved = True
        jobs = ledger.jobs(mine, [program.chunk for program in self._programs])
        with sharing_errors():
            run_jobs(work, jobs, max(1, min(self._workers, len(jobs))), halt, tick)
        if jax.process_count() > 1:
            changed = mine[(ledger.reached[mine] != before).any(axis=1)]
            messages = gather(ledger.export(changed))
            self._unsaved = False  # Books that Ctrl-C finds half merged must not be saved.
            for sender, entries in enumerate(messages):
                if sender != jax.process_index():
                    ledger.absorb(entries)
            self._unsaved = True

    def _work_until(self, round: int) -> int:
        """The steps of all trials in the rounds before that one."""
        rounds = self.ledger.rounds[:round]
        lengths = np.diff([0, *(one.stop for one in rounds)]).tolist()
        return len(self._study.seeds) * sum(
            one.points * length for one, length in zip(rounds, lengths, strict=True)
        )

    def _work_done(self) -> Any:
        ledger = self.ledger
        start = ledger.rounds[ledger.round - 1].stop if ledger.round else 0
        return self._work_until(ledger.round) + int((ledger.reached[ledger.cohort.live] - start).sum())
