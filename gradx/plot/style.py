"""How the pictures look: their colours, their size, and a legend that covers nothing."""

import math
import re
import textwrap
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradx import optimizers
from gradx.core.extras import require
from gradx.drivers.canvas import axes, literal

# The ground is pale, so that paths in strong colours stand out on every part of it.
_SHADES = [(0.42, 0.62, 0.84), (0.56, 0.79, 0.87), (0.74, 0.9, 0.84), (0.93, 0.96, 0.8), (1.0, 0.95, 0.82)]
_COLOURS = "#d62718 #14213d #f08c00 #7b2cbf #0a7d33 #e6399b #1259e0 #7a4a1d #009e9e #8c8c00".split()  # noqa: SIM905
_DASHES = ["-", "--", ":", "-."]
PALETTE_SIZE = len(_COLOURS)
# The pen of each common method, by a pattern for its label. The first that fits is taken.
_METHOD_PENS = {
    "adamw": 9,
    "l-?bfgs": 8,
    "nadam": 7,
    "adam": 6,
    "adadelta": 5,
    "rmsprop": 4,
    "adagrad": 3,
    "nesterov": 2,
    "momentum|heavy ball": 1,
    "gradient.descent|sgd": 0,
}
SLATE, GROUND = (0.2, 0.3, 0.42), (0.86, 0.93, 0.95)
ABOVE_GROUND = 3  # The order in depth of a path. Its marks come higher still.
START = {"ls": "", "marker": "s", "color": "white", "mec": "black", "mew": 1.6, "ms": 10, "zorder": 4}
STAR = {"ls": "", "marker": "*", "color": "#ffd60a", "mec": "black", "mew": 0.8, "ms": 25, "zorder": 3.5}
UNDEFINED = {"facecolor": "0.96", "edgecolor": "0.75", "hatch": "//"}


def shades(shares: np.ndarray) -> np.ndarray:
    """The colour of the ground, from the lowest at 0 to the highest at 1."""
    stops = np.linspace(0, 1, len(_SHADES))
    return np.stack([np.interp(shares, stops, channel) for channel in np.transpose(_SHADES)], axis=-1)


def pen(index: int) -> dict[str, Any]:
    """The colour and dashes of the line with this index."""
    lap, colour = divmod(index, PALETTE_SIZE)
    return {"color": _COLOURS[colour], "ls": _DASHES[lap % len(_DASHES)]}


def pens(names: Iterable[object], drawn: list[tuple[str, dict[str, Any]]]) -> list[dict[str, Any]]:
    """A different pen for each name. One that names a method gets that method's pen, if it is still free.

    `drawn` lists the lines that are in the picture already.
    """
    wishes = [_method_pen(str(name).casefold()) for name in names]
    taken = [{"color": look["color"], "ls": look["ls"]} for _, look in drawn]
    chosen = {}
    for place, wish in enumerate(wishes):
        if wish is not None and pen(wish) not in taken:
            chosen[place] = pen(wish)
            taken.append(chosen[place])
    for place in range(len(wishes)):
        if place not in chosen:
            chosen[place] = min(map(pen, range(PALETTE_SIZE * len(_DASHES))), key=taken.count)
            taken.append(chosen[place])
    return [chosen[place] for place in range(len(wishes))]


def _method_pen(text: str) -> int | None:
    for pattern, index in _METHOD_PENS.items():
        if re.search(rf"\b({pattern})\b", text):
            return index
    # The other methods share the colours with those above, and are told apart by dashes.
    for word in re.findall(r"\w+", text):
        if word in optimizers.__all__:
            return PALETTE_SIZE + zlib.crc32(word.encode()) % (PALETTE_SIZE * (len(_DASHES) - 1))
    return None


def halo(width: float) -> list[Any]:
    return [require("matplotlib.patheffects", "plot").withStroke(linewidth=width, foreground="white")]


def number(value: float) -> str:
    value = float(f"{value:.9g}") + 0.0  # Without the noise of rounding, or the sign of a zero.
    plain = f"{value:.9g}"
    scientific = np.format_float_scientific(value, trim="-", exp_digits=1).replace("+", "")
    return (plain if len(plain) <= len(scientific) + 2 else scientific).replace("-", "−")


def label(name: object, diverged: bool) -> str:
    """`name` as typed, on several lines if it is long."""
    text = f"{name} (diverged)" if diverged else str(name)
    return literal("\n".join(textwrap.fill(line, 56) for line in text.splitlines()))


def slide(ax: Any, **subplot_kw: Any) -> Any:
    """Return `ax`, or the axes of a new figure that is large enough for a slide."""
    if ax is None:
        ax = axes(**subplot_kw)
        ax.figure.set_size_inches((7, 6) if subplot_kw else (8, 5))
    return ax


def entries_of(ax: Any) -> list[tuple[str, dict[str, Any]]]:
    """The labelled lines that are on `ax` already, which keep their colours and their places in the legend."""
    lines = [line for line in ax.lines if not line.get_label().startswith("_")]
    return [
        (line.get_label(), {"color": line.get_color(), "ls": line.get_ls(), "marker": line.get_marker()})
        for line in lines
    ]


def legend(ax: Any, entries: list[tuple[str, dict[str, Any]]], grow: bool) -> None:
    """List labels and their lines below `ax`, in as many columns as fit. With `grow`, the figure makes room."""
    if not entries:
        return
    line = require("matplotlib.lines", "plot").Line2D
    shift = require("matplotlib.transforms", "plot").offset_copy
    figure = ax.figure.figure  # The whole figure, if that of `ax` is a part of one.
    labels, handles = [text for text, _ in entries], [line([], [], **look) for _, look in entries]
    drop = 16 if ax.name == "3d" else 16 + 1.6 * ax.xaxis.label.get_fontsize()
    below = shift(ax.transAxes, figure, y=-drop, units="points")
    options = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below, "frameon": False}
    options |= {"fontsize": "large" if grow else "medium", "columnspacing": 1.4, "borderaxespad": 0}
    options["handlelength"] = 2 if all(look.get("ls", "") in ("", "-") for _, look in entries) else 3.6
    room = ax.figure.bbox.width * (0.85 if grow else ax.get_position(original=True).width)
    for columns in range(min(5, len(labels)), 0, -1):
        even = math.ceil(len(labels) / math.ceil(len(labels) / columns))
        size = ax.legend(handles, labels, ncols=even, **options).get_window_extent()
        if size.width <= room:
            break
    if grow:
        figure.set_figheight(figure.get_figheight() + size.height / figure.dpi)
    elif figure.get_layout_engine() is None:
        # Nothing else would keep the legend on the page, so the axes give up the room, as for a colour bar.
        overhang = max(0, drop * figure.dpi / 72 - (ax.bbox.y0 - ax.figure.bbox.y0))
        for part in [ax, *(drawn.colorbar.ax for drawn in ax.collections if drawn.colorbar)]:
            x, y, width, height = part.get_position(original=True).bounds
            lost = min((size.height + overhang) / ax.figure.bbox.height, height / 2)
            part.set_position([x, y + lost, width, height - lost])
            part.set_in_layout(True)
