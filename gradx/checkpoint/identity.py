"""What tells one study from another. A study is described by a dict that JSON can hold.

Arrays are described by a digest of every byte, declared values as they are, and the user's functions by their traced
operations. If an upgrade or another mesh may be what changed those operations, the functions' constants are compared
instead. What tracing cannot see is left to `checks.py`.
"""

import dataclasses
import functools
import importlib.metadata
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from gradx.core import Stage, precision
from gradx.core.module import Module, rebuilt
from gradx.core.opacity import opaque_parts
from gradx.drivers import privacy
from gradx.drivers.leaves import Flat, as_arrays, digest, host_array, is_trainable, leaf_name
from gradx.drivers.models import Weights
from gradx.drivers.problem import Problem
from gradx.drivers.tracing import Contents, Parameter, Unhashable, canonical_form, contents, trace
from gradx.rules.privacy import differentially_private_aggregate

_LIBRARIES = "equinox", "flax", "numpy", "optax"
# Parameters of an operation that say where it runs. A callback's `repr` may show its state, which changes.
_IGNORED = re.compile("sharding|mesh|layout|callback")
# Libraries add and drop these from one version to the next.
_COMMON_NUMBERS = {"0.0", "-0.0", "1.0", "-1.0", "inf", "-inf", "nan"}
_LONGEST_TEXT = 60


class Comparison(NamedTuple):
    """Attributes:
    differences: What differs, as text.
    unproven: The names of the functions whose operations cannot show that they are the same.
    steps: The most first steps to take again, in order to try those.
    scores_alike: Whether the saved scores were taken as today's are.
    """

    differences: list[str]
    unproven: list[str]
    steps: int = 8
    scores_alike: bool = True

    def joined(self, other: "Comparison") -> "Comparison":
        return Comparison(
            list(dict.fromkeys(self.differences + other.differences)),
            list(dict.fromkeys(self.unproven + other.unproven)),
            min(self.steps, other.steps),
            self.scores_alike and other.scores_alike,
        )


def compare(saved: dict[str, Any], current: dict[str, Any]) -> Comparison:
    """Only what both describe is compared, so a later version may describe more."""
    is_moved = saved.get("environment") != current.get("environment")
    found = Comparison([], [])

    def visit(name: str, was: Any, now: Any) -> None:
        if not (isinstance(was, dict) and isinstance(now, dict)):
            if was != now:
                found.differences.append(name + _changed_value(was, now))
        elif "operations" not in now:
            for part in filter(was.__contains__, now):
                visit(f"{name}'s {part}", was[part], now[part])
        elif was["operations"] != now["operations"]:
            if is_moved and (was["numbers"], was["arrays"]) == (now["numbers"], now["arrays"]):
                found.unproven.append(name)
            else:
                found.differences.append(name + changed_numbers(was["numbers"], now["numbers"]))
        elif now["calls back"]:
            found.unproven.append(name)

    for name in current:
        if name in saved and name != "environment":
            visit(name, saved[name], current[name])
    return found


def _changed_value(was: Any, now: Any) -> str:
    """Digests and lists come in lists, and say nothing to a reader."""
    if isinstance(was, list | dict) or isinstance(now, list | dict):
        return ""
    return f" ({was} there, {now} here)" if max(len(str(was)), len(str(now))) <= _LONGEST_TEXT else ""


def changed_numbers(saved: Iterable[str], current: Iterable[str]) -> str:
    """A remark on the numbers that only one version of a function has, if there are any."""
    sides = {"there": set(saved) - set(current), "here": set(current) - set(saved)}
    parts = [f"{' and '.join(sorted(own)[:3])} only {side}" for side, own in sides.items() if own]
    return f" (it has {', '.join(parts)})" if parts else ""


def numbers_text(numbers: Iterable[Any]) -> list[str]:
    with np.errstate(over="ignore"):
        return sorted({str(np.float32(number)) for number in numbers} - _COMMON_NUMBERS)


def environment() -> dict[str, str]:
    """What may trace the same function to other operations."""
    mesh = str(jax.sharding.get_abstract_mesh().shape_tuple)
    return {"jax": jax.__version__, **_versions(), "backend": jax.default_backend(), "mesh": mesh}


def of_arrays(tree: Any) -> list[str]:
    layout = Flat(tree)
    return [digest(str(layout.describe()), *map(np.asarray, layout.flatten(tree)))]


def of_column(name: str, column: np.ndarray, dimension: Any) -> str:
    """A column of a space, with the bounds of its range if it has any."""
    if column.dtype == object:
        data = _plain_text([getattr(value, "__name__", value) for value in column]).encode()
    else:
        # In single precision, because another machine's exp may differ in the last bit of a double.
        data = (column.astype(np.float32) if column.dtype.kind == "f" else column).tobytes()
    fields = dataclasses.fields(dimension) if dataclasses.is_dataclass(dimension) else ()
    bounds = repr(tuple(getattr(dimension, field.name) for field in fields)) if fields else ""
    return f"{name}: {digest(data + bounds.encode())}"


def of_problem(
    problem_at: Callable[[Any], Problem],
    tx_at: Callable[[Any], Stage],
    inputs: Any,
    weights: Weights,
    batch: Any,
) -> dict[str, Any]:
    """The loss and `batch_weight` of `problem_at(inputs)`, and the optimizer `tx_at(inputs)`, for any such inputs."""
    inputs, weights, batch = jax.eval_shape(lambda *trees: trees, inputs, weights, batch)
    metric_names: list[str] = []
    declared: dict[str, Any] = {}

    def loss(inputs: Any, weights: Weights, batch: Any, step: Any) -> Any:
        value, (metrics, after) = problem_at(inputs).loss(weights, batch, step)
        metric_names[:] = [leaf_name(path) for path, _ in jax.tree.leaves_with_path(metrics)]
        return value, (metrics, after)

    def gradient(inputs: Any, weights: Weights, batch: Any, step: Any) -> Any:
        def at(params: Any) -> Any:
            return loss(inputs, weights._replace(params=params), batch, step)

        results, grads = jax.value_and_grad(at, has_aux=True, allow_int=True)(weights.params)
        return results, list(filter(is_trainable, jax.tree.leaves(grads)))

    def batch_weight(inputs: Any, batch: Any) -> Any:
        function = problem_at(inputs).batch_weight
        return None if function is None else function(batch)

    def optimizer(inputs: Any, params: Any) -> Any:
        """gradx's own stages are known by their arguments. Anyone else's code has to be traced."""
        tx = tx_at(inputs)
        _declare(tx, "", declared)
        swept = [leaf for leaf in jax.tree.leaves(tx) if isinstance(leaf, jax.core.Tracer)]
        return swept, _one_update(rebuilt(tx, _without_secrets), params) if opaque_parts(tx) else None

    code = of_function(optimizer, inputs, weights.params)
    # The gradient shows custom derivatives. Its constants are mostly JAX's own, which change with the version.
    forward, backward = (of_function(one, inputs, weights, batch, np.int32(0)) for one in (loss, gradient))
    constants = {
        "numbers": forward["numbers"],
        "arrays": forward["arrays"],
        "gradient's numbers": backward["numbers"],
    }
    return {
        "loss_fn": backward | constants,
        "the names of the metrics": metric_names,
        "batch_weight": of_function(batch_weight, inputs, batch),
        "the optimizer": declared | {"code": code},
    }


def of_function(function: Callable[..., Any], *examples: Any) -> dict[str, Any]:
    """The canonical form of its operations, in terms that mean the same in another process.

    Its constants are also given apart: "numbers" are the real scalars, and "arrays" is a digest of all others.
    """
    traced = trace(function, *examples)
    numbers, arrays, primitives = list[Any](), set[str](), set[str]()
    seen: dict[int, tuple[Any, str]] = {}

    def text(part: Any) -> str:
        if isinstance(part, Contents):
            if isinstance(part.data, str):
                arrays.add(part.data)
            elif jnp.issubdtype(part.dtype, jnp.floating):
                numbers.extend(np.frombuffer(part.data, part.dtype))
            elif (value := np.frombuffer(part.data, part.dtype).item()) not in (0, 1, -1):
                arrays.add(repr(value))
            return repr(tuple(part))
        if isinstance(part, Parameter):
            return "" if _IGNORED.search(part.name) else f"{part.name}={text(part.value)}"
        if isinstance(part, tuple):
            if id(part) not in seen:
                seen[id(part)] = part, digest(" ".join(map(text, part)))
            return seen[id(part)][1]
        if isinstance(own := getattr(part, "params", None), dict):  # An operation that is an object.
            return text(tuple(Parameter(name, canonical_form(value, {})) for name, value in own.items()))
        if isinstance(part, Unhashable):
            return text(part.value)
        if isinstance(part, Primitive):
            primitives.add(part.name)
        return _plain_text(part)

    return {
        "operations": text((traced.program.canonical, *map(contents, traced.constants))),
        "numbers": numbers_text(numbers),
        "arrays": digest(" ".join(sorted(arrays))),
        "calls back": not primitives.isdisjoint({"pure_callback", "io_callback"}),
    }


def _plain_text(value: Any) -> str:
    if isinstance(value, jax.core.ShapedArray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_plain_text, value)))
    if isinstance(value, jax.core.Tracer):
        return "swept"
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return digest(host_array(value)) if value.ndim else str(host_array(value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _declare(value: Any, name: str, declared: dict[str, Any]) -> None:
    """Enters the arguments of each stage and schedule under their public names, in the order that they come."""
    if dataclasses.is_dataclass(value) and (isinstance(value, Module) or not opaque_parts(type(value))):
        stages = declared.setdefault("stages", [])
        stages.append(type(value).__name__)
        for field in dataclasses.fields(value):
            public = value.public_name(field.name) if isinstance(value, Module) else name
            _declare(getattr(value, field.name), public, declared)
        stages.append("end")
    elif isinstance(value, tuple | list | dict):
        for member in value.items() if isinstance(value, dict) else value:
            _declare(member, name, declared)
    elif isinstance(value, np.ndarray | jax.Array) or not opaque_parts(value):
        text = "" if isinstance(value, jax.sharding.Mesh) else _plain_text(value)
        name = "arguments" if name in ("stages", "code") else name
        declared[name] = f"{declared[name]}, {text}" if name in declared else text


def _without_secrets(stage: Any) -> Any:
    """A key that is drawn anew at each `init` is no part of a study. That there is none was declared."""
    is_secret = isinstance(stage, differentially_private_aggregate) and stage.key is None
    return stage.unchecked(key=np.int32(0)) if is_secret else stage


def _one_update(tx: Stage, params: Any) -> Any:
    """Every input of `update` must be unknown, so that a trace keeps all that is done with it."""
    # How gradx steps 16-bit params is no part of a study.
    params = jax.tree.map(
        lambda leaf: leaf.astype(precision.wide(leaf.dtype)) if is_trainable(leaf) else leaf, params
    )
    state = as_arrays(tx.init(params))
    number = next(filter(is_trainable, jax.tree.leaves(params))).real.sum()
    extra = {
        "value": number,
        "grad": params,
        "value_fn": lambda _: number,
        "weight": number,
        "check_every": 1,
    }
    grads = jax.tree.map(lambda leaf: leaf[None], params) if privacy.PER_EXAMPLE in tx.needs else params
    needed = {name: value for name, value in extra.items() if name in tx.needs}
    return tx.update(grads, jax.lax.optimization_barrier(state), params, **needed)


@functools.cache
def _versions() -> dict[str, str]:
    """Many commits of gradx share one version, so its files tell whether it was upgraded."""
    installed = {
        name: one.version for name in _LIBRARIES for one in importlib.metadata.distributions(name=name)
    }
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return installed | {"gradx": digest(*map(Path.read_bytes, sources))}
