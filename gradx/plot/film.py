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
from PIL import Image  # matplotlib depends on it.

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
        palette = next(pictures).quantize(255, Image.Quantize.MAXCOVERAGE)
        first, *rest = (picture.quantize(palette=palette, dither=Image.Dither.NONE) for picture in pictures)
        delays = [self._delay] * len(rest) + [_PAUSE]
        first.save(
            file, "GIF", save_all=True, append_images=rest, duration=delays if rest else _PAUSE, loop=0
        )

    def _pictures(self, steps: list[int]) -> Iterator[Image.Image]:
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
                yield Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        finally:
            self._stage.set_canvas(original)
            for artist in moving:
                artist.set_animated(False)
