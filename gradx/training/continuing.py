"""Continuing from an earlier run's `state`."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradx.core import Stage, hyperparams
from gradx.core.ranges import is_traced
from gradx.drivers.arguments import whole
from gradx.drivers.leaves import Flat, as_arrays, matched_by_name
from gradx.drivers.loop import TrainState
from gradx.drivers.models import Skeleton, Weights
from gradx.drivers.problem import Problem
from gradx.training.run import FitState


def continued(
    problem: Problem, weights: Weights, earlier: FitState, shapes: Any, put: Callable[[Any], Any]
) -> TrainState:
    """The state to go on from. `shapes` are those of a new state of the optimizer."""
    step = earlier.step if is_traced(earlier.step) else whole("state.step", earlier.step, at_least=0)
    opt_state = _adopted({"opt_state": earlier.opt_state}, {"opt_state": shapes}, problem.skeleton)[
        "opt_state"
    ]
    _warn_of_ignored_values(problem.tx, opt_state, weights.params)
    state = problem.init(weights, put(opt_state), step)
    if state.best is None or (best := earlier.best) is None:
        return state
    to_beat = best.evaluation if best.to_beat is None else best.to_beat
    kept = put(_adopted(best.weights, weights, problem.skeleton))
    return state._replace(best=best._replace(to_beat=to_beat, **kept._asdict()))


def _adopted(given: Any, wanted: Any, skeleton: Skeleton) -> Any:
    """Part of a state in the structure that is `wanted`. It may have been made for the whole model."""
    given = as_arrays(given)
    layout = Flat(given)
    if layout.describe() == (ours := Flat(wanted)).describe():
        return ours.structure.unflatten(jax.tree.leaves(given))
    try:
        return matched_by_name(layout.by_name(given), wanted, skeleton.untrained)
    except KeyError as error:
        raise ValueError(
            f"state does not belong to this optimizer and these params: they differ at {error}. "
            "Pass the tx that made it, or leave state out to start afresh."
        ) from None


def _warn_of_ignored_values(tx: Stage, opt_state: Any, params: Any) -> None:
    """Under `inject_hyperparams` the values in the state count, and not those that the optimizer was built with."""
    for name, given, used in (*_our_values(tx, opt_state), *_optax_values(tx, opt_state, params)):
        if not is_traced(given, used) and not np.array_equal(np.asarray(given).astype(used.dtype), used):
            warnings.warn(
                f"tx has {name}={np.asarray(given):.6g}, but fit goes on with the {np.asarray(used):.6g} in "
                f"state.hyperparams, as inject_hyperparams does. To change it, assign to "
                f"state.opt_state.hyperparams[{name!r}].",
                RuntimeWarning,
                stacklevel=5,
            )


def _our_values(tx: Stage, opt_state: Any) -> list[tuple[str, Any, Any]]:
    if not any(stage.traits.found_by_position for stage in tx.pipeline.descendants()):
        return []
    used = hyperparams(tx, opt_state)
    constants = {name: value for name, value in hyperparams(tx, None).items() if not callable(value)}
    return [(name, value, used[name]) for name, value in constants.items() if _is_stored(used[name])]


def _optax_values(tx: Stage, opt_state: Any, params: Any) -> list[tuple[str, Any, Any]]:
    kind = getattr(sys.modules.get("optax"), "InjectStatefulHyperparamsState", ())

    def holders(state: Any) -> list[Any]:
        nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
        return [node for node in nodes if isinstance(node, kind)]

    if not holders(opt_state):
        return []
    return [
        (name, value, used.hyperparams[name])
        for new, used in zip(holders(tx.init(params)), holders(opt_state), strict=True)
        for name, value in new.hyperparams.items()
        if name not in new.hyperparams_states and _is_stored(value)
    ]


def _is_stored(value: Any) -> bool:
    return isinstance(value, jax.Array) and not value.ndim
