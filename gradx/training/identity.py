"""What tells one study from another, so that a checkpoint is never resumed by the wrong one.

A study is described by a JSON dict. Only the entries that both descriptions have are compared, and lists of
floats are compared up to rounding, so that a description outlives the versions that wrote it.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.training.leaves import Layout, Skeleton, Static, is_trainable, leaf_name, shapes_of
from gradx.training.objective import Carry, Objective

_PROBE_STEPS = 8


def differences(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """The top-level names under which the two disagree."""

    def show(name: str) -> str:
        was, now = saved[name], current[name]
        is_plain = all(value is None or isinstance(value, int) for value in (was, now))
        return f"{name} ({was} there, {now} here)" if is_plain else name

    return [show(name) for name in current if name in saved and not _agree(saved[name], current[name])]


def _agree(saved: Any, current: Any) -> bool:
    if isinstance(saved, dict) and isinstance(current, dict):
        return not differences(saved, current)
    if isinstance(saved, list) and isinstance(current, list) and current and isinstance(current[0], float):
        return len(saved) == len(current) and np.allclose(saved, current, rtol=1e-3, atol=0, equal_nan=True)
    return saved == current


def digest_of_arrays(tree: Any) -> str:
    layout = Layout(tree)
    digest = hashlib.sha256(str(layout.describe()).encode())
    for leaf in layout.flatten(tree):
        digest.update(np.ravel(leaf).view(np.uint8).data)
    return digest.hexdigest()[:16]


def sample_of_arrays(tree: Any) -> list[float]:
    """A few entries of each leaf, for arrays that another machine would compute with other rounding."""
    leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(tree) if is_trainable(leaf)]
    return [float(np.abs(leaf[:: max(1, leaf.size // 8)].astype(complex)).sum()) for leaf in leaves]


def digest_of_function(function: Callable[..., Any], *arguments: Any) -> dict[str, str]:
    """A digest of what the function computes, whatever its name. It holds for one version of JAX."""
    text = jax.jit(lambda *values: function(*values)).lower(*shapes_of(arguments)).as_text()
    return {
        f"jax {jax.__version__} on {jax.default_backend()}": hashlib.sha256(text.encode()).hexdigest()[:16]
    }


def portrait_of_optimizer(tx: Any, params: Any) -> dict[str, Any]:
    """Its hyperparameters, and how it moves on a fixed problem, which shows those hidden in closures."""

    def wave(leaf: Any, phase: Any) -> Any:
        return jnp.cos(jnp.arange(leaf.size, dtype=jnp.float32) % 97 + phase).reshape(leaf.shape)

    def loss(point: Any, phase: jax.Array) -> jax.Array:
        leaves = [jnp.real(leaf).astype(jnp.float32) for leaf in jax.tree.leaves(point) if is_trainable(leaf)]
        return jnp.stack([jnp.sum((leaf - 2 * wave(leaf, phase)) ** 2) for leaf in leaves]).sum()

    def begin(leaf: Any) -> Any:
        if not is_trainable(leaf):
            return jnp.zeros(leaf.shape, leaf.dtype)
        # Small params keep the steps well above their rounding.
        return (wave(leaf, 0.5) / 1024).astype(leaf.dtype if leaf.dtype.itemsize > 2 else jnp.float32)

    def step(carry: Carry, phase: jax.Array) -> tuple[Carry, jax.Array]:
        moved = Objective(Static(loss), False, False, False, Skeleton()).step(carry, tx, phase, phase, 0)[0]
        pairs = zip(jax.tree.leaves(moved.params), jax.tree.leaves(carry.params), strict=True)
        moves = [jnp.abs(new - old).sum().astype(jnp.float32) for new, old in pairs if is_trainable(new)]
        return moved, jnp.stack(moves).sum()

    def moves() -> jax.Array:
        start = jax.tree.map(begin, shapes)
        phases = jnp.arange(_PROBE_STEPS, dtype=jnp.float32) / 4
        return jax.lax.scan(step, Carry(start, tx.init(start), None), phases)[1]

    shapes = shapes_of(params)
    values = {
        leaf_name(path): repr(np.asarray(leaf).tolist()) for path, leaf in jax.tree.leaves_with_path(tx)
    }
    return {"values": values, "moves": jax.jit(moves)().tolist()}
