"""Conditional spaces, points whose values do not go together, and folds."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradx
from tests.sweeps.problems import CONDITIONAL, bowl, by_method, conditional, sweep
from tests.training.problems import DATA, assert_close, evaluate, init, loss


def test_each_point_of_a_sum_gets_its_own_names_only():
    result = conditional()
    for point in (3, 6):
        values, key = result.trial(point)
        assert_close(
            result.scores[point, 0],
            evaluate(gradx.fit(loss, init(key), by_method(**values), DATA, 12, 8).params),
        )
    assert result.to_dataframe()["momentum"].isna().tolist() == [False] * 4 + [True] * 3
    assert sorted(len(line.split()) for line in repr(result).splitlines()[2:9]) == [4] * 3 + [5] * 4
    assert_close(
        sweep(list(CONDITIONAL)[::-1], by_method, steps=12, chunk_size=1).scores[::-1], result.scores
    )


def test_a_population_copies_across_the_parts_of_a_sum():
    result = sweep(CONDITIONAL, by_method, steps=12, chunk_size=1, strategy=gradx.population(3, 0.5))
    assert any(CONDITIONAL[copy.member].keys() != copy.hyperparams.keys() for copy in result.lineage)
    for values in (copy.hyperparams for copy in result.lineage):
        assert ("momentum" in values) == (values["method"] == "sgd")
        assert values["method"] == "sgd" or 0.03 <= values["learning_rate"] <= 0.3


def test_another_part_may_extend_a_range():
    low, high = gradx.grid(a=[1.0, 2.0, 3.0]), gradx.grid(a=[4.0, 5.0, 6.0])
    assert [bowl(space, lambda a: abs(a - 3)).edges for space in (low, low + high)] == [{"a": "high"}, {}]


def warmed(warmup, total):
    return gradx.sgd(gradx.warmup_cosine_decay_schedule(0.0, 0.1, warmup, total))


@pytest.mark.parametrize("strategy", [None, gradx.halving(), gradx.population()])
def test_numbers_that_an_optimizer_refuses_together_are_marked(strategy, tmp_path):
    space = gradx.grid(warmup=[30, 5], total=[20, 45])
    for _ in range(1 if strategy else 2):
        result = sweep(
            space, warmed, strategy=strategy, chunk_size=1, checkpoint_dir=None if strategy else tmp_path
        )
    with pytest.raises(ValueError) as caught:
        warmed(30, 20)
    assert result.invalid == {0: str(caught.value)}
    assert np.isfinite(result.mean_scores).tolist() == [False, True, True, True]
    assert not result.diverged.any()
    assert "1 point invalid" in repr(result)
    assert result.to_dataframe()["invalid"].notna().tolist() == [True, False, False, False]


def test_a_number_may_be_invalid_with_one_structure_only():
    result = sweep(gradx.grid(warmup=[30, 5], total=[20, 45]), warmed, static="total", chunk_size=1)
    assert list(result.invalid) == [0]
    with pytest.raises(ValueError, match="learning_rate"):
        sweep(gradx.grid(method=["sgd", "adagrad"], learning_rate=[0.1, -0.1]), by_method)


def test_one_invalid_point_among_many_is_found():
    warmup, total = np.arange(1, 201), np.arange(201, 401)
    warmup[77], total[77] = 190, 180
    total[0] = 2
    assert list(sweep({"warmup": warmup, "total": total}, warmed, chunk_size=1).invalid) == [77]


def test_a_search_learns_to_avoid_invalid_points():
    space = gradx.search(32, warmup=gradx.integer(1, 60), total=gradx.integer(2, 60))
    result = sweep(space, warmed, chunk_size=1)
    assert list(result.invalid) == np.flatnonzero(result.space["warmup"] >= result.space["total"]).tolist()
    assert 0 < len(result.invalid) < 12


def test_shapes_that_do_not_go_together_are_marked():
    def heads(width, count, a):
        return a * jnp.ones(width).reshape(count, width // count).shape[1]

    result = bowl(gradx.grid(count=[4, 2], width=[6, 8], a=[1.0, 2.0]), heads)
    assert list(result.invalid) == [0, 1]
    assert "reshape" in result.invalid[0]
    assert result.scores[2:, 0].tolist() == [2, 4, 3, 6, 4, 8]
    with pytest.raises(TypeError, match=r"reshape(?s:.*)No point of the space is valid"):
        bowl(gradx.grid(count=[4, 5], width=[6, 7], a=1.0), heads)


@pytest.mark.parametrize(
    ("batch_size", "score"), [(8, None), (None, lambda params, rows: 2 * loss(params, rows))]
)
def test_each_fold_equals_fit_on_its_rows(batch_size, score):
    result = sweep({"learning_rate": [0.01, 0.1]}, seeds=2, folds=3, batch_size=batch_size, evaluate=score)
    assert result.scores.shape == (2, 6)
    assert len({row for fold in range(3) for row in result.rows(fold)[1].tolist()}) == 30
    for column in range(6):
        (values, key), rows = result.trial(1, column), result.rows(column)
        assert sorted(np.concatenate(rows)) == list(range(32))
        train, held_out = ((DATA[0][some], DATA[1][some]) for some in rows)
        run = gradx.fit(loss, init(key), gradx.sgd(**values), train, 45, batch_size, key=key)
        assert_close(result.scores[1, column], (score or loss)(run.params, held_out))
    assert result.trial(0, 2).key != result.trial(0, 3).key == result.trial(0, 5).key
    assert result.to_dataframe().loc[5, ["seed", "fold"]].tolist() == [1, 2]
    assert repr(result).startswith("Sweep of 2 points x 2 seeds x 3 folds")


def test_a_held_out_fold_is_scored_in_inference_mode():
    class Model(eqx.Module):
        weight: jax.Array
        inference: bool = False

    def loss_fn(model, batch):
        return 0 * model.weight + (1.0 if model.inference else 2.0)

    result = gradx.sweep(
        loss_fn, lambda key: Model(jnp.zeros(())), gradx.sgd, DATA, {"learning_rate": 0.1}, 1, folds=2
    )
    assert (result.scores.tolist(), result.curves.tolist()) == ([[1, 1]], [[[2], [2]]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "at least 2"),
        ({"folds": 33}, "only 32 rows"),
        ({"folds": 2, "batch_size": 20}, "only 16 rows"),
        ({"folds": 2, "evaluate": None, "loss_args": "momentum"}, "changes with momentum"),
    ],
)
def test_bad_folds(options, message):
    with pytest.raises(ValueError, match=message):
        sweep(**options)
