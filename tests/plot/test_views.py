"""What the pictures frame, and what they mark."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import gradx
from gradx import plot
from gradx.plot import window
from gradx.plot.terrain import Terrain, route_of
from tests.plot.reading import DESCENT, close_figures, drawn, hyperbolic, labels, through  # noqa: F401

STEPS = np.arange(200)[:, None]


def framed(fn, points):
    run = through(fn, points)
    return window.choose(Terrain(fn, run.points[0]), [route_of(run)], None, None)


@pytest.mark.parametrize(
    "points",
    [
        [-1.5, 1e-3] * np.array([0.8, 1.2]) ** STEPS,  # Gradient descent, which ends at 6e12.
        [1, 1] * np.array([0.8, 1.2]) ** STEPS,  # It never comes near the saddle.
        np.minimum([-1.5, 0] + 0.1 * STEPS, [0, np.inf]),  # At Adam's even pace.
    ],
)
@pytest.mark.parametrize("saddle", [(0, 0), (30, -7)])
def test_the_window_centres_on_a_saddle_that_a_run_falls_from(points, saddle):
    box = framed(lambda p: hyperbolic([p[0] - saddle[0], p[1] - saddle[1]]), points + saddle)
    np.testing.assert_allclose(box.mean(axis=1), saddle, atol=0.3)
    assert (np.ptp(box, axis=1) > 2).all() and (np.ptp(box, axis=1) < 5).all()
    assert window.inside(points[0] + saddle, box)


def test_a_run_along_a_ridge_gets_a_window_that_shows_the_fall_to_each_side():
    low, high = framed(hyperbolic, [-1.5, 1e-9] * np.array([0.95, 1.05]) ** STEPS)[1]
    assert low < -0.5 and high > 0.5


def test_variables_in_other_units_keep_a_thin_window():
    box = framed(lambda p: p[0] ** 2 + (1e4 * p[1]) ** 2, [1, 1e-4] * 0.9**STEPS)
    np.testing.assert_allclose(box, [[-0.25, 1.25], [-0.25e-4, 1.25e-4]], rtol=1e-4)


def test_steps_that_only_climb_are_shown_with_the_bottom_that_they_miss():
    points = [2, 1] * np.array([0.8, -1.2]) ** STEPS
    box = framed(lambda p: p[0] ** 2 + 11 * p[1] ** 2, points)
    assert window.inside(np.array([[0, 0], *points[:3]]), box).all() and np.abs(box).max() < 5


def test_a_slope_without_a_saddle_is_followed_to_the_end():
    points = [0, 1] * 0.9**STEPS - [0.1, 0] * STEPS
    assert window.inside(points, framed(lambda p: p[0] + p[1] ** 2, points)).all()


def test_one_variable_is_a_ball_on_its_curve():
    ax = plot.paths(lambda p: p["w"] ** 2 - 3, {"ball": gradx.sgd(0.9)}, {"w": 1.0}, steps=4)
    x, ball = (-0.8) ** np.arange(5), drawn(ax, "ball")
    np.testing.assert_allclose(ball.dots, np.column_stack([x, x**2 - 3]), rtol=1e-5)
    assert ball.head.tolist() == [ball.dots[-1].tolist()] and ball.marker == "o"
    curve = ax.lines[0].get_xydata()
    np.testing.assert_allclose(curve[:, 1], curve[:, 0] ** 2 - 3, atol=1e-5)
    assert (ball.line[:, 1] >= ball.line[:, 0] ** 2 - 3 - 1e-5).all()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("w", "f") and ax.get_ylim()[0] < -3


def test_a_run_that_leaves_the_domain_ends_in_a_cross_beside_the_hatching():
    def fn(p):
        return jnp.sqrt(p[0]) + p[1] ** 2

    runs = plot.trajectories(fn, {"out": gradx.sgd(1.0)}, [1, 0], steps=5)
    points, _ = runs["out"]
    assert runs["out"].diverged and len(points) == 2 and not through(hyperbolic, DESCENT).diverged
    ax = plot.paths(fn, runs, xlim=(-1, 2))
    assert drawn(ax, "out (diverged)").marker == "X" and ax.collections[0].get_hatch()
    assert drawn(ax, "out (diverged)").head.tolist() == [[0.5, 0]]


def test_a_path_stops_at_the_wall_and_resumes_where_it_comes_back():
    run = through(hyperbolic, [[0, 0], [4, 0], [4, 4], [0, 0.5], [0, -9]])
    trail = drawn(plot.paths(hyperbolic, run, xlim=(1, -1), ylim=(-1, 2)), "path")
    gap = [np.nan, np.nan]
    np.testing.assert_allclose(trail.line, [[0, 0], [1, 0], gap, gap, [1, 1.375], [0, 0.5], [0, -1], gap])
    assert trail.head.tolist() == [[0, -1]] and trail.marker == (3, 0, -180)


def test_a_step_across_the_window_is_drawn_though_both_its_ends_are_outside():
    run = through(hyperbolic, [[-3, 0], [3, 0], [3, 5], [-3, 5], [0.5, 5], [0.5, -5]])
    line = drawn(plot.paths(hyperbolic, run, xlim=(-1, 1), ylim=(-1, 1), colorbar=False), "path").line
    np.testing.assert_allclose(line[[1, 2, 7, 8]], [[-1, 0], [1, 0], [0.5, 1], [0.5, -1]])
    assert np.isfinite(line).sum() == 8


def test_a_low_figure_without_a_layout_engine_keeps_its_legend():
    ax = plot.paths(hyperbolic, through(hyperbolic, DESCENT), ax=plt.figure(figsize=(6, 2.5)).gca())
    assert ax.get_legend().get_window_extent().y0 >= -0.5


def test_a_second_call_on_the_same_axes_adds_to_the_picture():
    ax = plot.paths(hyperbolic, {"one": through(hyperbolic, DESCENT)})
    plot.paths(hyperbolic, {"two": through(hyperbolic, DESCENT[1:])}, ax=ax)
    assert labels(ax) == ["one", "two", "start"] and len(ax.figure.axes) == 2
    assert drawn(ax, "one").colour != drawn(ax, "two").colour
    ax.figure.draw_without_rendering()


def test_the_colour_bar_gives_the_value_of_each_contour():
    ax = plot.paths(hyperbolic, [], [0, 0], xlim=(-2, 2), ylim=(-1, 1))
    bands, contours = ax.collections
    for level, path in zip(contours.levels, contours.get_paths(), strict=True):
        np.testing.assert_allclose(hyperbolic(path.vertices.T), level, atol=1e-3)
    ticks = [float(text.get_text().replace("−", "-")) for text in bands.colorbar.ax.get_yticklabels()]
    np.testing.assert_allclose(ticks, bands.colorbar.get_ticks())
    assert ticks[0] == pytest.approx(-1, abs=0.02) and ticks[-1] == pytest.approx(4, abs=0.1)


def test_steep_walls_put_paths_and_ticks_on_the_same_log_scale():
    def fn(p):
        return p[0] ** 8 + p[1] ** 8

    ax = plot.surface(fn, through(fn, [[0, 0], [1, 1]]), xlim=(-1, 4), ylim=(-1, 2))
    ticks = np.array([float(text.get_text()) for text in ax.get_zticklabels()])
    places = np.column_stack([ticks ** (1 / 8), 0 * ticks])[ticks < 4**8]
    again = plot.surface(fn, through(fn, places), xlim=(-1, 4), ylim=(-1, 2))
    assert ax.get_zlabel() == "f, log scale" and len(places) > 2
    np.testing.assert_allclose(drawn(again, "path").dots[:, 2], ax.get_zticks()[: len(places)], atol=0.02)


def test_a_minimum_below_every_sample_of_the_surface_keeps_its_star():
    ax = plot.surface(plot.ravine, [], xlim=(-0.77, 2.4), ylim=(-1.01, 1.2))
    assert np.transpose(ax.lines[0].get_data_3d()).tolist() == [[0, 0, 0]] and ax.get_zlim()[0] <= 0


@pytest.mark.parametrize("picture", [plot.paths, plot.surface, plot.convergence, "plain axes"])
def test_a_long_legend_stays_on_the_page_and_covers_nothing(picture):
    names = ["a label of many words " * 5, *map(str, range(11))]
    runs = dict.fromkeys(names, through(hyperbolic, DESCENT))
    ax = (
        picture(hyperbolic, runs)
        if callable(picture)
        else plot.paths(hyperbolic, runs, ax=plt.figure(figsize=(6, 8)).gca())
    )
    ax.figure.draw_without_rendering()
    legend = ax.get_legend().get_window_extent()
    assert all(ax.figure.bbox.padded(1).contains(*corner) for corner in legend.get_points())
    parts = [part.bbox for part in ax.figure.axes] + [
        axis.label.get_window_extent() for axis in (ax.xaxis, ax.yaxis)
    ]
    assert not any(map(legend.overlaps, parts)) and ax.bbox.height > 3 * ax.figure.dpi
    assert (
        len({(line.get_color(), line.get_linestyle()) for line in ax.get_legend().legend_handles[:12]}) == 12
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: plot.paths(hyperbolic, run, xlim=(1, 1)), "xlim must be two different"),
        (lambda run: plot.paths(hyperbolic, run, ylim=(0, np.nan)), "ylim must be two different"),
        (lambda run: plot.paths(hyperbolic, run, ax=plt.subplot(projection="3d")), "needs flat axes"),
        (lambda run: plot.race(hyperbolic, run, ax=plt.gca(), projection="3d"), "needs axes made with"),
        (lambda run: plot.race(hyperbolic, run, projection="3D"), "projection must be one of"),
        (lambda run: plot.surface(jnp.square, [], 1.0), "needs two real variables"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call(through(hyperbolic, DESCENT))
