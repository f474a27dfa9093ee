"""Attaches NumPy's operators and methods to tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.tensor import Tensor
from vktrace.numpy import (
    _arithmetic,
    _at,
    _conversion,
    _creation,
    _editing,
    _logic,
    _nonzero,
    _products,
    _reductions,
    _shapes,
    _sorting,
    _taking,
)
from vktrace.numpy._options import dtype_or
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.complex import by_parts, from_parts, is_complex
from vktrace.ops.promotion import ArrayLike, DTypeLike, cast

# Containers are among them so that they get our error, rather than Python's repetition or identity test.
_OPERANDS = (Tensor, int, float, np.ndarray, np.generic, complex, list, tuple, set, dict)

_REFLECTED: dict[str, Callable[..., Any]] = {
    "add": _arithmetic.add,
    "sub": _arithmetic.subtract,
    "mul": _arithmetic.multiply,
    "truediv": _arithmetic.divide,
    "floordiv": _arithmetic.floor_divide,
    "mod": _arithmetic.remainder,
    "divmod": _arithmetic.divmod,
    "pow": _arithmetic.power,
    "matmul": _products.matmul,
    "and": _logic.bitwise_and,
    "or": _logic.bitwise_or,
    "xor": _logic.bitwise_xor,
    "lshift": _logic.left_shift,
    "rshift": _logic.right_shift,
}
_COMPARISONS = {
    "eq": _logic.equal,
    "ne": _logic.not_equal,
    "lt": _logic.less,
    "le": _logic.less_equal,
    "gt": _logic.greater,
    "ge": _logic.greater_equal,
}
# Functions that serve as methods under their own names.
_FUNCTIONS = {
    _arithmetic: "clip conj conjugate round",
    _conversion: "copy",
    _creation: "diagonal",
    _editing: "repeat",
    _sorting: "argpartition argsort searchsorted sort",
    _taking: "choose take",
    _nonzero: "nonzero",
    _products: "dot trace",
    _reductions: "all any argmax argmin cumprod cumsum max mean min prod ptp std sum var",
    _shapes: "ravel squeeze swapaxes",
}


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, other: function(x, other) if isinstance(other, _OPERANDS) else NotImplemented


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, other: function(other, x) if isinstance(other, _OPERANDS) else NotImplemented


def _set_item(x: Tensor, index: Any, value: ArrayLike) -> None:
    raise ArgumentError(
        "Arrays are immutable, so `x[index] = y` cannot work.", "use `x = x.at[index].set(y)`."
    )


def _round(x: Tensor, ndigits: int | None = None) -> Tensor:
    return (
        cast(_arithmetic.round(x), dtypes.default(int)) if ndigits is None else _arithmetic.round(x, ndigits)
    )


def _astype(x: Tensor, dtype: DTypeLike, copy: bool = False, device: Any = None) -> Tensor:
    """The array with another dtype."""
    return _conversion.astype(x, dtype, copy=copy, device=device)


def _reshape(x: Tensor, *shape: Any, order: str = "C") -> Tensor:
    """The same elements in another shape, given as a tuple or length by length."""
    return _shapes.reshape(x, shape[0] if len(shape) == 1 else shape, order)


def _transpose(x: Tensor, *axes: Any) -> Tensor:
    """The array with its axes in the given order, or reversed."""
    return _shapes.transpose(x, axes[0] if len(axes) == 1 else axes or None)


def _compress(x: Tensor, condition: ArrayLike, *args: Any, **options: Any) -> Tensor:
    """`compress(condition, x, ...)`: the slices where `condition` holds."""
    return _taking.compress(condition, x, *args, **options)


def _tobytes(x: Tensor, order: Any = "C") -> bytes:
    """The raw bytes of the elements. It waits for the device."""
    return x._numbers("`.tobytes()`", x.to_host).tobytes(order)


def _unsigned(itemsize: int) -> np.dtype:
    return np.dtype(f"uint{8 * itemsize}")


def _reinterpreted(x: Tensor, dtype: np.dtype) -> Tensor:
    return (
        cast(x, dtype) if x.dtype == dtype or dtypes.BOOL in (x.dtype, dtype) else ew.bitcast(x, dtype=dtype)
    )


@fused("x")
def _view(x: Tensor, dtype: DTypeLike = None) -> Tensor:
    """The same little-endian bytes as another dtype. A change of width changes the last axis."""
    dtype = dtype_or(dtype, x.dtype)
    old, new = x.itemsize, dtype.itemsize
    if old != new and (not x.ndim or x.shape[-1] * old % new):
        raise ShapeError(f"The last axis of {x.type} does not hold a whole number of {dtype} values.")
    if is_complex(x) or dtype in dtypes.COMPLEX:
        return _view_by_parts(x, dtype)
    bits = _reinterpreted(x, _unsigned(old))
    if old != new:
        wide, narrow = _unsigned(max(old, new)), min(old, new)
        shifts = cast(views.iota([wide.itemsize // narrow]) * (8 * narrow), wide)
        shape = (*x.shape[:-1], x.shape[-1] * old // new)
        if old > new:
            bits = views.reshape(cast(bits[..., None] >> shifts, _unsigned(new)), shape)
        else:
            bits = (cast(views.reshape(bits, (*shape, new // old)), wide) << shifts).sum(-1, wide)
    return _reinterpreted(bits, dtype)


def _view_by_parts(x: Tensor, dtype: np.dtype) -> Tensor:
    """In memory, a complex number is its real part followed by its imaginary one."""
    if not x.ndim:
        return _view_by_parts(x[None], dtype)[0]
    if is_complex(x):
        pairs = views.concatenate([x.real[..., None], x.imag[..., None]], x.ndim)
        x = views.reshape(pairs, (*x.shape[:-1], 2 * x.shape[-1]))
    parts = x if x.dtype == dtypes.real_of(dtype) else _view(x, dtypes.real_of(dtype))
    return from_parts(parts[..., ::2], parts[..., 1::2]) if dtype in dtypes.COMPLEX else parts


def _byteswap(x: Tensor) -> Tensor:
    """The array with the bytes of each element in the opposite order."""
    if is_complex(x):
        return by_parts(_byteswap, x)
    return _view(_view(x[..., None], dtypes.UINT8)[..., ::-1], x.dtype)[..., 0]


def _attach() -> None:
    members: dict[str, Any] = {
        "__neg__": _arithmetic.negative,
        "__pos__": _arithmetic.positive,
        "__abs__": _arithmetic.absolute,
        "__invert__": _logic.invert,
        "__round__": _round,
        "__getitem__": _at.get_item,
        "__setitem__": _set_item,
        "__contains__": lambda x, value: bool(_logic.equal(x, value).any()),
        "at": property(_at.Indexer, doc="`x.at[index].set(y)` and its kin: updates that return a new array."),
        "T": property(_shapes.transpose),
        "mT": property(_shapes.matrix_transpose),
        "real": property(_arithmetic.real),
        "imag": property(_arithmetic.imag),
        "astype": _astype,
        "byteswap": _byteswap,
        "compress": _compress,
        "flatten": _shapes.ravel,
        "reshape": _reshape,
        "tobytes": _tobytes,
        "transpose": _transpose,
        "view": _view,
    }
    members |= {f"__{name}__": _operator(function) for name, function in (_REFLECTED | _COMPARISONS).items()}
    members |= {f"__r{name}__": _reflected(function) for name, function in _REFLECTED.items()}
    members |= {name: getattr(module, name) for module, names in _FUNCTIONS.items() for name in names.split()}
    for name, member in members.items():
        setattr(Tensor, name, member)


_attach()
