"""What `fit` reads off the optimizer at each step: the rate in force, the norms and the loss scale."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from gradx.core import Stage, boundary
from gradx.core.pipeline import Step
from gradx.core.roles import Role
from gradx.drivers.objective import at_least_float32
from gradx.rules.plateau import reduce_on_plateau
from gradx.rules.scaling import scale, scale_by_schedule
from gradx.wrappers.loss_scaling import loss_scaled
from gradx.wrappers.monitoring import with_norms

RATE = "learning_rate"


@dataclass
class _Reading:
    labels: tuple[str, ...]
    name: str
    value: Any
    masks: tuple = ()


def readings(tx: Stage, before: Any, after: Any) -> dict[str, Any]:
    """The values of the step between two states. A name that several share gains its group's label, or a number."""
    with boundary.lenient_promotion():
        found = list(_walk(tx, before, after, None, ()))
    values: dict[str, Any] = {}
    for one in found:
        is_alone = sum(other.name == one.name for other in found) == 1
        name = one.name if is_alone else "/".join((*one.labels, one.name))
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        name = next(free for free in itertools.chain([name], numbered) if free not in values)
        values[name] = at_least_float32(one.value)
    return values


def _walk(tx: Step, before: Any, after: Any, count: Any, labels: tuple[str, ...]) -> Iterator[_Reading]:
    """A rate includes the plain factors next to it and after it, such as that of `reduce_on_plateau`."""
    pipeline, found, pending = tx.pipeline, list[_Reading](), list[tuple[tuple, Any]]()
    count = count if before is None or before.count is None else before.count
    for (stage, masks, _), old, new in zip(
        pipeline.parts, *map(pipeline.slots, (before, after)), strict=True
    ):
        rates = [one for one in found if one.name == RATE and set(masks) <= set(one.masks)]
        if isinstance(stage, scale | scale_by_schedule | reduce_on_plateau):
            (factor,) = [new.scale] if new else stage.settings(old, count).values()
            for one in rates:
                one.value = one.value * jnp.abs(factor)
            pending += [] if rates else [(masks, jnp.abs(factor))]
            if rates or stage.role() not in (Role.SETS_STEP, Role.MAY_SET_STEP):
                continue
            own = [_Reading(labels, RATE, 1.0)]
        else:
            own = list(_of_stage(stage, old, new, count, labels))
        for one in own:
            one.masks += masks
            for scope, factor in pending if one.name == RATE else ():
                one.value = one.value * factor if set(scope) <= set(one.masks) else one.value
        found, pending = found + own, []
    return iter(found)


def _of_stage(stage: Step, old: Any, new: Any, count: Any, labels: tuple[str, ...]) -> Iterator[_Reading]:
    if isinstance(stage, with_norms):
        yield from (_Reading(labels, name, getattr(new, name)) for name in ("grad_norm", "update_norm"))
    if isinstance(stage, loss_scaled):
        yield _Reading(labels, "loss_scale", old.loss_scale)
    if (
        stage.traits.found_by_position
    ):  # It builds its optimizer from the values that the step has just stored.
        yield from _walk(stage.build(new.hyperparams), old.inner_state, new.inner_state, count, labels)  # type: ignore[attr-defined]
        return
    if stage.settings(None, None).get(RATE) is not None:
        yield _Reading(labels, RATE, jnp.abs(stage.settings(old, count)[RATE]))
        return
    for was, now in zip(stage.nested(old), stage.nested(new), strict=True):
        yield from _walk(
            was.stage, was.state, now.state, count, (*labels, was.label) if was.label else labels
        )
