"""How much memory a trial needs."""

import math
from typing import Any, NamedTuple

from gradx.core.xla import OWN_VMAP_RULE
from gradx.drivers.jaxprs import equations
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
