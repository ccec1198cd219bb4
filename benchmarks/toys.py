"""`fit` and `sweep` on toy models, beside the loops that people write over Optax.

Every first result is taken in a new process, after the imports and with the model built. Ratios are times faster.
"""

import argparse
import concurrent.futures
import gc
import math
import multiprocessing
import re
import statistics
import tempfile
import time

import jax
import numpy as np

from benchmarks import toy_contenders as contenders
from benchmarks.timing import header, row
from benchmarks.toy_tasks import HELD_OUT, TASKS

RATE = 1e-3
ROUNDS = 5
# A hand-written `scan` over convolutions would take minutes, so only this many of its steps are timed.
SLOW_STEPS = 2
QUICK = "tiny MLP|Linen CNN"
BY_HAND = {"scan": contenders.scan, "Python loop": contenders.python_loop}


def in_new_process(function, *arguments):
    """Each process is forked from one that has done the imports and has run nothing."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.toy_contenders"])
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def prepared(name):
    task = TASKS[name]()
    # Building the model is not timed, so it is compiled in the quickest way.
    init = jax.jit(task.init, compiler_options={"xla_backend_optimization_level": 0})
    model = jax.block_until_ready(init(jax.random.key(0)))
    gc.collect()
    return task, model


def timed(clock, run, *arguments):
    began = clock()
    losses = run(*arguments)
    return clock() - began, losses


def first_result(clock, name, make, steps, rate=RATE, cache=None):
    task, model = prepared(name)
    if cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return timed(clock, make(task, model), rate, steps)


def first_and_later(clock, name, make, steps, timed_steps):
    """The seconds to the first result of `steps`, its losses, and a later call's seconds a step.

    It takes only `timed_steps`, and adds the rest at the later call's pace.
    """
    run = make(*prepared(name))
    seconds, losses = timed(clock, run, RATE, timed_steps)
    pace = timed(clock, run, RATE, timed_steps)[0] / timed_steps
    return seconds + pace * (steps - timed_steps), losses, pace


def steady(clock, name, peer):
    """The seconds of a step of `fit` and of the peer, of `fit` beyond its steps, and the arithmetic of a step."""
    task, model = prepared(name)
    ours, theirs = contenders.fit(task, model), peer(task, model)
    their_steps = task.steps // 4 if peer is contenders.python_loop else task.steps
    calls = [(ours, RATE, task.steps), (ours, RATE, 1), (theirs, RATE, their_steps)]
    rounds = [[timed(clock, *call)[0] for call in calls] for _ in range(1 + ROUNDS)]
    whole, one_step, by_hand = np.median(rounds[1:], axis=0)
    step = (whole - one_step) / (task.steps - 1)
    return step, by_hand / their_steps, one_step - step, contenders.operations(task, model)


def peak_rate():
    """Operations in a second of one core's time, in a large float32 product."""
    x, square = jax.numpy.ones((1024, 1024)), jax.jit(lambda x: x @ x)
    seconds = [timed(time.process_time, lambda: square(x).block_until_ready())[0] for _ in range(10)]
    return 2 * 1024**3 / statistics.median(seconds)


def require_same(task, ours, theirs):
    """Each side draws its own masks for dropout."""
    np.testing.assert_allclose(ours, theirs, rtol=0.2 if task.has_key else 0.01)


def fit_row(clock, name, peak):
    """Prints the model's row, and returns its ratios."""
    task = TASKS[name]()
    firsts, later = {}, {}
    for peer, make in BY_HAND.items():
        short = SLOW_STEPS if task.is_convolutional and peer == "scan" else task.steps
        firsts[peer], theirs, later[peer] = in_new_process(
            first_and_later, clock, name, make, task.steps, short
        )
    first, ours = in_new_process(first_result, clock, name, contenders.fit, task.steps)
    require_same(task, ours[:5], theirs[:5])
    with tempfile.TemporaryDirectory() as cache:
        in_new_process(first_result, clock, name, contenders.fit, task.steps // 2, 3 * RATE, cache)
        cached, _ = in_new_process(first_result, clock, name, contenders.fit, task.steps, RATE, cache)
    peer, best_first = min(later, key=later.get), min(firsts.values())
    step, their_step, beyond, operations = in_new_process(steady, clock, name, BY_HAND[peer])
    ratios = their_step / step, best_first / first, best_first / cached
    steps_cells = f"{1e6 * step:.1f}", f"{1e6 * their_step:.1f} ({peer})", f"**{ratios[0]:.2f}**"
    first_cells = f"{first:.2f}", f"{best_first:.2f}", f"**{ratios[1]:.2f}**", f"**{ratios[2]:.2f}**"
    share = f"{operations / step / peak:.0%}"
    row(title(name), task.steps, *steps_cells, share, f"{1e3 * beyond:.0f}", *first_cells)
    return ratios


def sweep_row(clock, name):
    """Prints the model's row, and returns its ratios."""
    task = TASKS[name]()
    steps = task.steps // 4
    short = SLOW_STEPS if task.is_convolutional else steps
    first, ours, step = in_new_process(first_and_later, clock, name, contenders.sweep, steps, steps)
    their_first, theirs, their_step = in_new_process(
        first_and_later, clock, name, contenders.vmap, steps, short
    )
    require_same(task, ours[:, 0], theirs[:, : math.ceil(steps / 100)].mean(1))
    ratios = their_step / step, their_first / first
    step_cells = [f"{1e6 * seconds / contenders.TRIALS:.1f}" for seconds in (step, their_step)]
    first_cells = f"{first:.2f}", f"{their_first:.2f}", f"**{ratios[1]:.2f}**"
    row(title(name), steps, *step_cells, f"**{ratios[0]:.2f}**", *first_cells)
    return ratios


def title(name):
    return f"{name} (held out)" if name in HELD_OUT else name


def means(ratios, *columns):
    header("Geometric means, and medians in brackets", "models", "how many", *columns)
    convolutional = {name for name in ratios if TASKS[name]().is_convolutional}
    groups = {
        "all": set(ratios),
        "held out": set(ratios) & set(HELD_OUT),
        "convolutional": convolutional,
        "convolutional, held out": convolutional & set(HELD_OUT),
    }
    for group, names in groups.items():
        if names:
            each = zip(*(ratios[name] for name in names), strict=True)
            cells = (f"{statistics.geometric_mean(one):.2f} ({statistics.median(one):.2f})" for one in each)
            row(group, len(names), *cells)


def has_nnx():
    try:
        from flax import nnx  # noqa: F401
    except (ImportError, AttributeError):
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that picks models")
    parser.add_argument("--quick", action="store_const", const=QUICK, dest="only", help=f"--only '{QUICK}'")
    parser.add_argument("--tables", nargs="+", choices=["fit", "sweep"], default=["fit", "sweep"])
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    names = [name for name in TASKS if re.search(options.only, name)]
    if not has_nnx() and (missing := [name for name in names if TASKS[name]().is_nnx]):
        print(f"\nFlax's NNX does not import on this JAX, so these are left out: {', '.join(missing)}.")
        names = [name for name in names if name not in missing]
    if options.cpu_time:
        print("\nAll times are CPU time, summed over threads.")

    if "fit" in options.tables:
        peak = in_new_process(peak_rate)
        columns = ["µs a step: fit", "by hand", "ratio", f"share of one core's {peak / 1e9:.0f} GFLOP/s"]
        columns += ["ms beyond its steps", "first result, s: fit", "by hand", "ratio", "with JAX's cache"]
        header("`fit`, beside the better of a `scan` and a Python loop", "model", "steps", *columns)
        ratios = {name: fit_row(clock, name, peak) for name in names}
        means(ratios, "steps", "first result", "with JAX's cache")
    if "sweep" in options.tables:
        columns = [
            "later call, µs a trial's step: sweep",
            "vmap",
            "ratio",
            "first result, s: sweep",
            "vmap",
            "ratio",
        ]
        header(f"`sweep` of {contenders.TRIALS} rates, beside `jit(vmap(scan))`", "model", "steps", *columns)
        means({name: sweep_row(clock, name) for name in names}, "steps", "first result")


if __name__ == "__main__":
    main()
