"""`uncompiled`, a stand-in for `jax.jit` that traces as it does, and then runs one operation at a time.

XLA takes about 10 ms for each kernel of each new program. Here NumPy does the simplest operations, and XLA compiles
each other one once for all tests. Use this for a reference, and for what tracing decides: types, batching and
derivatives. Use `jit` for what XLA could change, such as rounding at the ends of the range.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from gradx.drivers.jaxprs import opened

CALLS = {
    "jit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vmap_call",
    "remat2",
    "checkpoint",
}
PLAIN = set(
    map(np.dtype, ["bool", "int32", "int64", "uint32", "float32", "float64", "complex64", "complex128"])
)
IN_NUMPY = {
    "abs": np.abs, "add": np.add, "add_any": np.add, "and": np.bitwise_and, "conj": np.conj, "copy": np.asarray,
    "cos": np.cos, "cosh": np.cosh, "eq": np.equal, "exp": np.exp, "expm1": np.expm1, "floor": np.floor,
    "ge": np.greater_equal, "gt": np.greater, "imag": np.imag, "is_finite": np.isfinite, "le": np.less_equal,
    "log": np.log, "log1p": np.log1p, "lt": np.less, "max": np.maximum, "min": np.minimum, "mul": np.multiply,
    "ne": np.not_equal, "neg": np.negative, "not": np.invert, "or": np.bitwise_or, "pow": np.power, "real": np.real,
    "rem": np.fmod, "sign": np.sign, "sin": np.sin, "sinh": np.sinh, "sqrt": np.sqrt, "square": np.square,
    "stop_gradient": np.asarray, "tanh": np.tanh,
}  # fmt: skip
REDUCTIONS = {"reduce_sum": np.sum, "reduce_and": np.all, "reduce_or": np.any}


def uncompiled(function):
    jitted = jax.jit(function)  # For its cache of traces.

    def run(*arguments):
        traced = jitted.trace(*arguments)
        return jax.tree.unflatten(
            jax.tree.structure(traced.out_info), _run(traced.jaxpr, jax.tree.leaves(arguments))
        )

    return run


def _run(program, arguments):
    jaxpr = opened(program)
    given = *getattr(program, "consts", ()), *arguments
    values = {
        var: _array(value, var.aval)
        for var, value in zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True)
    }

    def read(atom):
        return _array(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for step in jaxpr.eqns:
        values.update(zip(step.outvars, _apply(step, list(map(read, step.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _array(value, aval):
    return (
        value if isinstance(value, jax.Array) or aval.dtype == jax.float0 else np.asarray(value, aval.dtype)
    )


def _apply(step, inputs):
    name, params = step.primitive.name, step.params
    if name in CALLS:
        return _run(next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params), inputs)
    if name == "optimization_barrier":
        return inputs
    if name == "cond":
        return _run(params["branches"][int(inputs[0])], inputs[1:])
    if name == "scan" and params["length"]:
        return _scan(step, inputs)
    if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
        tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = inputs[fixed:]
        while _run(params["cond_jaxpr"], inputs[:tested] + carry)[0]:
            carry = _run(params["body_jaxpr"], inputs[tested:fixed] + carry)
        return carry
    if inputs and all(atom.aval.dtype in PLAIN for atom in (*step.invars, *step.outvars)):
        with np.errstate(all="ignore"):
            if (
                result := _in_numpy(name, params, list(map(np.asarray, inputs)), step.outvars[0].aval)
            ) is not None:
                return [np.asarray(result).astype(step.outvars[0].aval.dtype, copy=False)]
    result = step.primitive.bind(*inputs, **params)
    return result if step.primitive.multiple_results else [result]


def _in_numpy(name, params, inputs, result):
    if name in IN_NUMPY:
        return IN_NUMPY[name](*inputs)
    if name in REDUCTIONS:
        return REDUCTIONS[name](inputs[0], params["axes"])
    match name:
        case "div" if result.dtype.kind in "fc":
            return np.divide(*inputs)
        case "convert_element_type" if np.can_cast(inputs[0].dtype, result.dtype, "same_kind"):
            return inputs[0]
        case "select_n":
            return np.choose(inputs[0].astype(int), inputs[1:])
        case "reshape" | "squeeze" if params.get("dimensions") is None or name == "squeeze":
            return inputs[0].reshape(result.shape)
        case "transpose":
            return inputs[0].transpose(params["permutation"])
        case "integer_pow":
            return inputs[0] ** params["y"]
        case "concatenate":
            return np.concatenate(inputs, params["dimension"])
        case "slice":
            strides = params["strides"] or [1] * result.ndim
            return inputs[0][tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
        case "dot_general":
            (summed, batched), letters = params["dimension_numbers"], itertools.count()
            left, right = ([next(letters) for _ in range(x.ndim)] for x in inputs)
            for a, b in (*zip(*summed, strict=True), *zip(*batched, strict=True)):
                right[b] = left[a]
            free = [letter for letter in left + right if (left + right).count(letter) == 1]
            return np.einsum(inputs[0], left, inputs[1], right, [left[a] for a in batched[0]] + free)
        case "broadcast_in_dim" if list(kept := params["broadcast_dimensions"]) == sorted(kept):
            new = [axis for axis in range(result.ndim) if axis not in kept]
            return np.broadcast_to(np.expand_dims(inputs[0], new), result.shape)
    return None


def _scan(step, inputs):
    body, order = step.params["jaxpr"], slice(None, None, -1 if step.params["reverse"] else 1)
    # What is scanned over has one more axis outside than inside.
    whole = sum(
        outer.aval.ndim == inner.ndim for outer, inner in zip(step.invars, body.in_avals, strict=True)
    )
    carried = sum(
        outer.aval.ndim == inner.ndim for outer, inner in zip(step.outvars, body.out_avals, strict=True)
    )
    fixed, carry, rows = inputs[: whole - carried], inputs[whole - carried : whole], []
    columns = [
        column if jnp.issubdtype(column.dtype, jax.dtypes.prng_key) else np.asarray(column)
        for column in inputs[whole:]
    ]
    for index in range(step.params["length"])[order]:
        results = _run(body, fixed + carry + [column[index] for column in columns])
        carry, rows = results[:carried], [*rows, results[carried:]]
    stacks = zip(*rows[order], strict=True)
    return carry + [
        (jnp if jnp.issubdtype(one[0].dtype, jax.dtypes.prng_key) else np).stack(one) for one in stacks
    ]
