"""Where a `fit` begins: from a new optimizer state, or from an earlier run's."""

from typing import Any

import jax

from gradx.core import Stage
from gradx.core.ranges import is_traced
from gradx.drivers import cache, format_1
from gradx.drivers.arguments import whole
from gradx.drivers.leaves import Flat, as_arrays
from gradx.drivers.models import Skeleton, Weights
from gradx.drivers.objective import Carry
from gradx.drivers.tracing import trace
from gradx.training.evaluation import weights_of
from gradx.training.placement import Placement
from gradx.training.plan import Plan, Point
from gradx.training.run import FitState


def starting_point(plan: Plan, weights: Weights, state: FitState | None, placement: Placement) -> Point:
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
    return Point(
        state.step if is_traced(state.step) else whole("state.step", state.step, at_least=0), carry, best
    )


def _init(tx: Stage, params: Any) -> Any:
    return as_arrays(tx.init(params))


def _adopted(given: Any, wanted: Any, skeleton: Skeleton) -> Any:
    """Part of a state in the structure that is `wanted`. It may have been made for the whole model."""
    given = as_arrays(given)
    layout = Flat(given)
    if layout.describe() == (ours := Flat(wanted)).describe():
        return ours.structure.unflatten(jax.tree.leaves(given))
    try:
        return format_1.transplant(layout.by_name(given), wanted, skeleton.untrained)
    except KeyError as error:
        raise ValueError(
            f"state does not belong to this optimizer and these params: they differ at {error}. "
            "Pass the tx that made it, or leave state out to start afresh."
        ) from None
