"""Dividing a batch into microbatches, and the loop over them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradx.core.ranges import check_range, check_size, is_traced
from gradx.core.types import Array, ArrayTree
from gradx.microbatching.accumulators import AccumulationType, for_outputs

Function: TypeAlias = Callable[..., Any]
Arguments: TypeAlias = dict[int | str, Any]
"""The arguments of one call, or something about each, by position or by name."""


def microbatch(
    fun: Function,
    argnums: int | Sequence[int],
    microbatch_size: int | None,
    accumulator: Any = AccumulationType.SUM,
    *,
    argnames: str | Sequence[str] = (),
    in_axes: int | Sequence[int] = 0,
    num_real_microbatches: int | Array | None = None,
) -> Function:
    """`fun`, evaluated on one microbatch after another in a compiled loop.

    Of n microbatches, number i has the rows i, i + n, i + 2n and so on, so a sharded batch stays where it is. To save
    memory, pass the gradient of a loss: the gradient of the loop would keep every microbatch's activations.

    Args:
        fun: Any function that JAX can trace.
        argnums: The positions of the arguments that hold the batch. Each may be a pytree.
        microbatch_size: The rows in each microbatch, which must divide the batch. `None` returns `fun` itself.
        accumulator: An `AccumulationType` or an `Accumulator`, or a tree of them that is a prefix of the outputs.
            For a mean loss or its gradient, choose `MEAN`.
        argnames: The names of further arguments that hold the batch.
        in_axes: The axis of the batch: one for all, or one for each of `argnums` and then of `argnames`.
        num_real_microbatches: Stops after this many, and may be traced. `CONCAT` leaves zeros for the rest.
    """
    if microbatch_size is None:
        return fun
    places = [*as_tuple(argnums), *as_tuple(argnames)]
    axes = [in_axes] * len(places) if isinstance(in_axes, int) else list(in_axes)
    if len(axes) != len(places):
        raise ValueError(f"microbatch: in_axes must have one axis for each of {places}, but is {in_axes}.")
    check_size(microbatch_size, "microbatch: microbatch_size")

    @functools.wraps(fun, updated=())
    def microbatched(*args: Any, **kwargs: Any) -> Any:
        arguments, positions = bound(fun, args, kwargs)
        batched = {positions.get(place, place): axis for place, axis in zip(places, axes, strict=True)}
        return accumulate(fun, arguments, batched, microbatch_size, accumulator, num_real_microbatches)

    return microbatched


def reshape_batch_axis(tree: ArrayTree, microbatch_size: int, axis: int = 0) -> ArrayTree:
    """Split each leaf's batch axis in two: the microbatches of `microbatch`, and then the rows of each.

    Args:
        tree: An array or a pytree of them.
        microbatch_size: The rows in each microbatch, which must divide the batch.
        axis: The axis of the batch. If it is sharded, so is that of the rows.
    """
    check_size(microbatch_size, "reshape_batch_axis: microbatch_size")

    def reshape(leaf: Array) -> Array:
        place = normalize_axis_index(axis, leaf.ndim, "the batch's axis")
        return _split(leaf, microbatch_size, place).swapaxes(place, place + 1)

    return jax.tree.map(reshape, tree)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, int | str) else tuple(value)


def bound(fun: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, Arguments]:
    """The arguments, by position wherever `fun` takes them so, and where to find each by its other key."""
    signature = inspect.signature(fun)
    call = signature.bind(*args, **kwargs)
    positions: Arguments = {index - len(call.args): index for index in range(len(call.args))}
    for index, (name, parameter) in enumerate(signature.parameters.items()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            positions |= {name: index} if index < len(call.args) else {index: name}
    return gathered(*call.args, **call.kwargs), positions


def gathered(*args: Any, **kwargs: Any) -> Arguments:
    return dict([*enumerate(args), *kwargs.items()])


def call_with(fun: Function, arguments: Arguments) -> Any:
    args = [value for place, value in arguments.items() if isinstance(place, int)]
    return fun(*args, **{place: value for place, value in arguments.items() if isinstance(place, str)})


def accumulate(
    fun: Function,
    arguments: Arguments,
    axes: Arguments,
    size: int,
    choices: Any,
    real: Any,
    per_example: bool = False,
) -> Any:
    """The combined results of `fun` on microbatches of the arguments that have `axes`."""
    count = _count(arguments, axes, size)
    if real is not None:
        check_range(real, f"[0, {count}]", "num_real_microbatches", whole=True)
    real = count if real is None else jnp.clip(real, 0, count) if is_traced(real) else int(real)

    @jax.jit  # So that finding the shapes and building the loop share one trace.
    def evaluate(index: Array) -> Any:
        def rows(leaf: Array, axis: int) -> Array:
            axis %= leaf.ndim
            parts = _split(jnp.asarray(leaf), size, axis)
            if not count:
                return jnp.sum(parts, axis + 1, parts.dtype)
            return jax.lax.dynamic_index_in_dim(parts, index, axis + 1, False, allow_negative_indices=False)

        taken = {
            place: jax.tree.map(functools.partial(rows, axis=axes[place]), arguments[place]) for place in axes
        }
        return call_with(fun, arguments | taken)

    zero = np.int32(0)
    shapes = evaluate.eval_shape(zero)
    combine = for_outputs(choices, shapes, count, real, per_example)
    carry = combine.init(jax.eval_shape(combine.aggregate, shapes) if per_example else shapes)

    def step(index: Array, carry: Any) -> Any:
        return combine.update(carry, combine.aggregate(evaluate(index)), index)

    if count:
        carry = jax.lax.fori_loop(
            zero, real.astype(jnp.int32) if is_traced(real) else np.int32(real), step, carry
        )
    return combine.finalize(carry)


def _count(arguments: Arguments, axes: Arguments, size: int) -> int:
    if missing := [place for place in axes if place not in arguments]:
        raise TypeError(
            f"Argument {missing[0]!r} is to hold the batch, but the call has only {list(arguments)}."
        )
    lengths = {
        jnp.shape(leaf)[normalize_axis_index(axis, jnp.ndim(leaf), f"the batch's axis in argument {place!r}")]
        for place, axis in axes.items()
        for leaf in jax.tree.leaves(arguments[place])
    }
    if len(lengths) != 1:
        raise ValueError(
            f"The arguments that hold the batch must have one length, but have {sorted(lengths)}."
        )
    return _quotient(lengths.pop(), size)


def _quotient(length: int, size: int) -> int:
    if length % size:
        raise ValueError(
            f"microbatch_size is {size}, which does not divide the batch of {length}. Pad the batch."
        )
    return length // size


def _split(leaf: Array, size: int, axis: int) -> Array:
    """The batch's axis as rows and then microbatches, which moves no data."""
    shape = (*leaf.shape[:axis], size, _quotient(leaf.shape[axis], size), *leaf.shape[axis + 1 :])
    sharding = jax.typeof(leaf).sharding
    if not any(sharding.spec):
        return leaf.reshape(shape)
    if size % (shards := leaf.shape[axis] // sharding.shard_shape(leaf.shape)[axis]):
        raise ValueError(f"microbatch_size is {size}, but must be a multiple of the batch's {shards} shards.")
    spec = jax.P(*sharding.spec[: axis + 1], None, *sharding.spec[axis + 1 :])
    return leaf.reshape(shape, out_sharding=sharding.update(spec=spec))
