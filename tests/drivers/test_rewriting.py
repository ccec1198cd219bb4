"""The forms of convolutions and pooling for a CPU, against JAX's own operations."""

import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradx
from gradx.drivers import cache
from gradx.drivers.rewriting import convolutions, for_cpu, pooling, rewritten
from gradx.drivers.tracing import trace

pytestmark = pytest.mark.cpu_only
CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")
SLOW_OPERATIONS = ("stablehlo.convolution", "stablehlo.reduce_window", "stablehlo.select_and_scatter")


def seeds(default, thorough):
    return [*range(default), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(default, thorough))]


def whole_numbers(rng, shape, dtype=np.float32):
    """Sums of their products are exact in any order, and pooling meets many ties."""
    return rng.integers(-2, 3, shape).astype(dtype)


def random_convolution(rng):
    """A convolution, and the shapes of its operands."""
    rank = int(rng.choice([1, 2, 2, 3]))

    def each_axis(*choices):
        return tuple(rng.choice(choices, rank).tolist())

    sizes, taps, dilations = each_axis(3, 4, 6, 7), each_axis(1, 2, 3, 3), each_axis(1, 1, 2)
    padding = []
    for size, tap, dilation in zip(sizes, taps, dilations, strict=True):
        low, high = rng.integers(-1, 4, 2).tolist()
        padding.append((low, max(high, (tap - 1) * dilation + 1 - size - low)))
    groups, by_batch = int(rng.choice([1, 1, 2, 3])), rng.random() < 0.25
    channels, features = [(1, 1), (1, 2), (2, 5), (5, 1), (3, 3), (17, 18)][rng.integers(6)]
    batch = int(rng.integers(1, 4))
    lhs = (batch * groups, channels, *sizes) if by_batch else (batch, channels * groups, *sizes)
    rhs = (features * groups, channels, *taps)
    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    convolution = functools.partial(
        lax.conv_general_dilated,
        window_strides=each_axis(1, 1, 2, 3),
        padding=padding,
        lhs_dilation=each_axis(1, 1, 1, 2),
        rhs_dilation=dilations,
        dimension_numbers=lax.ConvDimensionNumbers(*specs),
        feature_group_count=1 if by_batch else groups,
        batch_group_count=groups if by_batch else 1,
    )
    return convolution, [
        np.take(shape, np.argsort(spec)) for shape, spec in [(lhs, specs[0]), (rhs, specs[1])]
    ]


def padded_first(convolution, lhs, rhs):
    """The same convolution by JAX, with the padding taken out of it. On jax 0.10, XLA can get a negative one wrong."""
    options, widths = convolution.keywords, [(0, 0, 0)] * lhs.ndim
    space = options["dimension_numbers"].lhs_spec[2:]
    for axis, (low, high), dilation in zip(space, options["padding"], options["lhs_dilation"], strict=True):
        widths[axis] = low, high, dilation - 1
    return convolution(lax.pad(lhs, lhs.dtype.type(0), widths), rhs, padding="VALID", lhs_dilation=None)


def with_gradients(function):
    def run(cotangent, *operands):
        out, pull_back = jax.vjp(function, *operands)
        return out, *pull_back(cotangent)

    return run


def assert_same(ours, theirs, tolerance=0.0):
    for mine, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (mine.shape, mine.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(np.float64(mine), np.float64(expected), tolerance, tolerance)


def compare(rng, function, shapes, dtype, *, mapped, special=(), reference=None):
    """Checks the value and the gradients, with the rewriting done either before or after the transformations."""
    out = jax.eval_shape(function, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    shapes, dtypes = [out.shape, *map(tuple, shapes)], [out.dtype, *[dtype] * len(shapes)]
    in_axes = [None] * len(shapes)
    if mapped:
        for index in rng.permutation(len(shapes))[: rng.integers(1, len(shapes) + 1)]:
            in_axes[index] = axis = int(rng.integers(len(shapes[index]) + 1))
            shapes[index] = (*shapes[index][:axis], 2, *shapes[index][axis:])
    operands = [whole_numbers(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    for value in special:
        operands[1][rng.random(shapes[1]) < 0.1] = value

    def transformed(function):
        return jax.vmap(with_gradients(function), tuple(in_axes)) if mapped else with_gradients(function)

    ours = transformed(for_cpu(function)) if rng.random() < 0.5 else for_cpu(transformed(function))
    assert_same(jax.jit(ours)(*operands), jax.jit(transformed(reference or function))(*operands))


@pytest.mark.parametrize("seed", seeds(6, 30))
def test_convolutions_match_jax(seed, monkeypatch):
    if seed % 3 == 2:  # As for images that are too large for patches.
        monkeypatch.setattr(convolutions, "_MOST_PATCH_BYTES", 0)
    rng = np.random.default_rng(seed)
    convolution, shapes = random_convolution(rng)
    dtype = [np.float32, np.float64, jnp.bfloat16, np.float32, np.float16][seed % 5]
    with jax.enable_x64(dtype is np.float64):
        reference = functools.partial(padded_first, convolution)
        compare(rng, convolution, shapes, dtype, mapped=seed % 2, reference=reference)


@pytest.mark.parametrize("seed", seeds(6, 18))
def test_pooling_matches_jax_at_ties_nans_and_infinities(seed, monkeypatch):
    if seed % 5 == 4:  # As for large images.
        monkeypatch.setattr(pooling, "_MOST_TRANSPOSED_BYTES", 0)
    rng = np.random.default_rng(seed)
    identity, combine = [(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)][seed % 3]
    window, strides = [1, *rng.integers(1, 4, 2).tolist(), 1], [1, *rng.integers(1, 4, 2).tolist(), 1]
    order = rng.permutation(4)
    pool = functools.partial(
        lax.reduce_window,
        init_value=identity,
        computation=combine,
        window_dimensions=np.take(window, order).tolist(),
        window_strides=np.take(strides, order).tolist(),
        padding=[tuple(rng.integers(0, window[axis], 2).tolist()) for axis in order],
        base_dilation=rng.choice([1, 1, 1, 2], 4).tolist(),
        # JAX has no gradient for a dilated maximum.
        window_dilation=rng.choice([1, 2] if combine is lax.add else [1], 4).tolist(),
    )
    dtype = [np.float32, jnp.bfloat16, np.float64, np.float32, np.float16][seed % 5]
    special = (np.nan, np.inf, -np.inf) if seed % 2 else ()
    shape = np.take([rng.choice([1, 2]), 6, 7, rng.choice([1, 3])], order)
    with jax.enable_x64(dtype is np.float64):
        compare(rng, pool, [shape], dtype, mapped=seed % 4 > 1, special=special)


@pytest.mark.parametrize(
    ("channels", "features", "groups", "stride"), [(2, 5, 1, 1), (9, 1, 1, 2), (3, 3, 3, 2)], ids=str
)
def test_a_nan_in_an_image_reaches_only_what_reads_it(channels, features, groups, stride):
    def convolution(x, kernel):
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", None, None, CHANNELS_LAST, groups)

    x, kernel = np.ones((2, 10, 10, channels), "f"), np.ones((3, 3, channels // groups, features), "f")
    x[0, 0, 0, 0], x[1, -1, -1, 1] = np.nan, np.inf  # With a stride of 2, no window reads the second.
    operands = np.ones(jax.eval_shape(convolution, x, kernel).shape, "f"), x, kernel
    ours = jax.jit(with_gradients(for_cpu(convolution)))(*operands)
    assert_same(ours, jax.jit(with_gradients(convolution))(*operands))
    assert np.isnan(ours[2][0, 0, 0, 0]) and np.isfinite(ours[2][1, 1]).all()


@pytest.mark.parametrize("stride", [1, 2])
def test_a_nan_that_is_read_shows_in_the_gradient_of_its_own_channel_alone(stride):
    def convolution(x, kernel):
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=CHANNELS_LAST)

    x, kernel = np.ones((2, 9, 9, 8), "f"), np.ones((3, 3, 8, 1), "f")
    x[0, 0, 0, 3] = np.nan
    operands = np.ones(jax.eval_shape(convolution, x, kernel).shape, "f"), x, kernel
    ours, theirs = (jax.jit(with_gradients(one))(*operands) for one in (for_cpu(convolution), convolution))
    assert_same(ours[:2], theirs[:2])
    assert_same(np.delete(ours[2], 3, axis=2), np.delete(theirs[2], 3, axis=2))
    assert np.isnan(ours[2][1, 1, 3, 0]) and np.isnan(theirs[2][1, 1, 3, 0])


def convolve(x, kernel, **options):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=CHANNELS_LAST, **options)


def layer(x, kernel):
    return lax.reduce_window(convolve(x, kernel), -np.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")


def small_operands(dtype=np.float32):
    rng = np.random.default_rng(0)
    return whole_numbers(rng, (2, 4, 4, 2), dtype), whole_numbers(rng, (3, 3, 2, 2), dtype)


def slow_operations(function, *operands):
    text = jax.jit(function).lower(*operands).as_text()
    return [name for name in SLOW_OPERATIONS if name in text]


@pytest.mark.parametrize(
    ("dtype", "result"),
    [(jnp.bfloat16, np.float32), (jnp.float8_e4m3fn, np.float32), (np.int8, np.int32), (np.complex64, None)],
)
def test_other_types(dtype, result):
    function, operands = functools.partial(convolve, preferred_element_type=result), small_operands(dtype)
    np.testing.assert_array_equal(jax.jit(for_cpu(function))(*operands), function(*operands), strict=True)


@pytest.mark.parametrize("groups", [1, 2])
def test_strict_settings_and_a_manual_mesh(groups):
    def function(x, kernel):
        x = convolve(x, kernel[:, :, : 2 // groups], feature_group_count=groups)
        return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")

    def slopes(function, x, kernel):
        return jax.grad(lambda kernel: function(x, kernel).sum())(kernel)

    specs = {"in_specs": (jax.P("rows"), jax.P()), "out_specs": jax.P()}
    mesh = jax.sharding.Mesh(jax.devices()[:1], ["rows"])
    ours = jax.jit(jax.shard_map(functools.partial(slopes, for_cpu(function)), mesh=mesh, **specs))
    operands = small_operands(jnp.bfloat16)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_same(ours(*operands), jax.jit(functools.partial(slopes, function))(*operands))


def test_an_empty_batch():
    x, kernel = small_operands()
    assert jax.jit(for_cpu(layer))(x[:0], kernel).shape == (0, 4, 4, 2)


def test_second_derivatives():
    def curvature(function, x, kernel):
        slope = jax.grad(lambda kernel: jnp.sum(function(x, kernel) ** 2))
        return jax.jvp(slope, (kernel,), (kernel,)), jax.grad(lambda kernel: slope(kernel).sum())(kernel)

    ours, theirs = (jax.jit(functools.partial(curvature, one)) for one in (for_cpu(layer), layer))
    assert_same(ours(*small_operands()), theirs(*small_operands()))


def with_custom_jvp(x, kernel):
    function = jax.custom_jvp(layer)
    function.defjvp(lambda primals, tangents: (function(*primals), 7 * tangents[0]))
    return function(x, kernel)


def with_custom_vjp(x, kernel):
    function = jax.custom_vjp(layer)
    function.defvjp(lambda *operands: (function(*operands), None), lambda _, g: (7 * g, None))
    return function(x, kernel)


NESTED = {
    "jit": jax.jit(jax.jit(layer)),
    "scan": lambda x, kernel: lax.scan(lambda x, _: (layer(x, kernel), None), x, length=2)[0],
    "cond": lambda x, kernel: lax.cond(x.size + x.sum() > 0, layer, lambda x, _: x, x, kernel),
    "checkpoint": jax.checkpoint(layer),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
}


@pytest.mark.parametrize("name", NESTED)
def test_it_reaches_any_depth_and_keeps_custom_rules(name):
    function, (x, kernel) = NESTED[name], small_operands()
    assert slow_operations(function, x, kernel) and not slow_operations(for_cpu(function), x, kernel)
    assert not slow_operations(for_cpu(with_gradients(function)), x, x, kernel)
    ours, theirs = (jax.jit(with_gradients(one))(x, x, kernel) for one in (for_cpu(function), function))
    assert_same(ours, theirs)


def test_it_reaches_into_a_while_loop():
    def function(x, kernel):
        return lax.while_loop(lambda x: layer(x, kernel).max() < 100, lambda x: layer(x, kernel), x)

    assert not slow_operations(for_cpu(function), *small_operands())
    assert_same(jax.jit(for_cpu(function))(*small_operands()), function(*small_operands()))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_the_same_program(platform):
    def text(wrap):
        function = jax.checkpoint(
            lambda *operands: layer(*operands) ** 2, policy=jax.checkpoint_policies.dots_saveable
        )
        step = jax.vmap(with_gradients(wrap(function)), (None, None, 0))
        x, kernel = small_operands()
        return (
            jax.jit(step).trace(x, x, np.stack([kernel] * 3)).lower(lowering_platforms=(platform,)).as_text()
        )

    assert text(for_cpu) == text(lambda function: function)


@pytest.mark.parametrize(("channels", "groups", "trials"), [(3, 1, 1), (8, 8, 1), (2, 1, 16)])
def test_large_images_take_no_copy_for_each_tap(channels, groups, trials):
    def loss(x, kernel):
        return jnp.sum(convolve(x, kernel, feature_group_count=groups) ** 2)

    # One trial's patches are 300 MB and 800 MB, or 13 MB for each of 16.
    x = jax.ShapeDtypeStruct((trials, 16 // trials, 256, 256, channels), "f")
    kernel = jax.ShapeDtypeStruct((trials, 5, 5, channels // groups, channels), "f")
    compiled = jax.jit(jax.vmap(jax.grad(for_cpu(loss), (0, 1)))).lower(x, kernel).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 4 * math.prod(x.shape)


def test_a_program_with_nothing_to_rewrite_is_left_as_it_is():
    jaxpr = jax.make_jaxpr(lambda x: lax.scan(lambda x, _: (jax.nn.relu(x @ x), None), x, length=2))(
        np.eye(2)
    )
    assert rewritten(jaxpr) is jaxpr


def test_the_function_is_traced_once_and_other_values_pass_through():
    calls = []

    def function(x, options):
        calls.append(options)
        return {
            "out": layer(x, options["kernel"]) if options["on"] else x,
            "name": options["name"],
            "size": 3,
        }

    x, kernel = small_operands()
    result = for_cpu(function)(x, options={"kernel": kernel, "on": True, "name": "a"})
    assert len(calls) == 1 and (result["name"], result["size"]) == ("a", 3)
    assert_same(result["out"], layer(x, kernel))


def image_loss(kernel, x):
    return jnp.mean(layer(x, kernel) ** 2)


def with_fit(kernel, x):
    return gradx.fit(image_loss, kernel, gradx.sgd(0.01), x, 3).params


def with_sweep(kernel, x):
    space = gradx.grid(learning_rate=[1e-9, 0.01])
    return gradx.sweep(image_loss, kernel, gradx.sgd, x, space, 3, chunk_size=2).best.params


def three_steps(kernel, x, rate=0.01):
    return lax.fori_loop(0, 3, lambda _, kernel: kernel - rate * jax.grad(image_loss)(kernel, x), kernel)


def with_map_trials(kernel, x):
    return gradx.map_trials(lambda rate: three_steps(kernel, x, rate), gradx.grid(rate=[0.01, 0.02]))[0]


def with_minimize(kernel, x):
    return gradx.minimize(image_loss, kernel, args=(x,), optimizer=gradx.sgd(0.01), max_steps=3).x


@pytest.mark.parametrize(
    "train",
    [with_fit, jax.jit(with_fit), with_sweep, with_map_trials, with_minimize],
    ids=["fit", "jit of fit", "sweep", "map_trials", "minimize"],
)
def test_each_driver_runs_the_quick_forms(train, monkeypatch):
    rng, forms = np.random.default_rng(0), mock.Mock(wraps=convolutions._each_group)
    kernel, x = (rng.normal(size=shape).astype(np.float32) for shape in [(3, 3, 2, 2), (2, 5, 4, 2)])
    monkeypatch.setattr(convolutions, "_each_group", forms)
    cache.clear()
    assert_same(train(kernel, x), three_steps(kernel, x), 1e-4)
    assert forms.called


def test_running_a_program_leaves_what_it_is_known_by():
    first, second = (trace(layer, *small_operands()) for _ in range(2))
    assert not slow_operations(first.__call__, *small_operands())
    assert first.program == second.program
    assert first.program.jaxpr.eqns[0].primitive is lax.conv_general_dilated_p
