"""`fit`: its arguments, checked and put together."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradx.core import Stage
from gradx.drivers import cache, format_1
from gradx.drivers.arguments import as_key, optional_whole, require_concrete, require_function, whole
from gradx.drivers.data import Dataset, as_tree, is_stream
from gradx.drivers.folder import Folder
from gradx.drivers.leaves import Flat, as_arrays
from gradx.drivers.models import Skeleton, Weights, split_model
from gradx.drivers.objective import Carry, Objective, as_optimizer
from gradx.drivers.packing import Packing
from gradx.drivers.tracing import trace
from gradx.training.evaluation import EarlyStopping, weights_of
from gradx.training.loops import ArrayLoop, Loop, StreamLoop
from gradx.training.placement import Placement
from gradx.training.resuming import resume
from gradx.training.run import FitState, Report, Run
from gradx.training.streams import Prefetcher, batches_per_epoch, epochs
from gradx.training.trainer import ENDLESS, Periods, Plan, Point, Trainer

# With fewer small leaves, or fewer steps between stops, packing and unpacking cost more than they save.
_FEWEST_PACKED_LEAVES, _FEWEST_PACKED_STEPS = 12, 8
_DEFAULT_PERIOD = 100


def fit(
    loss_fn: Callable[..., Any],
    params: Any,
    tx: Any,
    data: Any,
    steps: int | None = None,
    batch_size: int | None = None,
    *,
    key: Any = None,
    evaluate: Callable[..., Any] | None = None,
    evaluate_every: int | None = None,
    state: FitState | None = None,
    has_key: bool = False,
    has_aux: bool = False,
    model_state: Any = None,
    patience: int | None = None,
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

    A run that turns non-finite stops with a warning, and returns the last finite params. An exception that ends
    a run carries the work so far as its `result`.

    Args:
        loss_fn: `loss_fn(params, batch)` gives a scalar. `has_key`, `has_aux` and `model_state` extend it,
            at most to `loss_fn(params, batch, key, model_state) -> (loss, metrics, model_state)`.
        params: A pytree, or a whole NNX or Equinox model. Only its floating-point parameters are trained.
        tx: An optimizer from gradx or Optax, or an `(init, update)` pair.
        data: A pytree of arrays with one leading axis, a DataFrame, or an iterable of batches.
        steps: How many steps to take. For an iterable, None means one pass.
        batch_size: The rows in a shuffled minibatch. None means all of them, in order.
        key: Decides the shuffling and the loss's keys. The default is `jax.random.key(0)`.
        evaluate: `evaluate(params)`, or `evaluate(params, model_state)`, gives a scalar. Lower is better.
            It is called as plain Python, with a model in inference mode.
        evaluate_every: Steps between evaluations. None evaluates once, at the end.
        state: An earlier run's `state`, to continue it from its `params`.
        has_key: Whether `loss_fn` takes a random key, which is new at each step.
        has_aux: Whether `loss_fn` returns metrics, which `Run.metrics` collects.
        model_state: The first value of a pytree that `loss_fn` updates, such as batch statistics.
        patience: Stop after this many evaluations without improvement, and keep the best weights.
        min_delta: How far an evaluation must fall below the last improvement to count as another.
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
    tx = as_optimizer("tx", tx)
    periods = _periods(evaluate, evaluate_every, callback, callback_every, checkpoint_dir, checkpoint_every)
    stopping = _early_stopping(patience, min_delta, periods)
    placement, key = Placement.of(mesh, batch_axis), as_key(key)
    params, buffers, skeleton = split_model("params", params)
    require_concrete("fit", (params, buffers, tx, key, state, model_state))
    if not isinstance(state, FitState | None):
        raise TypeError(
            f"state must be an earlier run's state, but is a {type(state).__name__}. "
            "Wrap an optimizer's state as gradx.FitState(step, opt_state)."
        )
    if state is not None and state.model_state is not None:
        model_state = state.model_state
    weights = Weights(params, as_arrays(model_state, "model_state"), buffers)
    objective = Objective(loss_fn, bool(has_key), bool(has_aux), skeleton)

    if streamed := is_stream(data, batch_size, lambda batch: _takes(objective, weights, batch, key)):
        if batch_size is not None:
            raise ValueError(
                "batch_size cuts arrays into batches, but data already yields batches. Leave it out."
            )
        epoch = batches_per_epoch(data) or _DEFAULT_PERIOD
    elif steps is None:
        raise TypeError("fit needs steps, the number of steps to take, when data is a pytree of arrays.")
    else:
        data = Dataset.of(data)
        require_concrete("fit", data.arrays)
        batch_size = data.check_batch_size(batch_size)
        placement.check_rows("batch_size" if batch_size else "The length of data", batch_size or data.rows)
        epoch = data.steps_per_epoch(batch_size)
    objective = dataclasses.replace(objective, check_every=0 if periods.evaluate else epoch)
    plan = Plan(objective, tx, periods, evaluate, stopping, callback)

    with placement.entered(), contextlib.ExitStack() as stack:
        at = _starting_point(plan, placement.put(weights), state, placement)
        first, carry = at.step, at.carry
        end = ENDLESS if steps is None else whole("state.step + steps", first + whole("steps", steps, 0), 0)
        loop: Loop
        if streamed:
            source, depth = (
                epochs(data, first, repeat=steps is not None),
                whole("prefetch", prefetch, at_least=0),
            )
            batches = Prefetcher(source, placement.put_batch, depth, end - first)
            loop = StreamLoop(objective, placement, tx.as_argument(), key, batches, _packing(plan, carry))
        else:
            loop = ArrayLoop(objective, placement, tx.as_argument(), key, data, batch_size, end - first)
        stack.callback(loop.close)
        trainer = Trainer(plan, loop, at, loop.record(carry) if first < end else None)
        if checkpoint_dir is not None and first < end:
            resume(trainer, stack.enter_context(Folder(checkpoint_dir, "fit")), data, batch_size, key, end)
        run = trainer.train(end, progress)

    messages = {
        "diverged": f"fit diverged at step {run.step}: its loss or its params were not finite. It has stopped, "
        "and holds the last finite params. Lower the learning rate, clip gradients or check the data.",
        "out of data": f"fit ran out of data after {run.step - first} of {steps} steps, and has stopped there.",
        "all skipped": f"fit learned nothing: the optimizer skipped all {run.step - first} steps as not finite or "
        "too large. Check the data and the first params for NaN.",
    }
    if run.status in messages:
        warnings.warn(messages[run.status], RuntimeWarning, stacklevel=2)
    return run


def _takes(objective: Objective, weights: Weights, batch: Any, key: jax.Array) -> bool:
    arrays = as_tree("data", batch)
    try:
        trace(objective, weights, arrays, key, np.int32(0))
    except Exception:  # A fault that has nothing to do with the batch comes back when the step is traced.
        return False
    return True


def _periods(
    evaluate: Any, evaluate_every: Any, callback: Any, callback_every: Any, folder: Any, checkpoint_every: Any
) -> Periods:
    for name, period, needed, value in [
        ("evaluate_every", evaluate_every, "evaluate", evaluate),
        ("callback_every", callback_every, "callback", callback),
        ("checkpoint_every", checkpoint_every, "checkpoint_dir", folder),
    ]:
        if optional_whole(name, period) and value is None:
            raise ValueError(f"{name} has no effect without {needed}. Pass {needed} too.")
    if evaluate is not None:
        require_function("evaluate", evaluate, "evaluate(params)")
    if callback is not None:
        require_function("callback", callback, "callback(report)")
        callback_every = callback_every or evaluate_every or _DEFAULT_PERIOD
    return Periods(*(period and int(period) for period in (evaluate_every, callback_every, checkpoint_every)))


def _early_stopping(patience: Any, min_delta: float, periods: Periods) -> EarlyStopping | None:
    if not min_delta >= 0:
        raise ValueError(f"min_delta must be at least 0, but is {min_delta}.")
    if patience is None:
        return None
    if periods.evaluate is None:
        raise ValueError("patience counts evaluations. Pass evaluate and evaluate_every too.")
    return EarlyStopping(whole("patience", patience), min_delta)


def _starting_point(plan: Plan, weights: Weights, state: FitState | None, placement: Placement) -> Point:
    tx, skeleton = plan.tx, plan.objective.skeleton
    shapes = trace(
        lambda params: as_arrays(tx.init(params)), weights.params
    ).shapes  # Some checks need concrete values.
    if state is None:
        state = FitState(0, cache.call(_init, tx, weights.params))
    else:
        state = state._replace(
            opt_state=_adopted({"opt_state": state.opt_state}, {"opt_state": shapes}, skeleton)["opt_state"]
        )
    best = plan.stopping.start(weights) if plan.stopping else None
    if best and state.best:
        saved = (
            state.best
            if state.best.to_beat is not None
            else state.best._replace(to_beat=state.best.evaluation)
        )
        kept = _adopted(weights_of(saved), weights, skeleton)
        best = saved._replace(**placement.put(kept)._asdict())
    carry = Carry(weights.params, placement.put(state.opt_state), weights.model_state, weights.buffers)
    return Point(whole("state.step", state.step, at_least=0), carry, best)


def _init(tx: Stage, params: Any) -> Any:
    return as_arrays(tx.init(params))


def _adopted(given: Any, wanted: Any, skeleton: Skeleton) -> Any:
    """Part of a state in the structure that is `wanted`. It may have been made for the whole model."""
    given = as_arrays(given)
    layout = Flat(given)
    if layout.describe() == (ours := Flat(wanted)).describe():
        return ours.structure.unflatten(jax.tree.leaves(given))
    try:
        return format_1.transplant(layout.by_name(given), wanted, skeleton)
    except KeyError as error:
        raise ValueError(
            f"state does not belong to this optimizer and these params: they differ at {error}. "
            "Pass the tx that made it, or leave state out to start afresh."
        ) from None


def _packing(plan: Plan, carry: Carry) -> Packing:
    """For a loop that makes one call a step, and so pays for each leaf at each step.

    Inside one compiled loop, the same packing saves less than it costs to compile.
    """
    spread = any(len(leaf.devices()) > 1 for leaf in jax.tree.leaves(carry))
    if spread or any(period and period < _FEWEST_PACKED_STEPS for period in plan.periods):
        return Packing()
    return Packing.of(carry.params, plan.tx, _FEWEST_PACKED_LEAVES)
