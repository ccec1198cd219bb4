"""Dividing an optimizer's state among devices, and describing a state without making it."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradx.core.context import overlay
from gradx.core.foreign import as_stage
from gradx.core.module import child
from gradx.core.pair import GradientTransformation
from gradx.core.pipeline import Part
from gradx.core.ranges import check_choice
from gradx.core.sharding import automatic, placed_as
from gradx.core.stage import Stage
from gradx.core.traits import Traits
from gradx.core.types import ArrayTree, OptState, Params, Updates


class shard_state(Stage):
    """Divide `tx`'s state and work along one axis of a mesh, while the params stay replicated, as in ZeRO-1.

    Each slot is split along its longest axis that divides evenly, or is replicated if none does. Matrix
    methods give each device some of the matrices. The state's structure is `tx`'s own, so checkpoints pass
    between the two. It must be the outermost transformation.

    Args:
        tx: The whole optimizer, with any clipping and wrappers inside it.
        mesh: The devices that the training step runs on.
        axis_name: The mesh axis to divide along, usually the one that splits the batch.
    """

    tx: Stage = child()
    mesh: Mesh
    axis_name: str

    traits = Traits(outermost=True)

    def validate(self) -> None:
        check_choice(self.axis_name, self.mesh.axis_names, "shard_state: axis_name")
        self.assign(tx=as_stage(self.tx))

    def parts(self) -> Iterator[Part]:
        return self.tx.parts()

    def _spec(self, leaf: Any) -> PartitionSpec:
        shape, ways = jnp.shape(leaf), self.mesh.shape[self.axis_name]
        axes = [axis for axis, length in enumerate(shape) if length and length % ways == 0]
        return (
            PartitionSpec(*[None] * max(axes, key=shape.__getitem__), self.axis_name)
            if axes
            else PartitionSpec()
        )

    def _shardings(self, tree: ArrayTree, mesh: Any, split: bool = True) -> ArrayTree:
        return jax.tree.map(
            lambda leaf: NamedSharding(mesh, self._spec(leaf) if split else PartitionSpec()), tree
        )

    def init(self, params: Params, *, whole_optimizer: bool = True) -> OptState:
        def make(arrays: list[Any]) -> OptState:
            state = self.tx.init(merge(arrays), whole_optimizer=whole_optimizer)
            return placed_as(state, self._shardings(state, self.mesh), self.mesh)

        arrays, merge = _set_aside_non_arrays(params)
        # Compiled, so that no device ever holds the whole state.
        return jax.jit(make, keep_unused=True)(arrays)

    def update(
        self, updates: Updates, state: OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, OptState]:
        explicit, mesh = self.mesh.explicit_axes, automatic(self.mesh)
        arrays, merge = _set_aside_non_arrays((self.tx.as_argument(), updates, state, params, extra))

        def placed(tree: ArrayTree, split: bool = True) -> ArrayTree:
            def place(leaf: Any) -> Any:
                if not isinstance(leaf, jax.Array):
                    return leaf
                return jax.lax.with_sharding_constraint(leaf, self._shardings(leaf, mesh, split))

            return jax.tree.map(place, tree)

        def step(arrays: list[Any]) -> tuple[Updates, OptState]:
            tx, grads, state, params, extra = merge(arrays)
            matrices = NamedSharding(mesh, PartitionSpec(self.axis_name))
            updates, state = tx._update(placed(grads), state, placed(params), extra, matrices)
            return placed(placed(updates), split=False), placed(state)

        if not explicit:
            return step(arrays)
        # Slots are split along different axes, which explicit mode would refuse to combine.
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            specs = PartitionSpec(), jax.tree.map(self._spec, state)
            return jax.sharding.auto_axes(step, axes=explicit, out_sharding=specs)(arrays)


def _set_aside_non_arrays(tree: ArrayTree) -> tuple[list[Any], Any]:
    """The array leaves of `tree`, and a function that puts such a list back among the other leaves."""
    leaves, structure = jax.tree.flatten(tree)

    def merge(arrays: list[Any]) -> ArrayTree:
        return jax.tree.unflatten(structure, overlay(arrays, leaves))

    return [leaf if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) else None for leaf in leaves], merge


def abstract_state(tx: GradientTransformation, params: Params) -> OptState:
    """The shapes, types and shardings of `tx.init(params)`, without allocating it: a target for restoring.

    Args:
        tx: The optimizer, with the same stateful stages as the one that was saved.
        params: A tree of arrays, or of `jax.ShapeDtypeStruct`s with shardings.
    """
    arrays, merge = _set_aside_non_arrays(params)
    lowered = jax.jit(lambda arrays: tx.init(merge(arrays)), keep_unused=True).lower(arrays)
    return jax.tree.map(
        lambda info, sharding: jax.ShapeDtypeStruct(info.shape, info.dtype, sharding=sharding),
        lowered.out_info,
        lowered.compile().output_shardings,
    )
