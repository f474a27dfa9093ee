"""Loops over the columns of [batch, row, column] arrays, and the numerical care that all algorithms share."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vktrace.compiler.target import Target
from vktrace.core import dtypes
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.ops import elementwise as ew
from vktrace.ops import transcendental as of
from vktrace.ops import views
from vktrace.ops.complex import conj, divided, imag, is_complex, magnitude, real
from vktrace.ops.indexing import dynamic_slice
from vktrace.ops.promotion import choose
from vktrace.transforms.loops import scan_p


def in_steps(count: int, step: Callable[..., Sequence[Tensor]], *carry: Tensor) -> list[Tensor]:
    """`step(k, *carry)` for each k below `count`. What it returns after the carry is stacked."""
    first = [as_tensor(np.int32(0)), *carry]
    body, captured = trace(lambda k, *own: [k + 1, *step(k, *own)], [x.type for x in first])
    loop = {"length": count, "reverse": False, "const_count": len(captured), "carry_count": len(first)}
    return scan_p.bind([*captured, *first], {"body": body, **loop})[1:]


def column(a: Tensor, k: Tensor) -> Tensor:
    return dynamic_slice(a, np.int32(0), np.int32(0), k, shape=(*a.shape[:2], 1))


def row(a: Tensor, k: Tensor) -> Tensor:
    return dynamic_slice(a, np.int32(0), k, np.int32(0), shape=(len(a), 1, a.shape[2]))


def numbers(a: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the rows and of the columns, which broadcast against `a`."""
    return views.iota((1, a.shape[1], 1), 1), views.iota((1, 1, a.shape[2]), 2)


def joined(*rows: Sequence[Tensor]) -> Tensor:
    return views.concatenate([views.concatenate(blocks, 2) for blocks in rows], 1)


def panel_width(a: Tensor, target: Target) -> int:
    panel = min(target.model.widest_panel, target.model.usual_totals)
    while 2 * panel * panel * a.itemsize > target.shared_bytes:
        panel //= 2
    return panel


def split_point(width: int, panel: int) -> int | None:
    """Where to halve this many columns, so that most panels are full. None if they are one panel."""
    return -(-width // (2 * panel)) * panel if width > panel else None


def unit_for(largest: Tensor) -> Tensor:
    """A power of two near `largest`. Dividing by it is exact, and keeps squares in range."""
    limit = np.finfo(largest.dtype).maxexp - 2
    return of.exp2(ew.floor(of.log2(choose(largest > 0, largest, 2.0**-limit))).clip(-limit, limit))


def or_nan(is_valid: Tensor, x: Tensor) -> Tensor:
    """`is_valid` covers the leading axes."""
    is_valid = views.reshape(is_valid, is_valid.shape + (1,) * (x.ndim - is_valid.ndim))
    return choose(is_valid, x, complex(math.nan, math.nan) if is_complex(x) else math.nan)


def phase_of(x: Tensor) -> Tensor:
    return choose(x == 0, 1, ew.sign(x))


class Reflection(NamedTuple):
    """`I - tau v adjoint(v)`, whose adjoint turns a vector `(first, tail)` into `(beta, 0)`."""

    beta: Tensor
    tau: Tensor
    # v is (1, tail * scale).
    scale: Tensor


def least_squares(dtype: np.dtype) -> float:
    """A smaller sum of squares has begun to underflow."""
    limits = np.finfo(dtype)
    return float(limits.tiny / limits.eps)


def reflection(first: Tensor, tail_squares: Tensor) -> Reflection:
    """For numbers of about 1 at most. A tail with less than the `least_squares` counts as zero."""
    has_tail = ~(tail_squares < least_squares(tail_squares.dtype))
    length = choose(has_tail, of.sqrt(tail_squares + real(first * conj(first))), magnitude(first))
    is_needed = has_tail | (imag(first) != 0) if first.dtype in dtypes.COMPLEX else has_tail
    # With the sign opposite to `first`, the difference does not cancel.
    beta = choose(is_needed, choose(real(first) < 0, length, -length), real(first))
    tau = choose(is_needed, divided(beta - first, beta), 0)
    return Reflection(ew.convert(beta, first.dtype), tau, choose(has_tail, 1 / (first - beta), 0))
