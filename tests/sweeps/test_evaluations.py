"""Evaluations on the way, early stopping, the callback, and repeating a trial."""

import functools
import pickle

import jax
import numpy as np
import pytest

import gradx
from tests.sweeps.problems import evolved, halved, sweep
from tests.training.problems import DATA, PARAMS, VALIDATION, X, Y, assert_close, evaluate, init, loss

OVERFITS = X[32:], Y[32:] / 2
RATES = gradx.grid(learning_rate=[0.002, 0.01, 0.03, 0.1, 1e6])


def overfit(params):
    return loss(params, OVERFITS)


def on_the_host(params):
    return float(np.asarray(overfit(params)))


@functools.cache
def patient(evaluate=overfit, strategy=None):
    seen = []
    options = {"evaluate": evaluate, "evaluate_every": 4, "patience": 2, "strategy": strategy, "seeds": 2}
    return sweep(RATES, gradx.adam, steps=46, chunk_size=3, callback=seen.append, **options), seen


def test_a_plateau_watches_the_validation_of_each_epoch_as_it_does_in_fit():
    def optimizer(learning_rate):
        return gradx.chain(gradx.sgd(learning_rate), gradx.reduce_on_plateau(0.1, patience=1))

    options = {"epochs": 20, "batch_size": 8, "validation": OVERFITS}
    result = gradx.sweep(
        loss, PARAMS, optimizer, DATA, {"learning_rate": [0.01, 0.03]}, chunk_size=2, **options
    )
    for point, rate in enumerate([0.01, 0.03]):
        run = gradx.fit(loss, PARAMS, optimizer(rate), DATA, **options)
        assert run.readings["learning_rate"][-1] < rate / 50
        assert_close(result.evaluations[:, point, 0], run.evaluations)


@pytest.mark.parametrize("evaluate", [overfit, on_the_host])
def test_under_patience_a_trial_is_its_best_evaluation(evaluate):
    result, _ = patient(evaluate)
    assert set(result.status.ravel()) >= {"finished", "stopped early"}
    for point, seed in [(0, 0), (2, 1), (3, 0)]:
        values, key = result.trial(point, seed)
        options = {"key": key, "evaluate": overfit, "evaluate_every": 4, "patience": 2}
        run = gradx.fit(loss, init(key), gradx.adam(**values), DATA, 46, 8, **options)
        trial = point, seed
        assert (result.status[trial], result.steps[trial]) == (run.status, run.step)
        assert result.best_steps[trial] == run.best_step
        assert_close(result.scores[trial], run.best_evaluation)
        assert np.isnan(result.evaluations[result.evaluation_steps > run.step, *trial]).all()
        assert_close(result.curves[trial][: run.step], run.losses)
        assert np.isnan(result.curves[trial][run.step :]).all()
    assert_close(result.best.params, result.run(result.best.index, result.best.seed).eval_params)
    assert_close(overfit(result.best.params), result.scores[result.best.index].min())


def test_a_trial_that_stopped_keeps_its_best_through_the_rounds_of_halving():
    whole, (cut, _) = patient()[0], patient(strategy=gradx.halving(2, min_steps=10))
    assert {11, 23} < set(cut.evaluation_steps.tolist())
    kept = cut.ranking[0]
    assert_close(cut.scores[kept], whole.scores[kept])
    np.testing.assert_array_equal(cut.steps[kept], whole.steps[kept])
    assert_close(overfit(cut.best.params), cut.scores[kept].min())


@pytest.mark.parametrize("strategy", [None, gradx.halving(2, min_steps=10)])
def test_the_callback_sees_each_trial_once_as_the_result_has_it(strategy):
    result, seen = patient(strategy=strategy) if strategy else patient()
    assert sorted((report.index, report.seed) for report in seen) == list(np.ndindex(5, 2))
    for report in seen:
        trial = report.index, report.seed
        assert report.hyperparams == RATES[report.index]
        assert (report.score, report.status, report.step) == (
            result.scores[trial],
            result.status[trial],
            result.steps[trial],
        )


def test_a_callback_stops_a_search():
    result = sweep(gradx.search(40, learning_rate=gradx.log_uniform(1e-3, 0.1)), callback=lambda report: True)
    assert not result.finished
    assert 0 < result.is_judged.sum() <= 8
    assert result.best.score == result.mean_scores.min()


def test_scores_at_listed_steps_may_be_arrays():
    def scores(params):
        return {"error": evaluate(params), "w": params["w"]}

    options = {"evaluate": scores, "evaluate_at": [0, 1, 10]}
    result = sweep({"learning_rate": [0.01, 0.1]}, steps=12, **options)
    run = gradx.fit(loss, init(jax.random.key(0)), gradx.sgd(0.1), DATA, 12, 8, **options)
    assert (result.evaluation_steps.tolist(), run.evaluation_steps.tolist()) == ([0, 1, 10, 12], [0, 1, 10])
    assert result.history["w"].shape == (4, 2, 1, 3)
    assert_close({name: one[:3, 1, 0] for name, one in result.history.items()}, run.evaluations)
    assert_close(
        (run.evaluations["w"][0], result.metrics["w"][1, 0]), (init(jax.random.key(0))["w"], run.params["w"])
    )
    assert "error" in repr(result)
    assert "metrics/w" not in result.to_dataframe()
    assert run.to_dataframe()["step"].tolist() == list(range(13))


def test_run_repeats_a_trial_as_far_as_it_went():
    result = halved()
    for point in result.ranking[[0, 5]].tolist():
        run = result.run(point, seed=1)
        assert run.step == result.steps[point, 1]
        assert_close(run.evaluations[-1], result.scores[point, 1])
    with pytest.raises(ValueError, match="Call sweep again"):
        pickle.loads(pickle.dumps(result)).run(0)


def test_run_follows_a_member_of_a_population_through_its_ancestors():
    result = evolved()
    run = result.run(result.best.index)
    assert len(result.best.schedule) > 1
    assert_close(
        (run.eval_params, run.losses), (result.best.params, result.curves[result.best.index, 0]), 2e-4
    )


@pytest.mark.parametrize(
    "options", [{"folds": 3}, {"evaluate": None}, {"evaluate": None, "validation": VALIDATION}]
)
def test_run_is_scored_as_its_trial_was(options):
    result = sweep({"learning_rate": [0.01, 0.1]}, steps=12, **{"evaluate": loss} | options)
    assert_close(result.run(1, seed=-1).evaluations[-1], result.scores[1, -1])


def test_with_epochs_and_several_batch_sizes_patience_counts_epochs():
    space = gradx.grid(learning_rate=0.03, batch_size=[4, 16])
    result = gradx.sweep(loss, PARAMS, gradx.sgd, DATA, space, epochs=30, validation=OVERFITS, patience=2)
    for point, epoch in enumerate([8, 2]):
        run = result.run(point)
        assert run.status == "stopped early"
        assert (run.step, run.best_step) == (
            epoch * result.steps[point, 0],
            epoch * result.best_steps[point, 0],
        )


def test_the_loss_knows_its_step_in_training_validation_and_a_refresh():
    def counting(params, batch, seen, step):
        return loss(params, batch), {"step": step}, {"last": step}

    options = {"has_step": True, "has_aux": True, "model_state": {"last": -1}, "validation": VALIDATION}
    options |= {"evaluate_every": 3, "batch_size": 8, "steps": 6}
    tx = gradx.averaged(gradx.sgd(0.01), 0.9)
    run = gradx.fit(counting, PARAMS, tx, DATA, **options)
    result = gradx.sweep(counting, PARAMS, lambda unused: tx, DATA, {"unused": [0]}, **options)
    assert run.metrics["step"].tolist() == list(range(6))
    assert_close([run.evaluations["step"], result.history["step"].ravel()], [np.array([3, 6])] * 2)
    assert (run.state.model_state["last"], run.model_state["last"], result.best.model_state["last"]) == (
        5,
        6,
        6,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "patience counts evaluations"),
        ({"evaluate": None, "evaluate_every": 2}, "evaluate_every has no effect"),
        ({"evaluate_at": [10, 100]}, "evaluate_at has 100"),
        ({"evaluate_every": 5, "patience": 2, "strategy": gradx.population()}, "Leave out patience"),
        ({"evaluate": lambda params: {"w": params["w"], "b": params["b"]}, "monitor": "w"}, "array of shape"),
        ({"steps": None, "epochs": 2**30}, "steps in these epochs"),
        ({"optimizer": lambda **values: gradx.MultiSteps(gradx.sgd(**values), 50)}, "needs 50 batches"),
        (
            {"validation": (np.where(X[34, 1] == X, np.nan, X)[32:], Y[32:]), "evaluate": None},
            "row 2 of validation",
        ),
    ],
)
def test_what_has_no_meaning_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sweep(**options)
