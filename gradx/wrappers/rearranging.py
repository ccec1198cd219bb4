"""The base of wrappers that show another transformation the same numbers in another tree."""

import functools
from collections.abc import Callable
from typing import Any

from gradx.core.context import Context, Withheld
from gradx.core.layout import Layout
from gradx.core.types import Leaves
from gradx.wrappers.base import Wrapper


class Rearranging(Wrapper):
    """A subclass says how leaves go in and come out. Its slots are one field, `inner_state`."""

    def _context(self, ctx: Context) -> Context:
        """What the inner transformation sees of the params."""
        raise NotImplementedError

    def _inward(self, leaves: Leaves, ctx: Context) -> Leaves:
        raise NotImplementedError

    def _outward(self, leaves: Leaves, ctx: Context) -> Leaves:
        raise NotImplementedError

    def step(self, updates: Leaves, slots: Any, ctx: Context) -> tuple[Leaves, Any]:
        inside = self._context(ctx)
        inside = inside.but(extra=self._translated(ctx, inside.layout))
        results, state = self.wrapped.step(self._inward(updates, ctx), slots.inner_state, inside)
        return self._outward(results, ctx), slots._replace(inner_state=state)

    def report(self, params: Leaves, slots: Any, ctx: Context) -> Leaves:
        given = self._inward(params, ctx)
        reported = self.wrapped.report(given, slots.inner_state, self._context(ctx))
        unchanged = all(new is old for new, old in zip(reported, given, strict=True))
        return params if unchanged else self._outward(reported, ctx)

    def _translated(self, ctx: Context, layout: Layout) -> dict[str, Any]:
        """The extra keywords, with gradients and functions of the params in the inner tree's terms."""

        def gradient(tree: Any) -> Any:
            leaves = ctx.select(ctx.layout.align(tree, f"{self.title}: a gradient"))
            return layout.tree(self._inward(ctx.filled(leaves), ctx))

        def of_inner(function: Callable[..., Any], finish: Callable[[Any], Any] = lambda x: x) -> Any:
            @functools.wraps(function, updated=())  # A line search reads the signature.
            def translated(point: Any, *args: Any, **kwargs: Any) -> Any:
                return finish(
                    function(ctx.as_params(self._outward(Layout(point).leaves, ctx)), *args, **kwargs)
                )

            return translated

        ways: dict[str, Any] = {"grad": gradient, "value_fn": of_inner, "obj_fn": of_inner}
        ways["grad_fn"] = functools.partial(of_inner, finish=gradient)
        usable = {name: x for name, x in ctx.extra.items() if x is not None and not isinstance(x, Withheld)}
        return ctx.extra | {name: ways[name](usable[name]) for name in ways.keys() & usable.keys()}
