"""What the drivers read off an optimizer's state: its learning rate, norms and loss scale, and the steps it skipped."""

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import Stage, boundary
from gradx.core.foreign import Foreign
from gradx.core.pipeline import Step
from gradx.drivers.leaves import at_least_float32
from gradx.drivers.loop import History, TrainState
from gradx.rules.clipping import ZeroNansState
from gradx.rules.plateau import reduce_on_plateau
from gradx.rules.scaling import scale, scale_by_schedule
from gradx.wrappers.accumulation import MultiStepsState
from gradx.wrappers.loss_scaling import LossScaleState, loss_scaled
from gradx.wrappers.monitoring import with_norms
from gradx.wrappers.skipping import ApplyIfFiniteState

RATE = "learning_rate"


class _Visit(NamedTuple):
    """A stage, its slots before and after the step, its step count, its groups' labels, and all that confines it."""

    stage: Step
    old: Any
    new: Any
    count: Any
    labels: tuple[str, ...]
    scope: frozenset


def with_readings(
    tx: Stage, before: TrainState, after: TrainState, record: History
) -> tuple[TrainState, History]:
    """What a step returned, with the readings in its record."""
    return after, record._replace(readings=readings(tx, before.opt_state, after.opt_state))


def readings(tx: Stage, before: Any, after: Any) -> dict[str, Any]:
    """The values of the step between two states. A name that several share gains its group's label, or a number."""
    with boundary.lenient_promotion():
        visits = list(_visits(tx, before, after, None, (), frozenset()))
        found = [(visit, RATE, rate) for visit, rate in _rates(visits)]
        found += [(visit, name, value) for visit in visits for name, value in _others(visit).items()]
    names = [name for _, name, _ in found]
    values: dict[str, Any] = {}
    for visit, name, value in found:
        if names.count(name) > 1:
            name = "/".join((*visit.labels, name))
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        name = next(free for free in itertools.chain([name], numbered) if free not in values)
        values[name] = at_least_float32(value)
    return values


def _visits(
    tx: Step, before: Any, after: Any, count: Any, labels: tuple, scope: frozenset
) -> Iterator[_Visit]:
    """Every stage at any depth, in the order in which they act."""
    pipeline, count = tx.pipeline, count if before is None or before.count is None else before.count
    for part, old, new in zip(pipeline.parts, pipeline.slots(before), pipeline.slots(after), strict=True):
        stage: Any = part.stage
        own = scope | set(part.masks)
        if stage.traits.found_by_position:
            # `inject_hyperparams` builds its optimizer from the values that the step has just stored.
            yield from _visits(
                stage.build(new.hyperparams), old.inner_state, new.inner_state, count, labels, own
            )
            continue
        yield (visit := _Visit(stage, old, new, count, labels, own))
        for was, now in () if _has_rate(visit) else zip(stage.nested(old), stage.nested(new), strict=True):
            inner = (*labels, was.label) if was.label else labels
            yield from _visits(
                was.stage, was.state, now.state, count, inner, own | {inner} if was.confine else own
            )


def _has_rate(visit: _Visit) -> bool:
    return visit.stage.settings(None, None).get(RATE) is not None


def _rates(visits: list[_Visit]) -> list[tuple[_Visit, Any]]:
    """Each learning rate, times the plain factors after it and just before it that act on all of its leaves."""
    rates: list[tuple[_Visit, Any]] = []
    waiting: list[tuple[_Visit, Any]] = []

    def begin(visit: _Visit, rate: Any) -> None:
        for earlier, factor in waiting:
            if earlier.scope <= visit.scope:
                rate = rate * factor
        rates.append((visit, rate))

    for visit in visits:
        stage = visit.stage
        if isinstance(stage, scale | scale_by_schedule | reduce_on_plateau):
            (factor,) = [visit.new.scale] if visit.new else stage.settings(visit.old, visit.count).values()
            scaled = [place for place, (earlier, _) in enumerate(rates) if visit.scope <= earlier.scope]
            for place in scaled:
                rates[place] = rates[place][0], rates[place][1] * jnp.abs(factor)
            if not scaled:
                waiting.append((visit, jnp.abs(factor)))
        elif _has_rate(visit):
            begin(visit, jnp.abs(stage.settings(visit.old, visit.count)[RATE]))
            waiting.clear()
        elif not stage.nested(None):
            waiting.clear()
    # A chain may end in a plain factor for want of a rate, unless another library's stage holds that.
    plain = [visit for visit, _ in waiting if not isinstance(visit.stage, reduce_on_plateau)]
    if plain and not rates and not any(isinstance(visit.stage, Foreign) for visit in visits):
        begin(plain[-1], 1.0)
    return rates


def _others(visit: _Visit) -> dict[str, Any]:
    if isinstance(visit.stage, with_norms):
        return {"grad_norm": visit.new.grad_norm, "update_norm": visit.new.update_norm}
    if isinstance(visit.stage, loss_scaled):
        return {"loss_scale": visit.old.loss_scale}
    return {}


# Skipped steps, under gradx's guards and under Optax's


def _is(node: Any, *kinds: type) -> bool:
    """Whether `node` is of one of these types, or of Optax's types of the same names."""
    optax = sys.modules.get("optax")
    return isinstance(node, (*kinds, *(getattr(optax, kind.__name__, ()) for kind in kinds)))


def _outermost(state: Any) -> list[Any]:
    def is_guard(node: Any) -> bool:
        return _is(node, ApplyIfFiniteState, LossScaleState, MultiStepsState, ZeroNansState)

    return [node for node in jax.tree.leaves(state, is_leaf=is_guard) if is_guard(node)]


def _may_skip(accumulation: Any) -> bool:
    if isinstance(accumulation, MultiStepsState):
        return accumulation.skip_state is not None
    return bool(jax.tree.leaves(accumulation.skip_state))


def survives_bad_steps(state: Any) -> bool:
    """Whether the optimizer skips or repairs non-finite steps, so that such a loss is no divergence."""
    return any(
        not _is(node, MultiStepsState) or _may_skip(node) or survives_bad_steps(node.inner_opt_state)
        for node in _outermost(state)
    )


def loss_scale(state: Any) -> Any:
    """What the optimizer expects the loss to be multiplied by, or None."""
    return next((node.loss_scale for node in _outermost(state) if _is(node, LossScaleState)), None)


def skipped_all(before: Any, after: Any, calls: Any) -> Any:
    """Whether each of the `calls` of `update` between two states was skipped."""

    def skipped(old: Any, new: Any) -> Any:
        if _is(new, ApplyIfFiniteState, LossScaleState):
            counter = "total_skipped" if _is(new, LossScaleState) else "total_notfinite"
            passed = calls - (getattr(new, counter) - getattr(old, counter))
            return (passed == 0) | skipped_all(old.inner_state, new.inner_state, passed)
        if _is(new, MultiStepsState):
            steps = new.gradient_step - old.gradient_step
            inner = skipped_all(old.inner_opt_state, new.inner_opt_state, steps)
            return jnp.where(steps == 0, new.mini_step == old.mini_step, inner)
        return False

    verdicts = list(map(skipped, _outermost(before), _outermost(after)))
    return bool(verdicts) and functools.reduce(jnp.logical_and, verdicts)
