"""The compiled programs of one structure, and the running of a chunk through them."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import xla
from gradx.drivers import scoring
from gradx.drivers.data import rows_at, shuffled, window_length
from gradx.drivers.leaves import size_in_bytes
from gradx.drivers.loop import ALL_SKIPPED, DIVERGED, TrainState, take_steps
from gradx.drivers.problem import REFRESH_BATCHES
from gradx.drivers.progress import FIRST_LENGTH, next_length
from gradx.drivers.scoring import Scores
from gradx.drivers.tracing import Traced
from gradx.sweeps.chunks import Chunk, Per
from gradx.sweeps.spaces import Space
from gradx.sweeps.stacks import Held, Stack, stacked
from gradx.sweeps.structures import values_at
from gradx.sweeps.study import CURVE_POINTS
from gradx.sweeps.traced_trial import FLAG, INDEX, TracedTrial, Verdict
from gradx.sweeps.trial_table import RUNNING, Evaluation, Job, Outcome, TrialTable

# Optimising an initialiser's random numbers takes a second or two, which only this much work repays.
_UNOPTIMISED_BYTES = 2**26
_KEPT_START_BYTES = 2**26


class ChunkRunner:
    """Start, advance and score, for chunks of one shape. Step bounds are traced, so rounds share them.

    With `holds_states`, trials that will train again wait on the device.
    """

    def __init__(
        self,
        trial: TracedTrial,
        chunk: Chunk,
        columns: int,
        structures: int,
        put: Callable[[Any], Any],
        holds_states: bool,
    ) -> None:
        self.trial, self.chunk, self._holds_states = trial, chunk, holds_states
        study, device = trial.study, chunk.devices[0]
        self._on_cpu = xla.platform_of(device) == "cpu"
        self._window = window_length(trial.rows_a_step and trial.rows_a_step * chunk.seeds)
        self._arrays, self._scoring_arrays = put(chunk.sharding(Per.CHUNK))
        self._call_length = FIRST_LENGTH
        self._rows = functools.lru_cache(maxsize=64)(self._make_rows)
        self._shuffle = functools.lru_cache(maxsize=4 * chunk.seeds)(shuffled)
        self._compiled: dict[str, Any] = {}
        # Unless a value shapes the first state, every chunk of the same seeds begins from one copy.
        self._starts: dict[tuple[int, ...], list[Array]] = {}
        copies = structures * len(study.seeds)
        affordable = copies == 1 or copies * chunk.points * trial.layout.bytes < _KEPT_START_BYTES
        self._keeps_starts = trial.starts_alike and affordable
        draws = len(study.seeds) * (1 if self._keeps_starts else columns)
        param_bytes = size_in_bytes(trial.state.weights.params)
        self._options: dict[str, Any] = {
            "advance": xla.light_optimisation(device, trial.step.program.has_loop),
            "score": xla.light_optimisation(device),
        }
        if self._on_cpu and draws * param_bytes < _UNOPTIMISED_BYTES:
            self._options["start"] = xla.quick_compilation(device)

    # Compiling

    def builders(self) -> list[Callable[[], None]]:
        """A call for each program, which compiles it unless it is in the cache."""
        trial = self.trial
        first = (Per.POINT, trial.values), (Per.SEED, trial.study.seeds.shape)
        state = Per.TRIAL, trial.layout.shapes
        data = (Per.CHUNK, trial.scoring_arrays), (Per.SEED, trial.refresh_table)
        moment = (Per.TRIAL, trial.is_running), (Per.CHUNK, INDEX), (Per.CHUNK, FLAG)

        def build(name: str, traced: Traced, *arguments: Any) -> None:
            self._compiled[name] = self.chunk.compile_each(name, traced, arguments, self._options.get(name))

        builders: list[Callable[[], None]] = [
            self._build_advance,
            functools.partial(build, "start", trial.start, *first),
            functools.partial(build, "score", trial.score, *first, state, *data, *moment),
        ]
        if trial.conclude:
            scored = (Per.TRIAL, trial.weights_layout.shapes), (Per.TRIAL, trial.score_shape)
            builders.append(
                functools.partial(build, "conclude", trial.conclude, *first, state, *scored, *moment)
            )
        return builders

    def _build_advance(self) -> None:
        """Under vmap, a cond on a batched counter runs both sides, so counters stay unbatched if they can.

        They can if they start the same in every trial and vmap proves that a step keeps them so.
        """
        trial, study = self.trial, self.trial.study
        rows = trial.rows_a_step and jax.ShapeDtypeStruct((self._window, trial.rows_a_step), np.int32)
        arguments = (
            (Per.TRIAL, trial.layout.shapes),
            (Per.TRIAL, trial.curve),
            (Per.TRIAL, trial.is_running),
            (Per.CHUNK, (INDEX, INDEX, INDEX)),
            (Per.POINT, trial.values),
            (Per.SEED, study.seeds.shape),
            (Per.CHUNK, study.dataset.batch_shapes(None)),
            (Per.SEED, rows),
            (Per.TRIAL, trial.noise),
        )

        def build(counters: list[int]) -> None:
            static = (
                self.chunk,
                tuple(counters),
                not self._on_cpu,
                trial.has_diverged.program,
            )
            options = self._options.get("advance")
            self._compiled["advance"] = self.chunk.compile(
                "advance", _advance, static, trial.step, arguments, options
            )

        outermost = [i for i in trial.counters if trial.layout.names[i] == "opt_state/count"]
        for counters in filter(None, (trial.counters, outermost)):
            with contextlib.suppress(ValueError):
                return build(counters)
        return build([])

    # Running

    def run(
        self, job: Job, stop: int, table: TrialTable, halt: threading.Event, advanced: Callable[[int], None]
    ) -> Outcome:
        """Trains the job's trials up to `stop` and scores them, unless `halt` is set on the way."""
        trial, study = self.trial, self.trial.study
        lanes = _Lanes(trial, self.chunk, job, table)
        if job.start == 0:
            lanes.leaves = self._starts.get(lanes.seeds) or self._compiled["start"](lanes.values, lanes.words)
            if self._keeps_starts:
                self._starts[lanes.seeds] = lanes.leaves
        schedule = study.schedule if study.is_schedule_given or trial.learns_from_evaluations else []
        due = [step for step in schedule if job.start < step < stop or step == job.start == 0]
        for target in due:
            if not self._train(lanes, target, halt, advanced):
                return self._outcome(lanes)
            if lanes.is_running.any():
                self._evaluate(lanes, is_on_schedule=True)
        if not self._train(lanes, stop, halt, advanced):
            return self._outcome(lanes)
        verdict = self._evaluate(lanes, is_on_schedule=stop in schedule)
        status = np.asarray(verdict.status)
        lanes.end(status, where=(status == ALL_SKIPPED) | (stop == study.steps), step=stop)
        return self._outcome(lanes, verdict)

    def _train(
        self, lanes: "_Lanes", target: int, halt: threading.Event, advanced: Callable[[int], None]
    ) -> bool:
        """Takes steps up to `target`, and says whether it got there."""
        job = lanes.job
        while (step := lanes.step) < target:
            if step > job.start and halt.is_set():
                return False
            until = target
            # A trial that has diverged trains until its curve shows that, or the curve would depend on timing.
            is_spoiled = (lanes.endings == DIVERGED) & ~np.isfinite(lanes.curves).all(axis=-1)
            if (is_wanted := (lanes.ended_at > step) & ~is_spoiled).any():
                until = min(target, step - step % self._window + self._window, step + self._call_length)
                curves, diverged = self._advance(lanes, until)
                lanes.curves = np.where(is_wanted[..., None], curves, lanes.curves)
                lanes.end(DIVERGED, where=diverged, step=target)
            advanced((until - step) * len(job.points) * len(job.seeds))
            lanes.step = until
        return True

    def _advance(self, lanes: "_Lanes", until: int) -> tuple[np.ndarray, np.ndarray]:
        study, step, began = self.trial.study, lanes.step, time.perf_counter()
        rows = self._rows(lanes.seeds, step - step % self._window, self._window, self.trial.rows_a_step)
        is_running = None if self.trial.is_running is None else lanes.is_running
        span = np.int32(step), np.int32(until), np.int32(study.curve_stride)
        # No shape depends on the number of steps, so a longer study compiles nothing.
        curves = np.zeros((*lanes.endings.shape, CURVE_POINTS), lanes.curves.dtype)
        curves[..., : study.curve_length] = lanes.curves
        lanes.leaves, curves, diverged = self._compiled["advance"](
            lanes.leaves, curves, is_running, span, lanes.values, lanes.words, self._arrays, rows, lanes.noise
        )
        curves, diverged = np.asarray(curves)[..., : study.curve_length], np.asarray(diverged)
        self._call_length = next_length(self._call_length, until - step, time.perf_counter() - began)
        return curves, diverged

    def _make_rows(
        self, seeds: tuple[int, ...], first: int, steps: int, batch_size: int | None
    ) -> Array | None:
        study = self.trial.study
        if batch_size is None:
            return None
        table = np.zeros((len(seeds), steps, batch_size), np.int32)
        read = min(steps, max(study.steps - first, REFRESH_BATCHES))
        for rows, seed in zip(table, seeds, strict=True):
            shuffle = self._shuffle(study.seeds.key_words(seed), study.training_rows, batch_size)
            rows[:read] = shuffle(first, read)
        return jax.device_put(table, self.chunk.sharding(Per.SEED))

    def _evaluate(self, lanes: "_Lanes", is_on_schedule: bool) -> Verdict:
        """The end of a round that is not on the schedule ranks the trials, and leaves their training alone."""
        trial, study, is_running = self.trial, self.trial.study, lanes.is_running
        arrays, rows = (self._scoring_arrays, None), None
        if trial.refreshes:
            arrays = self._scoring_arrays, self._arrays
            rows = self._rows(lanes.seeds, 0, REFRESH_BATCHES, trial.batch_size)
        first = lanes.values, lanes.words, lanes.leaves
        mask = None if trial.is_running is None else is_running
        moment = mask, np.int32(lanes.step), np.bool_(lanes.step == study.steps)
        scores, verdict = self._compiled["score"](*first, arrays, rows, *moment)
        scores = jax.tree.map(np.asarray, scores)
        if trial.evaluates_on_host:
            weights = verdict
            scores = self._with_host_scores(scores, lanes, Stack(weights, self._on_cpu))
        evaluation = lanes.evaluations[lanes.step] = Evaluation.of(scores, study.goal, is_running)
        if trial.evaluates_on_host:
            score = evaluation.scores.astype(trial.score_shape.dtype)
            verdict = self._compiled["conclude"](*first, weights, score, *moment)
        if is_on_schedule and verdict.leaves is not None:
            lanes.leaves = verdict.leaves
            lanes.end(
                np.asarray(verdict.status), where=~np.asarray(verdict.has_patience_left), step=lanes.step
            )
        return verdict

    def _with_host_scores(self, validated: Scores | None, lanes: "_Lanes", weights: Stack) -> Scores:
        """`evaluate` never sees a trial that has stopped, nor one that only pads the chunk."""
        job, trial, shape = lanes.job, self.trial, lanes.endings.shape
        places = np.argwhere(lanes.is_running[: len(job.seeds), : len(job.points)])
        if not len(places):
            return np.full(shape, np.nan)
        each = [
            trial.on_host(
                trial.weights_of(weights.row(row, column)), lanes.space[job.points[column]], lanes.seeds[row]
            )
            for row, column in places.tolist()
        ]
        for scores in each:
            scoring.require_alike(scores, each[0])

        def gathered(*values: np.ndarray) -> np.ndarray:
            filled = np.full(shape + values[0].shape, np.nan)
            filled[tuple(places.T)] = values
            return filled

        return scoring.joined(validated, jax.tree.map(gathered, *each))

    def _outcome(self, lanes: "_Lanes", verdict: Verdict | None = None) -> Outcome:
        """Without a verdict, the job was halted."""
        state = Stack(lanes.leaves, self._on_cpu)
        kept = functools.partial(Held, state) if self._holds_states else state.row
        outcome = Outcome(lanes.step, lanes.curves, lanes.endings, lanes.ended_at, lanes.evaluations, kept)
        if verdict is None:
            return outcome
        scores, scored_at = lanes.evaluations[lanes.step].scores, np.full(lanes.endings.shape, lanes.step)
        if verdict.best_step is not None:
            scores, scored_at = (
                np.asarray(verdict.best_score),
                np.asarray(verdict.best_step) // self.trial.span,
            )
        # A trial that has skipped every step has failed, whatever its first weights score.
        has_score = np.isfinite(scores) & (lanes.endings != ALL_SKIPPED)
        costs = np.where(has_score, self.trial.study.goal.cost(scores), np.inf)
        return outcome._replace(
            costs=costs, scored_at=scored_at, weights=Stack(verdict.weights, self._on_cpu).row
        )


class _Lanes:
    """A job's trials on their way, padded to the chunk, with leading axes (seeds, points)."""

    def __init__(self, trial: TracedTrial, chunk: Chunk, job: Job, table: TrialTable) -> None:
        study, (points, seeds) = trial.study, chunk.pad(job.points, job.seeds)
        self.job, self.step, self.seeds = job, job.start, tuple(seeds.tolist())
        self.space: Space = table.cohort.space
        self.values, self.words = values_at(self.space, trial.values, points), study.seeds.words[seeds]
        self.evaluations: dict[int, Evaluation] = {}
        self.leaves: list[Any] = []
        self.noise = None
        if (secret := trial.secret) is not None:
            self.noise = self._each(
                lambda i, seed: study.noise_entropy(secret, i, self.space[i], seed), points
            )
            self.noise = np.array(self.noise)
        shape, trials = (len(seeds), len(points)), (points[None, :], seeds[:, None])
        if job.start == 0:
            self.curves = np.zeros((*shape, study.curve_length), table.curves.dtype)
            self.endings, self.ended_at = np.full(shape, RUNNING), np.full(shape, study.steps)
        else:
            self.curves, self.endings, self.ended_at = (
                table.curves[trials],
                table.endings[trials],
                table.ended_at[trials],
            )
            self.leaves = stacked(self._each(lambda *trial: table.states[trial], points), trial.layout.shapes)

    def _each(self, function: Callable[[int, int], Any], points: np.ndarray) -> Any:
        return [[function(point, seed) for point in points.tolist()] for seed in self.seeds]

    @property
    def is_running(self) -> np.ndarray:
        return self.endings == RUNNING

    def end(self, ending: Any, where: Any, step: int) -> None:
        """A trial keeps the first ending that it is given."""
        where = where & self.is_running
        if where.any():
            self.endings = np.where(where, ending, self.endings)
            self.ended_at = np.where(where, step, self.ended_at)


def _advance(
    chunk: Chunk,
    counters: Sequence[int],
    in_blocks: bool,
    has_diverged: Callable[..., Any],
    traced: Traced,
    leaves: list[Array],
    curves: Array,
    is_running: Array | None,
    span: tuple[Array, Array, Array],
    *inputs: Any,
) -> tuple[list[Array], Array, Array]:
    """Trains a device's part of a chunk between two steps. The leaves at `counters` are kept once for all its trials.

    `span` is the first step, the step to stop at, and how many steps make one point of a curve.
    """
    first, stop, stride = span

    def split(leaves: list[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
        own = dict(enumerate(leaves))
        return own, {i: own.pop(i) for i in counters}

    def join(own: dict[int, Any], shared: dict[int, Any]) -> list[Any]:
        return [leaf for _, leaf in sorted((own | shared).items())]

    def one_trial(
        own: Any, shared: Any, index: Array, values: Any, words: Array, arrays: Any, rows: Any, noise: Any
    ) -> tuple:
        leaves, loss = traced(values, words, join(own, shared), arrays, rows_at(rows, index), index, noise)
        return *split(leaves), loss

    def step(state: TrainState) -> tuple[TrainState, Array]:
        own, shared, loss = all_trials(state.weights, state.opt_state, state.step, *inputs)
        return TrainState(state.step, own, shared), loss

    def check(*trees: Any) -> tuple[Array, ...]:
        return tuple(has_diverged([], jax.tree.leaves(trees)))

    takes = Per.TRIAL, Per.CHUNK, Per.CHUNK, Per.POINT, Per.SEED, Per.CHUNK, Per.SEED, Per.TRIAL
    all_trials = chunk.vectorize(one_trial, takes, (Per.TRIAL, Per.CHUNK, Per.TRIAL))
    # The counters of a trial that has stopped may have fallen behind.
    lane = 0 if is_running is None else jnp.argmax(is_running)
    own, shared = split(leaves)
    start = TrainState(first, own, {i: leaf.ravel()[lane] for i, leaf in shared.items()})  # type: ignore[arg-type]
    log = jnp.moveaxis(curves, -1, 0)
    end, log = take_steps(step, start, stop - first, log, stride=stride, in_blocks=in_blocks)
    shared = {i: jnp.broadcast_to(leaf, curves.shape[:-1]) for i, leaf in end.opt_state.items()}
    after, curves = join(end.weights, shared), jnp.moveaxis(log, 0, -1)  # type: ignore[arg-type]
    (diverged,) = chunk.vectorize(check, [Per.TRIAL] * 3, [Per.TRIAL])(leaves, after, curves)
    return after, curves, diverged
