"""The discrete Fourier transform. One primitive is enough: the others conjugate, pad and crop around it."""

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.checks import check_axes, check_dtype, replaced
from vktrace.ops.complex import conj, from_parts, imag, real
from vktrace.ops.promotion import choose


def _fourier_type(z: ArrayType, axis: int, count: int) -> ArrayType:
    check_axes("fft", z, [axis])
    check_dtype("fft", z, dtypes.COMPLEX)
    if not 0 < count <= z.shape[axis]:
        raise ShapeError(f"fft cannot give {count} frequencies along axis {axis} of {z}.")
    return ArrayType(replaced(z.shape, axis, count), z.dtype)


def resized(x: Tensor, axis: int, length: int) -> Tensor:
    """`x` cut off at this length, or filled up with zeros."""
    if length <= x.shape[axis]:
        return views.cut_axis(x, axis, 0, length)
    return views.pad(x, [(0, length - n if other == axis else 0, 0) for other, n in enumerate(x.shape)])


# Element k of the result, for k below `count`, is the sum of z[j] * exp(-2 pi i j k / n) along `axis`.
fourier: Primitive = Primitive(
    "fourier",
    infer=_fourier_type,
    numpy=lambda z, axis, count: np.fft.fft(z.astype(np.complex128), axis=axis).take(range(count), axis),
    jvp=(lambda tangent, out, z, **params: fourier(tangent, **params),),
    # Its matrix is symmetric.
    transpose=(
        lambda cotangent, out, z, axis, count: forward(resized(cotangent, axis, z.shape[axis]), axis),
    ),
    batch=lambda z, axis, count: fourier(z, axis=axis + 1, count=count),
)


def forward(z: Tensor, axis: int) -> Tensor:
    return fourier(z, axis=axis, count=z.shape[axis])


def backward(z: Tensor, axis: int) -> Tensor:
    """The inverse of `forward`, times the length."""
    return conj(forward(conj(z), axis))


def forward_of_real(x: Tensor, axis: int) -> Tensor:
    """The frequencies that are not negative. The others are their conjugates."""
    return fourier(ew.convert(x, dtypes.complex_of(x.dtype)), axis=axis, count=x.shape[axis] // 2 + 1)


def backward_to_real(z: Tensor, axis: int, length: int) -> Tensor:
    """The inverse of `forward_of_real`, times the length. Doubling a frequency stands in for its negative."""
    z = resized(z, axis, length // 2 + 1)
    k = views.iota(z.shape, axis)
    has_twin = (k > 0) & (2 * k < length)
    doubled = from_parts(choose(has_twin, 2 * real(z), real(z)), choose(has_twin, -2 * imag(z), 0))
    return real(forward(resized(doubled, axis, length), axis))
