import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx import plot
from gradx.conventions import textbook
from tests.plot.reading import arrows, close_figures, labels  # noqa: F401

RATE, MOMENTUM, START = 0.05, 0.8, np.array([1.5, -1.0])


def fn(p):
    return p[0] ** 4 / 4 + p[0] * p[1] + 3 * p[1] ** 2


def gradient(p):
    return np.array([p[0] ** 3 + p[1], p[0] + 6 * p[1]])


@pytest.mark.parametrize("step", [2, None])
def test_the_arrows_are_the_terms_of_the_recursions(step):
    left, right = plot.momentum_step(fn, RATE, START, step, momentum=MOMENTUM)
    number = int(left.get_title().removeprefix("momentum, step "))
    assert number == (step or number) and right.get_title() == f"Nesterov, step {number}"
    theta, v = START, 0
    for _ in range(number - 1):
        v = MOMENTUM * v + RATE * gradient(theta)
        theta = theta - v
    ahead = theta - MOMENTUM * v
    for ax, where, name in [(left, theta, "θ"), (right, ahead, "θ − γ v")]:
        expected = {
            "velocity, −γ v": [theta, ahead],
            f"gradient, −t ∇f({name})": [where, where - RATE * gradient(where)],
            "the step, their sum": [theta, theta - (MOMENTUM * v + RATE * gradient(where))],
        }
        assert list(arrows(ax)) == labels(ax) == list(expected)
        ends = np.array(list(arrows(ax).values()))
        np.testing.assert_allclose(ends, list(expected.values()), atol=1e-5)
        low, high = np.transpose([ax.get_xlim(), ax.get_ylim()])
        assert ((low < ends) & (ends < high)).all() and ax.get_aspect() == 1
    assert (left.get_xlim(), left.get_ylim()) == (right.get_xlim(), right.get_ylim())
    if step == 2:  # Their first steps are the same, so the second is each optimizer's own.
        runs = plot.trajectories(
            fn, [textbook.momentum(RATE, MOMENTUM), textbook.nesterov(RATE, MOMENTUM)], START, 2
        )
        for ax, run in zip((left, right), runs.values(), strict=True):
            np.testing.assert_allclose(arrows(ax)["the step, their sum"], run.points[1:], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((fn, gradx.constant_schedule(0.1), START), "not schedules"),
        ((fn, 0.1, START, 1), "step must be"),
        ((jnp.square, 0.1, 1.0), "two real variables"),
        ((fn, 0.1, [0, 0]), "Nothing moves"),
        ((fn, 1e3, START, 40), "diverges at step 2"),
    ],
)
def test_bad_input_is_named(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        plot.momentum_step(*arguments)
