"""A compiled step overwrites its state in place. XLA reports that exactly, so it needs no timing."""

import jax
import jax.numpy as jnp
import pytest

import gradx

LEAF_BYTES = 4 * 512 * 512
CLIPPED = gradx.chain(gradx.clip_by_global_norm(1.0), gradx.adamw(1e-3))


@pytest.mark.parametrize(
    ("tx", "leaves_allowed"),
    [
        (gradx.sgd(0.1, 0.9, nesterov=True), 0),
        (gradx.rmsprop(0.1), 0),
        (gradx.nadam(0.1), 0),
        (gradx.adabelief(0.1), 0),
        (CLIPPED, 0),
        (gradx.lion(1e-3), 0),
        (gradx.apply_if_finite(gradx.adamw(1e-3), 3), 0),
        (gradx.MultiSteps(CLIPPED, 4), 0),
        pytest.param(gradx.lamb(1e-3), 2, marks=pytest.mark.cpu_only),
    ],
)
def test_no_parameter_sized_temporaries(tx, leaves_allowed):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return gradx.apply_updates(params, updates), state

    params = [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * 5
    compiled = (
        jax.jit(step, donate_argnums=(0, 1)).lower(params, jax.eval_shape(tx.init, params), params).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < (leaves_allowed + 0.2) * LEAF_BYTES
