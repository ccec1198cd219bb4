"""`epochs`, `validation`, several scores, `monitor` and `maximize`, in `fit`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from tests.drivers.test_models import nnx_loss, nnx_model
from tests.training.problems import DATA, PARAMS, X, Y, assert_close, assert_same, descend, fit, loss

HELD_OUT = X[3:], Y[3:]  # 37 rows, which no batch size divides.
BATCHES = [(X[start : start + 16], Y[start : start + 16]) for start in (0, 16, 32)]


def with_metrics(params, batch):
    errors = batch[0] @ params["w"] + params["b"] - batch[1]
    return loss(params, batch), {"close": jnp.mean(abs(errors) < 0.5), "errors": errors}


def errors_of(params, data):
    return data[0].astype(float) @ np.asarray(params["w"]) + float(params["b"]) - data[1]


def test_an_epoch_covers_every_row_and_ends_in_an_evaluation():
    run = fit(steps=None, epochs=3, batch_size=10, validation=HELD_OUT)
    assert run.evaluation_steps.tolist() == [4, 8, 12]
    assert_same(run.params, fit(steps=12, batch_size=10).params)
    assert_close(run.evaluations[-1], np.mean(errors_of(run.params, HELD_OUT) ** 2))


@pytest.mark.parametrize("has_length", [True, False])
def test_epochs_of_a_loader(has_length):
    class Loader:
        def __iter__(self):
            return iter(BATCHES)

    run = gradx.fit(
        loss, PARAMS, gradx.sgd(0.1), BATCHES if has_length else Loader(), epochs=2, validation=Loader()
    )
    assert_close(run.params, descend(PARAMS, BATCHES * 2, 0.1)[0])
    assert run.evaluation_steps.tolist() == ([3, 6] if has_length else [6])
    assert_close(run.evaluations[-1], np.mean(errors_of(run.params, (X, Y)) ** 2))


def test_validation_gives_the_exact_mean_of_each_scalar_metric_beside_the_scores_of_evaluate():
    reports = []
    options = {
        "evaluate": lambda params: {"size": {"w": np.abs(params["w"]).sum()}},
        "callback": reports.append,
    }
    run = gradx.fit(
        with_metrics,
        PARAMS,
        gradx.sgd(0.1),
        DATA,
        None,
        8,
        epochs=2,
        has_aux=True,
        validation=HELD_OUT,
        **options,
    )
    errors = errors_of(run.params, HELD_OUT)
    expected = {
        "loss": np.mean(errors**2),
        "close": np.mean(abs(errors) < 0.5),
        "size/w": abs(run.params["w"]).sum(),
    }
    assert_close({name: column[-1] for name, column in run.evaluations.items()}, expected)
    assert_close(reports[-1].evaluation, expected)
    assert run.to_dataframe()["evaluation/close"].dropna().tolist() == run.evaluations["close"].tolist()


def test_validation_sees_a_model_in_inference_mode():
    run = gradx.fit(nnx_loss, nnx_model(), gradx.sgd(0.05), DATA, 5, 8, validation=HELD_OUT)
    assert_close(run.evaluations, np.array([nnx_loss(run.eval_params, HELD_OUT)]))


def walk(**options):
    """x falls by 1 a step, and the accuracy peaks at -8."""
    options = {
        "evaluate": lambda x: {"accuracy": -abs(float(x) + 7.9), "x": x},
        "evaluate_every": 2,
    } | options
    return gradx.fit(lambda x: x, 0.0, options.pop("tx", gradx.sgd(1.0)), steps=30, **options)


def test_maximize_keeps_the_highest():
    run = walk(monitor="accuracy", maximize=True, patience=3)
    assert (run.best_step, run.eval_params, run.step) == (8, -8, 14)
    assert_close(run.best_evaluation, -0.1)
    endless = walk(monitor="accuracy", maximize=True, patience=math.inf)
    assert (endless.eval_params, endless.step) == (-8, 30)
    assert walk(monitor="x", patience=3).eval_params == -30


def test_a_plateau_is_judged_in_the_right_direction():
    tx = gradx.chain(gradx.sgd(1.0), gradx.reduce_on_plateau(0.5, patience=1))
    assert (
        walk(tx=tx, monitor="accuracy", maximize=True).metrics["learning_rate"][:12].tolist()
        == [1] * 10 + [0.5] * 2
    )


def test_a_score_that_only_rises_under_patience_is_pointed_out():
    with pytest.warns(RuntimeWarning, match="pass maximize=True"):
        walk(evaluate=lambda x: -x, patience=3)
    assert walk(evaluate=lambda x: -x, patience=3, maximize=False).best_step == 2


def test_several_scores_resume(tmp_path):
    options = {"monitor": "accuracy", "maximize": True, "patience": 9}

    def interrupt(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        walk(checkpoint_dir=tmp_path, callback=interrupt, callback_every=10, **options)
    assert_same(walk(checkpoint_dir=tmp_path, **options), walk(**options))


@pytest.mark.parametrize(
    ("function", "has_key"),
    [
        (lambda x: x**2, False),
        (lambda x, scale=1.0: scale * x**2, False),
        (jax.jit(lambda x: x**2), False),
        (lambda x, batch: x**2 if batch is None else None, False),
        (lambda x, key: x**2 + 0 * jax.random.key_data(key)[0], True),
        (lambda x, batch, key=None: x**2 + 0 * jax.random.key_data(key)[0], True),
    ],
)
def test_without_data_the_batch_is_optional(function, has_key):
    assert_close(gradx.fit(function, 1.0, gradx.sgd(0.1), steps=3, has_key=has_key).params, 0.8**3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 2}, "both steps and epochs"),
        ({"steps": None, "epochs": 1.5}, "epochs must be a whole number"),
        ({"steps": None, "epochs": 2, "data": iter(BATCHES)}, "can be read only once"),
        ({"validation": iter(BATCHES)}, "validation is an iterator"),
        ({"validation": (X, Y[:3])}, "arrays in validation must have one length"),
        ({"validation": (X[:, :2], Y)}, "on a batch of validation"),
        ({"validation": DATA, "monitor": "accuracy"}, "one score, which has no name"),
        ({"validation": DATA, "maximize": True}, "highest loss"),
        ({"validation": DATA, "evaluate": lambda params: {"loss": 0}}, "Both validation and evaluate"),
        ({"evaluate": lambda params: {"a": 0, "b": 1}, "monitor": "c"}, r"the scores are \['a', 'b'\]"),
        ({"evaluate": lambda params: {"a": 0, "b": 1}, "evaluate_every": 1, "patience": 1}, "Name the one"),
        ({"evaluate": lambda params: {str(params["b"]): 0}, "evaluate_every": 1}, "same scores each time"),
        ({"evaluate": lambda params: (0, 1)}, "return a dict"),
        ({"monitor": "loss"}, "no effect without evaluate or validation"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gradx.fit(loss, PARAMS, gradx.sgd(0.1), **{"data": DATA, "steps": 2} | options)
