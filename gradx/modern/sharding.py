"""Running arithmetic that reshapes, stacks or contracts sharded axes."""

from collections.abc import Callable
from typing import Any

import jax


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
