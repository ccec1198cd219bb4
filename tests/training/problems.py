"""A small regression problem. Tests share its functions, and so their compiled programs."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import gradx
from gradx.drivers import cache

_generator = np.random.default_rng(0)
X = _generator.normal(size=(40, 3)).astype(np.float32)
Y = (X @ np.array([1.0, -2.0, 0.5]) + 0.3 + 0.1 * _generator.normal(size=40)).astype(np.float32)
DATA, VALIDATION = (X[:32], Y[:32]), (X[32:], Y[32:])
PARAMS = {"w": np.zeros(3, np.float32), "b": np.float32(0)}


def loss(params, batch):
    x, y = batch
    return jnp.mean((x @ params["w"] + params["b"] - y) ** 2)


def evaluate(params):
    return loss(params, VALIDATION)


def init(key):
    # Drawn from the key's bits, because a random number generator is slow to compile.
    bits = jax.random.key_data(key).sum() % 7
    return {"w": jnp.full(3, bits.astype(jnp.float32) / 10), "b": jnp.zeros(())}


def descend(params, batches, rate):
    """Gradient descent on `loss`, in NumPy: the last params and every loss."""
    w, b, losses = np.asarray(params["w"], float), float(params["b"]), []
    for x, y in batches:
        error = x @ w + b - y
        losses.append(np.mean(error**2))
        w, b = w - rate * 2 * x.T @ error / len(y), b - rate * 2 * error.mean()
    return {"w": w, "b": b}, np.array(losses)


def fit(tx=None, params=PARAMS, **options):
    options = {"steps": 20, "batch_size": 8} | options
    return gradx.fit(loss, params, gradx.sgd(0.05, momentum=0.5) if tx is None else tx, DATA, **options)


def assert_close(ours, theirs, tolerance=2e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), ours, theirs)


def assert_same(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@contextlib.contextmanager
def compilations(cold=False):
    """Collects the name of each program that is compiled meanwhile. If `cold`, none is in the cache."""
    names = []
    if cold:
        cache.clear()

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
