"""Comparisons, tests of single values, logic, bit operations and choosing between arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.numpy._conversion import asarray
from vktrace.numpy._nonzero import nonzero
from vktrace.numpy._options import refuse_out
from vktrace.ops import complex, views
from vktrace.ops import elementwise as ew
from vktrace.ops.checks import check_real
from vktrace.ops.promotion import ArrayLike, align, broadcast, cast, numeric, promote, truth, widened
from vktrace.ops.reductions import reduce_and

__all__ = [
    "allclose", "array_equal", "array_equiv", "bitwise_count", "bitwise_invert", "bitwise_left_shift",
    "bitwise_not", "bitwise_right_shift", "equal", "greater", "greater_equal", "invert", "isclose",
    "iscomplex", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal", "left_shift", "less",
    "less_equal", "logical_not", "not_equal", "right_shift", "select", "signbit", "where",
]  # fmt: skip

_Binary = Callable[[ArrayLike, ArrayLike], Tensor]


def _binary(name: str, summary: str, operation: _Binary, prepare: Callable[..., Any] = promote) -> _Binary:
    def function(x: ArrayLike, y: ArrayLike, /) -> Tensor:
        return operation(*broadcast(name, *prepare(x, y)))

    function.__name__, function.__qualname__, function.__doc__ = name, name, summary
    return fused("x", "y")(function)


def _truths(*operands: ArrayLike) -> list[Tensor]:
    return list(map(truth, operands))


equal = _binary("equal", "`x == y`.", ew.equal)
not_equal = _binary("not_equal", "`x != y`.", ew.not_equal)
less = _binary("less", "`x < y`.", ew.less)
less_equal = _binary("less_equal", "`x <= y`.", ew.less_equal)
greater = _binary("greater", "`x > y`.", lambda x, y: ew.less(y, x))
greater_equal = _binary("greater_equal", "`x >= y`.", lambda x, y: ew.less_equal(y, x))
logical_and = _binary("logical_and", "Whether both are nonzero.", ew.bitwise_and, _truths)
logical_or = _binary("logical_or", "Whether either is nonzero.", ew.bitwise_or, _truths)
logical_xor = _binary("logical_xor", "Whether exactly one is nonzero.", ew.bitwise_xor, _truths)
bitwise_and = _binary("bitwise_and", "`x & y`.", ew.bitwise_and)
bitwise_or = _binary("bitwise_or", "`x | y`.", ew.bitwise_or)
bitwise_xor = _binary("bitwise_xor", "`x ^ y`.", ew.bitwise_xor)
left_shift = bitwise_left_shift = _binary("left_shift", "`x << y`.", ew.shift_left, numeric)
right_shift = bitwise_right_shift = _binary("right_shift", "`x >> y`.", ew.shift_right, numeric)


@fused("x")
def logical_not(x: ArrayLike, /) -> Tensor:
    """Whether each element is zero."""
    return ew.bitwise_not(truth(x))


@fused("x")
def invert(x: ArrayLike, /) -> Tensor:
    """`~x`."""
    return ew.bitwise_not(x)


bitwise_not = bitwise_invert = invert


@fused("x")
def bitwise_count(x: ArrayLike, /) -> Tensor:
    """The number of set bits in each absolute value, as uint8."""
    return cast(ew.population_count(abs(numeric(x)[0])), dtypes.UINT8)


def _test(x: ArrayLike, of_floats: Callable[[Tensor], Tensor], otherwise: bool) -> Tensor:
    x = as_tensor(x)
    return (
        of_floats(x) if x.dtype in dtypes.INEXACT else views.full(x.type.with_dtype(dtypes.BOOL), otherwise)
    )


@fused("x")
def isnan(x: ArrayLike, /) -> Tensor:
    """Whether each element is NaN."""
    return _test(x, ew.is_nan, False)


@fused("x")
def isfinite(x: ArrayLike, /) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return _test(x, ew.is_finite, True)


@fused("x")
def isinf(x: ArrayLike, /) -> Tensor:
    """Whether each element is infinite, in either part if it is complex."""
    if complex.is_complex(type_of(x)):
        return isinf(as_tensor(x).real) | isinf(as_tensor(x).imag)
    return _test(x, lambda x: abs(x) == np.inf, False)


@fused("x")
def isposinf(x: ArrayLike, /, out: None = None) -> Tensor:
    """Whether each element is positive infinity."""
    refuse_out("isposinf", out)
    check_real("isposinf", type_of(x))
    return _test(x, lambda x: x == np.inf, False)


@fused("x")
def isneginf(x: ArrayLike, /, out: None = None) -> Tensor:
    """Whether each element is negative infinity."""
    refuse_out("isneginf", out)
    check_real("isneginf", type_of(x))
    return _test(x, lambda x: x == -np.inf, False)


@fused("x")
def isreal(x: ArrayLike) -> Tensor:
    """Whether each element's imaginary part is zero."""
    x = as_tensor(x)
    return x.imag == 0 if complex.is_complex(x) else views.full(x.type.with_dtype(dtypes.BOOL), True)


@fused("x")
def iscomplex(x: ArrayLike) -> Tensor:
    """Whether each element's imaginary part is other than zero."""
    return ~isreal(x)


@fused("x")
def signbit(x: ArrayLike, /) -> Tensor:
    """Whether each element's sign bit is set, as it is for -0.0."""
    x = as_tensor(x)
    check_real("signbit", x.type)
    if x.dtype in dtypes.FLOATS:
        x = widened(x)
        x = ew.bitcast(x, dtype=np.dtype(f"int{8 * x.itemsize}"))
    return x < 0


@fused("condition", "x", "y")
def _where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Tensor:
    return ew.select(*broadcast("where", truth(condition), *promote(x, y)))


def where(
    condition: ArrayLike,
    x: ArrayLike = None,
    y: ArrayLike = None,
    /,
    *,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    """`x` where `condition` holds and `y` elsewhere. With `condition` alone, the same as `nonzero`.

    >>> jnp.where(jnp.arange(3) > 0, 1, -1).tolist()
    [-1, 1, 1]
    """
    if x is None and y is None:
        return nonzero(condition, size=size, fill_value=fill_value)
    if x is None or y is None or size is not None or fill_value is not None:
        raise ArgumentError("where takes either both of `x` and `y`, or else `size` and `fill_value`.")
    return _where(condition, x, y)


@fused("condlist", "choicelist", "default")
def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Tensor:
    """For each element, the choice of the first condition that holds."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ArgumentError(f"select got {len(condlist)} conditions and {len(choicelist)} choices.")
    result, *choices = promote(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = _where(condition, choice, result)
    return result


@fused("a", "b", "rtol", "atol")
def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-05, atol: ArrayLike = 1e-08, equal_nan: bool = False
) -> Tensor:
    """Whether `|a - b| <= atol + rtol * |b|`. An infinity is close only to itself."""
    a, b = align("isclose", a, b, to_float=True)
    close = (a == b) | ((abs(a - b) <= atol + rtol * abs(b)) & ew.is_finite(b) & ew.is_finite(a))
    return close | (ew.is_nan(a) & ew.is_nan(b)) if equal_nan else close


def _everywhere(holds: Tensor) -> Tensor:
    return reduce_and.over(holds, range(holds.ndim))


@fused("a", "b", "rtol", "atol")
def allclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-05, atol: ArrayLike = 1e-08, equal_nan: bool = False
) -> Tensor:
    """Whether `isclose` holds everywhere."""
    return _everywhere(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Tensor:
    """Whether shapes and elements agree. Either array may be a nested list."""
    return _array_equal(asarray(a1), asarray(a2), equal_nan)


@fused("a1", "a2")
def _array_equal(a1: Tensor, a2: Tensor, equal_nan: bool) -> Tensor:
    if type_of(a1).shape != type_of(a2).shape:
        return as_tensor(False)
    return _everywhere(equal(a1, a2) | (isnan(a1) & isnan(a2)) if equal_nan else equal(a1, a2))


@fused("a1", "a2")
def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Tensor:
    """Whether the arrays broadcast together and then agree."""
    lengths = zip(type_of(a1).shape[::-1], type_of(a2).shape[::-1], strict=False)
    if any(first != second and 1 not in (first, second) for first, second in lengths):
        return as_tensor(False)
    return _everywhere(equal(a1, a2))
