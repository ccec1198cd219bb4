import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, spatial, stats

import gradx
from gradx.sweeps import surrogate
from gradx.sweeps.searching import Search
from gradx.sweeps.spaces import columns_at
from tests.sweeps.problems import bowl, evolved, repeat, sweep, training
from tests.training.problems import assert_close, assert_same, compilations, contents

RANGES = {"a": gradx.log_uniform(1e-4, 1e2), "b": gradx.uniform(-1, 1), "c": gradx.integer(1, 40)}
RATES = {"learning_rate": gradx.log_uniform(1e-4, 1e3), "momentum": gradx.uniform(0, 0.9)}


def height(a, b, c):
    """Zero at (0.1, 0.3, 29), and NaN where `a` is over 10."""
    return jnp.where(a > 10, jnp.nan, (jnp.log10(a) + 1) ** 2 / 9 + (b - 0.3) ** 2 + ((c - 29) / 20) ** 2)


def test_the_model_is_the_textbook_process_at_its_most_probable_scales():
    generator = np.random.default_rng(0)
    x, new = generator.random((30, 2)), generator.random((5, 2))
    scores = np.sin(5 * x[:, 0]) + 0.1 * generator.normal(size=30)
    model, y = (
        surrogate.Surrogate([x[:, :1], x[:, 1:]], scores),
        stats.norm.ppf((stats.rankdata(scores) - 0.5) / 30),
    )

    def kernel(a, b, scales):
        r = np.sqrt(5) * spatial.distance.cdist(a / scales[:2], b / scales[:2])
        return scales[2] * (1 + r + r**2 / 3) * np.exp(-r)

    def parts(scales):
        k = kernel(x, x, scales) + scales[3] * np.eye(30)
        return k, np.linalg.solve(k, y).sum() / np.linalg.solve(k, np.ones(30)).sum()

    def cost(logs):
        k, level = parts(np.exp(logs))
        medians, deviations = np.array([surrogate._LENGTH] * 2 + [surrogate._SIGNAL, surrogate._NOISE]).T
        prior = stats.norm.logpdf(logs, np.log(medians), deviations).sum()
        return -stats.multivariate_normal.logpdf(y - level, cov=k) - prior

    scales = np.array([*model.lengths, model._signal, model.noise])
    assert cost(np.log(scales)) < optimize.minimize(cost, np.zeros(4)).fun + 0.05
    (k, level), cross = parts(scales), kernel(new, x, scales)
    mean, variance, _ = model.posterior(model.scaled([new[:, :1], new[:, 1:]]))
    assert_close(mean, level + cross @ np.linalg.solve(k, y - level))
    assert_close(variance, scales[2] - np.diag(cross @ np.linalg.solve(k, cross.T)))


@pytest.mark.parametrize("key", [0, 1, 2])
def test_a_search_beats_a_sample_ten_times_its_size(key):
    result = bowl(gradx.search(48, key=key, **RANGES), height)
    assert result.best.score < bowl(gradx.sample(480, key=key, **RANGES), height).best.score
    assert list(result.space)[:8] == list(gradx.sample(8, key=key, **RANGES))
    assert result.diverged[:8].mean() >= 1 / 8 > result.diverged[8:].mean()
    expected = np.array([height(**point) for point in result.space])
    assert_close(result.scores[:, 0], np.where(np.isnan(expected), np.inf, expected))
    assert result.best.index == result.ranking[0]
    assert type(result.best.hyperparams["c"]) is int


def test_batches_share_one_program_and_do_not_depend_on_the_machine():
    space = gradx.search(18, **RATES)
    with compilations(cold=True) as names:
        result = sweep(space, seeds=2, chunk_size=1, workers=3)
    assert len(names) == 3
    assert list(result.space) == list(sweep(space, seeds=2, chunk_size=4, workers=1).space) != list(space)
    assert_close(result.best.params, repeat(result, result.best.index, result.best.seed).params)
    assert result.best.seed == np.argmin(result.scores[result.best.index])


def test_choices_are_searched_without_repeats_and_each_is_traced_once():
    def steps(kind, size):
        return {"x": 3.0, "y": 0.0, None: 5.0}[kind] + abs(jnp.log2(size) - 4)

    space = gradx.search(20, kind=["x", "y", None], size=[2**power for power in range(10)])
    with compilations(cold=True) as names:
        result = bowl(space, steps)
    assert result.best.hyperparams == {"kind": "y", "size": 16}
    points = [tuple(point.values()) for point in result.space]
    assert len(set(points)) == 20
    assert len([name for name in names if "score" in name]) == 3


@pytest.mark.parametrize(
    ("n", "ranges"),
    [
        (9, {"a": [1.0, 2.0, 3.0], "b": [1.0, 2.0, 3.0]}),
        (5, {"a": [1e-4, 1e-3, 1e-2, 0.1, 1.0], "b": 0.5}),
        (60, {"a": gradx.integer(1, 30, log=True), "b": ["x", "x", "x", "y"]}),
    ],
)
@pytest.mark.parametrize("score", [lambda rows: rows.sum(axis=1), lambda rows: np.full(len(rows), np.inf)])
def test_a_search_as_large_as_its_space_tries_each_point_once(n, ranges, score):
    for key in range(3):
        plan, tried = gradx.search(n + 2, key=key, **ranges).parts[0].search, np.zeros((0, 2))
        while len(tried) < plan.n:
            tried = np.vstack([tried, plan.next_batch(tried, score(tried))])
        assert len(tried) == n + 2
        assert len(set(zip(*columns_at(plan.priors, tried[:n]).values(), strict=True))) == n


def test_the_winner_is_the_best_score_seen_even_among_bad_neighbours():
    def rosenbrock(x):
        return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2

    space = gradx.search(32, learning_rate=gradx.log_uniform(1e-5, 1e-2), momentum=gradx.uniform(0, 0.99))
    result = gradx.sweep(rosenbrock, jnp.array([-1.2, 1.0]), gradx.sgd, space, 1000, evaluate=rosenbrock)
    assert result.best.score == result.scores.min() < 1e-3
    assert result.best.index == result.ranking[0]
    np.testing.assert_allclose(result.best.params, 1, atol=0.1)


def test_a_search_goes_on_when_every_trial_diverges():
    result = bowl(gradx.search(14, **RANGES | {"a": gradx.uniform(20, 30)}), height)
    assert result.diverged.all()
    assert not result.has_winner


def test_a_search_resumes_and_grows_to_the_points_of_an_unbroken_one(tmp_path, monkeypatch):
    def run(n, key=0, **options):
        return sweep(gradx.search(n, key=key, **RATES), chunk_size=1, **options)

    unbroken, choose = run(20), Search.next_batch

    def interrupting(self, tried, *rest):
        if len(tried) == 12:
            raise KeyboardInterrupt
        return choose(self, tried, *rest)

    with monkeypatch.context() as patch, pytest.raises(gradx.Interrupted) as caught:
        patch.setattr(Search, "next_batch", interrupting)
        run(16, checkpoint_dir=tmp_path)
    assert caught.value.result.is_judged.tolist() == [True] * 12 + [False] * 4
    for n, calls in [(16, 4), (20, 4), (20, 0)]:
        with training() as steps:
            result = run(n, checkpoint_dir=tmp_path)
        assert calls <= len(steps) <= calls + bool(calls)  # The winner may train again.
    assert_same(
        (result.hyperparams, result.scores, result.best.params),
        (unbroken.hyperparams, unbroken.scores, unbroken.best.params),
    )
    before = contents(tmp_path)
    for other in ({"n": 16}, {"n": 24, "key": 1}):
        with pytest.raises(gradx.CheckpointError, match="differs in space"):
            run(**other, checkpoint_dir=tmp_path)
    assert contents(tmp_path) == before
    assert np.isfinite(run(20, seeds=2, checkpoint_dir=tmp_path).scores[result.best.index]).all()


@pytest.mark.parametrize("change", [lambda score: score, lambda score: 50 * score + 3])
def test_a_search_starts_from_an_earlier_result(change):
    earlier = bowl(gradx.sample(64, **RANGES | {"b": gradx.uniform(-2, 2)}), height)
    later = bowl(gradx.search(13, start_from=earlier, **RANGES), lambda **point: change(height(**point)))
    assert later.space[0] == pytest.approx(earlier.best.hyperparams)
    assert height(**later.best.hyperparams) < earlier.best.score / 2
    with pytest.raises(ValueError, match="no values of d"):
        gradx.search(4, start_from=earlier, d=[1, 2])


def test_added_searches_each_spend_their_budget():
    def lowest(b, c=0):
        return (b - 0.3) ** 2 + ((c - 29) / 20) ** 2

    result = bowl(gradx.search(12, b=RANGES["b"]) + gradx.search(24, b=RANGES["b"], c=RANGES["c"]), lowest)
    assert [len(point) for point in result.space] == [1] * 12 + [2] * 24
    assert_close(result.scores[:, 0], np.array([lowest(**point) for point in result.space]))
    assert result.best.score < 0.01


def test_a_search_resumes_with_the_structures_that_it_met_and_checks_each(tmp_path):
    def run(n, power=1):
        def score(b, width):
            return (b - 0.3) ** 2 + jnp.ones(width).sum() ** (power if width == 2 else 1)

        return bowl(gradx.search(n, b=RANGES["b"], width=gradx.integer(1, 2)), score, checkpoint_dir=tmp_path)

    first, second = run(12), run(16)
    assert list(second.space)[:12] == list(first.space)
    assert second.best.hyperparams == pytest.approx({"b": 0.3, "width": 1}, abs=0.1)
    with pytest.raises(gradx.CheckpointError, match="differs in evaluate"):
        run(20, power=2)


def test_bad_searches():
    with pytest.raises(ValueError, match="a search cannot choose them"):
        sweep(gradx.search(8, **RATES), strategy=gradx.population())
    with pytest.raises(ValueError, match="learning_rate"):
        sweep(gradx.search(8, learning_rate=gradx.uniform(-1e-4, 1)))
    with pytest.raises(ValueError, match="population"):
        gradx.search(8, start_from=evolved(), **RATES)
