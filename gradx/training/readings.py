"""What `fit` reads off the optimizer at each step: the rate in force, the norms and the loss scale."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import Stage, boundary
from gradx.core.foreign import Foreign
from gradx.core.pipeline import Step
from gradx.drivers.objective import at_least_float32
from gradx.rules.plateau import reduce_on_plateau
from gradx.rules.scaling import scale, scale_by_schedule
from gradx.wrappers.loss_scaling import loss_scaled
from gradx.wrappers.monitoring import with_norms

RATE = "learning_rate"


class _Visit(NamedTuple):
    """A stage, its slots before and after the step, its clock, its groups' labels, and all that confines it."""

    stage: Step
    old: Any
    new: Any
    count: Any
    labels: tuple[str, ...]
    scope: frozenset


@dataclass
class _Reading:
    at: _Visit
    name: str
    value: Any


def readings(tx: Stage, before: Any, after: Any) -> dict[str, Any]:
    """The values of the step between two states. A name that several share gains its group's label, or a number."""
    with boundary.lenient_promotion():
        visits = list(_visits(tx, before, after, None, (), frozenset()))
        found = [*_rates(visits), *(one for visit in visits for one in _others(visit))]
    values: dict[str, Any] = {}
    for one in found:
        is_alone = sum(other.name == one.name for other in found) == 1
        name = one.name if is_alone else "/".join((*one.at.labels, one.name))
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        name = next(free for free in itertools.chain([name], numbered) if free not in values)
        values[name] = at_least_float32(one.value)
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


def _rates(visits: list[_Visit]) -> list[_Reading]:
    """Each learning rate, times the plain factors after it and just before it that act on all of its leaves."""
    rates, waiting = list[_Reading](), list[_Reading]()

    def begin(visit: _Visit, value: Any) -> None:
        for factor in waiting:
            value = value * factor.value if factor.at.scope <= visit.scope else value
        rates.append(_Reading(visit, RATE, value))

    for visit in visits:
        stage = visit.stage
        if isinstance(stage, scale | scale_by_schedule | reduce_on_plateau):
            (factor,) = [visit.new.scale] if visit.new else stage.settings(visit.old, visit.count).values()
            earlier = [rate for rate in rates if visit.scope <= rate.at.scope]
            for rate in earlier:
                rate.value = rate.value * jnp.abs(factor)
            waiting += [] if earlier else [_Reading(visit, RATE, jnp.abs(factor))]
        elif _has_rate(visit):
            begin(visit, jnp.abs(stage.settings(visit.old, visit.count)[RATE]))
            waiting = []
        elif not stage.nested(None):
            waiting = []
    # A chain may end in a plain factor for want of a rate, unless another library's stage holds that.
    plain = [one.at for one in waiting if not isinstance(one.at.stage, reduce_on_plateau)]
    if plain and not rates and not any(isinstance(visit.stage, Foreign) for visit in visits):
        begin(plain[-1], 1.0)
    return rates


def _others(visit: _Visit) -> Iterator[_Reading]:
    if isinstance(visit.stage, with_norms):
        yield from (_Reading(visit, name, getattr(visit.new, name)) for name in ("grad_norm", "update_norm"))
    if isinstance(visit.stage, loss_scaled):
        yield _Reading(visit, "loss_scale", visit.old.loss_scale)
