"""A user's model in three parts, by the conventions of its library.

The *params* are what the optimizer sees. The *buffers* are the model's other arrays, such as statistics and random
streams, which pass from step to step untrained. The *skeleton* is the rest, and puts the model together again.
"""

import importlib
import sys
from dataclasses import dataclass
from numbers import Number
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from gradx.core.settings import without_settings
from gradx.drivers.leaves import as_arrays, is_trainable, keep_dtype, leaf_name
from gradx.drivers.packing import Packing

_NUMBERS = (jax.Array, np.ndarray, np.number, np.bool_, float, complex)


class Weights(NamedTuple):
    """All the arrays that make a model's predictions. `buffers` maps a path in the model to its array."""

    params: Any
    model_state: Any
    buffers: dict[str, Any]


class _Setting(NamedTuple):
    value: Any


class _Buffers(NamedTuple):
    """A tree whose leaves are the buffers of these names."""

    structure: Any
    names: tuple[str, ...]

    @classmethod
    def of(cls, tree: Any, path: tuple, found: dict[str, Any]) -> "_Buffers":
        leaves, structure = jax.tree.flatten_with_path(tree)
        named = {leaf_name(path + inner): leaf for inner, leaf in leaves}
        found |= named
        return cls(structure, tuple(named))

    def fill(self, buffers: dict[str, Any]) -> Any:
        return self.structure.unflatten(buffers[name] for name in self.names)


class _Module(NamedTuple):
    """The place of an NNX module, whose `Param`s are among the params."""

    streams: _Buffers
    statistics: _Buffers


def _adapter(library: str, name: str) -> ModuleType | None:
    return importlib.import_module(f"gradx.drivers.{name}") if library in sys.modules else None


def _nnx() -> Any:
    return _adapter("flax.nnx", "nnx_models")


def _equinox() -> Any:
    return _adapter("equinox", "equinox_models")


@dataclass(frozen=True, eq=False)
class Skeleton:
    """What goes in each place of a model, and the graph of its NNX modules."""

    structure: Any
    places: tuple[_Setting | _Buffers | _Module | None, ...]
    """None is the place of a leaf that is among the params."""
    graph: Any
    untrained: tuple[str, ...]
    """The paths of the numbers that are not params."""
    packing: Packing | None = None
    """How the params are laid out while a driver trains them."""

    def pack(self, params: Any) -> Any:
        return params if self.packing is None else self.packing.pack(params)

    def unpack(self, params: Any, count: Any = None) -> Any:
        return params if self.packing is None else self.packing.unpack(params, count)

    def model(self, weights: Weights, inference: bool = False) -> Any:
        return self.fill(self.unpack(weights.params), weights.buffers, inference)

    def fill(self, params: Any, buffers: dict[str, Any], inference: bool = False) -> Any:
        """A new model, which shares nothing mutable with any other."""
        pairs = list(zip(self.places, self.structure.flatten_up_to(params), strict=True))
        parts = [
            (node, place.streams.fill(buffers), place.statistics.fill(buffers))
            for place, node in pairs
            if isinstance(place, _Module)
        ]
        modules = iter(_nnx().merge(self.graph, parts, inference) if parts else ())

        def restored(place: Any, node: Any) -> Any:
            if isinstance(place, _Module):
                return next(modules)
            if isinstance(place, _Buffers):
                return place.fill(buffers)
            return place.value if isinstance(place, _Setting) else node

        model = self.structure.unflatten(restored(*pair) for pair in pairs)
        return _equinox().for_inference(model) if inference and _equinox() else model

    def after_call(self, model: Any, params: Any, buffers: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The buffers of a model from `fill` as a call has left them, and its params if those changed too."""
        if self.graph is None:
            return None, buffers
        new_params, new_buffers, _ = _split(model)
        pairs = zip(jax.tree.leaves(new_params), jax.tree.leaves(params), strict=True)
        # Variables that the call added, as `sow` does, are dropped.
        kept = {name: new_buffers.get(name, old) for name, old in buffers.items()}
        return None if all(new is old for new, old in pairs) else new_params, kept

    @property
    def streams(self) -> set[str]:
        """The buffers that belong to random streams."""
        return {name for place in self.places if isinstance(place, _Module) for name in place.streams.names}

    @property
    def has_statistics(self) -> bool:
        return any(isinstance(place, _Module) and place.statistics.names for place in self.places)


def split_model(name: str, model: Any) -> tuple[Any, dict[str, Any], Skeleton]:
    """The params, with `None` in place of all that is not among them; the buffers; and the skeleton."""
    params, buffers, skeleton = _split(model)
    params, buffers = as_arrays(params, name), as_arrays(buffers, name)
    if not any(map(is_trainable, jax.tree.leaves(params))):
        raise ValueError(f"{name} holds no floating-point array to train. Write 0.0 for 0, for instance.")
    return params, buffers, skeleton


def _split(model: Any) -> tuple[Any, dict[str, Any], Skeleton]:
    nnx, equinox = _nnx(), _equinox()
    is_module = nnx.has_own_variables if nnx else lambda node: False
    structure: Any
    named, structure = jax.tree.flatten_with_path(model, is_leaf=is_module)
    modules = [node for _, node in named if is_module(node)]
    graph, parts = nnx.split(modules) if modules else (None, [])
    plain = structure.unflatten(None if is_module(node) else node for _, node in named)
    values = structure.flatten_up_to(without_settings(plain))
    held = equinox.first_statistics(plain) if equinox else []

    buffers: dict[str, Any] = {}
    places: list[Any] = []
    for index, (path, node) in enumerate(named):
        if is_module(node):
            values[index], *others = parts.pop(0)
            places.append(_Module(*(_Buffers.of(tree, path, buffers) for tree in others)))
        elif not isinstance(values[index], _NUMBERS):
            places.append(_Setting(node))
            values[index] = None
        elif any(path[: len(prefix)] == prefix for prefix in held):
            places.append(_Buffers.of(node, path, buffers))
            values[index] = None
        else:
            places.append(None)
    pairs = zip(named, places, strict=True)
    numbers = [
        path for (path, node), place in pairs if isinstance(place, _Setting) and isinstance(node, Number)
    ]
    untrained = *map(leaf_name, numbers), *buffers
    return structure.unflatten(values), buffers, Skeleton(structure, tuple(places), graph, untrained)


def fresh(model_state: Any) -> Any:
    """A copy of the containers, since a call may use them up, as it does Equinox's `State`."""
    return jax.tree.map(lambda leaf: leaf, model_state)


def matching(name: str, new: Any, old: Any) -> Any:
    """`new` in the types of `old`, which it must otherwise match."""
    if jax.tree.structure(new) != jax.tree.structure(old):  # type: ignore[operator]
        raise ValueError(
            f"loss_fn returned a {name} of structure {jax.tree.structure(new)}, but was given "
            f"{jax.tree.structure(old)}. The two must match."
        )

    def convert(path: tuple, after: Any, before: Array) -> Array:
        after = as_arrays(after)
        if after.shape != before.shape or is_trainable(after) != is_trainable(before):
            raise ValueError(
                f"loss_fn turned the {name} at {leaf_name(path)!r} from "
                f"{before.dtype}{list(before.shape)} into {after.dtype}{list(after.shape)}. "
                "Start it with the shape and type that it will keep."
            )
        return keep_dtype(after, before)

    return jax.tree.map_with_path(convert, new, old)
