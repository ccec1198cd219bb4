"""What line searches share: the function along a line, and the value and gradient that they hand on.

A search ends a chain. It takes a descent direction, and needs the objective:
`update(grads, state, params, value=value, grad=grads, value_fn=fn)`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from gradx import tree
from gradx.core import precision
from gradx.core.context import Context, each
from gradx.core.layout import Layout
from gradx.core.norms import all_finite
from gradx.core.roles import Role
from gradx.core.stage import Stage
from gradx.core.traits import MIXING
from gradx.core.types import Array, Leaves, OptState, Params
from gradx.core.xla import add_up
from gradx.drivers.arguments import real_scalar
from gradx.drivers.tracing import Traced, trace, with_derivatives


class Point(NamedTuple):
    """A point on a line. `grad` is as `jax.grad` gives it."""

    step: Array
    value: Array
    slope: Array
    grad: Leaves


class Line(NamedTuple):
    """The objective along `origin + step * direction`."""

    function: Traced
    origin: Leaves
    direction: Leaves

    def position(self, step: Array) -> Leaves:
        """The params at `step`."""
        return each(jnp.add, self.origin, self.move(step))

    def move(self, step: Array) -> Leaves:
        """The update for `step`. A step of zero stays put even if the direction is not finite."""
        return each(lambda d: jnp.where(step == 0, 0, step.astype(d.real.dtype) * d), self.direction)

    def point(self, step: Array, value: Array, grad: Leaves) -> Point:
        """The point at `step`, whose value and gradient are known. One that is not finite gets a NaN value."""
        terms = each(lambda g, d: jnp.sum((g * d).real), grad, self.direction)
        slope = jnp.asarray(add_up(terms), step.dtype)
        return Point(step, finite_or_nan(value.astype(step.dtype)), slope, grad)


def finite_or_nan(value: Array) -> Array:
    """NaN in place of an infinity, so that every test of progress fails on it."""
    return jnp.where(jnp.isfinite(value), value, jnp.nan)


def excess(amount: Array) -> Array:
    """By how much a condition `amount <= 0` is missed. NaN misses it by infinity."""
    return jnp.where(jnp.isnan(amount), jnp.inf, jnp.maximum(amount, 0))


class SearchState(NamedTuple):
    """The result of the last search."""

    learning_rate: Array
    value: Array
    """The value at the new params, or infinity before the first search."""
    grad: Any
    info: Any
    last_trial: Array
    """The last step tried. After a search that found nothing finite, the next one carries on from here."""


class LineSearch(Stage):
    """A stage that scales its direction by a step found from the objective."""

    keywords: ClassVar[tuple[str, ...]] = ("value", "grad", "value_fn")
    reads_params: ClassVar[bool] = True
    traits = MIXING
    info_type: ClassVar[Any]
    """A NamedTuple of the number of trials, and then of the amounts by which conditions were missed."""

    def search(self, line: Line, origin: Point, slots: SearchState) -> tuple[Point, Array, Any]:
        """The point to move to, the last step tried, and the info. Hyperparameters are scalars here."""
        raise NotImplementedError

    @property
    def keeps_grad(self) -> bool:
        """Whether the state holds the gradient at the new params."""
        return True

    def role(self) -> Role:
        return Role.SETS_STEP

    def start(self, ctx: Context) -> SearchState:
        one, unknown = jnp.ones((), ctx.dtype), jnp.full((), jnp.inf, ctx.dtype)
        info = self.info_type(jnp.zeros((), jnp.int32), *[unknown] * (len(self.info_type._fields) - 1))
        grad = ctx.layout.slot(each(jnp.zeros_like, ctx.like)) if self.keeps_grad else None
        return SearchState(one, unknown, grad, info, one)

    def step(self, updates: Leaves, slots: SearchState, ctx: Context) -> tuple[Leaves, SearchState]:
        params = ctx.params(self.title)
        value, grad, value_fn = (ctx.keyword(name, self.title) for name in self.keywords)
        grad = ctx.select(ctx.layout.align(grad, f"{self.title}: grad"))
        ctx.layout.check_like(grad, self.title, "gradient")
        grad = each(lambda g, like: precision.cast(g, like.dtype).conj(), ctx.filled(grad), params)
        bound = _with_keywords(value_fn, {k: v for k, v in ctx.extra.items() if k not in self.keywords})

        def objective(leaves: Leaves) -> Array:
            own = each(lambda x, given: x.astype(precision.dtype_of(given)), leaves, ctx.layout.leaves)
            whole = ctx.layout.tree(ctx.merge(own, ctx.layout.leaves))
            return jnp.asarray(real_scalar(f"{self.title}: value_fn", bound(whole)))

        line = Line(with_derivatives(trace(objective, params), params), params, ctx.filled(updates))
        search = self.resolved(ctx.count, ctx.dtype)
        value = jnp.asarray(real_scalar(f"{self.title}: the function that gave value=", value))
        moves, end, last_trial, info = _search(search, line, value, grad, slots._replace(grad=None))
        kept = ctx.layout.write(slots.grad, end.grad) if self.keeps_grad else None
        return each(lambda move, _: move, moves, updates), SearchState(
            end.step, end.value, kept, info, last_trial
        )


@jax.jit
def _search(search: LineSearch, line: Line, value: Array, grad: Leaves, slots: SearchState) -> Any:
    origin = line.point(jnp.zeros_like(slots.learning_rate), value, grad)
    end, last_trial, info = search.search(line, origin, slots)
    # A broken gradient must show in the params, rather than quietly hold them still.
    step = jnp.where(all_finite(jax.tree.leaves(grad)), end.step, jnp.nan)
    return line.move(step), end, last_trial, info


def _with_keywords(function: Callable[..., Any], keywords: dict[str, Any]) -> Callable[[Any], Any]:
    """`function`, given those of `update`'s other keywords that it takes."""
    if not keywords:
        return function
    accepted = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    return functools.partial(function, **{k: v for k, v in keywords.items() if takes_all or k in accepted})


def report_failure(failed: Array, message: str, **values: Any) -> None:
    """Print `message` if a search `failed`."""
    jax.lax.cond(failed, lambda: jax.debug.print(message, **values), lambda: None)


def value_and_grad_from_state(value_fn: Callable[..., Array]) -> Callable[..., tuple[Array, Params]]:
    """Like `jax.value_and_grad(value_fn)`, but reusing what a line search found at its last point.

    Call the result as `(params, *args, state=state, **kwargs)`. The function and its other arguments must be
    those of the last `update`, and nothing but that update may have changed the params.

    Args:
        value_fn: The objective, which takes the params first.
    """

    def value_and_grad(params: Params, *args: Any, state: OptState, **kwargs: Any) -> tuple[Array, Params]:
        value, grad = tree.get(state, "value"), tree.get(state, "grad")
        if value is None or grad is None:
            raise ValueError(
                "This state holds no value and gradient. End the optimizer with scale_by_zoom_linesearch, "
                "or with scale_by_backtracking_linesearch(..., store_grad=True)."
            )
        layout = Layout(params)

        def reuse() -> tuple[Array, Params]:
            pairs = zip(layout.leaves, layout.read(grad), strict=True)
            return value, layout.tree([None if p is None else _like(g, p) for p, g in pairs])

        def compute() -> tuple[Array, Params]:
            fresh, fresh_grad = jax.value_and_grad(value_fn)(params, *args, **kwargs)
            return jnp.asarray(fresh, value.dtype), fresh_grad

        if isinstance(value, jax.core.Tracer):
            return jax.lax.cond(jnp.isfinite(value), reuse, compute)
        return reuse() if jnp.isfinite(value) else compute()

    return value_and_grad


def _like(grad: Array | None, param: Any) -> Array:
    """A stored gradient in its param's type. A frozen leaf has none, and gets zeros."""
    return jnp.zeros_like(param) if grad is None else grad.astype(precision.dtype_of(param))
