from functools import partial

import jax.numpy as jnp

import gradx
from tests.catalogue.entry import Entry

RATE = {"learning_rate": 0.01}
BETAS = RATE | {"b1": 0.8, "b2": 0.95}
ADAM = BETAS | {"eps": 1e-7, "eps_root": 0.0}
DECAY = {"weight_decay": 0.1}
RMS = RATE | {"decay": 0.8, "eps": 1e-7, "initial_scale": 0.1}
NO_ORDER = {"complex": "It compares entries, and complex numbers have no order."}


def with_value(grads, params):
    return {"value": jnp.float32(0.05)}


def optimizer(name, arguments, static=None, **options):
    return Entry(name, partial(getattr(gradx, name.partition(":")[0]), **static or {}), arguments, **options)


ENTRIES = [
    optimizer("sgd", RATE),
    optimizer("sgd:nesterov", RATE | {"momentum": 0.8}, {"nesterov": True}),
    optimizer("adagrad", RATE | {"initial_accumulator_value": 0.2, "eps": 1e-7}),
    optimizer("rmsprop", RMS),
    optimizer("rmsprop:centered", RMS | {"momentum": 0.5}, {"centered": True, "eps_in_sqrt": False}),
    optimizer("adadelta", DECAY | {"learning_rate": 0.7, "rho": 0.8, "eps": 1e-5}),
    optimizer("adam", ADAM),
    optimizer("adamw", ADAM | DECAY, {"mask": "*kernel"}),
    optimizer("nadam", ADAM),
    optimizer("nadamw", ADAM | DECAY),
    optimizer("adabelief", BETAS | DECAY | {"eps": 1e-16, "eps_root": 1e-16}),
    optimizer("adamax", BETAS | {"eps": 1e-8}),
    optimizer("adamaxw", BETAS | DECAY | {"eps": 1e-8}),
    optimizer("adan", ADAM | DECAY | {"b3": 0.9}),
    optimizer("amsgrad", ADAM),
    optimizer("radam", ADAM | {"threshold": 4.5}),
    optimizer("yogi", BETAS | {"eps": 1e-3}),
    optimizer("optimistic_adam_v2", ADAM | {"alpha": 0.9, "beta": 0.5}),
    optimizer("lars", DECAY | {"learning_rate": 1.0, "trust_coefficient": 0.01, "eps": 0.0, "momentum": 0.8}),
    optimizer("lamb", ADAM | DECAY),
    optimizer("fromage", RATE | {"min_norm": 1e-6}),
    optimizer("novograd", ADAM | DECAY),
    optimizer(
        "adafactor",
        RATE
        | {"decay_rate": 0.7, "decay_offset": 0, "clipping_threshold": 0.9, "momentum": 0.5}
        | {"weight_decay_rate": 1e-3, "eps": 1e-30},
        {"min_dim_size_to_factor": 2},
    ),
    optimizer("sm3", RATE | {"momentum": 0.8, "eps": 1e-8}),
    optimizer("sign_sgd", RATE),
    optimizer("signum", RATE | {"beta": 0.8}),
    optimizer("lion", BETAS | DECAY),
    optimizer(
        "rprop",
        RATE | {"eta_minus": 0.6, "eta_plus": 1.1, "min_step_size": 1e-3, "max_step_size": 0.012},
        refuses=NO_ORDER,
    ),
    optimizer("noisy_sgd", RATE | {"eta": 0.1, "gamma": 0.5, "key": 3}),
    optimizer("optimistic_gradient_descent", RATE | {"alpha": 0.9, "beta": 0.5}),
    optimizer(
        "polyak_sgd", {"max_learning_rate": 0.5, "scaling": 0.9, "f_min": 0.01, "eps": 0.0}, extra=with_value
    ),
]
