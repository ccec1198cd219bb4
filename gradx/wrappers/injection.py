"""Keeping an optimizer's hyperparameters in its state, where a script can read and assign them."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import precision
from gradx.core.context import Context
from gradx.core.foreign import as_stage
from gradx.core.module import as_schedule, call_repr, child, constant_schedule, show, value_at
from gradx.core.pair import GradientTransformation
from gradx.core.pipeline import Nested
from gradx.core.ranges import as_number, is_traced
from gradx.core.stage import Stage
from gradx.core.traits import ONE_FACTOR
from gradx.core.types import Leaves

# Integer arguments of gradx's own optimizers that are seeds or decide shapes.
_NOT_HYPERPARAMETERS = {
    "key",
    "seed",
    "min_dim_size_to_factor",
    "memory_size",
    "ns_steps",
    "max_dim",
    "block_size",
    "bits",
    "rank",
    "num_betas",
    "random_seed",
    "print_win_rate_every_n_steps",
}


class InjectHyperparamsState(NamedTuple):
    hyperparams: dict[str, Any]
    inner_state: Any


class _Arguments(dict[str, Any]):
    """Static arguments, which may be unhashable, as a mask tree is."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))


class _Injected(Stage):
    values: dict[str, Any] = child()
    factory: Callable[..., GradientTransformation]
    fixed: _Arguments
    dtype: Any

    traits = ONE_FACTOR.but(found_by_position=True, key="inject_hyperparams")

    def build(self, values: dict[str, Any]) -> Stage:
        """The optimizer, with these values."""
        return as_stage(self.factory(**self.fixed, **values))

    @property
    def _initial(self) -> Stage:
        # Built at each use, since the factory may read a variable that has changed.
        with jax.ensure_compile_time_eval():
            return self.build({name: value_at(value, np.int32(0)) for name, value in self.values.items()})

    def nested(self, slots: InjectHyperparamsState | None) -> list[Nested]:
        return [Nested(self._initial, None if slots is None else slots.inner_state)]

    def settings(self, slots: InjectHyperparamsState | None, count: Any) -> dict[str, Any]:
        if slots is None:
            return self.values
        if unknown := slots.hyperparams.keys() - self.values.keys():
            raise ValueError(
                f"state.hyperparams has {sorted(unknown)}, which {show(self.factory)} would ignore. "
                f"Its hyperparameters are {sorted(self.values)}."
            )
        return {
            name: value(count) if callable(value) else slots.hyperparams[name]
            for name, value in self.values.items()
        }

    def with_setting(self, field: str, value: Any) -> Self:
        # Only a schedule overrides the value in the state.
        copy = self.unchecked(
            values={**self.values, field: as_schedule(value) if callable(value) else constant_schedule(value)}
        )
        copy.validate()
        return copy

    def validate(self) -> None:
        if not is_traced(self.values):
            self._initial  # noqa: B018  Building the optimizer checks the values.

    def check_inputs(self, slots: Any, extra: dict[str, Any]) -> None:
        # Assigned values are Python numbers until the first update turns them into arrays.
        if slots is not None and not all(
            isinstance(value, jax.Array) for value in slots.hyperparams.values()
        ):
            self.build(self.settings(slots, np.int32(0)))
        if not self.needs.isdisjoint(extra):
            self._initial.pipeline.check_inputs(None, extra)

    def _stored(self, values: dict[str, Any], ctx: Context) -> dict[str, Any]:
        dtype = ctx.dtype if self.dtype is None else self.dtype
        return {name: precision.cast(value, dtype) for name, value in values.items()}

    def start(self, ctx: Context) -> InjectHyperparamsState:
        values = self._stored({name: value_at(value, ctx.count) for name, value in self.values.items()}, ctx)
        return InjectHyperparamsState(values, self._initial.pipeline.start(ctx))

    def step(
        self, updates: Leaves, slots: InjectHyperparamsState, ctx: Context
    ) -> tuple[Leaves, InjectHyperparamsState]:
        values = self._stored(self.settings(slots, ctx.count), ctx)
        updates, inner_state = self.build(values).pipeline.step(updates, slots.inner_state, ctx)
        return updates, InjectHyperparamsState(values, inner_state)

    def report(self, params: Leaves, slots: InjectHyperparamsState, ctx: Context) -> Leaves:
        return self.build(self.settings(slots, ctx.count)).pipeline.report(params, slots.inner_state, ctx)

    def __repr__(self) -> str:
        arguments = [f"{name}={show(value)}" for name, value in (self.values | self.fixed).items()]
        return call_repr(f"inject_hyperparams({show(self.factory)})", arguments)


def _is_number(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.signedinteger)
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_schedule(value: Any) -> bool:
    """Whether `value` maps a step count to a number, as a mask function or a dtype does not."""
    if not callable(value) or isinstance(value, type):
        return False
    try:
        return _is_number(value(jnp.zeros((), jnp.int32)))
    except Exception:  # It wanted something other than a count, so the factory gets it as it is.
        return False


def inject_hyperparams(
    inner_factory: Callable[..., GradientTransformation],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: Any = None,
) -> Callable[..., Stage]:
    """Make `inner_factory`'s optimizers keep their numeric arguments in `state.hyperparams`.

    Assigning to that dict changes the next step, except for arguments that follow a schedule. `hyperparams` and
    `replace` do the same for any gradx optimizer, without changing its state.

    Args:
        inner_factory: A function that returns an optimizer, such as `adamw`.
        static_args: Numeric arguments to leave out of the state, such as those that decide shapes.
        hyperparam_dtype: The type of the stored values. By default float32, or float64 for float64 params.
    """
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    signature = inspect.signature(inner_factory)
    if unknown := static - signature.parameters.keys():
        raise ValueError(
            f"inject_hyperparams: static_args names {sorted(unknown)}, but the arguments of "
            f"{show(inner_factory)} are {list(signature.parameters)}."
        )

    @functools.wraps(inner_factory, updated=())
    def factory(*args: Any, **kwargs: Any) -> Stage:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            arguments |= (
                value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
            )
        values = {
            name: as_schedule(value) if callable(value) else as_number(value, name)
            for name, value in arguments.items()
            if name not in static
            and name not in _NOT_HYPERPARAMETERS
            and (_is_number(value) or _is_schedule(value))
        }
        fixed = _Arguments({name: value for name, value in arguments.items() if name not in values})
        return _Injected(values, inner_factory, fixed, precision.storage_dtype(hyperparam_dtype))

    return factory
