"""One changed import: each name that gradx shares with Optax takes the same arguments, and the rest say so."""

import inspect
import subprocess
import sys

import optax
import pytest

import gradx
import gradx.contrib

MODULES = ["", "contrib", "losses", "microbatching", "projections", "schedules", "tree", "tree_utils"]
# Defaults that are objects of the library's own, and arguments that gradx leaves out.
OWN_DEFAULTS = {
    "decay_rate_fn",
    "linesearch",
    "clip_value_fn",
    "accumulator",
    "transform_fn",
    "metrics_fn",
    "hessian_diagonal_fn",
}
DROPPED = {"associative_reduction"}


def names(path):
    ours, theirs = (getattr(lib, path) if path else lib for lib in (gradx, optax))
    return (
        ours,
        theirs,
        [name for name in dir(theirs) if name[0] != "_" and name not in ("functools", "typing")],
    )


@pytest.mark.parametrize("path", MODULES)
def test_a_missing_name_says_that_optax_has_it(path):
    ours, _, public = names(path)
    for name in public:
        if not hasattr(ours, name):
            with pytest.raises(AttributeError, match=f"Optax has '{name}', but gradx"):
                getattr(ours, name)
    with pytest.raises(AttributeError, match="has no attribute 'adamm'"):
        ours.adamm  # noqa: B018


@pytest.mark.parametrize("path", MODULES)
def test_shared_names_begin_with_optaxs_arguments(path):
    ours, theirs, public = names(path)
    faults = []
    for name in public:
        function = getattr(theirs, name)
        is_function = inspect.isfunction(inspect.unwrap(getattr(function, "func", function)))
        if not hasattr(ours, name) or not (is_function or name == "MultiSteps"):
            continue
        mine = inspect.signature(getattr(ours, name)).parameters
        for index, (argument, wanted) in enumerate(inspect.signature(function).parameters.items()):
            if argument in DROPPED:
                continue
            positional = wanted.kind is wanted.POSITIONAL_OR_KEYWORD
            same = argument in mine and (not positional or list(mine).index(argument) == index)
            if not same or (
                argument not in OWN_DEFAULTS and wanted.default not in (mine[argument].default, wanted.empty)
            ):
                faults.append((name, argument))
    assert faults == []


def test_every_name_said_to_be_missing_is_missing():
    listed = [name for text in gradx.vocabulary.NOT_OFFERED.values() for name in text.split()]
    assert [name for name in listed if any(hasattr(names(path)[0], name) for path in MODULES)] == []


def test_importing_loads_nothing_optional_and_starts_no_backend():
    program = """
import sys, gradx, jax
assert not {"optax", "matplotlib", "pandas", "orbax", "flax", "sklearn", "tqdm"} & sys.modules.keys()
jax.config.update("jax_num_cpu_devices", 2)  # JAX refuses this once a backend has started.
"""
    subprocess.run([sys.executable, "-c", program], check=True)
