"""A stored checkpoint of every optimizer, which each later version must restore and continue.

`python -m tests.contract.test_checkpoints` adds those of new entries. It never rewrites an old one.
"""

import json
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import gradx
from tests.catalogue import CATALOGUE
from tests.helpers import assert_close

FILE = Path(__file__).with_name("checkpoints") / "format_1.msgpack"
STORED = serialization.msgpack_restore(FILE.read_bytes()) if FILE.exists() else {}


def dense(step):
    values = np.sin(1.7 * (step + 1) * np.arange(1, 13) ** 1.5).astype(np.float32)
    return {"dense": {"kernel": values[:9].reshape(3, 3), "bias": values[9:].astype(jnp.bfloat16)}}


def train(entry, params, state, steps):
    @jax.jit
    def step(params, state, grads):
        updates, state = entry.build().update(
            grads, state, params, **entry.extra(grads, params) if entry.extra else {}
        )
        return gradx.apply_updates(params, updates), state

    for number in steps:
        params, state = step(params, state, dense(number))
    return params, state


def key_paths(state):
    return sorted(
        f"{jax.tree_util.keystr(p, simple=True, separator='/')} {jax.typeof(x)}"
        for p, x in jax.tree.leaves_with_path(state)
    )


def restored(entry):
    fresh = jax.eval_shape(lambda params: (params, entry.build().init(params)), dense(9))
    assert key_paths(fresh[1]) == STORED[entry.name]["paths"].split("\n")
    return serialization.from_state_dict(fresh, STORED[entry.name]["checkpoint"])


@pytest.mark.parametrize("entry", CATALOGUE, ids=lambda entry: entry.name)
def test_restores_and_continues(entry):
    params, _ = train(entry, *restored(entry), range(3, 6))
    assert_close(params["dense"]["kernel"], STORED[entry.name]["continued"], 1e-3, 1e-5)


@pytest.fixture(scope="module")
def pickled():
    with FILE.with_suffix(".pickle").open("rb") as file:
        return gradx.unpickle(file)


def test_the_same_checkpoints_open_from_a_pickle(pickled):
    assert len(pickled) > 100
    for entry in (entry for entry in CATALOGUE if entry.name in pickled):
        chex.assert_trees_all_equal(pickled[entry.name], restored(entry))


def test_no_state_class_moves_again(pickled):
    """A pickle names each class's module, so these are part of the format."""
    homes = {}

    def note(node):
        if hasattr(node, "_fields"):
            homes[type(node).__name__] = type(node).__module__

    jax.tree.leaves(pickled, is_leaf=note)
    assert homes == json.loads(FILE.with_name("homes.json").read_text())


if __name__ == "__main__":
    for entry in (entry for entry in CATALOGUE if entry.name not in STORED):
        halfway = train(entry, dense(9), entry.build().init(dense(9)), range(3))
        STORED[entry.name] = {
            "paths": "\n".join(key_paths(halfway[1])),
            "checkpoint": serialization.to_state_dict(halfway),
            "continued": train(entry, *halfway, range(3, 6))[0]["dense"]["kernel"],
        }
    FILE.write_bytes(serialization.msgpack_serialize(STORED))
