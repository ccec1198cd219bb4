"""Each call sees what its functions read now, and compiles only what is new."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.drivers import cache
from tests.training.problems import DATA, PARAMS, X, Y, assert_close, compilations, evaluate, fit, loss

# Each gives the minimum of a function of two variables.
DRIVERS = {
    "fit": lambda fn, lib: (
        gradx.fit(lambda x, _: fn(x), np.zeros(2), lib.sgd(lambda count: 0.25), None, 40).params
    ),
    "stream": lambda fn, lib: gradx.fit(lambda x, _: fn(x), np.zeros(2), lib.sgd(0.25), [(), ()], 40).params,
    "sweep": lambda fn, lib: (
        gradx.sweep(
            lambda x, _: fn(x), lambda key: jnp.zeros(2), lib.sgd, None, {"learning_rate": [0.2, 0.25]}, 40
        ).best.params
    ),
    "map_trials": lambda fn, lib: gradx.map_trials(
        lambda a: -a * jax.grad(fn)(jnp.zeros(2)), {"a": [0.5, 1]}
    )[0],
    "minimize": lambda fn, lib: gradx.minimize(fn, np.zeros(2), lib.sgd(lambda count: 0.25)).x,
}


@pytest.mark.parametrize("driver", DRIVERS)
def test_new_arrays_lambdas_and_optax_optimizers_are_seen_and_compile_nothing(driver):
    def solve(target):
        return DRIVERS[driver](lambda x: jnp.sum(jax.nn.relu(x - target + 9) ** 2 - 18 * x), optax)

    target = np.float32([1, 2])
    assert_close(solve(target), target, 1e-3)
    others = [jnp.array([3.0, -1.0]), target]
    target += 1  # In place.
    with compilations() as names:
        found = list(map(solve, others))
    assert names == []
    assert_close(found, others, 1e-3)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_changed_number_or_derivative_rule_is_seen(driver):
    reads = {"target": 1.0, "tilt": 0.0}

    @jax.custom_jvp
    def square(x):
        return x**2

    square.defjvp(lambda x, dx: (square(*x), (2 * x[0] - reads["tilt"]) * dx[0]))

    def bowl(x):
        return square(x - reads["target"]).sum()

    for change, expected in [({}, 1), ({"target": 3.0}, 3), ({"tilt": 2.0}, 4)]:
        reads |= change
        assert_close(DRIVERS[driver](bowl, gradx), np.full(2, expected), 2e-2)


def test_a_changed_schedule_or_mask_is_seen():
    reads = {"rate": 0.0, "name": "w"}
    tx = gradx.frozen(
        gradx.sgd(lambda count: reads["rate"]), lambda params: {k: k == reads["name"] for k in params}
    )
    for change, expected in [({}, [0, 0]), ({"rate": 1.0}, [-1, 0]), ({"name": "b"}, [0, -1])]:
        reads |= change
        run = gradx.fit(lambda p, _: p["b"] + p["w"], {"b": 0.0, "w": 0.0}, tx, None, 1)
        solution = gradx.minimize(lambda p: p["b"] + p["w"], {"b": 0.0, "w": 0.0}, tx, max_steps=1)
        assert list(run.params.values()) == list(solution.x.values()) == expected


def test_each_fold_is_scored_on_its_own_rows_by_plain_python():
    seen = []

    def val_loss(params):
        seen.append(float(params["b"]))
        return loss(params, validation)

    for first in (0, 8, 16):
        validation = X[first : first + 8], Y[first : first + 8]
        run = fit(evaluate=val_loss, evaluate_every=10)
        assert_close(run.evaluations[-1], loss(run.params, validation))
    assert len(seen) == 6


def test_a_second_sweep_with_other_values_data_and_keys_compiles_nothing():
    def sweep(rates, data, key):
        return gradx.sweep(
            loss,
            lambda key: PARAMS,
            gradx.adam,
            data,
            {"learning_rate": rates},
            9,
            8,
            key=key,
            evaluate=evaluate,
        )

    sweep([0.1, 0.2], DATA, 0)
    with compilations() as names:
        result = sweep([0.3, 0.01], (X[8:], Y[8:]), 1)
    assert names == []
    assert_close(
        result.best.params, gradx.fit(loss, PARAMS, gradx.adam(0.3), (X[8:], Y[8:]), 9, 8, key=1).params
    )


def test_a_new_float_in_args_compiles_nothing():
    def fn(x, scale):
        return jnp.sum((x - 0.5 * scale) ** 2.0) + 0 * jax.nn.logsumexp(x)

    gradx.minimize(fn, np.zeros(2), args=(3.0,))
    with compilations() as names:
        assert_close(gradx.minimize(fn, np.zeros(2), args=(5.0,)).x, np.full(2, 2.5), 1e-3)
    assert names == []


def test_the_cache_is_bounded_and_holds_none_of_the_users_arrays(monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 3)
    cache.clear()
    gc.freeze()  # Or each collection would walk all that earlier tests have left.
    client, arrays, programs = jax.devices()[0].client, [], []

    def train(number, target):
        arrays.append(weakref.ref(target))
        gradx.fit(lambda x, _: (number + 2) * jnp.sum(x * target), 0.0, optax.sgd(0.1), None, 1)

    for number in range(6):
        train(number, jnp.full(500, 1.0))
        gc.collect()
        programs.append(len(client.live_executables()))
    assert programs[-1] <= programs[2]
    assert [array() for array in arrays] == [None] * 6


def test_a_loss_with_a_shortcut_for_large_inputs_compiles_once_in_a_sweep():
    def cross_entropy(logits):
        return gradx.softmax_cross_entropy(logits, jnp.full_like(logits, 0.01)).mean()

    def study():
        return gradx.sweep(
            cross_entropy, np.zeros((200, 100)), gradx.sgd, gradx.grid(learning_rate=[0.1, 1]), 1
        )

    study()
    with compilations() as names:
        assert_close(study().best.score, np.log(100))
    assert names == []
