"""How the first call and the step grow with ten times the leaves."""

import statistics

import optax

import gradx
from benchmarks import timing
from benchmarks.steps import start

ROWS = [
    (optax, "clip + adamw", "jit"),
    (gradx, "clip + adamw", "jit"),
    (gradx, "clip + adamw", "packed"),
    (gradx, "adamw", "jit"),
    (gradx, "apply_if_finite", "jit"),
]


def main():
    columns = "first call, s", "growth", "step, ms", "growth"
    timing.header("From small-300 to small-3000", "library", "case", "form", *columns)
    for lib, case, form in ROWS:
        runs = {tree: start(lib, case, tree, form) for tree in ("small-300", "small-3000")}
        firsts = [run.first_call for run in runs.values()]
        steps = [1e3 * statistics.median(times) for times in timing.interleaved(runs).values()]
        cells = [
            cell for few, many in (firsts, steps) for cell in (f"{few:.1f} / {many:.1f}", f"{many / few:.1f}")
        ]
        timing.row(lib.__name__, case, form, *cells)


if __name__ == "__main__":
    main()
