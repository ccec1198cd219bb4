import jax.numpy as jnp

import gradx
from tests.catalogue.entry import Entry
from tests.catalogue.optimizers import ADAM, BETAS, DECAY, RATE, optimizer

FALLBACK = {"adam_b1": 0.7, "adam_b2": 0.9, "adam_weight_decay": 0.05}
FACTORS = BETAS | DECAY | FALLBACK | {"eps": 1e-7, "shampoo_beta": 0.9, "precondition_every": 3}
AVERAGING = RATE | DECAY | {"warmup_steps": 2, "b1": 0.8, "weight_lr_power": 1.5}


def flat_value(grads, params):
    return {"value": jnp.float32(1)}


def sam(learning_rate, rho, sync_period):
    ascent = gradx.chain(gradx.normalize(), gradx.sgd(rho))
    return gradx.sam(gradx.sgd(learning_rate, 0.8), ascent, sync_period)


ENTRIES = [
    optimizer("muon", RATE | DECAY | FALLBACK | {"beta": 0.8, "eps": 1e-7, "adam_eps_root": 0.0}),
    optimizer(
        "normuon",
        RATE | DECAY | FALLBACK | {"beta": 0.8, "b2": 0.9, "consistent_rms": 0.2, "adam_learning_rate": 0.02},
        # As three columns, the kernel goes through the Gram form.
        {"matrices": gradx.by_path({"*kernel": gradx.MatrixAxes(0, 1, parts=3)}, "adam"), "ns_steps": 3},
    ),
    optimizer(
        "soap",
        FACTORS,
        refuses={"differentiation": "Eigenvectors have no derivative where eigenvalues repeat."},
    ),
    optimizer("shampoo", FACTORS | {"matrix_eps": 1e-3}),
    optimizer("kron", RATE | DECAY | FALLBACK | {"b1": 0.8, "precond_lr": 0.1, "fit_share": 0.6, "key": 3}),
    optimizer("mars", BETAS | DECAY | FALLBACK | {"gamma": 0.05, "eps": 1e-7}),
    optimizer("ademamix", ADAM | DECAY | {"b3": 0.99, "alpha": 3.0}),
    optimizer("adopt", BETAS | {"eps": 1e-6}),
    Entry(
        "prodigy",
        lambda b1, b2, **others: gradx.prodigy(betas=(b1, b2), **others),
        BETAS
        | DECAY
        | {"learning_rate": 0.9, "beta3": 0.9, "eps": 1e-7, "estim_lr0": 0.01, "estim_lr_coef": 0.9},
    ),
    optimizer("schedule_free_sgd", AVERAGING),
    optimizer("schedule_free_adamw", AVERAGING | {"b2": 0.95, "eps": 1e-7}),
    optimizer("adam_atan2", BETAS | DECAY | {"a": 1.2, "b": 0.9}),
    Entry("sam", sam, RATE | {"rho": 0.05, "sync_period": 2}),
    Entry(
        "reduce_on_plateau",
        lambda **arguments: gradx.chain(gradx.sgd(0.01), gradx.reduce_on_plateau(**arguments)),
        {"factor": 0.5, "rtol": 0.01, "atol": 0.0, "min_scale": 0.3}
        | {"patience": 1, "cooldown": 1, "accumulation_size": 1},
        extra=flat_value,
    ),
    Entry(
        "cautious_weight_decay",
        lambda **arguments: gradx.cautious(gradx.cautious_weight_decay(gradx.adamw(**arguments))),
        ADAM | DECAY,
    ),
    Entry(
        "quantized",
        lambda **arguments: gradx.quantized(gradx.adamw(**arguments)),
        ADAM | DECAY,
        refuses={"differentiation": "Its slots are integers."},
    ),
]
