"""What a type checker says of a user's script, and the limits that keep the source easy to enter."""

import re
from pathlib import Path

import pytest
from mypy import api

import gradx
from gradx.core.factors import LeafScale, TreeScale

SCRIPT = """
import jax
import jax.numpy as jnp

import pytest
import gradx


class halve(gradx.Elementwise):
    share: gradx.Hyper = gradx.hyper(default=0.5)

    def emit(self, grad: jax.Array, slots: None, at: gradx.At) -> jax.Array:
        return grad * self.share


params = {"w": jnp.ones(3)}
rate = gradx.cosine_decay_schedule(1e-3, 100)
tx = gradx.chain(gradx.clip_by_global_norm(1), halve(), gradx.adamw(rate, b1=jnp.float32(0.9), mask="w"))
gradx.MultiSteps(gradx.frozen(gradx.muon(lambda count: 0.1), {"w": True}), 4)
gradx.scale_by_adam(b2=0.99)
updates, state = tx.update(params, tx.init(params), params)
gradx.apply_updates(params, updates)["w"].sum()
gradx.plot.paths, gradx.losses.huber_loss, gradx.contrib.sam, gradx.numerics.divide

gradx.adamm(1e-3)  # wrong
gradx.clip_by_global_norm()  # wrong
gradx.clip_by_global_norm("one")  # wrong
gradx.adam("1e-3")  # wrong
gradx.adamw(1e-3, mask=0.5)  # wrong
gradx.scale_by_adam(beta1=0.9)  # wrong
gradx.apply_updates(params, updates).w  # wrong
gradx.losses.hubert_loss  # wrong
"""


@pytest.mark.thorough
def test_right_calls_pass_the_type_checker_and_wrong_ones_fail(tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("MYPYPATH", str(Path(gradx.__file__).parents[1]))
    # Following every optional library would take a minute.
    options = "[mypy]\nfollow_imports = silent\nignore_missing_imports = True\n"
    options += (
        "[mypy-flax.*,equinox.*,optax.*,scipy.*,matplotlib.*,pandas.*,filelock.*]\nfollow_imports = skip\n"
    )
    options += "[mypy-jax._src.*,jax.experimental.*,jax.scipy.*,chex.*,tqdm.*]\nfollow_imports = skip\n"
    options += "[mypy-jax._src.basearray]\nfollow_imports = silent\n"
    (settings := tmp_path / "mypy.ini").write_text(options)
    report = api.run([str(script), "--config-file", str(settings), "--cache-dir", str(tmp_path / "cache")])[0]
    wrong = {number for number, line in enumerate(SCRIPT.split("\n"), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"script\.py:(\d+): error", report))) == wrong, report


def test_the_top_level_lists_every_public_name():
    packages = "conversion core losses optimizers rules schedules solvers sweeps tracking training unpickling wrappers"
    names = {name for package in packages.split() for name in getattr(gradx, package).__all__}
    listed = {name for name in gradx.__all__ if not isinstance(getattr(gradx, name), type(gradx))}
    assert listed == names | {"load", "microbatch"}


def test_a_stage_has_at_most_28_members_to_override():
    def family(kind):
        return {kind}.union(*map(family, kind.__subclasses__()))

    bases = gradx.Elementwise, gradx.PerLeaf, gradx.MatrixRule, gradx.Wrapper, LeafScale, TreeScale
    shared = {kind for base in bases for kind in base.__mro__}
    overridden = {
        name
        for kind in family(gradx.Stage)
        for name in vars(kind)
        if kind.__module__.startswith("gradx.")
        and any(name in vars(base) for base in shared & {*kind.__mro__[1:]})
    }
    # Users call `init` and `update`; `specs` and `matrices` are data.
    hooks = {name for name in overridden if not name.startswith("_")} - {
        "init",
        "update",
        "specs",
        "matrices",
    }
    assert 20 < len(hooks) <= 28, sorted(hooks)
