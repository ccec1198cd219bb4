"""A masked language model on padded sentences, trained with accumulation.

The loss is a mean over the hidden words, and batches differ in how many they have. `batch_weight` says so, which makes
each accumulated step, and the validation score, a true mean over words.
"""

import jax
import jax.numpy as jnp
import numpy as np

import gradx

PAD, HIDDEN, WORDS, LENGTH, WIDTH = 0, 1, 12, 10, 32


def sentences(count, generator):
    """Runs of consecutive words, padded to one length. Some words are hidden, and are the targets."""
    words = 2 + (generator.integers(WORDS, size=(count, 1)) + np.arange(LENGTH)) % (WORDS - 2)
    is_word = np.arange(LENGTH) < generator.integers(4, LENGTH + 1, size=(count, 1))
    is_target = is_word & (generator.random((count, LENGTH)) < 0.2)
    inputs = np.where(is_target, HIDDEN, np.where(is_word, words, PAD))
    return {"inputs": inputs, "words": words, "is_target": is_target}


def init(key):
    shapes = {"embedding": (WORDS, WIDTH), "context": (4 * WIDTH, WIDTH), "output": (WIDTH, WORDS)}
    keys = jax.random.split(key, len(shapes))
    return {name: 0.1 * jax.random.normal(key, shapes[name]) for name, key in zip(shapes, keys, strict=True)}


def loss_fn(params, batch):
    embedded = params["embedding"][jnp.pad(batch["inputs"], ((0, 0), (2, 2)))]
    neighbours = jnp.concatenate([embedded[:, start : start + LENGTH] for start in (0, 1, 3, 4)], axis=-1)
    logits = jax.nn.gelu(neighbours @ params["context"]) @ params["output"]
    losses = gradx.softmax_cross_entropy_with_integer_labels(logits, batch["words"])
    is_right = logits.argmax(axis=-1) == batch["words"]
    return losses.mean(where=batch["is_target"]), {"accuracy": is_right.mean(where=batch["is_target"])}


def targets(batch):
    return batch["is_target"].sum()


generator = np.random.default_rng(0)
train, validation = sentences(1024, generator), sentences(200, generator)
run = gradx.fit(
    loss_fn,
    init(jax.random.key(0)),
    gradx.MultiSteps(gradx.adamw(0.01), 4),
    train,
    epochs=4,
    batch_size=8,
    validation=validation,
    has_aux=True,
    batch_weight=targets,
)
print(run)
