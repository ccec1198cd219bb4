"""Finished work survives an exception, a full disk, an odd path and a power cut."""

import errno
import os
import stat
import warnings
from pathlib import Path

import numpy as np
import pytest

import gradx
from gradx.sweeps.chunk_runner import ChunkRunner
from tests.sweeps.problems import sweep
from tests.training.problems import DATA, PARAMS, assert_same, evaluate, fit, loss


def test_a_loader_that_raises_loses_no_step(tmp_path):
    def batches(good):
        yield from [DATA] * good
        raise OSError("no such shard")

    def train(data, steps=60, **options):
        return gradx.fit(loss, PARAMS, gradx.sgd(0.01), data, steps, **options)

    with pytest.raises(OSError, match="no such shard") as caught:
        train(batches(50), checkpoint_dir=tmp_path)
    run, reports = caught.value.result, []
    assert (run.step, run.status) == (50, "interrupted")
    assert_same(run.params, train([DATA], 50).params)
    resumed = train(batches(60), checkpoint_dir=tmp_path, callback=reports.append, callback_every=5)
    assert [report.step for report in reports] == [55, 60]
    assert_same(resumed.params, train([DATA]).params)


def test_an_evaluation_that_raises_is_made_on_resuming(tmp_path):
    def failing(params):
        return evaluate(params) if next(calls) else 1 / 0

    calls, options = iter([1, 0]), {"evaluate_every": 5, "patience": 9}
    with pytest.raises(ZeroDivisionError) as caught:
        fit(evaluate=failing, checkpoint_dir=tmp_path, **options)
    assert caught.value.result.step == 10
    assert_same(
        vars(fit(evaluate=evaluate, checkpoint_dir=tmp_path, **options)),
        vars(fit(evaluate=evaluate, **options)),
    )


def test_an_error_in_one_chunk_keeps_the_others(tmp_path, monkeypatch):
    run, jobs = ChunkRunner.run, []

    def failing(self, job, *arguments):
        jobs.append(job)
        return 1 / 0 if len(jobs) == 3 else run(self, job, *arguments)

    monkeypatch.setattr(ChunkRunner, "run", failing)
    options = {"chunk_size": 2, "workers": 1, "checkpoint_seconds": 999, "checkpoint_dir": tmp_path}
    with pytest.raises(ZeroDivisionError) as caught:
        sweep(**options)
    assert np.count_nonzero(caught.value.result.steps) == 4
    assert_same(sweep(**options).scores[:4], caught.value.result.scores[:4])
    assert len(jobs) == 6


@pytest.mark.parametrize("study", [fit, sweep])
def test_a_full_disk_at_the_last_save_leaves_the_result_on_the_error(study, tmp_path, monkeypatch):
    def full(stream, *arrays):
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", full)
    options = {"checkpoint_every": 99} if study is fit else {"checkpoint_seconds": 999}
    with pytest.raises(OSError, match="No space left") as caught:
        study(checkpoint_dir=tmp_path, **options)
    result = caught.value.result
    assert_same(*((result.params, fit().params) if study is fit else (result.scores, sweep().scores)))
    assert result.status == "finished" if study is fit else result.finished
    assert not list(tmp_path.glob("snapshot*"))


def test_a_snapshot_that_cannot_be_read_back_is_not_committed(tmp_path, monkeypatch):
    first = fit(steps=10, checkpoint_dir=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(gradx.CheckpointError, match="cannot be read"):
        patch.setattr(np, "savez", lambda stream, *arrays: stream.write(b"noise"))
        fit(checkpoint_dir=tmp_path)
    assert_same(fit(steps=10, checkpoint_dir=tmp_path).losses, first.losses)


def test_each_step_of_a_save_is_on_the_disk_before_the_next(tmp_path, monkeypatch):
    options = {"checkpoint_dir": tmp_path, "evaluate": lambda params: 0.0, "evaluate_every": 5}
    for steps in (5, 10, 15):  # The best, which stays; the previous, which goes; and the last.
        fit(steps=steps, **options)
    events, fsync, replace, unlink = [], os.fsync, os.replace, Path.unlink

    def synced(handle):
        events.append("folder" if stat.S_ISDIR(os.fstat(handle).st_mode) else "file")
        fsync(handle)

    def removed(path, missing_ok=False):
        if path.exists():
            events.append(path.name)
        unlink(path, missing_ok)

    monkeypatch.setattr(os, "fsync", synced)
    monkeypatch.setattr(os, "replace", lambda *paths: events.append("commit") or replace(*paths))
    monkeypatch.setattr(Path, "unlink", removed)
    fit(checkpoint_every=99, **options)
    assert events == ["file", "file", "folder", "file", "commit", "folder", "snapshot-3.npz"]


@pytest.mark.parametrize("name", ["widths=[64, 64]/run", "a*b?/{c}", "lr=1e-3: ü#%20 "])
def test_an_odd_path_on_a_new_volume_resumes(name, tmp_path):
    (tmp_path / name / "lost+found").mkdir(parents=True)
    reports = []
    fit(steps=10, checkpoint_dir=tmp_path / name)
    run = fit(checkpoint_dir=tmp_path / name, callback=reports.append, callback_every=10)
    assert [report.step for report in reports] == [20]
    assert_same(run.params, fit().params)


@pytest.mark.parametrize("path", ["gs://bucket/run", Path("gs://bucket/run"), Path("s3://bucket")])
def test_a_bucket_is_refused(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gradx.CheckpointError, match="local or mounted"):
        fit(checkpoint_dir=path)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_worker_forked_during_a_run_does_not_keep_the_lock(tmp_path):
    (reader, writer), children = os.pipe(), []

    def fork(report):
        with warnings.catch_warnings(action="ignore"):
            children.append(os.fork())
        if not children[-1]:
            os.read(reader, 1)
            os._exit(0)

    try:
        fit(steps=10, checkpoint_dir=tmp_path, callback=fork)
        assert fit(checkpoint_dir=tmp_path).step == 20
    finally:
        os.write(writer, b"x")
        os.waitpid(children[0], 0)
