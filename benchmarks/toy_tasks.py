"""Twenty-one toy models, each with made-up data. Those in `HELD_OUT` were not used to tune gradx."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

ROWS = 512


class Task(NamedTuple):
    """`init(key)` gives the model, and `loss(model, batch)` its loss. With `has_key`, the loss takes a key too."""

    init: Callable[..., Any]
    loss: Callable[..., Any]
    data: Any
    steps: int
    batch_size: int = 32
    has_key: bool = False
    is_convolutional: bool = False
    is_nnx: bool = False


def normal(*shape):
    return np.random.default_rng(0).normal(size=(ROWS, *shape)).astype(np.float32)


def labelled(*shape):
    """Noise, and ten classes that depend on it."""
    x = normal(*shape)
    return x, x.reshape(ROWS, -1)[:, :10].argmax(1).astype(np.int32)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def mean_square(x):
    return jnp.mean(x**2)


def dense_layers(*sizes):
    def init(key):
        keys = jax.random.split(key, len(sizes) - 1)
        return [
            (jax.random.normal(key, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
            for key, shape in zip(keys, itertools.pairwise(sizes), strict=True)
        ]

    return init


def mlp(layers, x):
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def linen_classifier(module, data, steps, **options):
    def loss(params, batch, *key):
        return cross_entropy(module.apply(params, batch[0], rngs=key[0] if key else None), batch[1])

    return Task(lambda key: module.init(key, data[0][:1]), loss, data, steps, **options)


def line():
    x = normal(1)
    return Task(
        dense_layers(1, 1), lambda p, batch: mean_square(mlp(p, batch[0]) - batch[1]), (x, 2 * x), 5000
    )


def classifier(*sizes, steps):
    return Task(
        dense_layers(*sizes), lambda p, batch: cross_entropy(mlp(p, batch[0]), batch[1]), labelled(64), steps
    )


def tiny_mlp():
    x = normal(2)
    data = x, np.sin(x[:, :1] * x[:, 1:])
    return Task(
        dense_layers(2, 8, 8, 1), lambda p, batch: mean_square(mlp(p, batch[0]) - batch[1]), data, 5000
    )


def physics_informed():
    """Solves u'' = -u with u(0) = 0 and u'(0) = 1."""

    def loss(layers, times):
        def u(t):
            return mlp(layers, t[None])[0]

        residuals = jax.vmap(lambda t: jax.grad(jax.grad(u))(t) + u(t))(times)
        return mean_square(residuals) + u(jnp.zeros(())) ** 2 + (jax.grad(u)(jnp.zeros(())) - 1) ** 2

    return Task(dense_layers(1, 32, 32, 1), loss, normal(), 5000)


def neural_ode():
    """Learns a quarter turn in twenty steps of the midpoint rule."""

    def loss(layers, start):
        def advance(x, _):
            return x + 0.05 * mlp(layers, x + 0.025 * mlp(layers, x)), None

        end, _ = jax.lax.scan(advance, start, length=20)
        return mean_square(end - start[:, ::-1] * np.float32([1, -1]))

    return Task(dense_layers(2, 16, 2), loss, normal(2), 2000)


def rnn():
    def init(key):
        cell, head = jax.random.split(key)
        return dense_layers(20, 16)(cell), dense_layers(16, 10)(head)

    def loss(params, batch):
        def advance(hidden, x):
            return jnp.tanh(mlp(params[0], jnp.concatenate([hidden, x], 1))), None

        hidden, _ = jax.lax.scan(advance, jnp.zeros((len(batch[0]), 16)), batch[0].swapaxes(0, 1))
        return cross_entropy(mlp(params[1], hidden), batch[1])

    return Task(init, loss, labelled(12, 4), 2000)


def attention():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(32)(x)
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
            return nn.Dense(10)(x.mean(1))

    return linen_classifier(Block(), labelled(8, 8), 2000, batch_size=16)


def embeddings():
    """Factorises a table of ratings."""
    users, items = np.random.default_rng(0).integers(200, size=(2, ROWS), dtype=np.int32)

    def loss(tables, batch):
        return mean_square(jnp.sum(tables[0][batch[0]] * tables[1][batch[1]], 1) - batch[2])

    return Task(
        lambda key: list(jax.random.normal(key, (2, 200, 16)) / 4), loss, (users, items, normal()), 5000
    )


def dropout_mlp():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(2):
                x = nn.Dropout(0.1, deterministic=False)(nn.relu(nn.Dense(64)(x)))
            return nn.Dense(10)(x)

    return linen_classifier(Net(), labelled(64), 2000, has_key=True)


def linen_cnn():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.Conv(8, (3, 3))(x))
            x = nn.relu(nn.Conv(16, (3, 3))(x))
            return nn.Dense(10)(x.reshape(len(x), -1))

    return linen_classifier(Net(), labelled(8, 8, 1), 500, is_convolutional=True)


def linen_depthwise_1d():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.Conv(16, (5,))(x))
            for dilation in (2, 4):
                x = nn.relu(nn.Conv(16, (3,), kernel_dilation=dilation, feature_group_count=16)(x))
            return nn.Dense(10)(x.mean(1))

    return linen_classifier(Net(), labelled(64, 2), 500, is_convolutional=True)


def linen_autoencoder():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for features in (8, 16):
                x = nn.relu(nn.Conv(features, (3, 3), strides=2)(x))
            x = nn.relu(nn.ConvTranspose(8, (3, 3), strides=(2, 2))(x))
            return nn.ConvTranspose(1, (3, 3), strides=(2, 2))(x)

    images = normal(16, 16, 1)
    return Task(
        lambda key: Net().init(key, images[:1]),
        lambda params, x: mean_square(Net().apply(params, x) - x),
        images,
        steps=300,
        batch_size=16,
        is_convolutional=True,
    )


def linen_lenet():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for features in (6, 16):
                x = nn.avg_pool(nn.tanh(nn.Conv(features, (5, 5), padding="VALID")(x)), (2, 2), (2, 2))
            return nn.Dense(10)(nn.tanh(nn.Dense(32)(x.reshape(len(x), -1))))

    return linen_classifier(Net(), labelled(28, 28, 1), 200, batch_size=16, is_convolutional=True)


def equinox_cnn():
    def init(key):
        keys = jax.random.split(key, 3)
        return [
            eqx.nn.Conv2d(3, 8, 3, stride=2, padding=1, key=keys[0]),
            eqx.nn.Conv2d(8, 16, 3, padding=1, key=keys[1]),
            eqx.nn.Linear(256, 10, key=keys[2]),
        ]

    def loss(layers, batch):
        def predict(x):
            x = jax.nn.relu(layers[1](jax.nn.relu(layers[0](x))))
            return layers[2](eqx.nn.MaxPool2d(2, 2)(x).ravel())

        return cross_entropy(jax.vmap(predict)(batch[0]), batch[1])

    return Task(init, loss, labelled(3, 16, 16), 300, is_convolutional=True)


def equinox_unet_1d():
    def init(key):
        keys = jax.random.split(key, 4)
        return [
            eqx.nn.Conv1d(1, 8, 5, padding=2, key=keys[0]),
            eqx.nn.Conv1d(8, 16, 4, stride=2, padding=1, key=keys[1]),
            eqx.nn.ConvTranspose1d(16, 8, 4, stride=2, padding=1, key=keys[2]),
            eqx.nn.Conv1d(16, 1, 3, padding=1, key=keys[3]),
        ]

    def loss(layers, signals):
        def predict(x):
            fine = jax.nn.relu(layers[0](x))
            coarse = jax.nn.relu(layers[2](jax.nn.relu(layers[1](fine))))
            return layers[3](jnp.concatenate([fine, coarse]))

        return mean_square(jax.vmap(predict)(signals) - signals)

    return Task(init, loss, normal(1, 64), 300, is_convolutional=True)


def linen_resnet():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.Conv(12, (3, 3))(x))
            inner = nn.relu(nn.GroupNorm(4)(nn.Conv(24, (3, 3), strides=2)(x)))
            x = nn.relu(nn.Conv(24, (3, 3))(inner) + nn.Conv(24, (1, 1), strides=2)(x))
            return nn.Dense(10)(x.mean((1, 2)))

    return linen_classifier(Net(), labelled(14, 14, 3), 300, batch_size=20, is_convolutional=True)


def equinox_audio_cnn():
    def init(key):
        keys = jax.random.split(key, 3)
        return [
            eqx.nn.Conv1d(2, 10, 9, stride=4, key=keys[0]),
            eqx.nn.Conv1d(10, 20, 5, dilation=2, key=keys[1]),
            eqx.nn.Linear(20, 10, key=keys[2]),
        ]

    def loss(layers, batch):
        def predict(x):
            x = eqx.nn.AvgPool1d(2, 2)(jax.nn.gelu(layers[0](x)))
            return layers[2](jax.nn.gelu(layers[1](x)).max(1))

        return cross_entropy(jax.vmap(predict)(batch[0]), batch[1])

    return Task(init, loss, labelled(2, 256), 500, batch_size=24, is_convolutional=True)


def equinox_gru():
    def init(key):
        cell, head = jax.random.split(key)
        return eqx.nn.GRUCell(3, 24, key=cell), eqx.nn.Linear(24, 10, key=head)

    def loss(layers, batch):
        def predict(sequence):
            hidden, _ = jax.lax.scan(lambda hidden, x: (layers[0](x, hidden), None), jnp.zeros(24), sequence)
            return layers[1](hidden)

        return cross_entropy(jax.vmap(predict)(batch[0]), batch[1])

    return Task(init, loss, labelled(10, 3), 2000, batch_size=16)


def nnx_classifier(layers, data, **options):
    def init(key):
        from flax import nnx  # Some versions of Flax's NNX do not import on the newest JAX.

        return nnx.Sequential(*layers(nnx, nnx.Rngs(key)))

    def loss(model, batch):
        return cross_entropy(model(batch[0]), batch[1])

    return Task(init, loss, data, 200, is_convolutional=True, is_nnx=True, **options)


def nnx_batch_norm():
    def layers(nnx, rngs):
        for before, after in [(1, 16), (16, 32)]:
            yield nnx.Conv(before, after, (3, 3), rngs=rngs)
            yield nnx.BatchNorm(after, rngs=rngs)
            yield lambda x: nnx.max_pool(nnx.relu(x), (2, 2), (2, 2))
        yield lambda x: x.reshape(len(x), -1)
        yield nnx.Dropout(0.1, rngs=rngs)
        yield nnx.Linear(288, 10, rngs=rngs)

    return nnx_classifier(layers, labelled(12, 12, 1))


def nnx_separable():
    def layers(nnx, rngs):
        yield nnx.Conv(3, 16, (3, 3), strides=2, rngs=rngs)
        for stride in (1, 2):
            yield nnx.relu
            yield nnx.Conv(16, 16, (3, 3), strides=stride, feature_group_count=16, rngs=rngs)
            yield nnx.Conv(16, 16, (1, 1), rngs=rngs)
        yield lambda x: x.mean((1, 2))
        yield nnx.Linear(16, 10, rngs=rngs)

    return nnx_classifier(layers, labelled(16, 16, 3), batch_size=16)


TUNED_ON = {
    "line": line,
    "logistic regression": lambda: classifier(64, 10, steps=5000),
    "tiny MLP": tiny_mlp,
    "physics-informed": physics_informed,
    "RNN": rnn,
    "attention": attention,
    "embeddings": embeddings,
    "dropout MLP": dropout_mlp,
    "Linen CNN": linen_cnn,
    "Linen depthwise 1-D": linen_depthwise_1d,
    "Linen autoencoder": linen_autoencoder,
    "Equinox CNN": equinox_cnn,
}
HELD_OUT = {
    "wide MLP": lambda: classifier(64, 256, 256, 10, steps=1000),
    "neural ODE": neural_ode,
    "Linen LeNet": linen_lenet,
    "Equinox U-Net 1-D": equinox_unet_1d,
    "Linen ResNet": linen_resnet,
    "Equinox audio CNN": equinox_audio_cnn,
    "Equinox GRU": equinox_gru,
    "NNX BatchNorm": nnx_batch_norm,
    "NNX separable": nnx_separable,
}
TASKS = TUNED_ON | HELD_OUT
