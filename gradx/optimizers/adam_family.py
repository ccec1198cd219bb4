"""Relatives of Adam."""

from __future__ import annotations  # So that `help` shows the aliases by name.

from typing import Any

from gradx import rules
from gradx.core import Stage, chain
from gradx.core.types import MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate


def adabelief(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-16,
    eps_root: ScalarOrSchedule = 1e-16,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: MaskOrFn = None,
    *,
    nesterov: bool = False,
) -> Stage:
    """AdaBelief, which takes long steps where gradients agree with their average (Zhuang et al., 2020).

        mu ← b1 · mu + (1 − b1) · g
        nu ← b2 · nu + (1 − b2) · (g − mu)² + eps_root
        θ  ← θ − learning_rate · (m / (√v + eps) + weight_decay · θ)

    At step k, m = mu / (1 − b1ᵏ) and v = nu / (1 − b2ᵏ).

    Start from a rate of 1e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: The step of an entry whose gradient's mean equals its spread. Steadier ones go farther.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `nu` survives a step. Lower it, say to 0.95, if the loss spikes.
        eps: Added to the root. Raise it to shorten the steps where gradients hardly vary.
        eps_root: Added to `nu` at each step, so it builds up to a floor of eps_root / (1 − b2).
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away. Try 0.01 to 0.1.
        weight_decay_mask: The leaves to decay, by default all: path globs, a tree of bools, or a function
            from the params to one.
        nesterov: Whether to step by a forecast of the next `mu`, as `nadam` does, which reacts sooner.
    """
    decay = [] if weight_decay is None else [decayed(weight_decay, weight_decay_mask)]
    return chain(rules.scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov), *decay, rate(learning_rate))


def adamax(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
) -> Stage:
    """Adamax: `adam`, dividing by a fading maximum of the gradient's size (Kingma and Ba, 2015).

        mu ← b1 · mu + (1 − b1) · g
        nu ← max(b2 · nu, |g| + eps)
        θ  ← θ − learning_rate · m / nu

    At step k, m = mu / (1 − b1ᵏ).

    Start from a rate of 2e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of the maximum survives a step. Lower it to recover sooner from one huge gradient.
        eps: The floor on `nu`. Gradients well below this size get shorter steps.
    """
    return chain(rules.scale_by_adamax(b1, b2, eps), rate(learning_rate))


def adamaxw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn = None,
) -> Stage:
    """`adamax` (Kingma and Ba, 2015) with the weight decay of `adamw` (Loshchilov and Hutter, 2019).

        mu ← b1 · mu + (1 − b1) · g
        nu ← max(b2 · nu, |g| + eps)
        θ  ← θ − learning_rate · (m / nu + weight_decay · θ)

    At step k, m = mu / (1 − b1ᵏ).

    Start from a rate of 2e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of the maximum survives a step. Lower it to recover sooner from one huge gradient.
        eps: The floor on `nu`. Gradients well below this size get shorter steps.
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away. Try 0.01 to 0.1.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params
            to one. Biases and the scales of norms are usually left out.
    """
    return chain(rules.scale_by_adamax(b1, b2, eps), decayed(weight_decay, mask), rate(learning_rate))


def adan(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.98,
    b2: ScalarOrSchedule = 0.92,
    b3: ScalarOrSchedule = 0.99,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
) -> Stage:
    """Adan: `adam` that looks ahead by how the gradient has been changing (Xie et al., 2022).

        m ← b1 · m + (1 − b1) · g
        v ← b2 · v + (1 − b2) · d
        n ← b3 · n + (1 − b3) · (g + b2 · d)²
        θ ← θ − learning_rate · ((m̂ + b2 · v̂) / (√(n̂ + eps_root) + eps) + weight_decay · θ)

    Here d is g minus the last g, or 0 at first. At step k, a hat divides an average by 1 − its decayᵏ.

    Start from a rate of 3e-3. It keeps 16 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        b1: How much of `m`, the average gradient, survives a step. Higher is smoother but slower to turn.
        b2: The decay of `v`, the average change in the gradient, and also the weight given to that change.
        b3: How much of `n` survives a step. It remembers about 1 / (1 − b3) steps.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away. Try 0.01 to 0.1.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params
            to one. Biases and the scales of norms are usually left out.
    """
    return chain(
        rules.scale_by_adan(b1, b2, b3, eps, eps_root), decayed(weight_decay, mask), rate(learning_rate)
    )


def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> Stage:
    """AMSGrad: `adam` whose denominators never shrink (Reddi et al., 2018).

        mu ← b1 · mu + (1 − b1) · g
        nu ← b2 · nu + (1 − b2) · g²
        nu_max ← max(nu_max, v)
        θ  ← θ − learning_rate · m / (√(nu_max + eps_root) + eps)

    At step k, m = mu / (1 − b1ᵏ) and v = nu / (1 − b2ᵏ).

    Start from a rate of 1e-3. It keeps 12 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `nu` survives a step. The lower it is, the more one spike raises the maximum for good.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        bias_correction_mu: Whether to correct `mu` for its start at 0. Without that, early steps are shorter.
        bias_correction_nu: Whether to correct `nu` before the maximum. Without that, early steps are longer.
    """
    direction = rules.scale_by_amsgrad(
        b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu
    )
    return chain(direction, rate(learning_rate))


def radam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    threshold: ScalarOrSchedule = 5.0,
    *,
    nesterov: bool = False,
) -> Stage:
    """Rectified Adam, which has a warm-up built in (Liu et al., 2020).

        mu ← b1 · mu + (1 − b1) · g
        nu ← b2 · nu + (1 − b2) · g²
        ρ  = ρ∞ − 2k · b2ᵏ / (1 − b2ᵏ), where ρ∞ = (1 + b2) / (1 − b2)
        r  = √((ρ − 4) (ρ − 2) ρ∞ / ((ρ∞ − 4) (ρ∞ − 2) ρ))
        θ  ← θ − learning_rate · (r · m / (√(v + eps_root) + eps) if ρ ≥ threshold else m)

    At step k, m = mu / (1 − b1ᵏ) and v = nu / (1 − b2ᵏ).

    Start from a rate of 1e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far an entry with a steady gradient moves in a step, once r has neared 1.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `nu` survives a step. The warm-up lasts a few times 1 / (1 − b2) steps.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        threshold: How many samples' worth `nu` needs before it is used; at least 4. Until then, for about
            this many steps, the update is plain momentum and grows with the gradient.
        nesterov: Whether to step by a forecast of the next `mu`, as `nadam` does, which reacts sooner.
    """
    return chain(
        rules.scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov), rate(learning_rate)
    )


def yogi(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-3,
) -> Stage:
    """Yogi: `adam` whose denominators fall only slowly when gradients turn small (Zaheer et al., 2018).

        mu ← b1 · mu + (1 − b1) · g
        nu ← nu + (1 − b2) · sign(g² − nu) · g², from 1e-6
        θ  ← θ − learning_rate · m / (√v + eps)

    At step k, m = mu / (1 − b1ᵏ) and v = nu / (1 − b2ᵏ).

    Start from a rate of 1e-2. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: `nu` moves by 1 − b2 of g² in a step. Lower it to adapt faster.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
    """
    return chain(rules.scale_by_yogi(b1, b2, eps), rate(learning_rate))


def optimistic_adam_v2(
    learning_rate: ScalarOrSchedule,
    *,
    alpha: ScalarOrSchedule = 1.0,
    beta: ScalarOrSchedule = 1.0,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    nesterov: bool = True,
) -> Stage:
    """Adam that extrapolates its direction, for games such as GANs (Daskalakis et al., 2018).

        u = the direction of `nadam`, or of `adam` without `nesterov`
        θ ← θ − learning_rate · (alpha · u + beta · (u − the last u))

    The first step has no `beta` term. See `adam` for the averages `mu` and `nu`.

    Start from a rate of 1e-4. It keeps 12 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        alpha: The weight of the present direction, which scales the ordinary step.
        beta: The weight of the change since the last step. Raise it if the players circle; 0 removes it.
        b1: How much of `mu` survives a step. Momentum can feed cycles in a game, so try 0.5 or 0 too.
        b2: How much of `nu` survives a step. Lower it, say to 0.95, if the loss spikes.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        nesterov: Whether to step by a forecast of the next `mu`, as `nadam` does, which reacts sooner.
    """
    direction = rules.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return chain(direction, rules.scale_by_optimistic_gradient(alpha, beta), rate(learning_rate))
