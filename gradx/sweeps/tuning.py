"""`tune`: the ranking, searching and saving of a sweep, for any function."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradx.drivers.arguments import (
    as_key,
    optional_whole,
    require_concrete,
    require_function,
    require_functions,
)
from gradx.drivers.scoring import Goal
from gradx.sweeps.function_points import FunctionDescription, FunctionPoints
from gradx.sweeps.function_trials import FunctionStudy
from gradx.sweeps.machines import Machine
from gradx.sweeps.reporting import TrialReport
from gradx.sweeps.running import run_study
from gradx.sweeps.seeds import Seeds
from gradx.sweeps.spaces import as_space
from gradx.sweeps.strategies import Strategy
from gradx.sweeps.structures import known_names
from gradx.sweeps.sweep_result import SweepResult


def tune(
    fn: Callable[..., Any],
    space: Any,
    *,
    seeds: int | None = None,
    key: Any = None,
    monitor: str | None = None,
    maximize: bool = False,
    jit: bool | None = None,
    static: Iterable[str] = (),
    callback: Callable[[TrialReport], Any] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float | None = None,
    resume_anyway: bool = False,
    chunk_size: int | None = None,
    workers: int | None = None,
    devices: Sequence[Any] | None = None,
    memory_limit: float | None = None,
    progress: bool | None = None,
) -> SweepResult:
    """Calls `fn(**point)` at every point of `space`, and ranks the points by the mean of its scores over the seeds.

    A function that JAX can trace runs in compiled chunks. Any other runs as plain Python on plain numbers, one trial
    at a time. A plain trial that raises is recorded in the result's `errors`, and the rest go on, unless the trials
    of the first five points all raise.

    Args:
        fn: Gives a score, or a dict of scores and arrays. With `key` or `seeds`, the call is `fn(key, **point)`.
        space: The points, in any form that `sweep` takes, a `search` included.
        seeds: How many times to run each point. All points see the same keys.
        key: The key of seed 0, from which the others follow.
        monitor: Of several scores, the one to rank by. The default is "loss", or the only one.
        maximize: Whether higher is better.
        jit: Whether to compile `fn`. The default finds out by tracing it once, with its swept floats unknown. Pass
            False if it is costly before it first needs their values, or draws random numbers outside JAX.
        static: Names of numbers never to trace.
        callback: Receives a `TrialReport` for each trial that ends. If it returns True, the tuning stops.
        checkpoint_dir: A folder to save to. The same call resumes from it, and so does one with more points or seeds.
        checkpoint_seconds: The time between saves. By default each plain trial is saved as it ends.
        resume_anyway: Whether to continue from the folder's work even if it is that of another study.
        chunk_size: The most compiled trials in one call on one device. The default fits the cache or the memory.
        workers: How many threads run compiled chunks. The default on a CPU is about one a core.
        devices: The devices to use. The default is those of `jax.set_mesh` or `jax.default_device`, or else all.
        memory_limit: The bytes of host memory that the study may plan on. The default is the job's limit.
        progress: Whether to show a bar. None shows one for long work on a terminal or in a notebook.
    """
    require_function("fn", fn, "fn(**point)")
    require_functions(callback=callback)
    if not isinstance(jit, bool | None):
        raise TypeError(f"jit must be True, False or None, but is {jit!r}.")
    require_concrete("tune", key)
    space, machine = as_space(space), Machine.of(devices, workers, chunk_size, memory_limit)
    study = FunctionStudy(
        fn,
        takes_key=key is not None or seeds is not None,
        seeds=Seeds(as_key(key), optional_whole("seeds", seeds) or 1),
        goal=Goal.of(monitor, maximize, has_evaluate=True),
    )
    static = set(known_names("static", static, space))
    points = FunctionPoints(study, space, static, machine, checkpoint_dir is not None, jit)
    folder = checkpoint_dir, checkpoint_seconds, resume_anyway
    return run_study(points, Strategy(), FunctionDescription(points), machine, folder, progress, callback)
