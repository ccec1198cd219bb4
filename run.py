"""Set up a virtual environment beside this file, then run one of the project's jobs in it."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
JOBS = {
    "digits": ("examples", ["examples/digits.py"]),
    "test": ("test", ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8", "--dist", "worksteal"]),
    "benchmark": ("benchmark", ["-m", "benchmarks"]),
}
# Tests compile with LLVM's optimisation off, for speed. That could hide a change in rounding or in buffers, so
# these run in a pass of their own, under the flags that users have.
UNDER_DEFAULT_FLAGS = [
    "tests/contract/test_faults.py",
    "tests/core/test_gaps.py",
    "tests/core/test_memory.py",
    "tests/core/test_precision.py",
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the job")
    options = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        parser.error(f"gradx needs Python 3.11 or later, but this is {sys.version.split()[0]}.")

    extra, command = JOBS[options.job]
    environment = ROOT / os.environ.get("GRADX_VENV", ".venv")
    python = environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    installed, requirements = environment / f"installed-{extra}", (ROOT / "pyproject.toml").read_bytes()
    if not installed.exists() or installed.read_bytes() != requirements:
        print(f"Installing gradx[{extra}] into {environment}. This happens once.", flush=True)
        if not python.exists():
            venv.create(environment, with_pip=True, symlinks=os.name != "nt")
        if status := subprocess.call([python, "-m", "pip", "install", "-q", "-e", f".[{extra}]"], cwd=ROOT):
            return status
        installed.write_bytes(requirements)
    if options.job != "test" or options.arguments:
        return subprocess.call([python, *command, *options.arguments], cwd=ROOT)
    optimised = os.environ | {"GRADX_DEFAULT_XLA_FLAGS": "1"}
    first = subprocess.call([python, *command, *UNDER_DEFAULT_FLAGS], cwd=ROOT, env=optimised)
    others = [f"--ignore={path}" for path in UNDER_DEFAULT_FLAGS]
    return subprocess.call([python, *command, *others], cwd=ROOT) or first


if __name__ == "__main__":
    sys.exit(main())
