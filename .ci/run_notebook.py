"""Run a notebook in a kernel of this Python, and check that it shows its pictures and is stored with them.

    python .ci/run_notebook.py NOTEBOOK [--write]

A cell tagged "picture" or "animation" must show one, and one tagged "sliders" a widget that draws a picture. No cell
may show anything more or give a warning. With --write, the new outputs are stored in the notebook.
"""

import base64
import copy
import io
import os
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from PIL import Image

MOST_BYTES = 600_000
WIDGET_STATE = "application/vnd.jupyter.widget-state+json"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def executed(stored):
    notebook = copy.deepcopy(stored)
    os.environ.pop("MPLBACKEND", None)  # The kernel must choose its own, which shows pictures inline.
    with tempfile.TemporaryDirectory() as folder:
        # With no folders to search, the kernel is this interpreter's, and not one that the user has registered.
        kernels = KernelSpecManager(kernel_dirs=[])
        kernel = AsyncKernelManager(kernel_spec_manager=kernels, transport="ipc", ip=f"{folder}/kernel")
        resources = {"metadata": {"path": folder}}
        client = NotebookClient(notebook, kernel, timeout=300, resources=resources, record_timing=False)
        return client.execute(cleanup_kc=True)


def check_pictures(notebook, advice=""):
    for cell in code_cells(notebook):
        shown = [output.get("data", {}) for output in cell.outputs]
        stills = sum("image/png" in data for data in shown)
        films = sum("data:image/gif" in data.get("text/html", "") for data in shown)
        complaints = [output.text for output in cell.outputs if "Warning" in output.get("text", "")]
        wanted = [int(tag in cell.metadata.get("tags", [])) for tag in ("picture", "animation")]
        if complaints or [stills, films] != wanted:
            sys.exit(
                f"{advice}This cell has {stills} stills, {films} animations and the warnings {complaints}:\n"
                f"{cell.source}"
            )


def check_sliders(notebook):
    """A widget keeps its function's pictures and errors to itself."""
    widgets = notebook.metadata.get("widgets", {}).get(WIDGET_STATE, {}).get("state", {}).values()
    outputs = [output for widget in widgets for output in widget["state"].get("outputs", [])]
    others = [output for output in outputs if "image/png" not in output.get("data", {})]
    wanted = sum("sliders" in cell.metadata.get("tags", []) for cell in code_cells(notebook))
    if others or len(outputs) != wanted:
        sys.exit(f"{wanted} cells of sliders gave {len(outputs) - len(others)} pictures, and also {others}.")


def with_palette(png):
    """The picture in 256 colours, at about a third of the size."""
    file = io.BytesIO()
    picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    picture.quantize(kmeans=1).save(file, "PNG", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def store_outputs(notebook, stored):
    for cell, target in zip(code_cells(notebook), code_cells(stored), strict=True):
        target.execution_count = cell.execution_count
        # Sliders are of no use without a kernel.
        target.outputs = [] if "sliders" in cell.metadata.get("tags", []) else cell.outputs
        for output in target.outputs:
            if "image/png" in output.get("data", {}):
                output.data["image/png"] = with_palette(output.data["image/png"])


path = Path(sys.argv[1])
stored = nbformat.read(path, as_version=4)
nbformat.validate(stored)
notebook = executed(stored)
check_pictures(notebook)
check_sliders(notebook)
if "--write" in sys.argv[2:]:
    store_outputs(notebook, stored)
    nbformat.write(stored, path)
check_pictures(stored, "The stored notebook lacks its outputs: run this with --write. ")
if path.stat().st_size > MOST_BYTES:
    sys.exit(f"{path} has more than {MOST_BYTES} bytes. Store it with --write, or draw less.")
print(f"All {len(code_cells(notebook))} cells of the notebook ran.")
