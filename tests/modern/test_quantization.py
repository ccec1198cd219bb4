import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.modern.quantization import decode, encode
from tests.modern.running import at, noise, noise_like, run


def round_trip(values, seed=0, dtype=jnp.int8):
    return np.asarray(decode(*encode(np.asarray(values, np.float32), np.uint32(seed), dtype)))


@pytest.mark.parametrize(("dtype", "top"), [(jnp.int8, 127), (jnp.int16, 32767)])
def test_the_error_is_at_most_one_code_at_any_scale(dtype, top):
    for size in (1e-25, 1e-9, 1, 1e5, 3e37):  # float16 scales would fail at all but 1.
        for values, codes in [(noise(32) * size, top), (np.abs(noise(32)) * size, 2 * top + 1)]:
            roots = [np.sign(x) * np.sqrt(np.abs(x)) for x in (round_trip(values, dtype=dtype), values)]
            assert np.abs(roots[0] - roots[1]).max() <= 1.01 * np.abs(roots[1]).max() / codes


def test_rounding_has_no_bias():
    values = np.geomspace(1e-4, 1, 32) * np.sign(noise(32))
    across_entries = round_trip(np.tile(values, (4000, 1))).mean(0, np.float64)
    over_time = jax.vmap(lambda seed: decode(*encode(jnp.asarray(values), seed, jnp.int8)))(
        np.arange(4000, dtype=np.uint32)
    )
    np.testing.assert_allclose(
        [across_entries, np.mean(np.asarray(over_time), 0, np.float64)], [values] * 2, rtol=0.05
    )


def test_a_tiny_second_moment_does_not_become_zero():
    grads = np.zeros((40, 32), np.float32)
    grads[:, 0], grads[0, 1:] = 1, np.geomspace(1e-6, 1e-1, 31)
    params, _ = run(gradx.quantized(gradx.adam(1)), grads[0] * 0, grads)
    assert np.abs(np.diff(params, axis=0)).max() < 1.2  # Divided by eps alone, it is in the hundreds.


def test_a_slow_decay_moves_while_the_scale_holds_still():
    grads = np.zeros((1001, 8, 32), np.float32)
    grads[0], grads[:, :, 0] = 100 / 255, 1
    tx = gradx.quantized(gradx.ema(lambda count: jnp.where(count, 0.999, 0), debias=False))
    slots = at(-1, run(tx, grads[0], grads)[1])["quantized_ema"]
    np.testing.assert_allclose(
        decode(slots.codes.ema, slots.scales.ema)[:, 1:].mean(), 100 / 255 * 0.999**1000, rtol=0.03
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_bad_entry_spares_its_block(bad):
    np.testing.assert_array_equal(round_trip([bad, *noise(31)]), round_trip([0, *noise(31)]))


@pytest.mark.parametrize(
    "tx",
    [
        gradx.adamw(0.1),
        gradx.adagrad(0.1),
        gradx.adan(0.1),
        gradx.MultiSteps(gradx.schedule_free_adamw(0.1), 2),
    ],
    ids=["adamw", "adagrad", "adan", "wrapped"],
)
def test_any_rule_stays_near_float32(tx):
    start = noise(5, 13)
    ends = [run(x, start, noise_like(start, 100) + 0.3)[0][-1] for x in (gradx.quantized(tx), tx)]
    assert 0 < np.linalg.norm(ends[0] - ends[1]) < 0.02 * np.linalg.norm(ends[1] - start)


@pytest.mark.parametrize("shape", [(256, 512), (301, 403)])
def test_adamw_takes_2_3_bytes_and_makes_no_float32_copy(shape):
    tx, params = gradx.quantized(gradx.adamw(0.1)), jax.ShapeDtypeStruct(shape, jnp.float32)
    state = jax.eval_shape(lambda: tx.init(jnp.zeros(shape)))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) < 2.3 * params.size

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return gradx.apply_updates(params, updates), state

    memory = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 3 * params.size


def test_hyperparameters_keep_their_names():
    tx = gradx.quantized(gradx.adamw(0.1))
    assert gradx.replace(tx, b1=0.5) == gradx.quantized(gradx.adamw(0.1, b1=0.5))
    assert gradx.quantized(tx, 16) == gradx.quantized(gradx.adamw(0.1), 16)


def test_a_frozen_leaf_has_no_state():
    params = {"a": noise(3), "b": noise(3)}
    state = jax.eval_shape(gradx.quantized(gradx.frozen(gradx.adam(0.1), "b")).init, params)
    assert state.codes.mu["b"] is None
    chex.assert_type(state.codes.mu["a"], jnp.int8)


@pytest.mark.parametrize(
    ("tx", "bits", "message"),
    [(gradx.sgd(1), 8, "no elementwise rule"), (optax.adam(1), 8, "Optax"), (gradx.adam(1), 4, "8, 16")],
)
def test_it_refuses_what_would_save_nothing(tx, bits, message):
    with pytest.raises(ValueError, match=message):
        gradx.quantized(tx, bits)
