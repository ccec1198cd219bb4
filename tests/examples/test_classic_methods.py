"""The claim of each picture in the guide."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "classic_methods.py"))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_a_small_step_crawls_and_a_large_one_zig_zags():
    small, good, large = EXAMPLE["step_size"]().values()
    assert small.points[-1, 0] > 1.8 and (small.points[:, 1] > 0).all()
    assert (large.points[1:, 1] * large.points[:-1, 1] < 0).all()
    assert 50 * good.values[-1] < min(small.values[-1], large.values[-1])


def test_momentum_carries_on_where_gradient_descent_does_not():
    ravine, minima, saddle = (list(pair.values()) for pair in EXAMPLE["obstacles"]().values())
    assert ravine[0].values[-1] < 0.01 * ravine[1].values[-1]
    assert np.abs(minima[1].points[-1] - minima[1].points[-2]).max() < 1e-3
    assert minima[0].values[-1] < minima[1].values[-1] - 0.3
    assert np.abs(saddle[1].points[-1]).max() < 0.05 and saddle[0].values[-1] < -0.45


def test_nesterov_oscillates_less():
    travel = [np.abs(np.diff(run.points[1:, 1])).sum() for run in EXAMPLE["nesterov"]().values()]
    np.testing.assert_allclose(travel, [8.86, 1.01], atol=0.005)


def test_only_adagrads_steps_fade():
    adagrad, rmsprop, adadelta = (np.diff(run.points) for run in EXAMPLE["adaptive_steps"]().values())
    np.testing.assert_allclose(adagrad, 0.01 / np.sqrt(np.arange(1, 2001)), rtol=1e-3)
    np.testing.assert_allclose(rmsprop[100:], 0.01, rtol=1e-3)
    assert adadelta[-1] > adadelta[0]


def test_raw_moments_are_biased_toward_zero():
    raw, corrected = EXAMPLE["bias_correction"]()
    np.testing.assert_allclose(raw[0], [0.1, 0.001], rtol=1e-5)
    np.testing.assert_allclose(corrected, 1, rtol=1e-4)


def test_every_racer_nears_the_minimum():
    runs = EXAMPLE["racers"]()
    assert len(runs) == 8 and all(np.hypot(*run.points[-1] - [3, 0.5]) < 0.4 for run in runs.values())
