"""From data frames to columns of NumPy arrays and back. A missing value is NaN, among strings too."""

from __future__ import annotations

import importlib
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace.core.errors import ArgumentError, GraphError
from vktrace.core.tracer import Tracer
from vktrace.stages._foreign import is_instance


class Field(NamedTuple):
    """One column of a frame."""

    name: str
    # As pandas names it, so that an estimator which selects columns by dtype gets them as they were.
    dtype: str


# For each column that came from a frame, what it holds: one field, or one for each place on its last axis.
Fields = Mapping[str, tuple[Field, ...]]


class Table(NamedTuple):
    columns: dict[str, Any]
    fields: dict[str, tuple[Field, ...]]
    # The pandas indexes that were met, by the name of a column that had each.
    indexes: dict[str, Any]


def is_numeric(x: Any) -> bool:
    return x.dtype.kind not in "OSUTMm"


def is_frame(x: Any) -> bool:
    has_arrow_table = hasattr(type(x), "__arrow_c_stream__") and hasattr(type(x), "columns")
    return is_instance(x, "pandas", "DataFrame") or has_arrow_table or hasattr(type(x), "__dataframe__")


def _is_series(x: Any) -> bool:
    return is_instance(x, "pandas", "Series") or is_instance(x, "polars", "Series")


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def is_number(value: Any) -> bool:
    # A Decimal is a Number and nothing narrower.
    return isinstance(value, numbers.Number | np.bool_)


def missing(x: np.ndarray) -> np.ndarray:
    return np.vectorize(_is_missing, otypes=[bool])(x) if x.dtype == object else x != x


def tidied(x: np.ndarray) -> np.ndarray:
    """Objects as numbers if they all are, and otherwise with NaN for every kind of missing value."""
    if x.dtype != object:
        return x
    x = np.where(missing(x), np.nan, x)
    if not all(map(is_number, x.flat)):
        return x
    found = np.array(x.tolist()).reshape(x.shape)
    return found.astype(float) if found.dtype == object else found


def _read_series(name: str, series: Any) -> tuple[np.ndarray, Field]:
    declared = str(getattr(series, "dtype", None) or series.type).lower()
    if is_instance(series, "pandas", "Series"):
        if getattr(series.dtype, "tz", None) is not None:
            series = series.dt.tz_convert(None)
        values = series.to_numpy(None if isinstance(series.dtype, np.dtype) else object)
    else:
        values = np.asarray(series.to_pandas() if declared.startswith("dictionary") else series)
    if values.dtype == object and len(values) and isinstance(values[0], np.ndarray | list):
        values = np.array([np.asarray(each) for each in values])
    values = tidied(values)
    if declared.startswith(("categor", "enum", "dictionary")):
        return values, Field(name, "category")
    return values, Field(
        name, "str" if values.dtype == object and declared != "object" else values.dtype.name
    )


def _read_frame(frame: Any) -> Table:
    if not is_instance(frame, "pandas", "DataFrame") and not hasattr(type(frame), "__arrow_c_stream__"):
        with warnings.catch_warnings():
            # pandas now prefers Arrow's interface, which this frame lacks.
            warnings.simplefilter("ignore", DeprecationWarning)
            frame = importlib.import_module("pandas.api.interchange").from_dataframe(frame)
    keys = list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    names = [str(key) for key in keys]
    if not names or len(set(names)) < len(names):
        raise ArgumentError(f"A frame needs columns with different names, but has {names!r:.200}.")
    read = {name: _read_series(name, frame[key]) for name, key in zip(names, keys, strict=True)}
    indexes = {names[0]: frame.index} if is_instance(frame, "pandas", "DataFrame") else {}
    fields: dict[str, tuple[Field, ...]] = {n: (field,) for n, (x, field) in read.items() if x.ndim == 1}
    return Table({name: x for name, (x, _) in read.items()}, fields, indexes)


def as_objects(x: np.ndarray) -> np.ndarray:
    # NumPy turns nanoseconds into plain integers, which would pass for numbers.
    return (x.astype(f"{x.dtype.kind}8[us]") if x.dtype.kind in "Mm" else x).astype(object)


def stacked(columns: Sequence[np.ndarray]) -> np.ndarray:
    # NumPy would turn numbers into strings.
    return np.column_stack(columns if all(map(is_numeric, columns)) else list(map(as_objects, columns)))


def read_table(role: str, given: Any, kept: Any = np.ndarray) -> Table:
    """`given` is None, a frame, a series, or a mapping from names to any of these or to arrays."""
    if is_frame(given):
        return _read_frame(given)
    if _is_series(given):
        given = {str(given.name) if given.name not in (None, "") else role: given}
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ArgumentError(
            f"{role} must map names to arrays, or be a data frame.", f'write `{role}={{"name": array}}`.'
        )
    table = Table({}, {}, {})
    for name, x in given.items():
        if isinstance(x, kept):
            table.columns[name] = x
        elif isinstance(x, Tracer) or not (is_frame(x) or _is_series(x)):
            table.columns[name] = np.asarray(x)
        elif is_frame(x):
            inner = _read_frame(x)
            table.columns[name] = stacked(list(inner.columns.values()))
            table.fields[name] = tuple(field for (field,) in inner.fields.values())
            table.indexes.update((name, index) for index in inner.indexes.values())
        else:
            table.columns[name], field = _read_series(name, x)
            table.fields[name] = (field,)
            if is_instance(x, "pandas", "Series"):
                table.indexes[name] = x.index
    # A column of vectors has no name for each element.
    for name, fields in list(table.fields.items()):
        if table.columns[name].shape[1:] not in ((), (len(fields),)):
            del table.fields[name]
    return table


def in_order(name: str, column: Any, given: Sequence[Field], wanted: Sequence[Field]) -> Any:
    """A frame's column with the fields that are wanted, since a network knows them only by position."""
    found, needed = ([field.name for field in fields] for fields in (given, wanted))
    if found == needed or column.ndim == 1:
        return column
    if absent := [each for each in needed if each not in found]:
        raise GraphError(f"The frame {name!r} lacks the columns {absent}.")
    return column[:, [found.index(each) for each in needed]]


def as_frame(columns: Mapping[str, np.ndarray], fields: Fields) -> Any:
    """The pandas frame that these columns came from."""
    pandas, parts = importlib.import_module("pandas"), []
    for name, column in columns.items():
        for field, values in zip(fields[name], column.reshape(len(column), -1).T, strict=True):
            if field.dtype in ("str", "object"):
                series = pandas.Series(values, dtype=object)
                series = series.infer_objects() if field.dtype == "str" and series.notna().any() else series
            elif field.dtype == "category":
                series = pandas.Series(tidied(values)).astype("category")
            else:
                series = pandas.Series(_narrowest(tidied(values), field.dtype))
            parts.append(series.rename(field.name))
    return pandas.concat(parts, axis=1)


def _narrowest(values: np.ndarray, dtype: str) -> np.ndarray:
    if values.dtype == dtype or not is_numeric(values) or missing(values).any():
        return values
    narrow = values.astype(dtype)
    return narrow if is_numeric(narrow) and np.array_equal(narrow, values) else values
