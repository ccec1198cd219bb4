import re
import runpy
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import gradx
from tests.catalogue import BY_NAME, CATALOGUE, DEFAULT
from tests.helpers import assert_close, random_tree, scan, thorough_except

SHAPES, SPECS = (
    {"kernel": (8, 12), "bias": (12,)},
    {"dense": {"kernel": P("rows", "columns"), "bias": P("columns")}},
)
PARAMS, GRADS = ({"dense": random_tree(seed, SHAPES)} for seed in (0, 1))
CLIPPED = gradx.chain(gradx.clip_by_global_norm(1.0), gradx.adamw(0.1))
MODES = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
both_modes = pytest.mark.parametrize("mode", MODES)


def mesh_of(mode, shape=(2, 2)):
    return jax.make_mesh(shape, ("rows", "columns"), (MODES[mode],) * 2)


def placed(tree, mesh, specs=SPECS):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def stepper(tx, extra=None):
    def step(params, state, grads):
        # The gradient changes from step to step, as the params do.
        grads = gradx.tree.add(grads, params)
        updates, state = tx.update(grads, state, params, **extra(grads, params) if extra else {})
        return gradx.apply_updates(params, updates), state

    return jax.jit(step)


def three_steps(step, params, state, grads):
    for _ in range(3):
        params, state = step(params, state, grads)
    return params, state


def assert_same_shardings(actual, expected):
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), (
            jax.tree_util.keystr(path),
            a.sharding,
            b.sharding,
        )


def collectives(step, *arguments):
    text = step.lower(*arguments).compile().as_text()
    return re.findall(
        r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)[\w-]*\(", text
    )


@pytest.mark.parametrize("entry", CATALOGUE, ids=lambda entry: entry.name)
def test_catalogue_in_explicit_mode(entry):
    check_on_a_mesh(entry, "explicit")


@pytest.mark.parametrize("name", thorough_except(DEFAULT, BY_NAME))
def test_catalogue_in_auto_mode(name):
    check_on_a_mesh(BY_NAME[name], "auto")


def check_on_a_mesh(entry, mode):
    tx, mesh = entry.build(), mesh_of(mode)
    step, (params, grads) = stepper(tx, entry.extra), (placed(tree, mesh) for tree in (PARAMS, GRADS))
    first = tx.init(params)
    for path, slot in jax.tree.leaves_with_path(first):
        if slot.shape == SHAPES.get(name := getattr(path[-1], "key", None)):
            assert_same_shardings(slot, params["dense"][name])
    if mode == "explicit":
        # Shardings are types here, so tracing shows them. `test_numbers_in_explicit_mode` also runs some.
        after = jax.make_jaxpr(step)(params, first, grads).out_avals
        assert [x.sharding.spec for x in after] == [
            jax.typeof(x).sharding.spec for x in jax.tree.leaves((params, first))
        ]
        return
    end = three_steps(step, params, first, grads)
    assert_same_shardings(end, (params, first))
    alone = three_steps(step, PARAMS, tx.init(PARAMS), GRADS)[0]
    # Eigenvectors of nearby eigenvalues amplify the rounding of a sum taken in another order.
    assert_close(end[0], alone, 1e-3, 1e-3 if entry.name == "soap" else 1e-4)


SOME = [
    CLIPPED,
    gradx.adafactor(0.1, 2),
    gradx.sm3(0.1),
    gradx.MultiSteps(gradx.lamb(0.1), 2),
    gradx.muon(0.1),
]


@pytest.mark.parametrize("tx", SOME)
def test_numbers_in_explicit_mode(tx):
    params, grads = (placed(tree, mesh_of("explicit")) for tree in (PARAMS, GRADS))
    expected = three_steps(stepper(tx), PARAMS, tx.init(PARAMS), GRADS)[0]
    assert_close(three_steps(stepper(tx), params, tx.init(params), grads)[0], expected, 1e-3, 1e-4)


@both_modes
@pytest.mark.parametrize("tx", SOME)
def test_init_under_jit_and_abstract_state_shard_as_eager_init_does(tx, mode):
    params = placed(gradx.tree.cast(PARAMS, jnp.bfloat16), mesh_of(mode))
    eager = tx.init(params)
    assert_same_shardings(jax.jit(tx.init)(params), eager)
    described = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params)
    assert_same_shardings(gradx.abstract_state(tx, described), eager)
    chex.assert_trees_all_equal_shapes_and_dtypes(gradx.abstract_state(tx, described), eager)


@both_modes
def test_factored_slots_keep_their_axis(mode):
    state = gradx.adafactor(0.1, 2).init(placed(PARAMS, mesh_of(mode)))
    assert [slot["dense"]["kernel"].sharding.spec for slot in (state.v_row, state.v_col)] == [
        P("rows"),
        P("columns"),
    ]


@both_modes
def test_collectives(mode):
    params, adamw = placed(PARAMS, mesh_of(mode)), gradx.adamw(0.1)
    assert collectives(stepper(adamw), params, adamw.init(params), params) == []
    found = collectives(stepper(CLIPPED), params, CLIPPED.init(params), params)
    assert 1 <= len(found) <= 2
    assert all(kind == "all-reduce" and not re.search(r"\[\d", shapes) for shapes, kind in found)


@both_modes
@pytest.mark.parametrize("tx", [*SOME, gradx.soap(0.1)])
def test_shard_state(tx, mode):
    mesh = mesh_of(mode, (4, 1))
    square = {"dense": random_tree(0, {"kernel": (12, 12), "bias": (12,)})}
    grads = {"dense": random_tree(1, {"kernel": (12, 12), "bias": (12,)})}
    params, sharded = placed(square, mesh, P()), gradx.shard_state(tx, mesh, "rows")
    first = sharded.init(params)
    end = three_steps(stepper(sharded), params, first, placed(grads, mesh, P()))
    assert_close(end[0], three_steps(stepper(tx), square, tx.init(square), grads)[0], 1e-3, 1e-3)
    assert_same_shardings(end, (params, first))
    arrays = [slot for slot in jax.tree.leaves(first) if slot.size > 4]
    assert [4 * slot.addressable_shards[0].data.nbytes for slot in arrays] == [slot.nbytes for slot in arrays]
    assert_same_shardings(gradx.abstract_state(sharded, params), first)


def test_shard_state_eagerly_and_inside_a_chain():
    mesh = mesh_of("auto", (4, 1))
    tx, params = gradx.shard_state(gradx.adam(0.5), mesh, "rows"), placed(PARAMS, mesh, P())
    updates, state = gradx.replace(tx, learning_rate=0.25).update(params, tx.init(params), params)
    assert_close(updates, jax.tree.map(lambda leaf: -0.25 * np.sign(leaf), PARAMS), 1e-4)
    assert not state.mu["dense"]["bias"].is_fully_replicated
    with pytest.raises(TypeError, match="outermost"):
        gradx.chain(gradx.clip(1), tx).init(params)


@pytest.mark.parametrize("size", [1, 1e30])
@pytest.mark.parametrize(
    ("tx", "extra"),
    [
        (gradx.clip_by_global_norm(1.0, axis_name=("rows", "columns")), {}),
        (
            gradx.apply_if_finite(gradx.chain(CLIPPED, gradx.clip_by_block_rms(0.05), gradx.lars(1)), 1),
            {"axis_name": ("rows", "columns")},
        ),
    ],
)
def test_norms_inside_shard_map(tx, extra, size):
    # The bias is replicated along one axis, and must still count once.
    def step(params, grads, extra=extra):
        return tx.update(grads, tx.init(params), params, **extra)[0]

    grads = gradx.tree.scale(size, GRADS)
    mapped = jax.jit(jax.shard_map(step, mesh=mesh_of("auto"), in_specs=(SPECS, SPECS), out_specs=SPECS))
    assert_close(
        mapped(PARAMS, grads),
        step(PARAMS, grads, {}) if extra else gradx.tree.scale(1 / gradx.tree.norm(grads), grads),
        atol=0,
    )


@pytest.mark.parametrize("order", [1, 2, "inf"])
def test_norms_inside_pmap(order):
    tree = random_tree(0, {"a": (4, 3), "b": (4,)})
    assert_close(
        jax.pmap(lambda x: gradx.tree.norm(x, order, axis_name="i"), "i")(tree), gradx.tree.norm(tree, order)
    )


def test_without_an_axis_name_each_shard_has_its_own_norm():
    norms = jax.shard_map(
        lambda x: gradx.tree.norm([1.0, x])[None],
        mesh=mesh_of("auto"),
        in_specs=P("rows"),
        out_specs=P("rows"),
    )
    assert_close(norms(jnp.array([0.0, 2, 2, 2])), np.sqrt([5, 9]))


def test_a_rule_that_needs_whole_leaves_refuses_shards():
    tx = gradx.adafactor(0.1)
    with pytest.raises(ValueError, match="scale_by_factored_rms cannot work on one shard"):
        jax.pmap(lambda x: tx.update(x, tx.init(x), x, axis_name="i"), "i")(jnp.ones(4))


def test_a_checkpoint_moves_to_a_mesh_of_another_shape(tmp_path):
    tx, grads = gradx.chain(CLIPPED, gradx.adafactor(0.1, 2)), {"dense": random_tree(1, SHAPES, steps=3)}
    halfway = scan(tx, placed(PARAMS, mesh_of("auto")), grads)[:2]
    params = placed(PARAMS, mesh_of("auto", (1, 4)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", halfway)
        checkpointer.wait_until_finished()
        params, state = checkpointer.restore(tmp_path / "saved", (params, gradx.abstract_state(tx, params)))
    assert state.mu["dense"]["kernel"].addressable_shards[0].data.shape == (8, 3)
    assert_close(scan(tx, params, grads, state)[0], scan(tx, halfway[0], grads, halfway[1])[0], 1e-4, 1e-5)


def test_the_example(monkeypatch):
    monkeypatch.setattr("sys.argv", ["several_devices.py"])
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "several_devices.py"))
    assert names["share"] == 0.25
    assert names["run"].losses[-1] < 0.05 and names["result"].best.score < 0.05
