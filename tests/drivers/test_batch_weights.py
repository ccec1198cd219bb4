"""A mean over batches counts each by its rows, or by `batch_weight`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.training.problems import DATA, PARAMS, VALIDATION, assert_close, loss

_generator = np.random.default_rng(0)
VALUES = _generator.normal(size=(12, 5)).astype(np.float32) + np.arange(12, dtype=np.float32)[:, None]
MASK = (np.arange(5) < np.array([5, 5, 5, 4, 0, 0, 0, 0, 1, 2, 1, 1])[:, None]).astype(np.float32)
TOKENS, MEAN = (VALUES, MASK), VALUES[MASK > 0].mean()
BATCHES = [(VALUES[start : start + 4], MASK[start : start + 4]) for start in (0, 4, 8)]


def masked(w, batch):
    """It is 0 / 0 on the second batch, which is all padding."""
    return jnp.sum(batch[1] * (w - batch[0]) ** 2) / 2 / jnp.sum(batch[1])


def tokens(batch):
    return batch[1].sum()


def test_accumulated_batches_count_by_their_rows():
    tx, batches = gradx.MultiSteps(gradx.sgd(1.0), 2), [np.zeros(7, np.float32), np.full(1, 8, np.float32)]
    assert_close(gradx.fit(lambda w, x: jnp.mean((w - x) ** 2) / 2, 0.0, tx, iter(batches)).params, 1.0)


def test_accumulation_gives_the_mean_over_tokens_in_every_driver():
    def optimizer(rate):
        return gradx.MultiSteps(gradx.sgd(rate), 3)

    def on_arrays(rate):
        return gradx.fit(masked, 0.0, optimizer(rate), TOKENS, 3, 4, batch_weight=tokens).params

    on_batches = gradx.fit(masked, 0.0, optimizer(1.0), BATCHES, batch_weight=tokens).params
    swept = gradx.sweep(masked, 0.0, optimizer, TOKENS, {"rate": [1.0]}, 3, 4, batch_weight=tokens)
    assert_close([on_batches, on_arrays(1.0), jax.jit(on_arrays)(1.0), swept.best.params], [MEAN] * 4)


@pytest.mark.parametrize("validation", [TOKENS, BATCHES], ids=["arrays", "batches"])
def test_validation_and_reports_are_means_over_tokens(validation):
    reports = []
    options = {"validation": validation, "batch_weight": tokens, "callback": reports.append}
    run = gradx.fit(masked, 1.0, gradx.sgd(0.0), BATCHES, **options)
    assert_close([run.evaluations[-1], reports[-1].loss], [masked(1.0, TOKENS)] * 2)


def test_folds_count_by_their_weights():
    data = VALUES, np.maximum(MASK, np.arange(5) == 0)
    result = gradx.sweep(
        masked, 1.0, gradx.sgd, data, {"learning_rate": [0.0]}, 1, folds=3, batch_weight=tokens
    )
    assert_close(
        [result.best.score, result.mean_scores[0], result.intervals()[0].mean()], [masked(1.0, data)] * 3
    )
    assert abs(result.scores.mean() - result.best.score) > 0.01


def test_all_trials_are_validated_on_the_same_batches():
    def root_mean_square(params, batch):
        return jnp.sqrt(loss(params, batch))

    space = gradx.grid(learning_rate=0.0, batch_size=[2, 16])
    result = gradx.sweep(root_mean_square, PARAMS, gradx.sgd, DATA, space, 1, validation=VALIDATION)
    assert_close(result.scores.ravel(), np.full(2, root_mean_square(PARAMS, VALIDATION)))


def test_an_open_cycle_is_refused_or_reported():
    with pytest.raises(ValueError, match="needs 4 batches"):
        gradx.fit(loss, PARAMS, gradx.MultiSteps(gradx.sgd(0.1), 4), DATA, 3, 8)
    for lib in (gradx, optax):
        with pytest.warns(RuntimeWarning, match="last 2 batches"):
            run = gradx.fit(loss, PARAMS, lib.MultiSteps(lib.sgd(0.1), 4), DATA, 6, 8)
        assert (
            gradx.fit(loss, run.params, lib.MultiSteps(lib.sgd(0.1), 4), DATA, 2, 8, state=run.state).step
            == 8
        )


def test_the_weights_are_never_dropped_in_silence():
    with pytest.raises(TypeError, match=r"Use gradx\.MultiSteps"):
        gradx.fit(masked, 0.0, optax.MultiSteps(optax.sgd(1.0), 3), BATCHES, batch_weight=tokens)
