"""Each wrapper around an optimizer, on a small convex problem whose minimum is known.

The problems are built backwards from one answer. The loss is a bowl around it plus a slope, and the slope is what
the conditions of optimality require for the constraint or penalty at hand.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradx
from gradx.drivers.readings import loss_scale
from gradx.projections import projection_l2_ball, projection_non_negative
from tests.catalogue import CATALOGUE
from tests.catalogue.entry import Entry

STEPS = 2000
# The answer is feasible for every constraint here. The bias starts at its answer, so that it may be frozen.
ANSWER = {"bias": np.zeros(1, np.float32), "kernel": np.array([[0.5, 0, 0.15], [0, 0.3, 0.2]], np.float32)}
# Each row has the sum of the answer's, which `centralize` cannot change.
START = {"bias": ANSWER["bias"], "kernel": np.array([[0.1, 0.3, 0.25], [0.35, 0.05, 0.1]], np.float32)}
_ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(7, 7)))[0]
CURVATURE = (_ROTATION * np.linspace(2, 6, 7) @ _ROTATION.T).astype(np.float32)

STRENGTH = 0.5
KERNEL = ANSWER["kernel"]
FLAT = np.zeros_like(KERNEL)
INTO_THE_BOUNDS = np.where(KERNEL == 0, 1.0, 0).astype(np.float32)
OUT_OF_THE_BALL = -2 * KERNEL
AGAINST_THE_PENALTY = np.where(KERNEL == 0, 0.6, -1).astype(np.float32)


class Wrapping(NamedTuple):
    """`wrap` takes a function that builds the inner optimizer. `slope` is the loss's gradient at the answer."""

    wrap: Callable[..., Any]
    slope: np.ndarray = FLAT


def around(wrapper, *arguments, slope=FLAT, **options):
    return Wrapping(lambda build: wrapper(build(), *arguments, **options), slope)


def onto_the_ball(params):
    return projection_l2_ball(params, float(np.linalg.norm(KERNEL)))


def sharded(build):
    return gradx.shard_state(build(), jax.sharding.Mesh(jax.devices()[:1], ("data",)), "data")


ASCENT = gradx.chain(gradx.normalize(), gradx.sgd(0.005))
WRAPPINGS = {
    "MultiSteps": around(gradx.MultiSteps, 2),
    "apply_if_finite": around(gradx.apply_if_finite, 3),
    "averaged": around(gradx.averaged, 0.9),
    "cautious": around(gradx.cautious),
    "cautious_weight_decay": around(gradx.cautious_weight_decay),
    "conditionally_mask": around(gradx.conditionally_mask, lambda step: step % 4 > 0),
    "conditionally_transform": around(gradx.conditionally_transform, lambda step: step >= 0),
    "flatten": around(gradx.flatten),
    "frozen": around(gradx.frozen, "bias"),
    "inject_hyperparams": Wrapping(lambda build: gradx.inject_hyperparams(lambda: build())()),
    "keep_params_nonnegative": around(gradx.chain, gradx.keep_params_nonnegative(), slope=INTO_THE_BOUNDS),
    "lookahead": around(gradx.lookahead, 5, 0.5),
    "loss_scaled": around(gradx.loss_scaled),
    "masked": around(gradx.masked, "*"),
    "mechanize": around(gradx.mechanize),
    "named_chain": Wrapping(lambda build: gradx.named_chain(("only", build()))),
    "packed": around(gradx.packed),
    "partition": Wrapping(
        lambda build: gradx.partition(
            {"kernel": build(), "bias": gradx.set_to_zero()}, {key: key for key in START}
        )
    ),
    "projected:box": around(gradx.projected, projection_non_negative, slope=INTO_THE_BOUNDS),
    "projected:ball": around(gradx.projected, onto_the_ball, slope=OUT_OF_THE_BALL),
    "proximal_l1": around(gradx.proximal_l1, STRENGTH, slope=STRENGTH * AGAINST_THE_PENALTY),
    "quantized": around(gradx.quantized, 16),
    "sam": around(gradx.sam, ASCENT),
    "sam:opaque": around(gradx.sam, ASCENT, opaque_mode=True),
    "schedule_free": around(gradx.schedule_free, 1.0),
    "shard_state": Wrapping(sharded),
    "split_real_and_imaginary": around(gradx.split_real_and_imaginary),
    "with_norms": around(gradx.with_norms),
}

# The catalogue's values were chosen for a few steps. With these, each entry alone comes to rest at the answer.
SETTINGS = {
    "polyak_sgd": {"f_min": 0.0, "max_learning_rate": 0.1},
    "dog": {"learning_rate": 1.0},
    "scale_by_distance_over_gradients": {"global_scale": -1.0},
    "conventions.pytorch.adagrad": {"lr": 0.05, "lr_decay": 0.0},
    "adadelta": {"eps": 1e-7},
    "conventions.textbook.adadelta": {"eps": 1e-7},
    "conventions.pytorch.adadelta": {"eps": 1e-7},
    "conventions.keras.adadelta": {"epsilon": 1e-7},
    "dowg": {"learning_rate": 1.0},
    "adagrad": {"learning_rate": 0.05},
    "conventions.textbook.adagrad": {"learning_rate": 0.05},
    "conventions.keras.adagrad": {"learning_rate": 0.05},
    "sm3": {"learning_rate": 0.05},
    "scale_by_polyak": {"f_min": -1.0, "max_learning_rate": 2.0},
    "kron": {"learning_rate": 0.003},
    "prodigy": {"learning_rate": gradx.cosine_decay_schedule(1.0, STEPS)},
    "signum": {"learning_rate": 0.003},
    "simplified_ademamix": {"learning_rate": 0.003},
}
# The catalogue lacks constraints that bind, a stage that takes its own gradients, and stages that declare nothing.
MORE_ENTRIES = [
    Entry("projected:box", lambda: gradx.projected(gradx.adam(0.01), projection_non_negative)),
    Entry("projected:ball", lambda: gradx.projected(gradx.adam(0.01), onto_the_ball)),
    Entry("sam:opaque", lambda: gradx.sam(gradx.adam(0.01), ASCENT, opaque_mode=True)),
    Entry("optax.adam", lambda: optax.chain(optax.clip_by_global_norm(5.0), optax.adam(0.01))),
    Entry("optax.sgd", lambda: optax.sgd(0.01, momentum=0.8)),
    Entry("optax.muon", lambda: optax.contrib.muon(0.005)),
    Entry("optax.schedule_free_sgd", lambda: optax.contrib.schedule_free_sgd(0.05)),
]
ENTRIES = {entry.name: entry for entry in CATALOGUE + MORE_ENTRIES}
OWN_SLOPES = {
    "keep_params_nonnegative": INTO_THE_BOUNDS,
    "projected:box": INTO_THE_BOUNDS,
    "projected:ball": OUT_OF_THE_BALL,
    "proximal_l1": ENTRIES["proximal_l1"].arguments["strength"] * AGAINST_THE_PENALTY,
}
MAXIMIZING = {"conventions.pytorch.adam"}


def builder(entry):
    """Weight decay would move the answer, so it is left at 0."""
    no_decay = {name: 0.0 for name in entry.arguments if "weight_decay" in name}
    return lambda: entry.build(**no_decay | SETTINGS.get(entry.name, {}))


@jax.jit
def bowl_and_gradient(params, slope, sign):
    """The gradient is written out, and uses no matrix product, which makes it quicker to compile."""
    offset = jnp.concatenate([params["bias"], (params["kernel"] - KERNEL).ravel()])
    pull, tilt = jnp.sum(CURVATURE * offset, axis=1), jnp.append(0, slope)
    gradient = sign * (pull + tilt)
    value = sign * jnp.sum((pull / 2 + tilt) * offset)
    return value, {"bias": gradient[:1], "kernel": gradient[1:].reshape(KERNEL.shape)}


def descent(tx, slope, sign=1.0):
    """A traced function from the start to `eval_params`, after a run in which `tx` gets what `fit` would pass."""

    def step(_, carry):
        params, state = carry
        value, grads = bowl_and_gradient(params, slope, sign)
        if (scale := loss_scale(state)) is not None:
            grads = jax.tree.map(lambda grad: grad * scale, grads)
        extra = {
            "value": value,
            "grad": grads,
            "value_fn": lambda point: bowl_and_gradient(point, slope, sign)[0],
        }
        if "per_example_grads" in tx.needs:
            grads = jax.tree.map(lambda grad: jnp.stack([grad] * 8), grads)
        extra = {name: given for name, given in extra.items() if name in tx.needs}
        updates, state = tx.update(grads, state, params, **extra)
        return jax.tree.map(jax.lax.add, params, updates), state

    @jax.jit
    def run(params):
        params, state = jax.lax.fori_loop(0, STEPS, step, (params, tx.init(params)))
        return gradx.eval_params(tx, state, params)

    run.trace(START)
    return run


def descent_of(wrapping, entry):
    """`descent` for the pair with these names. One that is refused raises."""
    tx = gradx.as_stage(WRAPPINGS[wrapping].wrap(builder(ENTRIES[entry])))
    slope = WRAPPINGS[wrapping].slope + OWN_SLOPES.get(entry, FLAT)
    return descent(tx, slope, -1.0 if entry in MAXIMIZING else 1.0)


def errors(descents):
    """For each run, the largest distance of any entry from the answer. One program for all is quicker to compile."""
    ends = jax.jit(lambda start: [run(start) for run in descents])(START)
    return [float(np.max(np.abs(flat(end) - flat(ANSWER)))) for end in ends]


def flat(params):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])
