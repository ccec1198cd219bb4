"""Microbatches give Optax's numbers, and those of the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.microbatching import AccumulationType, micro_grad, micro_vmap, reshape_batch_axis
from tests.helpers import assert_close

RNG = np.random.default_rng(0)
W, X, Y = (RNG.normal(size=shape).astype(np.float32) for shape in [(3,), (12, 3), (12,)])


def loss(w, x, y):
    return jnp.mean(jnp.tanh(x @ w - y) ** 2)


def every_kind(lib, real):
    kinds = lib.AccumulationType
    largest = lib.Accumulator(jnp.zeros_like, lambda a, b, _: jnp.maximum(a, b), jnp.negative, jnp.max)
    choices = *kinds, largest

    def outputs(w, x, *, y):
        return *[{"rows": x.T * w * y[:, None], "loss": loss(w, x.T, y)}] * 4, jnp.abs(x).sum()

    mapped = lib.microbatch(outputs, 1, 4, choices, argnames="y", in_axes=(1, 0), num_real_microbatches=real)
    return mapped(W, x=jnp.asarray(X.T), y=jnp.asarray(Y))


def per_example(lib, real):
    options = {"microbatch_size": 4, "num_real_microbatches": real}
    choices = tuple(lib.AccumulationType)
    x, y = jnp.asarray(X), jnp.asarray(Y)
    return (
        lib.micro_vmap(lambda w, x: (w * x,) * 4, (None, 1), accumulator=choices, **options)(W, x.T),
        lib.micro_grad(loss, batch_argnums=(1, 2))(W, x, y),
        lib.micro_grad(
            lambda w, x, y: (loss(w, x, y), x),
            has_aux=True,
            argnums=(0, 1),
            batch_argnums=(1, 2),
            keep_batch_dim=False,
            transform_fn=lambda grads: jnp.square(grads[0]),
            metrics_fn=lambda grads: grads[1].sum(),
            **options,
        )(W, x, y),
        lib.reshape_batch_axis(x.T, 4, 1),
    )


@pytest.mark.parametrize("run", [every_kind, per_example])
def test_agrees_with_optax(run):
    both = jax.jit(lambda real: [jax.tree.leaves(run(lib.microbatching, real)) for lib in (gradx, optax)])
    for real in range(4):
        for ours, theirs in zip(*both(real), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6, strict=True)


def test_the_mean_is_the_whole_batchs_and_can_be_differentiated():
    mean = gradx.microbatch(loss, (1, 2), 3, AccumulationType.MEAN)
    assert_close(*jax.jit(lambda w: [jax.value_and_grad(f)(w, X, Y) for f in (mean, loss)])(W))
    assert gradx.microbatch(loss, 1, None) is loss


def test_narrow_sums_do_not_stall_or_overflow():
    rows = np.ones(1000, jnp.bfloat16), np.full(1000, 100, np.float16), np.ones(1000, bool)
    choices = AccumulationType.SUM, AccumulationType.MEAN, AccumulationType.SUM
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = micro_vmap(lambda *row: row, microbatch_size=1, accumulator=choices)(*rows)
    assert [(x.item(), x.dtype) for x in found] == [(1000, jnp.bfloat16), (100, np.float16), (1000, np.int32)]


def test_calls_that_optax_cannot_take():
    @jax.jit
    def run(real):
        last_axis = gradx.microbatch(lambda x: x.sum(1), 0, 4, in_axes=-1, num_real_microbatches=real)(X.T)
        after_the_batch = micro_grad(lambda w, x, scale: scale * jnp.sum(x @ w), microbatch_size=4)(
            W, X, 2.0
        )[0]
        return last_axis, after_the_batch, gradx.microbatch(lambda x: x.sum(0), 0, 4)(X[:0])

    assert_close(run(99), (X.sum(0), 2 * X.sum(0), np.zeros(3)))


def test_rows_stay_on_their_devices():
    mesh = jax.sharding.AbstractMesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.NamedSharding(mesh, jax.P("batch")))
    with jax.sharding.use_abstract_mesh(mesh):
        assert jax.eval_shape(micro_vmap(jnp.sin, microbatch_size=4), x).sharding.spec == jax.P("batch", None)
        assert jax.eval_shape(lambda x: reshape_batch_axis(x, 4), x).sharding.spec == jax.P(
            None, "batch", None
        )
        with pytest.raises(ValueError, match="multiple of the batch's 2 shards"):
            jax.eval_shape(micro_vmap(jnp.sin, microbatch_size=3), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradx.microbatch(loss, (1, 2), 5)(W, X, Y), "does not divide"),
        (lambda: gradx.microbatch(loss, (0, 1), 3)(W, X, Y), "one length"),
        (lambda: gradx.microbatch(loss, 3, 3)(W, X, Y), "Argument 3"),
        (lambda: gradx.microbatch(loss, 1, 0), "microbatch_size must be in"),
        (lambda: gradx.microbatch(loss, 1, 3, in_axes=(0, 0)), "one axis for each"),
        (lambda: gradx.microbatch(loss, (1, 2), 3, "sum")(W, X, Y), "must hold Accumulators"),
        (lambda: gradx.microbatch(loss, (1, 2), 3, num_real_microbatches=5)(W, X, Y), r"in \[0, 4\]"),
        (lambda: gradx.microbatch(jnp.argmax, 0, 3, AccumulationType.MEAN)(Y), "need floats"),
        (lambda: micro_vmap(jnp.sin, out_axes=1), "out_axes must be"),
        (lambda: micro_vmap(jnp.sin, num_real_microbatches=1), "needs a microbatch_size"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
