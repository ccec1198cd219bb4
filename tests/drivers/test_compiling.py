"""What the drivers compile, and for chunks of what size."""

import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.core import xla
from gradx.drivers.tracing import constant_results, trace
from gradx.sweeps.machines import Machine
from gradx.sweeps.memory import Footprint, count_products

pytestmark = pytest.mark.cpu_only

SCRIPT = """
import sys
import jax
import numpy as np
import gradx

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
rate, steps = float(sys.argv[2]), int(sys.argv[3])
data = np.random.default_rng(steps).normal(size=(20, 3)).astype(np.float32)

def loss(w, x):
    return ((x - w) ** 2).mean()

def optimizer(rate):
    return gradx.adamw(gradx.cosine_decay_schedule(rate, steps))

gradx.fit(loss, data[0], optimizer(rate), data, steps, 4, validation=data)
gradx.sweep(loss, data[0], gradx.adamw, data, gradx.grid(learning_rate=[rate, 2 * rate]), steps, 4)
"""


def test_a_script_run_again_with_other_rates_steps_and_data_compiles_nothing(tmp_path):
    def programs_after(rate, steps):
        subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, rate, steps], check=True)
        return {path.name for path in tmp_path.glob("*-cache")}

    first = programs_after("0.1", "30")
    assert {"jit_train", "jit_advance"} <= {name.split("-")[0] for name in first}
    assert programs_after("0.03", "250") == first


def test_a_state_of_constants_needs_no_program():
    params = {"a": np.ones((2, 3), np.float32), "b": np.ones(2, np.float32)}
    for tx in (gradx.adam(0.1), gradx.adagrad(0.1, initial_accumulator_value=0.25)):
        found = constant_results(trace(tx.init, params))
        for ours, expected in zip(jax.tree.leaves(found), jax.tree.leaves(tx.init(params)), strict=True):
            np.testing.assert_array_equal(ours, expected, strict=True)
    for reads_its_input in (lambda x: x, jnp.copy, lambda x: jnp.full(3, x)):
        assert constant_results(trace(reads_its_input, np.float32(2))) is None


def test_the_users_own_level_of_optimisation_is_kept():
    with mock.patch.dict(os.environ, XLA_FLAGS=""):
        assert xla.light_optimisation(jax.devices()[0])["xla_backend_optimization_level"] == 1
    with mock.patch.dict(os.environ, XLA_FLAGS="--xla_backend_optimization_level=3"):
        assert xla.light_optimisation(jax.devices()[0]) == {"xla_cpu_prefer_vector_width": 512}


def test_xla_takes_the_options_for_a_step_with_a_loop():
    def loss(w):
        return jax.lax.scan(lambda total, _: (total + w**2 / 4, None), 0.0, length=2)[0]

    with mock.patch.dict(os.environ, XLA_FLAGS=""):
        np.testing.assert_allclose(gradx.fit(loss, np.float32(1), gradx.sgd(0.5), steps=3).params, 0.5**3)


def test_products_count_once_for_each_turn_of_a_scan():
    def recurrence(x):
        return jax.lax.scan(lambda x, _: (jax.jit(jnp.matmul)(x, x), None), x @ x, length=10)[0]

    assert count_products(jax.make_jaxpr(recurrence)(np.eye(2)).jaxpr) == 1 + 10 * (1 + 2)


def test_trials_of_one_size_share_a_chunk_only_if_their_kernels_are_many_and_so_small():
    def trials_per_chunk(products):
        footprint = Footprint(100_000, 400_000, products=products)
        return Machine.of(jax.devices()[0], 2, None, None).chunk(footprint, 64, 1, [(64, 1000)]).points

    assert trials_per_chunk(products=3) == 1
    assert trials_per_chunk(products=100) == 16
