"""Whole models through `fit` and `sweep`, beside loops written by hand with Optax."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.helpers import import_nnx
from tests.training.problems import DATA, VALIDATION, X, Y, assert_close, assert_same, compilations

BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 40, 8)]
DECAY = {"learning_rate": 0.02, "weight_decay": 0.1}


def mean_square(predictions, batch):
    return jnp.mean((predictions.ravel() - batch[1]) ** 2)


def nnx_loss(model, batch):
    return mean_square(model(batch[0]), batch)


def nnx_model(key=0, rate=0.5):
    nnx = import_nnx()
    rngs = nnx.Rngs(key)
    first, last = nnx.Linear(3, 4, use_bias=False, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
    return nnx.Sequential(
        first, nnx.BatchNorm(4, momentum=0.9, rngs=rngs), nnx.Dropout(rate, rngs=rngs), last
    )


def numbers(model):
    leaves = jax.tree.leaves(import_nnx().state(model))
    return [jax.random.key_data(leaf) if gradx.drivers.leaves.is_key(leaf) else leaf for leaf in leaves]


def nnx_by_hand(model, batches, loss=nnx_loss):
    nnx = import_nnx()
    optimizer = nnx.Optimizer(model, optax.adamw(**DECAY), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, batch: optimizer.update(model, nnx.grad(loss)(model, batch)))
    for batch in batches:
        step(model, optimizer, batch)
    return model


def test_an_nnx_model_trains_as_by_hand_with_its_statistics_and_dropout_masks():
    model = nnx_model()
    before, modes = numbers(model), []

    def evaluate(model):
        modes.append((model.layers[1].use_running_average, model.layers[2].deterministic))
        return nnx_loss(model, VALIDATION)

    first = gradx.fit(nnx_loss, model, gradx.adamw(**DECAY), BATCHES, 7, evaluate=evaluate)
    with compilations() as names:
        run = gradx.fit(
            nnx_loss, first.params, gradx.adamw(**DECAY), BATCHES, 13, evaluate=evaluate, state=first.state
        )
    expected = nnx_by_hand(nnx_model(), BATCHES * 4)
    assert_close(numbers(run.params), numbers(expected))
    assert_same(numbers(model), before)
    assert (modes, names) == ([(True, True)] * 2, [])
    assert [one.layers[2].deterministic for one in (model, run.params, run.eval_params)] == [
        False,
        False,
        True,
    ]
    expected.eval()
    assert_close([run.evaluations[0], evaluate(run.eval_params)], [evaluate(expected)] * 2)


def test_an_nnx_sweep_equals_fit():
    def evaluate(model):
        return nnx_loss(model, VALIDATION)

    space, options = gradx.grid(learning_rate=[0.003, 0.02], rate=[0.1, 0.5]), {"evaluate": evaluate}
    result = gradx.sweep(
        nnx_loss,
        nnx_model,
        gradx.adamw,
        DATA,
        space,
        12,
        8,
        init_args="rate",
        strategy=gradx.halving(2),
        **options,
    )
    values, key = result.trial(result.best.index)
    tx = gradx.adamw(values["learning_rate"])
    run = gradx.fit(nnx_loss, nnx_model(key, values["rate"]), tx, DATA, 12, 8, key=key, **options)
    assert_close(numbers(result.best.params), numbers(run.eval_params))
    assert_close([result.best.score, evaluate(result.best.params)], [run.evaluations[0]] * 2)


def test_nnx_variables_that_are_shared_sown_or_rewritten_in_a_call():
    nnx = import_nnx()

    class Odd(nnx.Module):
        def __init__(self):
            self.first = self.again = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
            self.scale, self.fixed = nnx.Param(jnp.full(3, 2.0)), jnp.ones(3)

        def __call__(self, x):
            self.scale[...] = self.scale[...] / jnp.linalg.norm(self.scale[...])
            return self.again(jnp.tanh(self.first(x))) @ (self.scale[...] * self.fixed)

    def sowing(model, batch):
        model["net"].inputs = nnx.Intermediate(batch[0])
        return nnx_loss(model["net"], batch) + (model["offset"] - 1) ** 2

    run = gradx.fit(sowing, {"net": Odd(), "offset": 0.0}, gradx.adamw(**DECAY), BATCHES)
    model = run.params["net"]
    assert_close(numbers(model), numbers(nnx_by_hand(Odd(), BATCHES)))
    assert model.first is model.again
    assert run.params["offset"] > 0.05


def test_a_skipped_batch_leaves_nnx_statistics_alone_but_not_its_random_streams():
    bad = (X[:8] * np.nan, Y[:8])
    tx = gradx.apply_if_finite(gradx.adamw(**DECAY), 3)
    run = gradx.fit(nnx_loss, nnx_model(rate=1e-9), tx, [*BATCHES[:2], bad, *BATCHES[2:]])
    expected = nnx_by_hand(nnx_model(rate=1e-9), BATCHES)
    assert_close(numbers(run.params.layers[1]), numbers(expected.layers[1]))
    assert run.params.layers[2].rngs.count[...] == 6


class Net(eqx.Module):
    linear: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    attention: eqx.nn.MultiheadAttention
    tokens: int

    def __init__(self, key, p=0.0):
        self.linear, self.tokens = eqx.nn.Linear(3, 4, use_bias=False, key=key), 2
        self.norm, self.dropout = eqx.nn.BatchNorm(4, "batch", momentum=0.9, mode="batch"), eqx.nn.Dropout(p)
        self.attention = eqx.nn.MultiheadAttention(1, 2, key=key)

    def __call__(self, x, state, key):
        x, state = self.norm(self.linear(x), state)
        x = self.dropout(x, key=key).reshape(self.tokens, -1)
        return self.attention(x, x, x).sum(), state


def equinox_loss(model, batch, key, state):
    predictions, state = jax.vmap(model, (0, None, None), (0, None), axis_name="batch")(batch[0], state, key)
    return mean_square(predictions, batch), state


def equinox_score(model, state):
    return equinox_loss(model, VALIDATION, None, state)[
        0
    ]  # Without a key, dropout runs only in inference mode.


def test_an_equinox_model_trains_as_by_hand():
    model, state = eqx.nn.make_with_state(Net)(jax.random.key(0))
    options = {"has_key": True, "model_state": state, "evaluate": equinox_score}
    run = gradx.fit(equinox_loss, model, gradx.adamw(**DECAY), BATCHES, 10, **options)

    @eqx.filter_jit
    def step(model, state, slots, batch):
        grads, state = eqx.filter_grad(equinox_loss, has_aux=True)(model, batch, None, state)
        updates, slots = tx.update(grads, slots, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates), state, slots

    tx = optax.adamw(**DECAY)
    slots = tx.init(eqx.filter(model, eqx.is_inexact_array))
    for batch in BATCHES * 2:
        model, state, slots = step(model, state, slots, batch)
    assert_close(
        *(eqx.filter(pair, eqx.is_array) for pair in [(run.params, run.model_state), (model, state)])
    )
    assert_close(run.evaluations[0], equinox_score(eqx.nn.inference_mode(model), state))


def test_an_equinox_sweep_equals_fit_and_keeps_its_settings():
    def make(key):
        model = Net(key, 0.5)
        return model, eqx.nn.State(model)

    options = {"has_key": True, "evaluate": equinox_score}
    space = gradx.grid(learning_rate=[0.003, 0.02], weight_decay=0.1)
    result = gradx.sweep(equinox_loss, make, gradx.adamw, DATA, space, 10, 8, model_state=True, **options)
    values, key = result.trial(result.best.index)
    model, state = make(key)
    run = gradx.fit(
        equinox_loss, model, gradx.adamw(**values), DATA, 10, 8, key=key, model_state=state, **options
    )
    assert_close(
        *(jax.tree.leaves(eqx.filter(one, eqx.is_array)) for one in (result.best.params, run.eval_params))
    )
    assert_close(equinox_score(result.best.params, result.best.model_state), run.evaluations[0])
    assert [(x, type(x)) for x in (run.params.dropout.p, run.params.tokens)] == [(0.5, float), (2, int)]
    assert (run.params.dropout.inference, run.eval_params.dropout.inference) == (False, True)
    assert_same(run.params.norm.batch_state_index.init, model.norm.batch_state_index.init)


@pytest.mark.parametrize("apply", [gradx.apply_updates, eqx.apply_updates])
@pytest.mark.parametrize("wrap", [eqx.filter_jit, lambda step: step], ids=["jit", "eager"])
def test_a_loop_of_ones_own_trains_a_bare_float_but_no_setting(apply, wrap):
    class Scaled(eqx.Module):
        weight: jax.Array
        rates: list

    params = {"model": Scaled(jnp.ones(()), [0.5]), "bare": 1.0}
    tx = gradx.averaged(gradx.chain(gradx.add_decayed_weights(1.0), optax.sgd(0.5)), 0.0)

    @wrap
    def step(params, state):
        updates, state = tx.update(jax.tree.map(lambda leaf: 0.0, params), state, params)
        return apply(params, updates), state

    params, state = step(*step(params, tx.init(params)))
    for model in (params, gradx.eval_params(tx, state, params)):
        chex.assert_trees_all_close((model["bare"], model["model"].weight), (0.25, 0.25))
        assert repr(model["model"].rates) == "[0.5]"


@pytest.mark.parametrize(
    "tx",
    [
        gradx.conventions.pytorch.adamw(0.1),
        gradx.packed(gradx.adamw(0.1)),
        gradx.MultiSteps(gradx.packed(gradx.adamw(0.1)), 1),
        gradx.prodigy(weight_decay=0.1),
        gradx.schedule_free_adamw(0.1, weight_decay=0.1),
    ],
    ids=range(5),
)
def test_a_setting_changes_no_step(tx):
    linear = eqx.nn.Linear(2, 2, key=jax.random.key(0))

    @eqx.filter_jit
    def step(model):
        updates, _ = tx.update(eqx.filter(model, eqx.is_array), tx.init(model), model)
        return gradx.incremental_update(gradx.apply_updates(model, updates), model, 0.5)

    (moved, dropout), (alone,) = step((linear, eqx.nn.Dropout(0.5))), step((linear,))
    assert_close(moved, alone)
    assert repr(dropout.p) == "0.5"


def test_a_state_made_for_the_whole_model_is_taken_up():
    model, tx = (
        eqx.nn.Sequential([eqx.nn.Linear(3, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.0)]),
        gradx.adam(0.1),
    )

    def loss(model, batch):
        return mean_square(jax.vmap(model)(batch[0]), batch)

    given = gradx.fit(loss, model, tx, DATA, 3, state=gradx.FitState(0, tx.init(model)))
    assert_same(given.losses, gradx.fit(loss, model, tx, DATA, 3).losses)
