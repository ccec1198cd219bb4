"""Ways to combine the results of microbatches."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core import precision
from gradx.core.types import Array


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """Your own way to combine the results of microbatches. Each function gets a whole subtree.

    Attributes:
        init: From the shapes and types of one result to the first carry.
        update: From the carry, a result and its index to the next carry.
        finalize: From the last carry to the answer.
        aggregate: For `micro_vmap`, from the stacked outputs of a microbatch's examples to its result.
    """

    init: Callable[[Any], Any]
    update: Callable[[Any, Any, Any], Any]
    finalize: Callable[[Any], Any]
    aggregate: Callable[[Any], Any]


class AccumulationType(enum.Enum):
    """The usual ways to combine the results of microbatches. Sums of 16-bit floats are rounded only at the end.

    Attributes:
        MEAN: The sum, divided by the number of all microbatches.
        SUM: The sum. That of booleans is their count.
        RUNNING_MEAN: The mean of the microbatches that ran, which `num_real_microbatches` may make fewer.
        CONCAT: The results joined along their first axis, in the order of the batch.
    """

    MEAN = enum.auto()
    SUM = enum.auto()
    RUNNING_MEAN = enum.auto()
    CONCAT = enum.auto()


def for_outputs(choices: Any, outputs: Any, count: int, real: Any, per_example: bool) -> Accumulator:
    """One accumulator for a tree like `outputs`, which has `choices` as a prefix.

    `real` of `count` microbatches run. If `per_example`, the outputs have a first axis of examples to aggregate.
    """

    def for_subtree(choice: Any, subtree: Any) -> Any:
        if isinstance(choice, Accumulator):
            return choice
        if not isinstance(choice, AccumulationType):
            raise TypeError(f"accumulator must hold Accumulators or AccumulationTypes, but holds {choice!r}.")
        if choice is AccumulationType.CONCAT:
            return jax.tree.map(lambda _: _joining(count), subtree)
        divisor = {AccumulationType.MEAN: count, AccumulationType.RUNNING_MEAN: real}.get(choice)
        return jax.tree.map(lambda leaf: _adding(leaf.dtype, divisor), subtree)

    try:
        tree = jax.tree.map(for_subtree, choices, outputs)
    except ValueError as error:
        raise ValueError(
            f"accumulator must be one choice, or a prefix of the function's outputs. {error}"
        ) from None
    return Accumulator(
        init=lambda shapes: jax.tree.map(lambda one, x: one.init(x), tree, shapes),
        update=lambda carry, new, i: jax.tree.map(lambda one, *pair: one.update(*pair, i), tree, carry, new),
        finalize=lambda carry: jax.tree.map(lambda one, x: one.finalize(x), tree, carry),
        aggregate=lambda new: (
            jax.tree.map(lambda one, x: one.aggregate(x), tree, new) if per_example else new
        ),
    )


def _adding(dtype: Any, divisor: Any) -> Accumulator:
    """A sum, or with a `divisor` a mean."""
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    if divisor is not None and not is_float:
        raise TypeError(f"MEAN and RUNNING_MEAN need floats, but an output is {dtype}. Cast it, or use SUM.")

    def wide(x: Array) -> Array:
        return precision.widen(x) if is_float else jnp.sum(x[None], 0)  # Narrow integers widen as in any sum.

    def finalize(total: Array) -> Array:
        if divisor is not None:
            total = total / jnp.maximum(divisor, 1).astype(total.dtype)
        return total.astype(dtype) if is_float else total

    return Accumulator(
        init=lambda like: wide(jnp.zeros_like(like)),
        update=lambda total, new, _: total + wide(new),
        finalize=finalize,
        aggregate=lambda rows: (jnp.sum if divisor is None else jnp.mean)(wide(rows), 0),
    )


def _joining(count: int) -> Accumulator:
    """Row j of result i becomes row `j * count + i`, which is where its example came from."""

    def init(like: Any) -> Array:
        zeros = jnp.atleast_1d(jnp.zeros_like(like))[:, None]
        return jnp.broadcast_to(zeros, (len(zeros), count, *zeros.shape[2:]))

    return Accumulator(
        init=init,
        update=lambda rows, new, i: jax.lax.dynamic_update_index_in_dim(rows, jnp.atleast_1d(new), i, 1),
        finalize=lambda rows: jax.lax.collapse(rows, 0, 2),
        aggregate=lambda rows: rows,
    )
