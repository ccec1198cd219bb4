"""Differentially private gradient descent."""

from __future__ import annotations  # So that `help` shows the aliases by name.

from typing import Any

from gradx.core import Stage, chain
from gradx.core.types import ScalarOrSchedule
from gradx.optimizers.classic import sgd
from gradx.rules.privacy import differentially_private_aggregate


def dpsgd(
    learning_rate: ScalarOrSchedule,
    l2_norm_clip: ScalarOrSchedule,
    noise_multiplier: ScalarOrSchedule,
    key: Any = None,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    *,
    seed: int | None = None,
) -> Stage:
    """Gradient descent that hides each example's part in a step (Abadi et al., 2016).

        gᵢ ← gᵢ · min(1, l2_norm_clip / ‖gᵢ‖), for each of the n examples
        g  ← (Σ gᵢ + noise of deviation noise_multiplier · l2_norm_clip) / n

    `sgd` then steps on g. `update` takes gradients with the examples along a first axis, and one whose norm is NaN or
    infinite counts as zero. Nothing here counts the privacy that is spent.

    Start from a rate of 0.1, with large batches. It keeps 0 bytes a parameter, or 4 with momentum, and one random key.

    Args:
        learning_rate: The step for a gradient of 1. If most examples are clipped, tune it with `l2_norm_clip`.
        l2_norm_clip: The largest norm that one example may contribute. Try 1.
        noise_multiplier: The deviation of the noise in each entry of the sum, as a multiple of `l2_norm_clip`.
        key: A JAX key or an integer seed. Whoever knows it can remove the noise, so leave it out except in
            tests: `init` then draws one from the operating system.
        momentum: How much of the velocity survives a step, as in `sgd`.
        nesterov: Whether to step by g + momentum · v. It needs a `momentum` to act.
        seed: Another name for an integer `key`. Pass only one of the two.
    """
    aggregate = differentially_private_aggregate(l2_norm_clip, noise_multiplier, key, seed=seed)
    return chain(aggregate, sgd(learning_rate, momentum, nesterov))
