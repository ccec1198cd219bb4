"""The compiled programs of one structure, and the running of a chunk through them."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import xla
from gradx.drivers import compiling, scoring
from gradx.drivers.batches import Shuffle, rows_at, window_length
from gradx.drivers.leaves import size_in_bytes
from gradx.drivers.loop import take_steps
from gradx.drivers.objective import REFRESH_BATCHES
from gradx.drivers.progress import Pace
from gradx.drivers.tracing import Traced
from gradx.sweeps.chunks import Chunk, Per
from gradx.sweeps.spaces import Space
from gradx.sweeps.stacks import Held, Stack, stacked
from gradx.sweeps.structures import values_at
from gradx.sweeps.traced_trial import INDEX, TracedTrial

# Optimising an initialiser's random numbers takes a second or two, which only this much work repays.
_UNOPTIMISED_BYTES = 2**26
_KEPT_START_BYTES = 2**26


class Job(NamedTuple):
    """At most one chunk of trials, all of one structure and at one step."""

    structure: int
    points: np.ndarray
    seeds: np.ndarray
    start: int


class Outcome(NamedTuple):
    """A job's trials at `step`, with leading axes (seeds, points). `scores` is None if it was halted.

    Lower `scores` are better, and `metrics` has each named score as it came.
    """

    step: int
    curves: np.ndarray
    scores: np.ndarray | None
    state: Callable[[int, int], Any]
    weights: Callable[[int, int], np.ndarray]
    metrics: dict[str, np.ndarray]


class Program:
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
        self._window = min(study.steps, window_length(trial.rows_a_step and trial.rows_a_step * chunk.seeds))
        self._arrays, self._scoring_arrays = put(chunk.sharding(Per.CHUNK))
        self._pace = Pace()
        self._table = functools.lru_cache(maxsize=64)(self._make_table)
        self._shuffle = functools.lru_cache(maxsize=4 * chunk.seeds)(Shuffle)
        self._compiled: dict[str, Any] = {}
        # Unless a value shapes the first state, every chunk of the same seeds begins from one copy.
        self._starts: dict[tuple[int, ...], list[Array]] = {}
        copies = structures * len(study.seeds)
        affordable = copies == 1 or copies * chunk.points * trial.layout.bytes < _KEPT_START_BYTES
        self._keeps_starts = trial.starts_alike and affordable
        draws = len(study.seeds) * (1 if self._keeps_starts else columns)
        work = draws * size_in_bytes(trial.carry.params)
        self._options: dict[str, Any] = {}
        if self._on_cpu and work < _UNOPTIMISED_BYTES:
            self._options["start"] = xla.quick_compilation(device)
        chunks = columns * -(-len(study.seeds) // chunk.seeds)
        param_bytes = chunk.seeds * chunk.points_per_device * size_in_bytes(trial.carry.params)
        if compiling.is_brief(device, chunks * study.steps, param_bytes):
            traces = {"start": trial.start, "advance": trial.step, "score": trial.score}
            self._options = {name: compiling.untuned(device, traced) for name, traced in traces.items()}

    def builders(self) -> list[Callable[[], None]]:
        """A call for each program, which compiles it unless it is in the cache."""
        trial, chunk = self.trial, self.chunk
        first = (Per.POINT, trial.values), (Per.SEED, trial.study.seeds.shape)
        scoring = (Per.CHUNK, trial.scoring_arrays), (Per.SEED, trial.refresh_table), (Per.CHUNK, INDEX)
        state = Per.TRIAL, trial.layout.shapes

        def each(name: str, traced: Traced, arguments: Any) -> Callable[..., Any]:
            return chunk.compile_each(name, traced, arguments, self._options.get(name))

        makers = {
            "advance": self._compile_advance,
            "start": functools.partial(each, "start", trial.start, first),
            "score": functools.partial(each, "score", trial.score, (*first, state, *scoring)),
        }
        return [functools.partial(self._build, *pair) for pair in makers.items()]

    def _build(self, name: str, make: Any) -> None:
        self._compiled[name] = make()

    def _compile_advance(self) -> Callable[..., Any]:
        """Under vmap, a cond on a batched counter runs both sides, so counters stay unbatched if they can.

        They can if they start the same in every trial and vmap proves that a step keeps them so.
        """
        trial, study = self.trial, self.trial.study
        table = trial.rows_a_step and jax.ShapeDtypeStruct((self._window, trial.rows_a_step), np.int32)
        arguments = (
            (Per.TRIAL, trial.layout.shapes),
            (Per.TRIAL, jax.ShapeDtypeStruct((study.curve_length,), jnp.result_type(float))),
            (Per.POINT, trial.values),
            (Per.SEED, study.seeds.shape),
            (Per.CHUNK, study.dataset.batch_shapes(None)),
            (Per.SEED, table),
            (Per.CHUNK, (INDEX, INDEX)),
        )

        def compile_with(clocks: list[int]) -> Callable[..., Any]:
            static = self.chunk, study.curve_stride, tuple(clocks), not self._on_cpu
            return self.chunk.compile(
                "advance", _advance, static, trial.step, arguments, self._options.get("advance")
            )

        outermost = [i for i in trial.counters if trial.layout.names[i] == "opt_state/count"]
        for clocks in filter(None, (trial.counters, outermost)):
            with contextlib.suppress(ValueError):
                return compile_with(clocks)
        return compile_with([])

    def _make_table(
        self, seeds: tuple[int, ...], first: int, steps: int, batch_size: int | None
    ) -> Array | None:
        study = self.trial.study
        if batch_size is None:
            return None
        shuffles = (
            self._shuffle(study.seeds.key_words(seed), study.training_rows, batch_size) for seed in seeds
        )
        table = np.stack([shuffle.table(first, steps) for shuffle in shuffles])
        return jax.device_put(table, self.chunk.sharding(Per.SEED))

    def run(
        self,
        job: Job,
        stop: int,
        space: Space,
        states: dict[tuple[int, int], Any],
        curves: np.ndarray,
        halt: threading.Event,
        advanced: Callable[[int], None],
    ) -> Outcome:
        """Trains the job's trials up to `stop` and scores them, unless `halt` is set on the way."""
        trial, compiled = self.trial, self._compiled
        points, seeds = self.chunk.pad(job.points, job.seeds)
        values = values_at(space, trial.values, points)
        words, step = trial.study.seeds.words[seeds], job.start
        if step == 0:
            leaves = self._starts.get(tuple(seeds)) or compiled["start"](values, words)
            if self._keeps_starts:
                self._starts[tuple(seeds)] = leaves
        else:
            rows = [[states[point, seed] for point in points.tolist()] for seed in seeds.tolist()]
            leaves = stacked(rows, trial.layout.shapes)
        curves = curves[points[None, :], seeds[:, None]]
        while step < stop and not (step > job.start and halt.is_set()):
            first = step - step % self._window
            until = min(stop, first + self._window, step + self._pace.steps)
            table = self._table(tuple(seeds.tolist()), first, self._window, trial.rows_a_step)
            began = time.perf_counter()
            bounds = np.int32(step), np.int32(until)
            leaves, curves = compiled["advance"](leaves, curves, values, words, self._arrays, table, bounds)
            curves = np.asarray(curves)
            self._pace.observe(until - step, time.perf_counter() - began)
            healthy = np.isfinite(curves).all(axis=-1) | (not trial.strict)
            until = until if healthy.any() else stop
            advanced((until - step) * len(job.points) * len(job.seeds))
            step = until
        scores, metrics, weights = None, {}, Stack([], self._on_cpu)
        if step == stop:
            arrays = self._scoring_arrays, self._arrays if trial.refreshes else None
            table = (
                self._table(tuple(seeds.tolist()), 0, REFRESH_BATCHES, trial.batch_size)
                if trial.refreshes
                else None
            )
            found, skipped, scored = compiled["score"](values, words, leaves, arrays, table, np.int32(step))
            found, weights = jax.tree.map(np.asarray, found), Stack(scored, self._on_cpu)
            # Checked here, because each leaf's check would be one more kernel to compile.
            healthy &= weights.finite(len(jax.tree.leaves(trial.carry.params)))
            if (
                skipped is not None
            ):  # A trial that has skipped every step has failed, whatever its first weights score.
                healthy &= ~np.asarray(skipped)
            if trial.evaluates_on_host:
                found = self._with_host_scores(found, job, weights, healthy)
            scores = np.full(healthy.shape, np.inf)
            if found is not None:
                goal, metrics = trial.study.goal, found if isinstance(found, dict) else {}
                scores = goal.sign * goal.required(found)
            scores = np.where(healthy & np.isfinite(scores), scores, np.inf)
            metrics = {name: np.where(healthy, values, np.nan) for name, values in metrics.items()}
        state = Stack(leaves, self._on_cpu)
        kept = functools.partial(Held, state) if self._holds_states else state.row
        return Outcome(step, curves, scores, kept, weights.row, metrics)

    def _with_host_scores(self, validated: Any, job: Job, weights: Stack, healthy: np.ndarray) -> Any:
        """`evaluate` never sees a trial that has diverged, nor one that only pads the chunk."""
        places = np.argwhere(healthy[: len(job.seeds), : len(job.points)])
        if not len(places):
            return None
        each = [
            self.trial.on_host(self.trial.weights_of(weights.row(seed, point)), int(job.seeds[seed]))
            for seed, point in places.tolist()
        ]

        def table(*values: float) -> np.ndarray:
            filled = np.full(healthy.shape, np.nan)
            filled[tuple(places.T)] = values
            return filled

        return scoring.joined(validated, jax.tree.map(table, *each))


def _advance(
    chunk: Chunk,
    stride: int,
    clocks: tuple[int, ...],
    in_blocks: bool,
    traced: Traced,
    leaves: list[Array],
    curves: Array,
    *inputs: Any,
) -> tuple[list[Array], Array]:
    """Trains a device's part of a chunk between two steps. The leaves at `clocks` are kept once for all its trials."""

    def split(leaves: list[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
        own = dict(enumerate(leaves))
        return own, {i: own.pop(i) for i in clocks}

    def join(own: dict[int, Any], shared: dict[int, Any]) -> list[Any]:
        return [leaf for _, leaf in sorted((own | shared).items())]

    def one_trial(
        own: Any, shared: Any, values: Any, words: Array, arrays: Any, table: Any, index: Array
    ) -> tuple:
        leaves, loss = traced(values, words, join(own, shared), arrays, rows_at(table, index), index)
        return *split(leaves), loss

    def step(carry: Any, index: Array) -> tuple:
        *carry, loss = all_trials(*carry, *constant, index)
        return tuple(carry), loss

    *constant, bounds = inputs
    takes = (Per.TRIAL, Per.CHUNK, Per.POINT, Per.SEED, Per.CHUNK, Per.SEED, Per.CHUNK)
    all_trials = chunk.vectorize(one_trial, takes, (Per.TRIAL, Per.CHUNK, Per.TRIAL))
    own, shared = split(leaves)
    carry = own, {i: leaf.ravel()[0] for i, leaf in shared.items()}
    (own, shared), curves = take_steps(
        step, carry, jnp.moveaxis(curves, -1, 0), bounds, stride=stride, in_blocks=in_blocks
    )
    shared = {i: jnp.broadcast_to(leaf, curves.shape[1:]) for i, leaf in shared.items()}
    return join(own, shared), jnp.moveaxis(curves, 0, -1)
