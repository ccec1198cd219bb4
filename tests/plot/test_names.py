"""What a legend calls a method, and the colour that it has."""

import inspect

import pytest

import gradx
from gradx import optimizers, plot
from gradx.conventions import keras, pytorch, textbook
from gradx.plot.names import method_name
from tests.plot.reading import DESCENT, close_figures, hyperbolic, labels, through  # noqa: F401

OTHER_NAMES = {
    "sgd": "gradient descent",
    "gradient_descent": "gradient descent",
    "optimistic_adam_v2": "nadam + optimistic_gradient",
    "optimistic_gradient_descent": "optimistic_gradient",
    "schedule_free_sgd": "schedule_free",
}


@pytest.mark.parametrize("module", [optimizers, textbook, pytorch, keras])
def test_each_optimizer_is_called_by_its_own_name(module):
    found = {}
    for name in module.__all__:
        make = getattr(module, name)
        parameters = inspect.signature(make).parameters
        required = {key for key, one in parameters.items() if one.default is one.empty}
        rate = parameters.keys() & {"learning_rate", "lr"}
        if rate and required <= rate and "scale_by" not in name:
            found[name] = method_name(make(**dict.fromkeys(rate, 0.1)))
    assert len(found) > 5 and found == {name: OTHER_NAMES.get(name, name) for name in found}


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (gradx.sgd(0.1, 0.9), "momentum"),
        (gradx.sgd(0.1, 0.9, nesterov=True), "nesterov"),
        (pytorch.sgd(0.1, momentum=0.9), "momentum"),
        (keras.sgd(0.1, momentum=0.9), "momentum"),
        (gradx.rmsprop(0.1, momentum=0.9), "rmsprop + momentum"),
        (pytorch.adam(0.1, weight_decay=0.1), "adam"),
        (gradx.chain(gradx.clip_by_global_norm(1.0), gradx.adamw(0.1)), "adamw"),
        (gradx.lbfgs(), "lbfgs"),
    ],
)
def test_options_and_chains_are_named(optimizer, name):
    assert method_name(optimizer) == name


def test_a_legend_has_those_names():
    ax = plot.convergence(plot.ravine, [gradx.sgd(0.01, 0.9), gradx.adamw(0.1)], steps=2)
    assert labels(ax) == ["1: momentum", "2: adamw"]


def pens(picture, names):
    ax = picture(hyperbolic, dict.fromkeys(names, through(hyperbolic, DESCENT)))
    return {line.get_label(): (line.get_color(), line.get_linestyle()) for line in ax.lines}


def test_a_method_keeps_its_colour_whatever_else_is_drawn():
    first = pens(plot.paths, ["gradient descent", "momentum", "Adam", "lion"])
    second = pens(plot.convergence, ["mine", "Lion", "adam, tuned", "2: adam", "SGD with momentum", "SGD"])
    same = {"gradient descent": "SGD", "momentum": "SGD with momentum", "Adam": "adam, tuned", "lion": "Lion"}
    assert all(first[one] == second[other] for one, other in same.items())
    assert len(set(second.values())) == 6
