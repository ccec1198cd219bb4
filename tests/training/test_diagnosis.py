"""What a run says when it goes wrong, and what it reads off the optimizer."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import gradx
from gradx.drivers.readings import readings
from tests.training.problems import DATA, PARAMS, X, Y, assert_close, descend, fit, loss


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def diagnosis(loss_fn=loss, params=PARAMS, tx=None, data=DATA, batch_size=8):
    with pytest.warns(RuntimeWarning) as caught:
        run = gradx.fit(loss_fn, params, tx or gradx.sgd(0.05), data, 300, batch_size)
    assert run.diagnosis in str(caught[0].message) and run.diagnosis in repr(run)
    return run.diagnosis


def masking(params, batch):
    return loss(params, (batch[0], jnp.nan_to_num(batch[1])))


def with_norm(params, batch):
    return masking(params, batch) + jnp.linalg.norm(params["w"])


def logarithmic(params, batch):
    return loss(params, (batch[0], jnp.log(batch[1])))


class divide_by_param(gradx.Elementwise):
    reads_params = True

    def emit(self, grad, slots, at):
        return grad / at.param


HOLE = changed(X, (23, 1), np.nan), Y
MASKED = X, changed(Y, slice(None, None, 2), np.nan)
CASES = {
    "a hole": ({"data": HOLE}, r"nan in row 23 of data, in the array '0', at index 1"),
    "in a loader": ({"data": [DATA, HOLE], "batch_size": None}, "nan in row 23 of the batch of step 1"),
    "always skipped": (
        {"data": HOLE, "batch_size": None, "tx": gradx.apply_if_finite(gradx.sgd(0.1), 999)},
        "nan in row 23",
    ),
    "a bad row": (
        {"loss_fn": logarithmic, "data": (X, changed(abs(Y), 17, -1))},
        "comes from row 17 of data",
    ),
    "an outlier": ({"data": (changed(X, (11, 0), 1e9), Y)}, "on row 11 of data"),
    "a gradient": ({"loss_fn": with_norm, "data": MASKED}, "loss is finite, but its gradient is not at 'w'"),
    "a rate": (
        {"loss_fn": masking, "data": MASKED, "tx": gradx.sgd(3.0)},
        "rose from .* learning rate was 3,",
    ),
    "one leap": ({"tx": gradx.sgd(1e30)}, r"largest is .*e\+30 at 'w'. Lower the learning rate"),
    "a sign": ({"loss_fn": lambda *both: -loss(*both), "tx": gradx.sgd(0.5)}, "fell without bound"),
    "first params": ({"params": PARAMS | {"b": np.inf}}, "first params are not finite at 'b'"),
    "a stage": (
        {
            "params": PARAMS | {"b": 1.0},
            "tx": gradx.with_norms(gradx.chain(divide_by_param(), gradx.sgd(0.1))),
        },
        r"stage divide_by_param gives an update that is not at 'w'\.",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_cause_has_its_own_message(case):
    options, pattern = CASES[case]
    with pytest.raises(ValueError, match=pattern):
        raise ValueError(diagnosis(**options))


def test_a_blow_up_is_traced_to_its_onset_and_drawn_there():
    tx = gradx.with_norms(gradx.sgd(gradx.piecewise_constant_schedule(0.05, {100: 60.0})))
    with pytest.warns(RuntimeWarning, match="at step 10[01], where the learning rate was 3,"):
        run = fit(tx, steps=400, batch_size=None)
    panels = run.plot().figure.axes
    assert [panel.get_ylabel() for panel in panels] == ["loss", "grad_norm", "learning_rate", "update_norm"]
    assert run.losses.max() > 1e30 and max(panel.get_ylim()[1] for panel in panels) < 1e5
    plt.close("all")


@pytest.mark.parametrize(
    ("options", "curves"),
    [
        ({"evaluate": lambda params: 500.0}, {"loss": 1, "evaluation": 1}),
        ({"evaluate": lambda params: {"loss": 500.0}}, {"loss": 2}),
        ({"validation": DATA}, {"loss": 2}),
    ],
)
def test_only_a_loss_is_drawn_on_the_axis_of_the_loss(options, curves):
    run = fit(**options)
    drawn = {panel.get_ylabel(): len(panel.lines) for panel in run.plot().figure.axes}
    assert drawn == curves | {"learning_rate": 1}
    assert len(run.plot(plt.subplots()[1]).lines) == curves["loss"]
    plt.close("all")


def test_a_rise_that_stays_finite_is_noted_without_a_warning():
    assert "rose from" in fit(gradx.sgd(1.5), steps=12, batch_size=None).diagnosis
    assert fit().diagnosis is fit(steps=400, batch_size=1).diagnosis is None
    dying = gradx.sgd(gradx.piecewise_constant_schedule(0.1, {100: 1e5}))
    assert "rose from" in gradx.fit(lambda x: jnp.tanh(x**2), 1.0, dying, steps=200).diagnosis


@pytest.mark.parametrize("data", [DATA, [DATA]])
def test_the_rate_and_the_norms_are_those_of_each_step(data):
    reports = []
    run = gradx.fit(loss, PARAMS, gradx.with_norms(gradx.sgd(0.1)), data, 3, callback=reports.append)
    points = [np.append(*descend(PARAMS, [DATA] * steps, 0.1)[0].values()) for steps in range(4)]
    lengths = np.linalg.norm(np.diff(points, axis=0), axis=1)
    expected = {"learning_rate": np.full(3, 0.1), "grad_norm": lengths / 0.1, "update_norm": lengths}
    assert_close(run.metrics, expected)
    assert_close(reports[0].metrics, {name: column.mean() for name, column in expected.items()})
    assert_close(run.to_dataframe()["metrics/grad_norm"].to_numpy(), expected["grad_norm"])


def test_metrics_that_are_no_dict_keep_their_structure():
    run = gradx.fit(lambda x: (x**2, x), 1.0, gradx.sgd(0.25), steps=2, has_aux=True)
    assert (run.metrics.tolist(), run.readings["learning_rate"].tolist()) == ([1, 0.5], [0.25, 0.25])
    assert list(run.to_dataframe())[-2:] == ["metrics", "metrics/learning_rate"]


RISING = gradx.linear_schedule(0.1, 0.5, 4)


@pytest.mark.parametrize(
    "tx",
    [
        gradx.sgd(RISING),
        gradx.chain(gradx.sgd(0.5), gradx.scale_by_schedule(RISING)),
        gradx.chain(gradx.scale_by_schedule(RISING), gradx.scale(-2.0)),
        gradx.chain(gradx.scale(3.0), gradx.sgd(RISING)),
        gradx.inject_hyperparams(gradx.sgd)(RISING),
        gradx.apply_if_finite(gradx.frozen(gradx.chain(gradx.sgd(RISING), gradx.scale(0.5)), "b"), 1),
        gradx.chain(gradx.sgd(RISING), gradx.reduce_on_plateau(0.5, patience=1)),
        gradx.conventions.pytorch.sgd(lr=RISING),
        gradx.named_chain(("step", gradx.sgd(RISING)), ("cut", gradx.scale(0.5))),
    ],
    ids=range(9),
)
def test_the_rate_in_force_is_the_length_of_a_step_of_descent(tx):
    ones = {"w": jnp.ones(()), "b": jnp.ones(())}
    state = tx.init(ones)
    for _ in range(3):
        updates, new = tx.update(ones, state, ones, value=1.0)
        assert_close(jax.jit(readings)(tx, state, new), {"learning_rate": -updates["w"]})
        state = new


def test_each_group_has_its_own_rate_and_an_optax_optimizer_has_none():
    tx = gradx.partition({"slow": gradx.sgd(0.25), "fast": gradx.sgd(0.5)}, {"w": "slow", "b": "fast"})
    state = tx.init(PARAMS)
    assert readings(tx, state, state) == {"slow/learning_rate": 0.25, "fast/learning_rate": 0.5}
    assert fit(gradx.chain(optax.sgd(0.1), gradx.scale(0.5)), steps=1).metrics is None


def test_a_factor_that_adam_divides_out_is_no_part_of_the_rate():
    assert fit(gradx.chain(gradx.scale(0.5), gradx.adam(0.25)), steps=1).readings == {"learning_rate": 0.25}
