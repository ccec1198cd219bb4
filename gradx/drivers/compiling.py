"""How hard the compiler should work on a driver's program."""

from typing import Any

import jax
import jax.numpy as jnp

from gradx.core import xla
from gradx.core.ranges import is_staged, is_traced
from gradx.drivers.jaxprs import equations
from gradx.drivers.leaves import size_in_bytes
from gradx.drivers.tracing import Traced

# From a small MLP on an H100: what tuning its products takes, and what that saves for each step and byte of params.
_TUNING_SECONDS = 2.0
_SAVED_PER_STEP = 20e-6
_SAVED_PER_BYTE = 1e-12
_SMALL_BYTES = 2**22


def is_brief(device: Any, steps: float, param_bytes: float) -> bool:
    """Whether a GPU would spend longer on tuning than that saves. `param_bytes` counts all trials."""
    saved = steps * (_SAVED_PER_STEP + param_bytes * _SAVED_PER_BYTE)
    return xla.platform_of(device) == "gpu" and saved < _TUNING_SECONDS


def briefly(arguments: Any) -> dict[str, Any] | None:
    """Options for a program that runs only a few times. On small arrays, optimising it would not pay."""
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if hasattr(leaf, "shape")]
    is_small = jax.default_backend() == "cpu" and size_in_bytes(arrays) < _SMALL_BYTES
    return xla.quick_compilation(jax.local_devices()[0]) if is_small else None


def untuned(device: Any, traced: Traced) -> dict[str, Any] | None:
    """Options for a brief program, unless it cuts arrays of floats: untuned, cuBLAS has crashed on such a slice."""
    cuts = (
        var.aval.size > 1 and jnp.issubdtype(var.aval.dtype, jnp.inexact)
        for equation in equations(traced.program.jaxpr, "cuda")
        if equation.primitive.name in ("slice", "dynamic_slice", "split")
        for var in equation.outvars
    )
    return None if any(cuts) else xla.quick_compilation(device)


def for_solver(function: Traced, variables: int, is_default: bool, *inputs: Any) -> dict[str, Any] | None:
    """Options for one small problem on a CPU, where optimising a hundred kernels takes most of the first call."""
    if jax.default_backend() != "cpu" or is_traced(inputs) or is_staged():
        return None  # Only the outermost `jit` may have options.
    steps = list(equations(function.program.jaxpr))
    entries = max([0, *(getattr(v.aval, "size", 0) for step in steps for v in (*step.invars, *step.outvars))])
    options = dict(xla.FEWER_CPU_PASSES) if entries <= 8192 and variables <= 1000 else {}
    loops = any(step.primitive.name in ("scan", "while") for step in steps)
    if entries <= 128 and variables <= 16 and is_default and not loops:
        options |= xla.quick_compilation(jax.local_devices()[0]) or {}
    return options
