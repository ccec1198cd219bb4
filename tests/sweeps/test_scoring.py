"""`epochs`, `validation`, `monitor`, `maximize`, a NumPy `evaluate` and a plain function, in `sweep`."""

import functools

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn.metrics import r2_score

import gradx
from tests.sweeps.problems import SPACE, bowl, sweep
from tests.training.problems import DATA, VALIDATION, assert_close, evaluate, init, loss
from tests.training.test_scoring import HELD_OUT, with_metrics

RATES = gradx.grid(learning_rate=[0.001, 0.02, 0.1, 1e9])


def r2(params, data=VALIDATION):
    return r2_score(data[1], data[0] @ np.asarray(params["w"]) + float(params["b"]))


@pytest.mark.parametrize("sizes", [[10], [5, 10, None]])
def test_a_trial_equals_fit_with_the_same_epochs_and_validation(sizes):
    options = {"epochs": 3, "validation": HELD_OUT, "has_aux": True, "monitor": "close", "maximize": True}
    result = gradx.sweep(
        with_metrics,
        init,
        gradx.sgd,
        DATA,
        gradx.grid(learning_rate=[0.02, 0.1], batch_size=sizes),
        **options,
    )
    assert (result.unit, result.steps.max()) == (("step", 12) if len(sizes) == 1 else ("epoch", 3))
    for point in range(len(result.space)):
        values, key = result.trial(point)
        tx = gradx.sgd(values["learning_rate"])
        run = gradx.fit(with_metrics, init(key), tx, DATA, None, values["batch_size"], key=key, **options)
        assert_close(
            *(
                {name: table[name][place] for name in ("loss", "close")}
                for table, place in [(result.metrics, (point, 0)), (run.evaluations, -1)]
            )
        )
        assert_close(result.curves[point, 0].mean(), run.losses.mean())
    assert result.best.score == result.metrics["close"].max() == result.scores.max()


def test_maximize_mirrors_a_sweep_of_the_negated_score():
    options = {"seeds": 2, "strategy": gradx.halving(3)}
    low, high = sweep(**options), sweep(evaluate=lambda params: -evaluate(params), maximize=True, **options)
    assert_close(
        (high.evaluations, high.scores, high.best.score), (-low.evaluations, -low.scores, -low.best.score)
    )
    assert (high.ranking == low.ranking).all() and high.lead() == pytest.approx(low.lead())
    assert high.to_optuna().best_params == low.best.hyperparams
    cells = [one.plot_heatmap().images[0].get_array() for one in (low, high)]
    assert_close(cells[1].filled(0), -cells[0].filled(0))
    for picture in (high.plot_curves(), high.plot_sensitivity()[0], high.plot_parallel_coordinates()):
        picture.figure.canvas.draw()
    plt.close("all")


def test_a_search_climbs():
    result = bowl(gradx.search(16, a=gradx.uniform(0, 1)), lambda a: 1 - (a - 0.3) ** 2, maximize=True)
    assert abs(result.best.hyperparams["a"] - 0.3) < 0.02


def test_a_numpy_evaluate_sees_each_healthy_trial_and_is_known_to_a_folder(tmp_path):
    options = {
        "evaluate": lambda params: {"r2": r2(params)},
        "validation": VALIDATION,
        "checkpoint_dir": tmp_path,
    }
    train = functools.partial(sweep, RATES, monitor="r2", maximize=True, chunk_size=3, **options)
    train()
    result = train(seeds=2)
    assert result.scores[3].tolist() == [-np.inf] * 2 and result.best.index == 2
    assert_close(result.scores[:3], 1 - result.metrics["loss"][:3] / VALIDATION[1].var(), 1e-4)
    with pytest.raises(gradx.CheckpointError, match="differs in evaluate"):
        train(seeds=2, evaluate=lambda params: {"r2": r2(params, DATA)})


def test_a_numpy_evaluate_gets_the_held_out_fold():
    result = sweep(RATES, evaluate=r2, maximize=True, folds=2)
    rows = result.rows(result.best.seed)[1]
    assert_close(
        result.scores[result.best.index].max(), r2(result.best.params, (DATA[0][rows], DATA[1][rows]))
    )


def test_a_plain_function_from_one_start():
    def parabola(x, steepness=1.0):
        return steepness * jnp.sum(x**2)

    rates, start = np.array([0.1, 0.3]), np.ones(2)
    space = gradx.grid(learning_rate=rates)
    for result in (
        gradx.sweep(parabola, start, gradx.sgd, space, 3),
        gradx.sweep(parabola, start, gradx.sgd, space=space, steps=3),
        gradx.sweep(parabola, lambda key: start, gradx.sgd, None, space, 3),
    ):
        assert_close(result.scores[:, 0], 2 * (1 - 2 * rates) ** 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": None}, "needs space"),
        ({"steps": None}, "needs steps"),
        ({"epochs": 1}, "both steps and epochs"),
        ({"maximize": True}, "highest loss"),
        ({"validation": DATA, "folds": 2}, "validation would go unused"),
        ({"validation": [DATA]}, "needs validation as a pytree of arrays"),
        ({"evaluate": lambda params: {"a": 0.0, "b": 1.0}}, "Name the one"),
        ({"evaluate": lambda params: {"a": r2(params)}, "monitor": "b"}, r"the scores are \['a'\]"),
        ({"evaluate": lambda params: params["w"] + params}, "unsupported operand"),
        (
            {"validation": DATA, "loss_fn": lambda *both, momentum: loss(*both), "loss_args": "momentum"},
            "cannot be compared",
        ),
    ],
)
def test_bad_input_is_named(options, message):
    arguments = {
        "loss_fn": loss,
        "init_fn": init,
        "optimizer": gradx.sgd,
        "data": DATA,
        "space": SPACE,
        "steps": 2,
    }
    with pytest.raises((TypeError, ValueError), match=message):
        gradx.sweep(**arguments | options)
