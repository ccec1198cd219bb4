"""The folders that each format version wrote, which `record.py` made, resume to the results of their day."""

import dataclasses
import functools
import shutil
from types import SimpleNamespace

import numpy as np
import optax
import pytest

import gradx
from gradx.sweeps.description import describe_column
from gradx.sweeps.format_1 import find_points, missing_parts
from gradx.sweeps.strategies import continued
from tests.checkpoint import record
from tests.sweeps.problems import training
from tests.checkpoint.record import HERE, STUDIES, summary
from tests.training.problems import assert_close, contents

VERSIONS = [1, 2, 3]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored") / "widths=[64, 64]"
    for version in VERSIONS:
        shutil.unpack_archive(HERE / f"folders-v{version}.zip", root / str(version))
    return root


@pytest.mark.parametrize("name", STUDIES)
def test_a_stored_folder_resumes(stored, name, tmp_path):
    for version in VERSIONS:
        root = shutil.copytree(stored / str(version) / name, tmp_path / f"[{version}]")
        with np.load(root / "result.npz") as saved:
            expected = list(saved.values())
        for folder in ("finished", "half"):
            assert_close(summary(STUDIES[name](checkpoint_dir=root / folder)), expected, 1e-4)
            assert {path.suffix for path in (root / folder).glob("snapshot*")} == {".npz"}
            assert_close(summary(gradx.load(root / folder, like=model_of(name))), expected, 1e-4)


def model_of(name):
    return STUDIES[name].args[1](*[None] * ("sweep" in name))


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["fit", "fit-many", "fit-equinox", "fit-nnx", "sweep"])
def test_a_stored_folder_loads_as_it_is(stored, version, name):
    folder, like = stored / str(version) / name / "finished", model_of(name)
    with np.load(folder.with_name("result.npz")) as saved:
        expected = list(saved.values())
    if version < 3 and name == "sweep":
        with pytest.raises(gradx.CheckpointError, match="Make the call of sweep that wrote it once more"):
            gradx.load(folder)
    elif version < 3 and name != "fit-many":
        with pytest.warns(RuntimeWarning, match="eval_params is None"):
            run = gradx.load(folder, like)
        assert_close(summary(dataclasses.replace(run, eval_params=run.params)), expected)
        assert STUDIES[name](steps=1, state=run.state).step == 21
    else:
        assert_close(summary(gradx.load(folder, like)), expected)


@pytest.mark.parametrize("version", VERSIONS[:2])
@pytest.mark.parametrize("rates", [[0.001, 0.01, 0.03, 0.1, 0.2], [0.0001, 0.001, 0.01, 0.02, 0.03, 0.1]])
def test_a_stored_folder_grows(stored, version, rates, tmp_path):
    def grown(**where):
        space, options = gradx.grid(learning_rate=rates), {"strategy": gradx.halving(2), "seeds": 2}
        return gradx.sweep(
            record.loss, record.init, gradx.adam, record.DATA, space, 20, 2, **options, **where
        )

    folder = shutil.copytree(stored / str(version) / "sweep" / "finished", tmp_path / "sweep")
    with training() as steps:
        result = grown(checkpoint_dir=folder)
    with training() as afresh:
        assert_close(summary(result), summary(grown()), 1e-4)
    assert sum(steps) < sum(afresh)


def test_a_default_halving_of_format_1_keeps_its_geometric_rounds():
    saved = {"steps": 405, "strategy": {"name": "Halving", "factor": 3, "min_steps": None}}
    parts = missing_parts(saved, 243, gradx.halving())
    assert parts["strategy"] == {"name": "GentleHalving"}
    for points, sizes in [(243, [243, 81, 27, 9, 3]), (486, [486, 162, 54, 18, 6])]:
        rounds = continued(parts["rounds"], gradx.halving().rounds(points, 405))
        assert [one[:2] for one in rounds] == list(zip([5, 15, 45, 135, 405], sizes, strict=True))


def test_a_grid_of_format_1_is_found_inside_a_larger_one():
    old, new = (
        gradx.grid(a=[1.0, 3.0], b=["x", "z"], c=5),
        gradx.grid(a=[1.0, 2.0, 3.0], b=["x", "y", "z"], c=[4, 5]),
    )
    saved = [describe_column(name, old[name], one) for name, one in old.dimensions.items()]
    rows = find_points(saved, 4, SimpleNamespace(space=new, chosen=lambda: np.arange(18)))
    assert [new[row] for row in rows] == list(old)


def penalised(params, batch):
    return record.loss(params, batch) + 30 * (params["w"] ** 2).sum()


@pytest.mark.parametrize("version", VERSIONS[:2])
@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("fit", functools.partial(record.fit, penalised, lambda: {"w": np.ones(2)}, gradx.adam(0.1))),
        ("fit", functools.partial(record.fit, record.loss, lambda: {"w": -np.ones(2)}, gradx.adam(0.1))),
        ("fit", functools.partial(record.fit, record.loss, lambda: {"w": np.ones(2)}, gradx.adamw(0.1))),
        ("fit-many", functools.partial(STUDIES["fit-many"], evaluate=lambda params: params["w"].sum())),
        ("sweep", functools.partial(record.sweep, penalised, record.init)),
        ("sweep", functools.partial(record.sweep, record.loss, lambda key: {"w": np.ones(2)})),
        (
            "sweep-population",
            functools.partial(
                STUDIES["sweep-population"].func,
                record.loss,
                record.init,
                lambda learning_rate: optax.sgd(2 * learning_rate),
                strategy=gradx.population(5),
            ),
        ),
    ],
)
def test_a_stored_folder_refuses_another_study(stored, version, name, other, tmp_path):
    folder = shutil.copytree(stored / str(version) / name / "half", tmp_path / name)
    before = contents(folder)
    with pytest.raises(gradx.CheckpointError, match="a different study"):
        other(checkpoint_dir=folder)
    assert contents(folder).items() >= before.items()
