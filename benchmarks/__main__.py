"""Run benchmarks and print their Markdown tables. All of them take some hours on 2 cores."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks import report

FILES = sorted(Path(__file__).parent.glob("[a-z]*.py"))
NAMES = [path.stem for path in FILES if "\ndef main(" in path.read_text(encoding="utf-8")]


def run(name, *arguments):
    """The benchmark's output, or `None` if it failed. It has its own process, so it inherits no compiled program."""
    command, lines = [sys.executable, "-X", "utf8", "-m", f"benchmarks.{name}", *arguments], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    return None if process.returncode else "".join(lines)


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all but gpu: {', '.join(NAMES)}")
parser.add_argument("--update", action="store_true", help="rewrite benchmarks/results and the chart")
parser.add_argument("--quick", action="store_true", help="run toys on two models only")
options = parser.parse_args()
if options.quick and (options.names != ["toys"] or options.update):
    parser.error("--quick goes with toys alone, and without --update.")
if unknown := sorted(set(options.names) - set(NAMES)):
    parser.error(f"There is no benchmark {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")

print(report.setting(), flush=True)
failed = []
for name in options.names or [name for name in NAMES if name != "gpu"]:
    if (tables := run(name, "--quick") if options.quick else run(name)) is None:
        failed.append(name)
    elif options.update:
        report.publish(name, tables)
        if name == "steps":
            report.draw_chart()
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
