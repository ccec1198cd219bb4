"""`fit`: its arguments, checked and put together."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradx.core.ranges import is_traced
from gradx.drivers.arguments import as_key, require_function, takes_batch, whole
from gradx.drivers.data import as_tree
from gradx.drivers.leaves import as_arrays
from gradx.drivers.models import Weights, split_model
from gradx.drivers.objective import Objective, as_optimizer
from gradx.drivers.scoring import Goal
from gradx.drivers.tracing import trace
from gradx.training.evaluation import EarlyStopping, Judge
from gradx.training.feeding import Feed, as_validation
from gradx.training.launching import Launch
from gradx.training.options import require_companions
from gradx.training.placement import Placement
from gradx.training.plan import Periods, Plan
from gradx.training.run import FitState, Report, Run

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

    takes = functools.partial(_takes, objective, weights, key)
    feed = Feed.of(data, batch_size, steps, epochs, takes)
    if not feed.is_stream:
        placement.check_rows(
            "batch_size" if batch_size else "The length of data", feed.batch_size or feed.data.rows
        )
    judge = None
    if evaluate is not None or validation is not None:
        validation = as_validation(validation, feed.batch_size, takes)
        judge = Judge(objective, placement, key, evaluate, validation, feed.batch_size)
        evaluate_every = evaluate_every or (None if epochs is None else feed.epoch or None)
    reporting = callback and (callback_every or evaluate_every or _DEFAULT_PERIOD)
    periods = Periods(*(period and int(period) for period in (evaluate_every, reporting, checkpoint_every)))
    check_every = 0 if periods.evaluate else feed.whole_batches or _DEFAULT_PERIOD
    objective = dataclasses.replace(objective, check_every=check_every)
    plan = Plan(
        objective, tx, periods, judge, goal, _early_stopping(patience, min_delta, periods, goal), callback
    )
    run = Launch(plan, feed, placement, key, checkpoint_dir, prefetch, progress).run(weights, state)
    if warning := _warning(run, feed.steps, is_way_unsaid=maximize is None and evaluate is not None):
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


def _warning(run: Run, steps: int | None, is_way_unsaid: bool) -> str | None:
    if is_traced(run.ending):
        return None
    taken = run.step - run.first_step
    diagnosis = run.diagnosis or "Check the data and the first params for NaN."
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


def _takes(objective: Objective, weights: Weights, key: jax.Array, batch: Any) -> bool:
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
