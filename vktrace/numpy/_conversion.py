"""Turning other things into arrays, and arrays into other dtypes."""

import copy as copying
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from vktrace.core.key_dtype import KEY
from vktrace.core.primitive import as_tensor, user_literal
from vktrace.core.tensor import Tensor, type_of
from vktrace.numpy._joining import stack
from vktrace.numpy._options import dtype_or, holds_tensor, placed
from vktrace.ops import views
from vktrace.ops.elementwise import convert, convert_p
from vktrace.ops.options import check_choice
from vktrace.ops.promotion import ArrayLike, DTypeLike, cast, warn_if_imaginary_part_is_lost
from vktrace.runtime.device import Device

__all__ = [
    "array", "array_repr", "array_str", "asarray", "astype", "copy", "from_dlpack", "frombuffer", "fromfile",
    "fromiter", "fromstring", "get_printoptions", "iterable", "load", "printoptions", "save", "savez",
    "set_printoptions",
]  # fmt: skip


def _leaves(nested: Any) -> list[Any]:
    if not isinstance(nested, list | tuple):
        return [nested]
    if set(map(type, nested)) <= {float, int, bool}:
        return list(nested)
    return [leaf for item in nested for leaf in _leaves(item)]


def _promoted(leaves: list[Any]) -> np.dtype:
    distinct = {(type(x), getattr(x, "type", None) or getattr(x, "dtype", None)): x for x in leaves}.values()
    types = [type_of(np.asarray(leaf) if isinstance(leaf, range) else leaf) for leaf in distinct]
    return (
        dtypes.promote(frozenset((found.dtype, found.weak_type) for found in types))[0]
        if types
        else dtypes.default(float)
    )


def from_host_data(data: Any, dtype: np.dtype | None) -> Tensor:
    if isinstance(data, np.ma.MaskedArray):
        type_of(data)  # It refuses to lose the mask.
    try:
        host = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"array needs nested sequences of equal lengths: {error}") from None
    if host.dtype == object and all(isinstance(item, int | float) for item in host.flat):
        # Integers past 64 bits.
        return user_literal(dtypes.narrow(host, dtype or _promoted(list(host.flat))))
    if dtype is not None and dtype is KEY:
        return convert(as_tensor(host), dtype)  # It says why numbers are not keys.
    natural = dtypes.of_host(host.dtype)
    weak = dtype is None and type(data) in (int, float, complex)
    if natural in dtypes.COMPLEX and dtype in dtypes.REAL_NUMBERS:
        warn_if_imaginary_part_is_lost(natural, dtype)
        return from_host_data(host.real, dtype)
    if dtype is None:
        dtype = _promoted(_leaves(data)) if isinstance(data, list | tuple) and host.size else natural
    if natural in dtypes.FLOATS and dtype in dtypes.INTEGERS:
        with np.errstate(all="ignore"):
            return user_literal(convert_p.numpy(host, dtype=dtype, weak_type=False).astype(dtype))  # type: ignore[misc]
    if dtype != natural and isinstance(data, np.ndarray | np.generic):
        with np.errstate(over="ignore"):
            return user_literal(host.astype(dtype))  # An explicit cast of an array wraps, as on the device.
    return user_literal(dtypes.narrow(host, dtype), weak)


def _from_nested(nested: Any, dtype: np.dtype) -> Tensor:
    if isinstance(nested, Tensor):
        return cast(nested, dtype)
    if holds_tensor(nested):
        return stack([_from_nested(item, dtype) for item in nested])
    return from_host_data(nested, dtype)


def array(
    object: Any,
    dtype: DTypeLike = None,
    copy: bool | None = True,
    order: str | None = "K",
    ndmin: int = 0,
    *,
    device: Device | None = None,
) -> Tensor:
    """An array from a number, an array, or nested sequences of them.

    >>> jnp.array([[1, 2], [3, 4]], dtype=jnp.float32).shape
    (2, 2)
    """
    check_choice("array", "order", order, ("K", "C", "A", None))
    dtype = None if dtype is None else dtypes.canonical(dtype)
    if isinstance(object, Tensor):
        result = object if dtype is None else cast(object, dtype)
        # A copy shares its data, which never changes, and differs only in surviving a donation.
        result = copying.copy(result) if copy and result is object else result
    elif object is None:
        raise ArgumentError("array cannot convert None.", "use `jnp.nan` for a missing value.")
    elif holds_tensor(object):
        result = _from_nested(object, dtype or _promoted(_leaves(object)))
    else:
        result = from_host_data(object, dtype)
    return placed(views.reshape(result, (1,) * (ndmin - result.ndim) + result.shape), device)


def asarray(
    a: Any,
    dtype: DTypeLike = None,
    order: str | None = None,
    *,
    copy: bool | None = None,
    device: Device | None = None,
) -> Tensor:
    """Like `array`, but an array that already fits is returned as it is."""
    if copy is False and not (isinstance(a, Tensor) and dtype_or(dtype, a.dtype) == a.dtype):
        raise ArgumentError("asarray got copy=False, but this conversion needs a copy.", "pass copy=None.")
    return array(a, dtype, copy, order, device=device)


def astype(x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = False, device: Device | None = None) -> Tensor:
    """`x` with another dtype. Floats saturate when they become integers.

    Complex numbers become real ones with a `ComplexWarning`, as in NumPy.
    """
    type_of(x)
    return array(x, dtype_or(dtype, dtypes.default(float)), copy, device=device)


def copy(a: ArrayLike, order: str | None = None) -> Tensor:
    """An equal array that outlives a donation of `a`."""
    return array(a, order=order)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    """An array from another library's, by way of the host."""
    if isinstance(x, Tensor):
        return asarray(x, copy=copy, device=device)
    if not hasattr(x, "__dlpack__"):
        raise DTypeError(f"from_dlpack needs an object with `__dlpack__`, not {type(x).__name__}.")
    return asarray(np.from_dlpack(x), copy=copy, device=device)


def frombuffer(buffer: Any, dtype: DTypeLike = float, count: int = -1, offset: int = 0) -> Tensor:
    """An array from raw bytes. `dtype` describes those bytes, so `float` means 8 of them."""
    return array(np.frombuffer(buffer, dtype, count, offset))


def fromstring(string: str, dtype: DTypeLike = float, count: int = -1, *, sep: str) -> Tensor:
    """An array from numbers written out as text."""
    return array(np.fromstring(string, dtype, count, sep=sep))


def fromfile(*args: Any, **kwargs: Any) -> Tensor:
    """Refused, as in JAX: a trace would read the file only once."""
    raise UnsupportedError("fromfile has a side effect.", "use `jnp.asarray(np.fromfile(...))`.")


def fromiter(*args: Any, **kwargs: Any) -> Tensor:
    """Refused, as in JAX: a trace would consume the iterator only once."""
    raise UnsupportedError("fromiter has a side effect.", "use `jnp.asarray(np.fromiter(...))`.")


def load(file: Any, *args: Any, **kwargs: Any) -> Any:
    """`numpy.load`, with a single array moved to the device."""
    loaded = np.load(file, *args, **kwargs)
    if not isinstance(loaded, np.ndarray):
        return loaded
    # NumPy's format has no name for bfloat16, and stores it as two anonymous bytes.
    return array(loaded.view(dtypes.BFLOAT16) if loaded.dtype == "V2" else loaded)


def array_repr(
    arr: ArrayLike,
    max_line_width: int | None = None,
    precision: int | None = None,
    suppress_small: bool | None = None,
) -> str:
    """`numpy.array_repr` of the data."""
    return np.array_repr(np.asarray(arr), max_line_width, precision, suppress_small)


def array_str(
    a: ArrayLike,
    max_line_width: int | None = None,
    precision: int | None = None,
    suppress_small: bool | None = None,
) -> str:
    """`numpy.array_str` of the data."""
    return np.array_str(np.asarray(a), max_line_width, precision, suppress_small)


save, savez, iterable = np.save, np.savez, np.iterable
get_printoptions, set_printoptions, printoptions = np.get_printoptions, np.set_printoptions, np.printoptions
