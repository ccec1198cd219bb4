"""Reading Optax's state in the same way whether it is live or was restored as plain containers.

A checkpoint loses the classes. Flax turns tuples into dicts with the keys "0", "1" and so on, Orbax turns them into
lists, and each has its own form for an empty state. The names and the order of whatever holds an array survive.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core.layout import Path, is_position, unbox


class Record(dict[str, Any]):
    """The members of a container that hold any arrays. `kind` names its class, if it was a live NamedTuple."""

    kind: str | None = None

    def __str__(self) -> str:
        return f"{self.kind or 'a state'} with the fields {sorted(self)}"


def as_record(tree: Any) -> Any:
    """`tree` as nested `Record`s, without Flax's boxes. An array stays as it is."""
    if tree is None:
        return Record()
    if is_position(tree):
        return as_record(unbox(tree))
    if jax.tree_util.all_leaves([tree]):
        return tree
    record = Record()
    for keys, member in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        if arrays(converted := as_record(member)):
            record[jax.tree_util.keystr(keys, simple=True)] = converted
    if hasattr(tree, "_fields"):
        record.kind = type(tree).__name__
    return record


def arrays(node: Any) -> dict[Path, Any]:
    """Every array at or below `node`, by its path."""
    if not isinstance(node, Record):
        return {(): node}
    return {(key, *path): array for key, member in node.items() for path, array in arrays(member).items()}


def unboxed(node: Any) -> Any:
    """Where one array is expected, a checkpoint may hold what is left of one of Flax's boxes."""
    return node["value"] if isinstance(node, Record) and node.keys() == {"value"} else node


def stage_records(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The states of a chain's stages, in order and with their paths. Inner chains and masks are opened."""
    if not isinstance(node, Record):
        yield path, node
    elif all(key.isdigit() for key in node):
        for key in sorted(node, key=int):
            yield from stage_records(node[key], (*path, key))
    elif node.keys() == {"inner_state"}:
        yield from stage_records(node["inner_state"], (*path, "inner_state"))
    else:
        yield path, node


def only_counts(node: Any) -> bool:
    """Whether `node` holds nothing but step counts, as the state of a schedule does."""
    return all(
        (path[-1:] == ("count",) or path[-2:] == ("count", "value"))
        and jnp.issubdtype(jnp.result_type(array), jnp.integer)
        for path, array in arrays(node).items()
    )


class Chain:
    """The states of an Optax chain's stages, to be taken in order. Step counts that are passed over join `counts`."""

    def __init__(self, node: Any, counts: list[Any]) -> None:
        self.remaining = [record for _, record in stage_records(node)]
        self.counts = counts

    def take(self, fits: Callable[[Any], bool]) -> Any:
        """The next state if it `fits`, or else `None`."""
        while self.remaining:
            if fits(self.remaining[0]):
                return self.remaining.pop(0)
            if only_counts(self.remaining[0]):
                self.counts.extend(arrays(self.remaining.pop(0)).values())
            elif not self._open_group(fits):
                break
        return None

    def take_named(self, name: str) -> Any:
        """One member of the `named_chain` that comes next, or else `None`."""
        members = self.take(lambda record: isinstance(record, Record) and name in record)
        if members is None:
            return None
        self.remaining.insert(0, members)
        return members.pop(name)

    def leftover(self) -> str | None:
        """The next state that is more than a step count, in words."""
        self.take(lambda record: False)
        if not self.remaining:
            return None
        return str(self.remaining[0]) if isinstance(self.remaining[0], Record) else "a bare array"

    def _open_group(self, fits: Callable[[Any], bool]) -> bool:
        """If a partition comes next and just one of its groups `fits`, move that group's states to the front.

        Optax builds `selective_transform` and `muon` from a partition, where gradx has a chain with masks.
        """
        partition = self.remaining[0]
        if not (isinstance(partition, Record) and partition.keys() == {"inner_states"}):
            return False
        groups = partition["inner_states"]
        labels = [
            label
            for label, group in groups.items()
            if any(fits(record) for _, record in stage_records(group))
        ]
        if len(labels) != 1:
            return False
        self.remaining[:0] = [record for _, record in stage_records(groups.pop(labels[0]))]
        return True
