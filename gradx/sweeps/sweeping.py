"""`sweep`: its arguments, checked and put together."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.drivers import compiling
from gradx.drivers.arguments import (
    as_key,
    optional_whole,
    require_concrete,
    require_function,
    steps_or_epochs,
    takes_batch,
    whole,
)
from gradx.drivers.data import Dataset, is_stream
from gradx.drivers.fingerprints import differences
from gradx.drivers.models import split_model
from gradx.drivers.progress import keeping_work
from gradx.drivers.scoring import Goal
from gradx.sweeps.archive import Archive
from gradx.sweeps.description import outline
from gradx.sweeps.ledger import Ledger
from gradx.sweeps.machines import Machine
from gradx.sweeps.processes import gather
from gradx.sweeps.results import SweepResult
from gradx.sweeps.roster import Roster
from gradx.sweeps.runner import Runner
from gradx.sweeps.spaces import Space, as_space
from gradx.sweeps.strategies import Population, Round, Strategy, continued
from gradx.sweeps.structures import known_names
from gradx.sweeps.study import Folds, Seeds, Study


def sweep(
    loss_fn: Callable[..., Any],
    init_fn: Any,
    optimizer: Callable[..., Any],
    data: Any = None,
    space: Any = None,
    steps: int | None = None,
    batch_size: int | None = None,
    *,
    epochs: int | None = None,
    validation: Any = None,
    evaluate: Callable[..., Any] | None = None,
    monitor: str | None = None,
    maximize: bool | None = None,
    seeds: int = 1,
    folds: int | None = None,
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
        loss_fn: `loss_fn(params, batch)` gives a scalar. It extends as it does in `fit`. Without data, it may be a
            plain function of the params.
        init_fn: `init_fn(key)` gives the params, or a whole NNX or Equinox model. A pytree of arrays is itself the
            start of every trial.
        optimizer: A function from one point's keywords to an optimizer, such as `gradx.adamw`.
        data: A pytree of arrays with one leading axis, or a DataFrame. If there is none, leave it out.
        space: From `grid`, `sample` or `search`, a dict of equal-length arrays with one point a row, or a list of
            dicts. The name `batch_size` sets the batch size, and names not sent elsewhere go to `optimizer`.
        steps: The steps of a trial that trains to the end.
        batch_size: The rows in a shuffled minibatch. None means all of them.
        epochs: In place of `steps`, how many passes to make, as in `fit`. If batch sizes differ, each trial makes
            that many, and the strategy and the result count in epochs.
        validation: Held-out arrays. Their scores are the means over all rows of the loss and of any scalar metrics.
        evaluate: `evaluate(params)` gives a score or a dict of them. One that JAX cannot trace is called as plain
            Python, a trial at a time. Without it or `validation`, the score is the training loss.
        monitor: Of several scores, the one to rank by. The default is "loss".
        maximize: Whether higher is better, as for an accuracy. By default lower is.
        seeds: How many times to run each point. All points see the same keys.
        folds: Cuts `data` into this many parts, and runs each seed once with each part held out. The score is the
            loss on that part, or `evaluate(params, held_out)`, and folds are averaged like seeds.
        strategy: None trains every trial to the end. See `halving` and `population`.
        key: The key of seed 0, from which the others follow. The default is `jax.random.key(0)`.
        loss_args: Names to pass to `loss_fn` as keywords.
        init_args: Names to pass to `init_fn` as keywords.
        evaluate_args: Names to pass to `evaluate` as keywords.
        static: Names of numbers never to trace. Those that cannot be traced are found without it.
        has_key: Whether `loss_fn` takes a random key.
        has_aux: Whether `loss_fn` also returns metrics, which `validation` and `monitor` read.
        model_state: The first model state, or True if `init_fn` returns `(params, model_state)`.
        checkpoint_dir: A folder to save to. The same call resumes from it, and so does one with more points or seeds.
        checkpoint_seconds: The time between saves. The default grows from a second to a minute.
        chunk_size: The most trials in one call on one device. The default fits the cache or the memory.
        workers: How many threads run chunks. The default on a CPU is about one a core.
        devices: The devices to use. The default is those of `jax.set_mesh` or `jax.default_device`, or else all.
        memory_limit: The bytes of host memory that the study may plan on. The default is the job's limit.
        progress: Whether to show a bar. None shows one for long work on a terminal or in a notebook.
    """
    require_function("loss_fn", loss_fn, "loss_fn(params, batch)")
    data, space, steps = _in_their_places(data, space, steps)
    steps_or_epochs("sweep", steps, epochs)
    if not callable(init_fn):
        split_model("init_fn", start := init_fn)
        init_fn = lambda key: start  # noqa: E731
    require_function(
        "optimizer", optimizer, "from one point's keywords to an optimizer, such as gradx.adam itself"
    )
    if evaluate is not None:
        require_function("evaluate", evaluate, "evaluate(params)")
    if not isinstance(strategy, Strategy | None):
        raise TypeError(f"strategy must be None, gradx.halving() or gradx.population(), but is {strategy!r}.")
    if checkpoint_seconds is not None and (checkpoint_dir is None or not checkpoint_seconds >= 0):
        raise ValueError("checkpoint_seconds must be at least 0, and needs checkpoint_dir.")
    dataset, key = _as_dataset(data, "data"), as_key(key)
    goal = Goal.of(monitor, maximize, evaluate is not None)
    if validation is not None:
        if folds is not None:
            raise ValueError(
                "folds holds out parts of data, so validation would go unused. Pass one of them."
            )
        validation = _as_dataset(validation, "validation")
    require_concrete("sweep", (dataset.arrays, validation and validation.arrays, key, model_state))
    space, strategy = as_space(space), strategy or Strategy()
    if strategy != Strategy() and any(part.search for part in space.parts):
        raise ValueError("A search trains every point to the end. Leave out strategy, or use gradx.sample.")
    folds = None if folds is None else whole("folds", folds, at_least=2)
    if all("batch_size" in part.dimensions for part in space.parts) and batch_size is not None:
        raise ValueError("batch_size is both an argument and a name in the space. Leave one of them out.")
    machine = Machine.of(devices, workers, chunk_size, memory_limit)
    held_out = Folds(folds, dataset.rows) if folds else None
    batch_size = optional_whole("batch_size", batch_size)
    model_state = None if model_state is False else model_state
    training_rows = dataset.rows - (held_out.size if held_out else 0)
    epoch = _steps_an_epoch(space, batch_size, training_rows) if epochs else 1
    steps = whole("steps", steps) if epochs is None else whole("epochs", epochs) * (epoch or 1)
    loss_args = known_names("loss_args", loss_args, space)
    study = Study(
        loss_fn,
        init_fn,
        optimizer,
        evaluate,
        dataset,
        steps,
        batch_size,
        Seeds(key, whole("seeds", seeds), folds),
        bool(has_key),
        bool(has_aux),
        model_state,
        loss_args,
        known_names("init_args", init_args, space),
        known_names("evaluate_args", evaluate_args, space),
        held_out,
        # Packed weights are slices, which rule out a quick compilation. A folder is packed, to open on any device.
        packs=checkpoint_dir is not None or not compiling.is_brief(machine.devices[0], steps, 0),
        validation=validation,
        goal=goal,
        counts_epochs=epoch is None,
        takes_batch=data is not None
        or takes_batch(loss_fn, bool(has_key) + (model_state is not None), loss_args),
    )
    _require_comparable(study, space)
    static = {"batch_size", *known_names("static", static, space)}
    roster = Roster(study, space, static, machine, saved=checkpoint_dir is not None)
    with machine.entered(), contextlib.ExitStack() as stack:
        _check_processes_agree(study, space, strategy)
        archive = None if checkpoint_dir is None else Archive(roster, strategy, checkpoint_seconds)
        began, tried = archive.open(checkpoint_dir, stack) if archive else ([], {})
        roster.begin(tried)
        runner = Runner(roster, strategy, _first_ledger(roster, strategy, began))
        if archive:
            runner.resume(archive)
        with keeping_work("sweep", runner.save, runner.result):
            runner.run(progress)
        return runner.result()


def _in_their_places(data: Any, space: Any, steps: Any) -> tuple[Any, Any, Any]:
    """A space is never data, so there it means that data was left out and the rest came one place early."""
    if isinstance(data, Space) and not isinstance(space, Space):
        if space is not None and steps is not None:
            raise TypeError("The fourth argument of sweep is data, and the fifth is the space. Swap them.")
        return None, data, steps if space is None else space
    if space is None:
        raise TypeError(
            "sweep needs space, the points to try, such as space=gradx.grid(learning_rate=[0.01, 0.1])."
        )
    return data, space, steps


def _require_comparable(study: Study, space: Space) -> None:
    has_loss = study.validation or (study.folds and study.evaluate is None)
    swept = [name for name in study.loss_args if space.dimensions[name].varies]
    if has_loss and swept and study.goal.monitor in (None, "loss"):
        raise ValueError(
            f"loss_fn changes with {swept[0]}, so its values on held-out data cannot be compared. Rank by "
            f"{'evaluate(params, held_out)' if study.folds else 'evaluate alone'}, or by a metric that monitor names."
        )


def _as_dataset(data: Any, name: str) -> Dataset:
    if is_stream(data, 1):
        raise TypeError(
            f"sweep needs {name} as a pytree of arrays, because every trial reads it from the start, but got "
            f"an iterable of batches ({type(data).__name__}). Concatenate them, and pass batch_size."
        )
    return Dataset.of(data, name)


def _steps_an_epoch(space: Space, batch_size: int | None, rows: int) -> int | None:
    """None if the points differ in their batch size."""
    ranges = [part.dimensions.get("batch_size") for part in space.parts]
    sizes = {batch_size if one is None else one.at(np.zeros(1)).tolist()[0] for one in ranges}
    if len(sizes) > 1 or any(one.varies for one in ranges if one):
        return None
    training = Dataset(None, rows)
    return training.steps_to_cover(training.check_batch_size(sizes.pop()))


def _first_ledger(roster: Roster, strategy: Strategy, began: list[Round]) -> Ledger:
    study, names = roster.study, (name for one in roster.structures for name in one.traced.layout.names)
    if isinstance(strategy, Population) and any("hyperparams" in name.split("/") for name in names):
        raise ValueError(
            "A population cannot vary values that inject_hyperparams keeps in the optimizer's state. "
            "Pass the plain optimizer."
        )
    rounds = strategy.rounds(len(roster.space) - len(roster.invalid), study.steps)
    rounds = continued(began, rounds) if began else rounds
    roster.plan(rounds)
    return Ledger(rounds, roster.cohort(), len(study.seeds), study.curve_length, jnp.result_type(float))


def _check_processes_agree(study: Study, space: Space, strategy: Strategy) -> None:
    if jax.process_count() > 1:
        batches = [part.search.parallel for part in space.parts if part.search]
        ours = outline(study, space, strategy) | {"parallel": batches}
        if names := [name for theirs in gather(ours) for name in differences(theirs, ours)]:
            raise ValueError(
                f"Every process must make the same call to sweep, but they differ in {names[0]}."
            )
