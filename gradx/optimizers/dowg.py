"""DoWG: DoG, with each gradient weighed by the distance at its time."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import Stage, chain
from gradx.core.context import Context
from gradx.core.factors import scaled
from gradx.core.module import hyper, value_at
from gradx.core.numerics import below_overflow, divide, sqrt
from gradx.core.ranges import POSITIVE, check_range
from gradx.core.traits import ONE_FACTOR
from gradx.core.types import Hyper, Leaves, MaskOrFn, Scalar, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate
from gradx.rules.distance import travelled, with_norm


class DoWGState(NamedTuple):
    init_params: Any
    max_dist: Any
    weighted_grad_norm: Any
    """√v, whose square could overflow."""


class scale_by_dowg(Stage):
    init_estim_sq_dist: Hyper = hyper(within=POSITIVE, schedule=False, optional=True)
    eps: Hyper = hyper()

    reads_params = True
    traits = ONE_FACTOR

    def validate(self) -> None:
        if self.init_estim_sq_dist is None and not callable(self.eps):
            check_range(self.eps, POSITIVE, "dowg: without init_estim_sq_dist, eps")

    def start(self, ctx: Context) -> DoWGState:
        square = value_at(self.eps, 0) if self.init_estim_sq_dist is None else self.init_estim_sq_dist
        reach = sqrt(jnp.asarray(square, ctx.dtype))
        return DoWGState(ctx.layout.slot(ctx.like), reach, jnp.zeros_like(reach))

    def step(self, updates: Leaves, slots: DoWGState, ctx: Context) -> tuple[Leaves, DoWGState]:
        reach = jnp.maximum(slots.max_dist, travelled(updates, slots.init_params, ctx, self.title))
        updates, norm = with_norm(updates, ctx)
        size = below_overflow(jnp.hypot(slots.weighted_grad_norm, reach * norm))
        factor = divide(reach * reach, size + self.resolved(ctx.count, ctx.dtype).eps)
        return scaled(updates, factor), DoWGState(slots.init_params, reach, size)


def dowg(
    learning_rate: ScalarOrSchedule = 1.0,
    init_estim_sq_dist: Scalar | None = None,
    eps: ScalarOrSchedule = 1e-4,
    weight_decay: ScalarOrSchedule | None = None,
    mask: MaskOrFn = None,
) -> Stage:
    """DoWG: gradient descent at the rate of distance over weighted gradients (Khaled et al., 2023).

        r ← max(r, ‖θ − θ₀‖)
        v ← v + r² · ‖g‖²
        θ ← θ − learning_rate · r² / (√v + eps) · g

    θ₀ is the params that `init` saw, and the norms are over the whole tree. From the same r, its rate is never
    below `dog`'s, since early gradients count for less. That suits exact gradients. On minibatches it can grow until
    the loss blows up.

    Start from a rate of 1. It keeps 4 bytes a parameter.

    Args:
        learning_rate: Multiplies DoWG's own rate. On minibatches, try 0.3.
        init_estim_sq_dist: Where r² starts, by default at `eps`. The first step is about r long.
        eps: Steps are shorter while √v is well below this.
        weight_decay: The strength of an L2 penalty, which joins the gradient. By default there is none.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params to
            one.
    """
    decay = decayed(0.0 if weight_decay is None else weight_decay, mask)
    return chain(decay, scale_by_dowg(init_estim_sq_dist, eps), rate(learning_rate))
