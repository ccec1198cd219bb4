"""`fit`: its arguments, checked and put together."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from gradx.core.ranges import is_traced
from gradx.drivers.arguments import as_key, require_function, steps_or_epochs, takes_batch, whole
from gradx.drivers.batches import TracedShuffle
from gradx.drivers.data import Dataset, as_tree, is_stream
from gradx.drivers.folder import Folder
from gradx.drivers.leaves import as_arrays
from gradx.drivers.models import Weights, split_model
from gradx.drivers.objective import Carry, Objective, as_optimizer
from gradx.drivers.packing import Packing
from gradx.drivers.scoring import Goal
from gradx.drivers.tracing import trace
from gradx.training.array_loop import ArrayLoop, step_on_rows
from gradx.training.evaluation import EarlyStopping, Judge, TracedScores
from gradx.training.loops import Loop
from gradx.training.options import refuse_host_options, require_companions
from gradx.training.placement import Placement
from gradx.training.plan import ENDLESS, Periods, Plan
from gradx.training.resuming import resume
from gradx.training.run import FitState, Report, Run
from gradx.training.starting import starting_point
from gradx.training.stream_loop import StreamLoop
from gradx.training.streams import Prefetcher, batches_per_epoch, passes, repeating
from gradx.training.trainer import Trainer
from gradx.training.transformed import TransformedRun

# With fewer small leaves, or fewer steps between stops, packing and unpacking cost more than they save.
_FEWEST_PACKED_LEAVES, _FEWEST_PACKED_STEPS = 12, 8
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
    monitor: str | None = None,
    maximize: bool | None = None,
    state: FitState | None = None,
    has_key: bool = False,
    has_aux: bool = False,
    model_state: Any = None,
    patience: float | None = None,
    min_delta: float = 0.0,
    callback: Callable[[Report], Any] | None = None,
    callback_every: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    prefetch: int = 2,
    mesh: jax.sharding.Mesh | None = None,
    batch_axis: str | None = None,
    progress: bool | None = None,
) -> Run:
    """Trains `params` in a compiled loop. What you pass in is not changed.

    A run that turns non-finite stops with a warning that names the cause, and returns the last finite params. An
    exception that ends a run carries the work so far as its `result`. With array data, `fit` runs under `jit`,
    `vmap` and `grad`, where it refuses `patience`, `callback`, `checkpoint_dir`, `progress` and `mesh`.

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
        validation: Held-out data, in any form that `data` may have. Its scores are the means over all its rows of
            the loss and of any scalar metrics, with a model in inference mode.
        evaluate: `evaluate(params)`, or `evaluate(params, model_state)`, gives a score or a dict of them.
            It is called as plain Python, with a model in inference mode.
        evaluate_every: Steps between evaluations. The default is one epoch with `epochs`, and otherwise only the end.
        monitor: Of several scores, the one that `patience`, `reduce_on_plateau` and the best snapshot go by. The
            default is "loss".
        maximize: Whether higher is better, as for an accuracy. By default lower is.
        state: An earlier run's `state`, to continue it from its `params`.
        has_key: Whether `loss_fn` takes a random key, which is new at each step.
        has_aux: Whether `loss_fn` returns metrics, which `Run.metrics` collects.
        model_state: The first value of a pytree that `loss_fn` updates, such as batch statistics.
        patience: Stop after this many evaluations without improvement, and keep the best weights. `math.inf` keeps
            them and never stops.
        min_delta: By how much an evaluation must beat the last improvement to count as another.
        callback: Receives a `Report`. If it returns True, the run stops.
        callback_every: Steps between reports. The default is `evaluate_every`, or else 100.
        checkpoint_dir: A folder to save to. The same call made again resumes from it.
        checkpoint_every: Steps between saves. The default goes by time.
        prefetch: How many batches of an iterable a thread loads ahead. 0 uses no thread.
        mesh: Devices to split each batch over.
        batch_axis: The axis of `mesh` that splits the batch. The default is its first.
        progress: Whether to show a bar. None shows one for long work on a terminal or in a notebook.
    """
    require_function("loss_fn", loss_fn, "loss_fn(params, batch)")
    require_companions(
        evaluate=evaluate,
        validation=validation,
        evaluate_every=evaluate_every,
        monitor=monitor,
        maximize=maximize,
        callback=callback,
        callback_every=callback_every,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
    )
    tx, goal = as_optimizer("tx", tx), Goal.of(monitor, maximize, evaluate is not None)
    placement, key = Placement.of(mesh, batch_axis), as_key(key)
    weights, objective = _problem(loss_fn, params, data, state, model_state, bool(has_key), bool(has_aux))

    def takes(batch: Any) -> bool:
        return _takes(objective, weights, batch, key)

    streamed = is_stream(data, batch_size, takes)
    steps_or_epochs("fit", steps, epochs, is_needed=not streamed)
    if streamed:
        if batch_size is not None:
            raise ValueError(
                "batch_size cuts arrays into batches, but data already yields batches. Leave it out."
            )
        epoch = batches_per_epoch(data)
        check_every = epoch or _DEFAULT_PERIOD
    else:
        data = Dataset.of(data)
        batch_size = data.check_batch_size(batch_size)
        placement.check_rows("batch_size" if batch_size else "The length of data", batch_size or data.rows)
        epoch, check_every = data.steps_to_cover(batch_size), data.steps_per_epoch(batch_size)
    validation = _as_validation(validation, batch_size, takes)
    is_judged = evaluate is not None or validation is not None
    epochs = epochs if epochs is None else whole("epochs", epochs, at_least=0)
    if epochs is not None and epoch:
        steps, evaluate_every = epochs * epoch, evaluate_every or (epoch if is_judged else None)
    steps = steps if steps is None else whole("steps", steps, at_least=0)
    reporting = callback and (callback_every or evaluate_every or _DEFAULT_PERIOD)
    periods = Periods(*(period and int(period) for period in (evaluate_every, reporting, checkpoint_every)))
    objective = dataclasses.replace(objective, check_every=0 if periods.evaluate else check_every)
    judge = Judge(objective, placement, key, evaluate, validation) if is_judged else None
    plan = Plan(
        objective, tx, periods, judge, goal, _early_stopping(patience, min_delta, periods, goal), callback
    )

    on_host = {"patience": patience, "callback": callback, "checkpoint_dir": checkpoint_dir, "mesh": mesh}
    on_host = {name: value is not None for name, value in on_host.items()} | {
        "progress": progress,
        "data": streamed,
    }
    on_host["validation"] = not isinstance(validation, Dataset | None)
    datasets = [one.arrays for one in (data, validation) if isinstance(one, Dataset)]
    # Under `jit` even a constant is traced. What the functions close over shows once the step has been traced.
    if is_transformed := is_traced(weights, tx, key, state, datasets, jax.device_put(0)):
        refuse_host_options(**on_host)

    with placement.entered(), contextlib.ExitStack() as stack:
        at = starting_point(plan, placement.put(weights), state, placement)
        first, carry, argument = at.step, at.carry, tx.as_argument()
        loop: Loop
        if streamed:
            refuse_host_options(data=is_traced(carry))
            end = ENDLESS if steps is None else whole("state.step + steps", first + steps, 0)
            source = (
                passes(data, 1 if epochs is None else epochs) if steps is None else repeating(data, first)
            )
            batches = Prefetcher(
                source, placement.put_batch, whole("prefetch", prefetch, at_least=0), end - first
            )
            loop = StreamLoop(objective, placement, argument, key, batches, _packing(plan, carry))
        else:
            assert steps is not None
            arrays = placement.put(data.arrays)
            step = step_on_rows(objective, placement, carry, argument, arrays, key, batch_size)

            def transformed() -> Run:
                refuse_host_options(**on_host)
                if judge:
                    judge.batch_size = batch_size
                shuffle = TracedShuffle(key, data.rows, batch_size, first, steps) if batch_size else None
                return TransformedRun(plan, step, arrays, key, shuffle, first, steps).train(carry)

            if is_transformed or is_traced(step, carry):
                return transformed()
            end = whole("state.step + steps", first + steps, 0)
            loop = ArrayLoop(objective, placement, step, argument, key, data, arrays, batch_size, steps)
        stack.callback(loop.close)
        trainer = Trainer(plan, loop, at, loop.record(carry) if first < end else None, key)
        if judge and first < end:
            judge.prepare(carry.weights, goal, _rows_of(loop.first_batch()) if streamed else batch_size)
        if checkpoint_dir is not None and first < end:
            resume(trainer, stack.enter_context(Folder(checkpoint_dir, "fit")), data, batch_size, key, end)
        try:
            run = trainer.train(end, progress)
        except TracedScores:
            refuse_host_options(**on_host)
            return transformed()
    if warning := _warning(run, steps, is_way_unsaid=maximize is None and evaluate is not None):
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return run


def _problem(
    loss_fn: Any, model: Any, data: Any, state: Any, model_state: Any, has_key: bool, has_aux: bool
) -> tuple[Weights, Objective]:
    params, buffers, skeleton = split_model("params", model)
    if not isinstance(state, FitState | None):
        raise TypeError(
            f"state must be an earlier run's state, but is a {type(state).__name__}. "
            "Wrap an optimizer's state as gradx.FitState(step, opt_state)."
        )
    if state is not None and state.model_state is not None:
        model_state = state.model_state
    with_batch = data is not None or takes_batch(loss_fn, has_key + (model_state is not None))
    objective = Objective(loss_fn, has_key, has_aux, skeleton, takes_batch=with_batch)
    return Weights(params, as_arrays(model_state, "model_state"), buffers), objective


def _as_validation(validation: Any, batch_size: int | None, takes: Callable[[Any], bool]) -> Any:
    if isinstance(validation, Iterator):
        raise TypeError(
            "validation is an iterator, which can be read only once. Pass arrays, a list or a loader."
        )
    if validation is None or is_stream(validation, batch_size, takes):
        return validation
    return Dataset.of(validation, "validation")


def _rows_of(batch: Any) -> int | None:
    return next((len(leaf) for leaf in jax.tree.leaves(batch) if leaf.ndim), None)


def _warning(run: Run, steps: int | None, is_way_unsaid: bool) -> str | None:
    taken, diagnosis = (
        run.step - run.first_step,
        run.diagnosis or "Check the data and the first params for NaN.",
    )
    if run.status == "diverged":
        return (
            f"fit diverged at step {run.step}: it has stopped, and holds the last finite params. {diagnosis}"
        )
    if run.status == "out of data":
        return f"fit ran out of data after {taken} of {steps} steps, and has stopped there."
    if run.status == "all skipped":
        return f"fit learned nothing: the optimizer skipped all {taken} steps as not finite or too large. {diagnosis}"
    if is_way_unsaid and run.best_step is not None and not run.first_step and len(run.evaluation_steps) > 2:
        scores = run.goal.required(run.evaluations)
        if (scores[1:] > scores[0]).all():
            return (
                f"fit kept the weights of its first evaluation, {scores[0]:.4g}, since every later one was higher. "
                "If higher is better, pass maximize=True. If not, maximize=False silences this."
            )
    return None


def _takes(objective: Objective, weights: Weights, batch: Any, key: jax.Array) -> bool:
    arrays = as_tree("data", batch)
    try:
        trace(objective, weights, arrays, key, np.int32(0))
    except Exception:  # A fault that has nothing to do with the batch comes back when the step is traced.
        return False
    return True


def _early_stopping(patience: Any, min_delta: float, periods: Periods, goal: Goal) -> EarlyStopping | None:
    if not min_delta >= 0:
        raise ValueError(f"min_delta must be at least 0, but is {min_delta}.")
    if patience is None:
        return None
    if periods.evaluate is None:
        raise ValueError(
            "patience counts evaluations. Pass validation or evaluate, and evaluate_every or epochs."
        )
    return EarlyStopping(
        patience if patience == math.inf else whole("patience", patience), min_delta, goal.sign
    )


def _packing(plan: Plan, carry: Carry) -> Packing:
    """For a loop that makes one call a step, and so pays for each leaf at each step.

    Inside one compiled loop, the same packing saves less than it costs to compile.
    """
    spread = any(len(leaf.devices()) > 1 for leaf in jax.tree.leaves(carry))
    if spread or any(period and period < _FEWEST_PACKED_STEPS for period in plan.periods):
        return Packing()
    return Packing.of(carry.params, plan.tx, _FEWEST_PACKED_LEAVES)
