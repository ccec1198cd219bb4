"""A study that grows in its folder equals a fresh one, and trains only what it lacks."""

import functools

import numpy as np
import pytest

import gradx
from gradx.sweeps.scheduler import Scheduler
from tests.sweeps import problems
from tests.sweeps.problems import numbers, training
from tests.training.problems import assert_close, contents, evaluate

sweep = functools.partial(problems.sweep, chunk_size=1)
SMALL = gradx.grid(learning_rate=[0.001, 0.05, 1e6], momentum=[0.0, 0.6])
LARGE = gradx.grid(learning_rate=[0.001, 0.01, 0.05, 1e6], momentum=[0.0, 0.3, 0.6])


def sample(n):
    return gradx.sample(n, learning_rate=gradx.log_uniform(1e-4, 1), momentum=gradx.uniform(0, 0.9))


def test_more_points_and_seeds_train_only_the_new_trials(tmp_path):
    sweep(SMALL, checkpoint_dir=tmp_path)
    for seeds, trials in [(1, 6), (3, 24), (3, 0)]:
        with training() as steps:
            result = sweep(LARGE, seeds=seeds, checkpoint_dir=tmp_path)
        # With more seeds, the winner's best may be an old one whose weights were discarded.
        assert trials <= len(steps) <= trials + (trials == 24)
        assert_close(numbers(result), numbers(sweep(LARGE, seeds=seeds)))
    before = contents(tmp_path)
    for space, options, message in [
        (SMALL, {"seeds": 3}, "space"),
        (LARGE, {"seeds": 2}, r"seeds \(3 there, 2 here\)"),
        (LARGE, {"seeds": 3, "folds": 2, "evaluate": None}, "folds"),
        (LARGE + sample(2), {"seeds": 4, "evaluate": lambda params: params["b"]}, "evaluate"),
    ]:
        with pytest.raises(gradx.CheckpointError, match=f"differs in {message}"):
            sweep(space, checkpoint_dir=tmp_path, **options)
    assert contents(tmp_path) == before


def test_a_constant_may_become_a_swept_number(tmp_path):
    sweep(gradx.grid(learning_rate=[0.01, 0.05], momentum=0), checkpoint_dir=tmp_path)
    with pytest.raises(gradx.CheckpointError, match="the optimizer"):
        sweep(
            LARGE,
            lambda learning_rate, momentum: gradx.sgd(2 * learning_rate, momentum),
            checkpoint_dir=tmp_path,
        )
    with training() as steps:
        result = sweep(LARGE, checkpoint_dir=tmp_path)
    assert len(steps) == 10
    assert_close(numbers(result), numbers(sweep(LARGE)))


@pytest.mark.parametrize(("points", "seeds", "rounds"), [(32, 1, 9), (16, 2, 9), (32, 2, 1)])
def test_halving_grows_to_the_choices_of_a_fresh_study(points, seeds, rounds, tmp_path, monkeypatch):
    select = Scheduler._select

    def stopping(self):
        if self.table.round == rounds:
            raise KeyboardInterrupt
        return select(self)

    with monkeypatch.context() as patch, training() as first:
        patch.setattr(Scheduler, "_select", stopping)
        try:
            sweep(sample(16), strategy=gradx.halving(), checkpoint_dir=tmp_path)
        except gradx.Interrupted:
            assert rounds == 1
    options = {"space": sample(points), "seeds": seeds, "strategy": gradx.halving()}
    with training() as second:
        result = sweep(**options, checkpoint_dir=tmp_path)
    with training() as afresh:
        expected = sweep(**options)
    assert_close((result.evaluations, result.best.params), (expected.evaluations, expected.best.params))
    assert_close(result.curves, expected.curves)
    assert sum(second) < sum(afresh) - sum(first) / 2
    with training() as third:
        assert sweep(**options, checkpoint_dir=tmp_path).best.index == expected.best.index
    assert not third


def test_another_function_of_the_same_name_is_refused_at_any_point(tmp_path):
    def run(methods):
        space = {"method": methods, "learning_rate": [0.01, 0.02, 0.03, 0.04, 0.05]}
        return sweep(space, lambda method, learning_rate: method(learning_rate), checkpoint_dir=tmp_path)

    plain, doubled = (lambda rate: gradx.sgd(rate)), (lambda rate: gradx.sgd(2 * rate))
    run([plain] * 5)
    for methods in ([doubled] * 5, [plain, doubled, plain, plain, plain]):
        with pytest.raises(gradx.CheckpointError, match="a different study"):
            run(methods)


def test_a_population_does_not_grow(tmp_path):
    sweep(sample(4), strategy=gradx.population(), checkpoint_dir=tmp_path)
    with pytest.raises(gradx.CheckpointError, match="differs in space"):
        sweep(sample(8), strategy=gradx.population(), checkpoint_dir=tmp_path)


def test_more_patience_trains_the_stopped_trials_again_and_less_is_refused(tmp_path):
    def score(params):
        return abs(params["w"][1] + 1)

    run = functools.partial(sweep, SMALL, evaluate=score, evaluate_every=3)
    stopped = (run(patience=1, checkpoint_dir=tmp_path).status == "stopped early").sum()
    with training() as steps:
        result = run(patience=4, checkpoint_dir=tmp_path)
    assert 0 < stopped == len(steps) < len(SMALL)
    expected = run(patience=4)
    assert_close(numbers(result), numbers(expected))
    assert (gradx.load(tmp_path).status == expected.status).all()
    with pytest.raises(gradx.CheckpointError, match=r"patience \(4 there, 2 here\)"):
        run(patience=2, checkpoint_dir=tmp_path)


def test_overruled_a_sweep_may_lose_points_and_seeds_and_rank_by_another_score(tmp_path):
    def scores(params):
        return {"loss": evaluate(params), "b": params["b"]}

    sweep(LARGE, seeds=2, evaluate=scores, checkpoint_dir=tmp_path)
    run = functools.partial(sweep, SMALL, evaluate=scores, monitor="b", maximize=True)
    with training() as steps:
        result = run(checkpoint_dir=tmp_path, resume_anyway=True)
    assert len(steps) <= 1  # The new winner's weights were not kept.
    for ours in (result, gradx.load(tmp_path), run(checkpoint_dir=tmp_path)):
        assert_close(numbers(ours), numbers(run()))


def test_overruled_a_half_done_sweep_logs_one_more_score_but_takes_no_other_model(tmp_path):
    def scores(params):
        return {"loss": evaluate(params), "b": params["b"]}

    run = functools.partial(sweep, sample(8), strategy=gradx.halving(2))
    assert not run(checkpoint_dir=tmp_path, callback=lambda report: True).finished
    with pytest.raises(gradx.CheckpointError, match=r"opt_state.*even with resume_anyway"):
        adam = lambda learning_rate, momentum: gradx.adam(learning_rate, momentum)  # noqa: E731
        run(adam, checkpoint_dir=tmp_path, resume_anyway=True)
    result, whole = run(evaluate=scores, checkpoint_dir=tmp_path, resume_anyway=True), run(evaluate=scores)
    assert_close(numbers(result), numbers(whole))
    assert np.isnan(result.history["b"][0]).all()
    assert_close(result.history["b"][-1], whole.history["b"][-1])


def test_a_finished_sweep_reports_no_trial_again(tmp_path):
    reports = []
    for _ in range(2):
        sweep(sample(8), strategy=gradx.halving(2), checkpoint_dir=tmp_path, callback=reports.append)
    assert sorted(report.index for report in reports) == list(range(8))


def test_a_private_sweeps_files_are_private_and_a_public_key_is_another_study(tmp_path):
    def run(**key):
        optimizer = functools.partial(gradx.contrib.dpsgd, l2_norm_clip=1.0, noise_multiplier=1.0, **key)
        return sweep({"learning_rate": [0.1, 0.2]}, optimizer, steps=3, checkpoint_dir=tmp_path)

    first = run()
    assert_close(numbers(run()), numbers(first))
    assert gradx.load(tmp_path).sampling_rate.tolist() == [0.25, 0.25]
    assert {path.stat().st_mode & 0o077 for path in tmp_path.glob("[!.]*")} == {0}
    with pytest.raises(gradx.CheckpointError, match="the optimizer's key"):
        run(key=0)
