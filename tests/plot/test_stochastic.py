import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx import plot
from tests.plot.reading import DESCENT, close_figures, drawn, labels  # noqa: F401

X = np.linspace(-1, 2, 10, dtype=np.float32)
DATA, START = (X, np.sin(9 * X)), np.float32([1, -1])


def loss(line, batch):
    x, y = batch
    return jnp.mean((line[0] * x + line[1] - y) ** 2)


def run(fn, optimizer, x0=None, steps=5):
    (one,) = plot.trajectories(fn, optimizer, x0, steps).values()
    return one


def test_noise_is_independent_with_the_given_size_and_values_stay_exact():
    def slope(p):
        return p["a"] + 2 * p["b"]

    points, values = run(plot.noisy(slope, 0.5), gradx.sgd(1.0), {"a": 0.0, "b": 0.0}, steps=2000)
    gradients = -np.diff([points["a"], points["b"]])
    np.testing.assert_allclose(gradients.mean(axis=1), [1, 2], atol=0.05)
    now_and_next = np.concatenate([gradients[:, :-1], gradients[:, 1:]])
    np.testing.assert_allclose(np.cov(now_and_next), 0.25 * np.eye(4), atol=0.03)
    np.testing.assert_allclose(values, slope(points), rtol=1e-5)


def test_the_key_alone_decides_the_noise():
    def points(key, steps=5):
        return run(plot.noisy(plot.ravine, 1.0, key=key), gradx.sgd(0.02), steps=steps).points

    np.testing.assert_allclose(points(None), points(jax.random.key(0), steps=9)[:6], atol=1e-6)
    assert np.abs(points(0) - points(1)).max() > 0.01


def test_a_surface_keeps_its_start_window_and_minimum():
    ax = plot.paths(plot.noisy(plot.ravine, 0), gradx.sgd(0.02), steps=5)
    np.testing.assert_allclose(drawn(ax, "gradient descent").line, DESCENT, rtol=1e-5)
    assert ax.get_xlim() == plot.ravine.xlim and "minimum" in labels(ax)


def test_noise_carries_runs_off_a_summit():
    fn = plot.noisy(lambda x: (x**2 - 1) ** 2, 0.01)
    (label,) = labels(plot.basins(fn, gradx.sgd(0.05), [0.0], xlim=(-2, 2)))
    assert label.startswith(("f(1)", "f(−1)"))


def test_minibatches_are_those_of_fit_and_values_are_of_all_the_data():
    points, values = run(plot.minibatches(loss, DATA, 4, key=3), gradx.adam(0.1), START, steps=7)
    trained = gradx.fit(loss, START, gradx.adam(0.1), DATA, 7, 4, key=3)
    np.testing.assert_allclose(points[-1], trained.params, rtol=1e-4)
    np.testing.assert_allclose(values, [loss(point, DATA) for point in points], rtol=1e-5)


def test_another_custom_derivative_is_another_program():
    for slope in (2.0, 3.0):
        fn = jax.custom_jvp(lambda x: x * 1.0)
        fn.defjvps(lambda tangent, _, x, slope=slope: slope * tangent)
        assert run(plot.noisy(fn, 0), gradx.sgd(1.0), 0.0, steps=1).points[1] == -slope


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: plot.noisy(plot.ravine, -1), "std must be"),
        (lambda: plot.noisy(plot.ravine, np.nan), "std must be"),
        (lambda: plot.noisy(plot.noisy(plot.ravine, 1), 1), "needs an exact function"),
        (lambda: plot.minibatches(loss, DATA, 11), "only 10 rows"),
        (lambda: plot.paths(loss, gradx.sgd(0.1), START), "plot.minibatches"),
        (lambda: plot.momentum_step(plot.noisy(plot.ravine, 1), 0.02), "exact gradients"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
