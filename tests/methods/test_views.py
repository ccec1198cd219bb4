import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.core import boundary
from gradx.core.views import Matrices, View
from tests.helpers import import_nnx
from tests.methods.running import first_update, noise


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x))
        return nn.Dense(8, name="down")(nn.Dense(24, name="qkv")(x)), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Conv(8, (3,))(nn.Embed(11, 6)(tokens))
        x = nn.Conv(8, (3, 3), name="image")(x[None])[0]
        x, _ = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=3)(name="stack")(x, None)
        return nn.Dense(11, name="lm_head")(Block(name="block")(x)[0])


def taken(params, *matrices):
    return {path: shape for path, shape in gradx.matrix_shapes(params, *matrices).items() if shape}


def zeros(shapes):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype) if hasattr(x, "shape") else x, shapes)


def test_a_flax_model_is_understood():
    params = zeros(jax.eval_shape(Model().init, jax.random.key(0), jnp.zeros((1, 5), int)))["params"]
    expected = {"Conv_0/kernel": (1, 18, 8), "image/kernel": (1, 72, 8)}
    for name, layers in {"block": 1, "stack": 3}.items():
        expected |= {
            f"{name}/attention/{part}/kernel": (layers, 8, 8) for part in ("query", "key", "value", "out")
        }
        expected |= {f"{name}/qkv/kernel": (3 * layers, 8, 8), f"{name}/down/kernel": (layers, 24, 8)}
    assert taken(params) == expected
    assert taken(params, "all") == expected | {"Embed_0/embedding": (1, 11, 6), "lm_head/kernel": (1, 8, 11)}


def test_equinox_puts_outputs_first():
    def model(key):
        layers = (
            eqx.nn.Linear(3, 5, key=key),
            eqx.nn.Conv2d(2, 6, 3, key=key),
            eqx.nn.Conv1d(2, 6, 3, key=key),
        )
        return dict(zip(("dense", "stem", "conv"), layers, strict=True))

    params = zeros(eqx.filter_eval_shape(model, jax.random.key(0)))
    assert taken(params) == {"dense/weight": (1, 3, 5), "stem/weight": (1, 18, 6), "conv/weight": (1, 6, 6)}


def unfolded(params, matrices="all", either_way=False):
    """For each leaf taken, its shape as (matrices, inputs, outputs), and the order in which its axes are read."""
    ctx = boundary.open_params(zeros(params))
    return [(view.shape, view.order) for view in Matrices.of(matrices).views(ctx, either_way) if view]


def stacked(views, layers):
    return [((layers * n, *sides), (0, *(axis + 1 for axis in order))) for (n, *sides), order in views]


def in_order(inputs, outputs, rank):
    return (1, inputs, outputs), tuple(range(rank))


# For 16 features in: the class in Linen and in NNX, its arguments, the axes of a sample, and the right views.
FLAX = {
    "dense": ("Dense Linear", (32,), {}, 0, [in_order(16, 32, 2)]),
    "conv 3": ("Conv Conv", (32, (3,)), {}, 1, [in_order(48, 32, 3)]),
    "conv 1 x 7": ("Conv Conv", (32, (1, 7)), {}, 2, [in_order(112, 32, 4)]),
    "conv 3 x 3": ("Conv Conv", (16, (3, 3)), {}, 2, [in_order(144, 16, 4)]),
    "conv 3-d": ("Conv Conv", (32, (2, 3, 3)), {}, 3, [in_order(288, 32, 5)]),
    "depthwise": ("Conv Conv", (16, (3, 3)), {"feature_group_count": 16}, 2, [in_order(9, 16, 4)]),
    "transposed": ("ConvTranspose ConvTranspose", (32, (3,)), {}, 1, [in_order(48, 32, 3)]),
    "transposed 2 x 4": ("ConvTranspose ConvTranspose", (32, (2, 4)), {}, 2, [in_order(128, 32, 4)]),
    "transposed kernel": (
        "ConvTranspose ConvTranspose", (32, (3, 3)), {"transpose_kernel": True}, 2, [((1, 144, 32), (0, 1, 3, 2))],
    ),
    "heads": ("DenseGeneral LinearGeneral", ((4, 8),), {}, 0, [in_order(16, 32, 3)]),
}  # fmt: skip
ATTENTION = [in_order(16, 8, 3), in_order(8, 16, 3), in_order(16, 8, 3), in_order(16, 8, 3)]
KEY = jax.random.key(0)


def linen_params(make, sample, layers, axis=0):
    """A layer's params alone, in a `Sequential`, and stacked by `scan` under a misleading name."""

    class Body(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x, make(name="norm")(x)

    def shapes(module, *others):
        return jax.eval_shape(module.init, KEY, sample, *others)

    scanned = nn.scan(Body, {"params": axis}, split_rngs={"params": True}, length=layers)()
    return shapes(make()), shapes(nn.Sequential([make()])), shapes(scanned, None)


def nnx_params(make, layers):
    nnx = import_nnx()

    def stack():
        rngs = nnx.Rngs(0)
        return nnx.scan(lambda key: make(rngs=nnx.Rngs(key)), in_axes=0, out_axes=0)(
            jax.random.split(rngs(), layers)
        )

    models = lambda: make(rngs=nnx.Rngs(0)), lambda: nnx.Sequential(make(rngs=nnx.Rngs(0))), stack  # fmt: skip
    return [jax.eval_shape(lambda model=model: nnx.state(model(), nnx.Param)) for model in models]


def flax_params(library, name, layers=3, **changes):
    classes, arguments, options, axes, _ = FLAX[name]
    if library == "linen":
        make = functools.partial(getattr(nn, classes.split()[0]), *arguments, **options, **changes)
        return linen_params(make, jnp.zeros((1, *[8] * axes, 16)), layers)
    make = functools.partial(getattr(import_nnx(), classes.split()[1]), 16, *arguments, **options, **changes)
    return nnx_params(make, layers)


def assert_read(three, expected, layers=3):
    assert list(map(unfolded, three)) == [expected, expected, stacked(expected, layers)]


both_flaxes = pytest.mark.parametrize("library", ["linen", "nnx"])


@both_flaxes
@pytest.mark.parametrize("name", FLAX)
def test_a_flax_kernel_is_read_by_its_bias(library, name):
    assert_read(flax_params(library, name), FLAX[name][-1])


@both_flaxes
@pytest.mark.parametrize("name", ["conv 3", "conv 1 x 7", "conv 3 x 3", "transposed", "heads"])
def test_without_a_bias_it_is_refused(library, name):
    for params in flax_params(library, name, use_bias=False):
        with pytest.raises(ValueError, match=r"kernel' has shape .* neither a layer nor a bias .*by_path"):
            unfolded(params)


@both_flaxes
@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("layers", [3, 4, 16])  # As many as a head's features, and as the inputs.
def test_flax_s_attention_needs_no_bias(library, use_bias, layers):
    if library == "linen":
        make = functools.partial(nn.MultiHeadDotProductAttention, 2, qkv_features=8, use_bias=use_bias)
        three = linen_params(make, jnp.zeros((1, 5, 16)), layers)
    else:
        three = nnx_params(
            functools.partial(import_nnx().MultiHeadAttention, 2, 16, 8, use_bias=use_bias), layers
        )
    assert_read(three, ATTENTION, layers)


@both_flaxes
def test_a_flax_embedding_is_not_hidden(library):
    if library == "linen":
        three = linen_params(functools.partial(nn.Embed, 11, 6), jnp.zeros(5, int), 3)
    else:
        three = nnx_params(functools.partial(import_nnx().Embed, 11, 6), 3)
    assert_read(three, [in_order(11, 6, 2)])
    assert not any(unfolded(params, "hidden") for params in three)


def test_an_unshared_convolution_is_a_matrix_for_each_position():
    three = linen_params(functools.partial(nn.ConvLocal, 32, (3,)), jnp.zeros((1, 8, 16)), 3)
    assert_read(three, stacked([in_order(48, 32, 2)], 8))


def test_a_stacked_norm_shows_that_its_neighbours_are_stacked():
    def block(use_bias, name=None):
        return nn.Sequential([nn.RMSNorm(), nn.Dense(32, use_bias=use_bias)], name=name)

    for use_bias in (False, True):  # With 16 layers, the bias would also fit 16 heads.
        three = linen_params(functools.partial(block, use_bias), jnp.zeros(16), 16)
        assert_read(three, [in_order(16, 32, 2)], 16)
    with pytest.raises(ValueError, match="neither a layer nor a bias"):
        unfolded(flax_params("linen", "dense", 16)[2])


def test_a_stack_along_another_axis_is_refused():
    with pytest.raises(ValueError, match=r"has shape \(16, 3, 16\), and neither"):
        unfolded(linen_params(functools.partial(nn.Dense, 16), jnp.zeros(16), 3, axis=1)[2])


def outputs_first(inputs, outputs, rank):
    return (1, inputs, outputs), (*range(1, rank), 0)


EQUINOX = {
    "Linear": ((16, 32), [outputs_first(16, 32, 2)]),
    "Conv1d": ((16, 32, 3), [outputs_first(48, 32, 3)]),
    "Conv2d": ((16, 32, (1, 7)), [outputs_first(112, 32, 4)]),
    "Conv3d": ((16, 2, 3), [outputs_first(432, 2, 5)]),
    "ConvTranspose1d": ((16, 32, 3), [outputs_first(48, 32, 3)]),
    "ConvTranspose2d": ((16, 32, 2), [outputs_first(64, 32, 4)]),
    "ConvTranspose3d": ((16, 32, (1, 2, 3)), [outputs_first(96, 32, 5)]),
    "MultiheadAttention": ((2, 16, 6), [outputs_first(n, 16, 2) for n in (16, 6, 16, 16)]),
    "Embedding": ((11, 6), [in_order(11, 6, 2)]),
    "GRUCell": ((5, 4), [outputs_first(5, 12, 2), outputs_first(4, 12, 2)]),
    "LSTMCell": ((5, 4), [outputs_first(5, 16, 2), outputs_first(4, 16, 2)]),
}


def equinox_params(make, layers=3):
    models = [
        make,
        lambda key: eqx.nn.Sequential([eqx.nn.Lambda(jax.nn.relu), make(key)]),
        lambda key: {"norm": eqx.filter_vmap(make)(jax.random.split(key, layers))},
    ]
    return [eqx.filter(zeros(eqx.filter_eval_shape(model, KEY)), eqx.is_inexact_array) for model in models]


@pytest.mark.parametrize("name", EQUINOX)
def test_an_equinox_weight_is_read_by_its_layer(name):
    arguments, expected = EQUINOX[name]
    for options in [{}] if name in ("MultiheadAttention", "Embedding") else [{}, {"use_bias": False}]:
        three = equinox_params(
            lambda key, options=options: getattr(eqx.nn, name)(*arguments, **options, key=key)
        )
        assert_read(three, expected)
        assert [bool(unfolded(params, "hidden")) for params in three] == [name != "Embedding"] * 3


def test_equinox_s_other_fields_are_not_matrices():
    def make(key):
        layers = [eqx.nn.LayerNorm((4, 5), use_bias=False), eqx.nn.GroupNorm(2, 4), eqx.nn.PReLU(jnp.ones(4))]
        return eqx.nn.Sequential([*layers, eqx.nn.WeightNorm(eqx.nn.Conv1d(2, 4, 3, key=key))])

    assert_read(equinox_params(make), [outputs_first(6, 4, 3)])


def test_a_field_that_a_subclass_adds_is_read_like_any_other():
    class Adapted(eqx.nn.Linear):
        down: jax.Array

        def __init__(self, key):
            super().__init__(3, 5, key=key)
            self.down = jnp.zeros((3, 2))

    assert unfolded(eqx.filter_eval_shape(Adapted, KEY)) == [outputs_first(3, 5, 2), in_order(3, 2, 2)]


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"weight": (32, 16, 3), "bias": (32,)}, [outputs_first(48, 32, 3)]),
        ({"weight": (32, 16, 3, 3), "bias": (32, 1, 1)}, [outputs_first(144, 32, 4)]),
        ({"weight": (3, 32, 16), "bias": (3, 32)}, stacked([outputs_first(16, 32, 2)], 3)),
        ({"weight": (32, 16, 1, 1)}, [outputs_first(16, 32, 4)]),
        ({"weight": (3, 32), "bias": (3, 32)}, []),
        ({"w": (3, 16, 32), "b": (3, 32)}, stacked([in_order(16, 32, 2)], 3)),
        ({"w": (32, 16), "b": (32,)}, [outputs_first(16, 32, 2)]),
        ({"w": (4, 4), "b": (4, 4)}, [in_order(4, 4, 2)] * 2),
        ({"kernel": (1, 1, 16, 32)}, [in_order(16, 32, 4)]),
        ({"kernel": (3, 16, 1)}, []),
        ({"up": (3, 16, 32), "mlp_norm": (3, 16)}, stacked([in_order(16, 32, 2)], 3)),
    ],
)
def test_plain_dicts_are_read_likewise(shapes, expected):
    assert (
        unfolded({"conv": {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}}) == expected
    )


def test_factors_lie_as_in_states_of_0_1():
    layers = eqx.filter_eval_shape(lambda: [eqx.nn.Embedding(11, 6, key=KEY), eqx.nn.GRUCell(5, 4, key=KEY)])
    for rule in (gradx.scale_by_soap(), gradx.scale_by_shampoo(), gradx.scale_by_kron()):
        embedding, cell = jax.eval_shape(rule.init, layers).left
        assert (embedding.weight.shape, cell.weight_ih.shape) == ((1, 6, 6), (1, 12, 12))


def test_nnx_s_optimizer_steps_on_a_kernel_as_on_its_matrix_though_the_bias_is_frozen():
    nnx = import_nnx()
    model = nnx.Sequential(nnx.Conv(4, 8, (1, 7), kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, gradx.frozen(gradx.normuon(1), "*bias"), wrt=nnx.Param)
    grads = jax.tree.map(lambda leaf: noise(*leaf.shape), nnx.state(model, nnx.Param))
    optimizer.update(model, grads)
    expected = first_update(gradx.normuon(1), noise(28, 8))
    np.testing.assert_allclose(model.layers[0].kernel[...].reshape(28, 8), expected, atol=1e-5)


def test_muon_steps_on_an_equinox_convolution_as_on_its_matrix():
    grads = eqx.nn.Sequential([eqx.nn.Conv1d(16, 32, 3, key=KEY)])
    tx, weight = gradx.orthogonalize(), grads.layers[0].weight
    expected = first_update(tx, weight.reshape(32, 48).T).T.reshape(weight.shape)
    np.testing.assert_allclose(first_update(tx, grads).layers[0].weight, expected, atol=1e-5)


def test_init_refuses_and_the_error_s_remedy_works():
    params = {"conv": {"kernel": noise(3, 3, 4, 8)}}
    for make in (
        functools.partial(gradx.muon, matrices="hidden"),
        gradx.normuon,
        gradx.soap,
        gradx.shampoo,
        gradx.kron,
    ):
        with pytest.raises(ValueError, match=r"MatrixAxes\(\(0, 1, 2\), \(3,\)\).*by_path\({'conv/kernel'"):
            make(0.1).init(params)
    labels = gradx.by_path({"conv/kernel": gradx.MatrixAxes((0, 1, 2), (3,))}, default="hidden")
    assert taken(params, labels) == {"conv/kernel": (1, 36, 8)}
    assert (
        jax.eval_shape(gradx.mars(0.1).init, params).previous_gradient["conv"]["kernel"].size
    )  # It has no view.


PARAMS = {"a": noise(2, 3, 4), "b": {"c": noise(3, 4), "d": noise(4)}}
SIDEWAYS = gradx.MatrixAxes((0, 2), 1)


@pytest.mark.parametrize(
    "matrices",
    [
        {"a": SIDEWAYS, "b": "2d"},
        {"a": SIDEWAYS, "b": {"c": gradx.MatrixAxes(), "d": None}},
        gradx.by_path({"a": SIDEWAYS}, default="all"),
        lambda params: jax.tree.map(lambda leaf: SIDEWAYS if leaf.ndim == 3 else "hidden", params),
    ],
)
def test_every_way_to_choose(matrices):
    assert gradx.matrix_shapes(PARAMS, matrices) == {"a": (1, 8, 3), "b/c": (1, 3, 4), "b/d": None}


@pytest.mark.parametrize(
    ("matrices", "message"),
    [
        (gradx.MatrixAxes(), r"'b/d' has shape \(4,\)"),
        (gradx.MatrixAxes(0, -3), "'a' has shape"),
        (gradx.MatrixAxes(parts=2), "3 outputs, so it is not 2 equal parts"),
        ("b/*", "use gradx.by_path"),
        ({"a": "all"}, "nothing for 'b/c'"),
    ],
)
def test_a_bad_choice_names_the_leaf(matrices, message):
    with pytest.raises(ValueError, match=message):
        gradx.soap(0.1, matrices=matrices).init(PARAMS)


def test_blocks_are_slices_and_can_be_put_back():
    leaf = noise(10, 2, 7)
    view = View.of(leaf.shape, gradx.MatrixAxes(2, 0, parts=2), "").cut(4)
    blocks = view.matrices(leaf)
    assert blocks.shape == (16, 4, 3)
    np.testing.assert_array_equal(blocks[8 + 4 + 2, :3], leaf[5:8, 1, 4:].T)
    np.testing.assert_array_equal(view.restore(blocks), leaf)


def test_a_fused_stack_is_so_many_separate_matrices():
    stack = noise(2, 3, 9)
    apart = [[layer[:, i : i + 3] for i in (0, 3, 6)] for layer in stack]
    updates = first_update(gradx.orthogonalize(), {"qkv": stack, "apart": apart})
    np.testing.assert_allclose(updates["qkv"], [np.hstack(layer) for layer in updates["apart"]], atol=1e-5)
