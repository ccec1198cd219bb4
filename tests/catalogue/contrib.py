"""The methods that Optax keeps in `optax.contrib`, beyond those in methods.py, and `flatten`."""

import jax
import jax.numpy as jnp

import gradx
from tests.catalogue.entry import Entry
from tests.catalogue.optimizers import BETAS, DECAY, NO_ORDER, RATE, optimizer

NEAR_ONE = {"learning_rate": 0.9}
# The checks' gradients drift for ever, and at a rate near 1 these methods would follow them out of float16's range.
SLOW = {"learning_rate": 0.05}
MOMO = DECAY | {"lower_bound": -0.1}


def floats(tree):
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]


def with_value(grads, params):
    return {"value": jnp.float32(0.4)}


def with_curvature(grads, params):
    """Separable, so that the estimate does not depend on which signs are drawn."""
    return {"obj_fn": lambda point: sum((jnp.sum(jnp.float32(x.real) ** 2) for x in floats(point)), 0.0) * 40}


ENTRIES = [
    optimizer("acprop", BETAS | DECAY | {"eps": 1e-2, "eps_root": 1e-16}),
    optimizer("cocob", DECAY | NEAR_ONE | {"alpha": 20.0, "eps": 1e-7}),
    Entry(
        "dadapt_adamw",
        lambda b1, b2, **others: gradx.dadapt_adamw(betas=(b1, b2), **others),
        BETAS | DECAY | NEAR_ONE | {"eps": 1e-7, "estim_lr0": 0.01},
    ),
    Entry(
        "dog",
        lambda init_step, **others: gradx.dog(init_step=("heuristic", init_step), **others),
        DECAY | SLOW | {"init_step": 0.01, "eps": 1e-7},
    ),
    optimizer("dowg", DECAY | SLOW | {"init_estim_sq_dist": 0.01, "eps": 1e-4}),
    optimizer("scale_by_distance_over_gradients", {"reps_rel": 0.01, "eps": 1e-7, "global_scale": -0.05}),
    optimizer(
        "galore",
        RATE | DECAY | {"update_proj_gap": 7, "scale": 0.5},
        {"rank": 2},
        refuses={"differentiation": "Singular vectors have no derivative where their values repeat."},
    ),
    optimizer("madgrad", RATE | DECAY | {"momentum": 0.8, "eps": 1e-6}),
    Entry(
        "mechanize",
        lambda **arguments: gradx.mechanize(gradx.adam(1.0), **arguments),
        DECAY | {"eps": 1e-7, "s_init": 0.01},
    ),
    optimizer(
        "momo", MOMO | {"learning_rate": 0.1, "beta": 0.8}, {"adapt_lower_bound": True}, extra=with_value
    ),
    optimizer("momo_adam", MOMO | BETAS | {"eps": 1e-7}, extra=with_value),
    optimizer("simplified_ademamix", BETAS | DECAY | {"alpha": 2.0, "eps": 1e-7, "eps_root": 0.0}),
    optimizer(
        "sophia",
        BETAS | DECAY | {"eps": 1e-7, "gamma": 0.2, "clip_threshold": 0.9, "update_interval": 2},
        extra=with_curvature,
        refuses=NO_ORDER,
    ),
    Entry(
        "flatten",
        lambda **arguments: gradx.flatten(gradx.sgd(**arguments)),
        RATE | {"momentum": 0.8},
        refuses={"odd_leaves": "Every leaf in the vector needs a gradient."},
    ),
    Entry(
        "split_real_and_imaginary",
        lambda **arguments: gradx.split_real_and_imaginary(gradx.rprop(**arguments)),
        RATE | {"max_step_size": 0.02},
    ),
]
