"""Where `fit` puts its arrays to be data-parallel on a mesh."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradx.core.sharding import automatic, placed_as
from gradx.drivers.contexts import ambient_mesh
from gradx.drivers.data import take_rows


@dataclass(frozen=True)
class Placement:
    """Each batch is split over `axes` and the compiler adds the gradients up."""

    mesh: Mesh
    axes: tuple[str, ...]

    @classmethod
    def of(cls, mesh: Any, batch_axis: str | None) -> "Placement":
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, but is a {type(mesh).__name__}.")
        if mesh.is_multi_process:
            raise ValueError("fit takes a mesh of this process's devices only, but mesh spans several.")
        if batch_axis is not None and batch_axis not in mesh.axis_names:
            raise ValueError(f"batch_axis is {batch_axis!r}, but the mesh's axes are {mesh.axis_names}.")
        axes = (batch_axis or mesh.axis_names[0],)
        if mesh == ambient_mesh():
            return cls(mesh, axes)
        return cls(automatic(mesh), axes)  # There, a loss that was written for one device runs unchanged.

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """JAX computes only on the mesh of `jax.set_mesh`, so `mesh` takes the place of another."""
        return jax.set_mesh(self.mesh) if ambient_mesh() else contextlib.nullcontext()

    def put(self, tree: Any) -> Any:
        """Replicates the leaves, except those that are already sharded over the mesh's devices."""
        return jax.device_put(tree, jax.tree.map(self._sharding_for, tree))

    def _sharding_for(self, leaf: Any) -> NamedSharding:
        current = getattr(leaf, "sharding", None)
        kept = isinstance(current, NamedSharding) and current.mesh.shape == self.mesh.shape
        return NamedSharding(self.mesh, current.spec if kept else PartitionSpec())  # type: ignore[union-attr]

    def _batch_shardings(self, batch: Any) -> Any:
        mesh, ways = self.mesh, math.prod(self.mesh.shape[axis] for axis in self.axes)

        def sharding(leaf: Any) -> NamedSharding:
            # A batch that does not divide, such as an epoch's last, is computed whole on every device.
            divides = leaf.ndim and leaf.shape[0] % ways == 0
            return NamedSharding(mesh, PartitionSpec(self.axes) if divides else PartitionSpec())

        return jax.tree.map(sharding, batch)

    def check_rows(self, name: str, rows: int) -> None:
        ways = math.prod(self.mesh.shape[axis] for axis in self.axes)
        if rows % ways:
            near = " or ".join(str(size) for size in (rows - rows % ways, rows - rows % ways + ways) if size)
            raise ValueError(
                f"{name} is {rows}, which does not divide among the {ways} devices of mesh axis "
                f"{self.axes[0]!r}. Use a multiple of {ways}, such as {near}."
            )

    def put_batch(self, batch: Any) -> Any:
        return jax.device_put(batch, self._batch_shardings(batch))

    def read_batch(self, arrays: Any, rows: Any) -> Any:
        """`take_rows` and `put_batch`, inside a compiled program."""
        batch = take_rows(arrays, rows)
        return placed_as(batch, self._batch_shardings(batch), self.mesh)
