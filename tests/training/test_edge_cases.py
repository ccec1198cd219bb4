"""Inputs that once gave a silently wrong run."""

import io
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import gradx
from gradx.drivers import data
from tests.helpers import import_nnx
from tests.training.problems import DATA, PARAMS, VALIDATION, X, Y, assert_close, evaluate, fit, loss

FRAME = pd.DataFrame(X, columns=["a", "b", "c"], index=np.arange(100, 140))
TARGET = pd.Series(Y, index=FRAME.index)


def test_the_range_test_reports_the_rates_that_were_used():
    def accumulating(learning_rate):
        return gradx.MultiSteps(gradx.sgd(learning_rate), 2)

    test = gradx.learning_rate_range_test(
        lambda w, batch: w**2, 1.0, accumulating, None, 40, low=1e-3, high=3.0
    )
    w, expected = 1.0, []
    for step, rate in enumerate(test.learning_rates):
        expected.append(w**2)
        w *= 1 - 2 * rate * (step % 2)
    np.testing.assert_allclose(test.losses, expected, rtol=1e-3, atol=1e-9)
    assert test.suggestion < 1


@pytest.mark.parametrize("as_batches", [False, True])
def test_a_nan_in_the_validation_data_is_named(as_batches):
    holed = np.where(X[35, 2] == X, np.nan, X)[32:], Y[32:]
    with pytest.raises(ValueError, match=r"nan in row 3 of (batch 0 of )?validation.*index 2"):
        fit(validation=[holed] if as_batches else holed, evaluate_every=4, patience=5)


def test_a_statistic_that_overflows_is_a_divergence():
    def growing(params, batch, stats):
        return loss(params, batch), {
            "total": stats["total"] * 1e10,
            "least": jnp.minimum(stats["least"], jnp.inf),
        }

    def train():
        return gradx.fit(
            growing, PARAMS, gradx.sgd(0.01), DATA, 9, model_state={"total": 1.0, "least": np.inf}
        )

    with pytest.warns(RuntimeWarning, match="diverged at step 3.*model_state/total"):
        train()
    assert jax.jit(train)().diverged_at == 3
    result = gradx.sweep(
        growing,
        PARAMS,
        gradx.sgd,
        DATA,
        {"learning_rate": [0.01]},
        9,
        model_state={"total": 1.0, "least": np.inf},
    )
    assert result.status[0, 0] == "diverged"


def test_every_evaluation_reaches_the_callback():
    seen = []
    run = fit(steps=None, epochs=20, validation=VALIDATION, callback=seen.append, callback_every=50)
    assert_close(
        [report.evaluation for report in seen if report.evaluation is not None], list(run.evaluations)
    )
    assert len(run.evaluations) == 20


def test_an_equinox_submodule_called_inference_is_no_switch():
    class Autoencoder(eqx.Module):
        inference: eqx.nn.Linear
        dropout: eqx.nn.Dropout

    def error(model, batch):
        return jnp.mean((jax.vmap(model.inference)(batch[0]).ravel() - batch[1]) ** 2)

    model = Autoencoder(eqx.nn.Linear(3, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5))
    run = gradx.fit(error, model, gradx.sgd(0.1), DATA, 3, validation=VALIDATION)
    assert run.eval_params.dropout.inference is True
    assert_close(run.eval_params.inference.weight, run.params.inference.weight)


def test_an_nnx_module_may_have_its_own_eval_and_variables_anywhere():
    nnx = import_nnx()

    class Net(nnx.Module):
        def __init__(self):
            self.w, self.dropout = nnx.Param(jnp.zeros(3)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def eval(self, x):
            return self.dropout(x) @ self.w

    def error(model, batch):
        model["calls"][...] += 1
        return jnp.mean((model["net"].eval(batch[0]) + model["shift"][...] - batch[1]) ** 2)

    model = {"net": Net(), "shift": nnx.BatchStat(jnp.ones(())), "calls": nnx.BatchStat(jnp.zeros(()))}
    run = gradx.fit(error, model, gradx.sgd(0.1), DATA, 3)
    assert run.eval_params["net"].dropout.deterministic
    assert (run.params["shift"][...], run.params["calls"][...]) == (1, 3)


def test_ordinary_tables_train():
    frame = pd.DataFrame({"a": pd.array(X[:, 0], "Float32"), "kind": np.where(X[:, 1] > 0, "up", "down")})
    table = pd.get_dummies(frame)
    ours, plain = (
        gradx.fit(loss, PARAMS, gradx.sgd(0.1), (x, Y), 3) for x in (table, table.to_numpy(np.float32))
    )
    assert_close(ours.params, plain.params)
    with pytest.raises(TypeError, match="'kind'"):
        gradx.fit(loss, PARAMS, gradx.sgd(0.1), (frame, Y), 3)


def test_labels_are_aligned_or_refused():
    def score(columns):
        validation = FRAME[columns], TARGET
        return gradx.fit(loss, PARAMS, gradx.sgd(0.1), (FRAME, TARGET), 3, validation=validation).evaluations

    assert_close(score(["c", "a", "b"]), score(["a", "b", "c"]))
    with pytest.raises(ValueError, match="order"):
        gradx.fit(loss, PARAMS, gradx.sgd(0.1), (FRAME, TARGET[::-1]), 3)
    with pytest.raises(ValueError, match="Subtract an offset"):
        gradx.fit(
            loss, PARAMS, gradx.sgd(0.1), (FRAME.astype(float).assign(b=1.7e9 + np.arange(40)), TARGET), 3
        )
    with pytest.warns(RuntimeWarning, match=r"row 7 \(labelled 107\)"):
        gradx.fit(loss, PARAMS, gradx.sgd(0.1), (FRAME, TARGET.mask(TARGET.index == 107)), 3)


def test_a_lane_that_failed_adds_nothing_to_the_gradient_of_another():
    def score(start, rate):
        return fit(gradx.sgd(rate), PARAMS | {"b": start}, evaluate=evaluate).evaluations[-1]

    beside = jax.jit(jax.grad(lambda start: jax.vmap(score, (None, 0))(start, jnp.array([0.01, 1e6]))[0]))(
        0.5
    )
    assert_close(
        beside, (score(0.75, 0.01) - score(0.25, 0.01)) / 0.5, 1e-3
    )  # The score is quadratic in the start.


@pytest.mark.parametrize("lib", [gradx, optax])
def test_a_rate_that_the_state_overrides_is_reported(lib):
    run = fit(lib.inject_hyperparams(lib.sgd)(0.1), steps=2)
    with pytest.warns(RuntimeWarning, match=r"state\.hyperparams"):
        fit(lib.inject_hyperparams(lib.sgd)(0.01), run.params, steps=2, state=run.state)


def test_each_lane_s_epoch_is_shuffled_once(monkeypatch):
    shuffles, block = [], data._block
    monkeypatch.setattr(data, "_block", lambda *arguments: shuffles.append(arguments) or block(*arguments))
    monkeypatch.setattr("gradx.training.traced_batches._WHOLE_RUN_ENTRIES", 0)
    rows = np.zeros(9001, np.float32)

    def train(key):
        return gradx.fit(
            lambda w, x: jnp.mean((w - x) ** 2), 1.0, gradx.sgd(0.1), rows, 100, 8, key=key
        ).params

    jax.block_until_ready(jax.vmap(train)(jax.random.split(jax.random.key(0), 7)))
    assert len(shuffles) == 7


def test_a_compiled_run_may_not_pass_the_last_step():
    run = fit(steps=2)

    def go_on(step):
        return fit(params=run.params, steps=5, state=run.state._replace(step=step)).params

    with pytest.raises(Exception, match=r"below 2\*\*31"):
        jax.block_until_ready(jax.jit(go_on)(jnp.int32(2**31 - 3)))


def test_scores_whose_names_collide_are_refused():
    with pytest.raises(ValueError, match="two scores named 'u/v'"):
        fit(evaluate=lambda params: {"u/v": 1.0, "u": {"v": 2.0}})


def test_a_bare_stream_as_stderr_does_no_harm(monkeypatch):
    monkeypatch.setattr(sys, "stderr", type("Sink", (), {"write": io.StringIO().write, "flush": print})())
    assert fit().status == "finished"


def test_a_loss_that_comes_back_up_in_a_healthy_game_is_not_blamed_on_the_rate():
    def game(w, step):
        return (w - 1) ** 2 * 1e-3 + jnp.abs(step / 100 - 1)

    run = gradx.fit(game, 0.0, gradx.sgd(0.1), steps=200, has_step=True)
    assert run.losses[-1] > 0.9 and run.diagnosis is None
