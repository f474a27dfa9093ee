"""The checks of what goes from the host to the device: numbers, and for a network none that is missing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import DTypeError, GraphError
from vktrace.core.tensor import type_of
from vktrace.core.types import ArrayType
from vktrace.stages._tables import is_number, is_numeric, missing, tidied


def device_type(x: Any) -> ArrayType:
    """Strings count as floats here, so that shapes can be found. They are refused when they arrive."""
    if isinstance(x, np.ndarray) and not is_numeric(x):
        return ArrayType(x.shape, dtypes.default(float))
    return type_of(x)


def has_nan(x: np.ndarray) -> bool:
    if x.dtype.kind in "biu" or not x.size:
        return False
    # A minimum is NaN if any element is, and takes no memory.
    return bool(np.isnan(x.min()) if x.dtype.kind == "f" else missing(x).any())


def as_numbers(
    x: Any,
    name: str,
    sample_ids: Any,
    *,
    on_gap: Callable[[GraphError], None] | None,
    inner_names: Callable[[], Sequence[str]] = tuple,
) -> Any:
    """`x` as a numeric array. `on_gap` hears of NaN, and `inner_names` gives those of its last axis."""
    if not isinstance(x, np.ndarray):
        return x
    x = tidied(x)

    def place(wrong: np.ndarray, value: str) -> str:
        row, *inner = np.argwhere(wrong)[0].tolist()
        names = inner_names()
        if len(inner) == 1 and len(names) == x.shape[1]:
            column = f"The column {names[inner[0]]!r} of {name}"
        else:
            column = name[0].upper() + name[1:] + (f", at {inner}," if inner else "")
        sample = np.asarray(sample_ids)[row : row + 1].tolist()[0]
        return f"{column} has {value} in row {sample!r}"

    if not is_numeric(x):
        wrong = ~np.vectorize(is_number, otypes=[bool])(x) if x.dtype == object else np.ones(x.shape, bool)
        raise DTypeError(
            f"{place(wrong, repr(str(x[wrong][0]))[:40])}, which is not a number.",
            "encode it first: features with a OneHotEncoder stage, classes as `series.factorize()[0]`.",
        )
    if on_gap and has_nan(x):
        problem = f"{place(missing(x), 'a missing value')}, which would turn a network's results into NaN."
        remedy = "fill the gaps, for features with a SimpleImputer stage, or leave those rows out."
        on_gap(GraphError(problem, remedy))
    return x
