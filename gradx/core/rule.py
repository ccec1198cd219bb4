"""Rules: arithmetic written once, for one array, and lifted to trees here.

A rule has two halves. `advance` makes the new slots, and `emit` makes the update from the new slots alone.
That order lets XLA overwrite the state in place, and lets a wrapper skip a step without copying anything.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import precision
from gradx.core.context import SAME_PARAMS, Context, columns, each, lift
from gradx.core.grouping import map_stacked, small_groups
from gradx.core.numerics import Decay, limited, nan_unless_finite
from gradx.core.opacity import opaque_parts
from gradx.core.stage import Stage
from gradx.core.traits import ANY_LAYOUT, ENTRYWISE, Traits
from gradx.core.types import Array, Leaves


class At(NamedTuple):
    """Where and when a rule is applied.

    Attributes:
        param: The parameter, if the rule sets `reads_params`.
        step: The number of this step, k = 1, 2, ..., as a float.
        common: What the rule's `common` returned for this step.
        old_slots: Whether `emit` is given the slots from before this step.
    """

    param: Any
    step: Array
    common: Any = None
    old_slots: bool = False


class Rule(Stage):
    """Arithmetic on one leaf. Subclass `Elementwise` or `PerLeaf`.

    Arrays arrive in 32 bits or more, and hyperparameters as scalars of the same precision. Slots return to
    the types that `init_slots` gave them.
    """

    reads_params: ClassVar[bool] = False
    squares_gradient: ClassVar[bool] = False
    """Whether to limit huge gradients to what can be squared."""
    reduces: ClassVar[bool] = False
    """Whether small leaves of one shape are quicker stacked, under `vmap`."""
    shared: ClassVar[tuple[str, ...]] = ()
    """Slots that are the same for every leaf, and are stored once."""

    def init_slots(self, param: Array) -> Any:
        """One leaf's first slots, as a NamedTuple, or `None`."""
        return None

    def slot_axes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """For slots that are reductions of the param, the axes that they keep."""
        return {}

    def advance(self, grad: Array, slots: Any, at: At) -> Any:
        """The slots after seeing `grad`."""
        return slots

    def emit(self, grad: Array, slots: Any, at: At) -> Array:
        """The update, from the advanced slots."""
        raise NotImplementedError

    @property
    def emits_from_old_slots(self) -> bool:
        """Whether `emit` must be given the slots from before `advance`, at the cost of a copy of them."""
        return False

    def common(self, step: Array) -> Any:
        """Scalars that every leaf needs at this step, worked out once and passed on as `at.common`."""
        return None

    @property
    def stateful(self) -> bool:
        return type(self).init_slots is not Rule.init_slots

    def start(self, ctx: Context) -> Any:
        rule = self.at(ctx.count)
        rule = rule.unchecked(**{field: x.value for field, x in vars(rule).items() if isinstance(x, Decay)})
        self._check_real(ctx.like, ctx)
        rows = each(rule.init_slots, ctx.like)
        axes = [{} if param is None else self.slot_axes(param.shape) for param in ctx.like]
        example = _widest(rows, ctx.like) or rule.init_slots(jnp.zeros((), jnp.float32))
        return self._from_rows(
            example, rows, lambda field, column: ctx.layout.slot(column, [x.get(field) for x in axes])
        )

    def _from_rows(self, example: Any, rows: list[Any], tree: Callable[[str, Leaves], Any]) -> Any:
        """Slots with the shared ones of `example`, and for each other what `tree` makes of that field of `rows`."""
        fields = zip(example._fields, columns(rows, len(example)), strict=True)
        return example._replace(
            **{field: tree(field, column) for field, column in fields if field not in self.shared}
        )

    def rows(self, slots: Any, ctx: Context) -> list[Any]:
        """Each leaf's own slots, or `None` for a leaf that has none."""
        if slots is None:
            return [None] * len(ctx.like)
        own = {
            field: ctx.layout.read(tree)
            for field, tree in slots._asdict().items()
            if field not in self.shared
        }
        rows = [{field: column[index] for field, column in own.items()} for index in range(len(ctx.like))]
        return [
            slots._replace(**row) if not row or any(v is not None for v in row.values()) else None
            for row in rows
        ]

    def step(self, updates: Leaves, slots: Any, ctx: Context) -> tuple[Leaves, Any]:
        self._check_real(updates, ctx)
        params = ctx.params(self.title) if self.reads_params else [None] * len(updates)

        @functools.cache
        def resolved(dtype: Any) -> Callable[..., Any]:
            rule, step = self.resolved(ctx.count, dtype), jnp.asarray(ctx.count, dtype) + 1
            settled = rule, step, rule.common(step), ctx.replay, self.emits_from_old_slots
            return functools.partial(_apply if opaque_parts(rule) else _apply_own_rule, *settled)

        grads, olds = list(updates), self.rows(slots, ctx)
        if slots is not None:
            ctx.require_slots(olds, grads, self.title)
            for index, old in enumerate(olds):
                if old is None:
                    grads[index] = None
                elif grads[index] is not None:
                    self._check_shapes(grads[index], old, ctx, index)

        def run(dtype: Any, *inputs: Leaves) -> list[Any]:
            return map_stacked(resolved(dtype), list(zip(*inputs, strict=True)), ctx.count)

        batches = small_groups(grads, lambda index: grads[index].shape if self.reduces else None)
        return self._stepped(lift(run, batches, grads, olds, params), slots, ctx)

    def _stepped(self, pairs: list[Any], slots: Any, ctx: Context) -> tuple[Leaves, Any]:
        """What `step` returns, from each leaf's update and next slots."""
        results, rows = columns(pairs, 2)
        if slots is None or ctx.replay:
            return results, slots
        example = _widest(rows, results) or slots
        return results, self._from_rows(
            example, rows, lambda field, new: ctx.advanced(getattr(slots, field), new)
        )

    def _check_real(self, leaves: Leaves, ctx: Context) -> None:
        if self.traits.real_only:
            ctx.require_real(leaves, self.title)

    def _check_shapes(self, grad: Array, slots: Any, ctx: Context, index: int) -> None:
        shapes = {
            jnp.shape(slot)
            for field, slot in slots._asdict().items()
            if field not in self.shared and hasattr(slot, "shape")
        }
        allowed = {tuple(grad.shape[axis] for axis in axes) for axes in self.slot_axes(grad.shape).values()}
        if strange := shapes - allowed - {grad.shape}:
            raise ValueError(
                f"{self.title}: the gradient at {ctx.layout.name(index)} has shape {grad.shape}, but its "
                f"state has shape {strange.pop()}. {SAME_PARAMS}"
            )


class Elementwise(Rule):
    """A rule under which each entry's result depends on that entry alone."""

    @property
    def traits(self) -> Traits:
        traits = ANY_LAYOUT if self.emits_from_old_slots else ENTRYWISE
        if type(self).report is not Stage.report:
            return traits.but(keeps_iterate=True)
        return traits.but(keeps_iterate=None) if self.stateful and self.reads_params else traits


class PerLeaf(Rule):
    """A rule that reduces over one leaf, such as a trust ratio."""

    reduces: ClassVar[bool] = True


def _widest(rows: list[Any], leaves: Leaves) -> Any:
    """The row of the most precise leaf, from which the shared slots are taken."""
    present = [
        (jnp.finfo(leaf.dtype).bits, row) for row, leaf in zip(rows, leaves, strict=True) if row is not None
    ]
    return max(present, key=lambda pair: pair[0])[1] if present else None


@functools.partial(jax.jit, static_argnums=(3, 4))
def _apply_own_rule(rule: Rule, *arguments: Any) -> tuple[Array, Any]:
    """`_apply`, traced once for all leaves of one shape. A user's rule may read anything, and so is never cached."""
    # Each function of `jax.numpy` would be a `jit` of its own for each shape. But a loop would unroll without them,
    # and only gradx's elementwise rules are known to have none.
    with jax.disable_jit() if isinstance(rule, Elementwise) else contextlib.nullcontext():
        return _apply(rule, *arguments)


def _apply(
    rule: Rule, step: Array, common: Any, replay: bool, from_old: bool, grad: Array, old: Any, param: Any
) -> tuple[Array, Any]:
    at = At(param, step, common, from_old)
    given, grad = grad, limited(grad) if rule.squares_gradient else grad
    new = old
    if not replay:
        advanced = rule.advance(grad, jax.tree.map(precision.widen, old), at)
        if rule.squares_gradient and advanced is not None:
            # An infinite gradient must show. Marking one slot is free, whereas marking the gradient makes XLA
            # write out a copy of it.
            *others, last = advanced
            mark = nan_unless_finite(given)
            advanced = type(advanced)(*others, last + (mark if last.shape == mark.shape else mark.sum()))
        new = jax.tree.map(lambda slot, kept: precision.cast(slot, kept.dtype), advanced, old)
    update = rule.emit(grad, jax.tree.map(precision.widen, old if from_old else new), at)
    return precision.cast(update, grad.dtype), new
