"""Reductions, and running totals along the last axis."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.primitive import Primitive, Rule
from vktrace.core.reference import widened
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.checks import check_axes, check_dtype


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fold(Primitive):
    """Combines many elements with an associative operation. 16-bit floats combine in float32."""

    combine: ew.Elementwise
    identity: Callable[[np.dtype], Any]


class Reduction(Fold):
    """Folds away the axes in the attribute `axes`. An empty axis gives the identity."""

    def over(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self(x, axes=tuple(sorted(axes))) if axes else x


class Cumulative(Fold):
    """Element i of the last axis becomes the fold of elements 0 to i."""


def _exact(x: np.ndarray) -> np.ndarray:
    """NumPy sums pairwise along one axis only, so the reference folds floats in float64."""
    x = widened(x)
    return x.astype(np.result_type(x, np.float64)) if x.dtype.kind in "fc" else x


def _reduction(
    name: str,
    combine: ew.Elementwise,
    ufunc: np.ufunc,
    identity: Callable[[np.dtype], Any],
    allowed: Collection[np.dtype],
    **derivative: tuple[Rule],
) -> Reduction:
    def infer(x: ArrayType, axes: tuple[int, ...]) -> ArrayType:
        check_axes(name, x, axes)
        check_dtype(name, x, allowed)
        return x.with_shape(length for axis, length in enumerate(x.shape) if axis not in axes)

    def numpy(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        x = _exact(x)
        start = identity(dtypes.FLOAT32 if x.dtype.kind == "f" else x.dtype)
        return ufunc.reduce(x, axis=axes, dtype=x.dtype, initial=start)

    primitive: Reduction = Reduction(
        name,
        infer,
        numpy=numpy,
        batch=lambda x, axes: primitive.over(x, [axis + 1 for axis in axes]),
        combine=combine,
        identity=identity,
        **derivative,  # type: ignore[arg-type]
    )
    return primitive


def _lowest(dtype: np.dtype) -> Any:
    return dtypes.extremes(dtype)[0]


def _highest(dtype: np.dtype) -> Any:
    return dtypes.extremes(dtype)[1]


def _all_bits(dtype: np.dtype) -> Any:
    return np.invert(np.zeros((), dtype)).item()


def _extreme_jvp(tangent: Tensor, out: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Elements that tie for the extreme share its derivative."""
    winners = ew.convert(x == views.restore_axes(out, axes, x.shape), x.dtype)
    return reduce_sum.over(tangent * winners, axes) / reduce_sum.over(winners, axes)


def _product_jvp(tangent: Tensor, out: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Each element's slope is the product of all others, formed with no division so that zeros work."""
    if not x.size:
        return views.zeros(out.type)
    order = [axis for axis in range(x.ndim) if axis not in axes] + list(axes)
    x, tangent = (
        views.reshape(views.transpose(y, order), (*out.shape, x.size // out.size)) for y in (x, tangent)
    )
    last = [out.ndim]
    before = _shift(cumulative_product(x), 1, 1)
    after = views.reverse(_shift(cumulative_product(views.reverse(x, last)), 1, 1), last)
    return reduce_sum.over(tangent * (before * after), last)


reduce_sum: Reduction = _reduction(
    "reduce_sum",
    ew.add,
    np.add,
    lambda dtype: 0,
    dtypes.NUMBERS,
    jvp=(lambda tangent, out, x, axes: reduce_sum.over(tangent, axes),),
    transpose=(lambda cotangent, out, x, axes: views.restore_axes(cotangent, axes, x.shape),),
)
reduce_product = _reduction(
    "reduce_product", ew.multiply, np.multiply, lambda dtype: 1, dtypes.NUMBERS, jvp=(_product_jvp,)
)
reduce_max = _reduction("reduce_max", ew.maximum, np.maximum, _lowest, dtypes.ALL, jvp=(_extreme_jvp,))
reduce_min = _reduction("reduce_min", ew.minimum, np.minimum, _highest, dtypes.ALL, jvp=(_extreme_jvp,))
reduce_and = _reduction("reduce_and", ew.bitwise_and, np.bitwise_and, _all_bits, dtypes.BITS)
reduce_or = _reduction("reduce_or", ew.bitwise_or, np.bitwise_or, lambda dtype: 0, dtypes.BITS)
reduce_xor = _reduction("reduce_xor", ew.bitwise_xor, np.bitwise_xor, lambda dtype: 0, dtypes.BITS)


def position_of(extreme: Reduction, x: Tensor, axis: int) -> Tensor:
    """argmax or argmin: the first position that holds the extreme, or the first NaN."""
    if x.shape[axis] == 0:
        raise ShapeError(f"The empty axis {axis} of {x.type} has no largest or smallest element.")
    return extreme_position(ew.stop_gradient(x), axis=axis % x.ndim, is_largest=extreme is reduce_max)


def position_in_two_passes(x: Tensor, axis: int, is_largest: bool) -> Tensor:
    extreme = reduce_max if is_largest else reduce_min
    found = ew.equal(x, views.restore_axes(extreme.over(x, [axis]), [axis], x.shape))
    if x.dtype in dtypes.INEXACT:
        found = ew.bitwise_or(found, ew.is_nan(x))
    positions = views.iota(x.shape, axis)
    return reduce_min.over(ew.select(found, positions, views.full(positions.type, x.shape[axis] - 1)), [axis])


def _position_type(x: ArrayType, axis: int, is_largest: bool) -> ArrayType:
    return reduce_max.infer(x, axes=(axis,)).with_dtype(dtypes.INT32)


extreme_position: Primitive = Primitive(
    "extreme_position",
    infer=_position_type,
    expand=position_in_two_passes,
    has_kernel=True,
    batch=lambda x, axis, is_largest: extreme_position(x, axis=axis + 1, is_largest=is_largest),
)


def _shift(x: Tensor, distance: int, fill: float) -> Tensor:
    """Move the last axis towards its end, keeping its length."""
    return views.pad(x, [(0, 0, 0)] * (x.ndim - 1) + [(distance, -distance, 0)], fill)


def _cumulative(name: str, reduction: Reduction, ufunc: np.ufunc, **derivative: tuple[Rule]) -> Cumulative:
    def infer(x: ArrayType) -> ArrayType:
        reduction.infer(x, axes=(x.ndim - 1,))
        return x

    def doubling_jvp(tangent: Tensor, out: Tensor, x: Tensor) -> Tensor:
        """Differentiate a running total that doubles its reach in each of log(n) rounds."""
        combine, distance = reduction.combine, 1
        own_rule, earlier_rule = combine.jvp
        assert own_rule is not None and earlier_rule is not None
        while distance < x.shape[-1]:
            earlier = _shift(x, distance, reduction.identity(x.dtype))
            joined, earlier_tangent = combine(x, earlier), _shift(tangent, distance, 0)
            tangent = own_rule(tangent, joined, x, earlier) + earlier_rule(
                earlier_tangent, joined, x, earlier
            )
            x, distance = joined, distance * 2
        return tangent

    primitive: Cumulative = Cumulative(
        name,
        infer,
        numpy=lambda x: ufunc.accumulate(_exact(x), axis=-1, dtype=_exact(x).dtype),
        batch=lambda x: primitive(x),
        combine=reduction.combine,
        identity=reduction.identity,
        **(derivative or {"jvp": (doubling_jvp,)}),
    )
    return primitive


def _cumulative_sum_transpose(cotangent: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return views.reverse(cumulative_sum(views.reverse(cotangent, [x.ndim - 1])), [x.ndim - 1])


cumulative_sum: Cumulative = _cumulative(
    "cumulative_sum",
    reduce_sum,
    np.add,
    jvp=(lambda tangent, out, x: cumulative_sum(tangent),),
    transpose=(_cumulative_sum_transpose,),
)
cumulative_product = _cumulative("cumulative_product", reduce_product, np.multiply)
cumulative_max = _cumulative("cumulative_max", reduce_max, np.maximum)
cumulative_min = _cumulative("cumulative_min", reduce_min, np.minimum)
