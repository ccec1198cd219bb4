"""Run a notebook in a kernel of this Python, and check that it is stored clean and shows its pictures.

A cell tagged "picture" or "animation" must show one, and no cell may show anything more or give a warning.
"""

import os
import sys
import tempfile

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

notebook = nbformat.read(sys.argv[1], as_version=4)
nbformat.validate(notebook)
cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
if any(cell.outputs or cell.execution_count for cell in cells):
    sys.exit(f"Clear the outputs of {sys.argv[1]} before you commit it.")

os.environ.pop("MPLBACKEND", None)  # The kernel must choose its own, which shows pictures inline.
with tempfile.TemporaryDirectory() as folder:
    # With no folders to search, the kernel is this interpreter's, and not one that the user has registered.
    kernels = KernelSpecManager(kernel_dirs=[])
    kernel = AsyncKernelManager(kernel_spec_manager=kernels, transport="ipc", ip=f"{folder}/kernel")
    client = NotebookClient(notebook, kernel, timeout=300, resources={"metadata": {"path": folder}})
    client.execute(cleanup_kc=True)

for cell in cells:
    shown = [output.get("data", {}) for output in cell.outputs]
    stills = sum("image/png" in data for data in shown)
    films = sum("data:image/gif" in data.get("text/html", "") for data in shown)
    complaints = [output.text for output in cell.outputs if "Warning" in output.get("text", "")]
    wanted = [int(tag in cell.metadata.get("tags", [])) for tag in ("picture", "animation")]
    if complaints or [stills, films] != wanted:
        sys.exit(
            f"This cell gave {stills} stills, {films} animations and the warnings {complaints}:\n{cell.source}"
        )
print(f"All {len(cells)} cells of the notebook ran.")
