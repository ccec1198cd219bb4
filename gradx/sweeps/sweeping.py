"""`sweep`: its arguments, checked and put together."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from gradx.drivers import arguments
from gradx.drivers.arguments import optional_whole, require_function, whole
from gradx.drivers.data import Dataset, is_stream
from gradx.drivers.models import split_model
from gradx.drivers.scoring import Goal
from gradx.sweeps import routing
from gradx.sweeps.describing import Description
from gradx.sweeps.dimensions import Choice, Interval
from gradx.sweeps.machines import Machine
from gradx.sweeps.points import Points
from gradx.sweeps.reporting import TrialReport
from gradx.sweeps.running import run_study
from gradx.sweeps.search_halving import with_halving
from gradx.sweeps.seeds import Folds, Seeds
from gradx.sweeps.spaces import Space, as_space
from gradx.sweeps.strategies import GentleHalving, Halving, Population, Strategy
from gradx.sweeps.structures import known_names, warn_of_batch_sizes
from gradx.sweeps.study import Study
from gradx.sweeps.sweep_result import SweepResult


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
    evaluate_every: int | None = None,
    evaluate_at: Sequence[int] | None = None,
    monitor: str | None = None,
    maximize: bool | None = None,
    patience: float | None = None,
    min_delta: float = 0.0,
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
    has_step: bool = False,
    model_state: Any = None,
    batch_weight: Callable[[Any], Any] | None = None,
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
    """Trains a model at every point of `space`, and ranks the points by their mean score over the seeds.

    Each trial is the computation that `fit` makes with the same values and key.

    Args:
        loss_fn: `loss_fn(params, batch)` gives a scalar. It extends as it does in `fit`. Without data, it may be a
            plain function of the params.
        init_fn: `init_fn(key)` gives the params, or a whole NNX or Equinox model. A pytree of arrays is itself the
            start of every trial.
        optimizer: A function from one point's keywords to an optimizer, such as `gradx.adamw`.
        data: A pytree of arrays with one leading axis, or a DataFrame. If there is none, leave it out.
        space: From `grid`, `sample` or `search`, a dict of equal-length arrays with one point a row, or a list of
            dicts. The name `batch_size` sets the batch size. A function of yours that has a parameter of some name
            gets that name's value, and names that are not sent elsewhere go to `optimizer`.
        steps: The steps of a trial that trains to the end.
        batch_size: The rows in a shuffled minibatch. None means all of them.
        epochs: In place of `steps`, how many passes to make, as in `fit`. If batch sizes differ, each trial makes
            that many, and evaluations, the strategy and the result count in epochs.
        validation: Held-out arrays. Their scores are the weighted means of the loss and of any scalar metrics.
            All trials read them in the same batches, of the largest batch size in the space.
        evaluate: `evaluate(params)` gives a score, or a dict of scores and arrays. One that JAX cannot trace is called
            as plain Python, a trial at a time. Without it or `validation`, the score is the training loss.
        evaluate_every: Steps between evaluations. A trial is also evaluated when a round ends. With `epochs`, the
            default is one epoch if `patience` or `reduce_on_plateau` reads the scores.
        evaluate_at: Steps at which to evaluate, such as `[0, 1, 10, 100]`, beside any of `evaluate_every`.
        monitor: Of several scores, the one to rank by. The default is "loss".
        maximize: Whether higher is better, as for an accuracy. By default lower is.
        patience: Stops a trial after this many evaluations without improvement. Its score and weights are then its
            best. `math.inf` keeps the best and never stops.
        min_delta: By how much an evaluation must beat the last improvement to count as another.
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
        has_step: Whether `loss_fn` takes the keyword `step`, the number of steps taken so far.
        model_state: The first model state, or True if `init_fn` returns `(params, model_state)`.
        batch_weight: `batch_weight(batch)` gives what the loss is a mean over, as in `fit`. It also weighs the folds.
        callback: Receives a `TrialReport` for each trial that ends. If it returns True, the sweep stops.
        checkpoint_dir: A folder to save to. The same call resumes from it, and so does one with more points or seeds.
        checkpoint_seconds: The time between saves. The default grows from a second to a minute.
        resume_anyway: Whether to continue from the folder's work even if it is that of another study.
        chunk_size: The most trials in one call on one device. The default fits the cache or the memory.
        workers: How many threads run chunks. The default on a CPU is about one a core.
        devices: The devices to use. The default is those of `jax.set_mesh` or `jax.default_device`, or else all.
        memory_limit: The bytes of host memory that the study may plan on. The default is the job's limit.
        progress: Whether to show a bar. None shows one for long work on a terminal or in a notebook.
    """
    require_function("loss_fn", loss_fn, "loss_fn(params, batch)")
    data, space, steps = _in_their_places(data, space, steps)
    arguments.steps_or_epochs("sweep", steps, epochs)
    if not callable(init_fn):
        split_model("init_fn", start := init_fn)
        init_fn = lambda key: start  # noqa: E731
    require_function(
        "optimizer", optimizer, "from one point's keywords to an optimizer, such as gradx.adam itself"
    )
    arguments.require_functions(evaluate=evaluate, callback=callback, batch_weight=batch_weight)
    space = as_space(space)
    strategy = _checked_strategy(strategy, space, patience)
    if isinstance(strategy, Halving | GentleHalving):
        space = with_halving(space)
    machine = Machine.of(devices, workers, chunk_size, memory_limit)

    dataset, key = _as_dataset(data, "data"), arguments.as_key(key)
    if validation is not None:
        if folds is not None:
            raise ValueError(
                "folds holds out parts of data, so validation would go unused. Pass one of them."
            )
        validation = _as_dataset(validation, "validation", like=dataset)
    model_state = None if model_state is False else model_state
    arguments.require_concrete("sweep", (dataset.arrays, validation and validation.arrays, key, model_state))
    held_out = None if folds is None else Folds(whole("folds", folds, at_least=2), dataset.rows)
    training = Dataset(None, dataset.rows - (held_out.size if held_out else 0))

    batch_size = optional_whole("batch_size", batch_size)
    sizes = _batch_sizes(space, batch_size)
    counts_epochs = epochs is not None and len(sizes) > 1
    epoch = 1
    if epochs is not None and not counts_epochs:
        epoch = training.steps_to_cover(training.check_batch_size(*sizes))
    if epochs is not None:
        steps = whole("The number of steps in these epochs", whole("epochs", epochs) * epoch)
    steps = whole("steps", steps)

    can_evaluate = bool(evaluate or validation or held_out)
    evaluate_every, listed_steps = (
        optional_whole("evaluate_every", evaluate_every),
        arguments.listed_steps(evaluate_at),
    )
    arguments.require_companion(
        "evaluate, validation or folds", can_evaluate, evaluate_every=evaluate_every, evaluate_at=listed_steps
    )
    if listed_steps and listed_steps[-1] > steps:
        raise ValueError(
            f"evaluate_at has {listed_steps[-1]}, but the sweep ends at {steps}. Leave that step out."
        )
    is_schedule_given = bool(evaluate_every) or evaluate_at is not None
    if epochs is not None and can_evaluate and not is_schedule_given:
        evaluate_every = epoch

    declared = {
        name: known_names(name, names, space)
        for name, names in {
            "loss_args": loss_args,
            "init_args": init_args,
            "evaluate_args": evaluate_args,
        }.items()
    }
    others, keywords = bool(has_key) + (model_state is not None), [*declared["loss_args"]]
    takes_batch = data is not None or arguments.takes_batch(
        loss_fn, others, keywords + ["step"] * bool(has_step)
    )
    found = {
        "loss_args": routing.named_by(loss_fn, space.names, 1 + takes_batch + others),
        "init_args": routing.named_by(init_fn, space.names, 1),
    }
    # The loss with its penalty left at a default makes a fair `evaluate`, and must stay one.
    of_the_loss = *declared["loss_args"], *found["loss_args"]
    positional = 1 + bool(held_out) + (model_state is not None)
    found["evaluate_args"] = routing.named_by(evaluate, space.names, positional, keep_defaults=of_the_loss)
    study = Study(
        loss_fn=loss_fn,
        init_fn=init_fn,
        optimizer=optimizer,
        evaluate=evaluate,
        dataset=dataset,
        validation=validation,
        steps=steps,
        batch_size=batch_size,
        validation_batch_size=None if held_out or None in sizes else max(map(_as_size, sizes)),
        seeds=_seeds(key, whole("seeds", seeds), held_out, dataset, batch_weight),
        folds=held_out,
        takes_batch=takes_batch,
        has_key=bool(has_key),
        has_aux=bool(has_aux),
        has_step=bool(has_step),
        model_state=model_state,
        batch_weight=batch_weight,
        optimizer_args=routing.for_optimizer(
            optimizer, space.names, {"batch_size"}.union(*declared.values()), set().union(*found.values())
        ),
        loss_args=of_the_loss,
        init_args=(*declared["init_args"], *found["init_args"]),
        evaluate_args=(*declared["evaluate_args"], *found["evaluate_args"]),
        goal=Goal.of(monitor, maximize, evaluate is not None),
        evaluate_every=evaluate_every,
        evaluate_at=listed_steps,
        is_schedule_given=is_schedule_given,
        patience=arguments.checked_patience(patience, min_delta, bool(evaluate_every or listed_steps)),
        min_delta=min_delta,
        counts_epochs=counts_epochs,
    )
    _require_comparable(study, space)
    static = known_names("static", static, space)
    warn_of_batch_sizes(space, static)
    points = Points(study, space, {"batch_size", *static}, machine, saved=checkpoint_dir is not None)
    folder = checkpoint_dir, checkpoint_seconds, resume_anyway
    return run_study(points, strategy, Description(points), machine, folder, progress, callback)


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


def _checked_strategy(strategy: Any, space: Space, patience: Any) -> Strategy:
    if strategy is None:
        return Strategy()
    if not isinstance(strategy, Strategy):
        raise TypeError(f"strategy must be None, gradx.halving() or gradx.population(), but is {strategy!r}.")
    if isinstance(strategy, Population) and any(part.search for part in space.parts):
        raise ValueError(
            "A population varies its own values, so a search cannot choose them. Use gradx.sample, or gradx.halving()."
        )
    if isinstance(strategy, Population) and patience is not None:
        raise ValueError("A population replaces its poor members, and stops none. Leave out patience.")
    return strategy


def _require_comparable(study: Study, space: Space) -> None:
    if study.has_step and "step" in study.loss_args:
        raise ValueError(
            "With has_step=True, loss_fn's keyword step is the training step. Rename the hyperparameter."
        )
    is_by_loss = (study.validation or study.evaluate is None) and study.goal.monitor in (None, "loss")
    swept = [name for name in study.loss_args if space.dimensions[name].varies]
    if is_by_loss and swept:
        raise ValueError(
            f"loss_fn changes with {swept[0]}, so its values cannot be compared. Rank by "
            f"{'evaluate(params, held_out)' if study.folds else 'evaluate alone'}, or by a metric that monitor names."
        )


def _as_dataset(data: Any, name: str, like: Dataset | None = None) -> Dataset:
    if is_stream(data, 1):
        raise TypeError(
            f"sweep needs {name} as a pytree of arrays, because every trial reads it from the start, but got "
            f"an iterable of batches ({type(data).__name__}). Concatenate them and pass batch_size, "
            "or pass gradx.tune a function that calls fit."
        )
    return Dataset.of(data, name, like)


def _batch_sizes(space: Space, batch_size: int | None) -> set[Any]:
    """The batch sizes that points may have. A range gives its two ends."""
    dimensions = [part.dimensions.get("batch_size") for part in space.parts]
    if all(dimensions) and batch_size is not None:
        raise ValueError("batch_size is both an argument and a name in the space. Leave one of them out.")
    sizes: set[Any] = set()
    for dimension in dimensions:
        if isinstance(dimension, Choice):
            sizes.update(dimension.values.tolist())
        elif isinstance(dimension, Interval):
            sizes.update((dimension.low, dimension.high))
        else:
            sizes.add(batch_size)
    return sizes


def _as_size(size: Any) -> int:
    return whole("batch_size", size)


def _seeds(key: jax.Array, count: int, folds: Folds | None, data: Dataset, batch_weight: Any) -> Seeds:
    if folds is None or batch_weight is None:
        return Seeds(key, count, folds.count if folds else None)
    weights = [float(batch_weight(data.take(folds.held_out(fold)))) for fold in range(folds.count)]
    if not all(0 < weight < np.inf for weight in weights):
        raise ValueError(
            f"batch_weight gives the folds the weights {weights}, but each must be above 0. Use fewer."
        )
    return Seeds(key, count, folds.count, weights)
