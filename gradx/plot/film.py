"""An animation that shows itself in a notebook. This module needs matplotlib, so it is imported on first use."""

import base64
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.animation import FuncAnimation
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image
from scipy.spatial import KDTree

_PAUSE = 1500  # Milliseconds on the last frame.


class Film(FuncAnimation):
    """`show(step)` moves some artists of `figure` to each of `steps` in turn, and returns them."""

    def __init__(self, figure: Any, show: Callable[[int], list[Any]], steps: list[int]) -> None:
        self._stage, self._show, self._steps = figure, show, steps
        self._delay = 10 * int(np.clip(600 / len(steps), 8, 40))  # A GIF counts in hundredths of a second.
        # Lay the figure out once. Doing so for each frame is slow, and makes the picture shake.
        show(steps[-1])
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        super().__init__(figure, show, steps, interval=self._delay, repeat_delay=_PAUSE)

    def save(self, filename: Any, *arguments: Any, **options: Any) -> None:
        """As matplotlib's, but a GIF with no options is quicker and smaller, and looks for no ffmpeg."""
        if arguments or options or not os.fspath(filename).lower().endswith(".gif"):
            super().save(filename, *arguments, **options)
        else:
            self._write_gif(filename)

    def _repr_html_(self) -> str:
        file = io.BytesIO()
        self._write_gif(file)
        pyplot.close(self._stage)  # Or the notebook would show a still of it too.
        return f'<img alt="An animation" src="data:image/gif;base64,{base64.b64encode(file.getvalue()).decode()}">'

    def _write_gif(self, file: Any) -> None:
        # With one palette and no dithering, a frame stores only the pixels that change.
        pictures = self._pictures([self._steps[-1], *self._steps])
        first, *rest = map(_Palette(next(pictures)).paint, pictures)
        delays = [self._delay] * len(rest) + [_PAUSE]
        first.save(
            file, "GIF", save_all=True, append_images=rest, duration=delays if rest else _PAUSE, loop=0
        )

    def _pictures(self, steps: list[int]) -> Iterator[np.ndarray]:
        """The ground is drawn once, and only what moves is drawn for each step."""
        moving, original = self._show(steps[0]), self._stage.canvas
        canvas = FigureCanvasAgg(self._stage)
        try:
            for artist in moving:
                artist.set_animated(True)
            canvas.draw()
            ground = canvas.copy_from_bbox(self._stage.bbox)
            for step in steps:
                canvas.restore_region(ground)
                for artist in sorted(self._show(step), key=lambda artist: artist.get_zorder()):
                    self._stage.draw_artist(artist)
                yield np.asarray(canvas.buffer_rgba())
        finally:
            self._stage.set_canvas(original)
            for artist in moving:
                artist.set_animated(False)


class _Palette:
    """The colours of a GIF. Pillow's own choice would merge the bands of a map, and its matching tints the page."""

    def __init__(self, picture: np.ndarray) -> None:
        codes, counts = np.unique(_codes(picture), return_counts=True)
        commonest = _channels(codes[np.argsort(-counts)[:128]])
        spread = (
            Image.fromarray(_channels(codes)[None]).quantize(127, Image.Quantize.MAXCOVERAGE).convert("RGB")
        )
        # One of the 256 entries stays free, to stand for a pixel that has not changed.
        self._colours = np.unique(np.concatenate([commonest, np.asarray(spread)[0]]), axis=0)
        self._entries = np.full(1 << 24, 255, np.uint8)

    def paint(self, picture: np.ndarray) -> Image.Image:
        codes = _codes(picture)
        unseen = np.unique(codes[self._entries[codes] == 255])
        self._entries[unseen] = KDTree(self._colours).query(_channels(unseen))[1]
        image = Image.fromarray(self._entries[codes])
        image.putpalette(self._colours.tobytes())
        return image


def _codes(rgba: np.ndarray) -> np.ndarray:
    """Each pixel's red, green and blue as one number."""
    return rgba.view("<u4")[..., 0] & 0xFFFFFF


def _channels(codes: np.ndarray) -> np.ndarray:
    return (codes[:, None] >> np.array([0, 8, 16])).astype(np.uint8)
