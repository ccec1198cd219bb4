"""Messages between the processes of `jax.distributed`, over JAX's own collectives."""

import pickle
from typing import Any

import jax
import numpy as np

_PIECE_BYTES = 2**24


def gather(message: Any) -> list[Any]:
    """Every process's message, in the order of their indices. All of them must call it together."""
    if jax.process_count() == 1:
        return [message]
    from jax.experimental.multihost_utils import process_allgather

    data = np.frombuffer(pickle.dumps(message), np.uint8)
    sizes = process_allgather(np.array([len(data)], np.int64).view(np.uint32)).view(np.int64).ravel()
    # Each length compiles a collective of its own, so there are only a few lengths.
    piece = min(_PIECE_BYTES, 16 ** -(-int(sizes.max()).bit_length() // 4))
    padded = np.pad(data, (0, -(-sizes.max() // piece) * piece - len(data)))
    received = np.concatenate([process_allgather(part) for part in padded.reshape(-1, piece)], axis=1)
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(received, sizes, strict=True)]
