"""Discrete Fourier transforms of any length, as in `jax.numpy.fft`.

Results are complex64, or complex128 for 64-bit floats. `norm` says which direction divides by the length:
"backward" (the default), "forward", or "ortho" for its square root in both.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.types import ArrayType, Shape
from vktrace.numpy._options import dtype_or, placed
from vktrace.ops import fourier, views
from vktrace.ops.complex import conj, scaled
from vktrace.ops.options import check_choice, count_of
from vktrace.ops.promotion import (
    ArrayLike,
    Axes,
    DTypeLike,
    as_shape,
    cast,
    choose,
    inexact,
    many_axes,
    one_axis,
)
from vktrace.runtime.device import Device

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft",
    "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_Integers = Sequence[int] | None


@fused("a")
def _transform(a: ArrayLike, kind: str, lengths: Shape, axes: Shape, factor: float) -> Tensor:
    """`kind` is the function of one dimension that applies along the last of `axes`."""
    from_real, to_real = kind in ("rfft", "ihfft"), kind in ("irfft", "hfft")
    dtype = dtypes.complex_of(inexact(type_of(a).dtype))
    x = cast(a, dtypes.real_of(dtype) if from_real else dtype)
    if not axes:
        return x
    *others, (last, length) = zip(axes, lengths, strict=True)
    if not x.size or 0 in lengths:
        found = {**dict(others), last: length // 2 + 1 if from_real else length}
        shape = tuple(found.get(axis, n) for axis, n in enumerate(x.shape))
        return views.zeros(ArrayType(shape, dtypes.real_of(dtype) if to_real else dtype))
    # Cropping comes first and padding last, so that no line is transformed in vain.
    for axis, n in others:
        x = fourier.resized(x, axis, min(n, x.shape[axis]))
    if to_real:
        x = fourier.resized(conj(x) if kind == "hfft" else x, last, min(length // 2 + 1, x.shape[last]))
    step = fourier.backward if kind in ("ifft", "irfft") else fourier.forward
    if not to_real:
        x = (fourier.forward_of_real if from_real else step)(fourier.resized(x, last, length), last)
    for axis, n in others:
        x = step(fourier.resized(x, axis, n), axis)
    if to_real:
        x = fourier.backward_to_real(x, last, length)
    x = conj(x) if kind == "ihfft" else x
    # Each part by itself, since a complex product would turn the partner of an infinity into NaN.
    return x if factor == 1 else scaled(x, factor)


def _along_axes(name: str, a: ArrayLike, s: _Integers, axes: _Integers, norm: str | None) -> Tensor:
    check_choice(name, "norm", norm, (None, "backward", "ortho", "forward"))
    kind, given = name.rstrip("2n"), type_of(a)
    if kind in ("rfft", "ihfft") and given.dtype in dtypes.COMPLEX:
        raise ArgumentError(f"{name} needs real numbers, but got {given}.", "take `.real`, or use `fft`.")
    lengths = None if s is None else as_shape(s)
    if lengths is not None and any(n < 1 for n in lengths):
        raise ShapeError(f"{name} needs lengths that are positive, but got {s}.")
    if axes is None and lengths is not None:
        axes = range(-len(lengths), 0)
    along = many_axes(axes, given.ndim)
    if name.endswith("2") and len(along) != 2:
        raise ArgumentError(f"{name} needs 2 axes, but got {axes}.", f"use `{kind}n`.")
    if lengths is None:
        lengths = tuple(given.shape[axis] for axis in along)
        if along and kind in ("irfft", "hfft"):
            lengths = (*lengths[:-1], max(2 * (lengths[-1] - 1), 0))
    if len(lengths) != len(along):
        raise ShapeError(f"{name} needs a length for each of the axes {axes}, but got {s}.")
    divides = norm == "forward" if not kind.startswith("i") else norm != "forward"
    power = 0.5 if norm == "ortho" else divides
    return _transform(a, kind, lengths, along, 1 / max(math.prod(lengths), 1) ** power)


def _along_axis(name: str, a: ArrayLike, n: int | None, axis: int, norm: str | None) -> Tensor:
    if isinstance(axis, list | tuple):
        raise ArgumentError(f"{name} takes one axis, not {axis}.", "use `fftn` or one of its kin.")
    return _along_axes(name, a, None if n is None else [n], None if axis is None else [axis], norm)


def fft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The discrete Fourier transform along an axis, which is first cropped or padded to the length `n`.

    >>> jnp.fft.fft(jnp.array([1.0, 2.0])).real.tolist()
    [3.0, -1.0]
    """
    return _along_axis("fft", a, n, axis, norm)


def ifft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `fft`."""
    return _along_axis("ifft", a, n, axis, norm)


def rfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The first `n // 2 + 1` frequencies of a real signal. The others are their conjugates."""
    return _along_axis("rfft", a, n, axis, norm)


def irfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `rfft`. The length `n` of the result is even unless it is given."""
    return _along_axis("irfft", a, n, axis, norm)


def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The real spectrum of a signal with Hermitian symmetry, of which `a` is the first half."""
    return _along_axis("hfft", a, n, axis, norm)


def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `hfft`."""
    return _along_axis("ihfft", a, n, axis, norm)


def fft2(
    a: ArrayLike, s: _Integers = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
) -> Tensor:
    """`fftn` along two axes."""
    return _along_axes("fft2", a, s, axes, norm)


def ifft2(
    a: ArrayLike, s: _Integers = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
) -> Tensor:
    """The inverse of `fft2`."""
    return _along_axes("ifft2", a, s, axes, norm)


def rfft2(
    a: ArrayLike, s: _Integers = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
) -> Tensor:
    """`rfftn` along two axes."""
    return _along_axes("rfft2", a, s, axes, norm)


def irfft2(
    a: ArrayLike, s: _Integers = None, axes: Sequence[int] = (-2, -1), norm: str | None = None
) -> Tensor:
    """The inverse of `rfft2`."""
    return _along_axes("irfft2", a, s, axes, norm)


def fftn(a: ArrayLike, s: _Integers = None, axes: _Integers = None, norm: str | None = None) -> Tensor:
    """The transform along several axes, by default all, first cropped or padded to the lengths `s`."""
    return _along_axes("fftn", a, s, axes, norm)


def ifftn(a: ArrayLike, s: _Integers = None, axes: _Integers = None, norm: str | None = None) -> Tensor:
    """The inverse of `fftn`."""
    return _along_axes("ifftn", a, s, axes, norm)


def rfftn(a: ArrayLike, s: _Integers = None, axes: _Integers = None, norm: str | None = None) -> Tensor:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    return _along_axes("rfftn", a, s, axes, norm)


def irfftn(a: ArrayLike, s: _Integers = None, axes: _Integers = None, norm: str | None = None) -> Tensor:
    """The inverse of `rfftn`. `s` gives the lengths of the result."""
    return _along_axes("irfftn", a, s, axes, norm)


@fused("period")
def _cycles_per(period: ArrayLike, n: int, is_half: bool, dtype: np.dtype) -> Tensor:
    k = views.iota((n // 2 + 1 if is_half else n,))
    working = dtypes.widened(dtypes.real_of(inexact(dtype)))
    return cast(
        cast(k if is_half else choose(k < n - n // 2, k, k - n), working) / cast(period, working), dtype
    )


def _frequencies(name: str, n: Any, d: ArrayLike, dtype: DTypeLike, device: Device | None) -> Tensor:
    count = count_of(name, "n", n)
    if isinstance(d, list | tuple):
        raise ArgumentError(f"{name} takes one spacing `d`, not {d}.")
    if type_of(d).dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name} needs a real spacing `d`, not {type_of(d)}.")
    # Python multiplies its own numbers, so that `d = 1 / n` gives whole frequencies.
    period = d * float(count)
    return placed(
        _cycles_per(period, count, name == "rfftfreq", dtype_or(dtype, dtypes.default(float))), device
    )


def fftfreq(n: int, d: ArrayLike = 1.0, *, dtype: DTypeLike = None, device: Device | None = None) -> Tensor:
    """The frequency of each result of `fft`, for `n` samples that lie `d` apart.

    >>> jnp.fft.fftfreq(4).tolist()
    [0.0, 0.25, -0.5, -0.25]
    """
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, d: ArrayLike = 1.0, *, dtype: DTypeLike = None, device: Device | None = None) -> Tensor:
    """The frequency of each result of `rfft`, for `n` samples that lie `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, device)


@fused("x")
def _rolled_by_half(x: ArrayLike, axes: Shape, sign: int) -> Tensor:
    x = as_tensor(x)
    for axis in axes:
        if (length := x.shape[axis]) > 1:
            cut = -sign * (length // 2) % length
            x = views.concatenate(
                [views.cut_axis(x, axis, cut, length), views.cut_axis(x, axis, 0, cut)], axis
            )
    return x


def _shifted(x: ArrayLike, axes: Axes, sign: int) -> Tensor:
    ndim = type_of(x).ndim
    listed = range(ndim) if axes is None else as_shape(axes)
    return _rolled_by_half(x, tuple(one_axis(axis, ndim) for axis in listed), sign)


def fftshift(x: ArrayLike, axes: Axes = None) -> Tensor:
    """Move the zero frequency to the middle of these axes, by default all."""
    return _shifted(x, axes, 1)


def ifftshift(x: ArrayLike, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)
