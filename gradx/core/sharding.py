"""Keeping slots on their params' devices, and computing with leaves that are split among them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from gradx.core.types import Array, ArrayTree

AxisName: TypeAlias = Hashable | Sequence[Hashable] | None
Axes: TypeAlias = tuple[Hashable, ...]


def sharded_like(value: Any, param: Any) -> Any:
    """`value`, tied to `param` so that under `jit` the compiler gives it the same sharding."""
    traced_on_mesh = isinstance(param, jax.core.Tracer) and not jax.typeof(param).sharding.mesh.empty
    if not traced_on_mesh or getattr(value, "shape", None) != param.shape:
        return value
    return jnp.where(False, param.real.astype(value.dtype), value)


def on_mesh_of(params: ArrayTree, state: ArrayTree) -> ArrayTree:
    """`state`, with counters and other unplaced slots replicated over the params' mesh, as a step leaves them."""
    concrete = (
        x for x in jax.tree.leaves(params) if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    )
    mesh = next((x.sharding.mesh for x in concrete if isinstance(x.sharding, NamedSharding)), None)
    if mesh is None:
        return state

    def place(slot: Any) -> Any:
        placed = not isinstance(slot, jax.Array) or isinstance(slot, jax.core.Tracer) or slot.committed
        return slot if placed else jax.device_put(slot, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(place, state)


def axis_names(axis_name: AxisName) -> Axes:
    """None, one or several names of mapped axes, as a tuple."""
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def varying(x: Array) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which JAX knows `x` to differ."""
    return jax.typeof(x).manual_axis_type.varying


def split_axes(x: Array, names: Axes) -> Axes:
    """Those of `names` along which `x` is one shard of many. `pmap` cannot tell, so there it is all of them."""
    return tuple(
        name for name in names if name in varying(x) or name not in varying(jax.lax.axis_index(name))
    )


def share(x: Array, names: Axes) -> float:
    """The weight that makes a replicated `x` count once in a sum over `names`."""
    return 1 / jax.lax.axis_size(tuple(name for name in names if name not in split_axes(x, names)))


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


def gathered(array: jax.Array) -> jax.Array:
    """`array`, whole on every device, on either kind of axes."""
    return placed_like(replicated(array, array), None)


def placed_like(array: jax.Array, like: jax.Array | None) -> jax.Array:
    """`array`, split along explicit axes as `like` is, or along none."""
    mesh = jax.typeof(array).sharding.mesh
    spec = PartitionSpec() if like is None else jax.typeof(like).sharding.spec
    return jax.sharding.reshard(array, NamedSharding(mesh, spec)) if mesh.explicit_axes else array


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


def automatic(mesh: Mesh) -> Mesh:
    """`mesh`, with the compiler choosing how each result is sharded."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def placed_as(tree: ArrayTree, shardings: Any, mesh: Mesh) -> ArrayTree:
    """`tree` with these shardings, inside a compiled program, on either kind of axes."""
    return (jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint)(tree, shardings)
