"""Weights of 8 or 4 bits each, which matrix products unpack as they read them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NoReturn, Protocol, Self, TypeVar, overload, runtime_checkable

import numpy as np

import vktrace.numpy as jnp
from vktrace import tree, tree_util
from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.types import Shape
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.ordering import unstored
from vktrace.ops.unpacking import UNPACK

__all__ = ["QuantizedArray", "quantize"]

WORD_BITS = 32


@tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray:
    """A matrix, or a stack of them, as `quantize` packs it. It is a pytree of three arrays.

    It works on either side of `@`, and has `.T`, `.mT`, `.astype` and row lookup. For all else there is
    `dequantize`. A *line* is a row, or a column if `axis` is -2, and its element `i` is
    `level[i] * scales[i // group_size] + offsets[i // group_size]`.
    """

    # uint32 [..., lines, words]: the levels, the first one in a word's lowest bits. Lines fill whole groups.
    words: Tensor
    # bfloat16 [..., lines, groups]. It has float32's range, and the levels make up for its rounding.
    scales: Tensor
    offsets: Tensor
    bits: int = tree.static()
    group_size: int = tree.static()
    # The axis that lines run along, -1 or -2, and its length.
    axis: int = tree.static()
    length: int = tree.static()
    dtype: np.dtype = tree.static()  # noqa: RUF009

    # NumPy then leaves `ndarray @ self` to us.
    __array_ufunc__ = None

    @property
    def shape(self) -> Shape:
        """The shape of the array that it stands for."""
        *stack, lines, _ = self.words.shape
        return (*stack, lines, self.length) if self.axis == -1 else (*stack, self.length, lines)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.words.shape)

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that it takes, with its scales and offsets."""
        return self.words.nbytes + self.scales.nbytes + self.offsets.nbytes

    @property
    def mT(self) -> QuantizedArray:
        """The last two axes swapped. No data moves."""
        return dataclasses.replace(self, axis=-3 - self.axis)

    @property
    def T(self) -> QuantizedArray:
        """The transposed matrix. No data moves."""
        if self.ndim != 2:
            raise ShapeError(
                f"`.T` needs a single matrix, not {self!r}.", "`.mT` transposes each of a stack."
            )
        return self.mT

    def astype(self, dtype: Any) -> QuantizedArray:
        """The same bits, which unpack to another floating dtype."""
        return dataclasses.replace(self, dtype=_floating(dtypes.canonical(dtype)))

    def dequantize(self) -> Tensor:
        """An ordinary array. Under `jit` it is a formula, which whatever reads it evaluates."""
        return _dequantize(self)

    def __matmul__(self, other: Any) -> Tensor:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return _matmul(other, self)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, rows: Any) -> Tensor:
        """`dequantize()[rows]` for an integer or an array of them, unpacking those rows only."""
        is_array = isinstance(rows, int | np.generic | np.ndarray | Tensor)
        if not is_array or type_of(rows).dtype not in dtypes.INTEGERS:
            raise IndexingError(
                f"A quantised array's index is an integer or an array of integers, not {rows!r:.60}.",
                "index `.dequantize()` instead.",
            )
        return _rows(self, rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise ArgumentError(
            f"{self!r} cannot stand in for an ordinary array here.",
            "multiply by it with `@`, or pass `.dequantize()`, which under `jit` takes no memory.",
        )

    def __repr__(self) -> str:
        # `tree.map` may have put anything in the arrays' places.
        shape = self.shape if len(getattr(self.words, "shape", ())) >= 2 else "?"
        packing = f"bits={self.bits}, group_size={self.group_size}, axis={self.axis}"
        return f"QuantizedArray(shape={shape}, dtype={self.dtype}, {packing})"


@runtime_checkable
class _Model(Protocol):
    """An imported model that knows which of its weights it can use in packed form."""

    @property
    def weights(self) -> dict[str, Any]: ...

    def with_weights(self, weights: Mapping[str, Any]) -> Self: ...

    def _matrix_axes(self) -> Mapping[str, int]:
        """For each of those weights, the axis that its groups should run along."""


M = TypeVar("M", bound=_Model)


@overload
def quantize(weights: M, bits: int = 8, *, group_size: int = 64) -> M: ...
@overload
def quantize(weights: Any, bits: int = 8, *, group_size: int = 64, axis: int = -1) -> QuantizedArray: ...
def quantize(weights: Any, bits: int = 8, *, group_size: int = 64, axis: int = -1) -> Any:
    """Round a matrix, or a stack of them, to `2**bits` evenly spaced levels in each group of neighbours.

    `bits` is 8 or 4, and each group adds 32 bits. Groups run along `axis`, which is one of the last two.
    Products are fastest when they sum over that axis: -1 for `w @ x` and `x @ w.T`, and -2 for `x @ w`.
    A group that holds NaN or an infinity becomes NaN throughout.

    Given an ONNX or a PyTorch model, it returns the model with each matrix of its products and embeddings
    quantised, along the axis that suits it.

    >>> w = vktrace.quantization.quantize(np.ones((256, 128), np.float32), bits=4)
    >>> (np.ones((3, 128), np.float32) @ w.T).shape, w.nbytes
    ((3, 256), 18432)
    """
    if isinstance(weights, _Model):
        if axis != -1:
            raise ArgumentError("A model's matrices each get the axis that suits them.", "leave out `axis`.")
        return _quantized_model(weights, bits, group_size)
    given = type_of(weights)
    _floating(given.dtype)
    if given.ndim < 2:
        raise ShapeError(f"quantize needs a matrix or a stack of matrices, not {given}.")
    if axis not in (-1, -2, given.ndim - 1, given.ndim - 2):
        raise ArgumentError(
            f"Groups run along one of the last two axes of {given}, so axis cannot be {axis!r}."
        )
    _check_format(bits, group_size)
    return _quantize(weights, int(bits), int(group_size), int(axis) % given.ndim - given.ndim)


def _quantized_model(model: M, bits: int, group_size: int) -> M:
    _check_format(bits, group_size)
    weights, axes = model.weights, model._matrix_axes()
    if not axes:
        raise ArgumentError("The model has no floating-point matrix that only products or lookups read.")
    if done := [name for name in axes if isinstance(weights[name], QuantizedArray)]:
        raise ArgumentError(f"The model's weight {done[0]!r} is quantised already.")
    return model.with_weights(
        {name: quantize(weights[name], bits, group_size=group_size, axis=axis) for name, axis in axes.items()}
    )


def _floating(dtype: np.dtype) -> np.dtype:
    if dtype not in dtypes.FLOATS:
        raise DTypeError(f"Quantised weights stand for floating-point numbers, not for {dtype}.")
    return dtype


def _check_format(bits: Any, group_size: Any) -> None:
    if not isinstance(bits, int | np.integer) or bits not in UNPACK:
        raise ArgumentError(f"Quantised weights have 8 or 4 bits, not {bits!r}.")
    if not isinstance(group_size, int | np.integer) or group_size <= 0 or group_size % (WORD_BITS // bits):
        raise ArgumentError(
            f"With {bits} bits, group_size is a positive multiple of {WORD_BITS // bits}, not {group_size!r}."
        )


def check_layout(x: QuantizedArray) -> None:
    """Raise unless the parts fit together, which a file, or `tree.map`, cannot promise."""
    _check_format(x.bits, x.group_size)
    _floating(x.dtype)
    words, scales, offsets = map(type_of, (x.words, x.scales, x.offsets))
    groups, lines = -(-x.length // x.group_size), words.shape[:-1]
    if not (
        lines
        and x.axis in (-1, -2)
        and x.length >= 0
        and words.shape[-1] * WORD_BITS == groups * x.group_size * x.bits
        and scales.shape == offsets.shape == (*lines, groups)
        and words.dtype == dtypes.UINT32
        and {scales.dtype, offsets.dtype} <= dtypes.FLOATS
    ):
        raise ShapeError(
            f"The words {words}, scales {scales} and offsets {offsets} do not make lines of "
            f"{x.length} weights along axis {x.axis}, with {x.bits} bits each in groups of {x.group_size}.",
            "to keep `tree.map` out of quantised arrays, give it `is_leaf=`.",
        )


def _bfloat16_above(x: Tensor) -> Tensor:
    """The lowest bfloat16 that is not below `x`, as a float32."""
    bits = ew.bitcast(x, dtype=dtypes.UINT32)
    return ew.bitcast(jnp.where(x > 0, bits + 0xFFFF, bits) >> 16 << 16, dtype=dtypes.FLOAT32)


@fused("weights")
def _quantize(weights: Any, bits: int, group_size: int, axis: int) -> QuantizedArray:
    weights = as_tensor(weights)
    x = ew.stop_gradient(weights if axis == -1 else weights.mT).astype(dtypes.FLOAT32)
    *lines, length = x.shape
    groups, top, per_word = -(-length // group_size), (1 << bits) - 1, WORD_BITS // bits
    if length % group_size:  # Repeating the last weight leaves the last group's range as it is.
        x = jnp.pad(x, [(0, 0)] * len(lines) + [(0, -length % group_size)], mode="edge")
    x = x.reshape(*lines, groups, group_size)

    # Rounding outwards keeps every weight between the lowest level and the highest.
    offsets = -_bfloat16_above(-x.min(-1, keepdims=True))
    scales = _bfloat16_above((x.max(-1, keepdims=True) - offsets) / top)
    scales = jnp.where(jnp.isfinite(scales), scales, np.nan)
    step, largest = jnp.where(scales > 0, scales, 1), float(jnp.finfo(weights.dtype).max)
    # An outermost level may lie past the dtype's range, and would unpack to an infinity.
    lowest, highest = jnp.ceil((-largest - offsets) / step), jnp.floor((largest - offsets) / step)
    levels = jnp.clip(jnp.round((x - offsets) / step), jnp.maximum(lowest, 0), jnp.minimum(highest, top))
    levels = levels.astype(dtypes.UINT32)
    shifts = jnp.arange(per_word, dtype=dtypes.UINT32) * bits
    words = (levels.reshape(*lines, groups * group_size // per_word, per_word) << shifts).sum(
        -1, dtypes.UINT32
    )
    scales, offsets = (part[..., 0].astype(dtypes.BFLOAT16) for part in (scales, offsets))
    return QuantizedArray(words, scales, offsets, bits, group_size, axis, length, weights.dtype)


def _lines(x: QuantizedArray, dtype: np.dtype) -> Tensor:
    """The weights as `[..., lines, length]`."""
    per_word, leading = WORD_BITS // x.bits, x.words.shape[:-1]
    shape = (*leading, x.words.shape[-1] * per_word)

    def repeated(part: Tensor, count: int) -> Tensor:
        return views.reshape(views.broadcast_to(as_tensor(part)[..., None], (*part.shape, count)), shape)

    # As an axis of its own, the slot is a constant wherever a kernel works on whole words.
    slots = views.broadcast_to(jnp.arange(per_word, dtype=dtypes.UINT32), (*x.words.shape, per_word))
    ranges = (repeated(part, x.group_size) for part in (x.scales, x.offsets))
    return UNPACK[x.bits](repeated(x.words, per_word), slots.reshape(shape), *ranges, dtype=dtype)[
        ..., : x.length
    ]


def _oriented(x: QuantizedArray, lines: Tensor) -> Tensor:
    return unstored(lines) if x.axis == -1 else unstored(lines).mT


@fused("x")
def _dequantize(x: QuantizedArray) -> Tensor:
    check_layout(x)
    return _oriented(x, _lines(x, dtypes.FLOAT32).astype(x.dtype))


@fused("x", "rows")
def _rows(x: QuantizedArray, rows: Any) -> Tensor:
    check_layout(x)
    if x.ndim == 2 and x.axis == -2:
        return _dequantize(x)[rows]
    picked = tree.map(lambda part: as_tensor(part)[rows], x)
    return _oriented(x, _lines(picked, dtypes.FLOAT32).astype(x.dtype))


def unpacked(x: QuantizedArray, dtype: np.dtype) -> Tensor:
    """The formula for `x` that a product in `dtype` should read."""
    check_layout(x)
    # Unpacking straight to the product's dtype spares the kernel a cast, which would have to round.
    return _oriented(x, _lines(x, dtype if dtype in dtypes.COMPUTED_IN_FLOAT32 else dtypes.FLOAT32))


@fused("a", "b")
def _matmul(a: Any, b: Any) -> Tensor:
    dtype = jnp.result_type(*(x.dtype if isinstance(x, QuantizedArray) else as_tensor(x) for x in (a, b)))
    return jnp.matmul(*(unpacked(x, dtype) if isinstance(x, QuantizedArray) else x for x in (a, b)))
