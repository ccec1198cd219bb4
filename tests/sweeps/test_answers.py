import numpy as np
import pytest
from scipy import stats

import gradx
from tests.sweeps.problems import bowl, conditional, evolved, exhaustive, halved
from tests.training.problems import assert_close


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
