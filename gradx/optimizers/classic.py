"""The classic methods, from gradient descent to Adam."""

from __future__ import annotations  # So that `help` shows the aliases by name.

from typing import Any

from gradx import rules
from gradx.core import Stage, chain, named
from gradx.core.types import MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate


def _momentum(momentum: ScalarOrSchedule | None, nesterov: bool, dtype: Any = None) -> list[Stage]:
    return [] if momentum is None else [rules.trace(named("momentum", momentum), nesterov, dtype)]


def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> Stage:
    """Gradient descent (Robbins and Monro, 1951), with momentum if that is given (Polyak, 1964).

        v ← momentum · v + g
        θ ← θ − learning_rate · v

    Without momentum, v is g. The rate multiplies the momentum, as in PyTorch, so a change of rate acts at
    once.

    Start from a rate of 0.1, or 0.01 with momentum. It keeps 0 bytes a parameter, or 4 with momentum.

    Args:
        learning_rate: The step for a gradient of 1. Too high a rate diverges, so search by factors of 3.
        momentum: How much of the velocity survives a step. At the usual 0.9, steady gradients go 10 times as
            far.
        nesterov: Whether to step by g + momentum · v, which damps overshoot. It needs a `momentum` to act.
        accumulator_dtype: The type that stores the momentum. `jnp.bfloat16` halves it, but rounds each step.
    """
    return chain(*_momentum(momentum, nesterov, accumulator_dtype), rate(learning_rate))


def adagrad(
    learning_rate: ScalarOrSchedule, initial_accumulator_value: float = 0.1, eps: ScalarOrSchedule = 1e-7
) -> Stage:
    """Adagrad: rarely seen features get long steps, but every step shrinks for good (Duchi et al., 2011).

        s ← s + g²
        θ ← θ − learning_rate · g / √(s + eps)

    Start from a rate of 0.1. It keeps 4 bytes a parameter.

    Args:
        learning_rate: The farthest that an entry can move in a step. Steady steps fall as 1 / √k from there.
        initial_accumulator_value: Where the sum of squares starts. A larger value softens the first steps.
        eps: Guards the root where the sum is near zero, so it matters only if the sum starts there.
    """
    return chain(rules.scale_by_rss(initial_accumulator_value, eps), rate(learning_rate))


def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Stage:
    """RMSProp: divide each step by the recent size of its gradient (Tieleman and Hinton, 2012).

        nu ← decay · nu + (1 − decay) · g²
        θ  ← θ − learning_rate · g / √(nu + eps)

    Start from a rate of 1e-3. It keeps 4 bytes a parameter, and 4 more each for centring and momentum.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        decay: How much of `nu` survives a step. It remembers about 1 / (1 − decay) steps.
        eps: Keeps the step short where gradients have been near zero.
        initial_scale: Where `nu` starts. From 0 the first steps are longer than later ones; 1 damps them.
        eps_in_sqrt: Whether `eps` goes inside the root. If false it is added to the root, as in PyTorch.
        centered: Whether to use the gradient's variance for `nu`, which lengthens steps where it is steady.
        momentum: The decay of a velocity that sums the steps, after the rate. At 0.9 they go 10 times as far.
        nesterov: Whether to apply `momentum` once more before stepping, which damps overshoot.
        bias_correction: Whether to divide the averages by 1 − decayᵏ at step k, to undo their start at 0.
    """
    rule = rules.scale_by_stddev if centered else rules.scale_by_rms
    scaling = rule(decay, eps, initial_scale, eps_in_sqrt, bias_correction)
    return chain(scaling, rate(learning_rate), *_momentum(momentum, nesterov))


def adadelta(
    learning_rate: ScalarOrSchedule | None = None,
    rho: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
) -> Stage:
    """Adadelta, which sizes each step from the steps before it (Zeiler, 2012).

        s ← rho · s + (1 − rho) · g²
        d = g · √(r + eps) / √(s + eps)
        r ← rho · r + (1 − rho) · d²
        θ ← θ − learning_rate · d

    Start from a rate of 1, the default. It keeps 8 bytes a parameter.

    Args:
        learning_rate: A multiplier on the method's own step. `None` means 1, as in the paper.
        rho: How much of both averages survives a step. They remember about 1 / (1 − rho) steps.
        eps: Sets the first steps, which are a few times √eps long. Raise it if the start is slow.
        weight_decay: The strength of an L2 penalty: this times the param joins the gradient before all else.
        weight_decay_mask: The leaves to decay, by default all: path globs, a tree of bools, or a function
            from the params to one.
    """
    step = rate(1.0 if learning_rate is None else learning_rate)
    return chain(decayed(weight_decay, weight_decay_mask), rules.scale_by_adadelta(rho, eps), step)


def adam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Stage:
    """Adam: steps of about `learning_rate` or less, whatever the gradient's scale (Kingma and Ba, 2015).

        mu ← b1 · mu + (1 − b1) · g
        nu ← b2 · nu + (1 − b2) · g²
        θ  ← θ − learning_rate · m / (√(v + eps_root) + eps)

    At step k, m = mu / (1 − b1ᵏ) and v = nu / (1 − b2ᵏ).

    Start from a rate of 1e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `nu` survives a step. Lower it, say to 0.95, if the loss spikes.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        nesterov: Whether to step by a forecast of the next `mu`, as `nadam` does, which reacts sooner.
    """
    return chain(rules.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov), rate(learning_rate))


def adamw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn = None,
    *,
    nesterov: bool = False,
) -> Stage:
    """AdamW: `adam` with weight decay that bypasses the averages (Loshchilov and Hutter, 2019).

        mu ← b1 · mu + (1 − b1) · g
        nu ← b2 · nu + (1 − b2) · g²
        θ  ← θ − learning_rate · (m / (√(v + eps_root) + eps) + weight_decay · θ)

    At step k, m = mu / (1 − b1ᵏ) and v = nu / (1 − b2ᵏ).

    Start from a rate of 1e-3, or 3e-4 for a large transformer. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `nu` survives a step. Lower it, say to 0.95, if the loss spikes.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away. Try 0.01 to 0.1.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params
            to one. Biases and the scales of norms are usually left out.
        nesterov: Whether to step by a forecast of the next `mu`, as `nadam` does, which reacts sooner.
    """
    direction = rules.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return chain(direction, decayed(weight_decay, mask), rate(learning_rate))


def nadam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
) -> Stage:
    """Nadam: `adam` with Nesterov momentum, which reacts sooner when the gradient turns (Dozat, 2016).

        mu ← b1 · mu + (1 − b1) · g
        nu ← b2 · nu + (1 − b2) · g²
        θ  ← θ − learning_rate · m / (√(v + eps_root) + eps)

    At step k, m = b1 · mu / (1 − b1ᵏ⁺¹) + (1 − b1) · g / (1 − b1ᵏ) and v = nu / (1 − b2ᵏ).

    Start from a rate of 1e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `nu` survives a step. Lower it, say to 0.95, if the loss spikes.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        nesterov: Set it to false to get `adam`, as when comparing the two.
    """
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


def nadamw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn = None,
    *,
    nesterov: bool = True,
) -> Stage:
    """`nadam` (Dozat, 2016) with the weight decay of `adamw` (Loshchilov and Hutter, 2019).

        mu ← b1 · mu + (1 − b1) · g
        nu ← b2 · nu + (1 − b2) · g²
        θ  ← θ − learning_rate · (m / (√(v + eps_root) + eps) + weight_decay · θ)

    At step k, m = b1 · mu / (1 − b1ᵏ⁺¹) + (1 − b1) · g / (1 − b1ᵏ) and v = nu / (1 − b2ᵏ).

    Start from a rate of 1e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `nu` survives a step. Lower it, say to 0.95, if the loss spikes.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away. Try 0.01 to 0.1.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params
            to one. Biases and the scales of norms are usually left out.
        nesterov: Set it to false to get `adamw`, as when comparing the two.
    """
    return adamw(learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov)
