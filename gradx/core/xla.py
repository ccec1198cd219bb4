"""Each trick that steers the compiler, and each choice by platform. None changes a result beyond rounding."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core.ranges import is_traced
from gradx.core.types import Array

forced_platform = jax.make_user_context(None)
"""Under `with forced_platform("gpu")`, every choice by platform is made as for that one, so that a CPU can test it."""

OWN_VMAP_RULE = "gradx_vmap_rule"
"""The named scope around gradx's own rules for `vmap`, which read nothing that could change and need no planning."""


def by_platform(*arguments: Any, cpu: Callable[..., Any], accelerator: Callable[..., Any]) -> Any:
    """One of two forms of a function, chosen when the program is compiled for a device. Both are traced."""
    known, leaves = forced_platform.value, jax.tree.leaves(arguments)
    is_eager = leaves and all(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in leaves)
    if is_eager and not known:  # JAX's own choice would then be compiled at each call.
        known = next(iter(leaves[0].devices())).platform
    if known:
        return (cpu if known == "cpu" else accelerator)(*arguments)
    return jax.lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def platform_of(device: Any) -> str:
    """For a driver, which knows its devices before it compiles."""
    return forced_platform.value or device.platform


def quick_compilation(device: Any) -> dict[str, Any] | None:
    """Options for a program that runs too briefly to repay LLVM's optimisation. See `drivers.compiling` for when."""
    return {"xla_backend_optimization_level": 0} if device.platform == "cpu" else None


def light_optimisation(device: Any, has_inner_loop: bool = False) -> dict[str, Any] | None:
    """Options under which a CPU compiles a training loop sooner, and runs it no slower. `XLA_FLAGS` overrules each."""
    if device.platform != "cpu":
        return None
    options: dict[str, Any] = {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512}
    # Scheduled for concurrency, an RNN's step can take half as long again. A later XLA may not know the option.
    if has_inner_loop and jax.__version_info__ < (0, 13):
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


FEWER_CPU_PASSES = (
    {"xla_cpu_use_fusion_emitters": False, "xla_llvm_disable_expensive_passes": True}
    if jax.__version_info__ < (0, 11)
    else {}
)
"""Options that compile many small kernels sooner, and cost them little speed."""


def cond(go: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`lax.cond`, unless `go` is known. Called eagerly, that would compile both branches at every step."""
    return jax.lax.cond(go, if_true, if_false) if is_traced(go) else (if_true if go else if_false)()


def opaque(x: Array) -> Array:
    """`x`, hidden from algebra. For a constant x, XLA would turn (x * s)**2 into x**2 * s**2, and undo a scaling."""
    return jax.lax.optimization_barrier(x)


def unfused(function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)`, as a kernel of its own. Before jax 0.11.1, a CPU fuses through a barrier, but not a `cond`."""
    if jax.__version_info__ >= (0, 11, 1):
        return opaque(function(opaque(x)))
    return jax.lax.cond(opaque(jnp.ones((), bool)), function, lambda x: jnp.zeros_like(function(x)), x)


def recomputed(result: Any, function: Callable[[Any], Any], inputs: Any) -> Any:
    """`result`, which is `function(inputs)`, for a second kernel to read. An accelerator would write it out for that.

    So there it is computed again, from inputs that XLA cannot tell are the same.
    """
    return by_platform(cpu=lambda: result, accelerator=lambda: function(jax.tree.map(opaque, inputs)))


def add_up(parts: Iterable[Any]) -> Array:
    """The sum of one small array for each leaf, or `None` for one that is out of play.

    XLA would repeat a chain of additions inside every kernel that reads the result, which takes a time quadratic
    in the number of leaves to compile. It computes a reduction once, if a barrier keeps it from becoming such a chain.
    """
    parts = [part for part in parts if part is not None]
    return jnp.sum(opaque(jnp.stack(parts)), 0) if parts else jnp.zeros((), jnp.float32)


def after(x: Array, earlier: Array) -> Array:
    """`x`, computed only once the non-negative scalar `earlier` has been.

    The divisor is always 1. XLA would rewrite a scalar one, and so lose the order. An accelerator needs no order.
    """
    return by_platform(
        x, earlier, cpu=lambda x, first: x / jnp.where(first < 0, x, 1), accelerator=lambda x, _: x
    )


def once_summed(factor: Array, total: Array) -> Array:
    """The scalar `factor`, known only once the finite `total` is.

    A GPU copies a slot that one kernel sums and another overwrites, unless the second has to wait for the first. And
    a CPU's sums write a scalar out in full if it is a constant, or if leaves of one shape share it.
    """
    return factor + (total - total).astype(factor.dtype)


@functools.partial(jax.jit, static_argnums=3)
def piece(buffer: Any, starts: Any, zero: Any, shape: tuple[int, ...]) -> Any:
    """The part of a flat buffer at `starts[zero]`.

    XLA compiles a kernel for each constant offset, but one for all that it must read from a table.
    """
    start = jax.lax.dynamic_index_in_dim(starts, zero, keepdims=False, allow_negative_indices=False)
    return jax.lax.dynamic_slice_in_dim(
        buffer, start, math.prod(shape), allow_negative_indices=False
    ).reshape(shape)
