"""The less common methods beside live Optax, and the right values where Optax is wrong."""

import dataclasses
import functools
import inspect
import zlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from tests.helpers import assert_close, random_tree, scan, updates_for

SHAPES = {"bias": (3,), "tall": (4, 3), "wide": (2, 5)}
PARAMS, PUSHES = jax.tree.map(np.float64, (random_tree(0, SHAPES), random_tree(1, SHAPES, steps=50)))
MASK = {"bias": False, "tall": True, "wide": True}


def loss(params, push):
    """Its Hessian is not diagonal, and each step has a target of its own."""
    gaps = [params[name] - 0.3 * push[name] for name in params]
    return sum(jnp.sum(jnp.log(jnp.cosh(gap))) + 0.1 * jnp.sum(gap) ** 2 for gap in gaps)


def path(tx, params=PARAMS, after=lambda updates, params: updates):
    """The updates of 50 steps."""

    def step(carry, push):
        params, state = carry
        objective = functools.partial(loss, push=push)
        value, grads = jax.value_and_grad(objective)(params)
        updates, state = tx.update(grads, state, params, value=value, obj_fn=objective)
        updates = after(updates, params)
        return (optax.apply_updates(params, updates), state), updates

    return jax.lax.scan(step, (params, tx.init(params)), PUSHES)[1]


def function(lib, name):
    return getattr(lib.contrib, name, None) or getattr(lib, name)


def numbers(name):
    """Optax's defaults for the float arguments, and drawn values for them."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    given = {p.name: p.default for p in inspect.signature(function(optax, name)).parameters.values()}
    if given.get("learning_rate") is inspect.Parameter.empty:
        given["learning_rate"] = 0.01
    defaults = {key: value for key, value in given.items() if isinstance(value, float | tuple)}
    defaults = {
        key: value for key, value in defaults.items() if key not in ("ns_coeffs", "hessian_diagonal_fn")
    }
    defaults = {key: value[1] if key == "init_step" else value for key, value in defaults.items()}

    def draw(value):
        return rng.uniform(1e-3, 1e-2) if value < 1e-3 else value * rng.uniform(0.6, 0.95)

    return defaults, jax.tree.map(draw, defaults)


def plain(name, **static):
    return name, lambda lib, **values: function(lib, name)(**values, **static)


def dog(kind, **static):
    return "dog", lambda lib, init_step, **x: lib.contrib.dog(init_step=(kind, init_step), **x, **static)


def descending(name, **static):
    return name, lambda lib, **values: lib.chain(function(lib, name)(**values, **static), lib.scale(-0.5))


def muon_direction(lib, **values):
    def axes(params):
        return jax.tree.map(lambda _: lib.contrib.MuonDimensionNumbers(), params)

    direction = lib.contrib.scale_by_muon(ns_steps=2, weight_dimension_numbers=axes, **values)
    return lib.chain(lib.masked(direction, MASK), lib.scale(-0.05))


CASES = {
    "cocob": plain("cocob", mask=MASK),
    "dadapt_adamw": plain("dadapt_adamw", weight_decay_mask=MASK),
    "dog": dog("heuristic"),
    "dog, from a rate": dog("learning_rate", weight_decay=0.1, mask=MASK),
    "dowg": plain("dowg"),
    "dowg, from a distance": plain("dowg", init_estim_sq_dist=0.02, weight_decay=0.1, mask=MASK),
    "layer-wise dog": descending("scale_by_distance_over_gradients"),
    "madgrad": plain("madgrad"),
    "mechanize": ("mechanize", lambda lib, **values: lib.contrib.mechanize(lib.adam(1.0), **values)),
    "scale_by_muon": ("scale_by_muon", muon_direction),
    "simplified_ademamix": plain("simplified_ademamix", mask=MASK),
    "sophia": plain("sophia", weight_decay_mask=MASK),
}


def assert_same_paths(name, both, rtol=1e-6, atol=1e-8):
    """One program gives both libraries' updates, at the defaults and at drawn values."""
    program = jax.jit(both)
    for values in numbers(name):
        assert_close(*program(values), rtol, atol)


@pytest.mark.parametrize("case", CASES)
def test_same_numbers(case, x64):
    name, make = CASES[case]
    assert_same_paths(name, lambda values: [path(lib.chain(make(lib, **values))) for lib in (gradx, optax)])


@pytest.mark.cpu_only  # The signs of singular vectors are LAPACK's.
def test_galore_has_the_same_numbers_across_new_directions(x64):
    def make(lib, values):
        # Adam would make a whole step of a rounding error in Optax's directions, which are float32.
        base = lib.scale_by_adam(eps=0.1)
        return lib.chain(
            lib.contrib.galore(rank=2, update_proj_gap=7, base_optimizer=base, mask=MASK, **values)
        )

    assert_same_paths("galore", lambda x: [path(make(lib, x)) for lib in (gradx, optax)], 1e-3, 1e-6)


def test_galore_at_its_defaults_and_on_named_axes(platform):
    params, grads = (random_tree(s, {"bias": (3,), "heads": (3, 2, 4)}, n) for s, n in [(0, None), (1, 50)])
    ours, theirs = (
        scan(lib.contrib.galore(0.1, weight_dimension_numbers=axes((0, 1), 2)), params, grads)[2]
        for lib in (gradx, optax)
        for axes in [lib.contrib.GaLoreDimensionNumbers]
    )
    assert_close(ours, theirs, 1e-3, 1e-5)


@pytest.mark.parametrize(("name", "adapts"), [("momo", False), ("momo", True), ("momo_adam", True)])
def test_momo_is_optaxs_with_the_whole_step_divided_for_weight_decay(name, adapts, x64):
    """The paper's θ ← (θ − t d) / w, where Optax has θ / w − t d."""

    def both(values):
        values = values | {"learning_rate": 30 * values["learning_rate"], "adapt_lower_bound": adapts}
        w = 1 + values["learning_rate"] * values["weight_decay"]

        def corrected(updates, params):
            return jax.tree.map(lambda u, x: (x + (u + x - x / w)) / w - x, updates, params)

        return path(function(gradx, name)(**values)), path(function(optax, name)(**values), after=corrected)

    assert_same_paths(name, both)


def test_acprop_is_optaxs_with_the_new_average_in_its_residual(x64):
    """g − mu is b1 times Optax's, which takes the old `mu`. So is the divisor, once the epsilons are."""

    def both(values):
        b1 = values["b1"]
        theirs = optax.contrib.scale_by_acprop(
            b1, values["b2"], values["eps"] / b1, values["eps_root"] / b1**2
        )
        first = (1 + values["eps"] / b1) / (1 + values["eps"])
        mend = optax.scale_by_schedule(lambda count: jnp.where(count == 0, first, 1 / b1))
        decay = optax.add_decayed_weights(values["weight_decay"])
        return path(gradx.acprop(**values)), path(
            optax.chain(theirs, mend, decay, optax.sgd(values["learning_rate"]))
        )

    assert_same_paths("acprop", both)


def test_acprop_takes_a_plain_step_on_an_entrys_first_gradient():
    steps = updates_for(gradx.acprop(1.0), [[2, 0], [3, 0], [0, 5]])
    assert_close(steps, np.array([[-2, 0], [-3 / (0.9 * 2), 0], [0, -5]]), 1e-4)


@pytest.mark.parametrize("tx", [gradx.dadapt_adamw(), gradx.dog(init_step=("learning_rate", 1e-3))], ids=repr)
def test_a_first_gradient_of_zero_only_delays_the_start(tx):
    assert updates_for(tx, [[0.0]] + [[1.0]] * 49).sum() < -1e-2


def test_momo_takes_polyaks_step_at_any_scale():
    for size in (1e-5, 1e25):
        steps = updates_for(gradx.momo(1e30), [[size]], value=0.5 * size)
        assert_close(steps, np.array([[-0.5]]), 1e-4)


def test_a_leaf_without_a_gradient_keeps_its_part_in_momos_model():
    tx, params = gradx.momo(100.0, 0.5), {"a": jnp.float32(7), "b": jnp.float32(0)}
    state = tx.update({"a": 1.0, "b": 1.0}, tx.init(params), params, value=2.0)[1]
    updates, state = tx.update({"a": None, "b": 1.0}, state, params, value=2.0)
    assert_close((updates, state.exp_avg), ({"a": 0, "b": -2}, {"a": 1, "b": 1}))


def test_mechanic_converges_from_params_that_its_first_steps_cannot_move():
    tx = gradx.mechanize(gradx.adam(1.0))

    def step(_, carry):
        updates, state = tx.update(carry[0] - 97, carry[1], carry[0])
        return carry[0] + updates, state

    start = jnp.full(2, 100.0)
    assert_close(jax.lax.fori_loop(0, 500, step, (start, tx.init(start)))[0], np.full(2, 97), 1e-3)


def test_sophia_takes_another_estimator_and_prints_its_share(capfd):
    def make(lib):
        estimator = optax.contrib.hutchinson_estimator_diag_hessian(jax.random.key(3))
        options = {"verbose": lib is gradx, "print_win_rate_every_n_steps": 40, "update_interval": 3}
        return lib.contrib.sophia(0.1, gamma=1e4, hessian_diagonal_fn=estimator, **options)

    def objective(params):
        return jnp.sum(params[:2] ** 2) + params[0] * params[1]

    params, grads = jnp.ones(4), np.float32(PUSHES["tall"][:, :, 0])
    theirs = scan(make(optax), params, grads, obj_fn=objective)[2]
    assert_close(scan(make(gradx), params, grads, value_fn=objective)[2], theirs, 1e-4)
    jax.effects_barrier()
    assert capfd.readouterr().out == "sophia: the share of entries that are not clipped is 0.5\n"


def test_flatten_and_split_have_the_same_numbers(x64):
    params, grads = ({"a": x["bias"], "z": x["tall"] + 1j * x["tall"][..., ::-1]} for x in (PARAMS, PUSHES))

    def make(lib):
        return lib.contrib.split_real_and_imaginary(lib.flatten(lib.lamb(0.1, weight_decay=0.1)))

    assert_close(*(scan(make(lib), params, grads)[2] for lib in (gradx, optax)))


def test_masks_inside_split_are_for_the_users_tree():
    params = {"a": {"w": jnp.array(1 + 2j)}, "b": jnp.array(3j), "c": jnp.array(1.0)}
    tx = gradx.split_real_and_imaginary(gradx.frozen(gradx.sign_sgd(1.0), "a/*"))
    assert_close(tx.update(params, tx.init(params), params)[0], {"a": {"w": 0}, "b": -1j, "c": -1})


def test_functions_and_reports_pass_through_flatten_and_split():
    params = {"a": jnp.array([3.0, -1]), "z": jnp.array(1 + 2j)}
    search = gradx.chain(gradx.sgd(1.0), gradx.scale_by_backtracking_linesearch(3, decrease_factor=0.5))
    tx = gradx.split_real_and_imaginary(gradx.flatten(gradx.lookahead(search, 2, 0.5)))

    @jax.jit
    def step(params):
        def size(point):
            return gradx.tree.norm(point) ** 2

        grads = gradx.tree.scale(2, params)
        updates, state = tx.update(
            grads, tx.init(params), params, value=size(params), grad=grads, value_fn=size
        )
        moved = gradx.apply_updates(params, updates)
        return moved, gradx.eval_params(tx, state, moved)

    assert_close(step(params), (gradx.tree.zeros_like(params), params))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gradx.galore(1.0, base_optimizer=gradx.adamw(1.0)), ValueError, "reads the params"),
        (lambda: gradx.galore(1.0, base_optimizer=gradx.sgd(1.0)), ValueError, "uphill"),
        (lambda: gradx.galore(1.0, rank=0), ValueError, "rank must be in"),
        (lambda: gradx.dog(init_step=1e-4), TypeError, "must be a pair"),
        (lambda: gradx.dog(init_step=("length", 1e-4)), ValueError, "must be one of"),
        (lambda: gradx.flatten(gradx.adamw(1.0, mask="*kernel")), ValueError, "leaves one vector"),
        (lambda: gradx.quantized(gradx.madgrad(1.0)), ValueError, "cannot keep the steps"),
        (lambda: gradx.dowg(eps=0), ValueError, "without init_estim_sq_dist"),
        (lambda: updates_for(gradx.momo(), [1.0]), TypeError, "needs 'value'"),
        (lambda: updates_for(gradx.momo(), [1.0], value=np.ones(2)), ValueError, "one number"),
        (lambda: updates_for(gradx.sophia(1.0), [1.0]), TypeError, "needs 'obj_fn'"),
        (lambda: gradx.tree.dtype([1.0, np.int8(1)]), ValueError, "none is the only one"),
        (
            lambda: gradx.tree.dtype([jnp.bfloat16(1), np.float16(1)], "lowest"),
            ValueError,
            "none is the lowest",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_flattens_slots_are_not_like_the_params():
    tx = gradx.flatten(gradx.trace(0.5))
    state = gradx.tree.map_params(tx, None, tx.init(PARAMS), transform_non_params=jnp.shape)
    assert state.inner_state.trace == (25,)


def test_a_stage_is_a_frozen_dataclass_though_its_init_is_made_late():
    class late(gradx.scale_by_acprop):
        gain: gradx.Hyper = gradx.hyper(default=2.0)

    assert list(inspect.signature(late).parameters) == ["b1", "b2", "eps", "eps_root", "gain"]
    assert dataclasses.replace(late(0.5), gain=3) == late(0.5, gain=3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        late().gain = 1
    with pytest.raises(TypeError, match=r"late.__init__\(\) got an unexpected keyword argument 'loss'"):
        late(loss=1)


def test_tree_helpers_are_optaxs():
    mixed = [np.ones(2, jnp.bfloat16), np.float32(2), np.int8(3)]
    calls = [("dtype", mixed, way) for way in ("promote", "highest", "lowest")] + [
        ("dtype", mixed[:1]),
        ("dtype", []),
    ]
    calls += [("batch_shape", mixed, (2, 1)), ("unwrap_random_key_data", [jax.random.key(1), 2.0])]
    calls += [("update_infinity_moment", [np.array([-3.0, 0.1]), None], [np.ones(2), np.ones(1)], 0.5, 0.01)]
    for name, *arguments in calls:
        ours, theirs = (getattr(lib.tree_utils, f"tree_{name}")(*arguments) for lib in (gradx, optax))
        assert str(jax.tree.map(np.asarray, ours)) == str(jax.tree.map(np.asarray, theirs)), name


def test_a_sweep_hands_over_the_loss_and_the_objective():
    """MoMo reads the one and Sophia the other, on a model with settings among its leaves."""
    x = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)

    def error(model, batch):
        return jnp.mean((jax.vmap(model)(batch) - batch[:, :1]) ** 2)

    def optimizer(learning_rate):
        groups = {"weight": gradx.sophia(learning_rate), "rest": gradx.momo()}
        return gradx.partition(groups, gradx.by_path({"*weight": "weight"}, "rest"))

    def init(key):
        return eqx.nn.MLP(3, 1, 8, 1, jnp.tanh, key=key)

    space = gradx.grid(learning_rate=[0.0, 0.003])
    result = gradx.sweep(error, init, optimizer, x, space, 300)
    assert result.best.score < 0.02
