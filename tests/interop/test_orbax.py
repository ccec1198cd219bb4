import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import gradx
from tests.helpers import random_tree, scan

SHAPES = {"kernel": (3, 2), "bias": (2,), "fixed": ()}
PARAMS = random_tree(0, SHAPES) | {"bias": np.ones(2, jnp.bfloat16)}
GRADS = random_tree(1, SHAPES, steps=5)
INNER = gradx.chain(
    gradx.add_noise(0.1, 0.5, 1), gradx.inject_hyperparams(gradx.adamw)(gradx.linear_schedule(0.1, 0, 9))
)
TX = gradx.frozen(gradx.MultiSteps(gradx.averaged(INNER), 2), "fixed")


def save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def restore(path, tx):
    params = jax.device_put(PARAMS)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, (params, tx.init(params)))


def train(tx, params=PARAMS, state=None):
    return scan(tx, params, GRADS, state)[:2]


@pytest.mark.thorough
def test_a_new_process_continues_bit_for_bit(tmp_path):
    halfway = train(TX)
    save(tmp_path / "half", halfway)
    command = [sys.executable, "-m", "tests.interop.test_orbax", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    chex.assert_trees_all_equal(restore(tmp_path / "whole", TX), train(TX, *halfway), strict=True)


def test_a_checkpoint_restores_exactly_when_the_stateful_stages_match(tmp_path):
    saved = train(gradx.adam(0.1))
    save(tmp_path / "adam", saved)
    same = gradx.chain(
        gradx.clip_by_global_norm(1), gradx.adamw(gradx.linear_schedule(0.1, 0, 9), mask="kernel")
    )
    chex.assert_trees_all_equal(restore(tmp_path / "adam", same), saved)
    for other in (gradx.adabelief(0.1), gradx.sgd(0.1, 0.9), gradx.chain(gradx.ema(0.5), same)):
        with pytest.raises(ValueError, match="do not match"):
            restore(tmp_path / "adam", other)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    save(folder / "whole", train(TX, *restore(folder / "half", TX)))


def test_a_state_saved_without_a_carry_for_an_optax_stage_is_restored_and_given_one(tmp_path):
    tx, params = gradx.chain(gradx.clip(9.0), optax.sgd(1e-3, momentum=0.0)), {"w": jnp.ones(2, jnp.bfloat16)}
    fresh, grads = tx.init(params), {"w": jnp.ones((250, 2), jnp.bfloat16)}
    _, saved, _ = scan(tx, params, grads, fresh._replace(carry=None))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", fresh._replace(carry=None))
    params, state, _ = scan(tx, params, grads, restored._replace(carry=fresh.carry))
    assert (params["w"].tolist(), state.count) == ([0.75, 0.75], 500)
