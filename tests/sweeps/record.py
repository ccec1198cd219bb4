"""Writes the folders that every later version must resume: `python -m tests.sweeps.record VERSION`.

Run it only to add the folders of a new format version, with the gradx that writes it. The old ones stay as they are.
"""

import contextlib
import functools
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gradx.sweeps.runner import Runner

import gradx
from tests.helpers import import_nnx

HERE = Path(__file__).parent
X = np.arange(12, dtype=np.float32).reshape(6, 2) / 8
DATA = (X, X[:, 0] - 2 * X[:, 1])
RATES = gradx.grid(learning_rate=[0.001, 0.01, 0.03, 0.1])


def loss(params, batch):
    return jnp.mean((batch[0] @ params["w"] - batch[1]) ** 2)


def init(key):
    return {"w": jnp.zeros(2)}


def many_leaves(key=None):
    """Leaves on both sides of the size up to which a sweep packs them, of two types, and a plain integer."""
    small = [jnp.full((2,) * (index % 3), 0.1 * index) for index in range(6)]
    narrow = [jnp.full(2, 0.25 * index, jnp.bfloat16) for index in range(3)]
    return init(key) | {
        "small": small,
        "narrow": narrow,
        "edge": jnp.ones(4096),
        "large": jnp.ones(4097),
        "n": 2,
    }


def many_loss(params, batch):
    rest = jax.tree.leaves([params[name] for name in ("small", "narrow", "edge", "large")])
    return loss(params, batch) + sum(jnp.mean(leaf.astype(float) ** 2) for leaf in rest) / params["n"]


class Line(eqx.Module):
    w: jax.Array
    b: jax.Array
    c: jax.Array
    power: int
    activation: object

    def __call__(self, x):
        return self.activation(x @ self.w + self.b) * self.power + self.c


def equinox_model(key=None):
    return Line(jnp.full(2, 0.5), jnp.zeros(()), jnp.zeros(()), 2, jnp.tanh)


def nnx_model(key=None):
    nnx = import_nnx()
    layer = functools.partial(nnx.Linear, kernel_init=nnx.initializers.constant(0.5), rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer(2, 3), nnx.tanh, layer(3, 1), jnp.ravel)
    model.version = nnx.Variable(jnp.int32(7))
    return model


def model_loss(model, batch):
    return jnp.mean((model(batch[0]) - batch[1]) ** 2)


def fit(loss_fn, make, tx, **options):
    return gradx.fit(loss_fn, make(), tx, DATA, **{"steps": 20, "batch_size": 2} | options)


def sweep(loss_fn, make, optimizer=gradx.adam, **options):
    options = {"strategy": gradx.halving(2), "devices": jax.local_devices()[:1]} | options
    return gradx.sweep(loss_fn, make, optimizer, DATA, RATES, 20, 2, **options)


PATIENT = {"evaluate": lambda params: many_loss(params, DATA), "evaluate_every": 4, "patience": 9}
STUDIES = {
    "fit": functools.partial(fit, loss, lambda: {"w": np.ones(2)}, gradx.adam(0.1)),
    "fit-many": functools.partial(fit, many_loss, many_leaves, gradx.adamw(0.01), **PATIENT),
    "fit-optax": functools.partial(fit, many_loss, many_leaves, optax.sgd(0.0, momentum=0.5)),
    "fit-equinox": functools.partial(fit, model_loss, equinox_model, gradx.adam(0.1)),
    "fit-nnx": functools.partial(fit, model_loss, nnx_model, gradx.adam(0.1)),
    "sweep": functools.partial(sweep, loss, init),
    "sweep-many": functools.partial(sweep, many_loss, many_leaves, evaluate=PATIENT["evaluate"], seeds=2),
    "sweep-population": functools.partial(sweep, loss, init, optax.sgd, strategy=gradx.population(5)),
    "sweep-equinox": functools.partial(sweep, model_loss, equinox_model),
    "sweep-nnx": functools.partial(sweep, model_loss, nnx_model),
}


def summary(result):
    """The numbers of a result that no change of layout affects."""
    is_fit = isinstance(result, gradx.Run)
    weights = jax.tree.leaves(result.eval_params if is_fit else result.best.params)
    numbers = [result.losses if is_fit else result.curves, result.evaluations, *weights]
    return [np.asarray(leaf, float) for leaf in numbers if not callable(leaf)]


def record(root):
    for name, study in STUDIES.items():
        with (
            mock.patch.object(Runner, "_select", side_effect=KeyboardInterrupt),
            contextlib.suppress(KeyboardInterrupt),
        ):
            study(checkpoint_dir=root / name / "half", **({"steps": 8} if "fit" in name else {}))
        np.savez(root / name / "result.npz", *summary(study(checkpoint_dir=root / name / "finished")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
        shutil.make_archive(str(HERE / f"folders-v{sys.argv[1]}"), "zip", folder)
