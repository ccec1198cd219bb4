"""Line searches and directions, against Optax and against literal recursions."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.solvers.secants import inner

START = {"a": np.array([-1.2, 1.0]), "b": np.array(0.5)}
CURVATURE = np.array([[4.0, 1, 0], [1, 30, 2], [0, 2, 1]])


def valley(p, weight=100.0):
    x = jnp.append(p["a"], p["b"])
    return jnp.sum(weight * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def bowl(x):
    return x @ CURVATURE @ x / 2


def descend(library, tx, fn, params, steps, reuse=True, **keywords):
    """The usual script. It returns the params and the state after each step."""

    def step(carry, _):
        params, state = carry
        if reuse:
            value, grad = library.value_and_grad_from_state(fn)(params, state=state, **keywords)
        else:
            value, grad = jax.value_and_grad(fn)(params, **keywords)
        grad = jax.tree.map(jnp.conj, grad)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=fn, **keywords)
        return ((library.apply_updates(params, updates), state),) * 2

    params = jax.tree.map(jnp.asarray, params)
    return jax.jit(lambda params: jax.lax.scan(step, (params, tx.init(params)), length=steps)[1])(params)


def after_sgd(name, rate, *args, **options):
    return lambda lib: lib.chain(lib.sgd(rate), getattr(lib, f"scale_by_{name}_linesearch")(*args, **options))


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.lbfgs(memory_size=4),
        after_sgd("zoom", 1e-5, 12, curv_rtol=0.01),
        after_sgd("zoom", 1e-3, 3, 1.5, curv_rtol=0.1, approx_dec_rtol=None, initial_guess_strategy="one"),
        after_sgd("zoom", 1e-3, 3, increase_factor=1.0),
        after_sgd("backtracking", 1.0, 15, store_grad=True, decrease_factor=0.6, rtol=1e-3),
    ],
)
def test_the_usual_script_follows_optax(make, x64):
    results = []
    for library in (gradx, optax):
        path, states = descend(library, make(library), valley, START, 15, weight=30.0)
        slots = [library.tree.get(states, name) for name in ("value", "grad", "learning_rate")]
        results.append((path, slots, tuple(library.tree.get(states, "info"))))
    chex.assert_trees_all_close(*results, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("memory", "scaled"), [(3, True), (1, False), (40, True)])
def test_the_lbfgs_direction_is_optaxs_on_any_sequence(memory, scaled, x64):
    rng = np.random.default_rng(0)
    points, grads = rng.normal(size=(2, 8, 5)) + 1j * rng.normal(size=(2, 8, 5))
    points[4], grads[4] = points[3], grads[3]

    def directions(tx):
        step = lambda state, x: tx.update(x[1], state, x[0])[::-1]  # noqa: E731
        return jax.lax.scan(step, tx.init(jnp.asarray(points[0])), (points, grads))

    (state, ours), (their_state, theirs) = (
        directions(lib.scale_by_lbfgs(memory, scaled)) for lib in (gradx, optax)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-8)
    assert gradx.tree.get(state, "count") == 8
    for slot in ("params", "updates", "diff_params_memory", "diff_updates_memory"):
        np.testing.assert_allclose(gradx.tree.get(state, slot), getattr(their_state, slot))


def test_bfgs_is_the_textbook_recursion(x64):
    x, inverse, expected = np.ones(3), np.eye(3), []
    for _ in range(6):
        s = -0.02 * inverse @ CURVATURE @ x
        x, y = x + s, CURVATURE @ s
        turn = np.eye(3) - np.outer(s, y) / (s @ y)
        inverse = turn @ inverse @ turn.T + np.outer(s, s) / (s @ y)
        expected.append(x)
    path, _ = descend(gradx, gradx.bfgs(0.02, False, None), bowl, np.ones(3), 6, reuse=False)
    np.testing.assert_allclose(path, expected, rtol=1e-10)


@pytest.mark.parametrize("variant", ["polak_ribiere", "fletcher_reeves", "hestenes_stiefel", "dai_yuan"])
def test_conjugate_gradients_finish_a_quadratic_in_n_exact_steps(variant, x64):
    tx, x = gradx.conjugate_gradient(variant=variant, linesearch=None), np.ones(3)
    state = tx.init(x)
    for _ in range(3):
        d, state = jax.device_get(tx.update(CURVATURE @ x, state, x))
        x = x - (d @ CURVATURE @ x) / (d @ CURVATURE @ d) * d
    np.testing.assert_allclose(x, 0, atol=1e-10)


@pytest.mark.parametrize("variant", ["long", "short"])
def test_barzilai_borwein_is_its_recursion(variant, x64):
    x, rate, expected = np.ones(3), 0.01, []
    for _ in range(6):
        s = -rate * CURVATURE @ x
        x, y = x + s, CURVATURE @ s
        rate = s @ s / (s @ y) if variant == "long" else s @ y / (y @ y)
        expected.append(x)
    path, _ = descend(gradx, gradx.barzilai_borwein(0.01, variant=variant), bowl, np.ones(3), 6, reuse=False)
    np.testing.assert_allclose(path, expected, rtol=1e-8)


SEARCHES = [
    after_sgd("zoom", 1e3, 4),
    after_sgd("backtracking", 1e3, 3, decrease_factor=0.5, store_grad=True),
]


@pytest.mark.parametrize("make", SEARCHES)
def test_a_search_backs_off_from_values_that_are_not_finite(make):
    """The first searches find nothing finite at all, after which Optax never moves again."""

    def end(outside):
        fenced = lambda x: jnp.where(jnp.abs(x) < 2, (x - 0.5) ** 2, outside)  # noqa: E731
        return descend(gradx, make(gradx), fenced, 1.5, 30)[0]

    paths = jax.vmap(end)(jnp.array([np.nan, np.inf, -np.inf]))
    assert (paths[:, 0] == 1.5).all() and (np.abs(paths) < 2).all()
    np.testing.assert_allclose(paths[:, -1], 0.5, atol=0.05)


@pytest.mark.parametrize(
    "make", [lambda lib: lib.lbfgs(), after_sgd("backtracking", 0.01, 20, store_grad=True)]
)
def test_no_point_is_evaluated_twice(make):
    seen = []

    def watched(p):
        jax.debug.callback(lambda x: seen.append(tuple(x.tolist())), p["a"])
        return valley(p)

    _, states = jax.block_until_ready(descend(gradx, make(gradx), watched, START, 8))
    jax.effects_barrier()
    assert len(seen) == len(set(seen)) == 1 + gradx.tree.get(states, "num_linesearch_steps").sum()


def test_a_search_takes_frozen_and_complex_leaves():
    def fn(p):
        return jnp.sum(jnp.abs(p["z"] - p["fixed"] * (1 + 2j)) ** 2 * jnp.array([1, 9]))

    start = {"z": np.zeros(2, np.complex64), "fixed": np.float32(3)}
    path, _ = descend(gradx, gradx.frozen(gradx.lbfgs(), "fixed"), fn, start, 10)
    np.testing.assert_allclose(path["z"][-1], 3 + 6j, rtol=1e-4)
    assert (path["fixed"] == 3).all()


def test_a_failed_search_says_so_if_verbose(capsys):
    for name in ("zoom", "backtracking"):
        descend(gradx, after_sgd(name, 1e3, 1, verbose=True)(gradx), bowl, np.ones(3), 1, reuse=False)
        jax.effects_barrier()
        assert f"scale_by_{name}_linesearch: no step" in capsys.readouterr().out


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_function_may_return_a_python_float(wrap):
    state = gradx.lbfgs().init(jnp.ones(2))
    value, grad = wrap(gradx.value_and_grad_from_state(lambda x: 1.5))(jnp.ones(2), state=state)
    assert value == 1.5 and value.dtype == np.float32 and not grad.any()


def test_misuse_is_named():
    x = jnp.ones(3)
    with pytest.raises(TypeError, match="needs 'value_fn'"):
        gradx.lbfgs().update(x, gradx.lbfgs().init(x), x, value=1.0, grad=x)
    with pytest.raises(ValueError, match="store_grad=True"):
        gradx.value_and_grad_from_state(bowl)(x, state=gradx.scale_by_backtracking_linesearch(5).init(x))
    with pytest.raises(ValueError, match="Use lbfgs"):
        gradx.bfgs().init(jnp.zeros(30_000))
    with pytest.raises(ValueError, match="memory_size"):
        gradx.lbfgs(memory_size=0)
    with pytest.raises(ValueError, match="another structure"):
        gradx.scale_by_lbfgs().update({"b": x}, gradx.scale_by_lbfgs().init({"a": x}), {"b": x})


def test_long_products_keep_their_digits():
    vector = np.full(3_000_001, 0.1, np.float32)
    np.testing.assert_allclose(jax.jit(inner)(vector, vector), 30_000.01, rtol=2e-5)
