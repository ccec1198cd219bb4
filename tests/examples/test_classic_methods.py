"""The claim of each picture in the guide."""

import re
import runpy
from pathlib import Path

import numpy as np

from gradx import plot
from tests.plot.reading import arrows, close_figures, labels  # noqa: F401

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "classic_methods.py"))


def test_a_ball_crawls_converges_zig_zags_or_diverges():
    for run, factor in zip(EXAMPLE["ball"]().values(), [0.94, 0.4, -0.8, -1.1], strict=True):
        np.testing.assert_allclose(run.points, factor ** np.arange(9), rtol=1e-5)


def test_the_basins_are_those_of_himmelblaus_four_minima():
    places = ["−3.78, −3.28", "−2.81, 3.13", "3, 2", "3.58, −1.85"]
    assert labels(EXAMPLE["basins"]()) == [f"f({place}) = 0: 16 starts" for place in places]


def test_momentum_rolls_on_to_the_deeper_well():
    deep, _, shallow = np.sort(np.roots([1, 0, -2, 0.4]))
    ends = [run.points[-1] for run in EXAMPLE["rollers"]().values()]
    np.testing.assert_allclose(ends, [shallow, deep], atol=0.05)


def test_a_small_step_crawls_and_a_large_one_zig_zags():
    small, good, large = EXAMPLE["step_size"]().values()
    assert small.points[-1, 0] > 1.8 and (small.points[:, 1] > 0).all()
    assert (large.points[1:, 1] * large.points[:-1, 1] < 0).all()
    assert 50 * good.values[-1] < min(small.values[-1], large.values[-1])


def test_momentum_carries_on_where_gradient_descent_does_not():
    ravine, minima, saddle = (
        [pair["momentum"], pair["gradient descent"]] for pair in EXAMPLE["obstacles"]().values()
    )
    assert ravine[0].values[-1] < 0.01 * ravine[1].values[-1]
    assert np.abs(minima[1].points[-1] - minima[1].points[-2]).max() < 1e-3
    assert minima[0].values[-1] < minima[1].values[-1] - 0.3
    assert np.abs(minima[0].points[-10:] - plot.several_minima.minima).max() < 0.05
    assert np.abs(saddle[1].points[-1]).max() < 0.05 and saddle[0].values[-1] < -0.45


def test_nesterov_turns_back_while_momentum_climbs_on():
    momentum, nesterov = (arrows(ax)["the step, their sum"][:, 1] for ax in EXAMPLE["look_ahead"]())
    assert momentum[1] < momentum[0] == nesterov[0] < nesterov[1] < 0


def test_nesterov_oscillates_less():
    travel = [np.abs(np.diff(run.points[1:, 1])).sum() for run in EXAMPLE["nesterov"]().values()]
    np.testing.assert_allclose(travel, [8.86, 1.01], atol=0.005)


def test_only_adagrads_steps_fade():
    adagrad, rmsprop, adadelta = (np.diff(run.points) for run in EXAMPLE["adaptive_steps"]().values())
    np.testing.assert_allclose(adagrad, 0.01 / np.sqrt(np.arange(1, 2001)), rtol=1e-3)
    np.testing.assert_allclose(rmsprop[100:], 0.01, rtol=1e-3)
    assert adadelta[-1] > adadelta[0]


def test_the_adaptive_methods_leave_the_saddle_first():
    away = {name: run.points[:, 1] > 0.5 for name, run in EXAMPLE["saddle_racers"]().items()}
    assert not away.pop("gradient descent").any() and all(gone.any() for gone in away.values())
    steps = {name: gone.argmax() for name, gone in away.items()}
    assert 2 * max(steps["Adagrad"], steps["RMSProp"], steps["Adadelta"]) < min(
        steps["momentum"], steps["Nesterov"]
    )


def test_raw_moments_are_biased_toward_zero():
    raw, corrected = EXAMPLE["bias_correction"]()
    np.testing.assert_allclose(raw[0], [0.1, 0.001], rtol=1e-5)
    np.testing.assert_allclose(corrected, 1, rtol=1e-4)


def test_every_racer_nears_the_minimum():
    runs = EXAMPLE["racers"]()
    assert len(runs) == 8 and all(np.hypot(*run.points[-1] - [3, 0.5]) < 0.4 for run in runs.values())


def test_the_pages_mathematics_survives_githubs_markdown():
    """GitHub reads escapes and emphasis first, and needs a space or a bracket before an opening dollar sign."""
    page = (Path(__file__).parents[2] / "docs" / "classic-methods.md").read_text(encoding="utf-8")
    display = r"\n\n\$\$\n(.+)\n\$\$(?=\n\n)"
    inline = r"(?<=[\s(])\$(\S|\S[^$\n]*\S)\$(?!\w)"
    prose = re.sub(display, "", page)
    formulas = re.findall(display, page) + re.findall(inline, prose)
    assert len(formulas) > 20 and "$" not in re.sub(inline, "", prose)
    assert [text for text in formulas if re.search(r"\\[^a-zA-Z]|[*<>]|\W_|_\W", text)] == []
