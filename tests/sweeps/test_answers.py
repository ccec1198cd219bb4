import warnings

import numpy as np
import pytest
from scipy import stats

import gradx
from tests.sweeps.problems import bowl, conditional, evolved, exhaustive, halved, sweep
from tests.training.problems import assert_close, compilations


@pytest.mark.parametrize("level", [0.95, 0.2])
def test_intervals_and_the_lead_are_students(level):
    result = exhaustive()
    scores, (best, second) = result.scores.astype(float), result.ranking[:2]
    expected = stats.ttest_1samp(scores[:8], 0, axis=1).confidence_interval(level)
    assert_close(result.intervals(level)[:8], np.transpose(expected))
    assert np.isnan(result.intervals(level)[8:]).all()
    lead, test = result.lead(level), stats.ttest_rel(scores[second], scores[best])
    assert_close(
        tuple(lead), (second, (scores[second] - scores[best]).mean(), *test.confidence_interval(level))
    )
    assert lead.is_clear == (test.pvalue < 1 - level)
    assert f"lead over point {second}" in repr(result)


def test_one_seed_gives_no_interval():
    assert np.isnan(conditional().intervals()).all()
    assert conditional().lead() is None
    with pytest.raises(ValueError, match="level"):
        conditional().intervals(95)


def test_any_two_points_are_compared_seed_by_seed():
    result = exhaustive()
    scores = result.scores.astype(float)
    for first, second in [(6, 0), (0, 6)]:
        test = stats.ttest_rel(scores[second], scores[first])
        expected = (second, (scores[second] - scores[first]).mean(), *test.confidence_interval(0.8))
        assert_close(tuple(result.lead(first, second, level=0.8)), expected)
    assert result.lead(6, 0).is_clear and not result.lead(0, 6).is_clear
    assert result.lead(*result.ranking[:2], level=0.5) == result.lead(0.5) == result.lead(level=0.5)
    for points, message in [((0, 9), "Point 9 diverged"), ((9, 0), "Point 9 diverged"), ((3,), "two points")]:
        with pytest.raises(ValueError, match=message):
            result.lead(*points)
    with pytest.raises(IndexError, match="from 0 to 9"):
        result.lead(0, 10)
    with pytest.raises(ValueError, match="one seed"):
        conditional().lead(0, 1)


def test_a_point_that_halving_cut_is_compared_at_that_step():
    result = halved()
    best, worst = result.ranking[[0, -1]]
    assert_close(
        result.lead(best, worst).gap, (result.evaluations[0, worst] - result.evaluations[0, best]).mean()
    )
    for rate, winner in result.best_by("learning_rate").items():
        assert winner.is_complete == (result.steps[result.space["learning_rate"] == rate].max() == 45)


def test_folds_are_paired_like_seeds():
    result = sweep(gradx.grid(learning_rate=[0.01, 0.1], momentum=0.0), evaluate=None, folds=4, steps=6)
    test = stats.ttest_rel(*result.scores.astype(float))
    assert_close(result.lead(1, 0)[2:], tuple(test.confidence_interval()))
    assert result.best_by("momentum")[0].score == result.best.score
    assert_close(result.plot_scores().lines[0].get_ydata(), result.scores.mean(axis=1))


RATES = {"sgd": [1.0, 2.0, 3.0], "adam": [4.0, 5.0, 6.0]}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "space",
    [
        gradx.grid(method=list(RATES), rate=[2.0, 3.0, 1.0]),
        sum(gradx.grid(method=method, rate=rates) for method, rates in RATES.items()),
        [{"method": method, "rate": rate} for method, rates in RATES.items() for rate in rates],
    ],
    ids=["grid", "sum", "list"],
)
def test_each_method_has_its_own_winner_and_edges(space, sign):
    middle = 2 if isinstance(space, gradx.Space) and len(space.parts) == 1 else 5

    def height(method, rate):
        return sign * abs(rate - {"sgd": 10, "adam": middle}[method])

    result = bowl(space, height, maximize=sign < 0)
    found = [
        (key, one.hyperparams["rate"], one.score, one.edges) for key, one in result.best_by("method").items()
    ]
    assert found == [("adam", middle, 0, {}), ("sgd", 3, sign * 7, {"rate": "high"})]
    assert result.edges == {}
    assert "With method=sgd, the best rate, 3, is at the high edge" in repr(result)


def test_groups_of_numbers_of_absent_values_and_of_several_names():
    result = exhaustive()
    winners = result.best_by("learning_rate")
    expected = result.mean_scores.reshape(5, 2).min(axis=1)[:4]
    assert [winners[rate].score for rate in (0.001, 0.01, 0.05, 0.2)] == expected.tolist()
    assert 1e6 not in winners and winners[0.001].edges == {}
    assert set(conditional().best_by("method", "momentum")) == {("sgd", 0), ("sgd", 0.5), ("adagrad", None)}
    assert list(bowl(gradx.grid(sizes=[[1, 2], [1]]), lambda sizes: sum(sizes)).best_by("sizes")) == [
        (1,),
        (1, 2),
    ]
    twice = gradx.grid(options={"x": 1}, a=1.0) + gradx.grid(options={"x": 1}, a=0.0)
    assert bowl(twice, lambda options, a: a).best_by("options")[(("x", 1),)].index == 1
    with pytest.raises(ValueError, match="learning_rate, momentum"):
        result.best_by("method")
    with pytest.raises(ValueError, match="as keys of a dict"):
        bowl(gradx.grid(a=[1, 1.0]), lambda a: a).best_by("a")


def test_an_edge_is_a_fact_and_the_advice_is_for_those_who_tune():
    result = bowl(gradx.grid(a=[1.0, 2.0, 3.0], idle=[1.0, 2.0, 3.0]), lambda a, idle: -a)
    assert result.edges == {"a": "high"}
    assert repr(result).splitlines()[-2:] == [
        "The best a, 3, is at the high edge of its range.",
        "If the aim is to tune these values, a wider range may score better.",
    ]


def branching(rate):
    return 0.0 if rate == 0 else rate


@pytest.mark.parametrize("make", [gradx.sample, gradx.search])
def test_a_program_for_each_point_is_announced_before_any_is_compiled(make):
    with compilations() as names, pytest.raises(RuntimeWarning, match=r"of rate, so 12 programs.*List a few"):
        bowl(make(12, rate=gradx.uniform(0, 1)), branching)
    assert not names
    with pytest.raises(RuntimeWarning, match="of batch_size"):
        sweep(make(12, learning_rate=0.1, batch_size=gradx.integer(2, 32)), batch_size=None)


def test_a_search_warns_once_and_a_few_or_static_values_not_at_all():
    space = gradx.search(9, rate=gradx.uniform(0, 1))
    with pytest.warns(RuntimeWarning) as caught:
        bowl(space, lambda rate: float(rate > 2))
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        bowl(space, lambda rate: float(rate > 2), static=["rate"])
        bowl(gradx.sample(32, rate=gradx.integer(1, 6)), lambda rate: float(rate > 9))


@pytest.mark.parametrize(("make", "error"), [(gradx.sample, 0.05), (gradx.search, 0.15)])
def test_importance_gives_the_shares_of_a_sum_of_effects(make, error):
    unit = gradx.uniform(-1, 1)
    space = make(64, a=unit, b=unit, idle=unit, kind=["x", "y"], fixed=1)
    result = bowl(space, lambda a, b, idle, kind, fixed: 3 * a + 1.5 * b + {"x": -0.5, "y": 0.5}[kind])
    # The variances are 3, 0.75 and 0.25.
    assert list(result.importance()) == ["a", "b", "kind", "idle"]
    assert result.importance() == pytest.approx(
        {"a": 0.75, "b": 0.1875, "kind": 0.0625, "idle": 0}, abs=error
    )


def test_importance_of_other_results():
    assert next(iter(halved().importance())) == "learning_rate"
    assert sum(conditional().importance().values()) == pytest.approx(1)
    with pytest.raises(ValueError, match="schedules"):
        evolved().importance()


def test_optuna_reads_the_study_back(tmp_path):
    optuna = pytest.importorskip("optuna")
    storage = optuna.storages.JournalStorage(
        optuna.storages.journal.JournalFileBackend(str(tmp_path / "log"))
    )
    for name, result, states in [
        ("a", exhaustive(), {"COMPLETE": 8, "FAIL": 2}),
        ("b", halved(), {"COMPLETE": 3, "PRUNED": 24}),
        ("c", conditional(), {"COMPLETE": 7}),
    ]:
        result.to_optuna(storage, name)
        study = optuna.load_study(study_name=name, storage=storage)
        assert (study.best_trial.number, study.best_value) == (result.best.index, result.best.score)
        assert [trial.params for trial in study.trials] == list(result.space)
        assert sorted(trial.state.name for trial in study.trials) == [
            s for s, n in states.items() for _ in range(n)
        ]
        assert list(study.best_trial.intermediate_values) == result.evaluation_steps.tolist()
