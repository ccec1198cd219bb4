"""Run benchmarks and print their Markdown tables: `python -m benchmarks [NAME ...]`, by default all."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import jax

FOLDER = Path(__file__).parent
NAMES = sorted(
    path.stem for path in FOLDER.glob("[a-z]*.py") if "\ndef main(" in path.read_text(encoding="utf-8")
)

chosen = sys.argv[1:] or NAMES
if unknown := sorted(set(chosen) - set(NAMES)):
    sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
print(f"Python {platform.python_version()}, jax {version('jax')}, Optax {version('optax')}")
print(f"{os.cpu_count()} {platform.machine()} cores, device {jax.devices()[0].device_kind}", flush=True)
# Each in its own process, so that none inherits another's compiled programs or settings.
failed = [name for name in chosen if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode]
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
