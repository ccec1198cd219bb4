"""Rules written once, for a batch of same-shape matrices, and lifted to trees here."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from gradx.core import precision
from gradx.core.context import Context
from gradx.core.numerics import saturate
from gradx.core.pipeline import Part
from gradx.core.resolving import resolve
from gradx.core.rule import At, Rule
from gradx.core.types import Array, Leaves
from gradx.modern.sharding import divided, known_sharding, replicated, resharded
from gradx.modern.views import Matrices, View

# Batching saves kernel launches and compile time, but copies. Past this many entries only the copy is left.
_BATCH_ENTRIES = 2**17


class MatrixRule(Rule):
    """Arithmetic on an array of shape (matrices, inputs, outputs). Other leaves pass unchanged.

    State is kept leaf by leaf, as everywhere, and is batched only during a step.
    """

    matrices = None  # type: Any

    like_param: ClassVar[tuple[str, ...]] = ()
    """Slots with one value for each entry, which are stored in the param's shape."""
    either_way: ClassVar[bool] = False
    """Whether the rule treats inputs and outputs alike."""

    def first_slots(self, zeros: Array) -> Any:
        """The first slots of a batch, as a NamedTuple. Each has the batch as its first axis, or is `None`."""
        return None

    def transform(self, grad: Array, slots: Any, at: At, count: Array) -> tuple[Array, Any]:
        """The batch's updates and next slots. `count` is the exact number of earlier steps."""
        raise NotImplementedError

    def finish(self, update: Array, grad: Array, view: View) -> Array:
        """One leaf's update, back in the leaf's shape."""
        return update

    def views(self, ctx: Context) -> list[View | None]:
        """The view of each leaf in play."""
        return self.matrices.views(ctx, self.either_way)

    def validate(self) -> None:
        self.assign(matrices=Matrices.of(self.matrices))

    def parts(self) -> Iterator[Part]:
        yield Part(self, (self.matrices,))

    @property
    def stateful(self) -> bool:
        return type(self).first_slots is not MatrixRule.first_slots

    def start(self, ctx: Context) -> Any:
        rows = [view and self._first_row(p, view) for p, view in zip(ctx.like, self.views(ctx), strict=True)]
        example = self.first_slots(jnp.zeros((1, 1, 1), jnp.float32))
        return example._replace(
            **{
                field: ctx.layout.slot(
                    [row and getattr(row, field) for row in rows],
                    None if field in self.like_param else [()] * len(rows),
                )
                for field in example._fields
                if field not in self.shared
            }
        )

    def _first_row(self, param: Array, view: View) -> Any:
        # Made from the param, so that the slots live on its devices.
        slots = self.first_slots(jnp.broadcast_to(jnp.sum(jnp.zeros_like(param)), view.shape))
        own = {field: getattr(slots, field) for field in self.like_param}
        return slots._replace(**{k: jnp.zeros_like(param, v.dtype) for k, v in own.items() if v is not None})

    def step(self, updates: Leaves, slots: Any, ctx: Context) -> tuple[Leaves, Any]:
        views: list[Any] = self.views(ctx)
        rows, results, written = self.rows(slots, ctx), list(updates), [None] * len(updates)
        split = ctx.extra.get("matrix_sharding")  # From `shard_state`.
        for members in _batches(updates, views, split):
            if slots is not None:
                for index in members:
                    self._check_row(rows[index], updates[index], views[index], ctx.layout.name(index))
            rule = resolve(self, ctx.count, jnp.finfo(updates[members[0]].dtype).dtype)
            seen, grads, old = (tuple(column[i] for i in members) for column in (views, updates, rows))
            for index, (update, row) in zip(
                members, _apply(seen, split, rule, grads, old, ctx.count), strict=True
            ):
                results[index], written[index] = update, row
        return results, slots and self.with_rows(slots, written, updates, ctx)

    def _check_row(self, row: Any, grad: Array, view: View, where: str) -> None:
        def shapes(slots: Any) -> Any:
            return slots and [getattr(slot, "shape", None) for slot in slots]

        if shapes(row) != shapes(jax.eval_shape(lambda param: self._first_row(param, view), grad)):
            raise ValueError(
                f"{self.title}: the state at {where} does not fit a gradient of shape {grad.shape}. Pass "
                "gradients taken with respect to the params that init saw, and choose the same matrices."
            )


def _batches(updates: Leaves, views: list[Any], split: Any) -> Iterator[list[int]]:
    """The leaves to process together. If devices are to `split` each batch, it is as long as can be."""
    alike = collections.defaultdict(list)
    for index, (update, view) in enumerate(zip(updates, views, strict=True)):
        if update is not None and view is not None:
            # Stacking leaves that are sharded differently would move them, and their state, between devices.
            alike[view.shape[1:], update.dtype, split or known_sharding(update) or index].append(index)
    for members in alike.values():
        length = (
            len(members) if split else max(1, _BATCH_ENTRIES // max(updates[index].size for index in members))
        )
        yield from (members[first : first + length] for first in range(0, len(members), length))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(views: tuple[View, ...], split: Any, rule: MatrixRule, grads: Any, rows: Any, count: Array) -> Any:
    like = list(zip(grads, rows, strict=True))
    return resharded(functools.partial(_transform_together, views, split), like, rule, grads, rows, count)


def _transform(common: tuple[MatrixRule, Array], batch: tuple[Array, Any]) -> tuple[Array, Any]:
    (rule, count), (grad, slots) = common, batch
    return rule.transform(grad, slots, At(None, jnp.asarray(count, jnp.finfo(grad.dtype).dtype) + 1), count)


def _transform_together(
    views: tuple[View, ...], split: Any, rule: MatrixRule, grads: Any, rows: Any, count: Any
) -> Any:
    ends = list(itertools.accumulate(view.shape[0] for view in views))

    def join(arrays: Any, like_param: bool) -> Array:
        return jnp.concatenate(list(map(View.matrices, views, arrays)) if like_param else arrays)

    def part(batch: Array, like_param: bool) -> list[Array]:
        pieces = jnp.split(batch, ends[:-1])
        if like_param:
            return list(map(View.restore, views, pieces))
        # Factors stay as `init` placed them, unless `shard_state` places them.
        return pieces if split else list(map(replicated, pieces, grads))

    grad, slots = join(grads, True), rows[0]
    if rule.squares_gradient:
        # A whole matrix's squares must have a finite sum. Powers of two change no digit.
        room = 2.0 ** math.ceil(math.log2(grad[0].size) / 2)
        grad = saturate(saturate(grad) * room) / room
    own = [f for f in getattr(slots, "_fields", ()) if f not in rule.shared and getattr(slots, f) is not None]
    if own:
        slots = slots._replace(**{f: join([getattr(r, f) for r in rows], f in rule.like_param) for f in own})
    inputs = (rule, count), (grad, slots)
    update, new = divided(_transform, split, *inputs) if split else _transform(*inputs)
    new = jax.tree.map(lambda slot, old: precision.cast(slot, old.dtype), new, slots)
    columns = {field: part(getattr(new, field), field in rule.like_param) for field in own}
    updates = map(rule.finish, part(precision.cast(update, grad.dtype), True), grads, views)
    return [
        (update, new and new._replace(**{field: column[index] for field, column in columns.items()}))
        for index, update in enumerate(updates)
    ]
