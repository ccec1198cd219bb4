"""Running arithmetic that reshapes, stacks or contracts sharded axes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec


def resharded(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """`function(*arguments)`, whose results are sharded as the arrays in `like` are.

    On a mesh with explicit axes, JAX refuses to guess how such steps are sharded. Here it is told to.
    """
    shardings = jax.tree.map(lambda array: jax.typeof(array).sharding, like)
    meshes = [sharding.mesh for sharding in jax.tree.leaves(shardings) if sharding.mesh.explicit_axes]
    if not meshes:
        return function(*arguments)
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
    with jax.sharding.use_abstract_mesh(meshes[0]):
        return jax.sharding.auto_axes(function, axes=meshes[0].explicit_axes, out_sharding=specs)(*arguments)


def known_sharding(array: jax.Array) -> Any:
    """How `array` is split over devices, or `None` if that is left to the compiler."""
    sharding = jax.typeof(array).sharding
    return None if sharding.mesh.auto_axes and sharding.mesh.size > 1 else sharding


def replicated(array: jax.Array, like: jax.Array) -> jax.Array:
    """`array`, whole on every device, if the compiler would otherwise be free to split it as it does `like`."""
    if known_sharding(like) is not None:
        return array
    return jax.lax.with_sharding_constraint(
        array, NamedSharding(jax.typeof(like).sharding.mesh, PartitionSpec())
    )


def divided(function: Callable[..., Any], sharding: NamedSharding, common: Any, batch: Any) -> Any:
    """`function(common, batch)`, with each device along the axis of `sharding` taking some of the batch.

    The result has the structure of `batch`. In both, 0-d leaves are the same for the whole batch.
    """
    length = len(jax.tree.leaves(batch)[0])
    padding = -length % sharding.mesh.shape[sharding.spec[0]]

    def padded(x: jax.Array) -> jax.Array:
        # With copies, since zeros would be singular factors.
        return jnp.pad(x, [(0, padding), *[(0, 0)] * (x.ndim - 1)], "edge") if x.ndim else x

    specs = jax.tree.map(lambda x: sharding.spec if x.ndim else PartitionSpec(), batch)
    mapped = jax.shard_map(
        function, mesh=sharding.mesh, in_specs=(PartitionSpec(), specs), out_specs=specs, check_vma=False
    )
    return jax.tree.map(lambda x: x[:length] if x.ndim else x, mapped(common, jax.tree.map(padded, batch)))
