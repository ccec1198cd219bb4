"""Mapping a function, or its gradient, over the examples of a batch, one microbatch at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from gradx.core.ranges import check_choice, check_size
from gradx.core.types import Array, ArrayTree
from gradx.microbatching.accumulators import AccumulationType, for_outputs
from gradx.microbatching.loop import Arguments, Function, accumulate, as_tuple, bound, call_with, gathered


class ExampleOutputs(NamedTuple):
    """What `micro_grad` returns beside the gradient, each with the examples along its first axis."""

    values: Any
    metrics: Any
    aux: Any


def micro_vmap(
    fun: Function,
    in_axes: int | Sequence[int | None] = 0,
    out_axes: Any = 0,
    *,
    microbatch_size: int | None = None,
    vmap_fn: Callable[..., Function] = jax.vmap,
    accumulator: Any = AccumulationType.CONCAT,
    num_real_microbatches: int | Array | None = None,
) -> Function:
    """`jax.vmap`, a microbatch at a time. It can reduce the outputs as it goes, so that they are never all stored.

    Args:
        fun: A function of one example. Arguments that it takes only by name are mapped along their first axis.
        in_axes: The axis to map over: one for all positional arguments, or an axis or `None` for each.
        out_axes: Where the outputs get their axis of examples. It must be 0.
        microbatch_size: How many examples to map at once, which must divide the batch. By default, all.
        vmap_fn: What to call in the place of `jax.vmap`, as `vmap_fn(fun, in_axes, 0)`.
        accumulator: How to combine the examples' outputs, as in `microbatch`. By default they are stacked.
        num_real_microbatches: Stops after this many microbatches, as in `microbatch`.
    """
    check_choice(out_axes, (0,), "micro_vmap: out_axes")
    over_examples = _mapper("micro_vmap", microbatch_size, accumulator, num_real_microbatches)

    @functools.wraps(fun, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        arguments, _ = bound(fun, args, kwargs)
        count = sum(isinstance(place, int) for place in arguments)
        axes = (in_axes,) * count if isinstance(in_axes, int) else tuple(in_axes)
        if len(axes) != count or not all(axis is None or isinstance(axis, int) for axis in axes):
            raise ValueError(
                f"micro_vmap: in_axes must have an axis or None for each of {count} arguments, but is {in_axes}."
            )
        return over_examples(vmap_fn(fun, axes, 0), arguments, axes)

    return mapped


def micro_grad(
    fun: Function,
    has_aux: bool = False,
    argnums: int | Sequence[int] = 0,
    *,
    batch_argnums: int | Sequence[int] = 1,
    keep_batch_dim: bool = True,
    microbatch_size: int | None = None,
    accumulator: Any = AccumulationType.SUM,
    transform_fn: Callable[[ArrayTree], ArrayTree] = lambda grad: grad,
    metrics_fn: Callable[[ArrayTree], ArrayTree] = lambda grad: None,
    num_real_microbatches: int | Array | None = None,
) -> Function:
    """Take each example's gradient, transform it, and combine the results, a microbatch at a time.

    Args:
        fun: A scalar loss. Arguments that it takes only by name are mapped along their first axis.
        has_aux: Whether it returns a pair of the loss and something else.
        argnums: The positions of the arguments to differentiate by.
        batch_argnums: The positions of those that hold the batch, along their first axis.
        keep_batch_dim: Whether `fun` gets each example as a batch of one, and not bare.
        microbatch_size: How many examples to take at once, which must divide the batch. By default, all.
        accumulator: How to combine the transformed gradients, as in `microbatch`.
        transform_fn: Applied to each example's gradient, to clip or to square it, say.
        metrics_fn: From each example's gradient, before that, to something small such as its norm.
        num_real_microbatches: Stops after this many microbatches, as in `microbatch`.

    Returns:
        A function with `fun`'s arguments. It returns the combined gradient, and a tuple with the fields `values`,
        `metrics` and `aux`, which have a row for each example.
    """
    choices = accumulator, AccumulationType.CONCAT
    over_examples = _mapper("micro_grad", microbatch_size, choices, num_real_microbatches)
    differentiated = argnums if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(fun, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        arguments, positions = bound(fun, args, kwargs)
        batch = {positions.get(place, place) for place in as_tuple(batch_argnums)}
        if missing := batch - arguments.keys():
            raise TypeError(
                f"micro_grad: batch_argnums has {missing.pop()!r}, but the call has only {list(arguments)}."
            )

        def of_one(*args: Any, **kwargs: Any) -> tuple[Any, ExampleOutputs]:
            own = gathered(*args, **kwargs)
            if keep_batch_dim:
                own |= {place: jax.tree.map(lambda leaf: leaf[None], own[place]) for place in batch}
            result, grad = call_with(jax.value_and_grad(fun, differentiated, has_aux=has_aux), own)
            value, aux = result if has_aux else (result, None)
            return transform_fn(grad), ExampleOutputs(value, metrics_fn(grad), aux)

        axes = tuple(0 if place in batch else None for place in arguments if isinstance(place, int))
        return over_examples(jax.vmap(of_one, axes), arguments, axes)

    return gradient


def _mapper(asker: str, size: int | None, choices: Any, real: Any) -> Function:
    """A function that runs a mapped function on its arguments, given the axes of the positional ones."""
    if size is not None:
        check_size(size, f"{asker}: microbatch_size")
    elif real is not None:
        raise ValueError(
            f"{asker}: num_real_microbatches counts microbatches, so it needs a microbatch_size."
        )

    def run(mapped: Function, arguments: Arguments, axes: tuple[int | None, ...]) -> Any:
        if size is None:
            outputs = call_with(mapped, arguments)
            combine = for_outputs(choices, outputs, 1, 1, per_example=True)
            result = combine.aggregate(outputs)
            return combine.finalize(combine.update(combine.init(jax.eval_shape(lambda: result)), result, 0))
        every = {place: axes[place] if isinstance(place, int) else 0 for place in arguments}
        batched = {place: axis for place, axis in every.items() if axis is not None}
        return accumulate(mapped, arguments, batched, size, choices, real, per_example=True)

    return run
