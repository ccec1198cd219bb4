"""`fit` under `jit`, `vmap` and `grad`, beside plain calls and finite differences."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.training import traced_batches
from tests.drivers.test_models import nnx_loss, nnx_model, numbers
from tests.training.problems import (
    DATA,
    PARAMS,
    VALIDATION,
    X,
    Y,
    assert_close,
    compilations,
    evaluate,
    fit,
    loss,
)
from tests.training.test_fitting import hidden_fault


def outcome(run):
    fields = (
        "params",
        "state",
        "eval_params",
        "model_state",
        "losses",
        "metrics",
        "evaluations",
        "evaluation_steps",
    )
    return [getattr(run, name) for name in (*fields, "diverged")]


def assert_lanes_are_plain_calls(train, values, tolerance=1e-4):
    runs = jax.jit(jax.vmap(train))(values)
    for index, value in enumerate(values):
        with warnings.catch_warnings(action="ignore"):
            plain = train(value)
        assert runs.status[index] == plain.status
        assert_close(outcome(runs.lane(index)), outcome(plain), tolerance)
    return runs


def test_each_lane_is_a_plain_call_also_where_it_diverges():
    def train(rate):
        return fit(gradx.with_norms(gradx.sgd(rate, 0.5)), steps=53, evaluate=evaluate)

    runs = assert_lanes_are_plain_calls(train, jnp.array([0.01, 0.1, 8.0, 1e30]), 1e-3)
    assert runs.diverged.tolist() == [False, False, True, True]
    assert (np.isfinite(runs.losses).sum(axis=1) == runs.step).all()
    assert repr(runs) == "Run(4 lanes: 2 diverged, 2 finished)"
    with pytest.raises(ValueError, match=r"lane\(i\)"):
        runs.to_dataframe()


def test_a_nan_gradient_under_a_finite_loss_is_found_at_its_step():
    def train(bad):
        rows = jnp.where(jnp.arange(40) == bad, -1.0, 1.0)
        params = {"seen": 1.0, "hidden": 9.0}
        return gradx.fit(
            lambda params, batch: hidden_fault(params, batch[0]), params, gradx.sgd(0.01), rows, 40, 1
        )

    assert assert_lanes_are_plain_calls(train, jnp.array([0, 7, 31, 99])).diverged.sum() == 3


@pytest.mark.parametrize("longest_table", [2**20, 0])
def test_keys_decide_the_same_batches_and_noise(longest_table, monkeypatch):
    monkeypatch.setattr(traced_batches, "_WHOLE_RUN_ENTRIES", longest_table)

    def noisy(params, batch, key, seen):
        return loss(params, batch), {"y": batch[1], "noise": jax.random.key_data(key) % 97}, seen + 1

    def train(seed):
        options = {"has_key": True, "has_aux": True, "model_state": 0}
        return gradx.fit(noisy, PARAMS, gradx.sgd(0.05), DATA, 20, 5, key=seed, **options)

    assert_lanes_are_plain_calls(train, jnp.arange(2))


def test_a_continued_run_evaluates_when_a_plain_one_does_and_tells_a_plateau():
    def train(rate, params=PARAMS, steps=42, **options):
        tx = gradx.chain(gradx.sgd(rate), gradx.reduce_on_plateau(0.5, patience=1, rtol=0.2))
        return fit(tx, params, steps=steps, validation=VALIDATION, evaluate_every=2, **options)

    first = train(0.1, steps=3)
    runs = assert_lanes_are_plain_calls(
        lambda rate: train(rate, first.params, state=first.state), jnp.array([0.05, 0.2])
    )
    assert (runs.metrics["learning_rate"][:, -1] < 0.01).all()


def test_two_halves_in_one_program_equal_the_whole():
    def halves(rate):
        first = fit(gradx.sgd(rate), steps=7)
        return fit(gradx.sgd(rate), first.params, steps=13, state=first.state)

    run = jax.jit(halves)(0.05)
    assert (run.step, run.status) == (20, "finished")
    assert_close(run.params, fit(gradx.sgd(0.05)).params)
    assert run.to_dataframe()["step"].tolist() == list(range(8, 21))


@pytest.mark.parametrize(
    "train",
    [
        lambda value: gradx.fit(
            lambda params, batch: value * loss(params, batch), PARAMS, gradx.sgd(0.1), DATA, 3
        ),
        lambda value: gradx.fit(loss, PARAMS, optax.sgd(value), DATA, 3),
        lambda value: gradx.fit(
            loss, PARAMS, gradx.sgd(0.1), DATA, 3, evaluate=lambda params: value * params["b"]
        ),
    ],
)
def test_a_value_that_only_a_closure_holds_is_mapped_too(train):
    values = np.array([0.1, 0.3], np.float32)
    runs = jax.vmap(train)(values)
    assert_close(outcome(runs.lane(1)), outcome(train(values[1])))


def test_an_eager_vmap_compiles_once_and_an_eager_grad_sees_a_changed_rule():
    def losses(seed):
        return fit(gradx.sgd(0.1), key=seed).losses

    jax.vmap(losses)(np.arange(2))
    with compilations() as names:
        again = jax.vmap(losses)(np.arange(2, 4))
    assert names == []
    assert_close(again[1], losses(3))

    def end(start, slope):
        shown = jax.custom_jvp(lambda x: x)
        shown.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return gradx.fit(lambda x: x, start, gradx.sgd(1.0), steps=1, evaluate=shown).evaluations[0]

    assert [jax.grad(end)(0.0, slope) for slope in (2, 3)] == [2, 3]


def test_gradients_agree_with_finite_differences(x64):
    def final(point):
        rate, b1, shift, gain = point
        params, data = {"w": jnp.full(3, shift), "b": 0.0}, (X * gain, Y)
        run = gradx.fit(
            loss, params, gradx.adam(rate, b1), data, 38, 8, validation=VALIDATION, evaluate_every=19
        )
        return run.evaluations.sum() + run.losses.mean() + run.params["b"]

    point, nudges = np.array([0.05, 0.8, 0.2, 1.1]), 1e-6 * np.eye(4)
    both = jax.jit(jax.value_and_grad(final))
    differences = [(both(point + nudge)[0] - both(point - nudge)[0]) / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(both(point)[1], differences, rtol=1e-6)


def test_a_lane_that_diverged_has_no_derivative_and_spoils_no_other():
    def end(rate):
        return gradx.fit(lambda x: x**2, 1.0, gradx.sgd(rate), steps=40).params

    rates = jnp.array([0.01, 1e3])
    for derivative in (jax.grad, jax.jacfwd):
        calm, wild = jax.jit(jax.vmap(derivative(end)))(rates)
        assert_close(calm, -80 * 0.98**39)
        assert np.isnan(wild)


@pytest.mark.cpu_only
def test_a_gradient_s_memory_grows_with_the_root_of_the_steps():
    def memory(steps):
        def end(rate):
            return gradx.fit(
                lambda x: jnp.sin(x).sum(), jnp.ones(4096), gradx.sgd(rate), steps=steps
            ).params.sum()

        return jax.jit(jax.grad(end)).lower(0.1).compile().memory_analysis().temp_size_in_bytes

    assert memory(10_000) < 11 * memory(100) < 11 * 100 * 4 * 4096


def test_an_nnx_model_with_statistics_and_dropout():
    def train(rate):
        return gradx.fit(
            nnx_loss, nnx_model(), gradx.averaged(gradx.sgd(rate)), DATA, 6, 8, validation=VALIDATION
        )

    lane, plain = jax.jit(jax.vmap(train))(jnp.array([0.01, 0.05])).lane(1), train(0.05)
    assert_close(
        *([numbers(run.params), numbers(run.eval_params), run.evaluations] for run in (lane, plain)), 1e-4
    )


def test_an_ensemble_of_equinox_models():
    def model_loss(model, batch):
        return jnp.mean((jax.vmap(model)(batch[0]) - batch[1]) ** 2)

    model = eqx.nn.MLP(3, "scalar", 4, 1, key=jax.random.key(0))

    def train(key):
        return gradx.fit(model_loss, model, gradx.sgd(0.1), DATA, 6, 8, key=key)

    keys = jax.random.split(jax.random.key(0), 2)
    lane = eqx.filter_jit(eqx.filter_vmap(train))(keys).lane(1)
    assert_close(lane.params(X[0]), train(keys[1]).params(X[0]))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"callback": print}, "callback"),
        ({"checkpoint_dir": "unused"}, "checkpoint_dir"),
        ({"progress": True}, "progress"),
        ({"mesh": jax.make_mesh((1,), ("data",))}, "mesh"),
        ({"data": [DATA]}, "an iterable as data"),
        ({"validation": [DATA]}, "an iterable as validation"),
        ({"evaluate": lambda params: np.linalg.norm(params["w"])}, "an evaluate that needs the host"),
    ],
)
def test_what_needs_the_host_is_refused_by_name(transform, options, name, tmp_path, monkeypatch):
    def train(weight):
        arguments = {
            "data": DATA,
            "steps": 0 if "evaluate" not in options and "data" not in options else 1,
        } | options
        return gradx.fit(lambda *both: weight * loss(*both), PARAMS, gradx.sgd(0.1), **arguments).params["b"]

    monkeypatch.chdir(tmp_path)
    with pytest.raises(TypeError, match=f"cannot take {name}"):
        jax.eval_shape(transform(train), 1.0) if "evaluate" in options else transform(train)(1.0)
    assert not list(tmp_path.iterdir())
