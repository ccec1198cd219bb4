"""Carrying JAX's settings, which belong to one thread, over to others."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

_OPTIONS: tuple[Any, ...] = (
    jax.debug_infs,
    jax.debug_key_reuse,
    jax.debug_nans,
    jax.default_device,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.enable_x64,
    jax.log_compiles,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.threefry_partitionable,
)


class JaxSettings(NamedTuple):
    values: tuple[Any, ...]
    mesh: jax.sharding.Mesh | None

    @classmethod
    def current(cls) -> "JaxSettings":
        return cls(tuple(option.value for option in _OPTIONS), ambient_mesh())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for option, value in zip(_OPTIONS, self.values, strict=True):
                stack.enter_context(option(value))
            stack.enter_context(jax.set_mesh(self.mesh))
            yield


def ambient_mesh() -> jax.sharding.Mesh | None:
    """The mesh of `jax.set_mesh`, if there is one."""
    return None if jax.sharding.get_abstract_mesh().empty else jax.sharding.get_mesh()
