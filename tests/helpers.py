"""Running a transformation over a given sequence of gradients."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.core.ranges import is_traced
from tests.interpreter import uncompiled

# Those that Optax has outside `contrib`. The others have tests of their own, in tests/methods.
OPTAX_OPTIMIZERS = [name for name in gradx.optimizers.__all__ if name in vars(optax)]
THOROUGH = bool(os.environ.get("GRADX_THOROUGH"))
SHAPES = {"gain": (), "bias": (4,), "kernel": (3, 5), "heads": (2, 5, 3), "conv": (2, 1, 3, 4)}


def a_third_unless_thorough(cases, which=0):
    return [
        pytest.param(case, marks=[pytest.mark.thorough] * (index % 3 != which))
        for index, case in enumerate(cases)
    ]


def random_tree(seed, shapes=SHAPES, steps=None):
    rng = np.random.default_rng(seed)
    lead = () if steps is None else (steps,)
    return {name: rng.normal(size=lead + shape).astype(np.float32) for name, shape in shapes.items()}


def for_optimizer(tx, function, *arguments):
    """Optax's optimizers are only references, and are not worth compiling."""
    is_reference = isinstance(tx, optax.GradientTransformation) and not is_traced(
        arguments, jax.device_put(0)
    )
    return (uncompiled(function) if is_reference else function)(*arguments)


def scan(tx, params, grads, state=None, apply=gradx.apply_updates, **extra):
    """The final params and state, and every update, for gradients stacked along a first axis."""

    def step(carry, grad):
        params, state = carry
        updates, state = tx.update(grad, state, params, **extra)
        return (apply(params, updates), state), updates

    def steps(params, state, grads):
        return jax.lax.scan(step, (params, tx.init(params) if state is None else state), grads)

    (params, state), updates = for_optimizer(tx, steps, params, state, grads)
    return params, state, updates


def updates_for(tx, grads, dtype=jnp.float32, grad_dtype=None, **extra):
    """The updates to one leaf, which starts at 1."""
    grads = jnp.asarray(grads, grad_dtype or dtype)
    return np.asarray(scan(tx, jnp.ones(grads.shape[1:], dtype), grads, **extra)[2]).astype(
        complex if grads.dtype.kind == "c" else float
    )


def import_nnx():
    """NNX uses private parts of JAX, so it may not import on the newest. CI's oldest set always runs these tests."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, equal_nan=False), actual, expected
    )


def assert_matches_optax(make, steps=50, compiled=True, **extra):
    """`make(library)` gives the same updates from both libraries, on leaves of 0 to 4 axes.

    In float64, so that a tight tolerance separates a different formula from different rounding.
    """
    with jax.enable_x64():
        params, grads = jax.tree.map(np.float64, (random_tree(0), random_tree(1, steps=steps)))

        def ours(params, grads):
            return scan(make(gradx), params, grads, **extra)[2]

        found = (ours if compiled else uncompiled(ours))(params, grads)
        theirs = scan(make(optax), params, grads, apply=optax.apply_updates, **extra)[2]
    assert_close(found, theirs, rtol=2e-6, atol=1e-9)
