"""Folders on file systems without locks, and on Windows. All of them are mocked."""

import errno
import os
import socket

import pytest

import gradx
from tests.training.problems import assert_same, fit


@pytest.fixture(params=[errno.ENOLCK, errno.ENOSYS])
def no_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)


def test_without_locks_a_run_resumes_and_still_keeps_a_second_one_out(no_locks, tmp_path):
    def second_run(report):
        with pytest.raises(gradx.CheckpointError, match="in use by another run"):
            fit(checkpoint_dir=tmp_path)

    fit(steps=10, checkpoint_dir=tmp_path, callback=second_run)
    assert_same(fit(checkpoint_dir=tmp_path), fit())


def test_a_dead_jobs_lock_is_taken_over_or_else_named(no_locks, tmp_path):
    fit(steps=10, checkpoint_dir=tmp_path)
    owner, no_process = tmp_path / ".gradx.owner", 2**22 + 1
    owner.write_text(f"{no_process}\nanother-machine\n")
    with pytest.raises(gradx.CheckpointError, match=r"delete '.*\.gradx\.owner'"):
        fit(checkpoint_dir=tmp_path)
    owner.write_text(f"{no_process}\n{socket.gethostname()}\n")
    assert_same(fit(checkpoint_dir=tmp_path), fit())


def test_a_save_waits_for_a_reader_on_windows(tmp_path, monkeypatch):
    replace, refusals = os.replace, iter([False, True, True, True])

    def replace_unless_open(*paths):
        if next(refusals, False):
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(*paths)

    monkeypatch.setattr(os, "replace", replace_unless_open)
    assert_same(fit(checkpoint_dir=tmp_path, checkpoint_every=10), gradx.load(tmp_path))
