"""NumPy's implicit steps, which primitives leave to their callers: promotion, broadcasting and axes."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, IndexingError, ShapeError
from vktrace.core.key_dtype import KEY
from vktrace.core.primitive import as_tensor, user_literal
from vktrace.core.source import warn_user
from vktrace.core.tensor import Tensor, host_data, type_of
from vktrace.core.types import ArrayType, Shape
from vktrace.ops import views
from vktrace.ops.checks import listed
from vktrace.ops.elementwise import convert, maximum, minimum, select

# A tensor, a NumPy array or a Python scalar.
ArrayLike = Any
DTypeLike = Any
Axes = int | Sequence[int] | None


def common_dtype(*operands: ArrayLike) -> tuple[np.dtype, bool]:
    """The `(dtype, weak)` that the operands promote to."""
    return dtypes.promote(frozenset((type.dtype, type.weak_type) for type in map(type_of, operands)))


def inexact(dtype: np.dtype) -> np.dtype:
    if dtype in dtypes.INEXACT:
        return dtype
    return dtypes.default(float) if dtype.itemsize == 8 else dtypes.FLOAT32


def wide_float(dtype: np.dtype) -> np.dtype:
    """The inexact dtype of at least 32 bits in which values of this dtype are worked on."""
    return dtypes.widened(inexact(dtype))


def working_dtype(*operands: ArrayLike) -> np.dtype:
    """`wide_float` of what the operands promote to. Any that is None does not count."""
    return wide_float(common_dtype(*(x for x in operands if x is not None))[0])


def warn_if_imaginary_part_is_lost(source: np.dtype, target: np.dtype) -> None:
    if source in dtypes.COMPLEX and target in dtypes.REAL_NUMBERS:
        warn_user(
            f"Casting {source} to {target} discards the imaginary part. If that is meant, take `.real`.",
            np.exceptions.ComplexWarning,
        )


def cast(x: ArrayLike, dtype: np.dtype, weak_type: bool = False) -> Tensor:
    """`x` as a tensor of this dtype. Host numbers go there directly, so they need not fit in 32 bits."""
    declared = type_of(x)
    warn_if_imaginary_part_is_lost(declared.dtype, dtype)
    if isinstance(x, Tensor):
        return convert(x, dtype, weak_type)
    if dtypes.real_of(dtype) == dtypes.FLOAT64 and (
        declared.dtype not in dtypes.COMPLEX or dtype.kind == "c"
    ):
        return user_literal(np.asarray(x, dtype), weak_type)  # With all of its digits.
    if declared.dtype in dtypes.INTEGERS and dtype in dtypes.INEXACT:
        return user_literal(
            dtypes.narrow(np.asarray(float(x) if isinstance(x, int) else x), dtype), weak_type
        )
    if declared.dtype in dtypes.INTEGERS and dtype in dtypes.INTEGERS and dtype.itemsize >= 4:
        host = np.asarray(x)
        if host.dtype.itemsize > 4 and (dtype.itemsize > 4 or np.any(host >= 2**31)):
            return user_literal(dtypes.narrow(host, dtype), weak_type)
    host = host_data(x, declared)
    holds_it = dtype in (dtypes.COMPLEX if declared.dtype in dtypes.COMPLEX else dtypes.INEXACT)
    if not declared.ndim and (holds_it or dtype == declared.dtype):
        return user_literal(dtypes.narrow(host, dtype), weak_type)  # It saves an eager call a submission.
    return convert(user_literal(host, declared.weak_type), dtype, weak_type)


def as_fill(value: ArrayLike, dtype: np.dtype, weak_type: bool = False) -> Tensor:
    """`cast` for what fills a new array. As in JAX, a Python integer fills both words of a key."""
    if dtype is KEY and type(value) is int:
        dtypes.require_fit([value], dtypes.UINT32)
        return views.full(ArrayType((), KEY), value)
    return cast(value, dtype, weak_type)


def promote(*operands: ArrayLike, to_float: bool = False) -> list[Tensor]:
    """The operands as tensors of one dtype, which with `to_float` is a floating one."""
    dtype, weak = common_dtype(*operands)
    return [cast(x, inexact(dtype) if to_float else dtype, weak) for x in operands]


def broadcast(operation: str, *operands: ArrayLike) -> list[Tensor]:
    """The operands as tensors of one shape."""
    tensors = list(map(as_tensor, operands))
    shapes = {x.shape for x in tensors}
    if len(shapes) == 1:
        return tensors
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            f"{operation} cannot broadcast {listed([x.type for x in tensors])} together.\n"
            "Counting from the last axis, lengths must be equal or 1.",
            _broadcast_hint([x.shape for x in tensors]),
        ) from None
    return [views.broadcast_to(x, shape) for x in tensors]


def _broadcast_hint(shapes: Sequence[Shape]) -> str | None:
    short, long = min(shapes, key=len), max(shapes, key=len)
    if len(shapes) == 2 and len(short) < len(long) and long[: len(short)] == short:
        new_axes = ", None" * (len(long) - len(short))
        return f"the first axes agree; add the others to the smaller one with `[...{new_axes}]`."
    if len(shapes) == 2 and shapes[0] == shapes[1][::-1]:
        return "one operand fits when transposed; try `.T`."
    return None


def align(operation: str, *operands: ArrayLike, to_float: bool = False) -> list[Tensor]:
    """The operands as tensors of one dtype and one shape."""
    return broadcast(operation, *promote(*operands, to_float=to_float))


def choose(condition: Tensor, x: ArrayLike, y: ArrayLike) -> Tensor:
    """`where`, for the layers beneath `vktrace.numpy`."""
    return select(*broadcast("select", condition, *promote(x, y)))


def one_axis(axis: Any, ndim: int) -> int:
    """`axis` counted from the front."""
    try:
        axis = operator.index(axis)
    except TypeError:
        if isinstance(axis, Tensor):
            raise
        raise ArgumentError(f"An axis must be an integer, not {axis!r}.") from None
    if not -ndim <= axis < ndim:
        raise IndexingError(f"Axis {axis} is out of range for an array with {ndim} axes.")
    return axis % ndim


def many_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """`axes` counted from the front and in their given order. None means all."""
    if axes is None:
        return tuple(range(ndim))
    found = tuple(one_axis(axis, ndim) for axis in _sequence(axes))
    if len(set(found)) < len(found):
        raise IndexingError(f"The axes {axes} name one axis twice.")
    return found


def as_shape(shape: Any) -> Shape:
    lengths = _sequence(shape)
    if not all(hasattr(length, "__index__") for length in lengths):
        raise ArgumentError(f"A shape must be an integer or a sequence of integers, not {shape!r}.")
    return tuple(map(operator.index, lengths))


def _sequence(items: Any) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, Iterable) and getattr(items, "ndim", None) != 0 else (items,)


def floating(x: ArrayLike) -> Tensor:
    """`x` itself if it is inexact, and otherwise as floats."""
    return promote(x, to_float=True)[0]


def numeric(*operands: ArrayLike) -> list[Tensor]:
    """Like `promote`, with booleans counted as int32."""
    dtype, weak = common_dtype(*operands)
    return [cast(x, dtypes.INT32 if dtype == dtypes.BOOL else dtype, weak) for x in operands]


def strong(x: ArrayLike) -> Tensor:
    return cast(x, type_of(x).dtype)


def truth(x: ArrayLike) -> Tensor:
    return cast(x, dtypes.BOOL)


def widened(x: ArrayLike) -> Tensor:
    """`x` as floats of at least 32 bits, which is what a chain of arithmetic on 16-bit floats needs."""
    return cast(x, wide_float(type_of(x).dtype))


def widened_if_half(x: Tensor) -> Tensor:
    """Like `widened`, but integers stay integers, and a weak float32 stays weak."""
    return widened(x) if x.dtype in dtypes.HALVES else x


def narrowed_if_half(result: Tensor, dtype: np.dtype) -> Tensor:
    """Undo `widened_if_half` for a result whose operand had this dtype."""
    return convert(result, dtype) if dtype in dtypes.HALVES else result


def like(x: Tensor, model: Tensor) -> Tensor:
    return cast(x, model.dtype, model.weak_type)


def as_position(x: Tensor) -> Tensor:
    """int32 positions or counts, as the user gets them."""
    return convert(x, dtypes.default(int))


def as_index(operation: str, x: ArrayLike) -> Tensor:
    """Integers as int32. Those that do not fit saturate, and so stay out of range."""
    x = as_tensor(x)
    if x.dtype not in dtypes.INTEGERS:
        raise IndexingError(f"{operation} needs integer indices, but got {x.type}.", "use `.astype(int)`.")
    if x.dtype.itemsize > 4 or x.dtype == dtypes.UINT32:
        x = minimum(x, views.full(x.type, 2**31 - 1))
    if x.dtype == dtypes.INT64:
        x = maximum(x, views.full(x.type, -(2**31)))
    return convert(x, dtypes.INT32)


def flat_or_axis(x: ArrayLike, axis: int | None) -> tuple[Tensor, int]:
    """`x` and `axis` counted from the front, where None stands for the only axis of the flattened array."""
    x = as_tensor(x)
    return (views.reshape(x, (x.size,)), 0) if axis is None else (x, one_axis(axis, x.ndim))
