"""The primitives that make complex numbers and take them apart.

As in JAX, a transpose takes no conjugate. So the gradient of a real loss is the conjugate of the direction
of steepest ascent, and a holomorphic function needs only its ordinary rule.
"""

from collections.abc import Callable

import numpy as np

from vktrace.core import dtypes
from vktrace.core.primitive import Rule
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops.checks import check_dtype, check_same_dtype, check_same_shape
from vktrace.ops.views import full, zeros

_PARTS = frozenset(map(dtypes.real_of, dtypes.COMPLEX))


def _from_parts_type(x: ArrayType, y: ArrayType) -> ArrayType:
    check_same_shape("complex", [x, y])
    check_same_dtype("complex", [x, y])
    check_dtype("complex", x, _PARTS)
    return ArrayType(x.shape, dtypes.complex_of(x.dtype), x.weak_type and y.weak_type)


def _from_parts_numpy(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Not `x + 1j * y`, which would lose infinities and the signs of zeros."""
    z = np.empty(x.shape, dtypes.complex_of(x.dtype))
    z.real, z.imag = x, y
    return z


from_parts: ew.Elementwise = ew.Elementwise(
    "complex",
    infer=_from_parts_type,
    numpy=_from_parts_numpy,
    jvp=(
        lambda tangent, out, x, y: from_parts(tangent, zeros(tangent.type)),
        lambda tangent, out, x, y: from_parts(zeros(tangent.type), tangent),
    ),
    transpose=(lambda cotangent, out, x, y: real(cotangent), lambda cotangent, out, x, y: -imag(cotangent)),
    batch=lambda x, y: from_parts(x, y),
    glsl={dtypes.FLOAT32: "vec2({x}, {y})", dtypes.FLOAT64: "f64vec2({x}, {y})"},
    cost=0,
)


def part_type(z: ArrayType) -> ArrayType:
    return ArrayType(z.shape, dtypes.real_of(z.dtype), z.weak_type)


def _real_valued(
    name: str, numpy: Callable[..., np.ndarray], jvp: Rule, transpose: Rule, glsl: str = ""
) -> ew.Elementwise:
    def infer(z: ArrayType) -> ArrayType:
        check_dtype(name, z, dtypes.COMPLEX)
        return part_type(z)

    primitive: ew.Elementwise = ew.Elementwise(
        name,
        infer,
        numpy=numpy,
        jvp=(jvp,),
        transpose=(transpose,),
        batch=lambda z: primitive(z),
        glsl=dict.fromkeys(dtypes.COMPLEX, glsl) if glsl else {},
        cost=0,
    )
    return primitive


real_p = _real_valued(
    "real",
    np.real,
    lambda tangent, out, z: real(tangent),
    lambda cotangent, out, z: from_parts(cotangent, zeros(cotangent.type)),
    "{x}.x",
)
imag_p = _real_valued(
    "imag",
    np.imag,
    lambda tangent, out, z: imag(tangent),
    lambda cotangent, out, z: from_parts(zeros(cotangent.type), -cotangent),
    "{x}.y",
)


def _direction(z: Tensor, length: Tensor) -> Tensor:
    return divided(z, ew.select(length == 0, full(length.type, 1), length))


magnitude_p = _real_valued(
    "magnitude",
    np.abs,
    lambda tangent, out, z: real(tangent * conj(_direction(z, out))),
    lambda cotangent, out, z: scaled(conj(_direction(z, out)), cotangent),
)


# These take real numbers too, so that one algorithm serves both.
def is_complex(x: Tensor | ArrayType) -> bool:
    return x.dtype in dtypes.COMPLEX


def real(x: Tensor) -> Tensor:
    return real_p(x) if is_complex(x) else x


def imag(x: Tensor) -> Tensor:
    return imag_p(x) if is_complex(x) else zeros(x.type)


def conj(x: Tensor) -> Tensor:
    return from_parts(real_p(x), ew.negative(imag_p(x))) if is_complex(x) else x


def adjoint(x: Tensor) -> Tensor:
    return conj(x).mT


def magnitude(x: Tensor) -> Tensor:
    return magnitude_p(x) if is_complex(x) else ew.absolute(x)


def squared_magnitude(x: Tensor) -> Tensor:
    return real_p(x) * real_p(x) + imag_p(x) * imag_p(x) if is_complex(x) else x * x


def size_of(x: Tensor) -> Tensor:
    """LAPACK's cheap stand-in for a magnitude."""
    return abs(real(x)) + abs(imag(x)) if is_complex(x) else abs(x)


def by_parts(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return from_parts(function(real_p(x)), function(imag_p(x))) if is_complex(x) else function(x)


def scaled(x: Tensor, factor: Tensor | float) -> Tensor:
    """`x` times a real number, in half of the steps that a complex one takes."""
    return by_parts(lambda part: part * factor, x)


def divided(x: Tensor, divisor: Tensor | float) -> Tensor:
    return by_parts(lambda part: part / divisor, x)
