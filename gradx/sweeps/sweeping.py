"""`sweep`: its arguments, checked and put together."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.drivers.arguments import as_key, optional_whole, require_concrete, require_function, whole
from gradx.drivers.data import Dataset, is_stream
from gradx.drivers.fingerprints import differences
from gradx.drivers.folder import Folder
from gradx.drivers.progress import keeping_work
from gradx.sweeps import format_1
from gradx.sweeps.description import describe, outline
from gradx.sweeps.dimensions import is_numeric
from gradx.sweeps.ledger import Ledger
from gradx.sweeps.machines import Machine
from gradx.sweeps.processes import gather
from gradx.sweeps.programs import Program
from gradx.sweeps.results import SweepResult
from gradx.sweeps.runner import Runner
from gradx.sweeps.spaces import Space, as_space
from gradx.sweeps.strategies import Cohort, Population, Round, Strategy
from gradx.sweeps.structures import Structure, find_structures, known_names
from gradx.sweeps.study import Seeds, Study, TracedTrial


def sweep(
    loss_fn: Callable[..., Any],
    init_fn: Callable[..., Any],
    optimizer: Callable[..., Any],
    data: Any,
    space: Any,
    steps: int,
    batch_size: int | None = None,
    *,
    evaluate: Callable[..., Any] | None = None,
    seeds: int = 1,
    strategy: Strategy | None = None,
    key: Any = None,
    loss_args: Iterable[str] = (),
    init_args: Iterable[str] = (),
    evaluate_args: Iterable[str] = (),
    static: Iterable[str] = (),
    has_key: bool = False,
    has_aux: bool = False,
    model_state: Any = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float | None = None,
    chunk_size: int | None = None,
    workers: int | None = None,
    devices: Sequence[Any] | None = None,
    memory_limit: float | None = None,
    progress: bool | None = None,
) -> SweepResult:
    """Trains a model at every point of `space`, and ranks the points by their mean score over the seeds.

    Args:
        loss_fn: `loss_fn(params, batch)` gives a scalar. It extends as it does in `fit`.
        init_fn: `init_fn(key)` gives the params, or a whole NNX or Equinox model.
        optimizer: A function from one point's keywords to an optimizer, such as `gradx.adamw`.
        data: A pytree of arrays with one leading axis, or a DataFrame.
        space: From `grid` or `sample`, or a dict of equal-length arrays with one point a row. The name
            `batch_size` sets the batch size, and names that are not sent elsewhere go to `optimizer`.
        steps: The steps of a trial that trains to the end.
        batch_size: The rows in a shuffled minibatch. None means all of them.
        evaluate: `evaluate(params)` gives the score, and lower is better. The default is the training loss.
        seeds: How many times to run each point. All points see the same keys.
        strategy: None trains every trial to the end. See `halving` and `population`.
        key: The key of seed 0, from which the others follow. The default is `jax.random.key(0)`.
        loss_args: Names to pass to `loss_fn` as keywords.
        init_args: Names to pass to `init_fn` as keywords.
        evaluate_args: Names to pass to `evaluate` as keywords.
        static: Names of numbers never to trace. Those that cannot be traced are found without it.
        has_key: Whether `loss_fn` takes a random key.
        has_aux: Whether `loss_fn` also returns metrics, which a sweep ignores.
        model_state: The first model state, or True if `init_fn` returns `(params, model_state)`.
        checkpoint_dir: A folder to save to. The same call made again resumes from it.
        checkpoint_seconds: The time between saves. The default grows from a second to a minute.
        chunk_size: The most trials in one call on one device. The default fits the cache or the memory.
        workers: How many threads run chunks. The default on a CPU is about one a core.
        devices: The devices to use. The default is those of `jax.set_mesh` or `jax.default_device`, or else all.
        memory_limit: The bytes of host memory that the study may plan on. The default is the job's limit.
        progress: Whether to show a bar. None shows one for long work on a terminal or in a notebook.
    """
    require_function("loss_fn", loss_fn, "loss_fn(params, batch)")
    require_function("init_fn", init_fn, "init_fn(key) -> params")
    require_function(
        "optimizer", optimizer, "from one point's keywords to an optimizer, such as gradx.adam itself"
    )
    if evaluate is not None:
        require_function("evaluate", evaluate, "evaluate(params)")
    if not isinstance(strategy, Strategy | None):
        raise TypeError(f"strategy must be None, gradx.halving() or gradx.population(), but is {strategy!r}.")
    if checkpoint_seconds is not None and (checkpoint_dir is None or not checkpoint_seconds >= 0):
        raise ValueError("checkpoint_seconds must be at least 0, and needs checkpoint_dir.")
    if is_stream(data, batch_size or 1):
        raise TypeError(
            "sweep needs data as a pytree of arrays, because every trial reads it from the start, but got "
            f"an iterable of batches ({type(data).__name__}). Concatenate them, and pass batch_size."
        )
    dataset, key = Dataset.of(data), as_key(key)
    require_concrete("sweep", (dataset.arrays, key, model_state))
    space, strategy = as_space(space), strategy or Strategy()
    if "batch_size" in space.names and batch_size is not None:
        raise ValueError("batch_size is both an argument and a name in the space. Leave one of them out.")
    machine = Machine.of(devices, workers, chunk_size, memory_limit)
    study = Study(
        loss_fn,
        init_fn,
        optimizer,
        evaluate,
        dataset,
        whole("steps", steps),
        optional_whole("batch_size", batch_size),
        Seeds(key, whole("seeds", seeds)),
        bool(has_key),
        bool(has_aux),
        None if model_state is False else model_state,
        known_names("loss_args", loss_args, space),
        known_names("init_args", init_args, space),
        known_names("evaluate_args", evaluate_args, space),
    )
    static = {"batch_size", *known_names("static", static, space)}
    with machine.entered():
        return _run(study, space, static, strategy, machine, checkpoint_dir, checkpoint_seconds, progress)


def _run(
    study: Study,
    space: Space,
    static: set[str],
    strategy: Strategy,
    machine: Machine,
    checkpoint_dir: Any,
    checkpoint_seconds: float | None,
    progress: bool | None,
) -> SweepResult:
    rounds = strategy.rounds(len(space), study.steps)
    machine, structures = machine.after_tracing(
        lambda: find_structures(space, static, functools.partial(TracedTrial, study))
    )
    for structure in structures:
        _check_values(study, space, structure, strategy)
    _check_processes_agree(study, space, strategy)
    threads, programs = _plan(study, structures, rounds, machine, saved=checkpoint_dir is not None)

    structure_of = np.zeros(len(space), np.int64)
    for number, structure in enumerate(structures):
        structure_of[structure.points] = number
    cohort = Cohort(np.arange(len(space)), space, structure_of)
    ledger = Ledger(rounds, cohort, len(study.seeds), study.curve_length, jnp.result_type(float))
    runner = Runner(study, strategy, programs, ledger, threads)
    del ledger  # The runner replaces it each round, and its states should go with it.

    def result() -> SweepResult:
        trials = [structure.traced for structure in structures]
        return SweepResult.of(study, space, trials, runner.ledger, runner.is_finished)

    def open_folder() -> tuple[Folder, Any]:
        folder = stack.enter_context(Folder(checkpoint_dir, "sweep"))
        description = describe(study, space, strategy, structures)
        if folder.version == 1:
            return folder, format_1.load(folder, description, space, strategy, programs, structure_of)
        return folder, folder.load(description)

    with contextlib.ExitStack() as stack:
        if checkpoint_dir is not None:
            runner.resume(open_folder, checkpoint_seconds)
        with keeping_work("sweep", runner.save, result):
            runner.run(progress)
    return result()


def _check_values(study: Study, space: Space, structure: Structure[TracedTrial], strategy: Strategy) -> None:
    """An optimizer cannot check a tracer, so it is built once from each column's extremes."""
    columns = [space[name][structure.points] for name in structure.traced_names if is_numeric(space[name])]
    for place in sorted({int(extreme(column)) for column in columns for extreme in (np.argmin, np.argmax)}):
        study.optimizer_at(space[structure.points[place]])
    if isinstance(strategy, Population) and any(
        "hyperparams" in name.split("/") for name in structure.traced.layout.names
    ):
        raise ValueError(
            "A population cannot vary values that inject_hyperparams keeps in the optimizer's state. "
            "Pass the plain optimizer."
        )


def _check_processes_agree(study: Study, space: Space, strategy: Strategy) -> None:
    if jax.process_count() > 1:
        ours = outline(study, space, strategy)
        if names := [name for theirs in gather(ours) for name in differences(theirs, ours)]:
            raise ValueError(
                f"Every process must make the same call to sweep, but they differ in {names[0]}."
            )


def _plan(
    study: Study,
    structures: Sequence[Structure[TracedTrial]],
    rounds: Sequence[Round],
    machine: Machine,
    saved: bool,
) -> tuple[int, list[Program]]:
    """Refuses a study that cannot fit, and sizes the chunks. Returns the threads and the programs."""
    seeds, points = len(study.seeds), rounds[0].points
    trials = [structure.traced for structure in structures]
    sizes = np.repeat([trial.layout.bytes for trial in trials], [len(one.points) for one in structures])
    states = seeds * int(np.sort(sizes)[points - rounds[0].keep :].sum())
    books = points * seeds * 16 * (study.curve_length + len(rounds))
    # A save or an exchange copies the states, and a round replaces them while the last round's exist.
    kept = books + states * (3 if saved or jax.process_count() > 1 else 1)
    remedy = "Use fewer points or seeds, or a smaller model or chunk_size."
    if states:
        remedy = f"Its strategy keeps the state of {rounds[0].keep * seeds:,} trials. {remedy}"
    lengths = np.diff([0, *(one.stop for one in rounds)]).tolist()

    def load(structure: Structure[TracedTrial]) -> list[tuple[int, int]]:
        share = len(structure.points) / points / jax.process_count()
        return [(math.ceil(round(one.points * share, 6)), n) for one, n in zip(rounds, lengths, strict=True)]

    loads = [(structure.traced.footprint, load(structure)) for structure in structures]
    threads, chunks = machine.plan(loads, seeds, kept, remedy)

    @functools.cache
    def put(sharding: Any) -> Any:
        arrays = jax.device_put(study.dataset.arrays, sharding)
        is_same = study.scoring_data is study.dataset
        return arrays, arrays if is_same else jax.device_put(study.scoring_data.arrays, sharding)

    return threads, [
        Program(trial, chunk, math.ceil(work[0][0] / chunk.points), len(structures), put)
        for trial, chunk, (_, work) in zip(trials, chunks, loads, strict=True)
    ]
