"""An L1 penalty that sets params to exactly zero."""

import jax.numpy as jnp

from gradx.core.context import Context, Withheld, each, overlay
from gradx.core.module import child, hyper, value_at
from gradx.core.roles import Role, has_role
from gradx.core.stage import Stage
from gradx.core.state import State
from gradx.core.traits import Traits
from gradx.core.types import Array, Hyper, Leaves
from gradx.wrappers.accumulation import MultiSteps
from gradx.wrappers.projecting import AfterTheStep

_NO_SEARCH = Withheld(
    "proximal_l1 cannot hold a stage that evaluates the loss, such as a line search: it would not see the penalty. "
    "Use an optimizer with a learning rate."
)


class proximal_l1(AfterTheStep):
    """Minimise `loss + strength · Σ|θ|`, with exact zeros. Leave the penalty out of the loss.

        g ← g + strength · sign(θ), or where θ = 0, sign(g) · max(|g| − strength, 0)
        θ ← θ + tx's step for g, stopping at zero

    With `sgd` this is the soft threshold of ISTA, except that an entry which changes sign rests at zero for a step.
    A threshold of rate × strength would solve another problem under momentum or Adam. This form (Andrew and Gao,
    2007) has the lasso's solution under all of them. An optimizer that keeps its own iterate is refused.

    Args:
        tx: The whole optimizer. `MultiSteps` goes outside.
        strength: The weight of the penalty: scikit-learn's `alpha`, if the loss is half the mean squared error.
        mask: The leaves to penalise, such as "*/kernel": path globs, a tree of bools, or a function from the params
            to one. By default, all of them.
    """

    tx: Stage = child()
    strength: Hyper = hyper()

    @property
    def traits(self) -> Traits:
        return super().traits.but(hides_held_gradients=True)

    def validate(self) -> None:
        super().validate()
        if any(isinstance(stage, MultiSteps) for stage in self.wrapped.descendants()):
            raise ValueError(
                "proximal_l1 must see the gradient of the whole batch. Put it inside MultiSteps."
            )

    def start(self, ctx: Context) -> State:
        chosen = self.chosen(ctx)
        chosen.require_real(chosen.like, self.title)
        if any(roles and has_role(roles, Role.MAXIMIZES) for roles in chosen.select(self.roles(ctx))):
            raise TypeError("proximal_l1 minimises, but its optimizer maximises. Negate the loss instead.")
        return super().start(ctx)

    def step(self, updates: Leaves, slots: State, ctx: Context) -> tuple[Leaves, State]:
        params, strength = self.chosen(ctx).params(self.title), value_at(self.strength, ctx.count)
        slopes = each(
            lambda grad, param: _steepest(grad, param, jnp.asarray(strength, grad.dtype)), updates, params
        )
        extra = ctx.extra | dict.fromkeys(ctx.extra.keys() & {"value_fn", "grad_fn"}, _NO_SEARCH)
        if "value" in extra and not isinstance(extra["value"], Withheld):
            extra["value"] = extra["value"] + strength * ctx.total(each(lambda x: jnp.abs(x).sum(), params))
        steps, slots = self.wrapped.step(overlay(slopes, updates), slots, ctx.but(extra=extra))
        stopped = each(
            lambda *leaf: jnp.where(strength > 0, _up_to_zero(*leaf), leaf[0]), steps, params, slopes
        )
        return overlay(stopped, steps), slots


def _steepest(grad: Array, param: Array, strength: Array) -> Array:
    """The subgradient of least size."""
    return jnp.where(
        param == 0, grad - jnp.clip(grad, -strength, strength), grad + strength * jnp.sign(param)
    )


def _up_to_zero(step: Array, param: Array, slope: Array) -> Array:
    """An entry keeps its sign, and leaves zero only downhill. A NaN is never hidden."""
    side = jnp.where(param == 0, -jnp.sign(slope), jnp.sign(param))
    return jnp.where((side * jnp.sign(param + step) <= 0) & jnp.isfinite(step), -param, step)
