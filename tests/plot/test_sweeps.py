import dataclasses
import itertools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import gradx
from gradx.drivers.loop import ENDINGS
from tests.sweeps.problems import bowl, conditional, evolved, exhaustive, halved, sweep
from tests.training.problems import VALIDATION, fit

PLOTS = [
    "plot_curves",
    "plot_scores",
    "plot_sensitivity",
    "plot_heatmap",
    "plot_parallel_coordinates",
    "plot_schedule",
]
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def line(ax, label):
    return next(one for one in ax.lines if one.get_label() == label)


def test_the_heat_map_holds_each_cells_score_and_marks_the_rest():
    result = exhaustive()
    ax = result.plot_heatmap()
    cells = ax.images[0].get_array()
    np.testing.assert_allclose(cells[:, :4].T.ravel(), result.mean_scores[:8])
    assert cells.mask[:, 4].all()
    assert line(ax, "diverged").get_xydata().tolist() == [[4, 0], [4, 1]]
    assert line(ax, "best").get_xydata().tolist() == [list(divmod(result.best.index, 2))]


def test_curves_show_the_best_points():
    result = halved()
    ax = result.plot_curves(top=2)
    assert len(ax.lines) == 27
    np.testing.assert_allclose(
        ax.lines[-2].get_ydata(), result.curves[result.best.index].mean(axis=0), rtol=1e-6
    )
    assert ax.get_legend().get_texts()[-1].get_text() == "25 others"


def test_sensitivity_tells_stopped_trials_from_finished_ones():
    rate, momentum = halved().plot_sensitivity()
    assert (rate.get_xscale(), momentum.get_xscale()) == ("log", "linear")
    counts = {dots.get_label(): len(dots.get_offsets()) for dots in rate.collections}
    assert counts == {"stopped early": 24, "trained to the end": 3}


def test_parallel_coordinates_and_the_schedule_follow_the_winner():
    result = exhaustive()
    rate, momentum = divmod(result.best.index, 2)
    assert line(result.plot_parallel_coordinates(), "best").get_ydata().tolist() == [rate / 4, momentum, 0]
    drawn = line(evolved().plot_schedule(), "the winner's line").get_xydata()[:-1].tolist()
    assert drawn == [[step, values["learning_rate"]] for step, values in evolved().best.schedule]


def test_absent_values_are_left_out():
    result = conditional()
    method, rate, momentum = result.plot_sensitivity()
    assert [len(ax.collections[0].get_offsets()) for ax in (method, rate, momentum)] == [7, 7, 4]
    assert momentum.collections[0].get_offsets()[:, 0].tolist() == [0, 0.5, 0, 0.5]
    cells = result.plot_heatmap("learning_rate", "momentum").images[0].get_array()
    np.testing.assert_allclose(np.sort(cells.compressed()), np.sort(result.mean_scores[:4]))
    lines = result.plot_parallel_coordinates().lines[:7]
    assert sorted(one.get_ydata()[2] for one in lines) == [-0.12] * 3 + [0, 0, 1, 1]
    labels = [text.get_text() for text in result.plot_curves(top=7).get_legend().get_texts()]
    assert sum("momentum" in label for label in labels) == 4


@pytest.fixture(scope="module")
def awkward():
    """Names that look like mathematics, and no winner."""
    space = gradx.grid(**{"_cost in $\\x$": [1e6, 1e7], "kind": [None, "$\\y$"]})
    return sweep(space, lambda kind, **rate: gradx.sgd(*rate.values()))


@pytest.mark.parametrize("plot", PLOTS)
def test_text_stays_text_and_a_failed_sweep_still_draws(plot, awkward):
    options = {"by": "kind"} if plot == "plot_scores" else {}
    figure = np.ravel(getattr(awkward, plot)(**options))[0].figure
    figure.draw_without_rendering()  # Unescaped, the names would fail to parse here.
    assert figure.axes


def texts(labels):
    return [one.get_text() for one in labels if one.get_text()]


@pytest.fixture(scope="module")
def cliff():
    """A 40 x 40 grid. Seed `s` scores a + b + s, and diverges where a is past its own limit."""
    marks = [int(jax.random.key_data(exhaustive().trial(0, seed).key)[1]) for seed in range(3)]

    def start(key):
        return jnp.argmax(jax.random.key_data(key)[1] == np.array(marks, np.uint32)).astype(float)

    def scores(seed, a, b):
        return {
            "loss": jnp.where(a >= 37 + seed, jnp.nan, a + b + seed),
            "$b$": -b,
            "pair": jnp.stack([a, b]),
        }

    space = gradx.grid(a=np.arange(40.0), b=np.arange(40.0) / 64)
    options = {"evaluate": scores, "evaluate_args": space.names, "seeds": 3, "key": 4}
    return gradx.sweep(lambda x: 0 * x, start, lambda: gradx.sgd(0.0), space, 1, **options)


def test_a_large_grid_is_drawn_cell_by_cell_with_the_share_that_diverged(cliff):
    a, b = np.meshgrid(np.arange(40.0), np.arange(40.0) / 64)
    ax = cliff.plot_heatmap()
    np.testing.assert_allclose(ax.images[0].get_array().filled(np.nan), np.where(a < 37, a + b + 1, np.nan))
    assert texts(ax.get_xticklabels()) == [f"{tick:.0f}" for tick in ax.get_xticks()]
    assert set(line(ax, "diverged").get_xdata()) == {39}
    (dots,) = ax.collections
    np.testing.assert_allclose(dots.get_sizes() / dots.get_sizes().min(), dots.get_offsets()[:, 0] - 36)
    shares = cliff.plot_heatmap(score="diverged").images[0].get_array()
    np.testing.assert_allclose(shares, np.clip(a - 36, 0, 3) / 3)


def test_any_single_number_can_be_drawn(cliff):
    ax = cliff.plot_heatmap("b", "a", score="$b$")
    np.testing.assert_allclose(ax.images[0].get_array()[5], -np.arange(40) / 64)
    assert ax.images[0].colorbar.ax.get_ylabel() == "\\$b\\$ at the best point"
    np.testing.assert_allclose(cliff.plot_scores("b", score="$b$").lines[0].get_ydata(), -np.arange(40) / 64)
    for plot in (cliff.plot_heatmap, cliff.plot_scores, cliff.plot_curves):
        with pytest.raises(ValueError, match=r"one of \['score', .*'pair', which is an array"):
            plot(score="pair")
    with pytest.raises(ValueError, match="evaluate_every"):
        cliff.plot_curves(score="loss")


def test_bins_are_labelled_at_their_ends_and_hold_their_best_point():
    unit = gradx.uniform(0, 1)
    result = bowl(gradx.sample(32, a=unit, b=unit), lambda a, b: a - b, maximize=True)
    ax, (a, b) = result.plot_heatmap(), result.hyperparams.values()
    assert ax.get_xticks().tolist() == [-0.5, 0.5, 1.5, 2.5, 3.5]
    expected = stats.binned_statistic_2d(b, a, a - b, "max", bins=4).statistic
    np.testing.assert_allclose(ax.images[0].get_array().filled(np.nan), expected, atol=1e-6)
    expected = stats.binned_statistic(a, a - b, "max", bins=8).statistic
    np.testing.assert_allclose(result.plot_scores("a").lines[0].get_ydata(), expected, atol=1e-6)


def test_an_invalid_point_has_not_diverged():
    def height(a, b):
        return float(a) / (float(a) + float(b))

    ax = bowl(gradx.grid(a=[0.0, 1.0], b=[0.0, 1.0]), height).plot_heatmap(score="diverged")
    assert ax.images[0].get_array().tolist() == [[None, 0], [0, 0]]
    assert line(ax, "invalid").get_xydata().tolist() == [[0, 0]]


@pytest.mark.parametrize("level", [None, 0.9])
def test_scores_have_a_line_for_each_value_and_a_band_over_the_seeds(level):
    result = exhaustive()
    ax, scores = result.plot_scores("learning_rate", "momentum", level=level), result.scores.reshape(5, 2, 3)
    for column, label in enumerate(["0", "0.6"]):
        own = scores[:4, column].astype(float)
        np.testing.assert_allclose(line(ax, label).get_ydata(), [*own.mean(axis=1), np.nan])
        band = (own.min(axis=1), own.max(axis=1))
        if level:
            band = stats.ttest_1samp(own, 0, axis=1).confidence_interval(level)
        heights = ax.collections[column].get_paths()[0].vertices[:, 1]
        np.testing.assert_allclose(np.unique(heights), np.unique(band), rtol=1e-6)
    assert [one.get_xdata().tolist() for one in ax.lines if one.get_marker() == "x"] == [[1e6]] * 2


def test_lines_follow_the_best_of_the_other_names(cliff):
    result = conditional()
    best = result.mean_scores[:4].reshape(2, 2).min(axis=1)
    np.testing.assert_allclose(line(result.plot_scores(by="method"), "sgd").get_ydata(), best)
    assert texts(result.plot_scores(by="momentum").get_legend().get_texts()) == ["0", "0.5", "absent"]
    assert "10 of 40" in cliff.plot_scores(by="b").get_legend().get_title().get_text()
    hollow = [one for one in halved().plot_scores(by="momentum").lines if one.get_mfc() == "white"]
    assert sum(len(one.get_xdata()) for one in hollow) == 24
    with pytest.raises(ValueError, match="leave out by"):
        result.plot_scores("method", by="method")


def test_curves_of_a_score_end_where_halving_cut_them():
    result = halved()
    ax = result.plot_curves(top=1, score="score")
    expected = result.evaluations.mean(axis=2).T[np.roll(result.ranking, -1)]
    np.testing.assert_allclose([one.get_ydata() for one in ax.lines], expected, rtol=1e-6)
    assert np.isfinite(expected).sum(axis=0).tolist() == [27, 9, 3]


def test_a_seed_that_patience_stopped_keeps_its_best_score_in_the_curve():
    def start(key):
        return jnp.where(jax.random.key_data(key).any(), -5.0, -2.0)

    def scores(x):
        return {"$near$": -abs(x), "x": x}

    options = {"evaluate": scores, "monitor": "$near$", "maximize": True, "evaluate_every": 1, "patience": 1}
    result = gradx.sweep(lambda x: -x, start, gradx.sgd, gradx.grid(learning_rate=1.0), 8, seeds=2, **options)
    # The seeds walk right from -2 and from -5, and each stops one step past 0.
    for score, total in [("score", [-5, -3, -3, -1, 0, -1]), ("x", [-5, -3, -1, -1, 0, 1])]:
        drawn = result.plot_curves(score=score).lines[0].get_ydata()
        np.testing.assert_array_equal(drawn, [*np.divide(total, 2), np.nan, np.nan])


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([4, 16, 64], ["4", "16", "64"]),
        ([0, 1e-4, 1e-3, 0.1], ["0", "0.0001", "0.001", "0.1"]),
        ([0.5, 0.99, 0.999], ["0.5", "0.99", "0.999"]),
        ([1.0001, 1.0002, 1.0003], ["1.0001", "1.0002", "1.0003"]),
        (gradx.log_uniform(2e-4, 9e-4), None),
        (gradx.log_uniform(2e-5, 9e-4), None),
        (gradx.uniform(0.9991, 0.9999), None),
        (gradx.integer(10_000, 90_000), None),
    ],
)
def test_ticks_do_not_run_into_each_other(values, labels):
    result = bowl(gradx.sample(16, a=values, b=gradx.uniform(0, 1)), lambda a, b: b)
    for ax in (result.plot_sensitivity()[0], result.plot_scores("a", by="b")):
        ax.figure.draw_without_rendering()
        shown = [one for one in ax.get_xticklabels(which="both") if one.get_text()]
        boxes = sorted(one.get_window_extent().intervalx.tolist() for one in shown)
        assert len(shown) > 1 and all(left[1] < right[0] for left, right in itertools.pairwise(boxes))
        assert labels is None or texts(shown) == labels


def test_runs_and_range_tests():
    run = fit(validation=VALIDATION, evaluate_every=5)
    ax = dataclasses.replace(run, ending=ENDINGS.index("diverged")).plot()
    np.testing.assert_array_equal(line(ax, "training loss").get_ydata(), run.losses)
    assert line(ax, "evaluation").get_xdata().tolist() == [5, 10, 15, 20]
    assert line(ax, "diverged at step 20")
    test = gradx.RangeTest(np.geomspace(0.01, 1, 3), np.array([2, 1, 9.0]), np.array([2, 1, 9.0]), 0.01)
    assert test.plot().get_ylim()[1] < 9


def test_unknown_names_are_listed():
    with pytest.raises(ValueError, match="learning_rate, momentum"):
        exhaustive().plot_heatmap("rate")
