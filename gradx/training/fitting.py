"""`fit`: its arguments, checked and put together."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradx.training import identity
from gradx.training.arguments import (
    as_key,
    key_words,
    optional_whole,
    require_concrete,
    require_function,
    whole,
)
from gradx.training.batches import Dataset, is_stream
from gradx.training.evaluation import EarlyStopping, Evaluator
from gradx.training.folder import Folder
from gradx.training.leaves import Layout, Static, as_arrays, shapes_of, split_model
from gradx.training.loops import ArrayLoop, Loop, StreamLoop, trace_step
from gradx.training.objective import Carry, Objective, as_optimizer, require_trainable
from gradx.training.packing import Packing
from gradx.training.placement import Placement
from gradx.training.run import FitState, Report, Run
from gradx.training.streams import Prefetcher, epochs
from gradx.training.trainer import ENDLESS, Periods, Trainer

# With fewer small leaves, or fewer steps between stops, packing and unpacking cost more than they save.
_FEWEST_PACKED_LEAVES, _FEWEST_PACKED_STEPS = 12, 8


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
    """Trains `params` in a compiled loop. The arrays passed in stay usable.

    A run that turns non-finite stops with a warning, and returns the last finite params.

    Args:
        loss_fn: `loss_fn(params, batch)` gives a scalar. `has_key`, `has_aux` and `model_state` extend it,
            at most to `loss_fn(params, batch, key, model_state) -> (loss, metrics, model_state)`.
        params: A pytree. Leaves that are not floating-point are left alone.
        tx: An optimizer from gradx or Optax, or an `(init, update)` pair.
        data: A pytree of arrays with one leading axis, or an iterable of batches.
        steps: How many steps to take. For an iterable, None means one pass.
        batch_size: The rows in a shuffled minibatch. None means all of them, in order.
        key: Decides the shuffling and the loss's keys. The default is `jax.random.key(0)`.
        evaluate: `evaluate(params)`, or `evaluate(params, model_state)`, gives a scalar. Lower is better.
        evaluate_every: Steps between evaluations. None evaluates once, at the end.
        state: An earlier run's `state`, to continue it from its `params`.
        has_key: Whether `loss_fn` takes a random key, which is new at each step.
        has_aux: Whether `loss_fn` returns metrics, which `Run.metrics` collects.
        model_state: The first value of a pytree that `loss_fn` updates, such as batch statistics.
        patience: Stop after this many evaluations without improvement, and keep the best weights.
        min_delta: How far an evaluation must fall below the best to count as an improvement.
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
    streamed = is_stream(data, batch_size)
    if steps is None and not streamed:
        raise TypeError("fit needs steps, the number of steps to take, when data is a pytree of arrays.")
    steps = None if steps is None else whole("steps", steps, at_least=0)
    if streamed and batch_size is not None:
        raise ValueError(
            "batch_size cuts arrays into batches, but data already yields batches. Leave it out."
        )
    dataset = None if streamed else Dataset.of(data)
    params, skeleton = split_model(params)
    require_concrete("fit", (params, tx, key, state, model_state, dataset and dataset.arrays))
    if dataset is not None:
        batch_size = dataset.check_batch_size(batch_size)
        placement.check_rows("batch_size" if batch_size else "The length of data", batch_size or dataset.rows)

    require_trainable("params", params)
    carry, first = _starting_point(placement.put(params), tx, state, model_state, placement)
    end = ENDLESS if steps is None else whole("state.step + steps", first + steps, at_least=0)
    plain = Objective(
        Static(loss_fn), bool(has_key), bool(has_aux), carry.model_state is not None, Packing(skeleton)
    )
    objective = _packed(plain, carry, tx, periods) if streamed else plain
    evaluator = None if evaluate is None else Evaluator(evaluate, skeleton, carry.params, carry.model_state)

    loop: Loop
    argument = tx.as_argument()
    if dataset is None:
        batches = epochs(data, first, repeat=steps is not None)
        depth = whole("prefetch", prefetch, at_least=0)
        loop = StreamLoop(
            objective, placement, argument, key, Prefetcher(batches, placement.put_batch, depth, end - first)
        )
    else:
        loop = ArrayLoop(objective, placement, argument, key, dataset, batch_size)

    with contextlib.closing(loop), contextlib.ExitStack() as stack:
        batch = None if streamed and first == end else loop.first_batch()
        record = trace_step(objective, placement, carry, argument, batch, key) if first < end else None
        best = state.best if state is not None and stopping else None
        trainer = Trainer(
            loop, tx, skeleton, carry, first, record, periods, evaluator, stopping, best, callback
        )
        if checkpoint_dir is not None and first < end:
            study = _describe(plain, evaluator, tx, carry, batch, key) | {
                "data": "an iterable" if dataset is None else identity.digest_of_arrays(dataset.arrays),
                "batch_size": batch_size,
                "the first step": first,
                "evaluate_every": periods.evaluate,
                "patience": patience and whole("patience", patience),
                "min_delta": [float(min_delta)],
            }
            trainer.resume(stack.enter_context(Folder(checkpoint_dir, "fit", study)), end)
        run = trainer.train(end, progress)

    if run.diverged:
        warnings.warn(
            f"fit diverged at step {run.step}: its loss or its params were not finite. It has stopped, "
            "and holds the last finite params. Lower the learning rate, clip gradients or check the data.",
            RuntimeWarning,
            stacklevel=2,
        )
    if run.status == "out of data":
        message = f"fit ran out of data after {run.step - first} of {steps} steps, and has stopped there."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return run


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
        callback_every = callback_every or evaluate_every or 100
    return Periods(*(period and int(period) for period in (evaluate_every, callback_every, checkpoint_every)))


def _early_stopping(patience: Any, min_delta: float, periods: Periods) -> EarlyStopping | None:
    if not min_delta >= 0:
        raise ValueError(f"min_delta must be at least 0, but is {min_delta}.")
    if patience is None:
        return None
    if periods.evaluate is None:
        raise ValueError("patience counts evaluations. Pass evaluate and evaluate_every too.")
    return EarlyStopping(whole("patience", patience), min_delta)


def _starting_point(
    params: Any, tx: Any, state: Any, model_state: Any, placement: Placement
) -> tuple[Carry, int]:
    shapes = jax.eval_shape(lambda params: tx.init(params), params)  # Some checks need concrete values.
    if state is None:
        state = FitState(0, _init(tx, params))
    elif not isinstance(state, FitState):
        raise TypeError(
            f"state must be an earlier run's state, but is a {type(state).__name__}. "
            "Wrap an optimizer's state as gradx.FitState(step, opt_state)."
        )
    else:
        given, wanted = Layout(as_arrays(state.opt_state)), Layout(shapes)
        if odd := sorted(set(given.describe()) ^ set(wanted.describe())):
            raise ValueError(
                f"state does not belong to this optimizer and these params: only one of them has '{odd[0]}'. "
                "Pass the tx that made it, or leave state out to start afresh."
            )
    model_state = model_state if state.model_state is None else state.model_state
    rest = placement.put(as_arrays((state.opt_state, model_state)))
    return Carry(params, *rest), whole("state.step", state.step, at_least=0)


def _packed(objective: Objective, carry: Carry, tx: Any, periods: Periods) -> Objective:
    """For a loop that makes one call a step, and so pays for each leaf at each step.

    Inside one compiled loop, the same packing saves less than it costs to compile.
    """
    spread = any(len(leaf.devices()) > 1 for leaf in jax.tree.leaves(carry))
    if spread or any(period and period < _FEWEST_PACKED_STEPS for period in periods):
        return objective
    packing = Packing.of(carry.params, objective.packing.skeleton, tx, _FEWEST_PACKED_LEAVES)
    return dataclasses.replace(objective, packing=packing)


@jax.jit
def _init(tx: Any, params: Any) -> Any:
    return as_arrays(tx.init(params))


def _describe(
    objective: Objective, evaluator: Evaluator | None, tx: Any, carry: Carry, batch: Any, key: jax.Array
) -> dict[str, Any]:
    params, _, model_state = shapes_of(carry)
    evaluate: Any = evaluator and "runs outside jit"
    if evaluator and evaluator.traceable:
        evaluate = identity.digest_of_function(evaluator.score, params, model_state)
    # A loader may begin with a batch of another shape next time, which would change the digest.
    shapes = str(Layout(batch).describe())
    return {
        "loss_fn": {
            shapes: identity.digest_of_function(objective, params, batch, key, np.int32(0), model_state)
        },
        "evaluate": evaluate,
        "the optimizer": identity.portrait_of_optimizer(tx, params),
        "the first params": identity.sample_of_arrays((carry.params, carry.model_state)),
        "the shapes of the params and state": Layout(carry).describe(),
        "key": key_words(key).tolist(),
    }
