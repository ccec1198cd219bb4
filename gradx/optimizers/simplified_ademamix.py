"""Simplified AdEMAMix: one long momentum, with the latest gradient added."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import Stage, chain
from gradx.core.context import Context
from gradx.core.module import decay, hyper
from gradx.core.numerics import abs_square, debiased, divide, ema, sqrt
from gradx.core.precision import real_like
from gradx.core.ranges import UNIT
from gradx.core.rule import At, Elementwise
from gradx.core.types import Array, Hyper, Leaves, MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate


class ScaleBySimplifiedAdEMAMixState(NamedTuple):
    m: Any
    n: Any


class scale_by_simplified_ademamix(Elementwise):
    """Adam, with a decaying sum of gradients plus `alpha` times the latest on top (Morwani et al., 2025).

    Args:
        b1: How much of the sum `m` survives a step. A steady gradient adds up to 1 / (1 − b1) times itself.
        b2: How much of `n` survives a step. It remembers about 1 / (1 − b2) steps.
        alpha: The extra weight of the latest gradient. The smaller the batch, the lower it should be.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
    """

    b1: Hyper = hyper(default=0.99, within=UNIT)
    b2: Hyper = decay(default=0.95)
    alpha: Hyper = hyper(default=0.0)
    eps: Hyper = hyper(default=1e-8)
    eps_root: Hyper = hyper(default=0.0)

    squares_gradient = True

    def init_slots(self, param: Array) -> ScaleBySimplifiedAdEMAMixState:
        return ScaleBySimplifiedAdEMAMixState(jnp.zeros_like(param), real_like(param))

    def step(self, updates: Leaves, slots: Any, ctx: Context) -> tuple[Leaves, Any]:
        unused = isinstance(self.alpha, float) and self.alpha == 0  # Then `emit` need not read the gradients.
        return Elementwise.step(self.unchecked(alpha=None) if unused else self, updates, slots, ctx)

    def advance(self, grad: Array, slots: Any, at: At) -> ScaleBySimplifiedAdEMAMixState:
        return ScaleBySimplifiedAdEMAMixState(
            self.b1 * slots.m + grad, ema(slots.n, abs_square(grad), self.b2)
        )

    def emit(self, grad: Array, slots: Any, at: At) -> Array:
        ahead = slots.m if self.alpha is None else slots.m + self.alpha * grad
        return divide(ahead, sqrt(debiased(slots.n, self.b2) + self.eps_root) + self.eps)


def simplified_ademamix(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.99,
    b2: ScalarOrSchedule = 0.95,
    alpha: ScalarOrSchedule = 0.0,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
) -> Stage:
    """Simplified AdEMAMix: a long memory for gradients, in no more state than Adam's (Morwani et al., 2025).

        m ← b1 · m + g
        n ← b2 · n + (1 − b2) · g²
        θ ← θ − learning_rate · ((m + alpha · g) / (√(v + eps_root) + eps) + weight_decay · θ)

    At step k, v = n / (1 − b2ᵏ). Since m is a sum and not an average, AdamW's rate is 1 / (1 − b1) times too high.

    Start from a rate of 1e-5. It keeps 8 bytes a parameter.

    Args:
        learning_rate: A steady gradient's first step. It grows to 1 / (1 − b1) times that as `m` fills.
        b1: How much of `m` survives a step. A schedule that raises it from 0.9 steadies the start.
        b2: How much of `n` survives a step. It remembers about 1 / (1 − b2) steps.
        alpha: The extra weight of the latest gradient. The smaller the batch, the lower it should be.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away, so raise it as you lower
            the rate.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params to
            one.
    """
    direction = scale_by_simplified_ademamix(b1, b2, alpha, eps, eps_root)
    return chain(direction, decayed(weight_decay, mask), rate(learning_rate))
