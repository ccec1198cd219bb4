"""Inputs on which an optimizer library can go silently wrong. Each function asserts the right value for `lib`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

from tests.helpers import assert_close, scan, updates_for

CASES = []
ONE = np.float32(1)
bf16, f16 = jnp.bfloat16, jnp.float16


def kind(name):
    def register(case):
        case.kind = name
        CASES.append(case)
        return case

    return register


def first_step(lib, tx, params, grads, **extra):
    return lib.apply_updates(params, tx.update(grads, tx.init(params), params, **extra)[0])


@kind("16-bit state")
def adam_settles_at_one_in_bfloat16(lib):
    assert_close(updates_for(lib.scale_by_adam(), np.ones(3000), bf16)[-1], 1, 0.01)


@kind("16-bit state")
def ema_settles_at_one_in_bfloat16(lib):
    assert_close(updates_for(lib.ema(0.999), np.ones(5000), bf16)[-1], 1, 0.01)


@kind("16-bit state")
def injected_adam_in_bfloat16(lib):
    assert_close(updates_for(lib.inject_hyperparams(lib.adam)(1e-3), [1], bf16), -1e-3, 0.01)


@kind("16-bit state")
def float16_gradient_of_a_float32_param(lib):
    assert_close(updates_for(lib.adam(1e-3), [1e-3], grad_dtype=f16), -1e-3, 1e-3)


@kind("16-bit state")
def float16_adam_with_the_default_eps(lib):
    assert_close(updates_for(lib.adam(1e-3), [0], f16), 0, 0, 0)


@kind("Lost steps")
def small_steps_add_up_in_bfloat16(lib):
    assert_close(
        float(scan(lib.sgd(1e-3), bf16(1), jnp.ones(500, bf16), apply=lib.apply_updates)[0]), 0.5, 0.005
    )


@kind("Dtype drift")
def float32_gradient_of_a_bfloat16_param(lib):
    assert_close(updates_for(lib.adam(0.25), [1, 1], bf16, jnp.float32), -0.25, 0.01)


@kind("Dtype drift")
def float32_array_as_b1(lib):
    assert_close(updates_for(lib.adam(0.25, b1=jnp.float32(0.9)), [1, 1], bf16), -0.25, 0.01)


@kind("Dtype drift")
def strict_promotion(lib):
    with jax.numpy_dtype_promotion("strict"):
        assert_close(updates_for(lib.adam(0.1), [1]), -0.1, 1e-4)


@kind("Overflow, underflow")
def clipping_a_huge_gradient(lib):
    assert_close(updates_for(lib.clip_by_global_norm(1), [[3e19, 4e19]])[0], np.array([0.6, 0.8]))


@kind("Overflow, underflow")
def clipping_in_float16(lib):
    assert_close(updates_for(lib.clip_by_global_norm(1), [[300, 400]], f16)[0], np.array([0.6, 0.8]), 1e-3)


@kind("Overflow, underflow")
def norm_of_many_bfloat16_leaves(lib):
    assert lib.global_norm([jnp.ones((), bf16)] * 400) == 20


@kind("Overflow, underflow")
def adam_on_a_huge_gradient(lib):
    _, state, updates = scan(lib.adam(1e-3), ONE, jnp.full(3, 1e30))
    assert_close(updates, -1e-3, 1e-4)
    assert all(np.isfinite(leaf) for leaf in jax.tree.leaves(state))


@kind("Overflow, underflow")
def lamb_on_a_tiny_gradient(lib):
    assert_close(updates_for(lib.lamb(0.1), [[1e-30, 1e-30]]), -0.1)


@kind("Cancellation")
def radam_with_b2_near_one(lib):
    assert_close(updates_for(lib.radam(1, b2=0.9999), [1, 1]), -1)


@kind("Cancellation")
def adam_with_b2_near_one(lib):
    assert_close(updates_for(lib.adam(1, b2=0.999999), [1]), -1)


@kind("Zero gradients")
def derivative_through_a_zero_gradient(lib):
    def final_loss(rate):
        tx, params = lib.adam(rate), jnp.array([1.0, 0.0])
        state = tx.init(params)
        for _ in range(2):
            updates, state = tx.update(2 * params, state, params)
            params = lib.apply_updates(params, updates)
        return jnp.sum(params**2)

    assert_close(jax.jit(jax.grad(final_loss))(0.1), -3.1858, 1e-4)


@kind("Wrong formula")
def rprop_steps_at_once(lib):
    assert_close(updates_for(lib.rprop(0.01), [2, 3, -1, -1]), np.array([-0.01, -0.012, 0, 0.006]))


@kind("Wrong formula")
def adan_weights_the_difference_by_b2(lib):
    assert_close(updates_for(lib.adan(1), [1, 3])[1], -0.8475, 1e-4)


@kind("Wrong formula")
def adadelta_without_a_rate_descends(lib):
    assert_close(updates_for(lib.adadelta(), [1]), -0.00316, 1e-3)


@kind("Poisoned state")
def accumulation_recovers_from_a_nan(lib):
    tx = lib.MultiSteps(lib.apply_if_finite(lib.sgd(1), 100), 2)
    assert_close(updates_for(tx, [np.nan, 1, 1, 1, 1, 1]), np.array([0, 0, 0, -1, 0, -1]))


def assert_vmap_equals_loop(function, values):
    assert_close(jax.vmap(function)(np.array(values)), np.array([function(value) for value in values]))


@kind("Not traceable")
def vmap_over_a_peak(lib):
    assert_vmap_equals_loop(lambda peak: lib.warmup_cosine_decay_schedule(0, peak, 2, 9)(5), [0.1, 0.2])


@kind("Not traceable")
def vmap_over_a_length(lib):
    assert_vmap_equals_loop(lambda steps: lib.linear_schedule(1, 0, steps)(5), [8, 20])


@kind("Not traceable")
def vmap_over_a_decay_rate(lib):
    assert_vmap_equals_loop(lambda rate: lib.exponential_decay(1, 2, rate)(5), [0.5, 0.9])


@kind("Not traceable")
def vmap_over_the_accumulation_count(lib):
    assert_vmap_equals_loop(lambda k: scan(lib.MultiSteps(lib.sgd(1), k), ONE, jnp.arange(6.0))[2], [2, 3])


@kind("Empty phases")
def warmup_of_no_steps(lib):
    assert lib.warmup_constant_schedule(0, 1, 0)(50) == 1


@kind("Odd leaves")
def integer_leaf(lib):
    assert first_step(lib, lib.adamw(0.1), jnp.int32(5), jnp.int32(0)) == 5


@kind("Odd leaves")
def float0_gradient(lib):
    assert first_step(lib, lib.adamw(0.1), jnp.int32(5), np.zeros((), jax.dtypes.float0)) == 5


@kind("Odd leaves")
def missing_gradient(lib):
    params = first_step(lib, lib.adamw(0.1), {"a": ONE, "b": ONE}, {"a": ONE, "b": None})
    assert params["a"] < 1 and params["b"] == 1


@kind("Odd leaves")
def complex_adadelta(lib):
    assert_close(updates_for(lib.adadelta(1), [1j], jnp.complex64), -0.00316j, 1e-3)


@kind("Freezing")
def masked_as_the_whole_optimizer(lib):
    with pytest.raises(ValueError, match=r"'b'.*frozen.*partition"):
        lib.masked(lib.sgd(0.1), {"a": True, "b": False}).init({"a": ONE, "b": ONE})


@kind("Freezing")
def frozen_leaves_stay_out_of_the_norm(lib):
    inner = lib.chain(lib.clip_by_global_norm(1), lib.sgd(1))
    # Optax has no `frozen`. Its usual idiom is to zero the updates afterwards.
    tx = (
        lib.frozen(inner, "b")
        if hasattr(lib, "frozen")
        else lib.chain(inner, lib.freeze({"a": False, "b": True}))
    )
    assert_close(first_step(lib, tx, {"a": ONE, "b": ONE}, {"a": ONE, "b": 100 * ONE}), {"a": 0, "b": 1})


@kind("Callables")
def injected_mask_function(lib):
    tx = lib.inject_hyperparams(lib.adamw)(
        1, weight_decay=0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    )
    assert_close(updates_for(tx, [[[0]]]), -0.1)


@kind("Callables")
def labels_shaped_like_a_module(lib):
    model = eqx.nn.Linear(1, 1, key=jax.random.key(0))
    labels = jax.tree.map(lambda leaf: "matrix" if leaf.ndim > 1 else "vector", model)
    tx = lib.partition({"matrix": lib.sgd(1), "vector": lib.set_to_zero()}, labels)
    moved = first_step(lib, tx, model, model)
    assert moved.weight == 0 and moved.bias == model.bias


def refuses(name, argument, make):
    def case(lib):
        with pytest.raises(ValueError, match=rf"{argument} must be .*in [\[(]"):
            make(lib)

    case.__name__ = name
    kind("Bad values")(case)


refuses("negative_rate", "learning_rate", lambda lib: lib.adam(-1e-3))
refuses("nan_rate", "learning_rate", lambda lib: lib.sgd(float("nan")))
refuses("b1_above_one", "b1", lambda lib: lib.adam(1e-3, b1=1.5))
refuses("negative_eps", "eps", lambda lib: lib.adam(1e-3, eps=-1e-8))
refuses("negative_clip_norm", "max_norm", lambda lib: lib.clip_by_global_norm(-1))
refuses("accumulating_nothing", "every_k_schedule", lambda lib: lib.MultiSteps(lib.sgd(1), 0))


@kind("Bad values")
def gradient_that_would_broadcast(lib):
    with pytest.raises(ValueError, match=r"'w' has shape \(3, 1\)"):
        first_step(lib, lib.sgd(0.1), {"w": jnp.ones(3)}, {"w": jnp.ones((3, 1))})


@kind("Bad values")
def rate_passed_to_update(lib):
    with pytest.raises((TypeError, ValueError), match="replace"):
        first_step(lib, lib.sgd(0.1), ONE, ONE, learning_rate=0.0)


def restore_adam_into(lib, tx):
    params = {"w": ONE}
    saved = scan(lib.adam(0.1), params, {"w": jnp.ones(3)})[1]
    restored = serialization.from_bytes(tx.init(params), serialization.to_bytes(saved))
    assert_close(lib.tree.get(restored, "mu"), {"w": 0.271})


@kind("Checkpoints")
def restore_after_adding_a_clip(lib):
    restore_adam_into(lib, lib.chain(lib.clip_by_global_norm(1), lib.adam(0.1)))


@kind("Checkpoints")
def restore_after_scheduling_the_rate(lib):
    restore_adam_into(lib, lib.adam(lib.linear_schedule(0.1, 0, 9)))


@kind("Checkpoints")
def adam_does_not_restore_into_adabelief(lib):
    with pytest.raises(ValueError, match="scale_by_belief"):
        restore_adam_into(lib, lib.adabelief(0.1))
