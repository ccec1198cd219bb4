"""What becomes of a model's statistics, and of the verdict, when steps are skipped or weights averaged."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.training.problems import DATA, PARAMS, X, Y, assert_close, assert_same, evaluate, fit, init, loss

GOOD = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 40, 8)]
BAD = (X[:8] * np.nan, Y[:8])
GUARDS = {
    "apply_if_finite": lambda lib, tx: lib.apply_if_finite(tx, 99),
    "MultiSteps": lambda lib, tx: lib.MultiSteps(tx, 2, should_skip_update_fn=lib.skip_not_finite),
    "zero_nans": lambda lib, tx: lib.chain(lib.zero_nans(), tx),
}


def counting(params, batch, seen):
    return loss(params, batch), {"sum": seen["sum"] + batch[0].sum(), "batches": seen["batches"] + 1}


def count(tx, batches):
    return gradx.fit(counting, PARAMS, tx, batches, model_state={"sum": 0.0, "batches": 0})


@pytest.mark.parametrize("lib", [gradx, optax])
@pytest.mark.parametrize("guard", GUARDS)
def test_a_bad_batch_leaves_no_trace_and_only_bad_batches_give_a_warning(lib, guard):
    tx = GUARDS[guard](lib, lib.sgd(0.1))
    run = count(tx, [*GOOD[:2], BAD, *GOOD[2:4]])
    assert run.status == "finished"
    assert_close(run.model_state, {"sum": X[:32].sum(), "batches": 4})
    with pytest.warns(RuntimeWarning, match="skipped all 3 steps"):
        assert count(tx, [BAD] * 3).status == "all skipped"


def test_a_finite_batch_that_is_skipped_leaves_no_trace_either():
    too_large = functools.partial(gradx.skip_large_updates, max_squared_norm=1e4)
    tx, huge = gradx.MultiSteps(gradx.sgd(0.1), 1, should_skip_update_fn=too_large), (X[:8] * 1e3, Y[:8])
    assert_close(count(tx, [huge, *GOOD]).model_state, {"sum": X.sum(), "batches": 5})
    with pytest.warns(RuntimeWarning, match="learned nothing"):
        count(tx, [huge] * 2)


def test_a_trial_that_skips_every_step_cannot_win():
    def optimizer(limit):
        too_large = functools.partial(gradx.skip_large_updates, max_squared_norm=limit)
        return gradx.MultiSteps(gradx.sgd(1.0), 1, should_skip_update_fn=too_large)

    result = gradx.sweep(
        lambda x, _: -x, lambda key: 0.0, optimizer, None, {"limit": [0.5, 2.0]}, 4, evaluate=abs
    )
    assert (result.diverged.ravel().tolist(), result.best.score) == ([True, False], 4)


def drifting(x, batch, mean):
    return x + 0 * batch.sum(), 0.9 * mean + 0.1 * x


@pytest.mark.parametrize("data", [np.ones(8), [np.ones(2), np.ones(1)]], ids=["arrays", "batches"])
@pytest.mark.parametrize("tx", [gradx.averaged(gradx.sgd(1.0), 1.0), gradx.schedule_free_sgd(1.0)], ids=type)
def test_statistics_are_those_of_the_weights_that_are_scored_and_returned(tx, data, tmp_path):
    options = {"model_state": 0.0, "evaluate": lambda x, mean: abs(mean - x), "evaluate_every": 20}
    options |= {"batch_size": None if isinstance(data, list) else 2}
    for _ in range(2):  # The second call only reads the folder.
        run = gradx.fit(drifting, 0.0, tx, data, 50, checkpoint_dir=tmp_path, **options)
        assert_close((run.model_state, run.evaluations), (run.eval_params, np.zeros(2)), 1e-3)
    assert abs(run.state.model_state - run.eval_params) > 1


def test_a_sweep_refreshes_statistics_too():
    def optimizer(learning_rate):
        return gradx.averaged(gradx.sgd(learning_rate), 1.0)

    options = {"model_state": 0.0, "evaluate": lambda x, mean: mean}
    result = gradx.sweep(
        drifting, lambda key: 0.0, optimizer, np.ones(8), {"learning_rate": [1.0, 2.0]}, 49, 2, **options
    )
    assert_close((result.scores.ravel(), result.best.model_state), (np.array([-25, -50]), -50))


def test_reduce_on_plateau_counts_evaluations():
    def scales(evaluations):
        values, found = iter(evaluations), []
        tx = gradx.chain(gradx.sgd(0.01), gradx.reduce_on_plateau(patience=2, factor=0.5))
        record = {"callback": lambda report: found.append(float(report.state.opt_state.scale))}
        fit(
            tx, steps=20 * len(evaluations), evaluate=lambda params: next(values), evaluate_every=20, **record
        )
        return found

    assert scales([5, 4, 3, 2, 1]) == [1] * 5
    assert scales([5, 5, 5, 4, 4, 4, 4]) == [1, 1, 1, 0.5, 0.5, 0.5, 0.25]


def test_without_evaluations_reduce_on_plateau_counts_epochs():
    tx = gradx.chain(gradx.sgd(0.002), gradx.reduce_on_plateau(patience=3))
    assert fit(tx, steps=320, batch_size=1, evaluate=evaluate).state.opt_state.scale == 1
    result = gradx.sweep(loss, init, lambda a: tx, DATA, {"a": 0}, 320, 1)
    assert_close(
        result.best.params, fit(gradx.sgd(0.002), init(result.trial(0).key), steps=320, batch_size=1).params
    )
    flat = gradx.fit(lambda x, _: 0 * x, 0.0, tx, np.ones(32), 32 * 4, 1)
    assert_same(flat.state.opt_state.scale, np.float32(0.1))


@pytest.mark.parametrize(
    "tx", [optax.adam(1e-3), gradx.chain(gradx.clip_by_global_norm(1.0), optax.adam(1e-3))]
)
def test_16_bit_params_lose_no_step_under_optax(tx):
    assert gradx.fit(lambda x, _: x.astype(float), jnp.bfloat16(1), tx, None, 500).params == 0.5
