"""Plain `fit`, `jit(fit)`, `vmap(fit)` and `sweep` make the same computation, whatever the options."""

import functools
import math
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.drivers.leaves import is_trainable
from tests.helpers import import_nnx
from tests.training.problems import X, Y, assert_close

# The validation targets are half the training's, so a run overfits early, and patience and plateaus have work to do.
MASK = (np.arange(40) % 3 > 0).astype(np.float32)
TRAINING, VALIDATION = (X[:29], Y[:29], MASK[:29]), (X[29:], Y[29:] / 2, MASK[29:])
STEPS, BATCH_SIZE, KEY = 26, 6, 3
# Two sound trials, one whose loss overflows, and one whose loss stays finite while a gradient is NaN.
RATES, FAULTS = [0.01, 0.06, 1e30, 0.01], [0.0, 0.0, 0.0, 1.0]
CHOICES = {
    "model": ["arrays", "model_state", "nnx", "equinox"],
    "method": ["momentum", "adam", "schedule_free"],
    "plateau": [False, True],
    "patience": [None, 2, math.inf],
    "maximize": [False, True],
    "averaged": [False, True],
    "skips": [False, True],
    "accumulates": [False, True],
    "weighs": [False, True],
    "has_step": [False, True],
    "schedule": [{"evaluate_every": 4}, {"evaluate_at": [0, 2, 6, 12, 18, 26]}, {}],
}
QUICK_CASES, CASES = 4, 12


def drawn(number):
    """Each option goes through its values in shuffled turns, so that the first few cases have them all."""
    case = {}
    for place, (name, values) in enumerate(CHOICES.items()):
        turn, position = divmod(number, len(values))
        case[name] = values[np.random.default_rng([place, turn, 1]).permutation(len(values))[position]]
    if not case["schedule"] and (case["patience"] or (case["plateau"] and case["accumulates"])):
        case["schedule"] = {"evaluate_every": 2}
    return case


def make_model(kind, key):
    if kind == "nnx":
        nnx = import_nnx()
        rngs = nnx.Rngs(key)
        layers = (
            nnx.BatchNorm(3, momentum=0.8, rngs=rngs),
            nnx.Dropout(0.2, rngs=rngs),
            nnx.Linear(3, 1, rngs=rngs),
        )
        net = nnx.Sequential(*layers)
    elif kind == "equinox":
        net = eqx.nn.Sequential([eqx.nn.Dropout(0.2), eqx.nn.Linear(3, 1, key=key)])
    else:
        net = {"w": jnp.full(3, (jax.random.key_data(key).sum() % 7) / 10), "b": jnp.zeros(())}
    return {"net": net, "spare": jnp.ones(())}


def make_loss(kind):
    def loss(model, batch, *rest, fault, step=0):
        (x, y, mask), net, model_state = batch, model["net"], ()
        if kind == "model_state":
            x, model_state = x - rest[0], (0.9 * rest[0] + 0.1 * x.mean(axis=0),)
        if kind == "nnx":
            out = net(x)
        elif kind == "equinox":
            out = jax.vmap(lambda row, key: net(row, key=key))(x, jax.random.split(rest[0], len(x)))
        else:
            out = x @ net["w"] + net["b"]
        error = jnp.sum(mask * (out.ravel() - y) ** 2) / jnp.maximum(mask.sum(), 1)
        trap = jnp.where(fault >= 0, 0.0, jnp.sqrt(model["spare"] - 2 * fault))
        return error * (1 + step / STEPS) + trap, {"error": error, "merit": -error}, *model_state

    return loss


def make_optimizer(case, learning_rate):
    methods = {
        "momentum": functools.partial(gradx.sgd, momentum=0.5),
        "adam": gradx.adam,
        "schedule_free": gradx.schedule_free_sgd,
    }
    tx = methods[case["method"]](learning_rate)
    if case["method"] != "schedule_free":
        tx = gradx.chain(tx, gradx.reduce_on_plateau(0.3, patience=1)) if case["plateau"] else tx
        tx = gradx.averaged(tx, 0.8) if case["averaged"] else tx
    tx = gradx.MultiSteps(tx, 2) if case["accumulates"] else tx
    return gradx.apply_if_finite(tx, 99) if case["skips"] else tx


def options_of(case):
    return case["schedule"] | {
        "validation": VALIDATION,
        "key": KEY,
        "has_aux": True,
        "has_key": case["model"] == "equinox",
        "has_step": case["has_step"],
        "model_state": np.zeros(3, np.float32) if case["model"] == "model_state" else None,
        "batch_weight": (lambda batch: batch[2].sum()) if case["weighs"] else None,
        "patience": case["patience"],
        "monitor": "merit" if case["maximize"] else "error",
        "maximize": case["maximize"],
    }


def fit_at(case, rate, fault):
    loss = functools.partial(make_loss(case["model"]), fault=fault)
    model = make_model(case["model"], jax.random.key(KEY))
    return gradx.fit(loss, model, make_optimizer(case, rate), TRAINING, STEPS, BATCH_SIZE, **options_of(case))


def floats(*trees):
    return [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array) and is_trainable(leaf)]


def require_the_same_run(ours, plain):
    assert (ours.status, ours.step, ours.best_step) == (plain.status, plain.step, plain.best_step)
    np.testing.assert_array_equal(ours.evaluation_steps, plain.evaluation_steps)
    if len(plain.evaluation_steps):
        assert_close(ours.evaluations, plain.evaluations, 2e-4)
    assert_close(ours.losses, plain.losses, 2e-4)
    assert_close(
        floats(ours.params, ours.eval_params, ours.model_state),
        floats(plain.params, plain.eval_params, plain.model_state),
        2e-4,
    )


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=[pytest.mark.thorough] * (n >= QUICK_CASES)) for n in range(CASES)]
)
def test_every_driver_gives_the_same_weights_scores_and_status(number):
    case = drawn(number)
    monitor = options_of(case)["monitor"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fit (diverged|learned nothing)|No evaluation gave")
        plain = [fit_at(case, rate, jnp.float32(fault)) for rate, fault in zip(RATES, FAULTS, strict=True)]

    # What is known without another driver.
    assert plain[3].status == ("all skipped" if case["skips"] else "diverged")
    assert case["skips"] or plain[2].status == "diverged"
    errors = [run.evaluations["error"] for run in plain[:2]]
    if case["patience"]:
        assert [run.best_step for run in plain[:2]] == [
            run.evaluation_steps[e.argmin()] for run, e in zip(plain[:2], errors, strict=True)
        ]

    at = functools.partial(fit_at, case)
    require_the_same_run(eqx.filter_jit(at)(jnp.float32(RATES[1]), jnp.float32(0))._cut(), plain[1])
    lanes = eqx.filter_vmap(at)(jnp.array(RATES), jnp.array(FAULTS))
    for lane in (0, 1, 3):
        require_the_same_run(lanes.lane(lane), plain[lane])
    assert lanes.status[2] == plain[2].status

    result = gradx.sweep(
        make_loss(case["model"]),
        functools.partial(make_model, case["model"]),
        functools.partial(make_optimizer, case),
        TRAINING,
        {"learning_rate": RATES, "fault": FAULTS},
        STEPS,
        BATCH_SIZE,
        chunk_size=(4, 1)[number % 2],
        **options_of(case),
    )
    assert result.status[:, 0].tolist() == [run.status for run in plain]
    assert result.diverged[3, 0]
    for point, run in enumerate(plain[:2]):
        made = np.isin(result.evaluation_steps, run.evaluation_steps)
        assert_close(
            {name: one[made, point, 0] for name, one in result.history.items()}, run.evaluations, 2e-4
        )
        assert_close(result.evaluations[made, point, 0], run.evaluations[monitor], 2e-4)
        assert result.steps[point, 0] == run.step
        if case["patience"]:
            assert result.best_steps[point, 0] == run.best_step
            assert_close(result.scores[point, 0], run.best_evaluation, 2e-4)
    assert result.best.index == np.nanargmin(
        np.where(np.isinf(result.scores), np.nan, result.metrics["error"])
    )
    winner = plain[result.best.index]
    assert_close(
        floats(result.best.params, result.best.model_state),
        floats(winner.eval_params, winner.model_state),
        2e-4,
    )
    require_the_same_run(result.run(1), plain[1])


def test_the_quick_cases_draw_every_option():
    cases = [drawn(number) for number in range(QUICK_CASES)]
    for name, values in CHOICES.items():
        assert name == "schedule" or {case[name] for case in cases} == set(values)
    assert any(case["maximize"] and case["patience"] for case in cases)


def test_fit_equals_a_loop_written_by_hand_with_optax():
    case = drawn(0) | {
        "model": "model_state",
        "method": "adam",
        "plateau": True,
        "patience": 3,
        "maximize": True,
    }
    case |= {"averaged": False, "skips": True, "accumulates": False, "weighs": True, "has_step": True}
    case["schedule"] = {"evaluate_every": 2}
    batches = [tuple(column[start : start + 6] for column in TRAINING) for start in range(0, 24, 6)]
    loss, params = (
        functools.partial(make_loss("model_state"), fault=0.0),
        make_model("arrays", jax.random.key(0)),
    )
    run = gradx.fit(loss, params, make_optimizer(case, 0.3), batches, 60, **options_of(case))

    tx, plateau = optax.apply_if_finite(optax.adam(0.3), 99), optax.contrib.reduce_on_plateau(0.3, patience=1)
    state, plateau_state, mean = tx.init(params), plateau.init(params), np.zeros(3, np.float32)

    @jax.jit
    def train(params, state, mean, scale, batch, step):
        grads, mean = jax.grad(lambda params: loss(params, batch, mean, step=step)[::2], has_aux=True)(params)
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, optax.tree.scale(scale, updates)), state, mean

    merits, best = [], None
    for step in range(60):
        params, state, mean = train(params, state, mean, plateau_state.scale, batches[step % 4], step)
        if step % 2:
            merits.append(loss(params, VALIDATION, mean)[1]["merit"])
            plateau_state = plateau.update(params, plateau_state, value=-merits[-1])[1]
            best = (params, mean) if merits[-1] == max(merits) else best
            if len(merits) - 1 - np.argmax(merits) == 3:
                break
    assert plateau_state.scale < 1
    assert (run.status, run.step) == ("stopped early", step + 1)
    assert_close((run.evaluations["merit"], run.params), (np.array(merits), params), 2e-4)
    assert_close((run.eval_params, run.model_state), best, 2e-4)
