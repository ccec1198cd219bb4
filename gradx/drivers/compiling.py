"""How hard the compiler should work on a driver's program."""

from collections.abc import Callable
from typing import Any

import jax

from gradx.core import xla
from gradx.core.ranges import is_staged, is_traced
from gradx.drivers import cache
from gradx.drivers.leaves import size_in_bytes
from gradx.drivers.tracing import Traced, equations, trace

_SMALL_BYTES = 2**22


def briefly(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """`function`, compiled to run only a few times. On small arrays, optimising it would not pay."""
    arrays = [leaf for leaf in jax.tree.leaves(examples) if hasattr(leaf, "shape")]
    is_small = jax.default_backend() == "cpu" and size_in_bytes(arrays) < _SMALL_BYTES
    options = xla.quick_compilation(jax.local_devices()[0]) if is_small else None
    return cache.compiled(trace(function, *examples), compiler_options=options)


def for_solver(function: Traced, variables: int, is_default: bool, *inputs: Any) -> dict[str, Any] | None:
    """Options for one small problem on a CPU, where optimising a hundred kernels takes most of the first call."""
    if jax.default_backend() != "cpu" or is_traced(inputs) or is_staged():
        return None  # Only the outermost `jit` may have options.
    steps = list(equations(function.program.jaxpr))
    entries = max([0, *(getattr(v.aval, "size", 0) for step in steps for v in (*step.invars, *step.outvars))])
    options = dict(xla.FEWER_CPU_PASSES) if entries <= 8192 and variables <= 1000 else {}
    if entries <= 128 and variables <= 16 and is_default and not function.program.has_loop:
        options |= xla.quick_compilation(jax.local_devices()[0]) or {}
    return options
