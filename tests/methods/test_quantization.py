from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.conventions import keras, pytorch, textbook
from gradx.optimizers.muon import muon_momentum
from gradx.wrappers.codes import Plan, decode, decode_slots, encode, encode_slots
from tests.helpers import scan, thorough_except
from tests.methods.running import at, noise, noise_like, run


def round_trip(values, seed=0, dtype=jnp.int8):
    values = np.asarray(values, np.float32)
    return np.asarray(decode(*encode(values, values, np.uint32(seed), dtype)))


@pytest.mark.parametrize(("dtype", "top"), [(jnp.int8, 127), (jnp.int16, 32767)])
def test_the_error_is_at_most_one_code_at_any_scale(dtype, top):
    for size in (1e-25, 1e-9, 1, 1e5, 3e37):  # float16 scales would fail at all but 1.
        for values, codes in [(noise(32) * size, top), (np.abs(noise(32)) * size, 2 * top + 1)]:
            roots = [np.sign(x) * np.sqrt(np.abs(x)) for x in (round_trip(values, dtype=dtype), values)]
            assert np.abs(roots[0] - roots[1]).max() <= 1.01 * np.abs(roots[1]).max() / codes


def test_rounding_has_no_bias():
    values = np.geomspace(1e-4, 1, 32) * np.sign(noise(32))
    across_entries = round_trip(np.tile(values, (4000, 1))).mean(0, np.float64)
    over_time = jax.vmap(lambda seed: decode(*encode(values, values, seed, jnp.int8)))(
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


@jax.jit
def moments_after_a_round_trip(mu, nu):
    plan, seeds = Plan(("nu",), "mu"), {"mu": np.uint32(1), "nu": np.uint32(2)}
    slots = {"mu": mu, "nu": nu}
    return decode_slots(*encode_slots(slots, slots, seeds, plan, jnp.int8), plan)


@pytest.mark.parametrize(("octaves", "error"), [(0, 0.004), (3, 0.02), (19, 0.04), (46, 0.05)])
def test_every_divisor_keeps_its_digits_without_bias(octaves, error):
    sizes = np.array([1e-22, 1e-9, 1, 1e12, 1e38])[:, None, None]
    nu = np.tile(sizes * np.geomspace(2.0**-octaves, 1, 32), (1, 400, 1)).astype(np.float32)
    found = moments_after_a_round_trip(np.sqrt(nu) * np.linspace(-1, 1, 32, dtype=np.float32), nu)
    shares, quotients = np.asarray(found["nu"]) / nu, np.asarray(found["mu"]) / np.sqrt(nu)
    assert np.abs(shares - 1).max() < error and np.abs(shares.mean(1) - 1).max() < error / 6
    np.testing.assert_allclose(quotients.mean(1), np.tile(np.linspace(-1, 1, 32), (5, 1)), atol=0.005)


def test_zeros_stay_zero_and_bad_moments_spare_their_block():
    mu, nu = np.ones((2, 5, 400, 32), np.float32)
    mu[..., 0], nu[..., 0] = [[0], [1], [np.nan], [np.inf], [0]], [[0], [np.nan], [np.inf], [1], [1e-37]]
    found = jax.tree.map(np.asarray, moments_after_a_round_trip(mu, nu))
    assert not found["mu"][..., 0].any() and not found["nu"][:3, :, 0].any()
    np.testing.assert_allclose([found["mu"][..., 1:], found["nu"][..., 1:]], 1, atol=0.06)


def trials(steps=3000, entries=128):
    """Noisy, steady, constant and rare gradients, at four spreads of size. Each of the 16 rows has its blocks."""
    random = np.random.RandomState(0)
    normal, draws = random.standard_normal(entries), random.standard_normal((steps, entries))
    sizes = [np.ones(entries), np.exp(normal), np.exp(2 * normal), 10 ** random.uniform(-6, 0, entries)]
    kinds = [0.3 + draws, 1 + 0.01 * draws, 1 + 0 * draws, (1 + draws) * (random.rand(steps, entries) < 0.05)]
    signs = random.choice([-1, 1], entries)
    return np.stack([kind * size * signs for kind in kinds for size in sizes], 1).astype(np.float32)


TRIALS = trials()
# The bits, and the most drift.
ACCEPTED = {
    "adamw": (gradx.adamw(1e-3), 8, 0.05),
    "nadam": (gradx.nadam(1), 8, 0.05),
    "adamax": (gradx.adamax(1), 8, 0.05),
    "radam": (gradx.radam(1), 8, 0.05),
    "yogi": (gradx.yogi(1), 8, 0.05),
    "adam_atan2": (gradx.adam_atan2(1), 8, 0.05),
    "textbook adam": (textbook.adam(1), 8, 0.05),
    "keras adam": (keras.adam(1), 8, 0.05),
    "keras nadam": (keras.nadam(1), 8, 0.05),
    "pytorch adam": (pytorch.adam(1), 8, 0.05),
    "pytorch nadam": (pytorch.nadam(1), 8, 0.05),
    "adopt": (gradx.adopt(1), 8, 0.1),
    "adan": (gradx.adan(1), 8, 0.1),
    "adagrad": (gradx.adagrad(1), 8, 0.1),
    "textbook adagrad": (textbook.adagrad(1), 8, 0.1),
    "pytorch adagrad": (pytorch.adagrad(1), 8, 0.1),
    "rmsprop": (gradx.rmsprop(1, momentum=0.9), 8, 0.05),
    "textbook rmsprop": (textbook.rmsprop(1), 8, 0.1),
    "pytorch rmsprop": (pytorch.rmsprop(1), 8, 0.1),
    "rprop": (gradx.rprop(1), 8, 0.05),
    "pytorch sgd": (pytorch.sgd(1, 0.9), 8, 0.02),
    "keras sgd": (keras.sgd(1, 0.9), 8, 0.02),
    "textbook nesterov": (textbook.nesterov(1), 8, 0.02),
    "muon's momentum": (muon_momentum(0.95), 8, 0.02),
    "ema": (gradx.ema(0.9), 8, 0.02),
    "optimistic": (gradx.scale_by_optimistic_gradient(), 8, 0.02),
    "apply_every": (gradx.apply_every(4), 8, 0.02),
    "adadelta": (gradx.adadelta(1), 16, 0.02),
    "pytorch adadelta": (pytorch.adadelta(1), 16, 0.02),
    "adabelief": (gradx.adabelief(1), 16, 0.02),
    "ademamix": (gradx.ademamix(1), 16, 0.02),
    "amsgrad": (gradx.amsgrad(1), 16, 0.02),
    "pytorch amsgrad": (pytorch.adam(1, amsgrad=True), 16, 0.02),
    "lion": (gradx.lion(1), 16, 0.02),
}
SLOW_TO_FORGET = "adamw", "yogi", "adopt", "textbook adagrad", "adadelta", "adabelief", "ademamix", "amsgrad"


def against_float32(tx, quantized, grads):
    """For each row, the ratio of the longest steps in its worst block, and the drift after each 300 steps."""

    def steps(tx, grads):
        zeros = jnp.zeros_like(grads[0])
        return jax.lax.scan(lambda state, g: tx.update(g, state, zeros)[::-1], tx.init(zeros), grads)[1]

    both = np.stack(jax.jit(lambda grads: [steps(x, grads) for x in (quantized, tx)])(grads))
    longest = np.abs(both).max(1).reshape(2, both.shape[2], -1, min(32, both.shape[3])).max(-1)
    ours, exact = both.reshape(2, -1, 300, *both.shape[2:]).sum(2).cumsum(1, np.float64)
    return (longest[0] / longest[1]).max(-1), np.linalg.norm(ours - exact, axis=-1) / np.linalg.norm(
        exact, axis=-1
    )


@pytest.mark.parametrize("name", thorough_except(["adamw", "adagrad", "rmsprop", "ema", "lion"], ACCEPTED))
def test_what_is_accepted_stays_near_float32(name):
    tx, bits, most = ACCEPTED[name]
    grads = TRIALS if name in SLOW_TO_FORGET else TRIALS[:600]
    longest, drift = against_float32(tx, gradx.quantized(tx, bits), grads)
    assert longest.max() < 2 and drift.max() < most
    if bits == 16:
        with pytest.raises(ValueError, match=r"in 8 bits\. Pass bits=16"):
            gradx.quantized(tx)


def test_every_rule_that_is_accepted_is_held_to_those_bounds():
    def below(base):
        return {kind for child in base.__subclasses__() for kind in (child, *below(child))}

    held = {type(stage) for tx, *_ in ACCEPTED.values() for stage in tx.pipeline.descendants()}
    others = {
        kind.__name__
        for kind in below(gradx.Elementwise) - held
        if kind.__module__.startswith("gradx.") and kind.init_slots is not gradx.Elementwise.init_slots
    }
    bases = {
        "Moments",
        "AdamArguments",
        "RawMaximum",
        "WarmingNadam",
        "_PairedBetas",
        "_ByParts",
        "_DecayingRss",
    }
    refused = {
        "scale_by_stddev",
        "stddev_from_zero",
        "_centered_rmsprop",
        "scale_by_acprop",
        "scale_by_cocob",
    }
    assert others <= bases | refused | {"scale_by_madgrad", "scale_by_simplified_ademamix"}


def test_the_smallest_entries_move_as_far_as_in_float32():
    sizes = np.exp(noise(4096, seed=3))
    grads, tx = (0.3 + noise(300, 4096)) * sizes, gradx.adamw(1e-3)
    ours, exact = (np.asarray(run(x, 0 * sizes, grads)[0][-1]) for x in (gradx.quantized(tx), tx))
    smallest = np.argsort(sizes)[:400]
    assert np.linalg.norm(ours - exact) < 0.025 * np.linalg.norm(exact)
    np.testing.assert_allclose(ours[smallest].sum(), exact[smallest].sum(), rtol=0.01)


def test_a_dead_entry_stops_although_its_momentum_outlasts_its_second_moment():
    grads = np.ones((3000, 1, 32), np.float32)
    grads[10:, :, 1] = 0
    tx = gradx.adam(1, b1=0.95, b2=0.9)
    longest, drift = against_float32(tx, gradx.quantized(tx), grads)
    assert longest < 1.5 and drift.max() < 0.02


def test_even_unchecked_adadelta_does_not_blow_up():
    tx, grads = gradx.adadelta(1.0), np.tile(np.float32([1, 0.01]), (3000, 1, 1))
    assert against_float32(tx, gradx.quantized(tx, strict=False), grads)[0] < 1.5


class scale_by_adam(gradx.scale_by_adam):
    pass


@pytest.mark.parametrize(
    "tx", [gradx.rmsprop(1, centered=True), pytorch.rmsprop(centered=True), scale_by_adam()]
)
def test_what_no_width_is_known_to_suit_is_refused(tx):
    for bits in (8, 16):
        with pytest.raises(ValueError, match=r"outside quantized.*strict=False"):
            gradx.quantized(tx, bits)
    state = jax.eval_shape(gradx.quantized(tx, strict=False).init, noise(3))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state) if leaf.shape == (3,)} == {"int8"}


with Path(__file__).with_name("quantized_0_1.pickle").open("rb") as file:
    STORED = gradx.unpickle(file)


def test_the_point_to_evaluate_is_the_rules_own():
    tx, grads = gradx.conventions.textbook.nesterov(0.1, 0.9), jnp.ones((5, 4))
    exact, rounded = (
        gradx.eval_params(one, *scan(one, jnp.zeros(4), grads)[1::-1]) for one in (tx, gradx.quantized(tx))
    )
    np.testing.assert_allclose(rounded, exact, rtol=0.02)


@pytest.mark.parametrize("name", ["adamw", "adamw, 16", "adagrad", "lion"])
def test_a_state_from_0_1_continues(name):
    """Each was stored after 50 steps, with the two steps that gradx 0.1.0 took next."""
    make, _, bits = name.partition(", ")
    tx = gradx.quantized(getattr(gradx, make)(0.1), int(bits or 8), strict=False)
    state, grads, expected = STORED[name]
    chex.assert_trees_all_equal_shapes_and_dtypes(state, jax.eval_shape(tx.init, grads))
    first, state = tx.update(grads, state, 0 * grads)
    np.testing.assert_allclose(first, expected[0], rtol=1e-5, atol=1e-8)
    second, _ = tx.update(grads, state, 0 * grads)
    # The last block has had one gradient, whose smallest squares the old code could not hold.
    assert np.linalg.norm((second - expected[1])[:2]) < 0.05 * np.linalg.norm(expected[1][:2])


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


@pytest.mark.cpu_only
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
