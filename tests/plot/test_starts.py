import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx import plot
from tests.plot.reading import close_figures, data, labels  # noqa: F401


def wells(x):
    """Minima at −1 and 2, with a summit at 0 between them."""
    return x**4 / 4 - x**3 / 3 - x**2


def test_each_start_has_the_colour_of_the_place_where_it_ends():
    ax = plot.basins(wells, gradx.sgd(0.05), [-1.5, -0.01, 0.0, 0.01, 1.0, 2.5, 1e-8, 30.0], xlim=(-2, 3))
    assert labels(ax) == [
        "f(2) = −2.667: 4 starts",
        "f(−1) = −0.417: 2 starts",
        "f(0) = 0: 1 start",
        "diverged: 1 start",
    ]
    starts = {line.get_color(): sorted(data(line)[:, 0]) for line in ax.lines if line.get_marker() == "s"}
    expected = [[1e-8, 0.01, 1, 2.5], [-1.5, -0.01], [0], [30]]
    for handle, own in zip(ax.get_legend().legend_handles, expected, strict=True):
        np.testing.assert_allclose(starts[handle.get_color()], own, rtol=1e-6)


def test_runs_on_their_way_are_not_called_minima():
    ax = plot.basins(wells, gradx.sgd(3e-4), [-2.0, -1.5, -0.5, 0.5, 1.0, 1.5, 3.0, 2.0])
    assert labels(ax) == ["f(2) = −2.67: 1 start", "still moving: 7 starts"]


def test_close_minima_with_a_rise_between_them_stay_apart_in_a_wide_window():
    ax = plot.basins(wells, gradx.sgd(0.05), [-1.5] * 4 + [1.0] * 4, xlim=(-200, 200))
    assert labels(ax) == ["f(2) = −2.667: 4 starts", "f(−1) = −0.417: 4 starts"]


def test_a_grid_skips_starts_outside_the_domain_and_colours_no_two_places_alike():
    def ripples(p):
        return 0 * jnp.log(p[0] + 0.5) + (p / 100 - jnp.cos(2 * jnp.pi * p)).sum()

    ax = plot.basins(ripples, gradx.sgd(0.02), 4, 20, xlim=(-1.4, 2.6), ylim=(-0.4, 3.6), colorbar=False)
    assert labels(ax)[10:] == ["2 higher places: 2 starts"]
    assert (
        len({handle.get_color() for handle in ax.get_legend().legend_handles}) == 11
        and len(ax.figure.axes) == 1
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((gradx.sgd(0.1),), "a list of starts, or a window"),
        ((gradx.sgd(0.1), []), "all have one shape"),
        ((gradx.sgd(0.1), [1.0, [1.0, 2.0]]), "all have one shape"),
        (({"a": gradx.sgd(0.1)}, [1.0]), "takes one optimizer"),
    ],
)
def test_bad_input_is_named(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        plot.basins(wells, *arguments)


def test_jitter_about_a_minimum_counts_as_rest():
    ax = plot.basins(wells, gradx.rmsprop(0.03), [-1.5, -0.5, 1.0], xlim=(-2, 3))
    assert [label.split(" = ")[1] for label in labels(ax)] == ["−2.667: 1 start", "−0.417: 2 starts"]
