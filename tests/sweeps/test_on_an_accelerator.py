"""The drivers, as they run on an accelerator, give what they give on a CPU."""

import jax
import numpy as np
import pytest

import gradx
from gradx.core import xla
from gradx.drivers import compiling
from gradx.drivers.tracing import trace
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


def test_only_brief_programs_without_slices_go_untuned():
    device, x = jax.devices()[0], np.ones((4, 4), np.float32)
    with xla.forced_platform("gpu"):
        assert compiling.is_brief(device, 10_000, 1e5) and not compiling.is_brief(device, 10_000, 1e9)
    assert compiling.untuned(device, trace(lambda x: x @ x * x[0, 0], x)) == xla.quick_compilation(device)
    assert compiling.untuned(device, trace(lambda x: x @ x[:, 1:], x)) is None


def test_an_option_that_xla_does_not_know_is_left_out(monkeypatch):
    device = jax.devices()[0]
    monkeypatch.setitem(xla._QUICK, device.platform, {"xla_no_such_option": True})
    monkeypatch.setattr(xla, "_accepts_quick_options", xla._accepts_quick_options.__wrapped__)
    assert xla.quick_compilation(device) is None
