import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import optimistix
import pytest
from numpyro.infer import SVI, Trace_ELBO, autoguide

import gradx
from tests.helpers import ADAM_TOLERANCE, assert_close

X = np.random.default_rng(0).normal(size=(8, 2)).astype(np.float32)


@pytest.mark.parametrize("compile", [eqx.filter_jit, lambda function: function])
def test_equinox_trains_as_with_optax(compile):
    start = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    arrays = eqx.filter(start, eqx.is_array)
    module_mask = jax.tree.map(lambda leaf: leaf.ndim > 1, arrays)

    def train(tx, visible):
        @compile
        def step(model, state):
            grads = eqx.filter_grad(lambda model: jnp.sum(jax.vmap(model)(X) ** 2))(model)
            updates, state = tx.update(grads, state, visible(model))
            return eqx.apply_updates(model, updates), state

        model, _ = step(*step(start, tx.init(visible(start))))
        return eqx.filter(model, eqx.is_array)

    expected = train(
        optax.adamw(0.1, weight_decay=0.5, mask=lambda _: module_mask), lambda m: eqx.filter(m, eqx.is_array)
    )
    by_module = train(
        gradx.adamw(0.1, weight_decay=0.5, mask=module_mask), lambda m: eqx.filter(m, eqx.is_array)
    )
    by_path = train(gradx.adamw(0.1, weight_decay=0.5, mask="*weight"), lambda model: model)
    assert_close((by_module, by_path), (expected, expected), atol=ADAM_TOLERANCE)


def test_numpyro_svi():
    def model():
        numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal(0, 10)), 1), obs=3 + X[:, 0])

    def infer(tx):
        return SVI(model, autoguide.AutoNormal(model), tx, Trace_ELBO()).run(
            jax.random.key(0), 100, progress_bar=False
        )

    assert_close(infer(gradx.to_optax(gradx.adam(0.1))).params, infer(optax.adam(0.1)).params, 1e-3)


def test_optimistix():
    solver = optimistix.OptaxMinimiser(gradx.sgd(0.1, 0.5), rtol=1e-6, atol=1e-6)
    solution = optimistix.minimise(lambda y, _: jnp.sum((y - 3) ** 2), solver, jnp.zeros(2))
    assert_close(solution.value, 3, 1e-4)


def test_extra_arguments_cross_in_both_directions():
    for tx in (optax.chain(gradx.to_optax(gradx.polyak_sgd())), gradx.chain(optax.polyak_sgd())):
        assert tx.update(2.0, tx.init(1.0), 1.0, value=1.0)[0] == pytest.approx(-0.5)


def test_optaxs_own_wrappers_and_tools_take_ours():
    params = {"w": jnp.ones(2)}
    tx = optax.MultiSteps(optax.inject_hyperparams(gradx.adam)(0.5), 1)
    updates, state = jax.jit(tx.update)(params, tx.init(params), params)
    assert_close((updates, optax.tree.get(state, "mu")), ({"w": -0.5}, {"w": 0.1}))
    adam = gradx.adam(0.5)
    assert optax.tree.map_params(adam, lambda _: "slot", adam.init(params)).nu == {"w": "slot"}
