import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import pytest

import gradx
from gradx.drivers.loop import ENDINGS
from tests.sweeps.problems import conditional, evolved, exhaustive, halved, sweep
from tests.training.problems import evaluate, fit

PLOTS = ["plot_curves", "plot_sensitivity", "plot_heatmap", "plot_parallel_coordinates", "plot_schedule"]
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
    figure = np.ravel(getattr(awkward, plot)())[0].figure
    figure.draw_without_rendering()  # Unescaped, the names would fail to parse here.
    assert figure.axes


def test_runs_and_range_tests():
    run = fit(evaluate=evaluate, evaluate_every=5)
    ax = dataclasses.replace(run, ending=ENDINGS.index("diverged")).plot()
    np.testing.assert_array_equal(line(ax, "training loss").get_ydata(), run.losses)
    assert line(ax, "evaluation").get_xdata().tolist() == [5, 10, 15, 20]
    assert line(ax, "diverged at step 20")
    test = gradx.RangeTest(np.geomspace(0.01, 1, 3), np.array([2, 1, 9.0]), np.array([2, 1, 9.0]), 0.01)
    assert test.plot().get_ylim()[1] < 9


def test_unknown_names_are_listed():
    with pytest.raises(ValueError, match="learning_rate, momentum"):
        exhaustive().plot_heatmap("rate")
