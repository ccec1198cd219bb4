"""The models and data of the sweep benchmarks. All the data ships with Python or scikit-learn."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import gradx


@dataclasses.dataclass(frozen=True)
class Task:
    init: Callable
    loss: Callable
    train: tuple
    validation: tuple
    optimizer: str
    ranges: dict
    batch_size: int = 64
    decays: bool = False

    def make_optimizer(self, library, steps, learning_rate, **values):
        if self.decays:
            learning_rate = library.cosine_decay_schedule(learning_rate, steps)
        return getattr(library, self.optimizer)(learning_rate, **values)

    def evaluate(self, params):
        return self.loss(params, self.validation)

    @property
    def size(self):
        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(self.init, jax.random.key(0))))


ADAMW_RANGES = {
    "learning_rate": gradx.log_uniform(1e-4, 1e-1),
    "b1": gradx.uniform(0.8, 0.99),
    "weight_decay": gradx.log_uniform(1e-4, 1.0),
}


def init_layers(sizes, key):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        (jax.random.normal(key, (rows, columns)) * (2 / rows) ** 0.5, jnp.zeros(columns))
        for key, rows, columns in zip(keys, sizes, sizes[1:], strict=False)
    ]


def forward(layers, x, activation=jax.nn.relu):
    for weights, bias in layers[:-1]:
        x = activation(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def split(arrays, held_out):
    order = np.random.default_rng(0).permutation(len(arrays[0]))
    return [tuple(array[rows] for array in arrays) for rows in (order[held_out:], order[:held_out])]


def digits(*hidden):
    """Classify handwritten digits with an MLP."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    data = split(((images / 16).astype(np.float32), labels.astype(np.int32)), 360)

    def loss(layers, batch):
        return cross_entropy(forward(layers, batch[0]), batch[1])

    return Task(functools.partial(init_layers, (64, *hidden, 10)), loss, *data, "adamw", ADAMW_RANGES)


def text():
    """Predict the next character of Python's reference manual from the last eight."""
    from pydoc_data.topics import topics

    words = " ".join(topics.values()).split()
    alphabet, codes = np.unique(list(" ".join(words).encode("ascii", "ignore")), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(codes.astype(np.int32), 9)

    def init(key):
        first, second = jax.random.split(key)
        return 0.3 * jax.random.normal(first, (len(alphabet), 16)), init_layers(
            (128, 128, len(alphabet)), second
        )

    def loss(params, batch):
        (embedding, layers), (context, following) = params, batch
        return cross_entropy(
            forward(layers, embedding[context].reshape(len(context), -1), jnp.tanh), following
        )

    return Task(init, loss, *split((windows[:, :8], windows[:, 8]), 1024), "adamw", ADAMW_RANGES)


def photograph():
    """Regress a photograph's colours on Fourier features of the position, by SGD with momentum."""
    from sklearn.datasets import load_sample_image

    image = load_sample_image("china.jpg")[::2, ::2].astype(np.float32) / 255
    places = (np.indices(image.shape[:2]).reshape(2, -1).T / max(image.shape)).astype(np.float32)
    angles = places @ np.random.default_rng(0).normal(0, 15, (2, 32)).astype(np.float32)
    data = split((np.hstack([np.sin(angles), np.cos(angles)]), image.reshape(-1, 3)), 1024)

    def loss(layers, batch):
        return jnp.mean((forward(layers, batch[0]) - batch[1]) ** 2)

    ranges = {"learning_rate": gradx.log_uniform(1e-3, 1.0), "momentum": gradx.uniform(0.5, 0.99)}
    return Task(functools.partial(init_layers, (64, 128, 128, 128, 3)), loss, *data, "sgd", ranges)


def line():
    """Fit a slope and an intercept to one feature of the diabetes data."""
    from sklearn.datasets import load_diabetes

    features, target = load_diabetes(return_X_y=True)
    data = split(((20 * features[:, 2]).astype(np.float32), (target / 100).astype(np.float32)), 88)

    def loss(params, batch):
        return jnp.mean((params[0] * batch[0] + params[1] - batch[1]) ** 2)

    return Task(lambda key: jnp.zeros(2), loss, *data, "adamw", ADAMW_RANGES)


TASKS = {
    "line": line,
    "digits, 16": functools.partial(digits, 16),
    "digits": functools.partial(digits, 128, 128),
    "digits, 2 x 400": functools.partial(digits, 400, 400),
    "digits, 2 x 1000": functools.partial(digits, 1000, 1000),
    "text": text,
    "text, cosine decay": lambda: dataclasses.replace(text(), decays=True),
    "photograph": photograph,
}
