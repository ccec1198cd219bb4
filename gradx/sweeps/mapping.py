"""`map_trials`: a sweep's chunking and scheduling, for a training function of the user's own."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradx.drivers.arguments import as_key, optional_whole, require_function
from gradx.drivers.progress import Bar, keeping_work
from gradx.sweeps.machines import Machine
from gradx.sweeps.pool import run_jobs
from gradx.sweeps.seeds import Seeds
from gradx.sweeps.spaces import Space, as_space
from gradx.sweeps.structures import Structure, find_structures, known_names
from gradx.sweeps.traced_function import ASSUMED_STEPS, TracedFunction, caller
from gradx.sweeps.trial_table import Job


class Partial(NamedTuple):
    """The result of an interrupted `map_trials`: `outputs` is valid where `done` is True."""

    outputs: Any
    done: np.ndarray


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

    Args:
        fn: A traceable function. With `key` or `seeds`, the call is `fn(key, **point)`.
        space: The points, in any form that `sweep` takes but a `search`.
        seeds: How many times to run each point. All points see the same keys.
        key: The key of seed 0, from which the others follow.
        static: Names of numbers never to trace. Those that cannot be traced are found without it.
        chunk_size: The most trials in one call on one device. The default fits the cache or the memory.
        workers: How many threads run chunks. The default on a CPU is about one a core.
        devices: The devices to use. The default is those of `jax.set_mesh` or `jax.default_device`, or else all.
        memory_limit: The bytes of host memory that the study may plan on. The default is the job's limit.
        progress: Whether to show a bar. None shows one for long work on a terminal or in a notebook.

    Returns:
        What `fn` returns, as NumPy arrays with a leading axis of points, and then one of seeds if `seeds`
        is given.
    """
    require_function("fn", fn, "fn(**point)")
    space, machine = as_space(space), Machine.of(devices, workers, chunk_size, memory_limit)
    if any(part.search for part in space.parts):
        raise TypeError("map_trials has no score to guide a search by. Use gradx.sample, or gradx.tune.")
    keys = Seeds(as_key(key), optional_whole("seeds", seeds) or 1)
    trace = functools.partial(TracedFunction, caller(fn, keys, key is not None or seeds is not None), keys)
    with machine.entered():
        static = known_names("static", static, space)
        machine, structures = machine.after_tracing(lambda: find_structures(space, static, trace))
        return _run(structures, space, keys, machine, seeds is not None, progress)


def _run(
    structures: list[Structure[TracedFunction]],
    space: Space,
    keys: Seeds,
    machine: Machine,
    by_seed: bool,
    progress: Any,
) -> Any:
    layout = structures[0].traced.results
    for structure in structures[1:]:
        if odd := sorted(set(structure.traced.results.describe()) ^ set(layout.describe())):
            raise ValueError(
                f"fn must return the same shapes at every point, but only one of {space[0]} and "
                f"{space[structure.points[0]]} gives '{odd[0]}'. Return summaries, such as a score."
            )
    kept, remedy = len(space) * len(keys) * layout.bytes, "Return less from fn, or use fewer points or seeds."
    loads = [(one.traced.footprint, [(len(one.points), ASSUMED_STEPS)]) for one in structures]
    (threads, chunks), programs = machine.plan(loads, len(keys), kept, remedy), {}
    jobs = [
        Job(number, some_points, some_seeds, 0)
        for number, (structure, chunk) in enumerate(zip(structures, chunks, strict=True))
        for some_points in np.array_split(structure.points, math.ceil(len(structure.points) / chunk.points))
        for some_seeds in np.array_split(np.arange(len(keys)), math.ceil(len(keys) / chunk.seeds))
    ]
    done = np.zeros((len(space), len(keys)), bool)
    outputs = [np.zeros(done.shape + leaf.shape, leaf.dtype) for leaf in layout.shapes]

    def build(number: int) -> None:
        programs[number] = structures[number].traced.compiled(chunks[number])

    def work(job: Job) -> None:
        trials = job.points[None, :], job.seeds[:, None]
        for output, leaf in zip(outputs, programs[job.structure](space, job.points, job.seeds), strict=True):
            output[trials] = leaf
        done[trials] = True

    def result() -> Partial:
        *leaves, mask = (array if by_seed else array[:, 0] for array in [*outputs, done])
        return Partial(layout.unflatten(leaves), mask)

    with (
        keeping_work("map_trials", lambda: None, result),
        Bar("map_trials", done.size, 0, progress, "trial") as bar,
    ):
        run_jobs(build, range(len(structures)), threads)
        run_jobs(work, jobs, threads, tick=lambda: bar.show(int(done.sum())))
    return result().outputs
