"""Reading and changing an optimizer while it runs."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import jax

from gradx.core import boundary, precision
from gradx.core.context import overlay
from gradx.core.eval_points import eval_point_in, is_from_optax
from gradx.core.foreign import as_stage
from gradx.core.module import rebuilt
from gradx.core.numerics import Decay
from gradx.core.pair import GradientTransformation
from gradx.core.pipeline import Step
from gradx.core.stage import Stage
from gradx.core.state import State
from gradx.core.types import OptState, Tree


class _Setting(NamedTuple):
    names: tuple[str, ...]  # From the shortest to the one that is sure to be unique.
    stage: Step
    field: str
    value: Any


def _settings(
    tx: Step, state: State | None, count: Any, labels: tuple[str, ...] = (), route: tuple[str, ...] = ()
) -> Iterator[_Setting]:
    pipeline = tx.pipeline
    all_slots = pipeline.slots(state)
    count = count if state is None or state.count is None else state.count
    for key, part, slots in zip(pipeline.keys, pipeline.parts, all_slots, strict=True):
        for field, value in part.stage.settings(slots, count).items():
            name = part.stage.public_name(field)
            scopes = (), labels, (*labels, key), (*route, key)
            yield _Setting(tuple("/".join((*scope, name)) for scope in scopes), part.stage, field, value)
        for inner in () if part.stage.traits.found_by_position else part.stage.nested(slots):
            label = () if inner.label is None else (inner.label,)
            yield from _settings(inner.stage, inner.state, count, labels + label, (*route, key, *label))


def _by_name(settings: list[_Setting]) -> dict[str, _Setting]:
    """Each setting under its shortest name that no other has."""
    uses = collections.Counter(name for setting in settings for name in set(setting.names))
    return {
        next((n for n in setting.names if uses[n] == 1), setting.names[-1]): setting for setting in settings
    }


def _spellings(table: dict[str, _Setting]) -> tuple[tuple[str, tuple[str, ...], str], ...]:
    return tuple((key, setting.names, setting.field) for key, setting in table.items())


def _look_up(
    name: str, spellings: tuple[tuple[str, tuple[str, ...], str], ...], error: type[Exception]
) -> str:
    found = [key for key, names, _ in spellings if name in names]
    found = found or [key for key, _, field in spellings if name == field]
    if len(found) == 1:
        return found[0]
    if found:
        raise error(f"{name!r} is ambiguous in this optimizer. Use one of {found}.")
    raise error(f"This optimizer has no hyperparameter {name!r}. It has {[key for key, _, _ in spellings]}.")


@jax.tree_util.register_pytree_node_class
class Hyperparams(dict[str, Any]):
    """Values by name. A name that is unknown or ambiguous raises a KeyError that lists the names."""

    spellings: tuple[tuple[str, tuple[str, ...], str], ...] = ()

    def __missing__(self, name: str) -> Any:
        return self[_look_up(name, self.spellings, KeyError)]

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return list(self.values()), (tuple(self), self.spellings)

    @classmethod
    def tree_unflatten(cls, static: Any, values: Any) -> Hyperparams:
        table = cls(zip(static[0], values, strict=True))
        table.spellings = static[1]
        return table


def hyperparams(tx: GradientTransformation, state: OptState) -> dict[str, Any]:
    """The values that the next update will use, by name, with schedules evaluated.

    A name that several stages share is prefixed with its group or stage, as in "encoder/learning_rate".

    Args:
        tx: The transformation that made `state`. One that is not gradx's has no values.
        state: The current state, whose step counts say where schedules stand.
    """
    if not isinstance(tx, Stage):
        return Hyperparams()
    with boundary.lenient_promotion():
        table = _by_name(list(_settings(tx, state, None)))
    values = [s.value.value if isinstance(s.value, Decay) else s.value for s in table.values()]
    return Hyperparams.tree_unflatten((tuple(table), _spellings(table)), values)


def replace(tx: GradientTransformation, /, **values: Any) -> Stage:
    """A transformation with some hyperparameters changed, which carries on from the same state.

    Names are those of `hyperparams`. Pass a prefixed one as `**{"encoder/learning_rate": 1e-4}`.

    Args:
        tx: The transformation to copy. It is not changed.
        **values: A number or a schedule for each name, checked as the constructor would.
    """
    result = rebuilt(as_stage(tx), lambda module: module)  # A stage that is used twice becomes two.
    for name, value in values.items():
        table = _by_name(list(_settings(result, None, None)))
        _, stage, field, _ = table[_look_up(name, _spellings(table), ValueError)]
        if value is None:
            raise TypeError(f"replace: {name} must be a number or a schedule, but is None.")
        result = rebuilt(result, functools.partial(_if_same, stage, stage.with_setting(field, value)))
    return result


def _if_same(old: Step, new: Step, module: Any) -> Any:
    return new if module is old else module


def eval_params(tx: GradientTransformation, state: OptState, params: Tree) -> Tree:
    """The weights to evaluate and to keep.

    `params` is always the point where the next gradient is taken. Under look-ahead Nesterov, Lookahead,
    Schedule-Free or weight averaging the result is another point. Under any other optimizer it is `params`.

    Args:
        tx: The transformation that made `state`, which may be Optax's.
        state: The optimizer's current state.
        params: The params that go with that state.
    """
    if isinstance(tx, Stage):
        tx.pipeline.slots(state)
    elif is_from_optax(params, "LookaheadParams"):
        return cast(Any, params).slow
    with boundary.lenient_promotion():
        ctx = boundary.open_params(params, state)
        if isinstance(tx, Stage):
            reported = tx.pipeline.report(ctx.like, state, ctx)
        else:
            reported = eval_point_in(state, ctx.like, ctx)
        if all(new is old for new, old in zip(reported, ctx.like, strict=True)):
            return params
        leaves = [
            None if new is old or new is None else precision.cast(new, precision.dtype_of(param))
            for param, old, new in zip(ctx.layout.leaves, ctx.like, reported, strict=True)
        ]
        return ctx.layout.tree(overlay(ctx.layout.but_settings(leaves), ctx.layout.leaves))
