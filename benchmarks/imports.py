"""What importing each library adds to `import jax`."""

import compileall
import subprocess
import sys
from pathlib import Path

from benchmarks import timing

PROGRAM = "import time, jax; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"


def main():
    # As `pip install` does, which an editable install leaves to the first import.
    compileall.compile_dir(Path(__file__).parents[1] / "gradx", quiet=1)
    timing.header("Importing, after jax", "library", "median of 7, ms")
    for name in ("optax", "gradx"):
        command = [sys.executable, "-c", PROGRAM.format(name)]
        timing.row(name, timing.milliseconds([float(subprocess.check_output(command)) for _ in range(7)]))


if __name__ == "__main__":
    main()
