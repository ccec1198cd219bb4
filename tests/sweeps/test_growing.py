"""A study that grows in its folder equals a fresh one, and trains only what it lacks."""

import functools

import pytest
from gradx.sweeps.runner import Runner

import gradx
from tests.sweeps import problems
from tests.sweeps.problems import numbers, training
from tests.training.problems import assert_close, contents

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
        # With more seeds, the winner's best may be an old one whose weights were let go.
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
    select = Runner._select

    def stopping(self):
        if self.ledger.round == rounds:
            raise KeyboardInterrupt
        return select(self)

    with monkeypatch.context() as patch, training() as first:
        patch.setattr(Runner, "_select", stopping)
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
