"""Frozen dataclasses that are pytrees: the base of transformations and schedules.

A field declared with `hyper` or `decay` is a leaf, one declared with `child` is a subtree, and any other
is static. So one compiled program serves every value of the hyperparameters.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from copy import copy as duplicate
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import precision, ranges
from gradx.core.numerics import Decay, gathered_mass
from gradx.core.types import Array


class Spec(NamedTuple):
    """What a hyperparameter accepts."""

    within: str
    whole: bool = False
    schedule: bool = True
    optional: bool = False
    is_decay: bool = False


def hyper(default: Any = dataclasses.MISSING, within: str = ranges.NONNEGATIVE, **options: bool) -> Any:
    """Declare a numeric hyperparameter.

    Args:
        default: Its default. With `None`, or with `optional=True`, it may be `None`.
        within: Its range, written like "[0, 1)".
        **options: `whole=True` for a count, `schedule=False` if it cannot change from step to step.
    """
    spec = Spec(within, **{"optional": default is None, **options})
    return dataclasses.field(default=default, metadata={"spec": spec})


def decay(default: Any = dataclasses.MISSING, within: str = ranges.BELOW_ONE, **options: bool) -> Any:
    """Declare the decay of a moving average. A rule's arithmetic sees it as a `Decay`.

    Args:
        default: Its default. With `None`, it may be `None`.
        within: Its range, by default "[0, 1)".
        **options: As in `hyper`.
    """
    return hyper(default, within, is_decay=True, **options)


def child(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that holds other modules or arrays.

    Args:
        default: The field's default. Without one, the argument is required.
    """
    return dataclasses.field(default=default, metadata={"child": True})


@dataclasses.dataclass(frozen=True)
class Named:
    """A hyperparameter's value, with the name and range under which the user knows it."""

    name: str
    value: Any
    within: str | None = None


def named(name: str, value: Any, within: str | None = None) -> Any:
    """Pass `value` to a stage under another name, and perhaps with a narrower range.

    `trace(named("momentum", 0.9))` calls its decay "momentum" in errors, `hyperparams` and `replace`.
    The outermost name wins, and `None` stays `None`.

    Args:
        name: What the user calls it.
        value: A number or a schedule.
        within: A range that replaces the stage's own, written like "[0, 1)".
    """
    return value if value is None or isinstance(value, Named) else Named(name, value, within)


class _InitOnFirstUse:
    """Stands in for a dataclass's `__init__`. Generating them all would be a fifth of `import gradx`."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        fields = [(field.name, field.type, duplicate(field)) for field in dataclasses.fields(self.kind)]
        namespace = {"__post_init__": None, "__doc__": "A twin, for its `__init__`."}
        twin = dataclasses.make_dataclass(
            self.kind.__name__, fields, namespace=namespace, frozen=True, eq=False
        )
        self.kind.__init__ = init = vars(twin)["__init__"]
        init.__module__ = self.kind.__module__
        return init.__get__(instance, owner)


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(hyper, decay, child, dataclasses.field)
)
class Module:
    """A frozen dataclass and a pytree, which compares, hashes and pickles by value."""

    specs: ClassVar[dict[str, Spec]]
    _dynamic: ClassVar[tuple[str, ...]]
    _static: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        # Given no docstring, `dataclass` would work out the signature to make one.
        doc, cls.__doc__ = cls.__doc__, "-"
        dataclasses.dataclass(cls, init=False, eq=False, repr=False)  # type: ignore[call-overload]
        cls.__doc__ = doc
        if "__init__" not in vars(cls):
            cls.__init__ = _InitOnFirstUse(cls)  # type: ignore[method-assign, assignment]
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls.specs = {field.name: field.metadata["spec"] for field in fields if "spec" in field.metadata}
        cls._dynamic = tuple(field.name for field in fields if field.metadata)
        cls._static = (*(field.name for field in fields if not field.metadata), "_aliases")
        keys = [jax.tree_util.GetAttrKey(name) for name in cls._dynamic]

        def flatten_with_keys(module: Module) -> tuple[list[Any], Any]:
            children, static = module._flatten()
            return list(zip(keys, children, strict=True)), static

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, cls._unflatten, cls._flatten)

    _aliases = ()  # type: tuple[tuple[str, str, str | None], ...]

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot delete field {name!r}")

    def _flatten(self) -> tuple[list[Any], Any]:
        return [getattr(self, name) for name in self._dynamic], tuple(getattr(self, n) for n in self._static)

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        # JAX rebuilds trees around placeholders, so this must not validate.
        module = object.__new__(cls)
        vars(module).update(zip(cls._static + cls._dynamic, (*static, *children), strict=True))
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        children, static = self._flatten()
        return self._unflatten, (static, children)

    def __post_init__(self) -> None:
        aliases = []
        for field, spec in self.specs.items():
            value, name, within = getattr(self, field), field, spec.within
            if isinstance(value, Named):
                aliases.append((field, value.name, value.within))
                value, name, within = value.value, value.name, value.within or within
            self.assign(**{field: accept(value, spec._replace(within=within), f"{self.title}: {name}")})
        self.assign(_aliases=tuple(aliases))
        self.validate()

    def validate(self) -> None:
        """Check, and put in hashable form, whatever `hyper` does not cover."""

    def assign(self, **values: Any) -> None:
        """Set fields while the module is being built."""
        vars(self).update(values)

    def unchecked(self, **values: Any) -> Self:
        """A copy with some fields changed, and no validation."""
        children, static = self._flatten()
        copy = self._unflatten(static, children)
        copy.assign(**values)
        return copy

    def checked(self, **values: Any) -> Self:
        """A copy with some hyperparameters changed, validated as the constructor would."""
        copy = self.unchecked(**values)
        copy.assign(**{field: Named(name, getattr(copy, field), rng) for field, name, rng in self._aliases})
        Module.__post_init__(copy)
        return copy

    def at(self, count: Any) -> Self:
        """A copy in which each schedule is replaced by its value at step `count`."""
        return self.unchecked(**{field: value_at(getattr(self, field), count) for field in self.specs})

    def resolved(self, count: Any, dtype: Any) -> Any:
        """A copy whose hyperparameters are scalars of `dtype`, or `Decay`s, at step `count`."""
        current, steps = self.at(count), jnp.asarray(count, dtype) + 1
        values = {}
        for field, spec in self.specs.items():
            if (value := getattr(current, field)) is None:
                continue
            if not isinstance(value, Decay) and jnp.ndim(value):
                raise ValueError(
                    f"{self.title}: {self.public_name(field)} has shape {jnp.shape(value)}, but a step needs a "
                    "scalar. Use jax.vmap over the optimizer to run many values, or partition for one per group."
                )
            values[field] = _decay(value, spec, steps) if spec.is_decay else precision.cast(value, dtype)
        return current.unchecked(**values)

    @property
    def title(self) -> str:
        """What errors and `repr` call this module."""
        return type(self).__name__

    def public_name(self, field: str) -> str:
        """The name under which the user passed `field`."""
        return next((name for own, name, _ in self._aliases if own == field), field)

    def __eq__(self, other: object) -> bool:
        if type(self) is not type(other):
            return NotImplemented
        (ours, our_structure), (theirs, their_structure) = jax.tree.flatten(self), jax.tree.flatten(other)
        return our_structure == their_structure and all(map(_same_leaf, ours, theirs))  # type: ignore[operator]

    def __hash__(self) -> int:
        leaves = jax.tree.leaves(self)
        return hash((type(self), *(leaf for leaf in leaves if isinstance(leaf, float | int))))

    def __repr__(self) -> str:
        names = [field.name for field in dataclasses.fields(self) if field.repr]  # type: ignore[arg-type]
        return call_repr(self.title, [f"{self.public_name(n)}={show(getattr(self, n))}" for n in names])


def modules(module: Module) -> Iterator[Module]:
    """`module`, and every module among its children, at any depth."""
    yield module
    for node in jax.tree.leaves(module, is_leaf=lambda node: node is not module and isinstance(node, Module)):
        if isinstance(node, Module):
            yield from modules(node)


def rebuilt(module: Any, change: Callable[[Any], Module]) -> Any:
    """A new `module`, in which each module is what `change` makes of it. They come in the order of `modules`."""
    children, static = (changed := change(module))._flatten()

    def visit(node: Any) -> Any:
        return rebuilt(node, change) if isinstance(node, Module) else node

    return changed._unflatten(
        static, jax.tree.map(visit, children, is_leaf=lambda node: isinstance(node, Module))
    )


def _decay(given: Any, spec: Spec, steps: Array) -> Decay:
    # For a Python float the subtraction is in float64, which keeps every digit of a decay near 1.
    value, rest = (
        precision.cast(x, steps.dtype)
        for x in (given[:2] if isinstance(given, Decay) else (given, 1 - given))
    )
    if spec.within.endswith(")") and not isinstance(given, float):
        # A decay just below 1 may have been rounded up to it, which would make the mass 0.
        rest = jnp.where(rest == 0, jnp.finfo(steps.dtype).epsneg / 2, rest)
    return Decay(value, rest, gathered_mass(value, rest, steps))


class BaseSchedule(Module):
    """A function from the step count to a value, whose numbers are pytree leaves."""

    def __call__(self, count: Any) -> Any:
        """The value at step `count`, which starts at 0."""
        raise NotImplementedError

    def levels(self) -> list[Any]:
        """Values that the schedule is known to reach, for checking against an argument's range."""
        return []


class FunctionSchedule(BaseSchedule):
    """A plain function used as a schedule. It is static, so each new function compiles anew."""

    function: Callable[[Any], Any]

    def __call__(self, count: Any) -> Any:
        return self.function(count)

    def __repr__(self) -> str:
        return show(self.function)


class constant_schedule(BaseSchedule):
    """The same value at every step.

    Args:
        value: The number to return, whatever the count.
    """

    value: Any = hyper(within=ranges.ANY, schedule=False)

    def __call__(self, count: Any) -> Any:
        return jnp.full(jnp.shape(count), self.value) if jnp.ndim(count) else self.value

    def levels(self) -> list[Any]:
        return [self.value]


def as_schedule(function: Callable[[Any], Any]) -> BaseSchedule:
    """`function` as a pytree."""
    return function if isinstance(function, BaseSchedule) else FunctionSchedule(function)


def value_at(value: Any, count: Any) -> Any:
    """A hyperparameter's value at step `count`."""
    return value(count) if isinstance(value, BaseSchedule) else value


def accept(value: Any, spec: Spec, where: str) -> Any:
    """Validate a hyperparameter, and return the form in which it is kept."""
    if (value is None and spec.optional) or isinstance(value, Decay):
        return value
    if not callable(value):
        value = ranges.as_number(value, where)
        ranges.check_range(value, spec.within, where, whole=spec.whole)
        return value
    if not spec.schedule:
        raise TypeError(f"{where} is read only once, so it cannot be a schedule. Pass a number.")
    schedule = as_schedule(value)
    # A schedule may approach a bound that a constant must not touch, such as a decay of 1.
    for level in schedule.levels():
        ranges.check_range(level, f"[{spec.within[1:-1]}]", f"{where}, at every step of its schedule,")
    return schedule


def _same_leaf(ours: Any, theirs: Any) -> bool:
    if ours is theirs:
        return True
    if ranges.is_traced(ours, theirs) or isinstance(ours, float | int) != isinstance(theirs, float | int):
        return False
    return bool(np.array_equal(ours, theirs))


def show(value: Any) -> str:
    """A short `repr` of one argument."""
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, jnp.dtype):
        return value.name
    if isinstance(value, functools.partial):
        return f"partial({show(value.func)})"
    if isinstance(value, tuple) and type(value) is tuple:
        return call_repr("", list(map(show, value)))
    return getattr(value, "__name__", None) or repr(value)


def call_repr(name: str, arguments: list[str]) -> str:
    """`name(arguments)`, with one argument on each line if they are long."""
    line = f"{name}({', '.join(arguments)})"
    if len(line) <= 110 and "\n" not in line:
        return line
    body = "".join(f"\n{argument}," for argument in arguments).replace("\n", "\n    ")
    return f"{name}({body}\n)"
