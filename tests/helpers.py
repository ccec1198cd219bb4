"""Running a transformation over a given sequence of gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx

# Those that Optax has outside `contrib`. The others have tests of their own, in tests/methods.
OPTAX_OPTIMIZERS = [name for name in gradx.optimizers.__all__ if name in vars(optax)]
SHAPES = {"gain": (), "bias": (4,), "kernel": (3, 5), "heads": (2, 5, 3), "conv": (2, 1, 3, 4)}
# Each leaf adds its own kernels to a program, and a rule that treats each entry alone has no use for more shapes.
TWO_SHAPES = {name: SHAPES[name] for name in ("gain", "kernel")}
# In float32, Optax's 1 - 0.999**count cancels three digits, so one ulp in the power moves Adam's step by 3e-5
# of its length. This allows three: relative to a step, or absolute for params that have moved by less than 1.
ADAM_TOLERANCE = 1e-4


def thorough_except(default, names):
    """`names` as test parameters, of which those outside `default` run only in a thorough run."""
    assert set(default) <= set(names), f"There is no case named {set(default) - set(names)}."
    return [pytest.param(name, marks=[] if name in default else [pytest.mark.thorough]) for name in names]


def random_tree(seed, shapes=SHAPES, steps=None):
    rng = np.random.default_rng(seed)
    lead = () if steps is None else (steps,)
    return {name: rng.normal(size=lead + shape).astype(np.float32) for name, shape in shapes.items()}


def scan(tx, params, grads, state=None, apply=gradx.apply_updates, **extra):
    """The final params and state, and every update, for gradients stacked along a first axis."""

    def step(carry, grad):
        params, state = carry
        updates, state = tx.update(grad, state, params, **extra)
        return (apply(params, updates), state), updates

    if state is None:
        state = tx.init(params)
    # JAX frees a jitted function's program with the function, but keeps that of an eager scan.
    steps = jax.jit(lambda carry, grads: jax.lax.scan(step, carry, grads))
    (params, state), updates = steps((params, state), grads)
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


def is_elementwise(tx):
    return all(isinstance(part.stage, gradx.Elementwise) for part in tx.pipeline.parts)


def assert_matches_optax(make, steps=50, shapes=SHAPES, **extra):
    """`make(library)` gives the same updates from both libraries, by default on leaves of 0 to 4 axes.

    In float64, so that a tight tolerance separates a different formula from different rounding.
    """
    with jax.enable_x64():
        params, grads = jax.tree.map(np.float64, (random_tree(0, shapes), random_tree(1, shapes, steps)))
        ours = scan(make(gradx), params, grads, **extra)[2]
        theirs = scan(make(optax), params, grads, apply=optax.apply_updates, **extra)[2]
    # Optax's schedules are float32 even so, and one that has fallen to a tenth of its peak is off by 1e-6 an ulp.
    assert_close(ours, theirs, rtol=1e-5, atol=1e-9)
