"""Sampled functions: differences, integrals, interpolation, convolution and window functions."""

import math
from typing import Any

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.numpy._creation import linspace, ones
from vktrace.numpy._exponentials import cos, i0, sqrt
from vktrace.numpy._joining import concatenate
from vktrace.numpy._logic import isnan, where
from vktrace.numpy._options import dtype_or
from vktrace.numpy._shapes import broadcast_to, moveaxis, ravel
from vktrace.numpy._sorting import argsort, searchsorted
from vktrace.ops import views
from vktrace.ops.checks import check_real, replaced
from vktrace.ops.complex import conj
from vktrace.ops.convolution import Geometry, convolution
from vktrace.ops.matmul import canonical_precision
from vktrace.ops.options import check_choice, check_rank, count_of
from vktrace.ops.promotion import (
    ArrayLike,
    Axes,
    DTypeLike,
    cast,
    floating,
    like,
    many_axes,
    narrowed_if_half,
    numeric,
    one_axis,
    promote,
    wide_float,
    widened,
    widened_if_half,
)

__all__ = [
    "bartlett", "blackman", "convolve", "correlate", "diff", "ediff1d", "gradient", "hamming", "hanning",
    "interp", "kaiser", "trapezoid", "unwrap",
]  # fmt: skip


@fused("a", "prepend", "append")
def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Tensor:
    """Each element minus the one before it along an axis, `n` times over."""
    check_rank("diff", a, 1)
    x = as_tensor(a)
    axis = one_axis(axis, x.ndim)
    if not count_of("diff", "n", n):
        return x
    pieces = [piece for piece in (prepend, x, append) if piece is not None]
    pieces = [
        piece if type_of(piece).ndim else broadcast_to(piece, replaced(x.shape, axis, 1)) for piece in pieces
    ]
    x = moveaxis(concatenate(pieces, axis), axis, 0)
    for _ in range(n):
        x = x[1:] != x[:-1] if x.dtype == dtypes.BOOL else x[1:] - x[:-1]
    return moveaxis(x, 0, axis)


@fused("ary", "to_end", "to_begin")
def ediff1d(ary: ArrayLike, to_end: ArrayLike = None, to_begin: ArrayLike = None) -> Tensor:
    """`diff` of the flattened array, between `to_begin` and `to_end`."""
    steps = diff(ravel(ary))
    return concatenate([piece for piece in (to_begin, steps, to_end) if piece is not None], None, steps.dtype)


@fused("f", "spacing")
def _slope(f: Tensor, spacing: ArrayLike, axis: int, edge_order: int) -> Tensor:
    y, spacing = moveaxis(widened(f), axis, -1), widened(spacing)
    length = y.shape[-1]
    if length <= edge_order or spacing.shape not in ((), (length,)):
        raise ShapeError(
            f"gradient needs more than {edge_order} points along axis {axis} of {f.type}, and one spacing "
            f"or a coordinate for each, but got {spacing.type}."
        )
    steps = diff(spacing) if spacing.ndim else broadcast_to(spacing, length - 1)
    slopes = diff(y) / steps
    first, last = slopes[..., :1], slopes[..., -1:]
    # The slope of the parabola through each three neighbours.
    bend = diff(slopes) / (steps[:-1] + steps[1:])
    inner = (
        slopes[..., :-1] + bend * steps[:-1] if spacing.ndim else (y[..., 2:] - y[..., :-2]) / (2 * spacing)
    )
    if edge_order == 2:
        first, last = first - bend[..., :1] * steps[0], last + bend[..., -1:] * steps[-1]
    return like(moveaxis(concatenate([first, inner, last], -1), -1, axis), f)


def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Axes = None, edge_order: int | None = None) -> Any:
    """Slopes along each axis by central differences. `varargs` are the spacings or the coordinates."""
    check_choice("gradient", "edge_order", edge_order, (None, 1, 2))
    y, *spacings = promote(f, *varargs or [1], to_float=True)
    axes = many_axes(axis, y.ndim)
    if len(spacings) not in (1, len(axes)):
        raise ArgumentError(f"gradient got {len(spacings)} spacings for {len(axes)} axes.")
    slopes = [_slope(y, spacings[n % len(spacings)], one, edge_order or 1) for n, one in enumerate(axes)]
    return slopes[0] if len(slopes) == 1 else slopes


@fused("y", "x", "dx")
def trapezoid(y: ArrayLike, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> Tensor:
    """The integral along an axis by the trapezoid rule.

    `x` holds the points: a vector, or an array that broadcasts against `y`. Without it `dx` holds the widths,
    which broadcast against `diff(y, axis=axis)`.
    """
    y = floating(y)
    axis = one_axis(axis, y.ndim)
    y, spacing = promote(y, dx if x is None else x, to_float=True)
    heights, widths = moveaxis(widened(y), axis, -1), widened(spacing)
    # Axes match from the end, so this is how many follow the one to integrate along.
    following = y.ndim - 1 - axis
    if x is None or widths.ndim != 1:
        widths = views.reshape(widths, (1,) * (following + 1 - widths.ndim) + widths.shape)
        widths = moveaxis(widths, -1 - following, -1)
    if x is not None:
        if widths.shape[-1] != heights.shape[-1] and widths.shape[-1] != 2:
            raise ShapeError(
                f"trapezoid needs a point for each of {y.type} on axis {axis}, not {spacing.type}."
            )
        widths = diff(widths)
    return like((widths * (heights[..., 1:] + heights[..., :-1])).sum(-1) / 2, y)


@fused("p", "discont", "period")
def unwrap(
    p: ArrayLike, discont: ArrayLike = None, axis: int = -1, period: ArrayLike = 2 * math.pi
) -> Tensor:
    """`p` with whole periods added, so that no step is longer than half of one."""
    given = numeric(p, period)[0]
    check_real("unwrap", given.type)
    x = moveaxis(widened_if_half(given), axis, -1)
    steps, half = diff(x), period / 2 if x.dtype in dtypes.FLOATS else period // 2
    short = (steps + half) % period - half
    short = where((2 * short == -period) & (steps > 0), half, short)
    corrections = where(abs(steps) < (half if discont is None else discont), 0, short - steps)
    result = moveaxis(concatenate([x[..., :1], x[..., 1:] + corrections.cumsum(-1)], -1), -1, axis)
    return narrowed_if_half(result, given.dtype)


@fused("x", "xp", "fp", "ends", "period")
def _interp(
    x: ArrayLike, xp: ArrayLike, fp: ArrayLike, ends: Any, held: tuple[bool, ...], period: Any
) -> Tensor:
    (x, knots), values = promote(x, xp, to_float=True), floating(fp)
    check_real("interp's `x` and `xp`", x.type)
    if dtypes.real_of(values.dtype) == dtypes.FLOAT64:
        x, knots = cast(x, dtypes.FLOAT64), cast(knots, dtypes.FLOAT64)
    elif x.dtype == dtypes.FLOAT64 and not x.weak_type:
        values = promote(fp, x)[0]
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ShapeError(
            f"interp needs two vectors of one nonzero length, not {knots.type} and {values.type}."
        )
    if period is not None:
        x, knots = x % abs(period), knots % abs(period)
        order = argsort(knots)
        knots, values = knots[order], values[order]
        knots = concatenate([knots[-1:] - abs(period), knots, knots[:1] + abs(period)])
        values = concatenate([values[-1:], values, values[:1]])
    after = searchsorted(knots, x, "right").clip(1, len(knots) - 1)
    before = (after - 1).clip(0)
    width = knots[after] - knots[before]
    share = (x - knots[before]) / where(width == 0, 1, width)
    result = where(width == 0, values[after], values[before] + share * (values[after] - values[before]))
    if period is None:
        for outside, end, is_held, edge in zip(
            (x < knots[0], x > knots[-1]), ends, held, (0, -1), strict=True
        ):
            result = where(outside, values[edge] if end is None else end, result) if is_held else result
    return where(isnan(x), math.nan, result)


def interp(
    x: ArrayLike, xp: ArrayLike, fp: ArrayLike, left: Any = None, right: Any = None, period: ArrayLike = None
) -> Tensor:
    """The line through the points `(xp, fp)`, at `x`. `left` and `right` are values, or `"extrapolate"`."""
    for end in (left, right):
        if isinstance(end, str):
            check_choice("interp", "an end", end, ("extrapolate",))
    if isinstance(period, int | float) and not period:
        raise ArgumentError("interp needs a period that is not zero.")
    held = tuple(not isinstance(end, str) for end in (left, right))
    return _interp(x, xp, fp, [None if isinstance(end, str) else end for end in (left, right)], held, period)


def _slide(name: str, a: ArrayLike, v: ArrayLike, mode: str, precision: Any, dtype: DTypeLike) -> Tensor:
    check_choice(name, "mode", mode, ("full", "same", "valid"))
    x, taps = promote(a, v, to_float=True)
    if x.ndim != 1 or taps.ndim != 1 or not x.size or not taps.size:
        raise ShapeError(f"{name} needs two vectors that are not empty, but got {x.type} and {taps.type}.")
    swapped, taps = len(x) < len(taps), conj(taps) if name == "correlate" else taps
    x, taps = (taps, x) if swapped else (x, taps)
    reach = len(taps) - 1
    padding = {"valid": (0, 0), "same": (reach - reach // 2, reach // 2), "full": (reach, reach)}[mode]
    result = convolution(
        views.reshape(x, (1, 1, len(x), 1)),
        views.reshape(taps[::-1] if name == "convolve" else taps, (1, len(taps), 1, 1)),
        geometry=Geometry((1,), (padding,), (1,), (1,)),
        dtype=x.dtype if dtype is None else wide_float(x.dtype),
        precision=canonical_precision(precision),
    ).ravel()
    return cast(result[::-1] if swapped and name == "correlate" else result, dtype_or(dtype, x.dtype))


@fused("a", "v")
def convolve(
    a: ArrayLike,
    v: ArrayLike,
    mode: str = "full",
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
) -> Tensor:
    """The convolution of two vectors, in floating point."""
    return _slide("convolve", a, v, mode, precision, preferred_element_type)


@fused("a", "v")
def correlate(
    a: ArrayLike,
    v: ArrayLike,
    mode: str = "valid",
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
) -> Tensor:
    """The cross-correlation of two vectors, in floating point, with `v` conjugated."""
    return _slide("correlate", a, v, mode, precision, preferred_element_type)


def _window_positions(count: int) -> Tensor:
    """From -1 to 1, or the middle alone."""
    return linspace(-1, 1, count) if count > 1 else 0 * ones(max(count, 0))


@fused()
def bartlett(M: int) -> Tensor:
    """The triangular window of `M` points."""
    return 1 - abs(_window_positions(M))


@fused()
def hanning(M: int) -> Tensor:
    """The Hann window of `M` points."""
    return 0.5 + 0.5 * cos(math.pi * _window_positions(M))


@fused()
def hamming(M: int) -> Tensor:
    """The Hamming window of `M` points."""
    return 0.54 + 0.46 * cos(math.pi * _window_positions(M))


@fused()
def blackman(M: int) -> Tensor:
    """The Blackman window of `M` points."""
    angles = math.pi * _window_positions(M)
    return 0.42 + 0.5 * cos(angles) + 0.08 * cos(2 * angles)


@fused("beta")
def kaiser(M: int, beta: ArrayLike) -> Tensor:
    """The Kaiser window of `M` points, which narrows as `beta` grows."""
    return i0(beta * sqrt(1 - _window_positions(M) ** 2)) / i0(beta)
