"""Optimizers that size the step of each leaf from norms, and those that keep little state."""

from typing import Any

import jax.numpy as jnp

from gradx import rules
from gradx.core import Stage, chain, named
from gradx.core.types import MaskOrFn, ScalarOrSchedule
from gradx.optimizers.pieces import decayed, rate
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
    """LARS: momentum SGD under `scale_by_trust_ratio`, for very large batches (You et al., 2017)."""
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
    """LAMB: AdamW in which each leaf moves by `learning_rate` times its own norm (You et al., 2020)."""
    direction = rules.scale_by_adam(b1, b2, eps, eps_root)
    trust = rules.scale_by_trust_ratio(eps=named("trust_eps", 0.0))
    return chain(direction, decayed(weight_decay, mask), trust, rate(learning_rate))


def fromage(learning_rate: ScalarOrSchedule, min_norm: ScalarOrSchedule = 1e-6) -> Stage:
    """Fromage: each leaf turns by about `learning_rate` radians per step (Bernstein et al., 2020)."""
    return chain(rules.scale_by_trust_ratio(min_norm), scale_by_fromage_rate(learning_rate))


def novograd(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.25,
    eps: ScalarOrSchedule = 1e-6,
    eps_root: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
) -> Stage:
    """NovoGrad, with one second moment for each leaf: see `scale_by_novograd`."""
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
    """Adafactor, which keeps almost no state for large matrices: see `scale_by_factored_rms`.

    Each leaf's update is clipped to the root mean square `clipping_threshold`, and is relative to the leaf's own
    if `multiply_by_parameter_scale`. `weight_decay_rate` is not multiplied by the learning rate.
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
    """SM3, which is Adagrad with one accumulator for each row and column: see `scale_by_sm3`."""
    return chain(rules.scale_by_sm3(named("momentum", momentum), eps=eps), rate(learning_rate))
