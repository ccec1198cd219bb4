"""Keeping slots on their params' devices, and reducing over the shards of a leaf."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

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
