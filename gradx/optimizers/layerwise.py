"""Optimizers that size the step of each leaf from norms, and those that keep little state."""

from __future__ import annotations  # So that `help` shows the aliases by name.

from typing import Any

import jax.numpy as jnp

from gradx import rules
from gradx.core import Stage, chain, named
from gradx.core.types import MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate
from gradx.rules.scaling import negate
from gradx.rules.weight_decay import scale_by_fromage_rate
from gradx.wrappers import masked


def lars(
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = True,
    trust_coefficient: ScalarOrSchedule = 0.001,
    eps: ScalarOrSchedule = 0.0,
    trust_ratio_mask: MaskOrFn = True,
    momentum: ScalarOrSchedule = 0.9,
    nesterov: bool = False,
) -> Stage:
    """LARS: momentum SGD in which each leaf's step follows its norm, for very large batches (You et al., 2017).

        u = g + weight_decay · θ
        v ← momentum · v + learning_rate · trust_coefficient · u · ‖θ‖ / (‖u‖ + eps)
        θ ← θ − v

    Norms are of one leaf. If either is 0, the leaf's term is just learning_rate · u.

    Start from a rate of 1, with a warm-up, and raise it with the batch. It keeps 4 bytes a parameter.

    Args:
        learning_rate: Times `trust_coefficient`, the share of its own norm that a leaf moves, before
            momentum.
        weight_decay: The strength of an L2 penalty: this times the param joins the gradient before all else.
        weight_decay_mask: The leaves to decay, by default all: path globs, a tree of bools, or a function
            from the params to one.
        trust_coefficient: Scales the steps of the leaves in `trust_ratio_mask` against those of the others.
        eps: Shortens the step of a leaf whose gradient's norm is below it.
        trust_ratio_mask: The leaves to rescale, given like `weight_decay_mask`. The others, usually biases
            and the scales of norms, get plain momentum SGD.
        momentum: How much of the velocity survives a step. At the usual 0.9, steady gradients go 10 times as
            far.
        nesterov: Whether to apply the momentum once more before stepping, which damps overshoot.
    """
    return chain(
        decayed(weight_decay, weight_decay_mask),
        masked(rules.scale_by_trust_ratio(trust_coefficient=trust_coefficient, eps=eps), trust_ratio_mask),
        rate(learning_rate),
        rules.trace(named("momentum", momentum), nesterov),
    )


def lamb(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-6,
    eps_root: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
) -> Stage:
    """LAMB: `adamw` in which each leaf's step follows its norm, for very large batches (You et al., 2020).

        mu ← b1 · mu + (1 − b1) · g
        nu ← b2 · nu + (1 − b2) · g²
        u  = m / (√(v + eps_root) + eps) + weight_decay · θ
        θ  ← θ − learning_rate · u · ‖θ‖ / ‖u‖

    At step k, m = mu / (1 − b1ᵏ) and v = nu / (1 − b2ᵏ). Norms are of one leaf; if either is 0, their ratio
    is taken as 1.

    Start from a rate of 3e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: The share of its own norm that each leaf moves in a step.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `nu` survives a step. Lower it, say to 0.95, if the loss spikes.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        weight_decay: Turns the step toward zero, without changing its length. Try 0.01.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params
            to one. Biases and the scales of norms are usually left out.
    """
    direction = rules.scale_by_adam(b1, b2, eps, eps_root)
    trust = rules.scale_by_trust_ratio(eps=named("trust_eps", 0.0))
    return chain(direction, decayed(weight_decay, mask), trust, rate(learning_rate))


def fromage(learning_rate: ScalarOrSchedule, min_norm: ScalarOrSchedule = 1e-6) -> Stage:
    """Fromage: each leaf changes by a fixed share of its own norm (Bernstein et al., 2020).

        θ ← (θ − learning_rate · g · ‖θ‖ / ‖g‖) / √(1 + learning_rate²)

    Norms are of one leaf. The divisor cancels the growth that a step at right angles to θ would bring.

    Start from a rate of 1e-2. It keeps 0 bytes a parameter.

    Args:
        learning_rate: That share, which is about the angle in radians that a leaf turns in a step.
        min_norm: A floor on both norms. Raise it if leaves that start at zero, such as biases, grow too
            slowly.
    """
    return chain(rules.scale_by_trust_ratio(min_norm), scale_by_fromage_rate(learning_rate))


def novograd(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.25,
    eps: ScalarOrSchedule = 1e-6,
    eps_root: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
) -> Stage:
    """NovoGrad: momentum over gradients divided by their leaf's recent norm (Ginsburg et al., 2019).

        nu ← b2 · nu + (1 − b2) · ‖g‖², or ‖g‖² at first
        mu ← b1 · mu + g / (√(nu + eps_root) + eps) + weight_decay · θ
        θ  ← θ − learning_rate · mu

    Start from a rate of 1e-2. It keeps 4 bytes a parameter, since `nu` is one number for each leaf.

    Args:
        learning_rate: About the norm of each leaf's step, before momentum.
        b1: How much of the velocity survives a step. At the usual 0.9, steady gradients go 10 times as far.
        b2: How much of `nu` survives a step. A leaf's norm is steady, so this can be far below Adam's.
        eps: Leaves whose gradient's norm is well below this get shorter steps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        weight_decay: This times the param joins the normalised gradient, ahead of the momentum. Try 1e-3.
    """
    return chain(rules.scale_by_novograd(b1, b2, eps, eps_root, weight_decay), rate(learning_rate))


def adafactor(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: ScalarOrSchedule = 0.8,
    decay_offset: ScalarOrSchedule = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: ScalarOrSchedule | None = 1.0,
    momentum: ScalarOrSchedule | None = None,
    dtype_momentum: Any = jnp.float32,
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: ScalarOrSchedule = 1e-30,
    factored: bool = True,
    weight_decay_mask: MaskOrFn = None,
) -> Stage:
    """Adafactor: RMSProp that keeps only a row and a column for each large matrix (Shazeer and Stern, 2018).

        v ← β · v + (1 − β) · (g² + eps), where β = 1 − k^−decay_rate at step k
        u = g / √v, scaled down to a root mean square of at most clipping_threshold
        θ ← θ − learning_rate · max(rms(θ), 1e-3) · u − weight_decay_rate · θ

    A factored leaf keeps the means of v's rows and of its columns, and takes v as their product over v's
    mean.

    Start from a rate of 1e-2. It keeps nearly 0 bytes a parameter in factored leaves and 4 in others;
    momentum adds 4.

    Args:
        learning_rate: About the share of its own size that a leaf moves in a step. `None` means 1, which is
            far too high unless a later stage scales the step.
        min_dim_size_to_factor: A leaf is factored if its two longest axes both reach this length. Lower it to
            save memory on small matrices too.
        decay_rate: The averages decay by 1 − k^−decay_rate at step k. Lower forgets sooner; 1 gives a plain
            mean.
        decay_offset: The step from which k is counted. Until then, the averages hold only the latest square.
        multiply_by_parameter_scale: Whether steps follow rms(θ). If false, the rate is a distance, as in
            `adam`.
        clipping_threshold: Bounds the step when `v` lags behind growing gradients. `None` turns it off.
        momentum: The decay of a moving average of the steps, such as 0.9. `None` saves its memory.
        dtype_momentum: The type that stores that average. `jnp.bfloat16` halves it, but rounds each step.
        weight_decay_rate: The share of a param that each step takes away. The rate does not multiply it, so
            it should be far smaller than the `weight_decay` of `adamw`.
        eps: A floor on squared gradients, which keeps rows of zeros from dividing by zero.
        factored: Whether to factor at all. If false, every entry keeps its own average, in 4 bytes.
        weight_decay_mask: The leaves to decay, by default all: path globs, a tree of bools, or a function
            from the params to one.
    """
    offset, eps = named("decay_offset", decay_offset), named("eps", eps)
    stages: list[Stage] = [
        rules.scale_by_factored_rms(factored, decay_rate, offset, min_dim_size_to_factor, eps)
    ]
    if clipping_threshold is not None:
        stages.append(rules.clip_by_block_rms(named("clipping_threshold", clipping_threshold)))
    if learning_rate is not None:
        stages.append(
            rules.scale_by_learning_rate(named("learning_rate", learning_rate, "[0, inf)"), flip_sign=False)
        )
    if multiply_by_parameter_scale:
        stages.append(rules.scale_by_param_block_rms())
    if momentum is not None:
        dtype = None if dtype_momentum == jnp.float32 else dtype_momentum  # The default follows wider params.
        stages.append(rules.ema(named("momentum", momentum), debias=False, accumulator_dtype=dtype))
    if weight_decay_rate is not None:
        stages.append(decayed(weight_decay_rate, weight_decay_mask, "weight_decay_rate"))
    return chain(*stages, negate())


def sm3(
    learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule = 0.9, eps: ScalarOrSchedule = 1e-8
) -> Stage:
    """SM3: Adagrad that keeps one bound for each row and each column, not a sum for each entry (Anil et al., 2019).

        s = g² + the least of the entry's bounds, one from each axis
        each bound ← the largest s in its slice
        m ← momentum · m + (1 − momentum) · g / √(s + eps)
        θ ← θ − learning_rate · m

    Start from a rate of 0.1. It keeps 4 bytes a parameter for `m`, and a vector for each axis of a leaf.

    Args:
        learning_rate: The farthest that an entry can move in a step. Steps shrink as the bounds grow.
        momentum: How much of `m` survives a step. Higher is smoother but slower to turn.
        eps: Keeps the step short where all squared gradients so far sum to less than this.
    """
    return chain(rules.scale_by_sm3(named("momentum", momentum), eps=eps), rate(learning_rate))
