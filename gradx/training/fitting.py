"""`fit`: its arguments as a `Problem`, and the loop that suits it."""

import contextlib
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from gradx.checkpoint import loaders
from gradx.core import Stage
from gradx.core.foreign import Foreign
from gradx.core.ranges import is_staged, is_traced
from gradx.drivers import accumulating, arguments, cache, privacy
from gradx.drivers.arguments import optional_whole, refuse_host_options, whole
from gradx.drivers.data import Dataset, as_tree, is_stream
from gradx.drivers.leaves import as_arrays, is_on_the_host, is_trainable
from gradx.drivers.loop import TrainState
from gradx.drivers.models import Weights, split_model
from gradx.drivers.problem import Problem
from gradx.drivers.scoring import Goal, Scores
from gradx.drivers.tracing import constant_results, trace
from gradx.training import resuming, streams, transformed, validating
from gradx.training.array_loop import ArrayLoop, traced_step
from gradx.training.continuing import continued
from gradx.training.host_loop import ENDLESS, HostLoop, Stepper, TracedScores
from gradx.training.placement import Placement
from gradx.training.run import FitState, Report, Run, describe_failure
from gradx.training.stream_loop import StreamLoop

_DEFAULT_PERIOD = 100


def fit(
    loss_fn: Callable[..., Any],
    params: Any,
    tx: Any,
    data: Any = None,
    steps: int | None = None,
    batch_size: int | None = None,
    *,
    epochs: int | None = None,
    key: Any = None,
    validation: Any = None,
    evaluate: Callable[..., Any] | None = None,
    evaluate_every: int | None = None,
    evaluate_at: Sequence[int] | None = None,
    monitor: str | None = None,
    maximize: bool | None = None,
    state: FitState | None = None,
    has_key: bool = False,
    has_aux: bool = False,
    has_step: bool = False,
    model_state: Any = None,
    batch_weight: Callable[[Any], Any] | None = None,
    patience: float | None = None,
    min_delta: float = 0.0,
    callback: Callable[[Report], Any] | None = None,
    callback_every: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    resume_anyway: bool = False,
    prefetch: int = 2,
    mesh: jax.sharding.Mesh | None = None,
    batch_axis: str | None = None,
    progress: bool | None = None,
) -> Run:
    """Trains `params` in a compiled loop. What you pass in is not changed.

    A run that turns non-finite stops with a warning that names the cause, and returns the last finite params. An
    exception that ends a run carries the work so far as its `result`. With array data, `fit` runs under `jit`,
    `vmap` and `grad`, where it refuses `callback`, `checkpoint_dir`, `progress` and `mesh`.

    Args:
        loss_fn: `loss_fn(params, batch)` gives a scalar. `has_key`, `has_aux` and `model_state` extend it,
            at most to `loss_fn(params, batch, key, model_state) -> (loss, metrics, model_state)`.
        params: A pytree, or a whole NNX or Equinox model. Only its floating-point parameters are trained.
        tx: An optimizer from gradx or Optax, or an `(init, update)` pair.
        data: A pytree of arrays with one leading axis, a DataFrame, or an iterable of batches. Without data,
            `loss_fn` may be a plain function of the params.
        steps: How many steps to take. For an iterable, None means one pass.
        batch_size: The rows in a shuffled minibatch. None means all of them, in order.
        epochs: In place of `steps`, how many passes to make. One is `ceil(rows / batch_size)` steps.
        key: Decides the shuffling and the loss's keys. The default is `jax.random.key(0)`.
        validation: Held-out data, in any form that `data` may have. Its scores are the weighted means of the
            loss and of any scalar metrics, with a model in inference mode.
        evaluate: `evaluate(params)`, or `evaluate(params, model_state)`, gives a score, or a dict of scores and
            arrays. It is called as plain Python, with a model in inference mode.
        evaluate_every: Steps between evaluations. The default is one epoch with `epochs`, and otherwise only the end.
        evaluate_at: Steps at which to evaluate, such as `[0, 1, 10, 100]`, beside any of `evaluate_every`.
        monitor: Of several scores, the one that `patience`, `reduce_on_plateau` and the best snapshot go by. The
            default is "loss".
        maximize: Whether higher is better, as for an accuracy. By default lower is.
        state: An earlier run's `state`, to continue it from its `params`.
        has_key: Whether `loss_fn` takes a random key, which is new at each step.
        has_aux: Whether `loss_fn` returns metrics, which `Run.metrics` collects.
        has_step: Whether `loss_fn` takes the keyword `step`, the number of steps taken so far.
        model_state: The first value of a pytree that `loss_fn` updates, such as batch statistics.
        batch_weight: `batch_weight(batch)` gives what the loss is a mean over, such as the number of tokens. It
            weighs each batch under `MultiSteps`, in validation and in reports. The default is the number of rows.
        patience: Stop after this many evaluations without improvement, and keep the best weights. `math.inf` keeps
            them and never stops.
        min_delta: By how much an evaluation must beat the last improvement to count as another.
        callback: Receives a `Report` at each evaluation and at the end. If it returns True, the run stops.
        callback_every: Steps between further reports. The default is 100, unless there is an `evaluate_every`.
        checkpoint_dir: A folder to save to. The same call made again resumes from it.
        checkpoint_every: Steps between saves. The default goes by time.
        resume_anyway: Whether to continue from the folder's work even if it is that of another study.
        prefetch: How many batches of an iterable a thread loads ahead. 0 uses no thread.
        mesh: Devices to split each batch over.
        batch_axis: The axis of `mesh` that splits the batch. The default is its first.
        progress: Whether to show a bar. None shows one for long work on a terminal or in a notebook.
    """
    arguments.require_function("loss_fn", loss_fn, "loss_fn(params, batch)")
    arguments.require_functions(evaluate=evaluate, callback=callback, batch_weight=batch_weight)
    evaluate_every = optional_whole("evaluate_every", evaluate_every)
    callback_every = optional_whole("callback_every", callback_every)
    checkpoint_every = optional_whole("checkpoint_every", checkpoint_every)
    listed_steps = arguments.listed_steps(evaluate_at)
    can_evaluate = evaluate is not None or validation is not None
    arguments.require_companion(
        "evaluate or validation",
        can_evaluate,
        evaluate_every=evaluate_every,
        evaluate_at=listed_steps,
        monitor=monitor,
        maximize=maximize,
    )
    arguments.require_companion("callback", callback is not None, callback_every=callback_every)
    arguments.require_companion(
        "checkpoint_dir",
        checkpoint_dir is not None,
        checkpoint_every=checkpoint_every,
        resume_anyway=resume_anyway,
    )
    arguments.require_companion("mesh", mesh is not None, batch_axis=batch_axis)
    if not isinstance(state, FitState | None):
        raise TypeError(
            f"state must be an earlier run's state, but is a {type(state).__name__}. "
            "Wrap an optimizer's state as gradx.FitState(step, opt_state)."
        )
    if state is not None and state.model_state is not None:
        model_state = state.model_state
    tx, goal = arguments.as_optimizer("tx", tx), Goal.of(monitor, maximize, evaluate is not None)
    placement = None if mesh is None else Placement.of(mesh, batch_axis)
    params, buffers, skeleton = split_model("params", params)
    weights = Weights(params, as_arrays(model_state, "model_state"), buffers)
    others, keywords = bool(has_key) + (model_state is not None), ["step"] if has_step else []
    problem = Problem(
        loss_fn,
        tx,
        skeleton,
        arguments.as_key(key),
        takes_batch=data is not None or arguments.takes_batch(loss_fn, others, keywords),
        has_key=bool(has_key),
        has_aux=bool(has_aux),
        has_step=bool(has_step),
        batch_weight=batch_weight,
        evaluate_fn=evaluate,
        evaluate_at=listed_steps,
        goal=goal,
        min_delta=min_delta,
    )

    takes = functools.partial(_takes, problem, weights)
    data, batch_size, epoch = _as_data(data, batch_size, takes)
    arguments.steps_or_epochs("fit", steps, epochs, is_needed=isinstance(data, Dataset))
    if epochs is not None:
        epochs = whole("epochs", epochs, at_least=0)
        steps = epochs * epoch if epoch else None
        if can_evaluate and not evaluate_every and evaluate_at is None:
            evaluate_every = epoch or None
    if callback is not None and not evaluate_every:
        callback_every = callback_every or _DEFAULT_PERIOD
    problem = problem.but(
        batch_size=batch_size,
        validation_batch_size=batch_size,
        steps_per_check=data.steps_per_epoch(batch_size)
        if isinstance(data, Dataset)
        else epoch or _DEFAULT_PERIOD,
        evaluate_every=evaluate_every,
        patience=arguments.checked_patience(patience, min_delta, bool(evaluate_every or listed_steps)),
    )
    run = train(
        problem,
        weights,
        data,
        None if steps is None else whole("steps", steps, at_least=0),
        passes=1 if epochs is None else epochs,
        validation=_as_validation(validation, data, batch_size, takes),
        earlier=state,
        placement=placement,
        prefetch=prefetch,
        callback=callback,
        callback_every=callback_every,
        checkpoints=None
        if checkpoint_dir is None
        else (checkpoint_dir, checkpoint_every, bool(resume_anyway)),
        progress=progress,
    )
    if not is_traced(run.ending):
        is_way_unsaid = maximize is None and evaluate is not None
        if warning := describe_failure(run, steps) or _advice(run, problem, is_way_unsaid):
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return run


def train(
    problem: Problem,
    weights: Weights,
    data: Any,
    steps: int | None,
    *,
    passes: int = 1,
    validation: Any = None,
    earlier: FitState | None = None,
    placement: Placement | None = None,
    prefetch: int = 2,
    callback: Callable[[Report], Any] | None = None,
    callback_every: int | None = None,
    checkpoints: tuple[Any, int | None, bool] | None = None,
    progress: bool | None = None,
) -> Run:
    """Runs a problem on the host, or inside the caller's transformation if anything is traced.

    `data` and `validation` are each a Dataset or an iterable of batches. Without `steps`, it makes `passes` over one.
    """
    put = placement.put if placement else jax.device_put
    put_batch = placement.put_batch if placement else lambda batch: batch

    def refuse_the_host() -> None:
        refuse_host_options(
            callback=callback is not None,
            checkpoint_dir=checkpoints is not None,
            mesh=placement is not None,
            progress=progress,
            data=not isinstance(data, Dataset),
            validation=not isinstance(validation, Dataset | None),
        )

    def on_host(stepper: Stepper) -> Run:
        with contextlib.closing(stepper), contextlib.ExitStack() as stack:
            loop = HostLoop(problem, stepper, state, end, callback, callback_every)
            loop.validate = _validator(loop, validation, put, put_batch)
            if checkpoints is not None and state.step < end:
                stack.enter_context(
                    resuming.checkpointing(loop, data, validation, bool(earlier), *checkpoints)
                )
            return loop.run(progress)

    datasets = [one.arrays for one in (data, validation) if isinstance(one, Dataset)]
    # What the functions close over shows once the step has been traced.
    if is_transformed := is_staged() or is_traced(weights, problem.tx, problem.key, earlier, datasets):
        refuse_the_host()
    with placement.entered() if placement else contextlib.nullcontext():
        state = _first_state(problem, put(weights), earlier, put)
        end = ENDLESS
        if steps is not None and not is_traced(state.step):
            end = whole("state.step + steps", state.step + steps, at_least=0)
        if "weight" in problem.tx.needs:
            length = passes * streams.batches_per_epoch(data) if steps is None else steps
            accumulating.require_a_step(problem.tx, earlier and state.opt_state, length)
        if isinstance(validation, Dataset):
            problem = problem.but(validation=put(validation.arrays))
        if problem.is_private and problem.noise_entropy is None:
            problem = problem.but(noise_entropy=privacy.entropy_for(problem))

        if not isinstance(data, Dataset):
            refuse_host_options(data=is_traced(state))
            if checkpoints is not None:
                data = loaders.watched(data)
            source = streams.passes(data, passes) if steps is None else streams.repeating(data, state.step)
            batches = streams.Prefetcher(source, put_batch, whole("prefetch", prefetch, 0), end - state.step)
            periods = problem.evaluate_every, callback_every, checkpoints and checkpoints[1]
            try:
                return on_host(
                    StreamLoop(problem, batches, put, min(filter(None, periods), default=math.inf))
                )
            except TracedScores:
                refuse_the_host()
                raise

        assert steps is not None
        problem = problem.but(data=put(data.arrays), rows=data.rows)
        if placement:
            placement.check_rows(
                "batch_size" if problem.batch_size else "The length of data", problem.batch_size or data.rows
            )
            problem = problem.but(read_batch=placement.read_batch)
        if not (is_transformed or is_traced(state)):
            stepper = ArrayLoop(problem, data, state, put)
            if not is_traced(stepper.step):
                with contextlib.suppress(TracedScores):
                    return on_host(stepper)
        step = traced_step(problem, state)
        refuse_the_host()
        if problem.is_private and privacy.has_secret_key(problem.tx):
            problem = problem.but(noise_entropy=privacy.secret_entropy((step, state, problem.inputs)))
        return transformed.train(problem, step, state, steps)


def _as_data(data: Any, batch_size: Any, takes: Callable[[Any], bool]) -> tuple[Any, int | None, int]:
    """A Dataset or an iterable; the batch size; and the steps of an epoch, or 0 if an iterable does not say."""
    if not is_stream(data, batch_size, takes):
        dataset = Dataset.of(data)
        batch_size = dataset.check_batch_size(batch_size)
        return dataset, batch_size, dataset.steps_to_cover(batch_size)
    if batch_size is not None:
        raise ValueError(
            "batch_size cuts arrays into batches, but data already yields batches. Leave it out."
        )
    return data, None, streams.batches_per_epoch(data)


def _as_validation(validation: Any, data: Any, batch_size: int | None, takes: Callable[[Any], bool]) -> Any:
    """A Dataset, an iterable of batches that can be read again, or None."""
    if isinstance(validation, Iterator):
        raise TypeError(
            "validation is an iterator, which can be read only once. Pass arrays, a list or a loader."
        )
    if validation is None or is_stream(validation, batch_size, takes):
        return validation
    return Dataset.of(validation, "validation", like=data)


def _takes(problem: Problem, weights: Weights, batch: Any) -> bool:
    """Whether the loss accepts a batch, which settles what a list of arrays is."""
    arrays = as_tree("data", batch)
    try:
        trace(problem.loss, weights, arrays, np.int32(0))
    except Exception:  # A fault that has nothing to do with the batch comes back when the step is traced.
        return False
    return True


def _first_state(
    problem: Problem, weights: Weights, earlier: FitState | None, put: Callable[[Any], Any]
) -> TrainState:
    # Some of an optimizer's checks need its values, which the compiled call below does not know.
    init = trace(functools.partial(_init, problem.tx), weights.params)
    if earlier is not None:
        return continued(problem, weights, earlier, init.shapes, put)
    # Most states begin as zeros, which are not worth compiling a program for.
    opt_state = constant_results(init) if is_on_the_host(weights.params) and not is_staged() else None
    if opt_state is None:
        opt_state = cache.call(_init, problem.tx, weights.params)
    return problem.init(weights, put(opt_state))


def _init(tx: Stage, params: Any) -> Any:
    return as_arrays(tx.init(params))


def _validator(
    loop: HostLoop, validation: Any, put: Callable[[Any], Any], put_batch: Callable[[Any], Any]
) -> Callable[[Weights, int], Scores] | None:
    """`Problem.validate`, compiled. It is traced at once, so that data which does not fit fails before any step."""
    problem, (step, weights, *_) = loop.problem, loop.state
    if validation is None:
        return None
    if not isinstance(validation, Dataset):
        return validating.on_batches(problem, validation, put, put_batch)
    if not problem.rows and (batch := loop.stepper.batch_at(step)):  # An iterable's batches give the size.
        lengths = [len(leaf) for leaf in jax.tree.leaves(batch.arrays) if leaf.ndim]
        problem = problem.but(validation_batch_size=next(iter(lengths), None))

    def validate(weights: Weights, key: jax.Array, arrays: Any, step: Any) -> Scores:
        return problem.but(key=key, validation=arrays).validate(weights, step)

    try:
        traced = trace(validate, weights, problem.key, problem.validation, np.int32(0))
    except Exception as error:
        error.add_note("This came from loss_fn on a batch of validation, the last of which may be short.")
        raise
    if problem.evaluate_fn is None:
        problem.goal.watched(traced.shapes)
    compiled = cache.compiled(traced)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(validation.arrays) if is_trainable(leaf)):
        validating.require_harmless_holes(
            lambda arrays: compiled(weights, problem.key, put(arrays), np.int32(step)),
            validation.arrays,
            functools.partial(validation.describe_row, name="validation"),
        )
    return lambda weights, step: compiled(weights, problem.key, problem.validation, np.int32(step))


def _advice(run: Run, problem: Problem, is_way_unsaid: bool) -> str | None:
    """What is odd about a run that ended well."""
    if problem.patience is not None and len(run.evaluation_steps):
        scores = run._monitored_scores()
        if run.best_step is None:
            return "No evaluation gave a finite score, so fit has no best weights. Check evaluate and validation."
        if is_way_unsaid and not run.first_step and len(scores) > 2 and (scores[1:] > scores[0]).all():
            return (
                f"fit kept the weights of its first evaluation, {scores[0]:.4g}, since every later one was higher. "
                "If higher is better, pass maximize=True. If not, maximize=False silences this."
            )
    stages = problem.tx.pipeline.descendants()
    may_accumulate = "weight" in problem.tx.needs or any(isinstance(stage, Foreign) for stage in stages)
    if run.status == "finished" and may_accumulate and (left := accumulating.left_over(run.state.opt_state)):
        return (
            f"fit ended within a cycle of MultiSteps. The gradients of its last {left} batches have not moved the "
            "params: they wait in run.state, for a run that continues it. To use them, take a whole number of cycles."
        )
    return None
