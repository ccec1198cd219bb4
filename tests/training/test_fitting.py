import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.training.problems import (
    DATA,
    PARAMS,
    X,
    Y,
    assert_close,
    assert_same,
    compilations,
    descend,
    evaluate,
    fit,
    loss,
)


def test_full_batch_equals_gradient_descent_in_numpy():
    run = gradx.fit(loss, PARAMS, gradx.sgd(0.1), DATA, steps=30, evaluate=evaluate, evaluate_every=12)
    params, losses = descend(PARAMS, [DATA] * 30, 0.1)
    assert_close((run.params, run.eval_params, run.losses), (params, params, losses))
    assert run.evaluation_steps.tolist() == [12, 24]
    assert_close(run.evaluations[0], evaluate(descend(PARAMS, [DATA] * 12, 0.1)[0]))
    assert (run.status, run.step, run.diverged) == ("finished", 30, False)
    assert repr(run).startswith("Run(finished at step 30")
    assert run.to_dataframe().dropna()["step"].tolist() == [12, 24]


def rows_read(params, batch):
    return params**2, batch


def test_each_epoch_reads_every_row_once_in_a_new_order():
    read = functools.partial(gradx.fit, rows_read, 1.0, gradx.sgd(0.0), np.arange(10), 2500, 4, has_aux=True)
    epochs = read().metrics.reshape(1000, 10)
    assert (np.sort(epochs) == np.arange(10)).all()
    assert len(np.unique(epochs, axis=0)) > 995
    assert_same(read(key=jax.random.PRNGKey(0)).metrics, epochs.reshape(-1, 4))
    assert (read(key=1).metrics != epochs.reshape(-1, 4)).mean() > 0.8


def test_two_halves_equal_the_whole():
    options = {"key": jax.random.key(3), "evaluate": evaluate, "evaluate_every": 5}
    whole, first = fit(steps=20, **options), fit(steps=7, **options)
    second = fit(params=first.params, state=first.state, steps=13, **options)
    assert_same((second.params, second.state), (whole.params, whole.state))
    assert_same(np.concatenate([first.losses, second.losses]), whole.losses)
    assert_same(np.concatenate([first.evaluations, second.evaluations]), whole.evaluations)


def test_other_values_data_keys_and_lengths_compile_nothing():
    fit(evaluate=evaluate, key=1)
    with compilations() as names:
        tx = gradx.sgd(0.01, momentum=0.9)
        run = gradx.fit(loss, PARAMS, tx, (X[8:], Y[8:]), 333, 8, evaluate=evaluate, key=5)
        fit(params=run.params, state=run.state, evaluate=evaluate, evaluate_every=3)
    assert names == []


def test_the_callers_arrays_stay_usable():
    params, first = jax.device_put(PARAMS), fit()
    fit(params=params, state=first.state)
    gradx.fit(loss, params, gradx.sgd(0.05, momentum=0.5), [DATA], 3, state=first.state)
    assert_same((params, first.state), (PARAMS, fit().state))


def test_odd_leaves():
    target = np.complex64(1 + 2j)
    params = {
        "z": np.complex64(0),
        "half": jnp.ones((), jnp.bfloat16),
        "count": 5,
        "gap": None,
        "name": "net",
    }
    params["key"] = jax.random.key(1)

    def odd_loss(params, batch):
        assert params["name"] == "net"
        return 10 * jnp.abs(params["z"] - target) ** 2 + params["half"].astype(jnp.float32)

    run = gradx.fit(odd_loss, params, gradx.sgd(1e-3), None, steps=500)
    assert_close(run.params["z"], target, 1e-3)
    assert run.params["half"].dtype == jnp.bfloat16
    assert run.params["half"] == 0.5
    assert (run.params["count"], run.params["gap"], run.params["name"]) == (5, None, "net")
    assert run.params["key"] == params["key"]


def test_an_equinox_model_and_an_optax_optimizer():
    class Model(eqx.Module):
        w: jax.Array
        b: jax.Array
        activation: object

    def model_loss(model, batch):
        return model.activation(loss({"w": model.w, "b": model.b}, batch))

    run = gradx.fit(model_loss, Model(PARAMS["w"], PARAMS["b"], jax.nn.relu), optax.sgd(0.1), DATA, 10)
    assert_close(run.params.w, descend(PARAMS, [DATA] * 10, 0.1)[0]["w"])
    assert run.params.activation is jax.nn.relu


def test_keys_metrics_and_model_state():
    def rich(params, batch, key, seen):
        metrics = {"key": jax.random.key_data(key), "mean": batch[1].mean()}
        return loss(params, batch), metrics, {"rows": seen["rows"] + len(batch[1])}

    options = {"has_key": True, "has_aux": True, "model_state": {"rows": 0}}
    options["evaluate"] = lambda params, seen: seen["rows"]
    train = functools.partial(gradx.fit, rich, tx=gradx.sgd(0.1), data=DATA, batch_size=8, **options)
    whole, first = train(PARAMS, steps=8), train(PARAMS, steps=3)
    second = train(first.params, steps=5, state=first.state)
    assert len(np.unique(whole.metrics["key"], axis=0)) == 8
    assert_close(whole.metrics["mean"].mean(), DATA[1].mean())
    assert_same(second.metrics["key"], whole.metrics["key"][3:])
    assert whole.model_state == second.model_state == {"rows": 64}
    assert whole.evaluations.tolist() == [64]


def test_extra_arguments_reach_the_optimizer():
    def update(grads, state, params, *, value, grad, value_fn):
        # The exact line search of a quadratic, from one more value of the loss.
        slope = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(grad))
        curvature = value_fn(jax.tree.map(jnp.subtract, params, grad)) - value + slope
        return jax.tree.map(lambda leaf: -leaf * slope / (2 * curvature), grads), state

    tx = gradx.GradientTransformationExtraArgs(lambda params: (), update)
    run = gradx.fit(lambda x, _: 3 * jnp.sum((x - 2) ** 2), np.zeros(2), tx, None, 1)
    assert_close(run.params, np.full(2, 2.0))


def test_early_stopping_keeps_the_best_weights():
    def distance(x):
        return np.abs(np.asarray(x) + 7.2)  # NumPy cannot be traced.

    train = functools.partial(gradx.fit, lambda x, _: x, tx=gradx.sgd(1.0), data=None, evaluate=distance)
    run = train(0.0, steps=100, evaluate_every=2, patience=3)
    assert (run.status, run.best_step, run.eval_params, run.params) == ("stopped early", 8, -8, -14)
    first = train(0.0, steps=10, evaluate_every=2, patience=3)
    second = train(first.params, steps=90, state=first.state, evaluate_every=2, patience=3)
    assert (second.step, second.eval_params) == (14, -8)
    assert train(0.0, steps=100, evaluate_every=2, patience=2, min_delta=5).step == 6


def test_small_gains_add_up_to_an_improvement():
    def train(params, **options):
        options |= {"evaluate": lambda x: x, "evaluate_every": 1, "patience": 20}
        return gradx.fit(lambda x, _: x, params, gradx.sgd(0.009), None, 50, **options)

    assert train(0.0, min_delta=0.01).status == "finished"
    assert train(0.0, min_delta=0.2).step == 21


def test_with_patience_the_end_is_evaluated_too_and_a_longer_run_is_none_the_wiser(tmp_path):
    options = {"evaluate": lambda x: x, "evaluate_every": 100, "patience": 1, "min_delta": 99.5}
    train = functools.partial(gradx.fit, lambda x, _: x, tx=gradx.sgd(1.0), data=None, **options)
    run = train(0.0, steps=199, checkpoint_dir=tmp_path)
    assert (run.eval_params, run.best_step, run.evaluation_steps.tolist()) == (-199, 199, [100, 199])
    assert_same(vars(train(0.0, steps=300, checkpoint_dir=tmp_path)), vars(train(0.0, steps=300)))
    assert train(run.params, steps=101, state=run.state).status == "finished"


def test_a_callback_gets_means_and_can_stop_the_run():
    reports = []
    run = fit(steps=25, evaluate=evaluate, evaluate_every=10, callback=reports.append)
    assert [(report.step, report.evaluation) for report in reports] == [
        (10, run.evaluations[0]),
        (20, run.evaluations[1]),
        (25, None),
    ]
    assert_close(
        [report.loss for report in reports], [part.mean() for part in np.split(run.losses, [10, 20])]
    )
    assert_same(reports[0].params, fit(steps=10).params)
    assert fit(callback=lambda report: report.step >= 6, callback_every=3).step == 6
    assert fit(callback=lambda report: "logged", callback_every=3).step == 20


def test_a_blow_up_returns_the_last_finite_params():
    with pytest.warns(RuntimeWarning, match="diverged at step") as caught:
        run = fit(gradx.sgd(5.0, momentum=0.5), steps=500)
    assert f"step {run.diverged_at}:" in str(caught[0].message)
    assert np.isfinite(run.losses).all()
    assert len(run.losses) == run.diverged_at < 500
    before = fit(gradx.sgd(5.0, momentum=0.5), steps=run.diverged_at)
    assert not before.diverged
    assert_same((run.params, run.state), (before.params, before.state))


def hidden_fault(params, batch):
    """Its loss stays finite when its gradient is not."""
    return jnp.nan_to_num(params["seen"] ** 2) + jnp.where(batch > 0, jnp.sqrt(batch * params["hidden"]), 0.0)


@pytest.mark.parametrize("bad", [0, 3, 4, 17, 39])
def test_a_nan_gradient_is_found_at_its_step(bad):
    batches = [np.array(-1 if step == bad else 1, np.float32) for step in range(40)]
    with pytest.warns(RuntimeWarning, match=f"at step {bad}:"):
        run = gradx.fit(hidden_fault, {"seen": 1.0, "hidden": 9.0}, gradx.sgd(0.01), iter(batches), 40)
    assert_close(run.params["seen"], 0.98**bad)
    assert np.isfinite(run.params["hidden"])


def test_an_optimizer_that_skips_bad_steps_is_left_to_do_so():
    batches = [DATA, (DATA[0], DATA[1] * np.nan), DATA, DATA]
    run = gradx.fit(loss, PARAMS, optax.apply_if_finite(optax.sgd(0.1), 5), batches)
    assert run.status == "finished"
    assert_close(run.params, descend(PARAMS, [DATA] * 3, 0.1)[0])


def test_ctrl_c_leaves_the_run_so_far():
    def interrupt(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        fit(callback=interrupt, callback_every=6)
    run = caught.value.result
    assert (run.status, len(run.losses)) == ("interrupted", 6)
    assert_same(fit(params=run.params, state=run.state, steps=14).params, fit().params)


def test_the_bar_is_quiet_off_a_terminal(capsys):
    fit()
    assert capsys.readouterr() == ("", "")
    fit(progress=True)
    assert "20/20" in capsys.readouterr().err


def test_no_steps():
    run = fit(steps=0, evaluate=evaluate)
    assert_same((run.params, run.losses.shape), (PARAMS, (0,)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": {"x": X, "y": Y[:7]}}, "'x' has 40 rows and data at 'y' has 7"),
        ({"data": (X, 3.0)}, "data at '1' is a scalar"),
        ({"data": (X[:0], Y[:0])}, "is empty"),
        ({"data": (X, np.array(["a"] * 40))}, "data at '1' must be an array of numbers"),
        ({"data": iter([])}, "yielded no batch"),
        ({"data": [Y, Y]}, "could be columns or batches"),
        ({"data": iter([DATA]), "batch_size": 4}, "already yields batches"),
        ({"batch_size": 33}, "only 32 rows"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"steps": None}, "fit needs steps"),
        ({"loss_fn": lambda params, batch: params["w"]}, r"loss_fn must return a scalar.*\(3,\)"),
        ({"loss_fn": lambda params, batch: (params["b"], {})}, "has_aux=True"),
        ({"loss_fn": lambda params, batch: 1}, "real floating-point"),
        ({"has_aux": True}, r"must return \(loss, metrics\)"),
        ({"loss_fn": lambda p, batch, n: (p["b"], n + 0.5), "model_state": 0}, "from int32.. into float32"),
        ({"evaluate_every": 5}, "without evaluate"),
        ({"patience": 2}, "patience counts evaluations"),
        ({"tx": gradx.adam}, "tx must be an optimizer"),
        ({"params": {"w": 0}}, "no floating-point"),
        ({"key": "seed"}, "key must be one random key"),
        ({"state": ()}, "FitState"),
        ({"state": gradx.FitState(0, {})}, "does not belong to this optimizer"),
    ],
)
def test_bad_input_is_named_before_the_loop_compiles(change, message):
    arguments = {"loss_fn": loss, "params": PARAMS, "tx": gradx.sgd(0.1), "data": DATA, "steps": 5} | change
    with compilations() as names, pytest.raises((ValueError, TypeError), match=message):
        gradx.fit(**arguments)
    assert not [name for name in names if "train" in name]


def test_an_evaluation_that_is_no_scalar_is_named_and_costs_no_step():
    with pytest.raises(ValueError, match="evaluate must return a scalar") as caught:
        fit(evaluate=lambda params: params["w"])
    assert_same(caught.value.result.params, fit().params)
