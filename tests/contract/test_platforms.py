"""Every entry of the catalogue on an accelerator's code, which a CPU runs when it is forced to."""

import chex
import jax
import numpy as np

import gradx
from gradx.core.xla import forced_platform
from tests.catalogue import BY_NAME
from tests.contract.test_catalogue import PARAMS, default_entries, loss, train

SINGLE = jax.tree.map(np.float32, PARAMS)

# A loop in a step keeps the host from queueing work ahead. These iterate by nature.
ITERATIVE = {"scale_by_backtracking_linesearch", "lbfgs", "lbfgs:fixed", "conjugate_gradient"}


def one_step(entry):
    tx = entry.build()

    def step(params, state):
        grads = jax.grad(loss)(params)
        return tx.update(grads, state, params, **(entry.extra(grads, params) if entry.extra else {}))

    return jax.jit(step).trace(SINGLE, jax.eval_shape(tx.init, SINGLE))


@default_entries
def test_a_step_has_no_loop_on_an_accelerator_and_gives_what_a_cpu_does(name):
    entry = BY_NAME[name]
    traced = one_step(entry)
    program = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert ("stablehlo.while" in program) == (name in ITERATIVE)
    assert "callback" not in program
    operations = str(traced.jaxpr)
    if "platform_index" in operations:
        tolerance = 2e-3 if "f16[" in operations else 1e-5
        chex.assert_trees_all_close(trained_as_on("gpu", entry), trained_as_on("cpu", entry), atol=tolerance)


def trained_as_on(platform, entry):
    with forced_platform(platform):
        return jax.jit(lambda params: train(entry, entry.arguments, params))(SINGLE)


def test_forcing_a_platform_leaves_only_its_code(platform):
    program = str(jax.make_jaxpr(gradx.global_norm)(SINGLE))
    assert "platform_index" not in program and ("while" in program) == (platform == "cpu")
