import itertools
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import gradx
from tests.training.problems import DATA, PARAMS, X, Y, assert_close, assert_same, descend, loss

# The last batch is short, as a loader's is.
BATCHES = [(X[start : start + 16], Y[start : start + 16]) for start in (0, 16, 32)]


def fit(data, steps=None, params=PARAMS, **options):
    return gradx.fit(loss, params, gradx.sgd(0.1), data, steps, **options)


class Loader:
    def __iter__(self):
        return iter(BATCHES)


class SizedLoader(Loader):
    def __len__(self):
        return len(BATCHES)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("source", [lambda: BATCHES, Loader, lambda: itertools.cycle(BATCHES)])
def test_an_iterable_is_read_in_order_pass_after_pass(source, prefetch):
    run = fit(source(), 300, prefetch=prefetch)
    assert_close((run.params, run.losses), descend(PARAMS, BATCHES * 100, 0.1))


@pytest.mark.parametrize("source", [lambda: BATCHES, Loader, SizedLoader, lambda: itertools.cycle(BATCHES)])
def test_two_halves_equal_the_whole(source):
    data = source()
    first = fit(data, 4)
    assert_same(fit(data, 6, first.params, state=first.state).params, fit(BATCHES, 10).params)


def test_the_end_of_the_data():
    assert (fit(Loader()).status, fit(Loader()).step) == ("finished", 3)
    with pytest.warns(RuntimeWarning, match="after 3 of 10 steps"):
        run = fit(iter(BATCHES), 10)
    assert run.status == "out of data"
    assert_same(run.params, fit(BATCHES, 3).params)


def test_a_loader_may_reuse_its_buffers():
    def reusing():
        x, y = np.empty((16, 3), np.float32), np.empty(16, np.float32)
        for x[:], y[:] in BATCHES[:2] * 10:
            yield x, y

    assert_same(fit(reusing()).params, fit(BATCHES[:2], 20).params)


def test_batches_load_while_the_driver_is_busy():
    ahead = threading.Event()

    def batches():
        yield from BATCHES[:2]
        ahead.set()
        yield BATCHES[0]

    waits = []
    fit(batches(), 3, callback=lambda report: waits.append(ahead.wait(20)), callback_every=1)
    assert waits == [True] * 3


def test_a_loaders_exception_reaches_the_caller():
    def broken():
        yield BATCHES[0]
        raise OSError("no such shard")

    with pytest.raises(OSError, match="no such shard"):
        fit(broken(), 5)


def test_columns_as_people_hold_them():
    x, y = DATA
    expected = fit(DATA, 5).params
    for data in ([x, y], (pd.DataFrame(x), pd.Series(y)), (x.astype(">f8"), y.astype(float))):
        assert_same(fit(data, 5).params, expected)


@pytest.mark.parametrize(
    ("tx", "packs"),
    [
        (
            gradx.MultiSteps(gradx.averaged(gradx.chain(gradx.clip_by_global_norm(1), gradx.adamw(0.01))), 2),
            True,
        ),
        (gradx.apply_if_finite(gradx.adamw(0.01, weight_decay=1, mask="float32/1*"), 2), False),
        (gradx.partition({"all": gradx.adam(0.01)}, gradx.by_path({"*32*": "all"}, default="all")), False),
        (gradx.inject_hyperparams(gradx.adamw)(0.01), True),
        (gradx.inject_hyperparams(gradx.adamw)(0.01, weight_decay=1.0, mask="float32/1*"), False),
        (gradx.inject_hyperparams(gradx.lamb)(0.01), False),
    ],
)
@pytest.mark.thorough
def test_many_small_leaves_give_the_same_params_and_state_as_a_plain_loop(tx, packs):
    def make(dtype):
        return [jnp.full((index % 3,) * (index % 2 + 1), index + 1, dtype) for index in range(12)]

    params = {
        "float32": make("float32"),
        "bfloat16": make("bfloat16"),
        "large": jnp.ones(5000),
        "count": jnp.int32(3),
    }

    def bowl(params, batch):
        return sum(jnp.sum((leaf.astype(float) - batch) ** 2) for leaf in jax.tree.leaves(params))

    @jax.jit
    def step(params, state, batch):
        updates, state = tx.update(jax.grad(bowl, allow_int=True)(params, batch), state, params)
        return gradx.apply_updates(params, updates), state

    batches, expected = list(np.float32(np.arange(9))), (params, tx.init(params))
    for batch in batches:
        expected = step(*expected, batch)
    run = gradx.fit(bowl, params, tx, iter(batches))
    chex.assert_trees_all_close((run.params, run.state.opt_state), expected, rtol=1e-4, atol=1e-6)
    assert tx.pipeline.sees_only_entries() == packs
