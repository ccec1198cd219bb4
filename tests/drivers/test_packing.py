"""The drivers pack small leaves while they train, and no result may show it."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.drivers import cache
from tests.catalogue import BY_NAME, DEFAULT

STEPS = 7
DATA = np.float32([0.5, 1.5])


def mixed_params():
    rng = np.random.default_rng(0)
    shapes = {"scalar": (), "bias": (3,), "twin": (3,), "kernel": (2, 3), "empty": (0, 2), "large": (1100,)}
    return {name: jnp.asarray(rng.normal(size=shape), jnp.float32) for name, shape in shapes.items()}


def bowl(params, batch):
    return sum(jnp.sum((leaf.astype(float) - batch.mean()) ** 2) for leaf in jax.tree.leaves(params)) / 100


def plain_loop(params, tx):
    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(bowl, allow_int=True)(params, DATA)
        extra = {"value": value, "grad": grads, "value_fn": lambda params: bowl(params, DATA)}
        updates, state = tx.update(grads, state, params, **{k: v for k, v in extra.items() if k in tx.needs})
        return (gradx.apply_updates(params, updates), state), None

    return jax.jit(lambda params: jax.lax.scan(step, (params, tx.init(params)), length=STEPS)[0])(params)


def packable_entries():
    for name, entry in BY_NAME.items():
        tx = entry.build()
        is_drivable = tx.needs <= {"value", "grad", "value_fn"} and not tx.traits.outermost
        if is_drivable and tx.pipeline.sees_only_entries():
            yield pytest.param(name, marks=() if name in DEFAULT else pytest.mark.thorough)


@pytest.mark.parametrize("name", list(packable_entries()))
def test_fit_gives_the_params_and_the_state_of_a_plain_loop(name):
    # A last stage that sets the step size makes an optimizer of any transformation.
    tx, params = gradx.chain(BY_NAME[name].build(), gradx.scale_by_learning_rate(0.5)), mixed_params()
    run = gradx.fit(bowl, params, tx, DATA, STEPS)
    chex.assert_trees_all_close(
        (run.params, run.state.opt_state), plain_loop(params, tx), rtol=1e-3, atol=1e-5
    )


def test_each_type_is_packed_apart_and_integers_are_left_alone():
    params = mixed_params()
    params = {"wide": params, "narrow": jax.tree.map(jnp.bfloat16, params), "count": jnp.int32(3)}
    tx = gradx.adamw(2**-7)
    run = gradx.fit(bowl, params, tx, DATA, STEPS)
    expected = plain_loop(params, tx)
    chex.assert_trees_all_equal_shapes_and_dtypes((run.params, run.state.opt_state), expected)
    # One rounding of a bfloat16 is 2**-8 of it.
    chex.assert_trees_all_close((run.params, run.state.opt_state), expected, rtol=2**-7, atol=2**-7)


def test_a_callback_changes_no_bit_of_the_result():
    def fit(**options):
        return gradx.fit(bowl, mixed_params(), gradx.adam(0.01), DATA, 2500, 1, **options)

    plain, watched = fit(), fit(callback=lambda report: None, callback_every=333)
    chex.assert_trees_all_equal(
        (plain.params, plain.state, plain.losses), (watched.params, watched.state, watched.losses)
    )


def test_small_leaves_of_many_shapes_share_the_kernels_of_adam(monkeypatch):
    params, jitted, texts = [jnp.ones(size) for size in range(2, 14)], cache.jitted, []

    def recorded(function, *static, **options):
        def call(*arguments):
            texts.append(jitted(function, *static, **options).lower(*arguments).compile().as_text())
            return jitted(function, *static, **options)(*arguments)

        return call

    monkeypatch.setattr(cache, "jitted", recorded)
    gradx.fit(bowl, params, gradx.adam(0.1), DATA, 1)
    (text,) = texts  # Nothing is compiled on the side.
    assert text.count(" sqrt(") == 1


class Total(NamedTuple):
    total: Any


class move_matrices_alone(gradx.Elementwise):
    def init_slots(self, param):
        return Total(jnp.zeros_like(param))

    def advance(self, grad, slots, at):
        return Total(slots.total + grad)

    def emit(self, grad, slots, at):
        return slots.total * (grad.ndim == 2)


def own_optimizer(learning_rate):
    return gradx.chain(move_matrices_alone(), gradx.scale_by_learning_rate(learning_rate))


DRIVERS = {
    "arrays": lambda params: gradx.fit(bowl, params, own_optimizer(0.5), DATA, STEPS).params,
    "loader": lambda params: gradx.fit(bowl, params, own_optimizer(0.5), iter([DATA] * STEPS)).params,
    "sweep": lambda params: (
        gradx.sweep(bowl, params, own_optimizer, DATA, gradx.grid(learning_rate=[0.5]), STEPS).best.params
    ),
}


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_users_rule_sees_each_leaf_in_its_own_shape(driver):
    params = [jnp.zeros((2,) * (1 + number % 2)) for number in range(12)]
    expected, _ = plain_loop(params, own_optimizer(0.5))
    assert expected[1].all() and not expected[0].any()
    chex.assert_trees_all_close(DRIVERS[driver](params), expected, rtol=1e-5)
