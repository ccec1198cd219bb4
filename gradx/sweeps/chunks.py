"""Chunks: the rectangles of seeds by points that one compiled call trains together.

A chunk's shape never changes, so a short chunk is padded and nothing compiles twice.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from gradx.drivers import cache
from gradx.drivers.contexts import JaxSettings
from gradx.drivers.tracing import Traced


class Per(enum.Enum):
    """What an argument varies with. The value says whether it has a seed axis and a point axis."""

    TRIAL = (True, True)
    SEED = (True, False)
    POINT = (False, True)
    CHUNK = (False, False)


@dataclass(frozen=True)
class Chunk:
    seeds: int
    points_per_device: int
    devices: tuple[Any, ...]
    mesh: Mesh | None = None

    @property
    def points(self) -> int:
        return self.points_per_device * len(self.devices)

    def pad(self, points: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.resize(points, self.points), np.resize(seeds, self.seeds)

    def vectorize(
        self, fn: Callable[..., Any], takes: Sequence[Per], gives: Sequence[Per]
    ) -> Callable[..., Any]:
        """Turns a function of one trial into one of a device's part of the chunk, less its axes of length 1."""
        for axis, size in ((1, self.points_per_device), (0, self.seeds)):
            in_axes, out_axes = (
                tuple(0 if per.value[axis] else None for per in side) for side in (takes, gives)
            )
            fn = jax.vmap(fn, in_axes, out_axes, axis_size=size) if size > 1 else fn
        return fn

    def sharding(self, per: Per) -> jax.sharding.Sharding:
        if self.mesh is None:
            return make_single_device_sharding(self.devices[0])
        return NamedSharding(self.mesh, self._spec(per))

    def compile(
        self,
        name: str,
        fn: Callable[..., Any],
        static: tuple[Hashable, ...],
        traced: Traced,
        arguments: Sequence[tuple[Per, Any]],
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        """The program of a vectorized `fn(*static, traced, *arguments)`, whose results vary by trial.

        `arguments` has the shapes for one trial. Programs are kept by what they compute, in the drivers' cache.
        """
        takes, shapes = (
            (Per.CHUNK, *(per for per, _ in arguments)),
            [self._shapes(*pair) for pair in arguments],
        )
        constants = jax.device_put(traced.constants, self.sharding(Per.CHUNK))
        bare, settings = replace(traced, constants=[]), JaxSettings.current()

        def build() -> Callable[..., Any]:
            whole = self._with_unit_axes(
                lambda constants, *rest: fn(*static, replace(bare, constants=constants), *rest), takes
            )
            if self.mesh is not None and self.mesh.size == len(self.devices):
                specs: Any = {"in_specs": tuple(map(self._spec, takes)), "out_specs": self._spec(Per.TRIAL)}
                whole = jax.shard_map(whole, mesh=self.mesh, check_vma=False, **specs)
            whole.__name__ = name  # For profiles and logs.
            shardings: Any = {
                "in_shardings": tuple(map(self.sharding, takes)),
                "out_shardings": self.sharding(Per.TRIAL),
            }
            program = jax.jit(whole, compiler_options=options, **shardings)
            lowered = program.lower(constants, *shapes)
            # Only through `jit` does JAX say where a NaN came from.
            return program if jax.debug_nans.value or jax.debug_infs.value else lowered.compile()

        leaves, structure = jax.tree.flatten(shapes)
        key = self, fn, static, bare.program, bare.results, structure, *leaves, repr(options), settings
        return functools.partial(cache.remembered(key, build), constants)

    def compile_each(
        self,
        name: str,
        traced: Traced,
        arguments: Sequence[tuple[Per, Any]],
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        """The program that runs a function of one trial on the whole chunk."""
        static = self, tuple(per for per, _ in arguments)
        return self.compile(name, Chunk._each, static, traced, arguments, options)

    def _each(self, takes: Sequence[Per], traced: Traced, *arguments: Any) -> Any:
        return self.vectorize(lambda *values: (traced(*values),), takes, (Per.TRIAL,))(*arguments)[0]

    def _with_unit_axes(self, fn: Callable[..., Any], takes: Sequence[Per]) -> Callable[..., Any]:
        """Axes of length 1 come off once, outside any loop. Inside one, XLA would copy the state at each step."""

        def axes(per: Per) -> tuple[int, ...]:
            sizes = itertools.compress((self.seeds, self.points_per_device), per.value)
            return tuple(axis for axis, size in enumerate(sizes) if size == 1)

        def whole(*trees: Any) -> Any:
            pairs = zip(trees, map(axes, takes), strict=True)
            results = fn(*(jax.tree.map(functools.partial(jnp.squeeze, axis=a), tree) for tree, a in pairs))
            return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axes(Per.TRIAL)), results)

        return whole

    def _spec(self, per: Per) -> PartitionSpec:
        by_seed, by_point = per.value
        by_point &= len(self.devices) > 1
        return (
            PartitionSpec(*[None] * by_seed, self.mesh.axis_names)
            if self.mesh and by_point
            else PartitionSpec()
        )

    def _shapes(self, per: Per, tree: Any) -> Any:
        lead = tuple(size for size, has in zip((self.seeds, self.points), per.value, strict=True) if has)
        shape = functools.partial(jax.ShapeDtypeStruct, sharding=self.sharding(per))
        return jax.tree.map(lambda leaf: shape(lead + leaf.shape, leaf.dtype, weak_type=leaf.weak_type), tree)
