"""Data as people hold it."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import gradx
from tests.training.problems import DATA, PARAMS, X, Y, assert_close, assert_same, descend, loss

COLUMNS = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": Y}


def fit(loss_fn, data, steps=6, params=PARAMS):
    return gradx.fit(loss_fn, params, gradx.sgd(0.1), data, steps)


def by_name(params, batch):
    return loss(params, (jnp.stack([batch[name] for name in "abc"], axis=1), batch["y"]))


def test_a_list_of_columns_is_told_from_a_list_of_batches_by_what_the_loss_accepts():
    run = fit(
        lambda params, batch: by_name(params, dict(zip("abcy", batch, strict=True))), list(COLUMNS.values())
    )
    assert_close(run.params, descend(PARAMS, [(X, Y)] * 6, 0.1)[0])
    batches = [np.full(3, value) for value in (1.0, 2.0)]
    assert_close(fit(lambda x, batch: (x * batch).mean(), batches, None, 0.0).params, -0.3)
    lengths = [np.ones((2, width)) for width in (1, 3)]
    assert_close(fit(lambda x, batch: (x * batch).sum(), lengths, None, 0.0).params, -0.8)
    with pytest.raises(ValueError, match=r"could be columns or batches.*accepts both"):
        fit(lambda x, batch: (x * batch[0] - batch[3]).sum(), list(COLUMNS.values()), params=0.0)


def test_a_table_gives_its_columns_by_name():
    frame, expected = pd.DataFrame(COLUMNS), descend(PARAMS, [(X, Y)] * 6, 0.1)[0]
    for data in (
        frame,
        frame.astype("Float64"),
        frame.to_records(index=False),
        iter([frame] * 6),
        [frame] * 2,
    ):
        assert_close(fit(by_name, data).params, expected)
    result = gradx.sweep(by_name, lambda key: PARAMS, gradx.sgd, frame, {"learning_rate": [0.1]}, 6)
    assert_close(result.best.params, expected)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, np.ma.masked_less(Y, 0)), "at '1' has masked entries"),
        ((X, np.arange(40) + 2**31 - 5), "at '1' holds 2147483682, which does not fit in JAX's int32"),
        ((X, -np.arange(40) * 2**40), "does not fit"),
        ((X, np.full(40, 2**32, np.uint64)), "does not fit"),
        ((X, np.full(40, 1e39)), r"holds 1e\+39"),
        (pd.DataFrame(COLUMNS | {"city": "Oslo"}), "at 'city' must be an array of numbers"),
        (pd.DataFrame(X, columns=["a", "b", "a"]), "two columns named 'a'"),
    ],
)
def test_data_that_jax_would_change_is_refused(data, message, streamed):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(loss, iter([data]) if streamed else data)


def test_wide_data_that_fits_is_taken():
    assert_same(fit(loss, (DATA[0], np.ma.masked_invalid(DATA[1]))).params, fit(loss, DATA).params)
    with jax.enable_x64():
        assert fit(lambda x, batch: x * (batch[0] % 10), np.array([2**40]), 1, 0.0).params == -0.1 * 6
    with pytest.raises(ValueError, match="params at 'ids' holds"):
        fit(loss, DATA, params=PARAMS | {"ids": np.array([2**40])})
