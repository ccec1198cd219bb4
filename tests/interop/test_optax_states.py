"""Switching from Optax to gradx halfway through a run."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradx
from tests.helpers import assert_close, import_nnx

SHAPES = {"layers": [{"kernel": (4, 3)}, {"kernel": (3, 2)}], "value": (3,)}
KERNELS = {"layers": True, "value": False}
LABELS = {"layers": "matrix", "value": "other"}
BEFORE, AFTER = 7, 5


def draw(seed, *lead):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: rng.normal(size=lead + shape).astype(np.float32),
        SHAPES,
        is_leaf=lambda x: type(x) is tuple,
    )


PARAMS, EARLY, LATE = draw(0), draw(1, BEFORE), draw(2, AFTER)


def run(tx, state, params, grads):
    """The last params and state, and every update."""
    tx = gradx.with_extra_args_support(tx)

    def step(carry, grad):
        params, state = carry
        updates, state = tx.update(grad, state, params, value=jnp.float32(1))
        return (optax.apply_updates(params, updates), state), updates

    return jax.lax.scan(step, (params, state), grads)


def through_flax(state, folder):
    return serialization.msgpack_restore(serialization.msgpack_serialize(serialization.to_state_dict(state)))


def through_orbax(state, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", {"step": 0, "state": state})
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state")["state"]


def assert_continues(theirs, ours, folder, forms=(through_flax,), params=PARAMS, grads=(EARLY, LATE)):
    """The steps after the switch are Optax's, and every stored form gives the state that the live one does."""
    (params, state), _ = run(theirs, theirs.init(params), params, grads[0])
    converted = gradx.from_optax_state(state, ours, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(converted, ours.init(params))
    # Optax's bias correction 1 - b2**t cancels in float32, by up to eps / (0.001 t).
    expected, found = run(theirs, state, params, grads[1])[1], run(ours, converted, params, grads[1])[1]
    assert_close(found, expected, rtol=1e-4)
    for form in forms:
        chex.assert_trees_all_equal(gradx.from_optax_state(form(state, folder), ours, params), converted)
    return converted


def falling(lib):
    return lib.linear_schedule(0.1, 0.01, 20)


def is_even(step):
    return step % 2 == 0


def classic(name):
    return lambda lib: getattr(lib, name)(0.1)


def everything(lib):
    groups = {
        "matrix": lib.adam(falling(lib)),
        "other": lib.chain(
            lib.scale_by_schedule(falling(lib)), lib.inject_hyperparams(lib.sgd)(falling(lib), 0.5)
        ),
    }
    inner = lib.chain(
        lib.clip_by_global_norm(1.0), lib.masked(lib.ema(0.5), KERNELS), lib.partition(groups, LABELS)
    )
    return lib.apply_if_finite(lib.MultiSteps(inner, 2), 3)


QUICK = {
    "adam": classic("adam"),
    "adamw with a schedule and a mask": lambda lib: lib.adamw(falling(lib), weight_decay=0.1, mask=KERNELS),
    "sgd with a schedule": lambda lib: lib.sgd(falling(lib)),
    "adafactor": lambda lib: lib.adafactor(0.1, min_dim_size_to_factor=3, momentum=0.5),
    "a sum under MultiSteps": lambda lib: lib.MultiSteps(lib.sgd(0.1, 0.9), 4, use_grad_mean=False),
    "an injected adafactor": lambda lib: lib.inject_hyperparams(lib.adafactor, "min_dim_size_to_factor")(0.1),
    "frozen leaves": lambda lib: lib.selective_transform(lib.adam(falling(lib)), freeze_mask=KERNELS),
}
CLASSIC = """adabelief adadelta adagrad adamax adamaxw amsgrad fromage lamb lars lion nadam nadamw novograd
    optimistic_adam_v2 optimistic_gradient_descent polyak_sgd rmsprop sgd sign_sgd signum sm3 yogi"""
OTHERS = {name: classic(name) for name in CLASSIC.split()} | {
    "radam": lambda lib: lib.radam(0.1, b2=0.8),
    "corrected rmsprop": lambda lib: lib.rmsprop(0.1, momentum=0.5, bias_correction=True),
    "centered rmsprop": lambda lib: lib.rmsprop(0.1, centered=True),
    "centered and corrected": lambda lib: lib.rmsprop(0.1, centered=True, bias_correction=True),
    "fromage with a schedule": lambda lib: lib.fromage(falling(lib)),
    "ademamix": lambda lib: lib.contrib.ademamix(0.1, alpha=lib.linear_schedule(0.0, 5.0, 20)),
    "simplified_ademamix": lambda lib: lib.contrib.simplified_ademamix(0.1),
    "adopt": lambda lib: lib.contrib.adopt(0.1),
    "cocob": lambda lib: lib.contrib.cocob(),
    "madgrad": lambda lib: lib.contrib.madgrad(0.1),
    "muon": lambda lib: lib.contrib.muon(falling(lib)),
    "schedule_free_adamw": lambda lib: lib.contrib.schedule_free_adamw(0.1, warmup_steps=10),
    "a plateau": lambda lib: lib.chain(lib.sgd(0.1), lib.contrib.reduce_on_plateau(0.5, 2, accumulation_size=2)),
    "apply_every": lambda lib: lib.chain(lib.zero_nans(), lib.sgd(0.1), lib.apply_every(3)),
    "conditionally_mask": lambda lib: lib.conditionally_mask(lib.adam(0.1), is_even),
    "conditionally_transform": lambda lib: lib.chain(lib.conditionally_transform(lib.ema(0.5), is_even), lib.sgd(1)),
    "flatten": lambda lib: lib.flatten(lib.adam(falling(lib))),
    "a mask that leaves nothing": lambda lib: lib.chain(lib.masked(lib.trace(0.5), False), lib.sgd(0.1, 0.9)),
    "twelve stages": lambda lib: lib.chain(*(lib.trace(n / 20) for n in range(11)), lib.sgd(1e-3)),
    "a schedule of cycles": lambda lib: lib.chain(
        lib.MultiSteps(lib.adam(falling(lib)), lambda step: step + 1, should_skip_update_fn=lib.skip_not_finite),
        lib.scale_by_schedule(falling(lib)),
    ),
}  # fmt: skip


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.thorough) for name in OTHERS)]
)
def test_the_next_steps_are_optaxs(name, tmp_path):
    make = (QUICK | OTHERS)[name]
    assert_continues(make(optax), make(gradx), tmp_path)


def test_nested_wrappers_from_flax_and_orbax(tmp_path):
    early = jax.tree.map(np.copy, EARLY)
    early["value"][2] = np.nan
    early = jax.tree.map(lambda grads: np.concatenate([grads, grads[:1]]), early)
    forms = through_flax, through_orbax
    state = assert_continues(everything(optax), everything(gradx), tmp_path, forms, grads=(early, LATE))
    assert (state.count, state.inner_state.count, state.inner_state.inner_opt_state.count) == (8, 7, 3)


def test_a_named_chain_whose_names_a_checkpoint_sorts(tmp_path):
    def make(lib):
        rate = lib.scale_by_learning_rate(falling(lib))
        return lib.named_chain(("slow", lib.trace(0.9)), ("rate", rate), ("fast", lib.trace(0.1)))

    assert_continues(make(optax), make(gradx), tmp_path, [through_orbax])


@pytest.mark.thorough
def test_the_noise_goes_on(tmp_path):
    assert_continues(optax.noisy_sgd(0.1, key=3), gradx.noisy_sgd(0.1, key=3), tmp_path, [through_orbax])


def test_optaxs_own_stage_keeps_its_state(tmp_path):
    def make(lib):
        return lib.chain(lib.scale_by_schedule(falling(lib)), optax.adan(falling(optax)), lib.ema(0.5))

    assert_continues(make(optax), make(gradx), tmp_path)


def test_an_assigned_hyperparameter_is_kept():
    state = optax.inject_hyperparams(optax.sgd)(0.1).init(PARAMS)
    state.hyperparams["learning_rate"] = 0.25
    tx = gradx.inject_hyperparams(gradx.sgd)(0.1)
    updates, _ = tx.update(PARAMS, gradx.from_optax_state(state, tx, PARAMS), PARAMS)
    assert_close(updates["value"], -0.25 * PARAMS["value"])


def after_one_step(tx, params):
    return tx.update(params, tx.init(params), params)[1]


def test_half_precision_complex_and_integer_leaves():
    params = {"half": jnp.full(2, 2, jnp.bfloat16), "complex": jnp.array([2j]), "step": jnp.int32(4)}
    tx = gradx.adam(0.1, b1=0.5, b2=0.75)
    state = gradx.from_optax_state(after_one_step(optax.adam(0.1, b1=0.5, b2=0.75), params), tx, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    assert_close(state.mu, {"half": 1, "complex": 1j, "step": None})
    assert_close(state.nu, {"half": 1, "complex": 1, "step": None})
    assert_close(state.carry["half"], 2)


def test_the_two_states_share_no_buffer_and_vmap_works():
    theirs = after_one_step(optax.sgd(0.1, 0.9), jnp.ones(2))
    ours = gradx.from_optax_state(theirs, gradx.sgd(0.1, 0.9), jnp.ones(2))
    theirs[0].trace.delete()
    assert_close(ours.trace, 1)
    params = jnp.arange(3.0)
    states = jax.vmap(lambda p: after_one_step(optax.adam(0.1), p))(params)
    batch = jax.vmap(lambda state, p: gradx.from_optax_state(state, gradx.adam(0.1), p))(states, params)
    assert_close((batch.mu, batch.count), (0.1 * params, 1))


def test_an_equinox_model(tmp_path):
    model = eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=jax.random.key(0)), eqx.nn.Dropout(0.5)])
    theirs = after_one_step(optax.sgd(0.1, 0.9), eqx.filter(model, eqx.is_array))
    for state in (theirs, through_orbax(theirs, tmp_path)):
        ours = gradx.from_optax_state(state, gradx.sgd(0.1, 0.9), model)
        assert_close(ours.trace.layers[0].weight, model.layers[0].weight)


def test_an_nnx_optimizer(tmp_path):
    nnx = import_nnx()
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(falling(optax)), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    stored, params, tx = (
        nnx.state(optimizer)["opt_state"],
        nnx.state(model, nnx.Param),
        gradx.adam(falling(gradx)),
    )
    for state in (optimizer.opt_state, stored, nnx.to_pure_dict(stored), through_orbax(stored, tmp_path)):
        ours = gradx.from_optax_state(state, tx, params)
        assert jax.tree.structure(ours) == jax.tree.structure(tx.init(params))
        assert_close((ours.mu["kernel"][...], ours.count), (0.1, 1))


def test_an_nnx_run_goes_on_from_an_orbax_checkpoint(tmp_path):
    nnx = import_nnx()

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(model(jnp.ones(2)) ** 2))(model))

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    theirs = nnx.Optimizer(model, optax.adam(falling(optax)), wrt=nnx.Param)
    step(model, theirs)
    stored, copy, tx = (
        through_orbax(nnx.state(theirs), tmp_path),
        nnx.clone(model),
        gradx.adam(falling(gradx)),
    )
    ours = nnx.Optimizer(copy, tx, wrt=nnx.Param)
    state = gradx.from_optax_state(stored["opt_state"], tx, nnx.state(copy, nnx.Param))
    nnx.update(ours.opt_state, nnx.state(state))
    step(model, theirs)
    step(copy, ours)
    assert_close(nnx.state(copy), nnx.state(model), rtol=1e-4)


def test_fit_goes_on_from_a_converted_state():
    theirs, ours = optax.adam(falling(optax)), gradx.adam(falling(gradx))
    (params, state), _ = run(theirs, theirs.init(PARAMS), PARAMS, EARLY)
    slopes = jax.tree.map(lambda grads: grads[:1], LATE)
    start = gradx.FitState(BEFORE, gradx.from_optax_state(state, ours, params))
    found = gradx.fit(lambda p, _: gradx.tree.vdot(p, slopes), params, ours, None, 1, state=start)
    assert_close(found.params, run(theirs, state, params, slopes)[0][0], rtol=1e-4, atol=1e-5)


def injected(lib, rate, **options):
    return lib.inject_hyperparams(lib.adam, **options)(rate)


@pytest.mark.parametrize(
    ("theirs", "ours", "words"),
    [
        (optax.adam(1), gradx.lion(1), r"scale_by_lion needs .*\['count', 'mu', 'nu'\]"),
        (optax.sgd(1), gradx.adam(1), "scale_by_adam needs .* nothing"),
        (optax.sgd(1, 0.9), gradx.sgd(1), r"no stage for .*\['trace'\]"),
        (optax.rmsprop(1), gradx.rmsprop(1, bias_correction=True), "scale_by_rms needs"),
        (optax.chain(optax.ema(0.5), optax.sgd(1, 0.9)), gradx.chain(gradx.sgd(1, 0.9), gradx.ema(0.5)), "trace needs"),
        (optax.sgd(1, 0.9), gradx.sgd(falling(gradx), 0.9), "scale_by_learning_rate follows a schedule"),
        (optax.adam(1), gradx.frozen(gradx.adam(1), "value"), "scale_by_adam/mu has no place .* 'value'"),
        (optax.masked(optax.adam(1), KERNELS), gradx.adam(1), "scale_by_adam/mu needs a value at 'value'"),
        (optax.adafactor(1, min_dim_size_to_factor=2), gradx.adafactor(1), "scale_by_factored_rms/v/layers.* shape"),
        (optax.MultiSteps(optax.adam(1), 2), gradx.MultiSteps(gradx.lion(1), 2), "MultiSteps/scale_by_lion needs"),
        (optax.adam(1), injected(gradx, 1), "inject_hyperparams needs"),
        (injected(optax, falling(optax)), injected(gradx, 1), "no schedule for learning_rate"),
        (injected(optax, 1.0), injected(gradx, 2.0, static_args="learning_rate"), "learning_rate=2"),
        (optax.adan(1), gradx.adan(1), "scale_by_adan cannot continue"),
        (optax.rprop(1), gradx.rprop(1), "scale_by_rprop cannot continue"),
        (optax.adam(1), gradx.averaged(gradx.adam(1)), "averaged cannot continue"),
    ],
)  # fmt: skip
def test_a_mismatch_names_the_stage(theirs, ours, words):
    live = theirs.init(PARAMS)
    for state in (live, serialization.to_state_dict(live)):
        with pytest.raises(ValueError, match=words):
            gradx.from_optax_state(state, ours, PARAMS)


def test_other_mistakes_are_named():
    state = optax.adam(falling(optax)).init(PARAMS)
    with pytest.raises(ValueError, match=r"scale_by_belief needs .* ScaleByAdamState"):
        gradx.from_optax_state(state, gradx.adabelief(1), PARAMS)
    with pytest.raises(ValueError, match=r"the counts \[0, 9\]"):
        gradx.from_optax_state((state[0], state[1]._replace(count=9)), gradx.adam(falling(gradx)), PARAMS)
    with pytest.raises(TypeError, match="built with gradx"):
        gradx.from_optax_state(state, optax.adam(1), PARAMS)
    with pytest.raises(TypeError, match="gradx's already"):
        gradx.from_optax_state(gradx.adam(1).init(PARAMS), gradx.adam(1), PARAMS)
