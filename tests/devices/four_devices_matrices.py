"""The matrix methods and quantized state on a mesh. It needs JAX_NUM_CPU_DEVICES=4."""

import numpy as np
import pytest
from jax import P

import gradx
from tests.devices.four_devices import (
    assert_same_shardings,
    both_modes,
    mesh_of,
    placed,
    stepper,
    three_steps,
)
from tests.helpers import assert_close, random_tree


@both_modes
def test_leaves_of_one_shape_keep_their_own_shardings(mode):
    shapes, specs = (
        {"a": (4, 4), "b": (4, 4), "bias": (64,)},
        {"a": P("rows"), "b": P(None, "columns"), "bias": P("rows")},
    )
    tx = gradx.chain(gradx.scale_by_shampoo(precondition_every=1), gradx.quantized(gradx.sgd(0.1, 0.9)))
    params = placed(random_tree(0, shapes), mesh_of(mode), specs)
    first = tx.init(params)
    end = stepper(tx)(params, first, params)
    assert_same_shardings(end, (params, first))
    assert not end[1].scales.trace["bias"].is_fully_replicated


@pytest.mark.parametrize("tx", [gradx.orthogonalize(), gradx.scale_by_kron()], ids=["muon", "kron"])
def test_shard_state_divides_the_matrices(tx):
    # Seven, so that the batch must be padded.
    params, grads = (random_tree(seed, dict.fromkeys("abcdefg", (32, 32))) for seed in (0, 1))
    mesh, tx = mesh_of("auto", (4, 1)), gradx.chain(tx, gradx.sgd(0.1))
    ends, flops = [], []
    for each, (start, push) in [
        (tx, (params, grads)),
        (gradx.shard_state(tx, mesh, "rows"), placed((params, grads), mesh, P())),
    ]:
        state = each.init(start)
        step = stepper(each).lower(start, state, push).compile()
        ends.append(three_steps(step, start, state, push)[0])
        flops.append(step.cost_analysis()["flops"])
    assert_close(*ends, 1e-3, 1e-4)
    np.testing.assert_array_less(flops[1], 0.4 * flops[0])
