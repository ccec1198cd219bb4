"""Under DP-SGD the drivers take a gradient for each example, draw Poisson samples, and never reuse secret noise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.drivers.test_models import nnx_loss, nnx_model
from tests.helpers import import_nnx
from tests.training.problems import DATA, PARAMS, X, assert_close, assert_same, fit, loss


def test_fit_equals_a_loop_over_optax():
    tx, params = optax.contrib.dpsgd(0.1, 1.0, 0.5, key=3), PARAMS
    state, each = tx.init(params), jax.jit(jax.vmap(jax.grad(loss), (None, 0)))
    for _ in range(5):
        updates, state = tx.update(each(params, DATA), state)
        params = optax.apply_updates(params, updates)
    run = gradx.fit(loss, PARAMS, gradx.dpsgd(0.1, 1.0, 0.5, key=3), DATA, 5)
    assert_close((run.params, run.losses[0]), (params, loss(PARAMS, DATA)))


def test_each_example_and_step_has_its_own_dropout_mask():
    nnx = import_nnx()

    def kept(model, batch):
        return jnp.sum(model[0](model[1] * batch[0]))

    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), jnp.zeros(50)
    one, two = (
        gradx.fit(kept, model, gradx.dpsgd(1.0, 99.0, 0.0), np.ones((400, 50)), n).params[1] for n in (1, 2)
    )
    assert abs(one + 1).max() < 0.3 and not np.allclose(two, 2 * one)


def test_what_would_leak_is_refused():
    private = gradx.dpsgd(0.1, 1.0, 1.0)
    with pytest.raises(ValueError, match="no stage may read the loss"):
        fit(gradx.chain(private, gradx.reduce_on_plateau()))
    with pytest.raises(ValueError, match="statistics or a model_state"):
        gradx.fit(nnx_loss, nnx_model(), private, DATA, 1)


# A run on this loss has gradients of zero, so its params are its noise.
NOISY = gradx.dpsgd(1.0, 1.0, 1.0)
ROWS = np.zeros((16, 1), np.float32)


def flat(w, batch):
    return 0 * jnp.sum(w * batch.sum())


def noise_of(tx=NOISY, start=0.0, **options):
    return gradx.fit(flat, jnp.zeros(32) + start, tx, ROWS, 2, 4, **options)


def swept_noise(**fixed):
    space = gradx.grid(learning_rate=[1.0, 1.0], l2_norm_clip=1.0, noise_multiplier=1.0, **fixed)
    result = gradx.sweep(flat, jnp.zeros(32), gradx.dpsgd, ROWS, space, 2, 4, evaluate=scores, seeds=2)
    assert result.sampling_rate.tolist() == [0.25, 0.25]
    return result, result.metrics["w"].reshape(4, 32)


def scores(w):
    return {"w": w, "size": w @ w}


def require_independent(noises):
    """Unrelated vectors of 32 entries have a correlation within 0.9 but once in 10^11 times."""
    correlations = np.corrcoef(np.array(noises))
    assert abs(correlations - np.eye(len(noises))).max() < 0.9


def test_secret_noise_is_never_used_twice():
    first = noise_of()
    continued = [noise_of(state=first.state).params for _ in range(2)]
    compiled = jax.jit(lambda: noise_of().params)
    from_one_state = jax.jit(lambda state: noise_of(state=state).params)
    by_start = jax.vmap(lambda start: noise_of(start=start).params)(jnp.zeros(2))
    by_rate = jax.jit(jax.vmap(lambda rate: noise_of(gradx.dpsgd(rate, 1.0, 1.0)).params))(jnp.ones(2))
    (result, trials), (_, more_trials) = swept_noise(), swept_noise()
    require_independent(
        [
            *(first.params, noise_of().params, *continued, compiled(), compiled()),
            *(from_one_state(first.state), from_one_state(first.state), *by_start, *by_rate),
            *(*trials, *more_trials, result.run(0).params),
        ]
    )


def test_with_a_key_runs_repeat_and_trials_still_differ():
    tx = gradx.dpsgd(1.0, 1.0, 1.0, key=7)
    assert_close(noise_of(tx).params, jax.jit(lambda: noise_of(tx).params)())
    lanes = jax.vmap(lambda key: noise_of(tx, key=key).params)(jax.random.split(jax.random.key(1), 2))
    (result, trials), (_, again) = swept_noise(key=7), swept_noise(key=7)
    assert_same(trials, again)
    assert_close(result.run(1, seed=1).params, trials[3])
    require_independent([noise_of(tx).params, *lanes, *trials])


def in_each_driver(loss, params, data, steps, batch_size):
    """The params after DP-SGD without noise, and at a rate of 1."""

    def optimizer(rate):
        return gradx.dpsgd(rate, 1.0, 0.0, key=5)

    def train(rate):
        return gradx.fit(loss, params, optimizer(rate), data, steps, batch_size).params

    result = gradx.sweep(loss, params, optimizer, data, {"rate": [1.0]}, steps, batch_size, evaluate=jnp.sum)
    return [train(1.0), jax.jit(train)(1.0), jax.vmap(train)(jnp.ones(2))[1], result.best.params]


def test_each_row_joins_a_batch_at_most_once_and_by_its_own_coin():
    def pull(w, batch, step):
        return -jnp.sum(w[step] * batch)

    steps, size = 60, 64
    run = gradx.fit(
        pull, jnp.zeros((steps, 100)), gradx.dpsgd(1.0, 1.0, 0.0), np.eye(100), steps, size, has_step=True
    )
    counts = np.round(run.params * size, 3)
    assert set(np.unique(counts)) == {0, 1}
    assert run.sampling_rate == 0.64 and "sampling rate 0.64" in repr(run)
    # Sizes are binomial, with a deviation of 4.8. These bounds are over six of their own deviations wide.
    assert abs(counts.sum(axis=1).mean() - size) < 4 and 2 < counts.sum(axis=1).std() < 8
    for params in in_each_driver(lambda w, batch: -jnp.sum(w * batch), jnp.zeros(100), np.eye(100), 1, 99):
        assert set(np.unique(np.round(params * 99, 3))) <= {0, 1} and params.sum() > 0.8


def test_a_row_of_nans_adds_zero_and_stops_nothing():
    def linear(w, batch):
        return jnp.sum(w * batch)

    holed, zeroed = (np.where(np.arange(40)[:, None] == 3, value, X) for value in (np.nan, 0.0))
    assert_close(*(in_each_driver(linear, jnp.zeros(3), rows, 4, 30) for rows in (holed, zeroed)))


def test_the_loss_chooses_no_winner_stop_or_snapshot(tmp_path):
    noise_of(checkpoint_dir=tmp_path, checkpoint_every=1)
    with pytest.raises(gradx.CheckpointError, match="no 'best' snapshot"):
        gradx.load(tmp_path, which="best")
    with pytest.raises(ValueError, match="must not choose the winner"):
        gradx.sweep(loss, PARAMS, lambda rate: gradx.dpsgd(rate, 1.0, 1.0), DATA, {"rate": [0.1, 1.0]}, 5)
    run = gradx.fit(lambda w, batch: jnp.nan * w, 0.0, NOISY, ROWS, 5)
    assert (run.status, run.diagnosis) == ("finished", None) and run.params != 0


def test_stacked_nnx_layers_with_dropout_and_a_constant_table_train():
    nnx = import_nnx()

    class Net(nnx.Module):
        def __init__(self, rngs):
            make = nnx.vmap(
                lambda rngs: nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
            )
            self.layers, self.table = make(rngs.fork(split=2)), jnp.arange(3.0)

        def __call__(self, x):
            through = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return through(x, self.layers) @ self.table

    run = gradx.fit(nnx_loss, Net(nnx.Rngs(0)), gradx.dpsgd(0.1, 1.0, 0.1, key=0), DATA, 40, 16)
    assert run.losses[-10:].mean() < run.losses[:5].mean() / 2
    assert_same(run.params.table, np.arange(3.0))
