"""The notebook's sliders. `.ci/run_notebook.py` runs the whole of it."""

import json
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.plot.reading import close_figures, drawn  # noqa: F401

NOTEBOOK = Path(__file__).parents[2] / "examples" / "gradient_descent.ipynb"


@pytest.mark.thorough
def test_the_sliders_redraw_without_compiling(caplog):
    namespace = {}
    for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
        if {"setup", "sliders"} & set(cell["metadata"].get("tags", [])):
            with plt.rc_context():
                exec("".join(cell["source"]), namespace)
    controls = {widget.description: widget for widget in namespace["sliders"].children[:-1]}

    with jax.log_compiles():
        for name, value in {"rate": 0.01, "momentum": 0.0, "x": -1.0, "y": 0.5}.items():
            controls[name].value = value
        expected = np.array([-1, 0.5]) * np.array([0.99, 0.75]) ** np.arange(61)[:, None]
        np.testing.assert_allclose(drawn(plt.gcf().axes[0], "momentum").line, expected, atol=1e-5)
        controls["noise"].value = 1.0
        for method in namespace["METHODS"]:
            controls["method"].value = method
            assert len(drawn(plt.gcf().axes[0], method).line) == 61
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
        assert "Compiling" in caplog.text
