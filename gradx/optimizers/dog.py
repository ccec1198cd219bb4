"""DoG: gradient descent whose rate is the distance travelled over the size of the gradients."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import Stage, chain
from gradx.core.context import Context
from gradx.core.factors import scaled
from gradx.core.module import hyper
from gradx.core.numerics import below_overflow, divide, sqrt
from gradx.core.ranges import POSITIVE, check_choice
from gradx.core.traits import ONE_FACTOR
from gradx.core.types import Hyper, Leaves, MaskOrFn, Scalar, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate
from gradx.rules.distance import travelled, with_norm


class DoGState(NamedTuple):
    init_params: Any
    max_dist: Any
    sum_sq_norm_grads: Any


class scale_by_dog(Stage):
    init_kind: str
    init_step: Hyper = hyper(within=POSITIVE, schedule=False)
    eps: Hyper = hyper()

    reads_params = True
    traits = ONE_FACTOR

    def validate(self) -> None:
        check_choice(self.init_kind, ("heuristic", "distance", "learning_rate"), "dog: init_step[0]")

    def start(self, ctx: Context) -> DoGState:
        reach = 0.0 if self.init_kind == "learning_rate" else self.init_step
        if self.init_kind == "heuristic":
            reach = reach * (1 + ctx.norm(ctx.layout.but_settings(ctx.like)))
        return DoGState(ctx.layout.slot(ctx.like), jnp.asarray(reach, ctx.dtype), jnp.zeros((), ctx.dtype))

    def step(self, updates: Leaves, slots: DoGState, ctx: Context) -> tuple[Leaves, DoGState]:
        rule = self.resolved(ctx.count, ctx.dtype)
        reach = jnp.maximum(slots.max_dist, travelled(updates, slots.init_params, ctx, self.title))
        updates, norm = with_norm(updates, ctx)
        squares = below_overflow(slots.sum_sq_norm_grads + norm**2)
        factor = divide(reach, sqrt(squares + rule.eps))
        if self.init_kind == "learning_rate":  # Until a step has moved the params, there is no distance.
            factor = jnp.where(reach == 0, rule.init_step, factor)
        return scaled(updates, factor), DoGState(slots.init_params, reach, squares)


def dog(
    learning_rate: ScalarOrSchedule = 1.0,
    init_step: tuple[str, Scalar] = ("heuristic", 1e-6),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule | None = None,
    mask: MaskOrFn = None,
) -> Stage:
    """DoG: gradient descent at the rate of distance over gradients (Ivgi et al., 2023).

        r ← max(r, ‖θ − θ₀‖)
        G ← G + ‖g‖²
        θ ← θ − learning_rate · r / √(G + eps) · g

    θ₀ is the params that `init` saw, and the norms are over the whole tree. The authors evaluate an average of the
    weights, as `averaged` keeps. `scale_by_distance_over_gradients` gives each leaf a rate of its own.

    Start from a rate of 1. It keeps 4 bytes a parameter.

    Args:
        learning_rate: Multiplies DoG's own rate. The method is very sensitive to it, so leave it at 1.
        init_step: How to begin. r starts at x · (1 + ‖θ₀‖) for `("heuristic", x)`, and at x for `("distance", x)`.
            With `("learning_rate", x)`, the rate is x until the params have moved. Under batch normalisation, try
            `("heuristic", 1e-4)`.
        eps: Steps are shorter while G is well below this.
        weight_decay: The strength of an L2 penalty, which joins the gradient. By default there is none.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params to
            one.
    """
    if not (isinstance(init_step, tuple | list) and len(init_step) == 2):
        raise TypeError(f'dog: init_step must be a pair such as ("distance", 1e-4), but is {init_step!r}.')
    decay = decayed(0.0 if weight_decay is None else weight_decay, mask)
    return chain(decay, scale_by_dog(*init_step, eps), rate(learning_rate))
