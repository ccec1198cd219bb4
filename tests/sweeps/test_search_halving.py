import functools

import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.sweeps.search_halving import comparable, passes
from tests.sweeps.problems import numbers, repeat, sweep, training
from tests.training.problems import assert_close, assert_same

RATES = {"learning_rate": gradx.log_uniform(1e-5, 1), "momentum": gradx.uniform(0, 0.9)}
STOPS = [5, 11, 45]


def halved(n=20, seeds=2, **options):
    space = gradx.search(n, **RATES)
    return sweep(space, seeds=seeds, strategy=gradx.halving(), chunk_size=1, **options)


@functools.cache
def unbroken():
    reports = []
    with training() as steps:
        result = halved(callback=reports.append)
    return result, sum(steps), reports


def test_the_budget_is_spent_on_more_points_and_never_exceeded():
    result, steps, _ = unbroken()
    assert 19 * 2 * 45 < steps == result.steps.sum() <= 20 * 2 * 45
    assert len(set(result.space["learning_rate"])) == len(result.space) == len(result.scores) > 25
    assert result.evaluation_steps.tolist() == STOPS
    assert list(result.space)[:16] == list(gradx.sample(16, **RATES))
    is_cut = (result.steps < 45) & ~result.diverged
    assert (result.status[is_cut] == "stopped early").all()
    assert is_cut[16:].any()
    assert result.finished
    assert "interrupted" not in result.status


def test_paused_and_cut_trials_equal_separate_fits():
    result, _, _ = unbroken()
    finishers = np.flatnonzero(result.steps[:, 0] == 45)
    assert result.best.index == result.ranking[0] == finishers[np.argmin(result.mean_scores[finishers])]
    assert_close(result.best.params, repeat(result, result.best.index, result.best.seed).params)
    cut = np.flatnonzero((result.steps[:, 0] < 45) & np.isfinite(result.mean_scores))
    for point in (cut[np.argmin(result.mean_scores[cut])], finishers[0]):
        alone = repeat(result, point, 1, int(result.steps[point, 1]))
        assert_close(result.scores[point, 1], alone.evaluations[0])


def test_the_callback_hears_once_of_each_trial():
    result, _, reports = unbroken()
    assert sorted((one.index, one.seed) for one in reports) == list(np.ndindex(result.scores.shape))
    for one in reports:
        trial = one.index, one.seed
        assert (one.score, one.step) == (result.scores[trial], result.steps[trial])
        assert (one.status, one.hyperparams) == (result.status[trial], result.space[one.index])


def test_the_bar_follows_how_well_early_scores_predicted_late_ones():
    early, new = np.arange(1.0, 31), np.array([[0.5, np.nan], [20, np.nan], [99, np.nan], [np.inf, np.nan]])
    assert passes(new, np.c_[early, early], 0, 0.5).tolist() == [True, False, False, False]
    assert passes(new, np.c_[early, abs(early - 14)], 0, 0.5).tolist() == [True, True, False, False]
    assert passes(new, np.c_[early, -early], 0, 0.5).tolist() == [True, True, True, False]
    assert passes(new, np.c_[early, early][:2], 0, 0.5).tolist() == [True, True, True, False]


def test_a_cut_point_is_modelled_as_poor_only_while_the_bar_would_still_cut_it():
    early = np.arange(1.0, 31)
    costs = np.c_[early, np.where(early <= 20, early - 50, np.nan)]
    assert np.argsort(comparable(costs)).tolist() == list(range(30))
    costs[:20, 1] = abs(early[:20] - 13.5)  # The worst leader was 16th, which puts the bar at the 24th.
    assert early[np.isnan(comparable(costs))].tolist() == [21, 22, 23, 24]
    assert comparable(costs)[24:].min() > 12.5


@pytest.mark.parametrize("sign", [1, -1])
def test_cuts_stop_when_early_scores_mislead(sign):
    def evaluate(step, a):
        """The weight counts the steps. With a negative sign, the points that end best look worst on the way."""
        return jnp.where(step > 49.5, 1, sign) * a

    space = gradx.search(32, a=gradx.uniform(0, 1))
    result = gradx.sweep(
        lambda x: -x, 0.0, lambda: gradx.sgd(1.0), space, 50, evaluate=evaluate, strategy=gradx.halving()
    )
    assert result.best.score < 0.05
    if sign < 0:
        assert (result.steps[-8:] == 50).all()
    else:
        assert len(result.space) > 40


@pytest.mark.parametrize("stop_after", [13, 35, 45])
def test_it_resumes_bit_for_bit_and_repeats_no_step(tmp_path, stop_after):
    expected, all_steps, _ = unbroken()
    reports = []

    def stop(report):
        reports.append(report)
        return len(reports) >= stop_after

    with training() as steps:
        assert not halved(checkpoint_dir=tmp_path, callback=stop, checkpoint_seconds=1e3).finished
        result = halved(checkpoint_dir=tmp_path, callback=reports.append)
    assert_same(numbers(result), numbers(expected))
    assert (result.status == expected.status).all()
    assert (sum(steps), len(reports)) == (all_steps, expected.scores.size)


def test_a_folder_grows_in_budget_and_in_seeds(tmp_path):
    first = halved(16, seeds=1, checkpoint_dir=tmp_path)
    assert_same(numbers(gradx.load(tmp_path)), numbers(first))
    with training() as steps:
        larger = halved(20, seeds=1, checkpoint_dir=tmp_path)
    assert list(larger.space)[: len(first.space)] == list(first.space)
    assert 19 * 45 < first.steps.sum() + sum(steps) == larger.steps.sum() <= 20 * 45
    both = halved(20, seeds=2, checkpoint_dir=tmp_path)
    assert (both.steps[: len(larger.space)] >= larger.steps).all()
    assert (both.steps[:, 0] == both.steps[:, 1]).all()
    assert_close(both.best.params, repeat(both, both.best.index, both.best.seed).params)


def test_searches_and_fixed_points_keep_their_own_names_and_budgets():
    rate = gradx.log_uniform(1e-4, 1)
    space = gradx.search(8, learning_rate=rate) + gradx.search(12, **RATES) + gradx.grid(learning_rate=[0.01])
    reports = []
    result = sweep(space, strategy=gradx.halving(3), callback=reports.append)
    for part, (budget, names) in enumerate([(8, 1), (12, 2), (1, 1)]):
        rows = np.flatnonzero(result.space.part_of == part)
        assert (budget - 1) * 45 < result.steps[rows].sum() <= budget * 45 or len(rows) == 4 * budget
        assert {len(result.space[int(row)]) for row in rows} == {names}
        assert (result.hyperparams["momentum"][rows] == None).all() == (names == 1)  # noqa: E711
    assert [one.hyperparams for one in sorted(reports, key=lambda one: one.index)] == list(result.space)
    assert len(result.to_dataframe()) == len(result.space) > 21
    later = sweep(gradx.search(6, start_from=result, learning_rate=rate), strategy=gradx.halving())
    assert later.space[0]["learning_rate"] == pytest.approx(result.best.hyperparams["learning_rate"])
    assert 5 * 45 < later.steps.sum() <= 6 * 45


def test_it_ends_when_every_trial_diverges_or_the_space_runs_out():
    result = sweep(gradx.search(4, learning_rate=gradx.uniform(1e20, 2e20)), strategy=gradx.halving())
    assert result.diverged.tolist() == [[True]] * 16
    assert not result.has_winner
    rates = np.geomspace(1e-4, 0.1, 12).tolist()
    result = sweep(gradx.search(11, learning_rate=rates), strategy=gradx.halving())
    assert sorted(result.space["learning_rate"]) == rates
