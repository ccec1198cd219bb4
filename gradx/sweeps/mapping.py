"""`map_trials`: a sweep's chunking and scheduling, for a training function of the user's own."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradx.sweeps.chunks import Chunk, Machine, Per
from gradx.sweeps.memory import Footprint, decompositions, intermediates
from gradx.sweeps.pool import run_jobs
from gradx.sweeps.programs import Job
from gradx.sweeps.spaces import as_space
from gradx.sweeps.structures import find_structures, known_names, values_at
from gradx.sweeps.study import Seeds
from gradx.training.arguments import as_key, optional_whole, require_function
from gradx.training.leaves import Layout, as_arrays
from gradx.training.progress import Bar, Interrupted

# The function is opaque, so chunks are sized as for a run of about this many steps.
_ASSUMED_STEPS = 1000


class Partial(NamedTuple):
    """The result of an interrupted `map_trials`: `outputs` is valid where `done` is True."""

    outputs: Any
    done: np.ndarray


class _Traced(NamedTuple):
    fn: Callable[..., Any]
    values: dict[str, Any]
    layout: Layout
    footprint: Footprint


def map_trials(
    fn: Callable[..., Any],
    space: Any,
    *,
    seeds: int | None = None,
    key: Any = None,
    static: Iterable[str] = (),
    chunk_size: int | None = None,
    workers: int | None = None,
    devices: Sequence[Any] | None = None,
    memory_limit: float | None = None,
    progress: bool | None = None,
) -> Any:
    """Calls `fn(**point)` at every point of `space`, compiled once for each structure and run in chunks.

    With `key` or `seeds`, the call is `fn(key, **point)`. The other arguments are those of `sweep`.

    Returns:
        What `fn` returns, as NumPy arrays with a leading axis of points, and then one of seeds if `seeds`
        is given.
    """
    require_function("fn", fn, "fn(**point)")
    space, machine = as_space(space), Machine.of(devices, workers, chunk_size, memory_limit)
    keys = Seeds(as_key(key), optional_whole("seeds", seeds) or 1)
    takes_key = key is not None or seeds is not None

    def trace(fixed: dict[str, Any], values: dict[str, Any]) -> _Traced:
        @jax.jit
        def trial(values: dict[str, Any], words: jax.Array) -> Any:
            return as_arrays(fn(*[keys.wrap(words)] * takes_key, **fixed, **values))

        traced = trial.trace(values, keys.shape)
        layout, (stored, largest) = Layout(traced.out_info), intermediates(traced.jaxpr)
        hot = 1 + stored + largest
        return _Traced(
            trial, values, layout, Footprint(hot, 2 * (hot + layout.bytes), *decompositions(traced.jaxpr))
        )

    structures = find_structures(space, known_names("static", static, space), trace)
    layout = structures[0].traced.layout
    for structure in structures[1:]:
        if odd := sorted(set(structure.traced.layout.describe()) ^ set(layout.describe())):
            raise ValueError(
                f"fn must return the same shapes at every point, but only one of {space[0]} and "
                f"{space[structure.points[0]]} gives '{odd[0]}'. Return summaries, such as a score."
            )
    kept, remedy = len(space) * len(keys) * layout.bytes, "Return less from fn, or use fewer points or seeds."
    largest = Footprint(*map(max, zip(*(one.traced.footprint for one in structures), strict=True)))
    machine, _ = machine.within_memory(largest, kept, remedy)

    chunks, programs, jobs = [], [], []
    for number, structure in enumerate(structures):
        traced, points = structure.traced, structure.points
        most = machine.within_memory(traced.footprint, kept, remedy)[1]
        chunk = machine.chunk(traced.footprint, most, len(keys), [(len(points), _ASSUMED_STEPS)])
        chunks.append(chunk)
        programs.append(_lower(traced, chunk, keys))
        jobs += [
            Job(number, some_points, some_seeds, 0)
            for some_points in np.array_split(points, math.ceil(len(points) / chunk.points))
            for some_seeds in np.array_split(np.arange(len(keys)), math.ceil(len(keys) / chunk.seeds))
        ]
    done = np.zeros((len(space), len(keys)), bool)
    outputs = [np.zeros(done.shape + leaf.shape, leaf.dtype) for leaf in layout.shapes]

    def build(number: int) -> None:
        programs[number] = programs[number].compile()

    def work(job: Job) -> None:
        points, seeds = chunks[job.structure].pad(job.points, job.seeds)
        values = values_at(space, structures[job.structure].traced.values, points)
        trials = job.points[None, :], job.seeds[:, None]
        for output, leaf in zip(outputs, programs[job.structure](values, keys.words[seeds]), strict=True):
            output[trials] = np.asarray(leaf)[: len(job.seeds), : len(job.points)]
        done[trials] = True

    def result() -> Partial:
        *leaves, mask = (array[:, 0] if seeds is None else array for array in [*outputs, done])
        return Partial(layout.unflatten(leaves), mask)

    try:
        with Bar("map_trials", done.size, 0, progress, unit="trial") as bar:
            run_jobs(build, range(len(programs)), machine.workers)
            run_jobs(work, jobs, machine.threads(largest), tick=lambda: bar.show(int(done.sum())))
    except KeyboardInterrupt:
        raise Interrupted(
            "map_trials stopped. This exception's `result` holds (outputs, done).", result()
        ) from None
    return result().outputs


def _lower(traced: _Traced, chunk: Chunk, keys: Seeds) -> Any:
    def trials(values: dict[str, Any], words: jax.Array) -> list[jax.Array]:
        return traced.layout.flatten(traced.fn(values, words))

    return chunk.trace_each(trials, (Per.POINT, traced.values), (Per.SEED, keys.shape)).lower()
