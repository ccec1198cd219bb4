"""The drivers, as they run on an accelerator, give what they give on a CPU."""

import types

import pytest

import gradx
from gradx.core import xla
from gradx.sweeps import stacks
from tests.sweeps.problems import WIDE, halved, numbers, sweep
from tests.training.problems import assert_close, fit


@pytest.mark.parametrize("large_bytes", [0, stacks.LARGE_BYTES])
def test_halving_keeps_its_states_on_the_device(large_bytes, monkeypatch):
    expected = numbers(halved())
    monkeypatch.setattr(stacks, "LARGE_BYTES", large_bytes)
    monkeypatch.setattr(stacks.Held, "__array__", lambda *_, **__: pytest.fail("A state came to the host."))
    with xla.forced_platform("gpu"):
        assert_close(numbers(sweep(WIDE, seeds=2, strategy=gradx.halving(3), chunk_size=4)), expected)


@pytest.mark.parametrize("large_bytes", [0, stacks.LARGE_BYTES])
def test_held_states_are_saved_and_resume_on_a_cpu(large_bytes, monkeypatch, tmp_path):
    options = {"seeds": 2, "strategy": gradx.halving(3), "chunk_size": 4, "checkpoint_dir": tmp_path}
    monkeypatch.setattr(stacks, "LARGE_BYTES", large_bytes)
    with xla.forced_platform("gpu"), monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("gradx.sweeps.chunk_runner.stacked", interrupt)
        sweep(WIDE, **options)
    assert_close(numbers(sweep(WIDE, **options)), numbers(halved()))


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("steps", [15, 16, 53])
def test_fit_takes_each_step_once_in_blocks(steps):
    with xla.forced_platform("gpu"):
        run = fit(steps=steps)
    assert_close((run.params, run.losses), ((expected := fit(steps=steps)).params, expected.losses))


def test_an_accelerator_compiles_with_xlas_own_options():
    device = types.SimpleNamespace(platform="gpu")
    assert xla.quick_compilation(device) is None and xla.light_optimisation(device) is None
