"""What every plot needs from matplotlib, which is imported only when something is drawn."""

from typing import Any

import numpy as np

from gradx.core.extras import require

GREY, RED = "0.72", "tab:red"


def axes(ax: Any = None, **subplot_kw: Any) -> Any:
    """Return `ax`, or the axes of a new figure, made with `subplot_kw`, if it is None."""
    if ax is not None:
        return ax
    pyplot = require("matplotlib.pyplot", "plot")
    return pyplot.subplots(layout="constrained", subplot_kw=subplot_kw)[1]


def literal(text: object) -> str:
    """Escape `text` so that matplotlib shows it as typed.

    Otherwise a pair of `$` starts mathematics, and a leading `_` drops an entry from a legend.
    """
    escaped = str(text).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


def scale_for(values: np.ndarray, span: float = 8) -> str:
    """The axis scale that suits these values: logarithmic if they are positive and over `span` times apart."""
    finite = values[np.isfinite(values)]
    return (
        "log" if len(finite) and finite.min() > 0 and finite.max() > span * float(finite.min()) else "linear"
    )
