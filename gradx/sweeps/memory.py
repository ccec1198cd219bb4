"""How much memory a trial needs, and how much work its steps are."""

import math
from typing import Any, NamedTuple

from gradx.core.xla import OWN_VMAP_RULE
from gradx.drivers.tracing import equations, inner_programs
from gradx.sweeps.limits import host_memory

# The compiler fuses most results away. These it has to store.
_STORED = {"dot_general", "conv_general_dilated", "scan", "while", "sort", "fft"}
_LAPACK = {
    "cholesky",
    "eig",
    "eigh",
    "hessenberg",
    "lu",
    "qr",
    "schur",
    "svd",
    "triangular_solve",
    "tridiagonal",
}


class Footprint(NamedTuple):
    """What one trial takes: the bytes that each step goes through, those at its peak, and its `decompositions`."""

    hot: int
    peak: int
    lapack_work: int = 0
    lapack_batch_work: int = 0
    alone: bool = False
    """Whether it must not share a `vmap` with other trials."""
    products: int = 15
    """A step's `count_products`. The default is that of a small network, for where a step cannot be told apart."""


def decompositions(*jaxprs: Any) -> tuple[int, int]:
    """The work of the largest call of LAPACK, and of the largest on a batch, in the units of `core.lapack`."""
    calls = [
        (math.prod(shape[:-2]), max(shape[-2:]) ** 3)
        for jaxpr in jaxprs
        for equation in equations(jaxpr, "cpu", OWN_VMAP_RULE)  # `core.lapack` has made its own safe.
        if equation.primitive.name in _LAPACK
        for shape in (var.aval.shape for var in equation.invars if var.aval.ndim > 1)
    ]
    return max([0, *(n * work for n, work in calls)]), max([0, *(n * work for n, work in calls if n > 1)])


def intermediates(jaxpr: Any) -> tuple[int, int]:
    """The bytes of the intermediate results that a program must store, and of its largest."""
    stored = largest = 0
    for equation in equations(jaxpr, "cpu"):  # One form of each choice by platform is estimate enough.
        shaped = [var.aval for var in equation.outvars if hasattr(var.aval, "dtype")]
        sizes = [math.prod(aval.shape) * aval.dtype.itemsize for aval in shaped]
        stored += sum(sizes) * (equation.primitive.name in _STORED)
        largest = max([largest, *sizes])
    return stored, largest


def count_products(jaxpr: Any) -> int:
    """How many matrix products a program calls, which are the costliest kernels to start on a CPU.

    A turn of a `scan` costs about as much as two. A `while` counts as one turn.
    """
    count = 0
    for equation in jaxpr.eqns:
        count += equation.primitive.name in ("dot_general", "conv_general_dilated")
        inside = max((count_products(program) for _, program in inner_programs(equation)), default=0)
        count += equation.params["length"] * (inside + 2) if equation.primitive.name == "scan" else inside
    return count


def device_memory(device: Any) -> float:
    """The free memory of an accelerator."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if "bytes_limit" in stats else host_memory()


def require_memory(what: str, needed: float, remedy: str, limit: float | None = None) -> None:
    limit = host_memory() if limit is None else limit
    if needed > limit:
        raise MemoryError(
            f"{what} would need about {format_bytes(needed)} of memory, but the limit is "
            f"{format_bytes(limit)}. {remedy}"
        )


def format_bytes(count: float) -> str:
    power = min(5, int(math.log10(max(count, 1)) // 3))
    return f"{count / 1000**power:,.1f} {['bytes', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"
