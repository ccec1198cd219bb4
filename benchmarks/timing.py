"""Interleaved timing, and Markdown tables."""

import statistics
import time

import jax


def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def interleaved(contenders, rounds=9, least=0.03):
    """Seconds per call of each function, in each round. They take turns, so that drift hits all alike."""
    calls = {name: max(1, round(least / min(seconds(f), seconds(f)))) for name, f in contenders.items()}

    def repeated(name):
        for _ in range(calls[name]):
            result = contenders[name]()
        return result

    times = {name: [] for name in contenders}
    for index in range(rounds):
        for name in sorted(contenders, reverse=index % 2):
            times[name].append(seconds(lambda name=name: repeated(name)) / calls[name])
    return times


def ratio(theirs, ours):
    """The median of the ratios in each round, with their quartiles."""
    low, middle, high = statistics.quantiles([a / b for a, b in zip(theirs, ours, strict=True)], n=4)
    return f"**{middle:.2f}** ({low:.2f}-{high:.2f})"


def milliseconds(times):
    return f"{1e3 * statistics.median(times):.3g}"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))
