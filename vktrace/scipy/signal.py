"""Convolution and correlation of whole arrays of up to three axes, computed directly."""

from typing import Any

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor
from vktrace.ops.options import check_choice, check_rank
from vktrace.ops.promotion import ArrayLike, promote

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d"]


@fused("in1", "in2")
def convolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", precision: Any = None
) -> Tensor:
    """The convolution over all axes. "same" is the middle of "full", in the shape of `in1`.

    >>> vktrace.scipy.signal.convolve(jnp.ones(3), jnp.ones(2)).tolist()
    [1.0, 2.0, 2.0, 1.0]
    """
    check_choice("convolve", "mode", mode, ("full", "same", "valid"))
    check_choice("convolve", "method", method, ("auto", "direct"))
    x, taps = promote(in1, in2, to_float=True)
    if x.ndim != taps.ndim or not x.size or not taps.size:
        raise ShapeError(f"convolve needs arrays of one rank that are not empty: got {x.type}, {taps.type}.")
    if mode == "valid":
        x, taps = (x, taps) if x.size >= taps.size else (taps, x)
        if any(whole < part for whole, part in zip(x.shape, taps.shape, strict=True)):
            raise ShapeError(f'In "valid" mode one of {x.type} and {taps.type} must fit inside the other.')
    padding = [
        {"valid": (0, 0), "same": (n // 2, (n - 1) // 2), "full": (n - 1, n - 1)}[mode] for n in taps.shape
    ]
    return lax.conv_general_dilated(
        x[None, None], jnp.flip(taps)[None, None], (1,) * x.ndim, padding, precision=precision
    )[0, 0]


@fused("in1", "in2")
def correlate(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", precision: Any = None
) -> Tensor:
    """The cross-correlation over all axes: `convolve` with `in2` mirrored and conjugated."""
    return convolve(in1, jnp.flip(in2).conj(), mode, method, precision)


def _check_planar(name: str, x: ArrayLike, boundary: str, fillvalue: float) -> None:
    check_rank(name, x, 2, 2)
    check_choice(name, "boundary", boundary, ("fill",))
    check_choice(name, "fillvalue", fillvalue, (0,))


@fused("in1", "in2")
def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    precision: Any = None,
) -> Tensor:
    """`convolve` for matrices. As in JAX, what lies outside them is always zero."""
    _check_planar("convolve2d", in1, boundary, fillvalue)
    return convolve(in1, in2, mode, precision=precision)


@fused("in1", "in2")
def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    precision: Any = None,
) -> Tensor:
    """`correlate` for matrices, except that "same" centres an even length one element later, as in SciPy."""
    _check_planar("correlate2d", in1, boundary, fillvalue)
    return jnp.flip(convolve(jnp.flip(in1), jnp.conj(in2), mode, precision=precision))
