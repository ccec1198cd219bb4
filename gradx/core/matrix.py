"""Rules written once, for a batch of same-shape matrices, and lifted to trees here."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core import precision
from gradx.core.context import Context, each, lift, overlay
from gradx.core.grouping import groups
from gradx.core.numerics import headroom, saturate
from gradx.core.opacity import opaque_parts
from gradx.core.pipeline import Part
from gradx.core.rule import At, Rule
from gradx.core.sharding import divided, known_sharding, replicated, resharded
from gradx.core.traits import MIXING, Traits
from gradx.core.types import Array, Leaves
from gradx.core.views import Matrices, View
from gradx.core.xla import by_platform

# Batching saves kernel launches and compile time, but copies. On a CPU, past this many entries only the copy is left.
_CPU_ENTRIES = 2**17
# An accelerator decomposes a batch in little more time than one matrix, so only its memory sets a limit.
_ACCELERATOR_ENTRIES = 2**25


class MatrixRule(Rule):
    """Arithmetic on an array of shape (matrices, inputs, outputs).

    Declare a field `matrices`, which chooses the leaves as in `matrix_shapes`; others pass unchanged. `init_slots` gets
    a batch of zeros, and each of its slots has the batch as its first axis, or is `None`. State is kept leaf by leaf,
    and is batched only during a step.
    """

    matrices = "hidden"  # type: Any

    @property
    def traits(self) -> Traits:
        return MIXING

    def transform(self, grad: Array, slots: Any, at: At, count: Array) -> tuple[Array, Any]:
        """The batch's updates and next slots. `count` is the exact number of earlier steps."""
        raise NotImplementedError

    def finish(self, update: Array, grad: Array, view: View) -> Array:
        """One leaf's update, back in the leaf's shape."""
        return update

    def _views(self, ctx: Context) -> list[Any]:
        views, side = self.matrices.views(ctx, self.traits.either_way), self.traits.block_size
        return [view and view.cut(side) for view in views] if side else views

    def validate(self) -> None:
        if self.reads_params:
            raise TypeError(
                f"{self.title}: a MatrixRule cannot read the params. Chain a PerLeaf rule that does."
            )
        self.assign(matrices=Matrices.of(self.matrices))

    def parts(self) -> Iterator[Part]:
        yield Part(self, (self.matrices,))

    def start(self, ctx: Context) -> Any:
        rows = each(self._first_row, ctx.like, self._views(ctx))

        def slot(field: str, column: Leaves) -> Any:
            return ctx.layout.slot(column, None if field in self.traits.like_param else [()] * len(rows))

        return self._from_rows(self.init_slots(jnp.zeros((1, 1, 1), jnp.float32)), rows, slot)

    def _first_row(self, param: Array, view: View) -> Any:
        # Made from the param, so that the slots live on its devices.
        slots = self.init_slots(jnp.broadcast_to(jnp.sum(jnp.zeros_like(param)), view.shape))
        own = {field: getattr(slots, field) for field in self.traits.like_param}
        return slots._replace(**{k: jnp.zeros_like(param, v.dtype) for k, v in own.items() if v is not None})

    def step(self, updates: Leaves, slots: Any, ctx: Context) -> tuple[Leaves, Any]:
        views, rows, split = self._views(ctx), self.rows(slots, ctx), ctx.split
        grads = each(lambda grad, _: grad, updates, views)
        for index, grad in enumerate(grads if slots is not None else ()):
            if grad is not None:
                self._check_row(rows[index], grad, views[index], ctx.layout.name(index))

        def kind(index: int) -> Any:
            # Stacking leaves that are sharded differently would move them, and their state, between devices.
            sharding = split or known_sharding(grads[index])
            return sharding and (views[index].shape[1:], sharding)

        def run(dtype: Any, grads: Leaves, views: list[View], rows: list[Any]) -> Any:
            rule = self.resolved(ctx.count, dtype)

            def in_batches(size: int, grads: Leaves) -> list[Any]:
                batches = (slice(first, first + size) for first in range(0, len(grads), size))
                apply = _apply if opaque_parts(rule) else _apply_own_rule
                return [
                    result
                    for at in batches
                    for result in apply(tuple(views[at]), split, rule, grads[at], rows[at], ctx.count)
                ]

            largest = max(grad.size for grad in grads)
            few, many = (max(1, most // largest) for most in (_CPU_ENTRIES, _ACCELERATOR_ENTRIES))
            if split or len(grads) <= few:
                return in_batches(len(grads), grads)
            return by_platform(
                grads, cpu=functools.partial(in_batches, few), accelerator=functools.partial(in_batches, many)
            )

        results, slots = self._stepped(lift(run, groups(grads, kind), grads, views, rows), slots, ctx)
        return overlay(results, updates), slots

    def _check_row(self, row: Any, grad: Array, view: View, where: str) -> None:
        def shapes(slots: Any) -> Any:
            return slots and [getattr(slot, "shape", None) for slot in slots]

        if shapes(row) != shapes(jax.eval_shape(lambda param: self._first_row(param, view), grad)):
            raise ValueError(
                f"{self.title}: the state at {where} does not fit a gradient of shape {grad.shape}. Pass "
                "gradients taken with respect to the params that init saw, and choose the same matrices."
            )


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
        grad = saturate(grad, headroom(grad[0].size))  # A whole matrix's squares must have a finite sum.
    own = [f for f in getattr(slots, "_fields", ()) if f not in rule.shared and getattr(slots, f) is not None]
    if own:
        slots = slots._replace(
            **{f: join([getattr(r, f) for r in rows], f in rule.traits.like_param) for f in own}
        )
    inputs = (rule, count), (grad, slots)
    update, new = divided(_transform, split, *inputs) if split else _transform(*inputs)
    new = jax.tree.map(lambda slot, old: precision.cast(slot, old.dtype), new, slots)
    columns = {field: part(getattr(new, field), field in rule.traits.like_param) for field in own}
    updates = map(rule.finish, part(precision.cast(update, grad.dtype), True), grads, views)
    return [
        (update, new and new._replace(**{field: column[index] for field, column in columns.items()}))
        for index, update in enumerate(updates)
    ]


_apply_own_rule = jax.jit(_apply, static_argnums=(0, 1))
