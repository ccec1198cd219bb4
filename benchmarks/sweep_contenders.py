"""One contender on one task, in a process of its own, so that it starts with nothing compiled.

Every contender gets the same points, the same initial weights and the same minibatches.
"""

import functools
import gc
import json
import resource
import subprocess
import sys
import time

import jax
import numpy as np
import optax

import gradx
from benchmarks import timing
from benchmarks.sweep_tasks import TASKS
from gradx.drivers.data import shuffled


def optax_step(task, tx, data):
    def step(carry, rows):
        params, state = carry
        loss, grads = jax.value_and_grad(task.loss)(params, jax.tree.map(lambda column: column[rows], data))
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    return step


def one_vmap(task, space, order):
    """What people write today."""

    def trial(values, key, data, order):
        tx, params = task.make_optimizer(optax, len(order), **values), task.init(key)
        (params, _), _ = jax.lax.scan(optax_step(task, tx, data), (params, tx.init(params)), order)
        return task.evaluate(params)

    trials = jax.jit(jax.vmap(trial, (0, None, None, None)))
    return lambda: {"scores": trials(space.columns, jax.random.key(0), task.train, order).tolist()}


def with_optuna(task, space, order):
    """Optuna's asynchronous halving, on two threads, with one jitted program for every trial and rung."""
    import optuna

    @jax.jit
    def advance(values, carry, data, order, start, stop):
        step = optax_step(task, task.make_optimizer(optax, len(order), **values), data)
        carry = jax.lax.fori_loop(start, stop, lambda index, carry: step(carry, order[index])[0], carry)
        return carry, task.evaluate(carry[0])

    @jax.jit
    def begin(key):
        params = task.init(key)
        return params, task.make_optimizer(optax, len(order), **space[0]).init(params)

    first, data, order = begin(jax.random.key(0)), jax.device_put(task.train), jax.device_put(order)
    stops = [one.stop for one in gradx.halving(3).rounds(len(space), len(order))]

    def objective(trial):
        values = {name: trial.suggest_float(name, one.low, one.high) for name, one in task.ranges.items()}
        carry = first
        for start, stop in zip([0, *stops], stops, strict=False):
            carry, score = advance(values, carry, data, order, start, stop)
            trial.report(float(score), stop)
            if not np.isfinite(score) or (stop < stops[-1] and trial.should_prune()):
                raise optuna.TrialPruned
        return float(score)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=stops[0], reduction_factor=3)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0), pruner=pruner)
    for point in space:
        study.enqueue_trial(point)
    advance(space[0], first, data, order, 0, 0)  # Or both threads would compile it.
    study.optimize(objective, n_trials=len(space), n_jobs=2)
    return {"winner": study.best_trial.number}


def with_gradx(task, space, order, strategy=None):
    optimizer = functools.partial(task.make_optimizer, gradx, len(order))
    options = {"evaluate": task.evaluate, "strategy": strategy, "progress": False}
    result = gradx.sweep(
        task.loss, task.init, optimizer, task.train, space, len(order), task.batch_size, **options
    )
    return {"scores": result.scores[:, 0].tolist(), "winner": result.best.index}


CONTENDERS = {
    "vmap": one_vmap,
    "optuna": lambda *problem: lambda: with_optuna(*problem),
    "exhaustive": lambda *problem: lambda: with_gradx(*problem),
    "halving": lambda *problem: lambda: with_gradx(*problem, gradx.halving(3)),
}


def measure(contender, task, trials, steps, again=False):
    """The contender's result, with its seconds, its peak memory in MB, and the seconds that it takes `again`."""
    command = [
        sys.executable,
        "-m",
        __spec__.name,
        contender,
        task,
        str(trials),
        str(steps),
        *["again"] * again,
    ]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _run(contender, name, trials, steps, again=False):
    task = TASKS[name]()
    space = gradx.sample(int(trials), **task.ranges)
    order = shuffled((0, 0), len(task.train[0]), task.batch_size)(0, int(steps))
    if contender == "optuna":
        import optuna  # noqa: F401
    jax.jit(lambda key: key)(jax.random.key(0)).block_until_ready()  # Imports and start-up are not timed.
    gc.collect()
    began = time.perf_counter()
    run = CONTENDERS[contender](task, space, order)
    result = run()
    seconds = time.perf_counter() - began
    if again:
        result["again"] = timing.seconds(run)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )
    print(json.dumps(result | {"seconds": seconds, "megabytes": peak, "size": task.size}))


if __name__ == "__main__":
    _run(*sys.argv[1:])
