"""How hard the compiler should work on a driver's program."""

from typing import Any

import jax.numpy as jnp

from gradx.core import xla
from gradx.drivers.jaxprs import equations
from gradx.drivers.tracing import Traced

# From a small MLP on an H100: what tuning its products takes, and what that saves for each step and byte of params.
_TUNING_SECONDS = 2.0
_SAVED_PER_STEP = 20e-6
_SAVED_PER_BYTE = 1e-12


def is_brief(device: Any, steps: float, param_bytes: float) -> bool:
    """Whether a GPU would spend longer on tuning than that saves. `param_bytes` counts all trials."""
    saved = steps * (_SAVED_PER_STEP + param_bytes * _SAVED_PER_BYTE)
    return xla.platform_of(device) == "gpu" and saved < _TUNING_SECONDS


def untuned(device: Any, traced: Traced) -> dict[str, Any] | None:
    """Options for a brief program, unless it cuts arrays of floats: untuned, cuBLAS has crashed on such a slice."""
    cuts = (
        var.aval.size > 1 and jnp.issubdtype(var.aval.dtype, jnp.inexact)
        for equation in equations(traced.program.jaxpr, "cuda")
        if equation.primitive.name in ("slice", "dynamic_slice", "split")
        for var in equation.outvars
    )
    return None if any(cuts) else xla.quick_compilation(device)
