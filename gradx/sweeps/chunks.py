"""Chunks: the rectangles of seeds by points that one compiled call trains together.

One `vmap` over every trial is the slow way to sweep on a CPU: each step drags all of them through the cache.
A chunk is sized to stay in one core's cache, and each core takes chunks in turn. On an accelerator it is
sized to memory instead. Its shape never changes, so a short chunk is padded and nothing compiles twice.
"""

import enum
import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from gradx.core import lapack
from gradx.sweeps.memory import Footprint, device_memory, host_memory, require_memory
from gradx.training.arguments import optional_whole

_CACHE_BYTES = 2**21
# Fixed costs, as the bytes that a step would go through in the same time.
_STEP_OVERHEAD = 50_000
_CHUNK_OVERHEAD = 3_000_000
_COMPILING_VMAP = 2_000_000_000  # With a margin, since batched products run no faster than lone ones.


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
        if len(self.devices) == 1:
            return make_single_device_sharding(self.devices[0])
        return NamedSharding(self._mesh(), _spec(per))

    def trace(self, fn: Callable[..., Any], *arguments: tuple[Per, Any]) -> Any:
        """Traces a vectorized function, whose results vary by trial, given the shapes for one trial."""
        takes = [per for per, _ in arguments]
        fn = self._with_unit_axes(fn, takes)
        if len(self.devices) > 1:
            specs = tuple(map(_spec, takes))
            fn = jax.shard_map(
                fn, mesh=self._mesh(), in_specs=specs, out_specs=_spec(Per.TRIAL), check_vma=False
            )
        program = jax.jit(
            fn, in_shardings=tuple(map(self.sharding, takes)), out_shardings=self.sharding(Per.TRIAL)
        )
        return program.trace(*(self._shapes(per, tree) for per, tree in arguments))

    def trace_each(self, fn: Callable[..., Any], *arguments: tuple[Per, Any]) -> Any:
        """Vectorizes and traces a function of one trial."""
        each = self.vectorize(lambda *values: (fn(*values),), [per for per, _ in arguments], (Per.TRIAL,))

        def whole(*values: Any) -> Any:
            return each(*values)[0]

        whole.__name__ = fn.__name__  # For profiles and logs.
        return self.trace(whole, *arguments)

    def _with_unit_axes(self, fn: Callable[..., Any], takes: Sequence[Per]) -> Callable[..., Any]:
        """Axes of length 1 come off once, outside any loop. Inside one, XLA would copy the state at each step."""

        def axes(per: Per) -> tuple[int, ...]:
            sizes = itertools.compress((self.seeds, self.points_per_device), per.value)
            return tuple(axis for axis, size in enumerate(sizes) if size == 1)

        @functools.wraps(fn)
        def whole(*trees: Any) -> Any:
            pairs = zip(trees, map(axes, takes), strict=True)
            results = fn(*(jax.tree.map(functools.partial(jnp.squeeze, axis=a), tree) for tree, a in pairs))
            return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axes(Per.TRIAL)), results)

        return whole

    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("gradx_points",), axis_types=(jax.sharding.AxisType.Auto,))

    def _shapes(self, per: Per, tree: Any) -> Any:
        lead = tuple(size for size, has in zip((self.seeds, self.points), per.value, strict=True) if has)
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(lead + leaf.shape, leaf.dtype, weak_type=leaf.weak_type), tree
        )


def _spec(per: Per) -> PartitionSpec:
    by_seed, by_point = per.value
    return PartitionSpec(*[None] * by_seed, "gradx_points") if by_point else PartitionSpec()


@dataclass(frozen=True)
class Machine:
    """What the trials run on."""

    devices: tuple[Any, ...]
    workers: int
    chunk_size: int | None
    memory_limit: float
    spare_workers: int = 0

    @classmethod
    def of(cls, devices: Any, workers: Any, chunk_size: Any, memory_limit: Any) -> "Machine":
        local = jax.local_devices()
        devices = tuple(
            local if devices is None else [devices] if isinstance(devices, jax.Device) else devices
        )
        is_ours = all(
            isinstance(one, jax.Device) and one.process_index == jax.process_index() for one in devices
        )
        if not devices or not is_ours or len(set(devices)) < len(devices):
            raise ValueError(
                f"devices must be distinct devices of this process, such as {local}, but is {devices}."
            )
        if memory_limit is not None and not (isinstance(memory_limit, int | float) and memory_limit > 0):
            raise ValueError(f"memory_limit must be a positive number of bytes, but is {memory_limit!r}.")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        default = max(1, cores // len(devices)) if devices[0].platform == "cpu" else 1
        return cls(
            devices,
            optional_whole("workers", workers) or default,
            optional_whole("chunk_size", chunk_size),
            memory_limit or host_memory(),
            spare_workers=2 if workers is None and devices[0].platform == "cpu" and len(devices) == 1 else 0,
        )

    def threads(self, footprint: Footprint) -> int:
        """Between small chunks a core would wait for Python, so spare threads keep it fed."""
        return self.workers + self.spare_workers * (footprint.peak <= 4 * _CACHE_BYTES)

    def within_memory(self, footprint: Footprint, kept: int, remedy: str) -> tuple["Machine", int]:
        """This machine with as many workers as fit beside `kept` bytes, and the most trials for each."""
        trial = footprint.peak * (self.chunk_size or 1) * len(self.devices)
        if self.devices[0].platform == "cpu":
            require_memory("This study", kept + trial, remedy, self.memory_limit)
            room = self.memory_limit - kept
        else:
            require_memory("This study", kept, remedy, self.memory_limit)
            room = min(map(device_memory, self.devices)) * len(self.devices)
            require_memory(
                "One chunk of this study", trial, "Use a smaller model, batch or chunk_size.", room
            )
        # The footprint is an estimate, so half of the room stays free.
        workers = int(max(1, min(self.workers, room / 2 / trial)))
        most = int(max(1, min(2**20, room / 2 / (footprint.peak * workers * len(self.devices)))))
        return replace(self, workers=workers)._without_deadlock(footprint, most)

    def _without_deadlock(self, footprint: Footprint, most: int) -> tuple["Machine", int]:
        """Keeps batches of decompositions small, or else to one thread. `core.lapack` says why."""
        if not (lapack.CAN_HANG and footprint.lapack_work and self.devices[0].platform == "cpu"):
            return self, most
        lanes = self.chunk_size or 1
        batch = lanes * footprint.lapack_work if lanes > 1 else footprint.lapack_batch_work
        machine = replace(self, workers=1, spare_workers=0) if batch > lapack.MOST_WORK else self
        return machine, min(most, max(1, lapack.MOST_WORK // footprint.lapack_work))

    def chunk(self, footprint: Footprint, most: int, seeds: int, rounds: Sequence[tuple[int, int]]) -> Chunk:
        """The quickest chunk of at most `most` trials a device, for `rounds` of (points, steps)."""
        devices = self.devices[: rounds[0][0]]
        on_cpu = devices[0].platform == "cpu"
        most = self.chunk_size or (max(1, min(most, _CACHE_BYTES // footprint.hot)) if on_cpu else most)
        points = math.ceil(rounds[0][0] / len(devices))
        # Points come first, because those under one seed share their minibatch and their initial draws.
        widths = [min(points, most)] if self.chunk_size else _even_splits(points, most)
        shapes = [
            (height, width)
            for width in widths
            for height in (
                [min(seeds, most // width)] if self.chunk_size else _even_splits(seeds, most // width)
            )
            if height == 1 or width == points
        ] or [(1, widths[0])]
        overhead = _STEP_OVERHEAD if on_cpu else 2000 * _STEP_OVERHEAD

        def cost(shape: tuple[int, int]) -> float:
            step = overhead + math.prod(shape) * footprint.hot
            chunks = [math.ceil(seeds / shape[0]) * math.ceil(n / shape[1] / len(devices)) for n, _ in rounds]
            return _COMPILING_VMAP * (on_cpu and shape != (1, 1)) + sum(
                math.ceil(count / self.workers) * (_CHUNK_OVERHEAD + steps * step)
                for count, (_, steps) in zip(chunks, rounds, strict=True)
            )

        return Chunk(*min(shapes, key=cost), devices)


def _even_splits(total: int, most: int) -> list[int]:
    """Sizes up to `most` that cut `total` into equal parts with the least padding."""
    sizes = range(1, min(total, most) + 1)
    return sorted({math.ceil(total / math.ceil(total / size)) for size in sizes})
