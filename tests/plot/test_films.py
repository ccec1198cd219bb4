import base64
import io
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image, ImageSequence

import gradx
from gradx import plot
from tests.plot.reading import DESCENT, close_figures, drawn, hyperbolic, through  # noqa: F401


def frames(file):
    with Image.open(file) as film:
        return [np.asarray(frame.convert("RGB"), float) for frame in ImageSequence.Iterator(film)]


def test_a_race_is_saved_frame_by_frame(tmp_path):
    ax = plt.subplots(dpi=30)[1]
    plot.race(plot.ravine, gradx.sgd(0.02), steps=5, frames=3, ax=ax, save=tmp_path / "race.gif")
    assert len(frames(tmp_path / "race.gif")) == 3
    np.testing.assert_allclose(drawn(ax, "gradient descent").line, DESCENT, rtol=1e-5)


@pytest.mark.parametrize(
    ("fn", "points", "projection"),
    [
        (hyperbolic, DESCENT[:3], None),
        (hyperbolic, DESCENT[:3], "3d"),
        (lambda x: x**2, [1, -0.8, 0.3], None),
    ],
)
def test_each_frame_of_a_gif_is_what_matplotlib_draws_in_full(fn, points, projection, tmp_path):
    ax = plt.subplots(dpi=40, subplot_kw={"projection": projection})[1]
    film = plot.race(fn, through(fn, points), ax=ax, save=tmp_path / "quick.gif")
    quick = frames(tmp_path / "quick.gif")
    film.save(tmp_path / "full.gif", writer="pillow")
    # Rows are of one film and columns of the other. Palettes differ a little.
    wrong = np.array(
        [[(np.abs(a - b).max(axis=-1) > 70).sum() for b in frames(tmp_path / "full.gif")] for a in quick]
    )
    assert wrong.shape == (3, 3) and 4 * wrong.diagonal().max() < wrong[~np.eye(3, dtype=bool)].min()
    assert quick[0][0, 0].tolist() == [255, 255, 255]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"frames": 5}, [0, 2, 6, 12, 20]),
        ({"frames": 5, "even_time": True}, [0, 5, 10, 15, 20]),
        ({"frames": 4, "even_time": True}, [0, 7, 14, 20]),
        ({"even_time": True}, list(range(21))),
    ],
)
def test_a_race_can_run_in_even_time(options, steps):
    run = through(hyperbolic, np.linspace([0, 0], [1, 0], 21))
    film = plot.race(hyperbolic, run, xlim=(-1, 2), ylim=(-1, 1), ax=plt.subplots(dpi=30)[1], **options)
    assert list(film.new_frame_seq()) == steps
    film._repr_html_()  # Or matplotlib warns of an animation that was never shown.


def test_a_notebook_gets_one_gif_that_ends_when_the_run_has_left():
    run = through(hyperbolic, [[0, 0.1], [0, 0.5], [0, 2], [0, 8], [0, 32]])
    film = plot.race(hyperbolic, run, xlim=(-1, 1), ylim=(-1, 1), ax=plt.subplots(dpi=30)[1])
    source = re.fullmatch(r'<img [^>]*src="data:image/gif;base64,(.*)">', film._repr_html_())[1]
    assert len(frames(io.BytesIO(base64.b64decode(source)))) == 3 and not plt.get_fignums()
