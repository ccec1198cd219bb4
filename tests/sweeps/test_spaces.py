import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from gradx.sweeps.spaces import as_space


def test_a_grid_is_every_combination_with_values_as_given():
    space = gradx.grid(rate=jnp.array([0.5, 2]), width=range(2), name="adam", momentum=[None, 0.9])
    assert len(space) == 8
    assert list(space)[:3] == [
        {"rate": 0.5, "width": 0, "name": "adam", "momentum": None},
        {"rate": 0.5, "width": 0, "name": "adam", "momentum": 0.9},
        {"rate": 0.5, "width": 1, "name": "adam", "momentum": None},
    ]
    point = gradx.grid(flag=[True], sizes=[(8, 8)], count=np.array([3]), mixed=[0, 0.5])[0]
    assert [type(value) for value in point.values()] == [bool, tuple, int, int]


def test_sobol_puts_one_point_in_each_slice_of_each_prior():
    space = gradx.sample(
        64, a=gradx.uniform(-1, 3), b=gradx.log_uniform(1e-4, 1e4), c=gradx.integer(1, 4), d=["x", None], e=7
    )
    assert sorted(np.floor((space["a"] + 1) * 16)) == list(range(64))
    assert sorted(np.floor((np.log10(space["b"]) + 4) * 8)) == list(range(64))
    assert np.bincount(space["c"]).tolist() == [0, 16, 16, 16, 16]
    assert list(space["d"]).count("x") == 32
    assert set(space["e"]) == {7}


@pytest.mark.parametrize("sobol", [True, False])
def test_a_sample_follows_its_key(sobol):
    def draw(n, key=None):
        return gradx.sample(n, key=key, sobol=sobol, a=gradx.integer(1, 999, log=True))["a"].tolist()

    assert draw(5) == draw(300, jax.random.key(0))[:5] != draw(5, 1)
    assert 20 < np.median(draw(300)) < 50


def test_a_dict_has_one_point_a_row():
    assert list(as_space({"a": np.array([1.0, 2.0]), "b": ["x", "y"], "c": 3})) == [
        {"a": 1.0, "b": "x", "c": 3},
        {"a": 2.0, "b": "y", "c": 3},
    ]


def test_a_sum_has_each_parts_own_names_and_types():
    first, second = gradx.grid(a=[1, 2], b=0.5), gradx.sample(2, a=gradx.uniform(3, 4), c="x")
    space = sum([first, second, [{"d": None}]])
    assert list(space) == [*first, *second, {"d": None}]
    assert [type(point.get("a")) for point in space] == [int, int, float, float, type(None)]
    assert space["b"].tolist() == [0.5, 0.5, None, None, None]


def test_a_list_of_dicts_keeps_its_order_and_its_values_whole():
    points = [{"a": 1, "sizes": [8, 8]}, {"b": "x"}, {"sizes": [4], "a": 2}, {"b": "y"}]
    assert list(as_space(points)) == points


def test_nudges_stay_in_range_and_respect_decays():
    assert gradx.log_uniform(0.1, 1).nudge(0.9, 1.2) == 1
    assert gradx.uniform(0.8, 0.9999).nudge(0.99, 0.8) == pytest.approx(0.992)
    assert gradx.integer(1, 5).nudge(2, 1.2) == 3
    assert [gradx.choice(8, 2, 4).nudge(value, 1.2) for value in (2, 4, 8)] == [4, 8, 8]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (gradx.grid, "space is empty"),
        (lambda: gradx.grid(learning_rate=[]), "learning_rate has no values"),
        (lambda: gradx.grid(learning_rate=[0.1, np.nan]), "learning_rate has a NaN"),
        (lambda: gradx.grid(b1=gradx.uniform(0, 1)), "gradx.sample"),
        (lambda: gradx.grid(**{name: range(1000) for name in "abcde"}), r"would need about 336.0 PB"),
        (lambda: gradx.sample(0, a=[1]), "number of points"),
        (lambda: gradx.sample(4, a=(0.1, 1)), "a range or two values"),
        (lambda: gradx.log_uniform(0, 1), "0 < low < high"),
        (lambda: gradx.uniform(2, 1), "low < high"),
        (lambda: gradx.integer(0.5, 2), "whole bounds"),
        (lambda: as_space({}), "space is empty"),
        (lambda: as_space({"a": [1, 2], "b": [1]}), "one length"),
        (lambda: as_space([]), "space is empty"),
        (lambda: gradx.search(0, a=[1]), "budget"),
        (lambda: gradx.search(4), "space is empty"),
        (lambda: gradx.search(4, parallel=0, a=[1]), "parallel"),
        (lambda: gradx.search(4, start_from={}, a=[1]), "result of a sweep"),
        (lambda: gradx.map_trials(abs, gradx.search(4, a=[1])), "no score"),
        (lambda: as_space([0.1]), "space must be"),
    ],
)
def test_bad_spaces(make, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        make()
