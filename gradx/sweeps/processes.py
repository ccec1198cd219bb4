"""Messages between the processes of `jax.distributed`, over JAX's own collectives."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from gradx.checkpoint.folder import CheckpointError

_PIECE_BYTES = 2**24


def gather(message: Any) -> list[Any]:
    """Every process's message, in the order of their indices. All of them must call it together."""
    if jax.process_count() == 1:
        return [message]
    from jax.experimental.multihost_utils import live_devices

    # A collective gives up on a process that is half a minute late, but this waits for as long as it lives.
    with live_devices(jax.devices()) as alive:
        if lost := {device.process_index for device in set(jax.devices()) - set(alive)}:
            raise RuntimeError(
                f"Process {min(lost)} has died. Start all of them again, and they will resume."
            )
    data = np.frombuffer(pickle.dumps(message), np.uint8)
    sizes = _stack(np.array([len(data)], np.int64).view(np.uint8)).view(np.int64).ravel()
    # Each length compiles a collective of its own, so there are only a few lengths.
    piece = min(_PIECE_BYTES, 16 ** -(-int(sizes.max()).bit_length() // 4))
    padded = np.pad(data, (0, -(-sizes.max() // piece) * piece - len(data)))
    received = np.concatenate([_stack(part) for part in padded.reshape(-1, piece)], axis=1)
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(received, sizes, strict=True)]


def require_agreement(driver: str, describe: Callable[[], dict[str, Any]]) -> None:
    """Raises unless every process gives the same description of its call."""
    if jax.process_count() == 1:
        return
    ours = describe()
    if names := [name for theirs in gather(ours) for name in ours if theirs[name] != ours[name]]:
        raise ValueError(f"Every process must make the same call to {driver}, but they differ in {names[0]}.")


def from_first(make: Callable[[], Any]) -> Any:
    """What `make` returns or raises in process 0, the only one to call it."""
    with sharing_errors():
        made = make() if jax.process_index() == 0 else None
    return gather(made)[0]


def _stack(row: np.ndarray) -> np.ndarray:
    """Every process's row. One device of each takes part, so they need not have equally many."""
    leaders = {device.process_index: device for device in reversed(jax.devices())}
    mesh = Mesh(
        np.array([leaders[index] for index in sorted(leaders)]), ("process",), axis_types=(AxisType.Auto,)
    )
    with jax.set_mesh(mesh):
        own = jax.device_put(row[None], leaders[jax.process_index()])
        rows = jax.make_array_from_single_device_arrays(
            (mesh.size, len(row)), NamedSharding(mesh, jax.P("process")), [own]
        )
        return np.array(jax.jit(_same, out_shardings=NamedSharding(mesh, jax.P()))(rows).addressable_data(0))


def _same(rows: jax.Array) -> jax.Array:
    return rows


@contextlib.contextmanager
def sharing_errors() -> Iterator[None]:
    """If the block fails in one process, it fails in all, and none is left waiting for it."""
    try:
        yield
    except Exception as error:
        kind = type(error) if isinstance(error, CheckpointError) else RuntimeError
        gather(kind(f"In process {jax.process_index()}: {error}"))
        raise
    for failure in filter(None, gather(None)):
        raise failure
