import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx import plot
from tests.plot.reading import DESCENT, close_figures, drawn, labels  # noqa: F401


@pytest.mark.parametrize("name", ["ravine", "rosenbrock", "beale", "saddle", "several_minima"])
def test_the_marked_minima_are_the_lowest_points(name):
    surface = getattr(plot, name)
    grid = np.meshgrid(np.linspace(*surface.xlim, 99), np.linspace(*surface.ylim, 99))
    for minimum in surface.minima:
        assert surface(np.float32(minimum)) <= surface(np.array(grid)).min()


def test_paths_show_the_iterates_under_the_labels_given():
    ax = plot.paths(plot.ravine, {"_$1 or $2": gradx.sgd(0.02), "wild": gradx.sgd(1e9)}, steps=5)
    assert labels(ax) == ["\N{ZERO WIDTH SPACE}_\\$1 or \\$2", "wild (diverged)", "start", "minimum"]
    tame, wild = (drawn(ax, label) for label in labels(ax)[:2])
    np.testing.assert_allclose(tame.line, DESCENT, rtol=1e-5)
    assert ax.get_xlim() == (-0.8, 2.4) and len(wild.line) < 6
    # The gradient is (2, 25), and the floor of the window lies 2.2 below the start.
    np.testing.assert_allclose(wild.head, [[2 - 2.2 * 2 / 25, -1.2]], rtol=1e-5)
    assert drawn(ax, "_start").line.tolist() == [[2, 1]]
    ax.figure.draw_without_rendering()


def test_any_tree_and_a_window_that_ignores_a_divergent_run():
    def fn(p):
        return plot.ravine([p["a"], p["b"]])

    ax = plot.surface(fn, [gradx.sgd(0.02), gradx.sgd(9)], {"a": 2, "b": 1}, steps=5)
    np.testing.assert_allclose(drawn(ax, "1: gradient descent").line[:, :2], DESCENT, rtol=1e-5)
    assert labels(ax) == ["1: gradient descent", "2: gradient descent", "start"] and ax.get_xlim()[1] < 3
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")
    ax.figure.draw_without_rendering()


@pytest.mark.parametrize(
    ("start", "names"),
    [
        ({"slope": 2.0, "intercept": 1.0}, ("intercept", "slope")),
        (collections.namedtuple("Line", "slope intercept")(1.0, 2.0), ("slope", "intercept")),
        ({"layer": {"w": np.array([1.0, 2])}}, ("layer.w[0]", "layer.w[1]")),
        ([np.array([1.0]), np.array(2.0)], ("θ₁", "θ₂")),
    ],
)
def test_each_axis_is_named_after_the_variable_that_it_shows(start, names):
    still = plot.tracks.Trajectory(jax.tree.map(lambda x: np.asarray(x)[None], start), np.zeros(1))
    ax = plot.paths(lambda p: sum(map(jnp.sum, jax.tree.leaves(p))), still)
    assert (ax.get_xlabel(), ax.get_ylabel()) == names and drawn(ax, "path").line.tolist() == [[1, 2]]


def test_convergence_takes_line_searches_and_solutions():
    kept = gradx.Solution(0.0, 2.0, np.int32(1), 2, 0, np.zeros(4), np.array([5.0, 2, 2, 2]))
    ax = plot.convergence(lambda x: 1 + jnp.sum(x**2), [gradx.lbfgs(), kept], [3, 4, 0], 4, minimum=1)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [25, 16, 0, 0, 0], atol=1e-5)
    assert ax.lines[1].get_ydata().tolist() == [4, 1] and ax.get_yscale() == "log"


def test_schedules_of_every_kind():
    ax = plot.schedules([gradx.linear_schedule(0, 1, 4), lambda step: 1 if step < 2 else 0, 0.5], 4)
    np.testing.assert_allclose(
        [line.get_ydata() for line in ax.lines], [np.arange(5) / 4, [1, 1, 0, 0, 0], [0.5] * 5]
    )


@pytest.mark.parametrize(
    ("fn", "x0", "words"),
    [
        (jnp.sum, None, "Pass x0"),
        (jnp.sum, [1, 2, 3], "one or two real variables"),
        (jax.nn.relu, [1, 2], "must return a scalar"),
        (lambda x: jnp.log(x).sum(), [-1, 2], "nan at the start"),
        (lambda x, y: x * y, [1, 2], r"takes \(x, y\).* lambda point: f\(\*point\)"),
        (plot.noisy(lambda x, y: x * y, 1), [1, 2], r"takes \(x, y\)"),
        (jax.jit(lambda x, y: x * y), [1, 2], r"takes \(x, y\)"),
        (lambda p: np.sin(p[0]) + p[1], [1, 2], "jnp.sin for np.sin"),
        (lambda p: math.exp(p[0]) + p[1], [1, 2], "jnp.sin for np.sin or math.sin"),
        (lambda p: p[0] if p[1] > 0 else p[1], [1, 2], "jnp.where"),
    ],
)
def test_bad_input_is_named(fn, x0, words):
    with pytest.raises((TypeError, ValueError), match=words):
        plot.paths(fn, gradx.sgd(0.1), x0, 2)
