"""Sweeps of the regression problem. Each is made once, because compiling is most of the cost."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np

import gradx
from gradx.sweeps.chunk_runner import ChunkRunner
from gradx.sweeps.spaces import as_space
from tests.training.problems import DATA, evaluate, init, loss

SPACE = gradx.grid(learning_rate=[0.001, 0.01, 0.05, 0.2, 1e6], momentum=[0.0, 0.6])
WIDE = gradx.grid(learning_rate=np.geomspace(1e-4, 0.1, 9), momentum=[0.0, 0.3, 0.6])
CONDITIONAL = gradx.grid(method="sgd", learning_rate=[0.01, 0.1], momentum=[0.0, 0.5]) + gradx.sample(
    3, method="adagrad", learning_rate=gradx.log_uniform(0.03, 0.3)
)


def by_method(method, **values):
    return getattr(gradx, method)(**values)


def sweep(space=SPACE, optimizer=gradx.sgd, **options):
    defaults = {"steps": 45, "batch_size": 8, "evaluate": evaluate, "devices": jax.local_devices()[:1]}
    return gradx.sweep(loss, init, optimizer, DATA, space, **defaults | options)


def repeat(result, point, seed=0, steps=45):
    values, key = result.trial(point, seed)
    return gradx.fit(loss, init(key), gradx.sgd(**values), DATA, steps, 8, key=key, evaluate=evaluate)


@functools.cache
def exhaustive():
    return sweep(seeds=3, key=4)


@functools.cache
def halved():
    return sweep(WIDE, seeds=2, strategy=gradx.halving(3), chunk_size=4)


@functools.cache
def evolved():
    space = gradx.sample(8, learning_rate=gradx.log_uniform(1e-4, 3e3), momentum=[0.0, 0.3, 0.6])
    return sweep(space, steps=60, strategy=gradx.population(interval=10))


def numbers(result):
    best = result.best
    return result.evaluations, result.curves, result.steps, result.hyperparams, best.index, best.params


def bowl(space, height, **options):
    """A sweep of one step whose score is `height(**point)`, so that the right answers are known."""
    space = as_space(space)
    routes = {"evaluate": lambda params, **point: height(**point) + params, "evaluate_args": space.names}
    return gradx.sweep(
        lambda x, _: 0 * x, lambda key: 0.0, lambda: gradx.sgd(0.0), None, space, 1, **routes | options
    )


@functools.cache
def conditional():
    return sweep(CONDITIONAL, by_method, steps=12, chunk_size=1)


@contextlib.contextmanager
def training():
    """Collects the steps that each call of a program trains."""
    steps, run = [], ChunkRunner.run

    def counted(self, job, *arguments):
        outcome = run(self, job, *arguments)
        steps.append((outcome.step - job.start) * len(job.points) * len(job.seeds))
        return outcome

    with mock.patch.object(ChunkRunner, "run", counted):
        yield steps
