import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.modern.views import View
from tests.modern.running import first_update, noise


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
