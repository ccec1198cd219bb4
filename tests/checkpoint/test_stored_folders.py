"""The folders that each format version wrote, which `record.py` made, resume to the results of their day."""

import dataclasses
import functools
import json
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradx
from gradx.checkpoint.folder import VERSION
from tests.checkpoint import record
from tests.checkpoint.record import HERE, SINCE_FORMAT_3, summary
from tests.helpers import thorough_except
from tests.sweeps.problems import training
from tests.training.problems import assert_close, contents

STUDIES = record.STUDIES | SINCE_FORMAT_3
ALWAYS = {"fit-many", "fit-loader", "fit-state", "sweep-equinox", "sweep-state", "sweep-members"}
NAMES = {1: list(record.STUDIES), 3: list(STUDIES), 4: list(SINCE_FORMAT_3)}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored") / "widths=[64, 64]"
    for version in NAMES:
        shutil.unpack_archive(HERE / f"folders-v{version}.zip", root / str(version))
    return root


def numbers_in(file):
    with np.load(file) as saved:
        return list(saved.values())


def model_of(name):
    return STUDIES[name].args[1]() if "fit" in name else STUDIES[name].args[1](None)


@pytest.mark.parametrize("name", thorough_except(ALWAYS, STUDIES))
def test_a_stored_folder_resumes(stored, name, tmp_path):
    for version in (version for version, names in NAMES.items() if name in names):
        root = shutil.copytree(stored / str(version) / name, tmp_path / f"[{version}]")
        expected = numbers_in(root / "result.npz")
        for folder in (root / "finished", root / "half"):
            assert_close(summary(STUDIES[name](checkpoint_dir=folder)), expected, 1e-4)
            assert json.loads((folder / "gradx.json").read_text())["version"] == VERSION
            assert {path.suffix for path in folder.glob("snapshot*")} == {".npz"}
            assert_close(summary(gradx.load(folder, like=model_of(name))), expected, 1e-4)
        assert_close(summary(STUDIES[name](checkpoint_dir=root / "half")), expected, 1e-4)


@pytest.mark.parametrize("name", STUDIES)
def test_a_stored_folder_loads_as_it_is(stored, name):
    like = model_of(name)
    for version in (version for version, names in NAMES.items() if name in names and version > 1):
        root = stored / str(version) / name
        cases = {"result": ("finished", "last"), "half": ("half", "last"), "best": ("finished", "best")}
        for file in root.glob("*.npz"):
            folder, which = cases[file.stem]
            assert_close(summary(gradx.load(root / folder, like, which=which)), numbers_in(file))


@pytest.mark.parametrize("name", ["fit", "fit-many", "fit-equinox", "fit-nnx", "sweep"])
def test_a_folder_of_format_1_loads_as_far_as_it_can(stored, name):
    folder, like = stored / "1" / name / "finished", model_of(name)
    expected = numbers_in(folder.with_name("result.npz"))
    if name == "sweep":
        with pytest.raises(gradx.CheckpointError, match="Make the call of sweep that wrote it once more"):
            gradx.load(folder)
    elif name == "fit-many":
        assert_close(summary(gradx.load(folder, like)), expected)
    else:
        with pytest.warns(RuntimeWarning, match="eval_params is None"):
            run = gradx.load(folder, like)
        assert_close(summary(dataclasses.replace(run, eval_params=run.params)), expected)
        assert STUDIES[name](steps=1, state=run.state).step == 21


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("rates", [[0.001, 0.01, 0.03, 0.1, 0.2], [0.0001, 0.001, 0.01, 0.02, 0.03, 0.1]])
def test_a_stored_sweep_grows(stored, version, rates, tmp_path):
    grown = functools.partial(STUDIES["sweep"], space=gradx.grid(learning_rate=rates), seeds=2)
    folder = shutil.copytree(stored / str(version) / "sweep" / "finished", tmp_path / "sweep")
    with training() as steps:
        result = grown(checkpoint_dir=folder)
    with training() as afresh:
        assert_close(summary(result), summary(grown()), 1e-4)
    assert sum(steps) < sum(afresh)


def penalised(params, batch):
    return record.loss(params, batch) + 30 * (params["w"] ** 2).sum()


def ones(key=None):
    return {"w": np.ones(2)}


def refuses(stored, version, name, other, tmp_path):
    folder = shutil.copytree(stored / str(version) / name / "half", tmp_path / name)
    before = contents(folder)
    with pytest.raises(gradx.CheckpointError, match="a different study") as caught:
        other(checkpoint_dir=folder)
    assert contents(folder).items() >= before.items()
    return str(caught.value)


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("fit", functools.partial(record.fit, penalised, ones, gradx.adam(0.1))),
        ("fit", functools.partial(record.fit, record.loss, lambda: {"w": -np.ones(2)}, gradx.adam(0.1))),
        ("fit", functools.partial(record.fit, record.loss, ones, gradx.adamw(0.1))),
        ("fit", functools.partial(record.fit, record.loss, ones, gradx.adam(0.1, eps=1e-7))),
        ("fit", functools.partial(STUDIES["fit"], data=(record.X, -record.DATA[1]))),
        ("fit-many", functools.partial(STUDIES["fit-many"], evaluate=lambda params: params["w"].sum())),
        ("sweep", functools.partial(record.sweep, penalised, record.init)),
        ("sweep", functools.partial(record.sweep, record.loss, ones)),
        (
            "sweep-population",
            functools.partial(
                record.sweep,
                record.loss,
                record.init,
                lambda learning_rate: optax.sgd(2 * learning_rate),
                strategy=gradx.population(5),
            ),
        ),
    ],
)
def test_a_stored_folder_refuses_another_study(stored, version, name, other, tmp_path):
    refuses(stored, version, name, other, tmp_path)


@pytest.mark.parametrize("name", ["fit", "sweep"])
def test_format_3_shows_a_number_that_no_step_has_met(stored, name, tmp_path):
    def with_a_margin(params, batch):
        return record.loss(params, batch) + jnp.maximum(abs(params["w"]) - 25.0, 0).sum()

    study = STUDIES[name]
    other = functools.partial(study.func, with_a_margin, *study.args[1:])
    assert "25.0 only here" in refuses(stored, 3, name, other, tmp_path)
