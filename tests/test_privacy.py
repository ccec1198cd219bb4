"""DP-SGD gives Optax's numbers, and keeps its bound and its noise where Optax does not."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy import inf, nan

import gradx
from tests.helpers import assert_close, import_nnx, random_tree, scan

SHAPES = {"first": (3, 5), "gain": (), "second": (3, 5)}
PARAMS = random_tree(0, SHAPES)


def examples(steps=None):
    return random_tree(1, {name: (6, *shape) for name, shape in SHAPES.items()}, steps)


@pytest.mark.parametrize(
    "make",
    [
        lambda lib, rate, clip, noise, _, key: lib.chain(
            lib.contrib.differentially_private_aggregate(clip, noise, key), lib.adam(rate)
        ),
        lambda lib, rate, clip, noise, decay, key: lib.contrib.dpsgd(rate, clip, noise, key, decay, True),
    ],
)
def test_fifty_steps_agree_with_optax_at_drawn_arguments(make):
    @jax.jit
    def both(*arguments):
        return [scan(make(lib, *arguments), PARAMS, examples(50))[2] for lib in (gradx, optax)]

    for seed, numbers in enumerate(np.random.default_rng(0).uniform(0, [1, 8, 2, 1], (5, 4))):
        assert_close(*both(*numbers, jax.random.key(seed)), 1e-4, 1e-5)


def test_the_aggregate_runs_eagerly_with_any_form_of_key_or_call():
    seed = 2**31 + 5
    reference = optax.contrib.differentially_private_aggregate(4.0, 1.1, seed)
    expected = jax.jit(reference.update)(examples(), reference.init(PARAMS))[0]
    for key in seed, jax.random.key(seed), jax.random.PRNGKey(seed):
        tx = gradx.differentially_private_aggregate(4.0, 1.1, key)
        assert_close(tx.update(examples(), tx.init(PARAMS))[0], expected)
    # A gradient beside the examples is not read.
    assert tx.needs == {"per_example_grads", "expected_batch_size"}
    assert_close(tx.update(PARAMS, tx.init(PARAMS), per_example_grads=examples())[0], expected)


@pytest.mark.parametrize("uniform", [True, False])
def test_layer_clipping_agrees_with_optax(uniform):
    ours, theirs = (
        jax.jit(partial(lib.per_example_layer_norm_clip, uniform=uniform)) for lib in (gradx, optax)
    )
    for limit in (0.0, 1.0, 4.0, inf):
        assert_close(ours(examples(), limit), theirs(examples(), limit))


def test_the_noise_has_its_variance_and_is_fresh_for_each_leaf_and_step():
    size = 20_000
    kinds = np.float32, np.float32, jnp.bfloat16, np.complex64
    params = [np.zeros(size, kind) for kind in kinds]
    tx = gradx.differentially_private_aggregate(2.0, 1.5, key=0)
    grads = [np.zeros((2, 4, size), kind) for kind in kinds]
    *real, both = jax.device_get(jax.jit(lambda grads: scan(tx, params, grads)[2])(grads))
    draws = np.concatenate([*real, both.real, both.imag], dtype=float) / (2.0 * 1.5 / 4)
    np.testing.assert_allclose(np.cov(draws), np.eye(10), atol=0.04)
    assert np.abs(draws.mean(1)).max() < 0.03
    assert np.abs(draws[4:6]).max() > 3.5, "noise drawn in bfloat16 never passes 2.9 deviations"


def test_without_a_key_each_run_draws_its_own(monkeypatch):
    tx = gradx.dpsgd(0.1, 1.0, 1.0)
    assert len({tuple(tx.init(PARAMS).rng_key.tolist()) for _ in range(3)}) == 3
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(ValueError, match="one secret key"):
        tx.init(PARAMS)


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 4), (np.float16, 4), (jnp.bfloat16, 6000)])
def test_no_example_moves_the_sum_by_more_than_the_limit(dtype, width, platform):
    """A bad example gives exactly what a zero would, so the result does not show that there was one."""
    others = np.random.default_rng(0).normal(size=(3, width))
    params = {"a": np.zeros(width, np.float32), "b": np.zeros((), np.float32)}

    @jax.jit
    def total(grads, limit):
        tx = gradx.differentially_private_aggregate(limit, 0.0, key=0)
        return 4 * jnp.hstack(jax.tree.leaves(tx.update(grads, tx.init(params), params)[0]))

    def moved_by(entry, limit):
        def grads(entry, companion):
            first = np.r_[entry, -entry, np.zeros(width - 2)]
            return {
                "a": np.vstack([first, others]).astype(dtype),
                "b": np.r_[companion, 1, 2, 3].astype(dtype),
            }

        return np.linalg.norm(
            np.float64(total(grads(entry, 1), limit)) - np.float64(total(grads(0, 0), limit))
        )

    largest = float(jnp.finfo(dtype).max)
    for limit in 0.5, 1e-3:
        for entry in 10, min(1e20, largest), min(1e30, largest):
            assert moved_by(entry, limit) == pytest.approx(limit, rel=1e-5)
        assert moved_by(largest, limit) <= limit * (1 + 1e-5)
        for entry in inf, nan:
            assert moved_by(entry, limit) == 0
    assert moved_by(10, 1e-25) == pytest.approx(1e-25, rel=1e-5, abs=0)


def test_the_clipping_functions_drop_and_count_bad_examples():
    grads = [np.float16([[6e4, 0], [nan, 0], [0, 0.25]]), np.float16([0, 0.25, inf])]
    assert_close(gradx.per_example_global_norm_clip(grads, 1), ([np.array([1, 0]), 0], 3))
    (first, second), counts = gradx.per_example_layer_norm_clip(grads, 2**0.5)
    assert (first.tolist(), second, counts, first.dtype) == ([1, 0.25], 0.25, [2, 1], np.float16)


def test_a_mean_gradient_is_never_taken_for_examples():
    tx, square = gradx.dpsgd(0.1, 1.0, 1.0), np.ones((3, 3), np.float32)
    with pytest.raises(ValueError, match="needs a gradient for each example"):
        tx.update(square, tx.init(square), square)
    with pytest.raises(ValueError, match="got no examples"):
        tx.update(np.ones((0, 3, 3)), tx.init(square), square)
    with pytest.raises(ValueError, match="share a first axis"):
        tx.update(random_tree(0, SHAPES), tx.init(PARAMS))


@pytest.mark.parametrize(
    "wrap",
    [
        partial(gradx.MultiSteps, every_k_schedule=2),
        partial(gradx.apply_if_finite, max_consecutive_errors=3),
        lambda tx: gradx.chain(gradx.masked(tx, "first"), gradx.sgd(0.1)),
        lambda tx: gradx.chain(tx, tx),
        lambda tx: gradx.partition({"a": tx, "b": tx}, {"first": "a", "gain": "a", "second": "b"}),
        lambda tx: gradx.chain(gradx.clip(1.0), tx),
        gradx.cautious,
        gradx.packed,
        gradx.with_norms,
    ],
)
def test_nothing_may_see_the_gradients_before_they_are_private(wrap):
    tx = wrap(gradx.dpsgd(0.1, 1.0, 1.0))
    for grads, extra in (examples(), {}), (PARAMS, {"per_example_grads": examples()}):
        with pytest.raises(TypeError, match="before they are private"):
            tx.update(grads, jax.eval_shape(tx.init, PARAMS), PARAMS, **extra)


def test_frozen_leaves_are_left_out_under_injection_and_names():
    def make(learning_rate):
        return gradx.named_chain(("private", gradx.dpsgd(learning_rate, 1.0, 1.0, key=0)))

    @jax.jit
    def updates(tx, grads):
        return tx.update(grads, tx.init(PARAMS), PARAMS)[0]

    wrapped = gradx.frozen(gradx.inject_hyperparams(make)(0.1), "first")
    found = updates(wrapped, examples() | {"first": np.full((6, 3, 5), nan, np.float32)})
    assert_close(found, updates(gradx.dpsgd(0.1, 1.0, 1.0, key=0), examples() | {"first": None}))


def test_shards_of_a_batch_may_not_share_their_noise():
    tx, mesh = (
        gradx.dpsgd(0.1, 1.0, 1.0, key=0),
        jax.sharding.AbstractMesh((2,), ("batch",), (jax.sharding.AxisType.Auto,)),
    )

    def step(grads):
        return tx.update(grads, tx.init(PARAMS), PARAMS)[0]

    with pytest.raises(ValueError, match="the same noise"):
        jax.eval_shape(jax.shard_map(step, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P()), examples())


def test_a_batch_may_be_sharded_under_jit():
    mesh = jax.sharding.AbstractMesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))
    grads = jax.ShapeDtypeStruct((6, 3), np.float32, sharding=jax.NamedSharding(mesh, jax.P("batch")))
    tx = gradx.dpsgd(0.1, 1.0, 1.0, key=0)
    assert jax.eval_shape(tx.update, grads, tx.init(np.ones(3)))[0].sharding.spec == jax.P(None)


def test_an_nnx_model_learns():
    nnx = import_nnx()
    model, x = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), random_tree(0, {"x": (256, 2)})["x"]
    optimizer = nnx.Optimizer(model, gradx.dpsgd(0.2, 1.0, 1.0, key=0), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        gradient = nnx.grad(lambda model, row: (model(row)[0] - row[0]) ** 2)
        optimizer.update(model, nnx.vmap(gradient, in_axes=(None, 0))(model, x))

    for _ in range(50):
        step(model, optimizer)
    assert_close(model.kernel[...], np.array([[1], [0]]), atol=0.02)
