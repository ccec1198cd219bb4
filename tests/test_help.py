"""Every public name has help that describes each of its arguments, and an optimizer's help is true of its size."""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
import textwrap

import chex
import jax
import jax.numpy as jnp
import pytest

import gradx
import gradx.plot
from gradx.conventions import keras, pytorch, textbook
from gradx.core.module import Module

INTERNAL_MODULES = {"checkpoint", "drivers", "vocabulary"}


def exported(module):
    """The functions and classes that `module` offers. Constants and type aliases cannot hold a docstring."""
    names = getattr(module, "__all__", None) or [name for name in dir(module) if not name.startswith("_")]
    for name in names:
        value = getattr(module, name)
        if inspect.ismodule(value):
            if module is not gradx and value.__name__.startswith(f"{module.__name__}."):
                yield from exported(value)
        elif isinstance(value, gradx.plot.Surface):
            continue
        elif callable(value) and value.__module__ not in ("typing", "collections.abc", "jax"):
            yield f"{module.__name__}.{name}", value


def public_names():
    """Each public object under its first name."""
    submodules = [
        importlib.import_module(f"gradx.{module.name}")
        for module in pkgutil.iter_modules(gradx.__path__)
        if module.name not in INTERNAL_MODULES and not module.name.startswith("_")
    ]
    seen = set()
    for module in (*submodules, gradx.numerics, gradx):
        for name, value in exported(module):
            if id(value) not in seen:
                seen.add(id(value))
                yield name, value


PUBLIC = dict(public_names())
OPTIMIZERS = {
    name: value
    for module in (gradx.optimizers, textbook, pytorch, keras)
    for name, value in exported(module)
    if not (
        inspect.isclass(value) and value.__module__.startswith("gradx.optimizers.")
    )  # A method's own rule.
}


def arguments(value):
    if inspect.isclass(value) and issubclass(value, BaseException) and "__init__" not in vars(value):
        return []
    if isinstance(value, enum.EnumType):
        return list(value.__members__)
    return [name for name in inspect.signature(value).parameters if name[0] != "_" and name != "self"]


def is_record(value):
    """Whether `value` is a type whose fields are there to be read, as a result's are."""
    if not inspect.isclass(value) or issubclass(value, Module):
        return False
    return dataclasses.is_dataclass(value) or issubclass(value, tuple | enum.Enum)


def described(value):
    """The description of each argument under `Args:`, or of a record's fields under `Attributes:`."""
    heading = "Args|Attributes" if is_record(value) else "Args"
    section = re.search(rf"^(?:{heading}):\n((?: +.*\n?)+)", inspect.cleandoc(value.__doc__), re.MULTILINE)
    entries = textwrap.dedent(section[1]) if section else ""
    return dict(re.findall(r"^\**(\w+): (.*(?:\n .*)*)", entries, re.MULTILINE))


def test_the_walk_reaches_every_kind_of_name():
    expected = [gradx.nadam, gradx.clip, gradx.MultiSteps, gradx.scale_gradient, gradx.tree.get, keras.adam]
    expected += [gradx.muon, gradx.chain, gradx.numerics.sqrt, gradx.fit, gradx.Run, gradx.unpickle]
    assert all(value in PUBLIC.values() for value in [*expected, gradx.testing.check_transformation])


@pytest.mark.parametrize("name", PUBLIC)
def test_help_describes_each_argument(name):
    value = PUBLIC[name]
    assert hasattr(value, "__name__"), "help() would describe its type, as it does for a partial"
    # A dataclass without a docstring is given its signature as one.
    assert value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")
    descriptions = described(value)
    assert list(descriptions) == arguments(value)
    assert [argument for argument, text in descriptions.items() if len(text.split()) < 2] == []


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_help_has_equations_a_year_a_rate_and_its_true_size(name):
    factory = OPTIMIZERS[name]
    text = " ".join(factory.__doc__.partition("Args:")[0].split())
    assert "←" in text
    assert re.search(r", (18|19|20)\d\d\)", text)

    rates = [argument for argument in arguments(factory) if argument == "lr" or "learning_rate" in argument]
    rate = re.search(r"Start from a rate of (\d+(?:\.\d+)?(?:e-\d+)?)", text)
    assert rate if rates else "no rate" in text

    param = jax.ShapeDtypeStruct((512, 512), jnp.float32)
    required = {p.name: 1.0 for p in inspect.signature(factory).parameters.values() if p.default is p.empty}
    state = jax.eval_shape(factory(**required | {argument: float(rate[1]) for argument in rates}).init, param)
    measured = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) / param.size
    size = re.search(r"(\d+) bytes a parameter", text)
    assert size and int(size[1]) == round(measured)


@pytest.mark.parametrize(("nesterov", "plain"), [(gradx.nadam, gradx.adam), (gradx.nadamw, gradx.adamw)])
def test_nadam_is_adam_with_one_default_changed(nesterov, plain):
    defaults = [
        [(name, p.kind, p.default) for name, p in inspect.signature(factory).parameters.items()]
        for factory in (nesterov, plain)
    ]
    assert defaults[0][:-1] == defaults[1][:-1]
    values = (0.1, 0.8, 0.9, 1e-3, 1e-4, jnp.bfloat16, 0.2, False)[: len(defaults[0]) - 1]
    assert nesterov(*values) == plain(*values, nesterov=True) != plain(*values)
    assert nesterov(*values, nesterov=False) == plain(*values)
    states = [gradx.inject_hyperparams(factory)(0.1).init(jnp.ones(2)) for factory in (nesterov, plain)]
    chex.assert_trees_all_equal(*states)
