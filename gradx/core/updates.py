"""Adding updates to params."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from gradx.core import boundary, precision
from gradx.core.layout import Layout
from gradx.core.types import Params, Tree, Updates


def apply_updates(params: Tree, updates: Updates) -> Tree:
    """`params + updates`, leaf by leaf, in each param's own type.

    Leaves that are not floats, settings of Equinox modules, and leaves whose update is `None` stay as they are.

    Args:
        params: The tree to move. It is not changed.
        updates: What `update` returned, which already has the rate and the sign.
    """
    return (_compiled if boundary.is_concrete((params, updates)) else _apply)(params, updates)


def _apply(params: Params, updates: Updates) -> Params:
    layout = Layout(params)
    pairs = zip(
        layout.but_settings(boundary.floats(layout.leaves)),
        layout.align(updates, "apply_updates: the tree of updates"),
        strict=True,
    )
    steps = [None if p is None or getattr(u, "dtype", None) == jax.dtypes.float0 else u for p, u in pairs]
    layout.check_like(steps, "apply_updates", "update")
    with boundary.lenient_promotion():
        return layout.tree(list(map(_add, layout.leaves, steps)))


def _add(param: Any, step: Any) -> Any:
    return param if step is None else precision.cast(jnp.add(param, step), precision.dtype_of(param))


_compiled = jax.jit(_apply)
