"""pandas' tables as arrays, without losing what their labels say."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


def as_array(place: str, table: Any) -> np.ndarray:
    """A Series as a vector, or a DataFrame as a matrix. Its columns may differ in type, and missing values are NaN."""
    if table.ndim == 1:
        return _column(place, table)
    if (array := np.asarray(table)).dtype != object:
        return array
    columns = [_column(f"The column {name!r} of {place}", column) for name, column in table.items()]
    return np.column_stack(columns)


def _column(place: str, column: Any) -> np.ndarray:
    if (array := np.asarray(column)).dtype.kind in "biufc":
        return array
    if not sys.modules["pandas"].api.types.is_numeric_dtype(column := column.infer_objects()):
        raise TypeError(
            f"{place} must be an array of numbers, but holds {column.dtype}. Drop that column, or encode it."
        )
    return column.to_numpy(np.float64, na_value=np.nan)


def require_one_order(tables: Sequence[tuple[str, Any]]) -> None:
    """pandas would match rows by their labels, and arrays match them by position. Where those differ, it raises."""
    (first_place, first), *others = tables
    for place, table in others:
        ours, theirs = first.index, table.index
        if not ours.equals(theirs) and ours.isin(theirs).all() and theirs.isin(ours).all():
            raise ValueError(
                f"{first_place} and {place} have the same row labels in different orders. To match rows by label, "
                "write y.loc[x.index]. To match them by position, pass to_numpy()."
            )


def with_columns(place: str, table: Any, columns: list[Any]) -> Any:
    """A DataFrame with its columns in the order of the training data's."""
    if list(table.columns) == columns:
        return table
    if odd := sorted(set(table.columns) ^ set(columns), key=str):
        raise ValueError(
            f"{place} must have the columns of data, but only one of them has {odd[0]!r}. "
            "Give both the same columns, with reindex(columns=...) for instance."
        )
    return table[columns]
