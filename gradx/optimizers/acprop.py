"""ACProp: each gradient over the spread of the earlier ones."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import Stage, chain
from gradx.core.module import decay, hyper
from gradx.core.numerics import abs_square, divide, ema, gathered_mass, largest_squarable, limited, sqrt
from gradx.core.precision import real_like
from gradx.core.rule import At, Elementwise
from gradx.core.types import Array, Hyper, MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate


class ScaleByAcpropState(NamedTuple):
    mu: Any
    nu: Any


class scale_by_acprop(Elementwise):
    """ACProp: divide each gradient by how far earlier ones strayed from their average (Zhuang et al., 2021).

    An entry's first gradient that is not zero has nothing to be divided by, and passes unchanged.

    Args:
        b1: How much of the average `mu` survives a step. It only centres the spread, and is no momentum.
        b2: How much of `nu` survives a step. It remembers about 1 / (1 − b2) steps.
        eps: Added to the root. Raise it, say to 1e-3, if an entry whose gradients were tiny so far jumps.
        eps_root: Added to `nu` at each step, so it builds up to a floor of eps_root / (1 − b2).
    """

    b1: Hyper = decay(default=0.9)
    b2: Hyper = decay(default=0.999)
    eps: Hyper = hyper(default=1e-16)
    eps_root: Hyper = hyper(default=1e-16)

    emits_from_old_slots = True

    def init_slots(self, param: Array) -> ScaleByAcpropState:
        return ScaleByAcpropState(jnp.zeros_like(param), real_like(param))

    def common(self, step: Array) -> Array:
        return 1 / gathered_mass(self.b2.value, self.b2.rest, jnp.maximum(step - 1, 1))

    def advance(self, grad: Array, slots: ScaleByAcpropState, at: At) -> ScaleByAcpropState:
        residual = self.b1.value * (grad - slots.mu)  # The gradient less the next `mu`.
        # Cheaper than limiting the gradient in each pass. An infinite one stays in `mu`, and shows a step later.
        square = jnp.minimum(abs_square(residual), largest_squarable(grad.dtype) ** 2)
        nu = ema(slots.nu, square, self.b2) + self.eps_root
        return ScaleByAcpropState(
            ema(slots.mu, grad, self.b1), jnp.where((slots.nu == 0) & (grad == 0), 0, nu)
        )

    def emit(self, grad: Array, slots: ScaleByAcpropState, at: At) -> Array:
        return divide(limited(grad), sqrt(jnp.where(slots.nu == 0, 1, slots.nu * at.common)) + self.eps)


def acprop(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-16,
    eps_root: ScalarOrSchedule = 1e-16,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
) -> Stage:
    """ACProp: step by the gradient over the spread of earlier ones, which it has no part in (Zhuang et al., 2021).

        θ  ← θ − learning_rate · (g / (√v + eps) + weight_decay · θ)
        mu ← b1 · mu + (1 − b1) · g
        nu ← b2 · nu + (1 − b2) · (g − mu)² + eps_root

    At step k, v = nu / (1 − b2ᵏ⁻¹). Until an entry has had a gradient, its nu stays at 0 and its v is 1. Nothing
    bounds a step, and the first few are divided by a spread of very few samples: warm the rate up, or raise `eps`.

    Start from a rate of 1e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far an entry with a noisy gradient moves in a step.
        b1: How much of the average `mu` survives a step. It only centres the spread, and is no momentum.
        b2: How much of `nu` survives a step. It remembers about 1 / (1 − b2) steps.
        eps: Added to the root. Raise it, say to 1e-3, if an entry whose gradients were tiny so far jumps.
        eps_root: Added to `nu` at each step, so it builds up to a floor of eps_root / (1 − b2).
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away. Try 0.01 to 0.1.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params to
            one.
    """
    return chain(scale_by_acprop(b1, b2, eps, eps_root), decayed(weight_decay, mask), rate(learning_rate))
