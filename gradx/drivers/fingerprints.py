"""What tells one study from another, so that a folder resumes its own study and no other.

A study is described by a JSON dict. Floats are compared up to rounding, since another machine or BLAS computes them
a little differently. A function is compared by its traced operations and the values that it reads. Where a new version
of a library may be what changed those operations, it is compared by its results on fixed inputs instead.
"""

import enum
import functools
import importlib.metadata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from gradx.core import xla
from gradx.drivers import cache
from gradx.drivers.jaxprs import coarsest_precision, dtypes, is_jaxpr, opened
from gradx.drivers.leaves import digest, host_array, is_trainable, size_in_bytes
from gradx.drivers.sketches import Sketch, rounding, sketch, sketches_agree
from gradx.drivers.tracing import Traced, parameters, trace

# Results may differ by this share between two machines, and by more where a shake of the inputs shows that they do.
_RESULTS_SLACK, _SHAKE = 1e-4, 1e-5
_QUICK_BYTES = 2**22
_TABLE = 64


def differences(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """The names that both have, and under which they disagree."""

    def show(name: str) -> str:
        was, now = saved[name], current[name]
        is_plain = all(value is None or isinstance(value, int) for value in (was, now))
        return f"{name} ({was} there, {now} here)" if is_plain else name

    return [show(name) for name in current if name in saved and not _agree(saved[name], current[name])]


def _agree(saved: Any, current: Any) -> bool:
    if isinstance(saved, dict) and isinstance(current, dict):
        if "sums" in saved and "sums" in current:
            return sketches_agree(saved, current)
        if "operations" in saved and "operations" in current:
            return _functions_agree(saved, current)
        return not differences(saved, current)
    if isinstance(saved, list) and isinstance(current, list):
        return len(saved) == len(current) and all(map(_agree, saved, current))
    if isinstance(saved, float) and isinstance(current, float):
        return bool(np.isclose(saved, current, rtol=1e-6, atol=0, equal_nan=True))
    return saved == current


def _functions_agree(saved: dict[str, Any], current: dict[str, Any]) -> bool:
    def same(*names: str) -> bool:
        return all(_agree(saved[name], current[name]) for name in names)

    if same("operations", "gradx"):
        return same("reads")
    if same("gradx", "libraries", "backend"):
        return False
    # An upgrade may add or drop a small table, but it does not change the user's large arrays.
    was, now = (
        [x for x in side["reads"] if isinstance(x, dict) and x["size"] > _TABLE] for side in (saved, current)
    )
    partners = [[other for other in now if other["type"] == array["type"]] for array in was]
    pairs = zip(was, partners, strict=True)
    return same("results") and all(any(_agree(x, y) for y in others) for x, others in pairs if others)


def of_arrays(tree: Any) -> list[Sketch]:
    return [sketch(array, rounding(array.dtype)) for array in map(host_array, jax.tree.leaves(tree))]


def of_function(
    function: Callable[..., Any], inputs: Sequence[tuple], like: tuple | None = None
) -> dict[str, Any]:
    """What `function` computes. It runs on each of `inputs`, which may be smaller than the arguments `like`."""
    with jax.default_matmul_precision("highest"):
        traced = trace(function, *(like or inputs[0]))
        text, reads = _written_out(traced)
        results = _results(trace(function, *inputs[0]) if like else traced, inputs)
    return {
        "operations": digest(text),
        "reads": reads,
        "results": results,
        "gradx": _own_source(),
        "libraries": f"{_versions()}, jax {jax.__version__}, mesh {jax.sharding.get_abstract_mesh().shape_tuple}",
        "backend": jax.default_backend(),
    }


def quickly(arrays: Any) -> dict[str, Any]:
    """Options of `jit` for a program that runs only a few times. On small arrays, optimising it would not pay."""
    is_small = jax.default_backend() == "cpu" and size_in_bytes(arrays) < _QUICK_BYTES
    return {"compiler_options": xla.quick_compilation(jax.local_devices()[0]) if is_small else None}


def _results(traced: Traced, inputs: Sequence[tuple]) -> list[Sketch]:
    if traced.program.jaxpr.effects:  # It would print or write, for inputs that are not the user's.
        return []
    run = cache.compiled(
        traced, **quickly([leaf for leaf in jax.tree.leaves(inputs[0]) if hasattr(leaf, "shape")])
    )
    precision, sketches = coarsest_precision(dtypes(traced.program.jaxpr)), list[Sketch]()
    for arguments in inputs:
        try:
            with jax.debug_nans(False), jax.debug_infs(False):
                plain, shaken = (
                    [host_array(leaf) for leaf in jax.tree.leaves(run(*values))]
                    for values in (arguments, displaced(arguments, relative=max(_SHAKE, precision)))
                )
        except (
            jax.errors.JaxRuntimeError,
            ValueError,
        ):  # The function's own checks may refuse made-up inputs.
            continue
        # A result that should be zero, such as the gradient of a bias before a normalisation, is all rounding.
        sizes = [np.abs(array.astype(complex)) for array in plain if is_trainable(array)]
        floor = 10 * precision * max([0, *(size.max(initial=0, where=np.isfinite(size)) for size in sizes)])
        slack = max(_RESULTS_SLACK, 4 * precision)
        sketches += [sketch(array, slack, other, floor) for array, other in zip(plain, shaken, strict=True)]
    return sketches


def displaced(tree: Any, relative: float = 0.0, absolute: float = 0.0) -> Any:
    """`tree`, with each float moved by a fixed pseudo-random amount of about these sizes."""
    generator = np.random.RandomState(
        0
    )  # Unlike NumPy's newer generators, it promises the same stream for ever.

    def move(leaf: Any) -> Any:
        if not (hasattr(leaf, "dtype") and is_trainable(leaf)):
            return leaf
        array = np.asarray(leaf)
        noise = np.resize(generator.standard_normal(min(array.size, 10_007)).astype(np.float32), array.shape)
        with np.errstate(all="ignore"):
            return np.asarray(array + (relative * array + absolute) * noise, array.dtype)

    return jax.tree.map(move, tree)


def _written_out(traced: Traced) -> tuple[str, list[Any]]:
    """The operations as text that another process would write too, and the floats and arrays that they read."""
    reads: list[Any] = of_arrays(traced.constants)
    seen: dict[int, str] = {}

    def program(jaxpr: Any) -> str:
        numbers: dict[Any, int] = {}

        def name(atom: Any) -> str:
            kind = f"{getattr(atom.aval, 'dtype', '')}{getattr(atom.aval, 'shape', '')}"
            return kind + (value(host_array(atom.val)) if isinstance(atom, Literal) else str(number(atom)))

        def number(variable: Any) -> int:
            return numbers.setdefault(variable, len(numbers))

        lines = [" ".join(map(name, (*jaxpr.constvars, *jaxpr.invars)))]
        for step in jaxpr.eqns:
            given = (f"{key}={value(part)}" for key, part in sorted(parameters(step)) if part is not None)
            lines.append(" ".join([step.primitive.name, *map(name, (*step.invars, *step.outvars)), *given]))
        return "\n".join([*lines, *map(name, jaxpr.outvars)])

    def value(part: Any) -> str:
        if is_jaxpr(part):
            if id(part) not in seen:
                reads.extend(of_arrays(list(getattr(part, "consts", ()))))
                seen[id(part)] = digest(program(opened(part)))
            return seen[id(part)]
        if isinstance(part, np.ndarray):
            is_number = not part.ndim and is_trainable(part) and not np.iscomplexobj(part)
            reads.extend([float(part)] if is_number else of_arrays(part))
            return "*"
        if isinstance(part, tuple | list):
            return f"({','.join(map(value, part))})"
        is_plain = isinstance(part, int | float | str | np.generic | np.dtype | enum.Enum)
        return str(part) if is_plain else type(part).__name__

    return program(traced.program.jaxpr), reads


@functools.cache
def _own_source() -> str:
    """Not the version, which many commits share."""
    return digest(*(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))


@functools.cache
def _versions(names: Iterable[str] = ("equinox", "flax", "numpy", "optax")) -> str:
    return ", ".join(
        f"{name} {found.version}" for name in names for found in importlib.metadata.distributions(name=name)
    )
