"""Turning a module's hyperparameters into the scalars that one step computes with."""

from typing import Any

import jax.numpy as jnp

from gradx.core import precision
from gradx.core.module import Module, Spec
from gradx.core.numerics import Decay, gathered_mass
from gradx.core.types import Array


def resolve(module: Module, count: Any, dtype: Any) -> Any:
    """A copy of `module` whose hyperparameters are scalars of `dtype`, or `Decay`s, at step `count`."""
    current, steps = module.at(count), jnp.asarray(count, dtype) + 1
    values = {}
    for field, spec in module.specs.items():
        if (value := getattr(current, field)) is None:
            continue
        if not isinstance(value, Decay) and jnp.ndim(value):
            raise ValueError(
                f"{module.title}: {module.public_name(field)} has shape {jnp.shape(value)}, but a step needs a "
                "scalar. Use jax.vmap over the optimizer to run many values, or partition for one per group."
            )
        values[field] = _decay(value, spec, steps) if spec.is_decay else precision.cast(value, dtype)
    return current.unchecked(**values)


def _decay(given: Any, spec: Spec, steps: Array) -> Decay:
    # For a Python float the subtraction is in float64, which keeps every digit of a decay near 1.
    value, rest = (
        precision.cast(x, steps.dtype)
        for x in (given[:2] if isinstance(given, Decay) else (given, 1 - given))
    )
    if spec.within.endswith(")") and not isinstance(given, float):
        # A decay just below 1 may have been rounded up to it, which would make the mass 0.
        rest = jnp.where(rest == 0, jnp.finfo(steps.dtype).epsneg / 2, rest)
    return Decay(value, rest, gathered_mass(value, rest, steps))
