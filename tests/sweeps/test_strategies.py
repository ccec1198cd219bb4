import itertools

import numpy as np
import pytest

import gradx
from tests.sweeps.problems import evolved, halved, repeat, sweep
from tests.training.problems import DATA, assert_close, compilations, evaluate, init, loss


def test_the_rungs_of_halving():
    rounds = gradx.halving(min_steps=1).rounds(81, 81)
    assert [(one.stop, one.points) for one in rounds] == [(1, 81), (3, 27), (9, 9), (27, 3), (81, 1)]
    assert [one.stop for one in gradx.halving(3).rounds(243, 405)] == [5, 15, 45, 135, 405]
    assert gradx.halving().rounds(240, 1000) == [
        (60, 240, 120),
        (180, 120, 80),
        (330, 80, 40),
        (500, 40, 15),
        (1000, 15, 0),
    ]
    for points, steps, factor in itertools.product(
        [1, 2, 10, 243, 1000], [1, 7, 100, 12345], [None, 2, 3, 10]
    ):
        rounds = gradx.halving(factor).rounds(points, steps)
        assert (rounds[0].points, rounds[-1].stop, rounds[-1].keep) == (points, steps, 0)
        assert all(0 < a.stop < b.stop and a.keep == b.points > 0 for a, b in itertools.pairwise(rounds))


def test_halving_equals_the_textbook_procedure_on_separate_fits():
    result, live = halved(), list(range(27))
    for steps, keep in [(5, 9), (15, 3), (45, 1)]:
        scores = {
            point: [repeat(result, point, seed, steps).evaluations[0] for seed in (0, 1)] for point in live
        }
        ranked = sorted(live, key=lambda point: np.mean(scores[point]))
        live, dropped = ranked[:keep], ranked[keep:] if steps < 45 else ranked
        assert_close(result.scores[dropped], np.array([scores[point] for point in dropped]))
        assert (result.steps[dropped] == steps).all()
    assert result.best.index == live[0] == result.ranking[0]
    assert (np.isfinite(result.curves).sum(axis=2) == result.steps).all()


def test_default_halving_waits_for_a_warm_up_that_geometric_rounds_cut_short():
    def optimizer(learning_rate, warmup):
        return gradx.sgd(lambda step: learning_rate * (step >= warmup) + 1e-4 * (warmup == 0))

    # The one good point does nothing for ten steps, and so trails all the others at first.
    space = {"learning_rate": [0.0] * 80 + [0.1], "warmup": [0] * 80 + [10]}
    results = [sweep(space, optimizer, steps=405, strategy=gradx.halving(factor)) for factor in (None, 3)]
    assert [result.best.index == 80 for result in results] == [True, False]
    assert results[0].steps.mean() < 405 / 4


def test_halving_compiles_once_and_says_when_the_best_is_on_an_edge():
    with compilations(cold=True) as names:
        result = sweep({"learning_rate": np.geomspace(1e-5, 1e-2, 28)}, strategy=gradx.halving(3))
    assert len([name for name in names if "advance" in name]) == 1
    assert result.edges == {"learning_rate": "high"}
    assert "The best learning_rate, 0.01, is at the high edge of its range" in repr(result)


def test_the_winners_schedule_repeats_its_training():
    result = evolved()
    schedule, key = result.best.schedule, result.trial(0).key
    assert len(schedule) > 1
    params, state = init(key), None
    for (start, values), (stop, _) in itertools.pairwise([*schedule, (60, None)]):
        run = gradx.fit(loss, params, gradx.sgd(**values), DATA, stop - start, 8, key=key, state=state)
        params, state = run.params, run.state
    assert_close((result.best.params, result.best.score), (params, evaluate(params)))
    assert result.best.hyperparams == schedule[-1][1]


def test_the_worst_and_the_diverged_copy_the_best():
    result = evolved()
    assert np.isinf(result.evaluations).any()
    for step, scores in zip(result.evaluation_steps[:-1], result.evaluations[..., 0], strict=False):
        copies, order = (
            [copy for copy in result.lineage if copy.step == step],
            np.argsort(scores, kind="stable"),
        )
        assert {copy.member for copy in copies} == {*order[-2:], *np.flatnonzero(np.isinf(scores))}
        assert {copy.donor for copy in copies} <= set(order[:2])
    assert all(1e-4 <= copy.hyperparams["learning_rate"] <= 3e3 for copy in result.lineage)
    assert {copy.hyperparams["momentum"] for copy in result.lineage} <= {0.0, 0.3, 0.6}


def test_a_copy_takes_its_donors_structure_and_scales_its_values():
    space = gradx.sample(4, method=[gradx.sgd, gradx.adagrad], learning_rate=gradx.log_uniform(1e-3, 0.1))
    strategy = gradx.population(interval=5, fraction=0.5, resample=0)
    result = sweep(space, lambda method, learning_rate: method(learning_rate), steps=10, strategy=strategy)
    assert any(space[copy.member]["method"] is not copy.hyperparams["method"] for copy in result.lineage)
    for _, _, donor, values in result.lineage:
        assert values["method"] is space[donor]["method"]
        allowed = np.clip(space[donor]["learning_rate"] * np.array([0.8, 1.2]), 1e-3, 0.1)
        assert values["learning_rate"] in allowed
    assert np.isfinite(result.scores).all()


def test_bad_strategies():
    with pytest.raises(ValueError, match="factor must be at least 2"):
        gradx.halving(1)
    with pytest.raises(ValueError, match="fraction"):
        gradx.population(fraction=0.6)
    with pytest.raises(ValueError, match="at least 2 points"):
        sweep({"learning_rate": [0.1]}, strategy=gradx.population())
