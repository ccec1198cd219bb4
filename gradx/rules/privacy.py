"""The private mean of per-example gradients, and the way by which they reach it unseen."""

import dataclasses
import functools
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import precision
from gradx.core.context import Context, each
from gradx.core.layout import Layout
from gradx.core.module import child, hyper
from gradx.core.pipeline import Step
from gradx.core.roles import Role
from gradx.core.sharding import varying
from gradx.core.stage import Stage
from gradx.core.traits import ISOTROPIC
from gradx.core.types import Array, Hyper, Leaves, Params, Updates
from gradx.rules.noise import given_key, key_data, perturbed
from gradx.rules.per_example import HOW_TO_TAKE, clipped_sums, count_examples

_KEYWORD = "per_example_grads"
_NAME = "differentially_private_aggregate"


def _begins_with_it(tx: Step) -> bool:
    """Whether the aggregate comes first in `tx`, and gets every leaf that is not held still."""
    stage, masks, _ = tx.pipeline.parts[0]
    held = [part.masks for part in tx.pipeline.parts if part.stage.role() is Role.HOLDS_STILL]
    if any((*masks[:depth], ~mask) not in held for depth, mask in enumerate(masks)):
        return False
    # `inject_hyperparams` and a member of a `named_chain` only pass the gradients on.
    return _KEYWORD in stage.keywords or any(
        (stage.traits.found_by_position or (inner.label is not None and not inner.confine))
        and _begins_with_it(inner.stage)
        for inner in stage.nested(None)
    )


def _checked(examples: Updates, params: Params | None) -> Updates:
    """`examples`, with `None` for the leaves that cannot move."""
    given = Layout(examples)
    layout = given if params is None else Layout(params)
    leaves = layout.align(examples, f"{_NAME}: the tree of gradients")
    for index, (leaf, param) in enumerate(zip(leaves, layout.leaves, strict=True)):
        if leaf is None or not precision.is_float(param) or precision.dtype_of(leaf) == jax.dtypes.float0:
            leaves[index] = None
        elif params is not None and (not jnp.ndim(leaf) or jnp.shape(leaf)[1:] != jnp.shape(param)):
            raise ValueError(
                f"{_NAME} needs a gradient for each example, but the one at {layout.name(index)} has shape "
                f"{jnp.shape(leaf)}, and its parameter has shape {jnp.shape(param)}. {HOW_TO_TAKE}"
            )
    if (present := [leaf for leaf in leaves if leaf is not None]) and not count_examples(_NAME, present):
        raise ValueError(f"{_NAME} got no examples. Pad each batch to one size, with gradients of zero.")
    return layout.tree(leaves) if params is None else layout.bare(leaves)


@functools.partial(jax.jit, keep_unused=True)  # Which keeps the zeros on the examples' devices.
def _blank(examples: Updates) -> Updates:
    return jax.tree.map(lambda leaf: jnp.zeros_like(jnp.sum(leaf, 0)), examples)


class DifferentiallyPrivateAggregateState(NamedTuple):
    rng_key: Any


class differentially_private_aggregate(Stage):
    """Clip each example's gradient, add Gaussian noise to their sum, and divide by their number (Abadi et al., 2016).

    `update` takes gradients with the examples along a first axis, in the place of `grads` or as
    `per_example_grads=`. An example whose norm is NaN or infinite counts as zero. For a Poisson sample that is padded
    with zeros, pass `expected_batch_size=`, which then divides the sum. Nothing here counts the privacy that is spent.

    Args:
        l2_norm_clip: The largest norm that one example may contribute.
        noise_multiplier: The deviation of the noise in each entry of the sum, as a multiple of `l2_norm_clip`.
        key: A JAX key or an integer seed. Whoever knows it can remove the noise, so leave it out except in
            tests: `init` then draws one from the operating system.
        seed: Another name for an integer `key`. Pass only one of the two.
    """

    l2_norm_clip: Hyper = hyper()
    noise_multiplier: Hyper = hyper()
    key: Any = child(default=None)
    _: dataclasses.KW_ONLY
    seed: int | None = dataclasses.field(default=None, repr=False)

    keywords = (_KEYWORD, "expected_batch_size")
    traits = ISOTROPIC

    def validate(self) -> None:
        self.assign(key=given_key(self.title, self.key, self.seed), seed=None)

    def start(self, ctx: Context) -> DifferentiallyPrivateAggregateState:
        return DifferentiallyPrivateAggregateState(_secret_key() if self.key is None else key_data(self.key))

    def admit(
        self, whole: Step, updates: Updates, params: Params, extra: dict[str, Any]
    ) -> tuple[Updates, dict[str, Any]]:
        """What the `update` of `whole` goes on with: zeros for `updates`, and the examples as an extra keyword."""
        takers = sum(_KEYWORD in stage.keywords for stage in whole.pipeline.descendants())
        if takers > 1 or not _begins_with_it(whole):
            raise TypeError(
                f"{_NAME} must come once, first and for every leaf that is trained, or another stage would see "
                f"the gradients before they are private. Write chain({_NAME}(...), tx), with any wrappers, "
                "masks and groups inside tx."
            )
        examples = _checked(extra.get(_KEYWORD, updates), params)
        return _blank(examples), extra | {_KEYWORD: examples}

    def step(
        self, updates: Leaves, slots: DifferentiallyPrivateAggregateState, ctx: Context
    ) -> tuple[Leaves, DifferentiallyPrivateAggregateState]:
        examples = ctx.layout.align(ctx.keyword(_KEYWORD, self.title), self.title)
        leaves = [leaf for leaf, update in zip(examples, updates, strict=True) if update is not None]
        key, *keys = jax.random.split(slots.rng_key, len(leaves) + 1)
        if not leaves:
            return updates, DifferentiallyPrivateAggregateState(key)
        if shared := frozenset().union(*map(varying, leaves)) - varying(key):
            raise ValueError(
                f"{_NAME}: inside shard_map, each device along {sorted(map(str, shared))} would clip its own part "
                "and add the same noise. Call update under jit with a sharded batch, where it sees whole arrays."
            )
        rule = self.resolved(ctx.count, ctx.dtype)
        deviation = rule.l2_norm_clip * rule.noise_multiplier
        parts = zip(clipped_sums([leaves], [rule.l2_norm_clip])[0][0], keys, strict=True)

        count = ctx.extra.get("expected_batch_size", len(leaves[0]))

        def private_mean(update: Array) -> Array:
            total, key = next(parts)
            # JAX's complex noise has half of the variance in each part, and each needs all of it.
            size = deviation * 2**0.5 if jnp.iscomplexobj(update) else deviation
            return perturbed(total.astype(update.dtype), key, size) / count

        return each(private_mean, updates), DifferentiallyPrivateAggregateState(key)


def _secret_key() -> Array:
    if jax.process_count() > 1:
        raise ValueError(
            f"{_NAME}: each process would draw a key of its own, and their params would drift apart. "
            "Pass all of them one secret key."
        )
    like = jax.eval_shape(lambda: key_data(0))
    return jnp.asarray(np.frombuffer(os.urandom(4 * like.size), np.uint32))
