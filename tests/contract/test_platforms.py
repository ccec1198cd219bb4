"""Every entry of the catalogue on an accelerator's code, which a CPU runs when it is forced to."""

import chex
import jax
import numpy as np
import pytest

import gradx
from gradx.core.xla import forced_platform
from tests.catalogue import CATALOGUE
from tests.contract.test_catalogue import PARAMS, loss, train
from tests.helpers import a_third_unless_thorough
from tests.interpreter import uncompiled

SINGLE = jax.tree.map(np.float32, PARAMS)

# A loop in a step keeps the host from queueing work ahead. These iterate by nature.
ITERATIVE = {"scale_by_backtracking_linesearch", "lbfgs", "lbfgs:fixed", "conjugate_gradient"}


def one_step(entry):
    tx = entry.build()

    def step(params, state):
        grads = jax.grad(loss)(params)
        return tx.update(grads, state, params, **(entry.extra(grads, params) if entry.extra else {}))

    return jax.jit(step).trace(SINGLE, jax.eval_shape(tx.init, SINGLE))


@pytest.mark.parametrize("entry", a_third_unless_thorough(CATALOGUE, 2), ids=lambda entry: entry.name)
def test_a_step_has_no_loop_on_an_accelerator_and_gives_what_a_cpu_does(entry):
    traced = one_step(entry)
    for platform in ("cuda", "tpu"):
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        assert bool(program.count("stablehlo.while")) == (entry.name in ITERATIVE), platform
        assert "callback" not in program
    if "platform_index" in str(traced.jaxpr):
        chex.assert_trees_all_close(
            *(trained_as_on(one, entry) for one in ("gpu", "cpu")), atol=tolerance(traced)
        )


def trained_as_on(platform, entry):
    with forced_platform(platform):
        return uncompiled(lambda params: train(entry, entry.arguments, params))(SINGLE)


def tolerance(traced):
    return 2e-3 if "f16[" in str(traced.jaxpr) else 1e-5


def test_forcing_a_platform_leaves_only_its_code(platform):
    program = str(jax.make_jaxpr(gradx.global_norm)(SINGLE))
    assert "platform_index" not in program and ("while" in program) == (platform == "cpu")
