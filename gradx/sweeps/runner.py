"""Taking a sweep through its rounds.

Work goes in waves. At the end of one the workers stop, the processes exchange what they have done, and the
books are saved. With one process and no checkpoints, a wave is a whole round.
"""

import math
import threading
import time
from typing import Any

import jax
import numpy as np

from gradx.drivers.progress import Bar
from gradx.sweeps import stored
from gradx.sweeps.archive import Archive
from gradx.sweeps.ledger import Candidate, Ledger
from gradx.sweeps.pool import run_jobs
from gradx.sweeps.processes import gather, sharing_errors
from gradx.sweeps.programs import Job
from gradx.sweeps.results import SweepResult, winning_weights
from gradx.sweeps.roster import Roster
from gradx.sweeps.strategies import Cohort, Strategy

_SELECTION_STREAM = 0x5E1EC7
_EXCHANGE_SECONDS = 10.0


class Runner:
    """Attributes:
    estimates: Once a search has finished, what its points are ranked by.
    """

    def __init__(self, roster: Roster, strategy: Strategy, ledger: Ledger) -> None:
        self.ledger, self.is_finished = ledger, False
        self.estimates: np.ndarray | None = None
        self._roster, self._study, self._programs, self._strategy = (
            roster,
            roster.study,
            roster.programs,
            strategy,
        )
        self._archive: Archive | None = None
        self._unsaved = self._has_trained = False

    def resume(self, archive: Archive) -> None:
        """Saves from now on, and carries on from what was saved."""
        self._archive, ledger = archive, self.ledger
        if (saved := archive.restore(list(ledger.rounds))) is not None:
            ledger.evaluations[:, saved["points"]] = saved["evaluations"]
            while ledger.round < saved["round"]:
                ledger.cohort = self._select()
                ledger.round += 1
            ledger.absorb(saved)
            ledger.settle()

    def run(self, progress: bool | None) -> None:
        with Bar(
            "sweep", self._work_until(len(self.ledger.rounds)), self._work_done(), progress, self._study.unit
        ) as bar:
            while self._advance(bar):
                with sharing_errors():
                    if self._seconds_left() <= 0:
                        self.save()
        self._crown()
        self.is_finished = True
        self._unsaved |= self._has_trained or bool(self._archive and self._archive.lacks_result)
        self.save()

    def result(self) -> SweepResult:
        return SweepResult.of(self._roster, self.ledger, self.is_finished, self.estimates)

    def save(self) -> None:
        if self._archive and self._unsaved:
            self._archive.save(self.ledger, self._stored_result)
            self._unsaved = False

    def _stored_result(self) -> dict[str, np.ndarray]:
        return stored.as_arrays(self.result(), winning_weights(self._roster, self.ledger, self.is_finished))

    def _seconds_left(self) -> float:
        return self._archive.seconds_left() if self._archive else math.inf

    def _advance(self, bar: Bar) -> bool:
        """Does the next piece of work, if there is one."""
        ledger, roster = self.ledger, self._roster
        if len(ledger.unfinished()):
            roster.build()
            self._wave(bar)
        elif not roster.is_complete:
            roster.extend(ledger.scores.mean(axis=1, dtype=np.float64))
            roster.plan(ledger.rounds)
            ledger.cohort, self._unsaved = roster.cohort(), True
        elif ledger.round + 1 < len(ledger.rounds) and len(ledger.cohort.live):
            self.ledger = ledger.next_round(self._select())
        else:
            return False
        return True

    def _crown(self) -> None:
        """Trains the winner's best seed again if its weights were let go, as a search or a grown study may have."""
        ledger = self.ledger
        estimates = self._roster.estimates(ledger.scores.mean(axis=1, dtype=np.float64))
        self.estimates = estimates if self._roster.searches else None
        point = int(np.argmin(estimates))
        if np.isinf(estimates[point]) or (ledger.champion and ledger.champion[:2] == (ledger.round, point)):
            return
        structure, seed = int(ledger.cohort.structures[point]), int(np.argmin(ledger.scores[point]))
        job, blank = Job(structure, np.array([point]), np.array([seed]), 0), np.zeros_like(ledger.curves)
        self._roster.build()
        outcome = self._programs[structure].run(
            job, self._study.steps, ledger.cohort.space, {}, blank, threading.Event(), lambda steps: None
        )
        ledger.champion = Candidate(ledger.round, point, seed, structure, outcome.weights(0, 0))
        self._unsaved = True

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
        seconds = self._seconds_left()
        if jax.process_count() > 1:
            seconds = gather(seconds if self._archive else _EXCHANGE_SECONDS)[0]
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
            sign = self._study.goal.sign
            figures = (
                {"best": sign * float(ledger.evaluations[best.round, best.point].mean())} if best else {}
            )
            bar.show(sum(done), **figures)

        self._unsaved = self._has_trained = True
        jobs = ledger.jobs(mine, [program.chunk for program in self._programs])
        with sharing_errors():
            run_jobs(work, jobs, max(1, min(self._roster.threads, len(jobs))), halt, tick)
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
        reached = ledger.reached[ledger.cohort.live].clip(start, ledger.rounds[ledger.round].stop)
        return self._work_until(ledger.round) + int((reached - start).sum())
