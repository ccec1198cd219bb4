"""What a study runs on, and the chunks that suit it.

One `vmap` over every trial is the slow way to sweep on a CPU: each step drags all of them through the cache.
Trials share a chunk only if their kernels cost more to start than to run, and no more of them than stay in one core's
cache. Each core takes chunks in turn. On an accelerator a chunk is sized to memory instead.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from gradx.core import lapack, xla
from gradx.core.sharding import automatic
from gradx.drivers.arguments import optional_whole
from gradx.drivers.contexts import ambient_mesh
from gradx.sweeps.chunks import Chunk
from gradx.sweeps.limits import host_cores, host_memory
from gradx.sweeps.memory import Footprint, device_memory, require_memory

Result = TypeVar("Result")
_CACHE_BYTES = 2**21
# The fixed costs of a step and of a chunk, as the bytes that a step would go through in the same time. The
# accelerator's come from an H100, where a lone trial's step took 24 µs and a full chunk went through 0.9 TB a second.
_OVERHEADS = {"cpu": (20_000, 10_000_000), "accelerator": (22_000_000, 1_000_000_000)}
# In the same unit, on a CPU: starting one product, which the trials of a chunk share; and half of what a `vmap` adds
# to compiling, since a program is often used again.
_STARTING_A_PRODUCT = 2_000
_COMPILING_VMAP = 700_000_000
# Once started, batched products take this many times as long as lone ones.
_BATCHED_SLOWDOWN = 1.4


@dataclass(frozen=True)
class Machine:
    """What the trials run on."""

    devices: tuple[Any, ...]
    workers: int
    chunk_size: int | None
    memory_limit: float
    spare_workers: int = 0
    mesh: Mesh | None = None

    @classmethod
    def of(cls, devices: Any, workers: Any, chunk_size: Any, memory_limit: Any) -> "Machine":
        local, mesh, preferred = jax.local_devices(), ambient_mesh(), jax.default_device.value
        if devices is None and mesh is not None:
            devices = mesh.local_devices
        elif devices is None:
            devices = (
                jax.local_devices(backend=preferred) if isinstance(preferred, str) else preferred or local
            )
        devices = (devices,) if isinstance(devices, jax.Device) else tuple(devices)
        if mesh is None or devices != tuple(mesh.devices.flat):
            mesh = None
        is_ours = all(
            isinstance(one, jax.Device) and one.process_index == jax.process_index() for one in devices
        )
        if not devices or not is_ours or len(set(devices)) < len(devices):
            raise ValueError(
                f"devices must be distinct devices of this process, such as {local}, but is {devices}."
            )
        if memory_limit is not None and not (isinstance(memory_limit, int | float) and memory_limit > 0):
            raise ValueError(f"memory_limit must be a positive number of bytes, but is {memory_limit!r}.")
        default = max(1, host_cores() // len(devices)) if devices[0].platform == "cpu" else 1
        return cls(
            devices,
            optional_whole("workers", workers) or default,
            optional_whole("chunk_size", chunk_size),
            memory_limit or host_memory(),
            spare_workers=2 if workers is None and devices[0].platform == "cpu" and len(devices) == 1 else 0,
            mesh=mesh,
        )

    @property
    def on_cpu(self) -> bool:
        return xla.platform_of(self.devices[0]) == "cpu"

    def can_hold(self, state_bytes: int) -> bool:
        """Whether the states of all trials may stay on the accelerator, while those of the next round join them."""
        is_one = len(self.devices) == 1 and self.mesh is None
        return is_one and not self.on_cpu and state_bytes < device_memory(self.devices[0]) / 4

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """JAX computes only on the mesh of `jax.set_mesh`, so that is set aside unless the study runs on it."""
        return jax.set_mesh(self.mesh)

    def after_tracing(self, trace: Callable[[], Result]) -> tuple["Machine", Result]:
        """Traces trials as they will run on each device of the mesh, and returns the machine that can run them."""
        if self.mesh is None:
            return self, trace()
        manual = self.mesh.abstract_mesh.update_axis_types(
            dict.fromkeys(self.mesh.axis_names, AxisType.Manual)
        )
        with contextlib.suppress(NotImplementedError), jax.sharding.use_abstract_mesh(manual):
            return self, trace()
        # JAX cannot divide work that closes over arrays on explicit axes. The mesh then acts as one device.
        return replace(self, devices=self.devices[:1], workers=1, spare_workers=0), trace()

    def plan(
        self, work: Sequence[tuple[Footprint, Sequence[tuple[int, int]]]], seeds: int, kept: int, remedy: str
    ) -> tuple[int, list[Chunk]]:
        """The number of threads, and a chunk for each structure's footprint and rounds of (points, steps).

        A study that cannot fit beside `kept` bytes is refused, with `remedy`.
        """
        largest = Footprint._make(map(max, zip(*(footprint for footprint, _ in work), strict=True)))
        machine, _ = self.within_memory(largest, kept, remedy)
        chunks = [
            machine.chunk(footprint, machine.within_memory(footprint, kept, remedy)[1], seeds, rounds)
            for footprint, rounds in work
        ]
        # Between small chunks a core would wait for Python, so spare threads keep it fed.
        return machine.workers + machine.spare_workers * (largest.peak <= 4 * _CACHE_BYTES), chunks

    def within_memory(self, footprint: Footprint, kept: int, remedy: str) -> tuple["Machine", int]:
        """This machine with as many workers as fit beside `kept` bytes, and the most trials for each."""
        trial = footprint.peak * (self.chunk_size or 1) * len(self.devices)
        if self.on_cpu:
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
        devices, mesh = self.devices if self.mesh else self.devices[: rounds[0][0]], self.mesh
        if mesh is None and len(devices) > 1:
            mesh = automatic(Mesh(np.array(devices), ("gradx_points",)))
        if footprint.alone:
            return Chunk(1, 1, devices, mesh)
        most = self.chunk_size or (max(1, min(most, _CACHE_BYTES // footprint.hot)) if self.on_cpu else most)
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
        per_step, per_chunk = _OVERHEADS["cpu" if self.on_cpu else "accelerator"]
        if self.on_cpu:
            per_step += _STARTING_A_PRODUCT * footprint.products

        def cost(shape: tuple[int, int]) -> float:
            is_mapped = self.on_cpu and shape != (1, 1)
            step = per_step + math.prod(shape) * footprint.hot * (_BATCHED_SLOWDOWN if is_mapped else 1)
            chunks = [math.ceil(seeds / shape[0]) * math.ceil(n / shape[1] / len(devices)) for n, _ in rounds]
            return _COMPILING_VMAP * is_mapped + sum(
                math.ceil(count / self.workers) * (per_chunk + steps * step)
                for count, (_, steps) in zip(chunks, rounds, strict=True)
            )

        return Chunk(*min(shapes, key=cost), devices, mesh)


def _even_splits(total: int, most: int) -> list[int]:
    """Sizes up to `most` that cut `total` into equal parts with the least padding."""
    sizes = range(1, min(total, most) + 1)
    return sorted({math.ceil(total / math.ceil(total / size)) for size in sizes})
