"""What a stage may know about the step that it takes part in."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from gradx.core import norms, precision
from gradx.core.layout import Layout
from gradx.core.types import Array, Leaves

SAME_PARAMS = "Pass gradients taken with respect to the params that init saw, under the same masks."


class Withheld:
    """An extra keyword that a wrapper cannot pass on. Any use of it raises, in other people's stages too."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def refuse(self, *_: Any, **__: Any) -> Any:
        """Raise the reason."""
        raise ValueError(self.reason)

    __call__ = __array__ = __jax_array__ = __float__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = refuse

    def __repr__(self) -> str:  # JAX's own errors show this.
        return self.reason


@dataclasses.dataclass(frozen=True)
class Context:
    """One call of `init` or `update`, as one stage sees it.

    Attributes:
        layout: The structure of the params.
        like: For each leaf that the stage acts on, an array of its shape and its type for arithmetic: the
            param if `has_params`, else the gradient. `None` for masked and non-float leaves.
        has_params: Whether the caller passed params.
        count: The steps that this stage has taken before this one.
        extra: The extra keywords of `update`.
        replay: Whether the state has been advanced already, so that a stage must only emit.
        axes: The axes of a `shard_map` or `pmap` along which leaves are split.
        split: Under `shard_state`, the sharding by which devices divide a batch of matrices.
        active: By position, for leaves whose zeros may stand for `None`, whether they count: see `gaps`.
    """

    layout: Layout
    like: Leaves
    has_params: bool
    count: Any
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)
    replay: bool = False
    axes: tuple[Hashable, ...] = ()
    split: Any = None
    active: dict[int, Array] = dataclasses.field(default_factory=dict)
    _norms: list[tuple[Leaves, Array]] = dataclasses.field(default_factory=list)

    @property
    def dtype(self) -> Any:
        """The real type for scalars that all leaves share: that of the most precise leaf."""
        return jnp.finfo(jnp.result_type(jnp.float32, *(x for x in self.like if x is not None))).dtype

    def but(self, **changes: Any) -> Self:
        """A copy with some fields changed. It remembers no norms, so a branch of a `cond` may use it."""
        return dataclasses.replace(self, _norms=[], **changes)

    def only(self, chosen: Sequence[bool], covers_extra: bool = False) -> Self:
        """A copy that acts on the chosen leaves alone, and perhaps hides the rest in extra keywords too."""
        like = [leaf if keep else None for leaf, keep in zip(self.like, chosen, strict=True)]
        inner = dataclasses.replace(self, like=like)
        return inner.but(extra=inner.selected_extra()) if covers_extra else inner

    def selected_extra(self) -> dict[str, Any]:
        """The extra keywords, with `None` for leaves out of play in those that are shaped like the params."""
        trees = {
            name: layout
            for name, value in self.extra.items()
            if (layout := Layout(value)).paths == self.layout.paths
        }
        return self.extra | {name: tree.tree(self.select(tree.leaves)) for name, tree in trees.items()}

    def choose(self, selector: Any) -> list[Any]:
        """What a mask or labels say of each leaf."""
        return selector.resolve(self)

    def stand_in(self, stage: Any) -> Any:
        """What runs in a stage's place on these leaves."""
        return stage

    def params(self, asker: str) -> Leaves:
        """The params, in 32 bits or more. `asker` is named if they were not passed."""
        if not self.has_params:
            raise ValueError(f"{asker} needs the params. Call update(grads, state, params).")
        return self.like

    def keyword(self, name: str, asker: str) -> Any:
        """One extra keyword of `update`. `asker` is named if it was not passed."""
        if name not in self.extra:
            raise TypeError(f"{asker} needs {name!r}. Call update(grads, state, params, {name}=...).")
        value = self.extra[name]
        return value.refuse() if isinstance(value, Withheld) else value

    def select(self, leaves: Iterable[Any]) -> Leaves:
        """`leaves`, with `None` for those that this stage does not act on."""
        return [None if like is None else leaf for like, leaf in zip(self.like, leaves, strict=True)]

    def merge(self, ours: Leaves, others: Leaves) -> Leaves:
        """`ours` for the leaves that this stage acts on, and `others` for the rest."""
        return [b if like is None else a for like, a, b in zip(self.like, ours, others, strict=True)]

    def filled(self, updates: Leaves) -> Leaves:
        """`updates`, with zeros for leaves that have no gradient."""
        pairs = zip(self.like, updates, strict=True)
        return [jnp.zeros_like(like) if leaf is None and like is not None else leaf for like, leaf in pairs]

    def if_active(self, values: Leaves, otherwise: Leaves) -> Leaves:
        """`values`, with `otherwise` for leaves that turn out to have no gradient."""
        values = list(values)
        for index, active in self.active.items():
            if values[index] is not None:
                values[index] = jax.tree.map(
                    functools.partial(jnp.where, active), values[index], otherwise[index]
                )
        return values

    def advanced(self, slot: Any, values: Leaves) -> Any:
        """`slot`, with new `values` for the leaves that have a gradient."""
        return self.layout.write(
            slot, self.if_active(values, self.layout.read(slot)) if self.active else values
        )

    def require_slots(self, slots: Leaves, updates: Leaves, asker: str) -> None:
        """Raise if a leaf that is to move has no slot, as when it was frozen at `init`."""
        for index, (slot, update) in enumerate(zip(slots, updates, strict=True)):
            # Without params, an integer leaf cannot be told from one that is trained.
            if slot is None and update is not None and self.has_params:
                raise ValueError(
                    f"{asker}: the gradient at {self.layout.name(index)} has no state. {SAME_PARAMS}"
                )

    def require_real(self, leaves: Leaves, asker: str) -> None:
        """Raise if a leaf is complex, for a stage that needs an order."""
        for index, leaf in enumerate(leaves):
            if leaf is not None and jnp.iscomplexobj(leaf):
                raise TypeError(
                    f"{asker} compares entries, so it cannot take the complex leaf at "
                    f"{self.layout.name(index)}. Wrap the optimizer in gradx.split_real_and_imaginary."
                )

    def as_params(self, values: Leaves) -> Any:
        """The params in their own types and with `values` in place of some, to hand to a user's function."""
        given = self.layout.leaves
        moved = each(lambda value, param: value.astype(precision.dtype_of(param)), values, given)
        return self.layout.tree(overlay(self.layout.but_settings(moved), given))

    def total(self, parts: Leaves) -> Array:
        """The sum of one real number for each leaf, over all shards. `None` adds nothing."""
        present = [index for index, part in enumerate(parts) if part is not None]
        terms, leaves = ([column[index] for index in present] for column in (parts, self.like))
        return norms.total_over(terms, leaves, self.axes).astype(self.dtype)

    def norm(self, updates: Leaves) -> Array:
        """The global norm of `updates`, computed once however many stages ask."""
        for seen, result in self._norms:
            if all(a is b for a, b in zip(seen, updates, strict=True)):
                return result
        self._norms.append((updates, norms.global_norm(updates, self.axes)))
        return self._norms[-1][1]


def each(function: Callable[..., Any], *inputs: Leaves) -> Leaves:
    """Map `function` over the leaves at which none of `inputs` is `None`. The others give `None`.

    Args:
        function: Takes one entry of each input.
        *inputs: Flat lists with one entry for each leaf, such as a stage's `updates` and `ctx.like`.
    """
    rows = zip(*inputs, strict=True)
    return [None if any(value is None for value in row) else function(*row) for row in rows]


def overlay(top: Leaves, bottom: Leaves) -> Leaves:
    """`top`, with its `None`s filled from `bottom`."""
    return [b if a is None else a for a, b in zip(top, bottom, strict=True)]


def columns(rows: Leaves, width: int) -> list[Leaves]:
    """A list for each item of the tuples that `each` made."""
    return [[None if row is None else row[index] for row in rows] for index in range(width)]


def lift(run: Callable[..., Iterable[Any]], batches: Iterable[list[int]], *inputs: Sequence[Any]) -> Leaves:
    """`each`, for a function that takes some leaves at once, as `run(real type, *their inputs)`."""
    results: Leaves = [None] * len(inputs[0])
    for members in batches:
        given = [[column[index] for index in members] for column in inputs]
        for index, result in zip(members, run(jnp.finfo(given[0][0].dtype).dtype, *given), strict=True):
            results[index] = result
    return results
