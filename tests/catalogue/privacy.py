import jax
import jax.numpy as jnp

from tests.catalogue.optimizers import RATE, optimizer


def two_examples(grads, params):
    def stacked(grad):
        return grad if jnp.result_type(grad) == jax.dtypes.float0 else jnp.stack([grad, grad / 8])

    return {"per_example_grads": jax.tree.map(stacked, grads)}


ENTRIES = [
    optimizer(
        "dpsgd",
        RATE | {"l2_norm_clip": 0.9, "noise_multiplier": 0.3, "key": 3, "momentum": 0.8},
        extra=two_examples,
    ),
]
