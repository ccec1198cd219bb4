"""Reading back what a picture shows."""

from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest

from gradx import plot

# Gradient descent on `plot.ravine`, at a rate of 0.02.
DESCENT = np.array([2, 1]) * np.array([0.98, 0.5]) ** np.arange(6)[:, None]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def hyperbolic(p):
    return p[0] ** 2 - p[1] ** 2


def through(fn, points):
    """A run that needs no compiling."""
    points = np.asarray(points, float)
    return plot.Trajectory(points, fn(points.T))


def labels(ax):
    return [text.get_text() for text in ax.get_legend().texts]


def data(line):
    return np.transpose(line.get_data_3d()) if line.axes.name == "3d" else line.get_xydata()


def drawn(ax, label):
    """The line with this label, and the dots and the head that follow it."""
    index = [line.get_label() for line in ax.lines].index(label)
    parts = ax.lines[index : index + 3]
    shown = dict(zip(["line", "dots", "head"], map(data, parts), strict=False))
    return SimpleNamespace(**shown, marker=parts[-1].get_marker(), colour=parts[0].get_color())


def arrows(ax):
    """The tail and the tip of each arrow, by its label."""
    return {text.get_label(): np.array([text.xyann, text.xy]) for text in ax.texts if text.arrow_patch}
