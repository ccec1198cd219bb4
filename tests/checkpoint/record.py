"""Writes the folders that every later version must resume: `python -m tests.checkpoint.record VERSION [NAME...]`.

Run it only to add the folders of a new format version, with the gradx that writes it. The old ones stay as they are.
"""

import contextlib
import functools
import itertools
import os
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


def layers(key=None):
    """So many small leaves that `fit` packs them too, if its data is a loader."""
    return init(key) | {"layers": [jnp.full(2, 0.1 * index) for index in range(13)]}


def loss_with_state(params, batch, state):
    value = loss(params, batch) + sum(jnp.mean(leaf**2) for leaf in params["layers"])
    after = {"mean": 0.9 * state["mean"] + 0.1 * batch[0].mean(0), "calls": state["calls"] + 1}
    return value, {"size": jnp.abs(params["w"]).sum(), "weights": params["w"]}, after


class Loader:
    def __len__(self):
        return 3

    def __iter__(self):
        return ((DATA[0][start : start + 2], DATA[1][start : start + 2]) for start in (0, 2, 4))


def fit(loss_fn, make, tx, data=DATA, **options):
    return gradx.fit(loss_fn, make(), tx, data, **{"steps": 20, "batch_size": 2} | options)


def sweep(loss_fn, make, optimizer=gradx.adam, space=RATES, **options):
    options = {"strategy": gradx.halving(2), "devices": jax.local_devices()[:1]} | options
    return gradx.sweep(loss_fn, make, optimizer, DATA, space, 20, 2, **options)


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

STATEFUL = {
    "has_aux": True,
    "model_state": {"mean": np.zeros(2, np.float32), "calls": np.int32(0)},
    "validation": (X[:4], X[:4, 1]),
}
SEARCH = gradx.search(12, learning_rate=gradx.log_uniform(1e-3, 0.3), b1=[0.5, 0.9])
STATEFUL_FIT = functools.partial(fit, loss_with_state, layers, gradx.adam(0.1), **STATEFUL)
STATEFUL_SWEEP = functools.partial(sweep, loss_with_state, layers, **STATEFUL)
SINCE_FORMAT_3 = {
    "fit-state": functools.partial(STATEFUL_FIT, evaluate_every=2, patience=5, min_delta=1e-3),
    "fit-loader": functools.partial(
        STATEFUL_FIT, data=Loader(), batch_size=None, evaluate_every=8, monitor="size", maximize=True
    ),
    "sweep-state": functools.partial(STATEFUL_SWEEP, seeds=2),
    "sweep-grown": functools.partial(STATEFUL_SWEEP, seeds=2),
    "sweep-members": functools.partial(STATEFUL_SWEEP, strategy=gradx.population(5)),
    "sweep-search": functools.partial(STATEFUL_SWEEP, space=SEARCH, strategy=None),
}


def summary(result):
    """The numbers of a result that no change of layout affects."""
    is_fit = isinstance(result, gradx.Run)
    if is_fit:
        weights = jax.tree.leaves(result.eval_params)
    else:
        weights = jax.tree.leaves(result.best.params) if result.has_winner else []
    numbers = [result.losses if is_fit else result.curves, *jax.tree.leaves(result.evaluations), *weights]
    return [np.asarray(leaf, float) for leaf in numbers if not callable(leaf)]


@contextlib.contextmanager
def interrupted(after_commits):
    """Presses Ctrl-C once, just after a save."""
    replace, count = os.replace, itertools.count(1)

    def replacing(*paths):
        replace(*paths)
        if next(count) == after_commits:
            raise KeyboardInterrupt

    with mock.patch("os.replace", replacing), contextlib.suppress(KeyboardInterrupt):
        yield


def record(name, root):
    study = (STUDIES | SINCE_FORMAT_3)[name]
    often = {"checkpoint_every": 8} if "fit" in name else {"checkpoint_seconds": 0, "chunk_size": 2}
    if name == "sweep-grown":
        for folder in ("half", "finished"):
            study(checkpoint_dir=root / folder, space=gradx.grid(learning_rate=[0.01, 0.1]), seeds=1)
    with interrupted(after_commits=4 if name in ("sweep-members", "sweep-search") else 2):
        study(checkpoint_dir=root / "half", **often)
    np.savez(root / "result.npz", *summary(study(checkpoint_dir=root / "finished", **often)))
    np.savez(root / "half.npz", *summary(gradx.load(root / "half")))
    if "fit" in name:
        np.savez(root / "best.npz", *summary(gradx.load(root / "finished", which="best")))


if __name__ == "__main__":
    version, *names = sys.argv[1:]
    archive = HERE / f"folders-v{version}.zip"
    with tempfile.TemporaryDirectory() as folder:
        if archive.exists():
            shutil.unpack_archive(archive, folder)
        for name in names or STUDIES | SINCE_FORMAT_3:
            record(name, Path(folder) / name)
        shutil.make_archive(str(archive.with_suffix("")), "zip", folder)
