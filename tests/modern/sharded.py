"""Checks on two CPU devices, which must be asked for before JAX starts."""

import chex
import jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradx
from tests.modern.running import noise

jax.config.update("jax_num_cpu_devices", 2)

PARAMS = {"a": noise(4, 4), "b": noise(4, 4, seed=1), "bias": noise(64)}
SPECS = {"a": P("x", None), "b": P(None, "x"), "bias": P("x")}
# One chain, so that each kind of mesh compiles once.
TX = gradx.chain(
    gradx.scale_by_shampoo(precondition_every=1),
    gradx.scale_by_kron(),
    gradx.scale_by_neuron_rms(),
    gradx.orthogonalize(ns_steps=1),
    gradx.masked(gradx.scale_by_soap(), "a"),
    gradx.quantized(gradx.sgd(0.1, 0.9)),
)


def step(params):
    state = jax.jit(TX.init)(params) if params is PARAMS else TX.init(params)
    updates, new = jax.jit(TX.update)(params, state, params)
    return updates, state, new


expected = step(PARAMS)[0]
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("x",), (kind,))
    params = {name: jax.device_put(PARAMS[name], NamedSharding(mesh, SPECS[name])) for name in PARAMS}
    updates, first, new = step(params)
    chex.assert_trees_all_close(jax.device_get(updates), expected, atol=1e-3)
    for state in (first, new):
        for name, slot in [
            ("b", state["scale_by_shampoo"].mu),
            ("bias", state["quantized_trace"].codes.trace),
        ]:
            assert slot[name].sharding.is_equivalent_to(params[name].sharding, slot[name].ndim), (kind, name)
    assert not new["quantized_trace"].scales.trace["bias"].sharding.is_fully_replicated, kind
