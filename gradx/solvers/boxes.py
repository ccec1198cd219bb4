"""Reading `minimize`'s bounds into two vectors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import Stage, boundary
from gradx.core.context import each
from gradx.core.layout import Layout, with_paths
from gradx.core.ranges import is_traced
from gradx.core.roles import Role, has_role
from gradx.core.types import Array, Leaves
from gradx.solvers.vectors import to_vector

_FORM = (
    "minimize: bounds must be a tuple (lower, upper), each None, a number or a tree like x0. "
    "For SciPy's list of (low, high) pairs, pass tuple(np.array(pairs).T)."
)


def _reads_as_pairs(bounds: Any, one_array: bool) -> bool:
    """Whether `((a, b), (c, d))` makes sense as SciPy's pairs. For one array, only if it would pin all of it."""
    limits = [limit for side in bounds if type(side) in (tuple, list) and len(side) == 2 for limit in side]
    if sum(x is None or np.isscalar(x) or getattr(x, "shape", None) == () for x in limits) < 4:
        return False
    if is_traced(bounds):
        return not one_array
    widths = [np.inf if low is None or high is None else high - low for low, high in bounds]
    return min(widths) >= 0 and max(widths) > 0 and (not one_array or bounds[0] == bounds[1])


def _side(layout: Layout, bound: Any, unlimited: float) -> Leaves:
    """One bound for each leaf. A number or `None` may stand for a whole subtree."""
    if layout.paths == [()] and isinstance(bound, list):
        bound = jnp.asarray(bound) if is_traced(bound) else np.asarray(bound, float)
    elif layout.paths == [()] and isinstance(bound, tuple):
        raise TypeError(_FORM)
    leaves: Leaves = []
    for index, (_, value) in enumerate(layout.spread(with_paths(bound), "minimize: each bound")):
        if (leaf := layout.leaves[index]) is None:
            leaves.append(None)
            continue
        if value is not None and jnp.iscomplexobj(leaf):
            raise TypeError(f"minimize: the complex leaf at {layout.name(index)} cannot have bounds.")
        if jnp.shape(value if value is not None else 0) not in {leaf.shape[n:] for n in range(leaf.ndim + 1)}:
            raise ValueError(
                f"minimize: a bound at {layout.name(index)} has shape {jnp.shape(value)}, but x0 has shape "
                f"{leaf.shape} there."
            )
        value = (
            complex(unlimited, unlimited) if jnp.iscomplexobj(leaf) else unlimited if value is None else value
        )
        library: Any = jnp if is_traced(value) else np
        leaves.append(library.broadcast_to(library.asarray(value, leaf.dtype), leaf.shape))
    return leaves


def read_bounds(
    layout: Layout, bounds: Any, optimizer: Stage | None, dtype: Any
) -> tuple[Array, Array] | None:
    """The box, in which leaves that `optimizer` freezes are pinned to their start. `None` if there is none."""
    frozen = [False] * len(layout.leaves)
    if optimizer is not None:
        marks = optimizer.pipeline.roles(boundary.open_params(layout.tree(layout.leaves)))
        frozen = [has_role(roles, Role.HOLDS_STILL) for roles in marks]
    if bounds is None and not any(frozen):
        return None
    bounds = (None, None) if bounds is None else bounds
    if not isinstance(bounds, tuple) or len(bounds) != 2:
        raise TypeError(_FORM)
    if _reads_as_pairs(bounds, layout.paths == [()]):
        raise TypeError(f"{_FORM} These could be either. Make x0 and each bound an array, or a dict.")
    lower, upper = _side(layout, bounds[0], -np.inf), _side(layout, bounds[1], np.inf)
    if not is_traced(lower, upper):
        for index, fine in enumerate(each(np.less_equal, lower, upper)):
            if fine is not None and not fine.all():
                raise ValueError(
                    f"minimize: the bounds cross at {layout.name(index)}: the lower bound "
                    f"{lower[index][~fine][0]} is not at or below the upper bound {upper[index][~fine][0]}."
                )
    low, high = (
        [x if fixed else limit for x, fixed, limit in zip(layout.leaves, frozen, side, strict=True)]
        for side in (lower, upper)
    )
    return jax.jit(to_vector, static_argnums=1)(low, dtype), jax.jit(to_vector, static_argnums=1)(high, dtype)
