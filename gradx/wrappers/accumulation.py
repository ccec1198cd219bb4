"""Gathering several gradients into one step."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from gradx.core import norms, precision
from gradx.core.boundary import floats, lenient_promotion
from gradx.core.context import Context, Withheld, each, overlay
from gradx.core.gaps import pending_sums
from gradx.core.module import child, hyper, value_at
from gradx.core.numerics import divide, zero_count
from gradx.core.ranges import COUNT, NONNEGATIVE, check_range
from gradx.core.rule import At, Elementwise
from gradx.core.stage import Stage
from gradx.core.traits import ISOTROPIC, Traits
from gradx.core.types import Array, Hyper, Leaves, OptState, Params, Scalar, Updates
from gradx.core.xla import add_up
from gradx.wrappers.base import Wrapper

_OF_THE_BATCH = ("value", "grad", "value_fn", "grad_fn", "obj_fn")
_LAST_MICROBATCH_ONLY = (
    "MultiSteps: the optimizer inside reads {name}=, which would describe only the last microbatch of each step. "
    "If the {name}= that you pass describes the whole batch, or is a validation loss, say so with "
    "MultiSteps(..., whole_batch_extras=True). Otherwise average the microbatches in the loss, without MultiSteps."
)


class MultiStepsState(NamedTuple):
    mini_step: Any
    gradient_step: Any
    inner_opt_state: Any
    acc_grads: Any
    acc_weight: Any
    skip_state: Any

    def pending(self) -> Iterator[tuple[Any, Array]]:
        yield self.acc_grads, self.mini_step > 0
        yield from pending_sums(self.inner_opt_state)


class MultiSteps(Wrapper):
    """Accumulate `every_k_schedule` gradients, then step `opt` once. The other calls give zero updates.

    Pass `update(..., weight=n)` with each microbatch's number of examples or tokens, and unequal microbatches
    give the true mean. The default weight is 1. A gradient of `None` counts as zero, but a leaf that has none
    in a whole cycle stays as it is.

    Args:
        opt: The optimizer. Its step count, which its schedules read, advances only at real steps.
        every_k_schedule: How many gradients make a step: a number, or a schedule over real steps.
        use_grad_mean: Whether to step on the weighted mean, or on the weighted sum.
        should_skip_update_fn: A function such as `skip_not_finite`, to leave some gradients out.
        accumulator_dtype: The type in which to accumulate. By default float32, or the params' if that is wider.
        whole_batch_extras: Whether the `value`, `grad`, `value_fn` and `grad_fn` of a cycle's last call describe
            all of its microbatches. Without it, an optimizer that reads one of them is refused.
    """

    opt: Stage = child()
    every_k_schedule: Hyper = hyper(within=COUNT, whole=True)
    use_grad_mean: bool = True
    should_skip_update_fn: Callable[..., tuple[Any, Any]] | None = None
    accumulator_dtype: Any = jnp.float32
    _: dataclasses.KW_ONLY
    whole_batch_extras: bool = False

    keywords = ("weight",)

    def validate(self) -> None:
        super().validate()
        self.assign(accumulator_dtype=precision.storage_dtype(self.accumulator_dtype))

    @property
    def traits(self) -> Traits:
        return ISOTROPIC.but(ignores_layout=self.should_skip_update_fn is None)  # That one sees the tree.

    def settings(self, slots: Any, count: Any) -> dict[str, Any]:
        return super().settings(slots, None if slots is None else slots.gradient_step)

    def _skip(self, updates: Leaves, gradient_step: Array, ctx: Context) -> tuple[Any, Any]:
        if self.should_skip_update_fn is None:
            return False, None
        params = ctx.layout.tree(ctx.like) if ctx.has_params else None
        skip, skip_state = self.should_skip_update_fn(
            ctx.layout.tree(ctx.filled(updates)), gradient_step, params
        )
        if jnp.shape(skip) or precision.dtype_of(skip) != jnp.bool:
            raise ValueError(
                f"MultiSteps: should_skip_update_fn must return one bool first, but returned {skip!r}."
            )
        return skip, skip_state

    def start(self, ctx: Context) -> MultiStepsState:
        dtype = None if self.accumulator_dtype == jnp.float32 else self.accumulator_dtype
        return MultiStepsState(
            mini_step=zero_count(),
            gradient_step=zero_count(),
            inner_opt_state=self.wrapped.start(ctx, zero_count()),
            acc_grads=ctx.layout.slot(each(lambda param: precision.slot_like(param, dtype), ctx.like)),
            acc_weight=jnp.zeros((), ctx.dtype),
            skip_state=self._skip([None] * len(ctx.like), zero_count(), ctx)[1],
        )

    def step(self, updates: Leaves, slots: MultiStepsState, ctx: Context) -> tuple[Leaves, MultiStepsState]:
        skip, skip_state = self._skip(updates, slots.gradient_step, ctx)
        weight = ctx.extra.get("weight", 1.0)
        if jnp.ndim(weight):
            raise ValueError(f"MultiSteps: weight must be one number, but has shape {jnp.shape(weight)}.")
        weight = jnp.where(skip, 0, jnp.asarray(weight, slots.acc_weight.dtype))
        first = slots.mini_step == 0
        total = jnp.where(first, 0, slots.acc_weight) + weight
        share = divide(weight, total) if self.use_grad_mean else weight
        stored = ctx.layout.read(slots.acc_grads)
        ctx.require_slots(stored, updates, self.title)
        sums = each(
            lambda *pair: _accumulate(*pair, first, share, self.use_grad_mean), stored, ctx.filled(updates)
        )
        sums = ctx.if_active(sums, [0.0] * len(sums))

        mini_step = slots.mini_step + jnp.logical_not(skip)
        go = jnp.logical_not(skip) & (mini_step >= value_at(self.every_k_schedule, slots.gradient_step))
        gathered = each(lambda acc, update: acc.astype(update.dtype), sums, updates)
        inner = ctx.but(extra=self._of_the_cycle(ctx.extra, total))
        updates, inner_state, spent = self.wrapped.spending_step_if(
            go, gathered, slots.inner_opt_state, inner
        )
        sums = overlay(each(lambda new, acc: new if new.dtype == acc.dtype else acc, spent, sums), sums)
        return updates, MultiStepsState(
            mini_step=jnp.where(go, 0, mini_step),
            gradient_step=jnp.copy(inner_state.count),
            inner_opt_state=inner_state,
            acc_grads=ctx.layout.write(slots.acc_grads, sums),
            acc_weight=total,
            skip_state=skip_state,
        )

    def _of_the_cycle(self, extra: dict[str, Any], total: Array) -> dict[str, Any]:
        """The extra keywords for the optimizer inside."""
        extra = dict(extra)
        if (
            "weight" in extra
        ):  # An inner accumulator gets the cycle's weight, unless that is already in the sum.
            extra["weight"] = total if self.use_grad_mean else 1.0
        for name in () if self.whole_batch_extras else extra.keys() & _OF_THE_BATCH:
            extra[name] = Withheld(_LAST_MICROBATCH_ONLY.format(name=name))
        return extra

    def check_inputs(self, slots: Any, extra: dict[str, Any]) -> None:
        if "weight" in extra:
            check_range(extra["weight"], NONNEGATIVE, "MultiSteps: weight")

    @property
    def inner_opt(self) -> Stage:
        """The wrapped optimizer."""
        return self.opt

    def has_updated(self, state: OptState) -> Array:
        """Whether the last call was a real step."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> Self:
        """This object, which is a transformation already."""
        return self


@jax.jit
def _accumulate(stored: Array, grad: Array, first: Array, share: Array, mean: Any) -> Array:
    # The last cycle's sum is dropped here by selection, which also clears a NaN and saves a pass to zero it.
    before = jnp.where(first, 0, precision.widen(stored))
    share = share.astype(jnp.finfo(grad.dtype).dtype)
    grad = jnp.where(share == 0, 0, grad)
    # In this order a sum of zeros is -0.0, by which `gaps` tells it from no gradient at all.
    after = -((jnp.where(mean, share, 0) * before - before) - share * grad)
    return jnp.where((share == 0) & (after == 0), before, after).astype(stored.dtype)


def skip_not_finite(
    updates: Updates, gradient_step: Any, params: Params | None
) -> tuple[Array, dict[str, Array]]:
    """For `MultiSteps`: skip a gradient that holds a NaN or an infinity.

    It returns whether to skip, and a dict of figures that the state keeps as `skip_state`.

    Args:
        updates: One microbatch's gradients, which `MultiSteps` passes in.
        gradient_step: The number of real steps so far. It is not read.
        params: The params, or `None`. They are not read.
    """
    counts = [jnp.sum(~jnp.isfinite(leaf), dtype=jnp.int32) for leaf in jax.tree.leaves(updates)]
    total = add_up(counts).astype(jnp.int32)
    return total > 0, {"should_skip": total > 0, "num_not_finite": total}


def skip_large_updates(
    updates: Updates, gradient_step: Any, params: Params | None, max_squared_norm: Scalar
) -> tuple[Array, dict[str, Array]]:
    """For `MultiSteps`, through `functools.partial`: skip a gradient unless its squared norm is below a limit.

    It returns whether to skip, and a dict of figures that the state keeps as `skip_state`.

    Args:
        updates: One microbatch's gradients, which `MultiSteps` passes in.
        gradient_step: The number of real steps so far. It is not read.
        params: The params, or `None`. They are not read.
        max_squared_norm: The limit, on the square of the global norm: 100 skips norms of 10 or more.
    """
    with lenient_promotion():
        squared = norms.global_norm(each(precision.widen, floats(jax.tree.leaves(updates)))) ** 2
        skip = ~(squared < max_squared_norm)
    return skip, {"should_skip": skip, "norm_squared": jnp.minimum(squared, jnp.finfo(squared.dtype).max)}


class ApplyEveryState(NamedTuple):
    grad_acc: Any
    phase: Any

    def pending(self) -> Iterator[tuple[Any, Array]]:
        yield self.grad_acc, self.phase > 0


class apply_every(Elementwise):
    """Sum updates, and release the sum on every `k`-th call.

    Later stages still see the zeros in between. To accumulate gradients for an optimizer, use `MultiSteps`.

    Args:
        k: How many calls go into each sum. Divide by it yourself if you want their mean.
    """

    k: Hyper = hyper(default=1, within=COUNT, whole=True)

    shared = ("phase",)

    def step(self, updates: Leaves, slots: ApplyEveryState, ctx: Context) -> tuple[Leaves, ApplyEveryState]:
        # A leaf that has had no gradient in this cycle must drop the last cycle's sum too.
        results, slots = super().step(updates, slots, ctx.but(active={}))
        sums = ctx.if_active(ctx.layout.read(slots.grad_acc), [0.0] * len(updates))
        return results, slots._replace(grad_acc=ctx.layout.write(slots.grad_acc, sums))

    def init_slots(self, param: Array) -> ApplyEveryState:
        return ApplyEveryState(jnp.zeros_like(param), zero_count())

    def advance(self, grad: Array, slots: ApplyEveryState, at: At) -> ApplyEveryState:
        phase = slots.phase + 1
        return ApplyEveryState(
            jnp.where(phase == 1, 0, slots.grad_acc) + grad, jnp.where(phase >= self.k, 0, phase)
        )

    def emit(self, grad: Array, slots: ApplyEveryState, at: At) -> Array:
        return jnp.where(slots.phase == 0, slots.grad_acc, 0)
