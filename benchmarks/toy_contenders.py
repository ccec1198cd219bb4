"""The ways to train a toy model. Each is `make(task, model)`, which gives `run(rate, steps)`, which gives the losses.

All use Adam on the same minibatches. The hand-written ones get their rows for nothing, and keep the data on the device.
"""

import functools

import jax
import jax.extend
import numpy as np
import optax

import gradx
from benchmarks.toy_tasks import ROWS
from gradx.drivers.data import shuffled

TRIALS = 32


@functools.cache
def batch_order(batch_size, steps):
    """The rows that `fit` and `sweep` read under their default key."""
    return shuffled((0, 0), ROWS, batch_size)(0, steps)


def pure_form(task, model):
    """The params, the other variables, and `loss(params, variables, batch, key)`, which also returns new variables."""
    if not task.is_nnx:

        def plain_loss(params, variables, batch, key):
            return task.loss(params, batch, key) if task.has_key else task.loss(params, batch), variables

        return model, (), plain_loss

    from flax import nnx

    graph, params, variables = nnx.split(model, nnx.Param, ...)

    def nnx_loss(params, variables, batch, key):
        module = nnx.merge(graph, params, variables, copy=True)
        return task.loss(module, batch), nnx.split(module, nnx.Param, ...)[2]

    return params, variables, nnx_loss


def optax_start(params, variables):
    return params, variables, optax.scale_by_adam().init(params)


def optax_step(task, loss, rate, data, carry, rows):
    params, variables, state = carry
    batch = jax.tree.map(lambda column: column[rows], data)
    key = jax.random.fold_in(jax.random.key(0), state.count) if task.has_key else None
    (value, variables), grads = jax.value_and_grad(loss, has_aux=True)(params, variables, batch, key)
    updates, (state, _) = optax.adam(rate).update(grads, (state, optax.EmptyState()))
    return (optax.apply_updates(params, updates), variables, state), value


def optax_scan(task, model, rate, data, order):
    params, variables, loss = pure_form(task, model)
    step = functools.partial(optax_step, task, loss, rate, data)
    return jax.lax.scan(step, optax_start(params, variables), order)


def scan(task, model):
    train = jax.jit(functools.partial(optax_scan, task))

    def run(rate, steps):
        _, losses = train(model, rate, task.data, batch_order(task.batch_size, steps))
        return np.asarray(losses)

    return run


def python_loop(task, model):
    params, variables, loss = pure_form(task, model)
    start = jax.jit(optax_start)
    step = jax.jit(functools.partial(optax_step, task, loss), donate_argnums=2)

    def run(rate, steps):
        carry, losses = start(params, variables), []
        rate, data = jax.device_put((rate, task.data))
        for rows in batch_order(task.batch_size, steps):
            carry, value = step(rate, data, carry, rows)
            losses.append(value)
        return np.array([np.asarray(value) for value in losses])

    return run


def fit(task, model):
    def run(rate, steps):
        options = {"has_key": task.has_key, "progress": False}
        return gradx.fit(
            task.loss, model, gradx.adam(rate), task.data, steps, task.batch_size, **options
        ).losses

    return run


def rates_below(rate):
    return np.geomspace(rate / 30, rate, TRIALS, dtype=np.float32)


def vmap(task, model):
    """Unlike `sweep`, it scores nothing at the end."""
    train = jax.jit(jax.vmap(functools.partial(optax_scan, task), (None, 0, None, None)))

    def run(rate, steps):
        _, losses = train(model, rates_below(rate), task.data, batch_order(task.batch_size, steps))
        return np.asarray(losses)

    return run


def sweep(task, model):
    """Its losses are each trial's means over at most 100 spans of steps."""

    def run(rate, steps):
        space = gradx.grid(learning_rate=rates_below(rate))
        options = {"has_key": task.has_key, "progress": False}
        result = gradx.sweep(
            task.loss, lambda key: model, gradx.adam, task.data, space, steps, task.batch_size, **options
        )
        return result.curves[:, 0]

    return run


def operations(task, model):
    """The arithmetic of one hand-written step, as XLA counts it. It would count the body of a loop only once."""
    params, variables, loss = pure_form(task, model)
    step = functools.partial(optax_step, task, loss, 1e-3)
    arguments = task.data, jax.eval_shape(optax_start, params, variables), batch_order(task.batch_size, 1)[0]
    with jax.disable_jit():
        unrolled = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(step)(*arguments))
    return jax.jit(unrolled).lower(*jax.tree.leaves(arguments)).cost_analysis()["flops"]
