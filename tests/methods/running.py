import jax
import numpy as np

import gradx


def noise(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def noise_like(tree, steps=None, seed=1):
    """Noise for each leaf, with a first axis of `steps` if given."""
    leaves, structure = jax.tree.flatten(tree)
    lead = () if steps is None else (steps,)
    return structure.unflatten(noise(*lead, *np.shape(x), seed=seed + i) for i, x in enumerate(leaves))


def run(tx, params, grads, gradient=lambda params, grads: grads, extra=lambda params, grads: {}):
    """The params and the state after each of a stack of gradients. It takes Optax's transformations too."""

    def step(carry, grads):
        params, state = carry
        updates, state = tx.update(gradient(params, grads), state, params, **extra(params, grads))
        carry = gradx.apply_updates(params, updates), state
        return carry, carry

    steps = jax.jit(lambda params, grads: jax.lax.scan(step, (params, tx.init(params)), grads)[1])
    return steps(params, grads)


def at(index, stacked):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], stacked)


def first_update(tx, grads):
    return jax.jit(lambda grads: tx.update(grads, tx.init(grads), grads)[0])(grads)
