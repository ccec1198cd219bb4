"""The compiled loop of `fit` and `sweep`.

With traced bounds, one program serves every stretch of a run. With fixed ones and no log, it has a gradient.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

_BLOCK = 16


def take_steps(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    log: Any,
    bounds: tuple[Any, Any],
    origin: Any = 0,
    stride: int = 1,
    in_blocks: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, record = step(carry, index)` between two steps, and returns the carry and the log.

    Each row of `log` gathers the mean of `stride` records, and its first row begins at step `origin`. Without a
    `log`, the bounds must be known, and the records come back stacked.

    An accelerator asks the host whether to go on after each turn of a loop, unless it knows the number of turns. So
    it should run `in_blocks` of a fixed length.
    """
    if log is None:
        return jax.lax.scan(step, carry, np.arange(*bounds, dtype=np.int32))

    def body(index: Array, loop: tuple[Any, Any]) -> tuple[Any, Any]:
        carry, record = step(loop[0], index)
        row: Any = {
            "index": jax.lax.div(index - origin, np.int32(stride)),
            "axis": 0,
            "allow_negative_indices": False,
        }

        def write(column: Array, value: Array) -> Array:
            value = value.astype(column.dtype)
            if stride > 1:
                value = jax.lax.dynamic_index_in_dim(column, keepdims=False, **row) + value / stride
            return jax.lax.dynamic_update_index_in_dim(column, value, **row)

        return carry, jax.tree.map(write, loop[1], record)

    def block(number: Array, loop: tuple[Any, Any]) -> tuple[Any, Any]:
        first = bounds[0] + number * _BLOCK
        return jax.lax.fori_loop(np.int32(0), np.int32(_BLOCK), lambda i, loop: body(first + i, loop), loop)

    (start, stop), loop = bounds, (carry, log)
    if in_blocks:
        blocks = (stop - start) // _BLOCK
        start, loop = start + blocks * _BLOCK, jax.lax.fori_loop(np.int32(0), blocks, block, loop)
    return jax.lax.fori_loop(start, stop, body, loop)
