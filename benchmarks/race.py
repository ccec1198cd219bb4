"""Which optimizer reaches tuned AdamW's final validation loss soonest, in steps and in seconds.

Training and timing are separate, so that the long part needs no quiet machine. Results gather in one file,
and a method that is already there is not trained again.
"""

import argparse
import dataclasses
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import gradx
from benchmarks import timing
from examples import char_transformer, digits

SEEDS = (1, 2, 3)  # Tuning uses 0.
DECAY = 0.01
MATRICES = char_transformer.is_matrix
# Run lengths, as shares of AdamW's. Each is a run of its own, with the schedule fitted to it.
SHORTER, LONGER = (0.7, 0.5, 0.35, 0.25, 0.18, 0.125), (1.4, 2.0)


def adamw(rate, b1):
    return gradx.adamw(rate, b1, 0.99, weight_decay=DECAY, mask=MATRICES)


def schedule_free(rate, b1):
    # It gets the warm-up and no decay, which is its point.
    return gradx.schedule_free_adamw(rate.peak, rate.steps // 10, b1, 0.99, weight_decay=DECAY)


@dataclasses.dataclass
class Rate:
    peak: Any
    steps: int

    @property
    def schedule(self):
        return char_transformer.schedule(self.peak, self.steps)


def scheduled(make):
    return lambda rate, b1: make(rate.schedule, b1)


FALLBACK = {"weight_decay": DECAY, "adam_b2": 0.99}
# Each method, from a rate and a momentum, and the middle of its first five rates.
METHODS = {
    "adamw": (scheduled(adamw), 1e-2),
    "adamw, 8-bit": (scheduled(lambda r, b1: gradx.quantized(adamw(r, b1))), 1e-2),
    "muon": (
        scheduled(lambda r, b1: gradx.muon(r, beta=b1, matrices="hidden", consistent_rms=0.2, **FALLBACK)),
        1e-2,
    ),
    "normuon": (scheduled(lambda r, b1: gradx.normuon(r, b1, **FALLBACK)), 1e-2),
    "soap": (scheduled(lambda r, b1: gradx.soap(r, b1, 0.99, **FALLBACK)), 1e-2),
    "shampoo": (scheduled(lambda r, b1: gradx.shampoo(r, b1, 0.99, **FALLBACK)), 1e-2),
    "kron": (scheduled(lambda r, b1: gradx.kron(r, b1, **FALLBACK)), 3e-3),
    "mars": (scheduled(lambda r, b1: gradx.mars(r, b1, **FALLBACK)), 1e-2),
    "cautious adamw": (scheduled(lambda r, b1: gradx.cautious(adamw(r, b1))), 1e-2),
    "ademamix": (
        scheduled(lambda r, b1: gradx.ademamix(r, b1, 0.99, weight_decay=DECAY, mask=MATRICES)),
        1e-2,
    ),
    "adopt": (scheduled(lambda r, b1: gradx.adopt(r, b1, 0.99)), 1e-2),
    "adam_atan2": (scheduled(lambda r, b1: gradx.adam_atan2(r, b1, weight_decay=DECAY, mask=MATRICES)), 1e-2),
    "prodigy": (
        scheduled(lambda r, b1: gradx.prodigy(r, (b1, 0.99), weight_decay=DECAY, weight_decay_mask=MATRICES)),
        1.0,
    ),
    "schedule_free_adamw": (schedule_free, 3e-2),
}


@dataclasses.dataclass
class Task:
    loss: Callable
    init: Callable
    train: Any
    evaluate: Callable
    steps: int
    batch_size: int

    def optimizer(self, method, rate, b1, steps=None):
        return METHODS[method][0](Rate(rate, steps or self.steps), b1)

    def fit(self, tx, seed, steps, **options):
        key = jax.random.key(seed)
        return gradx.fit(
            self.loss,
            self.init(key),
            tx,
            self.train,
            steps,
            self.batch_size,
            key=key,
            progress=False,
            **options,
        )


def transformer():
    alphabet, train, validation = char_transformer.windows(char_transformer.read_text())
    init = jax.jit(functools.partial(char_transformer.init, alphabet_size=len(alphabet)))
    evaluate = functools.partial(char_transformer.loss, rows=validation)
    return Task(char_transformer.loss, init, train, evaluate, 300, char_transformer.BATCH_SIZE)


def handwriting():
    train, validation, _ = digits.load()

    # The last layer is named, so that Muon knows to leave it to AdamW.
    def init(key):
        *hidden, head = digits.init(key)
        return {"hidden": hidden, "head": head}

    def loss(params, batch):
        return digits.loss([*params["hidden"], params["head"]], batch)

    return Task(loss, jax.jit(init), train, functools.partial(loss, batch=validation), 200, 64)


TASKS = {"transformer": transformer, "digits": handwriting}


def tune(task, method):
    """Nine trials: five rates a factor of 3 apart, then two rates and two momenta around the best."""
    optimizer = functools.partial(task.optimizer, method)

    def best(rates, momenta):
        space = {"rate": np.array(rates), "b1": np.array(momenta)}
        options = {"evaluate": task.evaluate, "progress": False, "chunk_size": 1, "workers": 1}
        return gradx.sweep(
            task.loss, task.init, optimizer, task.train, space, task.steps, task.batch_size, **options
        ).best

    coarse = best(METHODS[method][1] * 3.0 ** np.arange(-2, 3), [0.9] * 5)
    fine = best(coarse.hyperparams["rate"] * 3.0 ** np.array([-0.5, 0.5, 0, 0]), [0.9, 0.9, 0.8, 0.95])
    winner = min(coarse, fine, key=lambda point: point.score)
    return {name: float(value) for name, value in winner.hyperparams.items()}


def race(task, method, target):
    """The tuned values, and the final losses at several run lengths, until their mean crosses `target`."""
    values, losses = tune(task, method), {}

    def mean_loss(share):
        steps = round(share * task.steps)
        tx = task.optimizer(method, **values, steps=steps)
        runs = [task.fit(tx, seed, steps, evaluate=task.evaluate) for seed in SEEDS]
        losses[steps] = [float(run.evaluations[-1]) for run in runs]
        return statistics.mean(losses[steps])

    first = mean_loss(1)
    if target is not None:
        ahead = first <= target
        for share in SHORTER if ahead else LONGER:
            if (mean_loss(share) <= target) != ahead:
                break
    return {"values": values, "losses": sorted(losses.items())}


def steps_to_reach(target, lengths, losses):
    """The length at which the loss first falls to `target`, interpolated in its logarithm, or infinity."""
    index = next((index for index, loss in enumerate(losses) if loss <= target), None)
    if index is None or index == 0:
        return np.inf if index is None else lengths[0]
    pair = [index, index - 1]
    return float(np.exp(np.interp(target, np.take(losses, pair), np.log(np.take(lengths, pair)))))


def step_seconds(task, results, steps=60):
    """The whole training step, model included, through `fit`. The cost of a call itself is taken off."""
    contenders = {}
    for method, result in results.items():
        tx = task.optimizer(method, **result["values"])
        for length in (10, 10 + steps):
            contenders[method, length] = lambda tx=tx, length=length: task.fit(tx, 1, length).params
    # The least time of each, since other work on the machine only ever adds to it.
    times = {name: min(x) for name, x in timing.interleaved(contenders, rounds=7, least=0).items()}
    return {method: (times[method, 10 + steps] - times[method, 10]) / steps for method in results}


def report(name, task, results, seconds):
    target = statistics.mean(dict(results["adamw"]["losses"])[task.steps])
    timing.header(
        f"{name}: reaching AdamW's loss of {target:.4f} at {task.steps} steps",
        *(
            "method",
            "rate",
            "momentum",
            "final loss (range)",
            "steps",
            "gain in steps",
            "ms a step",
            "seconds",
            "gain in seconds",
        ),
    )
    for method, result in results.items():
        lengths, losses = zip(*result["losses"], strict=True)
        final = losses[lengths.index(task.steps)]
        steps = steps_to_reach(target, lengths, [statistics.mean(row) for row in losses])
        # Past the lengths that were run, only a bound is known.
        below, above = (
            ("> ", "< ")
            if np.isinf(steps)
            else ("< ", "> ")
            if steps == lengths[0] < task.steps
            else ("", "")
        )
        steps = min(steps, lengths[-1])
        timing.row(
            method,
            f"{result['values']['rate']:.2g}",
            f"{result['values']['b1']:.2g}",
            f"{statistics.mean(final):.4f} ({min(final):.4f}-{max(final):.4f})",
            f"{below}{steps:.0f}",
            f"{above}{task.steps / steps:.2f}",
            f"{1e3 * seconds[method]:.2f}",
            f"{below}{steps * seconds[method]:.2f}",
            f"{above}{task.steps * seconds['adamw'] / (steps * seconds[method]):.2f}",
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--results", type=Path, default=Path("out/race.json"))
    parser.add_argument("--untimed", action="store_true", help="only train")
    options = parser.parse_args(arguments)
    saved = json.loads(options.results.read_text()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name in options.tasks:
        task, results = TASKS[name](), saved.setdefault(name, {})
        for method in [name for name in dict.fromkeys(["adamw", *options.methods]) if name not in results]:
            target = statistics.mean(dict(results["adamw"]["losses"])[task.steps]) if results else None
            results[method] = race(task, method, target)
            options.results.write_text(json.dumps(saved))
        if not options.untimed:
            report(name, task, results, step_seconds(task, results))


if __name__ == "__main__":
    main()
