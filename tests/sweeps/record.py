"""Writes the half-finished folders that every later version must resume: `python -m tests.sweeps.record`.

Run it only to add the folders of a new format version. The old ones stay as they are.
"""

import contextlib
import functools
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import gradx
from gradx.sweeps.runner import Runner
from tests.sweeps.child import summary

SAVED = Path(__file__).with_name("saved-v1")
X = np.arange(12, dtype=np.float32).reshape(6, 2) / 8
DATA = (X, X[:, 0] - 2 * X[:, 1])


def loss(params, batch):
    return jnp.mean((batch[0] @ params["w"] - batch[1]) ** 2)


def init(key):
    return {"w": jnp.zeros(2)}


STOPPED = {
    "fit": functools.partial(
        gradx.fit, loss, {"w": np.ones(2)}, gradx.adam(0.1), DATA, steps=20, batch_size=2
    ),
    "sweep": functools.partial(
        gradx.sweep,
        loss,
        init,
        gradx.adam,
        DATA,
        gradx.grid(learning_rate=[0.001, 0.01, 0.03, 0.1]),
        steps=20,
        batch_size=2,
        strategy=gradx.halving(2),
        checkpoint_seconds=1000,
        devices=jax.local_devices()[:1],
    ),
}

if __name__ == "__main__":
    STOPPED["fit"](steps=8, checkpoint_dir=SAVED / "fit")
    with (
        mock.patch.object(Runner, "_select", side_effect=KeyboardInterrupt),
        contextlib.suppress(KeyboardInterrupt),
    ):
        STOPPED["sweep"](checkpoint_dir=SAVED / "sweep")
    np.savez(SAVED / "fit.npz", *summary(STOPPED["fit"]()))
    np.savez(SAVED / "sweep.npz", *summary(STOPPED["sweep"](checkpoint_seconds=None)))
