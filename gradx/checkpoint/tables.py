"""Saving tables by the entries that have changed, so that a save costs what is new."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

Tables: TypeAlias = dict[str, np.ndarray]


def changes(before: Tables, after: Tables) -> dict[str, Any]:
    """For each table, its shape and the runs of entries that differ from `before`; or None if it is as it was."""
    return {name: _change(before.get(name), table) for name, table in after.items()}


def replayed(records: Iterable[dict[str, Any]]) -> Tables:
    """The tables that a series of `changes` leads to."""
    tables: Tables = {}
    for record in records:
        tables = {name: _changed(tables.get(name), change) for name, change in record.items()}
    return tables


def under(prefix: str, tables: Tables) -> Tables:
    """Those whose names begin with `prefix` and a slash, by the rest of their names."""
    return {name.partition("/")[2]: table for name, table in tables.items() if name.startswith(f"{prefix}/")}


def _change(old: np.ndarray | None, new: np.ndarray) -> dict[str, np.ndarray] | None:
    if old is None or (old.dtype, old.ndim) != (new.dtype, new.ndim):
        return {"values": new}
    differs = (_bytes(_resized(old, new.shape)) != _bytes(new)).any(axis=1)
    if old.shape == new.shape and not differs.any():
        return None
    runs = np.flatnonzero(np.diff(differs, prepend=False, append=False)).reshape(-1, 2)
    values = new.ravel()[differs]
    if runs.nbytes + values.nbytes >= new.nbytes:
        return {"values": new}
    return {"values": values, "runs": runs, "shape": np.array(new.shape)}


def _changed(old: Any, change: dict[str, np.ndarray] | None) -> np.ndarray:
    if change is None:
        return old
    if "runs" not in change:
        return np.array(change["values"], order="C")
    table, (starts, stops) = _resized(old, tuple(change["shape"])), change["runs"].T
    lengths = stops - starts
    table.flat[np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())] = change["values"]
    return table


def _resized(table: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cut, or padded with zeros, along each axis."""
    if table.shape == shape:
        return table
    resized = np.zeros(shape, table.dtype)
    shared = tuple(slice(min(lengths)) for lengths in zip(table.shape, shape, strict=True))
    resized[shared] = table[shared]
    return resized


def _bytes(table: np.ndarray) -> np.ndarray:
    """One row for each entry. As bytes, a NaN equals itself."""
    return table.ravel().view(np.uint8).reshape(table.size, table.itemsize)
