"""Sweeps beside one hand-written `jit(vmap(scan))` over Optax, and beside Optuna. Compiling is included."""

import argparse

import numpy as np

from benchmarks.sweep_contenders import measure
from benchmarks.timing import header, row

HALVING_TASKS = ("digits", "photograph", "text, cosine decay", "text")
# Task, trials and steps.
SIZES = [
    ("line", 4, 405),
    ("line", 10_000, 405),
    ("line", 10_000, 5000),
    ("digits, 16", 4, 405),
    ("digits, 16", 243, 405),
    ("digits, 16", 10_000, 50),
    ("digits", 4, 405),
    ("digits", 32, 405),
    ("digits", 2000, 20),
    ("digits, 2 x 400", 32, 150),
    ("digits, 2 x 1000", 4, 100),
    ("digits, 2 x 1000", 32, 30),
]


def interleave(contenders, repeats, *problem):
    rounds = [{name: measure(name, *problem) for name in contenders} for _ in range(repeats)]
    seconds = {name: np.array([one[name]["seconds"] for one in rounds]) for name in contenders}
    return seconds, rounds[0]


def spread(values):
    return f"{np.median(values):.2f} ({values.min():.2f}-{values.max():.2f})"


def disagreement(results):
    """The median gap. Adam on ReLUs amplifies rounding in some trials, but a real fault would move all."""
    ours, theirs = (np.array(results[name]["scores"]) for name in ("exhaustive", "vmap"))
    finite = np.isfinite(ours) & np.isfinite(theirs)
    gaps = np.abs(ours[finite] / theirs[finite] - 1)
    assert np.quantile(gaps, 0.1, method="lower") < 1e-2, f"The two sides' scores differ by {gaps}."
    return f"{np.median(gaps):.0e}"


def halving(repeats, only):
    names = ["task", "contender", "seconds", "times faster than one vmap", "winner's true rank", "score gap"]
    header("243 trials of 405 steps", *names)
    for task in HALVING_TASKS[only]:
        seconds, results = interleave(["vmap", "exhaustive", "halving", "optuna"], repeats, task, 243, 405)
        ranks = np.argsort(np.argsort(results["exhaustive"]["scores"])) + 1
        for name, result in results.items():
            winner = result.get("winner")
            rank = ranks[np.nanargmin(result["scores"]) if winner is None else winner]
            gap = disagreement(results) if name == "exhaustive" else ""
            row(
                task,
                name,
                f"{np.median(seconds[name]):.1f}",
                spread(seconds["vmap"] / seconds[name]),
                rank,
                gap,
            )


def sizes(repeats, only):
    names = ["task", "params", "trials", "steps", "one vmap, s", "sweep, s", "times faster", "score gap"]
    header("Exhaustive sweeps by size", *names)
    for task, trials, steps in SIZES[only]:
        seconds, results = interleave(["vmap", "exhaustive"], repeats, task, trials, steps)
        row(
            task,
            f"{results['vmap']['size']:,}",
            f"{trials:,}",
            steps,
            *(f"{np.median(times):.2f}" for times in seconds.values()),
            spread(seconds["vmap"] / seconds["exhaustive"]),
            disagreement(results),
        )


def memory(repeats, only):
    header("Peak memory of the process on digits, in MB", "trials", "one vmap", "exhaustive", "halving")

    def peak(contender, trials):
        if contender == "vmap" and trials > 1000:
            return "not run"
        return f"{measure(contender, 'digits', trials, 15)['megabytes']:,.0f}"

    for trials in (4, 1000, 10_000)[only]:
        row(f"{trials:,}", *(peak(name, trials) for name in ("vmap", "exhaustive", "halving")))


TABLES = {"halving": halving, "sizes": sizes, "memory": memory}


def main(tables=tuple(TABLES), repeats=3, rows=(None, None)):
    for name in tables:
        TABLES[name](repeats, slice(*rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", nargs=2, type=int, default=(None, None), metavar=("FIRST", "STOP"))
    main(**vars(parser.parse_args()))
