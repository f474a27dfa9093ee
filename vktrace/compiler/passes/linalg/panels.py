"""Primitives for the panels of a large real matrix. A general loop takes several times as long for each."""

from typing import Any

import numpy as np

from vktrace.compiler import sizes
from vktrace.compiler.passes.linalg.steps import least_squares, panel_width
from vktrace.compiler.primitives import merged_batch
from vktrace.compiler.target import Target
from vktrace.core import dtypes
from vktrace.core.primitive import Primitive, Rule
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops.complex import is_complex
from vktrace.ops.linalg import triangular
from vktrace.ops.views import with_batch_axis

# Between narrower panels of LU, the products and swaps cost more than the kernel saves.
_NARROWEST = 8


def _for_each_matrix(name: str, infer: Rule, numpy: Rule) -> Primitive:
    primitive: Primitive = Primitive(
        name,
        infer=infer,
        numpy=numpy,
        joint_batch=lambda operands, batched, size, **params: merged_batch(
            primitive, with_batch_axis(operands, batched, size), size, **params
        ),
    )
    return primitive


def _cholesky_numpy(columns: np.ndarray) -> np.ndarray:
    columns = columns.copy()
    for k in range(width := columns.shape[1]):
        root = np.sqrt(columns[:, k, k])
        columns[:, k] /= root[:, None]
        columns[:, k, k] = root
        columns[:, k + 1 :] -= columns[:, k, k + 1 : width, None] * columns[:, None, k]
    return np.triu(columns)


def _lu_types(columns: ArrayType) -> list[ArrayType]:
    batch, width, height = columns.shape
    return [columns, ArrayType((batch, width), dtypes.INT32), ArrayType((batch, height), dtypes.INT32)]


def _lu_numpy(columns: np.ndarray) -> list[Any]:
    packed, pivots, order = triangular.lu_numpy(columns.swapaxes(1, 2))
    return [np.take_along_axis(packed.swapaxes(1, 2), np.argsort(order)[:, None], 2), pivots, order]


def _tridiagonal_step_numpy(
    k: np.ndarray, a: np.ndarray, v: np.ndarray, image: np.ndarray, numbers: np.ndarray
) -> list[np.ndarray]:
    rows = np.arange(a.shape[1])
    overlap = 0.5 * numbers[:, :1] * np.where(rows >= k, v * image, 0).sum(1, keepdims=True)
    outer = v[:, :, None] * (image - overlap * v)[:, None]
    a = np.where((rows[:, None] >= k) & (rows >= k), a - (outer + outer.swapaxes(1, 2)), 0)
    head, tail = np.where(rows == k + 1, a[:, k], 0).sum(1), np.where(rows > k + 1, a[:, k], 0)
    squares = (tail * tail).sum(1)
    has_tail, size = ~(squares < least_squares(a.dtype)), np.sqrt(head * head + squares)
    beta = np.where(has_tail, np.where(head < 0, size, -size), head)
    tau, scale = np.where(has_tail, (beta - head) / beta, 0), np.where(has_tail, 1 / (head - beta), 0)
    v = np.where(rows == k + 1, 1, tail * scale[:, None])
    image = np.where(rows > k, tau[:, None] * (a * v[:, None]).sum(2), 0)
    return [a, v, image, np.stack([tau, beta, a[:, k, k]], 1)]


# `solve_lower`, for a triangle that is one panel.
substitute = _for_each_matrix("substitute", lambda a, b, is_unit: b, triangular.solve_lower_numpy)
# These take and give [batch, column, row], in which neighbouring invocations have neighbouring rows.
cholesky = _for_each_matrix("cholesky_panel", lambda columns: columns, _cholesky_numpy)
# Unlike `lu_p`, it leaves each row of the factors where that row of the matrix was.
lu = _for_each_matrix("lu_panel", _lu_types, _lu_numpy)


# (k, a, v, image, numbers) -> the last four anew. It applies the last step's reflection `I - tau v v^T` to
# both sides of the symmetric `a`, given the image `tau * a @ v`, and finds the next from row k. The numbers
# are tau, and the elements right of and on the diagonal. Rows and columns up to k then have no meaning.
tridiagonal_step = Primitive(
    "tridiagonal_step", infer=lambda k, *state: list(state), numpy=_tridiagonal_step_numpy
)


def serve(target: Target, a: Tensor) -> bool:
    """A matrix that is one panel keeps its loop, which can join a larger loop's kernel."""
    return not is_complex(a) and max(a.shape[1:]) > panel_width(a, target)


def lu_invocations(height: int, target: Target) -> int:
    """As many as can each have half of their registers for the panel."""
    lanes, model = target.subgroup_size or 1, target.model
    most = sizes.workgroup_size(target, model.registers_per_core // (2 * model.usual_totals))
    return sizes.round_up(sizes.ceil_div(height, sizes.ceil_div(height, most)), lanes)


def widest_for_lu(target: Target, a: Tensor) -> int | None:
    """The columns that one workgroup can hold. None if those are too few, or it has no subgroups."""
    rows = sizes.ceil_div(a.shape[1], lu_invocations(a.shape[1], target))
    room = 4 * target.model.usual_totals // (a.itemsize * sizes.power_of_two_above(rows))
    return min(room, panel_width(a, target)) if target.subgroup_size and room >= _NARROWEST else None
