"""Options that many functions share."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from vktrace.calls.array import device_put
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ConcretizationError, UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.ops.options import count_of
from vktrace.runtime.device import Device


def refuse_out(operation: str, out: Any) -> None:
    if out is not None:
        raise UnsupportedError(
            f"{operation} cannot write to `out`, because arrays are immutable.", "use the returned array."
        )


def refuse_inplace(operation: str, inplace: bool) -> None:
    if inplace:
        raise ArgumentError(
            f"{operation} cannot work in place, because arrays are immutable.",
            "pass `inplace=False` and use the returned array.",
        )


def dtype_or(dtype: Any, default: np.dtype) -> np.dtype:
    return default if dtype is None else dtypes.canonical(dtype)


def placed(x: Tensor, device: Device | None) -> Tensor:
    return x if device is None else device_put(x, device)


def on_host(x: Any, purpose: str) -> np.ndarray:
    """The values of an argument that decides a shape."""
    if isinstance(x, list | tuple):
        return np.array([on_host(item, purpose) for item in x])
    return x.peek(purpose) if isinstance(x, Tensor) else np.asarray(x)


def array_list(operation: str, arrays: Any) -> list[Any]:
    """The items of a sequence of arrays, of which there must be some."""
    if not isinstance(arrays, Iterable) or isinstance(arrays, str):
        raise ArgumentError(f"{operation} needs a sequence of arrays, not {type(arrays).__name__}.")
    items = list(arrays)
    if not items:
        raise ArgumentError(f"{operation} needs at least one array.")
    return items


def size_or_count(operation: str, size: int | None, mask: Tensor) -> int:
    """The length of a result that has one element for each true one of `mask`, unless `size` fixes it."""
    if size is not None:
        return count_of(operation, "size", size)
    try:
        return int(mask.sum())
    except ConcretizationError:
        raise ConcretizationError(
            f"The size of the result of {operation} depends on the values of a traced array.",
            "fix it with `size=`, or keep the shape with `jnp.where(mask, x, y)`.",
        ) from None


def holds_tensor(nested: Any) -> bool:
    if isinstance(nested, list | tuple):
        return not set(map(type, nested)) <= {float, int, bool} and any(map(holds_tensor, nested))
    return isinstance(nested, Tensor)
