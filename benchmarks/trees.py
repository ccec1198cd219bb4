"""Parameter trees with the shapes of real models."""

import jax
import jax.numpy as jnp
import numpy as np


def dense(fan_in, fan_out):
    return {"kernel": (fan_in, fan_out), "bias": (fan_out,)}


def norm(width):
    return {"scale": (width,), "bias": (width,)}


def mlp():
    return {"hidden_0": dense(64, 128), "hidden_1": dense(128, 128), "head": dense(128, 10)}


def resnet50():
    def conv(size, fan_in, fan_out):
        return {"kernel": (size, size, fan_in, fan_out), "norm": norm(fan_out)}

    shapes, channels = {"stem": conv(7, 3, 64), "head": dense(2048, 1000)}, 64
    for stage, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)]):
        for index in range(blocks):
            block = {
                "a": conv(1, channels, width),
                "b": conv(3, width, width),
                "c": conv(1, width, 4 * width),
            }
            if index == 0:
                block["shortcut"] = conv(1, channels, 4 * width)
            shapes[f"block_{stage}_{index}"], channels = block, 4 * width
    return shapes


def transformer(layers, width, vocabulary, context):
    block = {
        "norm_1": norm(width),
        "qkv": dense(width, 3 * width),
        "out": dense(width, width),
        "norm_2": norm(width),
        "up": dense(width, 4 * width),
        "down": dense(4 * width, width),
    }
    ends = {"tokens": (vocabulary, width), "positions": (context, width), "norm": norm(width)}
    return ends | {f"layer_{index}": block for index in range(layers)}


SHAPES = {
    "mlp": mlp(),
    "small-300": transformer(25, 32, 100, 64),
    "resnet-50": resnet50(),
    "gpt-2": transformer(12, 768, 50257, 1024),
    # A few uneven leaves, on which nothing was tuned.
    "recommender": {
        "users": (150_001, 48),
        "items": (30_011, 48),
        "popularity": (30_011,),
        "tower": [dense(97, 777), dense(777, 333), dense(333, 1)],
    },
    "small-3000": transformer(250, 32, 100, 64),
}


def random_tree(name, seed, dtype=jnp.float32):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: jax.device_put((0.1 * rng.standard_normal(shape, np.float32)).astype(dtype)),
        SHAPES[name],
        is_leaf=lambda node: isinstance(node, tuple),
    )
