"""Train with the optimizer's state divided among a host's devices, then sweep over all devices and hosts."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import gradx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--coordinator", help="HOST:PORT of process 0, when there are several processes")
parser.add_argument("--processes", type=int)
parser.add_argument("--process", type=int)
options = parser.parse_args()
if options.coordinator:
    jax.distributed.initialize(options.coordinator, options.processes, options.process)

x = np.random.default_rng(0).normal(size=(1024, 8)).astype(np.float32)
data = x, np.sin(x[:, :2].sum(axis=1))


def init_fn(key):
    return {"hidden": jax.random.normal(key, (8, 64)) / 3, "out": jnp.zeros(64)}


def loss_fn(params, batch):
    x, y = batch
    return jnp.mean((jnp.tanh(x @ params["hidden"]) @ params["out"] - y) ** 2)


devices = jax.local_devices()
mesh = jax.make_mesh((len(devices),), ("data",), (AxisType.Auto,), devices=devices)
tx = gradx.shard_state(gradx.adamw(0.01), mesh, "data")
run = gradx.fit(
    loss_fn, init_fn(jax.random.key(0)), tx, data, steps=500, batch_size=16 * mesh.size, mesh=mesh
)
moment = run.state.opt_state.mu["hidden"]
share = moment.addressable_shards[0].data.size / moment.size
print(f"Loss {loss_fn(run.params, data):.4f} on {mesh.size} devices, each with {share:.0%} of the state.")

space = gradx.sample(27, learning_rate=gradx.log_uniform(1e-4, 1), b1=gradx.uniform(0.5, 0.99))
result = gradx.sweep(
    loss_fn, init_fn, gradx.adamw, data, space, steps=500, batch_size=64, strategy=gradx.halving()
)
if jax.process_index() == 0:
    print(result)
