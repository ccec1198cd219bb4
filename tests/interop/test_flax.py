import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState

import gradx
from tests.helpers import ADAM_TOLERANCE, assert_close, import_nnx

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
KERNEL_AXES = ("rows", "columns")


def recipe(lib, mask):
    inner = lib.chain(
        lib.clip_by_global_norm(1.0), lib.adamw(lib.linear_schedule(0.1, 0, 9), weight_decay=0.5, mask=mask)
    )
    return lib.MultiSteps(lib.chain(lib.add_noise(0.01, 0.5, jax.random.key(1)), inner), 2)


def is_matrix(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def test_train_state_trains_as_with_optax_and_serialises():
    model, traces = nn.Dense(3), []

    @jax.jit
    def step(state):
        traces.append(None)
        return state.apply_gradients(grads=jax.grad(lambda p: jnp.sum(model.apply(p, X) ** 2))(state.params))

    def train(tx):
        state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=tx)
        for _ in range(4):
            state = step(state)
        return state

    ours = train(recipe(gradx, "*/kernel"))
    compiled = len(traces)
    again = train(recipe(gradx, "*/kernel"))
    assert len(traces) == compiled, "an equal optimizer must not compile again"
    assert_close(ours.params, train(recipe(optax, is_matrix)).params, atol=ADAM_TOLERANCE)
    restored = serialization.from_bytes(again, serialization.to_bytes(ours))
    assert_close(step(restored).opt_state, step(ours).opt_state, 0, 0)


def test_linen_boxes_survive_and_factored_slots_keep_their_axes():
    model = nn.Dense(6, kernel_init=nn.with_partitioning(nn.initializers.ones, KERNEL_AXES))
    params = model.init(jax.random.key(0), X)["params"]
    tx = gradx.frozen(gradx.chain(gradx.scale_by_sm3(), gradx.adafactor(0.1, 2, momentum=0.5)), "bias")
    updates, state = jax.jit(tx.update)(params, tx.init(params), params)
    names = {slot: getattr(state, slot)["kernel"].names for slot in ("ema", "v_row", "v_col")}
    assert names == {"ema": KERNEL_AXES, "v_row": ("rows",), "v_col": ("columns",)}
    assert gradx.apply_updates(params, updates)["kernel"].names == KERNEL_AXES


def train_nnx(tx, **options):
    nnx = import_nnx()
    model = nnx.Linear(4, 3, rngs=nnx.Rngs(0), **options)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(model(X) ** 2))(model))

    for _ in range(4):
        step(model, optimizer)
    return model, optimizer


@pytest.mark.parametrize("mask", ["kernel", is_matrix])
def test_nnx_trains_as_with_optax(mask):
    nnx = import_nnx()
    ours, theirs = (nnx.state(train_nnx(tx)[0]) for tx in (recipe(gradx, mask), recipe(optax, is_matrix)))
    assert_close(ours, theirs, atol=ADAM_TOLERANCE)


def test_nnx_with_groups_injection_and_16_bit_params():
    nnx = import_nnx()
    groups = {
        "train": gradx.inject_hyperparams(gradx.sgd)(jnp.float32(0.01), 0.9),
        "hold": gradx.set_to_zero(),
    }
    tx = gradx.averaged(gradx.partition(groups, gradx.by_path({"kernel": "train"}, "hold")))
    model, optimizer = train_nnx(tx, param_dtype=jnp.bfloat16)
    assert not model.bias[...].any()
    assert gradx.tree.get(optimizer.opt_state, "count")[...] == 4
    assert gradx.hyperparams(tx, optimizer.opt_state)["learning_rate"] == pytest.approx(0.01)
    averaged = gradx.eval_params(tx, optimizer.opt_state, nnx.state(model, nnx.Param))
    assert not np.array_equal(averaged["kernel"][...], model.kernel[...])
    nnx.update(model, averaged)


def test_nnx_factored_slots_keep_their_axes():
    nnx = import_nnx()
    params = nnx.State(
        {"kernel": nnx.Param(jnp.ones((4, 6)), out_sharding=KERNEL_AXES, eager_sharding=False)}
    )
    assert gradx.adafactor(0.1, 2).init(params).v_col["kernel"].out_sharding == ("columns",)
