"""Rules that no named optimizer contains, each before a rate, and the wrappers."""

from functools import partial

import jax
import jax.numpy as jnp

import gradx
from tests.catalogue.entry import Entry
from tests.catalogue.optimizers import NO_ORDER, with_value

LABELS = gradx.by_path({"*kernel": "matrix"}, default="other")


def rule(name, arguments=None, static=None, **options):
    def make(**values):
        return gradx.chain(getattr(gradx, name)(**values, **static or {}), gradx.sgd(0.01))

    return Entry(name, make, arguments or {}, **options)


def inner(learning_rate=0.01):
    return gradx.adam(learning_rate)


def wrapper(name, arguments=None, static=None, **options):
    def make(learning_rate, **values):
        return getattr(gradx, name.partition(":")[0])(inner(learning_rate), **values, **static or {})

    return Entry(name, make, {"learning_rate": 0.01} | (arguments or {}), **options)


def after_adam(name, make, arguments, **options):
    return Entry(name, lambda **values: gradx.chain(inner(), make(**values)), arguments, **options)


def is_even(step):
    return step % 2 == 0


def halve(update, param):
    return update / 2


def halve_all(updates, params):
    return jax.tree.map(lambda update: update / 2, updates)


def scheduled(peak_value, warmup_steps, decay_steps, step_size):
    schedule = gradx.warmup_cosine_decay_schedule(0.0, peak_value, warmup_steps, decay_steps, 1e-3)
    return gradx.chain(gradx.scale_by_adam(), gradx.scale_by_schedule(schedule), gradx.scale(-step_size))


def weighted(grads, params):
    return {"weight": jnp.float32(3)}


ENTRIES = [
    rule("adaptive_grad_clip", {"clipping": 0.5, "eps": 1e-3}),
    rule("apply_every", {"k": 3}),
    rule("centralize"),
    rule("clip", {"max_delta": 0.7}, refuses=NO_ORDER),
    rule("clip_by_global_norm", {"max_norm": 0.7}),
    rule("ema", {"decay": 0.8}),
    rule("normalize_by_update_norm", {"scale_factor": 0.5, "eps": 1e-6}),
    rule(
        "scale_by_param_block_norm",
        {"min_scale": 1e-3},
        exempt={
            "magnitudes": "Each step multiplies the params by the gradient, so the true result overflows."
        },
    ),
    rule("scale_by_polyak", {"max_learning_rate": 0.5}, extra=with_value),
    rule("snapshot", static={"measure_name": "size", "measure": gradx.tree.norm}),
    rule("stateless", static={"f": halve_all}),
    rule("stateless_with_tree_map", static={"f": halve}),
    rule("zero_nans"),
    rule("freeze", static={"mask": "*bias"}),
    after_adam("keep_params_nonnegative", gradx.keep_params_nonnegative, {}, refuses=NO_ORDER),
    after_adam("scale_by_path", lambda factor: gradx.scale_by_path({"*kernel": factor}), {"factor": 0.3}),
    after_adam("layerwise_decay", partial(gradx.layerwise_decay, layers=["*kernel"]), {"layer_decay": 0.7}),
    Entry(
        "scale_by_schedule",
        scheduled,
        {"peak_value": 0.02, "warmup_steps": 2, "decay_steps": 20, "step_size": 0.9},
    ),
    wrapper("apply_if_finite", {"max_consecutive_errors": 3}),
    wrapper("averaged", {"average_decay": 0.8, "average_from": 2}),
    wrapper("conditionally_mask", static={"should_transform_fn": is_even}),
    Entry(
        "conditionally_transform",
        lambda decay: gradx.chain(gradx.conditionally_transform(gradx.ema(decay), is_even), gradx.sgd(0.01)),
        {"decay": 0.8},
    ),
    wrapper("frozen", static={"selector": "*bias"}),
    wrapper("lookahead", {"sync_period": 3, "slow_step_size": 0.5}, {"reset_state": True}),
    wrapper(
        "MultiSteps",
        {"every_k_schedule": 2},
        {"should_skip_update_fn": gradx.skip_not_finite},
        extra=weighted,
    ),
    wrapper("with_norms"),
    wrapper("loss_scaled", {"initial_scale": 4.0, "growth_interval": 4, "factor": 1.02, "min_scale": 0.5}),
    wrapper("projected", static={"projection": gradx.projections.projection_l2_ball}),
    wrapper("proximal_l1", {"strength": 0.1}, refuses=NO_ORDER),
    Entry(
        "packed",
        lambda rate: gradx.packed(gradx.lamb(rate)),
        {"rate": 0.01},
        refuses={"odd_leaves": "A leaf with no gradient cannot keep its part of a shared buffer as it is."},
    ),
    Entry("inject_hyperparams", gradx.inject_hyperparams(gradx.adamw), {"learning_rate": 0.01, "b2": 0.9}),
    Entry(
        "named_chain",
        lambda rate: gradx.named_chain(("first", gradx.ema(0.5)), ("last", inner(rate))),
        {"rate": 0.01},
    ),
    Entry(
        "partition",
        lambda fast, slow: gradx.partition({"matrix": inner(fast), "other": gradx.sgd(slow)}, LABELS),
        {"fast": 0.01, "slow": 0.002},
    ),
]
