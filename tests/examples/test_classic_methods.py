"""The claims that the guide makes of each picture, against the numbers that were drawn."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from gradx import plot
from gradx.conventions import textbook
from tests.plot.reading import arrows, close_figures, labels  # noqa: F401

ROOT = Path(__file__).parents[2]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "classic_methods.py"))
PAGE = (ROOT / "docs" / "classic-methods.md").read_text(encoding="utf-8")
CHECKED = set()


def checks(picture):
    CHECKED.add(picture)
    return lambda test: test


def says(words):
    return words in " ".join(PAGE.split())


def test_every_picture_has_its_file_and_a_test_of_its_claims():
    assert set(re.findall(r"\(images/(.+)\)", PAGE)) == CHECKED
    assert all((ROOT / "docs" / "images" / name).exists() for name in CHECKED)


@checks("ball.png")
def test_a_ball_crawls_converges_zig_zags_or_diverges():
    for run, factor in zip(EXAMPLE["ball"]().values(), [0.94, 0.4, -0.8, -1.1], strict=True):
        np.testing.assert_allclose(run.points, factor ** np.arange(9), rtol=1e-5)


@checks("basins.png")
def test_the_basins_are_those_of_himmelblaus_four_minima():
    places = ["−3.78, −3.28", "−2.81, 3.13", "3, 2", "3.58, −1.85"]
    assert labels(EXAMPLE["basins"]()) == [f"f({place}) = 0: 16 starts" for place in places]


@checks("zig-zag.png")
def test_descent_zig_zags_at_its_best_rate_and_momentum_damps_that():
    (best, same_rate, _), (descent, damped, tuned) = EXAMPLE["zig_zag"]()
    rates = EXAMPLE["RAVINE_RATES"]
    closed_form = (4 * (1 - rates) ** 80 + 25 * (1 - 25 * rates) ** 80) / 2
    assert best["learning_rate"] == same_rate["learning_rate"] == rates[closed_form.argmin()]
    assert says(f"to a rate of {2 / 25},") and says(f"its best rate, {best['learning_rate']}, zig-zags")
    across = descent.points[:, 1]
    assert (across[1:] * across[:-1] < 0).all()
    for run in (damped, tuned):
        assert np.abs(run.points[10:, 1]).sum() < np.abs(across[10:]).sum() / 3
        assert abs(run.points[15, 0]) < descent.points[15, 0] / 10
    assert says(f"is {descent.values[-1]:.0e} without it and {tuned.values[-1]:.0e} with it")


@checks("convergence-map.png")
def test_the_measured_boundary_is_the_theorys():
    rates, momenta, shares = EXAMPLE["convergence_map"]()
    assert says(f"A sweep of {shares.size:,} settings")
    cells_inside = (2 * (1 + momenta[:, None]) / 25 - rates) / (rates[1] - rates[0])
    assert (shares[cells_inside < 0] > 1).all()
    # At a momentum of 0.99, oscillations take more than the 100 steps to die down.
    assert (shares[:-1][cells_inside[:-1] > 1] < 1).all()
    row, column = np.unravel_index(shares.argmin(), shares.shape)
    assert abs(rates[column] - 1 / 9) < 0.01 and abs(momenta[row] - 4 / 9) < 0.03


@checks("rolling.gif")
def test_momentum_rolls_on_to_the_deeper_well():
    deep, _, shallow = np.sort(np.roots([1, 0, -2, 0.4]))
    ends = [run.points[-1] for run in EXAMPLE["rollers"]().values()]
    np.testing.assert_allclose(ends, [shallow, deep], atol=0.05)
    (slower,) = plot.trajectories(EXAMPLE["two_wells"], textbook.momentum(0.03, 0.7), 2.3, 70).values()
    assert says("= 0.7$ it stops there too") and abs(slower.points[-1] - shallow) < 0.01


@checks("look-ahead.png")
def test_nesterov_turns_back_while_momentum_climbs_on():
    momentum, nesterov = (arrows(ax)["the step, their sum"][:, 1] for ax in EXAMPLE["look_ahead"]())
    assert momentum[1] < momentum[0] == nesterov[0] < nesterov[1] < 0


@checks("nesterov.png")
def test_nesterov_oscillates_less_but_is_no_faster_when_both_are_tuned():
    alike, tuned = EXAMPLE["nesterov"]()
    travel = {name: np.abs(np.diff(run.points[1:, 1])).sum() for name, run in alike.items()}
    assert travel["Nesterov"] < travel["momentum"] / 8
    assert EXAMPLE["best_in_ravine"](textbook.momentum)["momentum"] < 0.9
    assert (tuned["momentum"].values[-15:] < tuned["Nesterov"].values[-15:]).all()


@pytest.mark.thorough
@checks("noise.png")
def test_a_constant_rate_has_a_noise_floor_and_a_decay_goes_below_it():
    rates, floors, (high, constant, decayed) = EXAMPLE["noise"]()
    assert high[200:].mean() == pytest.approx(floors[0], rel=0.05)
    assert constant[-50:].mean() == pytest.approx(floors[1], rel=0.25)
    assert rates[0] > rates[1] and high[-50:].mean() > 10 * constant[-50:].mean()
    assert high[100] < 1.3 * floors[0] < constant[100] / 10
    assert says("less than half") and decayed[-1] < min(constant[-1], floors[1]) / 2


@checks("adaptive-steps.png")
def test_only_adagrads_steps_fade():
    adagrad, rmsprop, adadelta = (np.diff(run.points) for run in EXAMPLE["adaptive_steps"]().values())
    np.testing.assert_allclose(adagrad, 0.01 / np.sqrt(np.arange(1, 2001)), rtol=1e-3)
    np.testing.assert_allclose(rmsprop[100:], 0.01, rtol=1e-3)
    assert adadelta[-1] > adadelta[0]


@pytest.mark.thorough
@checks("saddle.gif")
def test_the_adaptive_methods_leave_the_saddle_first():
    steps = {name: (run.points[:, 1] > 0.5).argmax() for name, run in EXAMPLE["saddle_racers"]().items()}
    assert steps["Adagrad"] == steps["RMSProp"] and says(f"leave the ridge in {steps['Adagrad']} steps")
    assert says(f"need {min(steps['gradient descent'], steps['momentum'])} or more")


@checks("bias-correction.png")
def test_raw_moments_are_biased_toward_zero():
    raw, corrected = EXAMPLE["bias_correction"]()
    np.testing.assert_allclose(raw[0], [0.1, 0.001], rtol=1e-5)
    np.testing.assert_allclose(corrected, 1, rtol=1e-4)


@pytest.mark.thorough
@checks("race.gif")
def test_adam_and_nadam_win_the_race_and_descent_is_last():
    runs = EXAMPLE["racers"]()
    order = sorted(runs, key=lambda name: runs[name].values[-1])
    assert len(order) == 8 and set(order[:2]) == {"Adam", "Nadam"} and order[-1] == "gradient descent"


def test_the_pages_mathematics_survives_githubs_markdown():
    """GitHub reads escapes and emphasis first, and needs a space or a bracket before an opening dollar sign."""
    display = r"\n\n\$\$\n(.+)\n\$\$(?=\n\n)"
    inline = r"(?<=[\s(])\$(\S|\S[^$\n]*\S)\$(?!\w)"
    prose = re.sub(display, "", PAGE)
    formulas = re.findall(display, PAGE) + re.findall(inline, prose)
    assert len(formulas) > 20 and "$" not in re.sub(inline, "", prose)
    assert [text for text in formulas if re.search(r"\\[^a-zA-Z]|[*<>]|\W_|_\W", text)] == []
