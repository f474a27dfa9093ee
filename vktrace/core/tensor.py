"""`Tensor`, the base of traced values and device arrays, and how host data becomes one.

Users know it as `vktrace.Array`, and `ArrayType` as `vktrace.ShapeDtypeStruct`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError, ShapeError
from vktrace.core.key_dtype import KEY, not_numbers
from vktrace.core.options import has_x64
from vktrace.core.types import ArrayType, Shape

# For each of Python's types: without `jax_enable_x64`, and with it.
_WEAK_SCALARS = {
    python_type: tuple(ArrayType((), dtype, weak_type=True) for dtype in both)
    for python_type, both in dtypes.PYTHON_TYPES.items()
}


class Tensor:
    """An immutable array, either symbolic or on a device, with NumPy's operators and methods."""

    # Most of those are attached by `vktrace.numpy`, which is written in terms of this class.
    __slots__ = ("__weakref__", "type")
    type: ArrayType
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def to_host(self, purpose: str) -> np.ndarray:
        """The data, read-only. `purpose` says what needs it, for the error when there is none."""
        raise NotImplementedError

    def peek(self, purpose: str) -> np.ndarray:
        """The data, for a use that has no derivative, such as a branch or a shape. `grad` allows it."""
        return self.to_host(purpose)

    def _numbers(self, purpose: str, read: Callable[[str], np.ndarray]) -> np.ndarray:
        """The data for the user, who may not see keys as numbers."""
        if self.type.dtype is KEY:
            raise not_numbers(purpose, str(self.type))
        return read(purpose)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements."""
        return self.type.dtype

    @property
    def weak_type(self) -> bool:
        """Whether it stands for a Python scalar, and so takes the dtype of whatever it meets."""
        return self.type.weak_type

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.type.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.type.size

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.type.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self.type.nbytes

    def __len__(self) -> int:
        if not self.ndim:
            hint = "a single key becomes several with `random.split(key)`." if self.dtype is KEY else None
            raise ShapeError(f"The scalar {self.type} has no length and cannot be iterated over.", hint)
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def _scalar(self, purpose: str, read: Callable[[str], np.ndarray]) -> Any:
        if self.size != 1:
            hint = "reduce it first, with `.any()`, `.all()` or `.sum()`, or pick one element."
            raise ShapeError(f"{purpose} needs a single element, but got {self.type}.", hint)
        return self._numbers(purpose, read).item()

    def __bool__(self) -> bool:
        return bool(self._scalar("`if`, `while` or `bool()`", self.peek))

    def __int__(self) -> int:
        return int(self._scalar("`int()`", self.peek))

    def __float__(self) -> float:
        return float(self._scalar("`float()`", self.to_host))

    def __complex__(self) -> complex:
        return complex(self._scalar("`complex()`", self.to_host))

    def __index__(self) -> int:
        if self.dtype not in dtypes.INTEGERS or self.ndim:
            raise DTypeError(f"Only an integer scalar can serve as a Python integer, not {self.type}.")
        return int(self._scalar("A size, an axis or a Python index", self.peek))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._numbers("Conversion to a NumPy array", self.to_host), dtype=dtype, copy=copy)

    def item(self, *position: int) -> Any:
        """The only element, or the one at `position`, as a Python scalar. It waits for the device."""
        return self._numbers("`.item()`", self.peek).item(*position)

    def tolist(self) -> Any:
        """The elements as nested Python lists. It waits for the device."""
        return self._numbers("`.tolist()`", self.to_host).tolist()

    if TYPE_CHECKING:

        def _binary(self, other: Any) -> Tensor: ...
        def _unary(self) -> Tensor: ...
        def __getattr__(self, name: str) -> Any: ...
        def __eq__(self, other: Any) -> Tensor: ...  # type: ignore[override]
        def __ne__(self, other: Any) -> Tensor: ...  # type: ignore[override]

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = _binary
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _binary
        __pow__ = __rpow__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __getitem__ = _binary
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = _binary
        __neg__ = __pos__ = __abs__ = __invert__ = _unary


def type_of(x: Any) -> ArrayType:
    """The type that `x` has as a tensor. It reads no data."""
    if isinstance(x, Tensor):
        return x.type
    if type(x) in _WEAK_SCALARS:
        return _WEAK_SCALARS[type(x)][has_x64()]
    if isinstance(x, np.ndarray | np.generic):
        if type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray):
            raise ArgumentError("A masked array would lose its mask.", "call `.filled(value)` on it first.")
        return ArrayType(x.shape, dtypes.of_host(x.dtype))
    for python_type, weak in _WEAK_SCALARS.items():
        if isinstance(x, python_type):
            return weak[has_x64()]
    if isinstance(x, ArrayType):
        return x
    if hasattr(x, "__array__") and not isinstance(x, type):
        return type_of(np.asarray(x))
    hint = "convert it with `jnp.array(...)`." if isinstance(x, list | tuple) else None
    raise ArgumentError(f"Expected an array or a number, but got {type(x).__name__}: {x!r:.60}.", hint)


def declared_type(x: Any) -> ArrayType:
    """The type that a user declares with anything that has a shape and a dtype."""
    return ArrayType(x.shape, x.dtype if isinstance(x, Tensor | ArrayType) else dtypes.canonical(x.dtype))


def host_data(x: Any, declared: ArrayType) -> np.ndarray:
    """The data of a NumPy array or a Python scalar, in the dtype that `type_of` gave it."""
    if declared in _WEAK_SCALARS.get(type(x), ()) and abs(x) < 2**31:
        return np.asarray(x, declared.dtype)  # It fits, and NumPy's range check outlasts an eager call.
    if isinstance(x, ArrayType):
        raise ArgumentError(f"{x!r} has no data.", "it suits `eval_shape`, `make_graph` and `lower` only.")
    if declared.dtype is KEY:
        return x.to_host("A copy on the host")
    return dtypes.narrow(np.asarray(x), declared.dtype)
