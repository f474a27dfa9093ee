"""Matrix decompositions and solves: StableHLO's two, XLA's calls for QR, and those of `_linalg`."""

import functools
from collections.abc import Sequence

from vktrace.core.errors import ArgumentError
from vktrace.core.tensor import Tensor
from vktrace.jax_plugin._translation.operation import Operation
from vktrace.jax_plugin._translation.registry import Rule, custom_call, rule
from vktrace.jax_plugin._translation.solves import as_lu_solve
from vktrace.ops import elementwise as ew
from vktrace.ops import linalg, views
from vktrace.ops.complex import adjoint
from vktrace.ops.promotion import widened_if_half


def in_32_bits_or_more(function: Rule) -> Rule:
    """The rule, for 16-bit floats too. They round once, at the end."""

    @functools.wraps(function)
    def widened(op: Operation, *operands: Tensor) -> list[Tensor]:
        if not any(type.size for type in op.result_types):
            return [views.zeros(type) for type in op.result_types]
        made = function(op, *map(widened_if_half, operands))
        results = [made] if isinstance(made, Tensor) else made
        return [ew.convert(x, type.dtype) for x, type in zip(results, op.result_types, strict=True)]

    return widened


@rule("stablehlo.cholesky")
@in_32_bits_or_more
def _cholesky(op: Operation, a: Tensor) -> Tensor:
    return linalg.cholesky(a) if op.get("lower", False) else linalg.cholesky(a.mT).mT


@rule("stablehlo.triangular_solve")
@in_32_bits_or_more
def _triangular_solve(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    form = op["left_side"], op["lower"], op["unit_diagonal"], op["transpose_a"]
    if form == (True, False, False, "NO_TRANSPOSE") and (whole := as_lu_solve(a, b)) is not None:
        return whole
    return linalg.solve_triangular(
        a,
        b,
        lower=op["lower"],
        left=op["left_side"],
        transpose=op["transpose_a"] != "NO_TRANSPOSE",
        conjugate=op["transpose_a"] == "ADJOINT",
        is_unit=op["unit_diagonal"],
    )


@custom_call("vktrace.lu", "LuDecomposition")
@in_32_bits_or_more
def _lu(op: Operation, a: Tensor) -> Sequence[Tensor]:
    return linalg.lu(a)


@custom_call("Qr")
@in_32_bits_or_more
def _householder(op: Operation, a: Tensor) -> Sequence[Tensor]:
    return linalg.householder(a)


@custom_call("ProductOfElementaryHouseholderReflectors")
@in_32_bits_or_more
def _householder_product(op: Operation, packed: Tensor, taus: Tensor) -> Tensor:
    return linalg.reflect(packed, taus, linalg.matrices.identity(packed, packed.shape[-1]))


@custom_call("vktrace.ormqr")
@in_32_bits_or_more
def _times_q(op: Operation, packed: Tensor, taus: Tensor, c: Tensor) -> Tensor:
    """Q or its adjoint, times `c` from either side."""
    if op["left"]:
        return linalg.reflect(packed, taus, c, op["transpose"])
    return adjoint(linalg.reflect(packed, taus, adjoint(c), not op["transpose"]))


def _subset(op: Operation, x: Tensor, axis: int, count: int) -> Tensor:
    """What `subset_by_index` keeps of one of the results' axes."""
    first = op.get("first", 0)
    if not 0 <= first <= x.shape[axis] - count:
        raise ArgumentError(
            f"{op} has {x.shape[axis]} values, so it cannot give those from {first} to {first + count}."
        )
    return views.cut_axis(x, axis, first, first + count)


@custom_call("vktrace.eigh")
@in_32_bits_or_more
def _eigh(op: Operation, a: Tensor) -> list[Tensor]:
    values, vectors = linalg.eigh(a if op["lower"] else adjoint(a))
    return [_subset(op, x, -1, op.result_types[1].shape[-1]) for x in (vectors, values)]


@custom_call("vktrace.svd")
@in_32_bits_or_more
def _svd(op: Operation, a: Tensor) -> list[Tensor]:
    results, count = linalg.svd(a, op["full_matrices"], op["compute_uv"]), op.result_types[0].shape[-1]
    if op["full_matrices"]:
        return results
    return [_subset(op, x, axis, count) for x, axis in zip(results, (-1, -1, -2), strict=False)]
