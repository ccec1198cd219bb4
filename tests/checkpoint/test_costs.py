"""A save writes what is new since the last one."""

import contextlib
import itertools

import numpy as np
import pytest

import gradx
from gradx.checkpoint import files, tables
from tests.training.problems import assert_same


@pytest.fixture
def written(monkeypatch):
    """Gives the bytes that a call writes to a folder."""
    writing, sizes = files.writing, []

    @contextlib.contextmanager
    def counted(path, private, offset=0):
        with writing(path, private, offset) as stream:
            yield stream
        sizes.append(path.stat().st_size - offset)

    def measure(call):
        sizes.clear()
        call()
        return sum(sizes)

    monkeypatch.setattr(files, "writing", counted)
    return measure


def test_ten_times_the_steps_of_a_fit_write_ten_times_the_bytes(written, tmp_path):
    def train(steps):
        options = {"checkpoint_dir": tmp_path / str(steps), "checkpoint_every": 10_000}
        return written(
            lambda: gradx.fit(lambda x: (x - 1) ** 2, 0.0, gradx.adam(0.1), steps=steps, **options)
        )

    assert train(300_000) < 12 * train(30_000)


def test_a_sweeps_saves_do_not_grow_with_its_table(written, tmp_path):
    def train(steps):
        options = {"checkpoint_dir": tmp_path / str(steps), "checkpoint_seconds": 0, "workers": 1}
        space, strategy = gradx.grid(learning_rate=np.linspace(0.01, 0.1, 40)), gradx.population(1)
        return written(
            lambda: gradx.sweep(
                lambda x: (x - 1) ** 2, 0.0, gradx.sgd, None, space, steps, strategy=strategy, **options
            )
        )

    assert train(30) < 12 * train(3)


@pytest.mark.parametrize("seed", range(20))
def test_tables_come_back_from_their_changes(seed):
    generator, versions = np.random.default_rng(seed), [{}]
    table = generator.normal(size=(30, 40))
    for _ in range(6):
        table = np.pad(table, [(0, generator.integers(3)), (0, generator.integers(2))])[
            : generator.integers(28, 35)
        ]
        table[generator.random(table.shape) < generator.choice([0, 0.02, 0.9])] = generator.choice(
            [np.nan, -0.0, 7]
        )
        versions.append(
            {"table": table, "count": np.array(seed // 3), str(generator.integers(2)): np.zeros(0)}
        )
    records = [tables.changes(*pair) for pair in itertools.pairwise(versions)]
    assert_same(tables.replayed(records), versions[-1])
    assert tables.changes(versions[-1], versions[-1]) == dict.fromkeys(versions[-1])
