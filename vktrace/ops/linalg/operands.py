"""From users' arguments to the operands of the decompositions."""

from collections.abc import Callable, Sequence

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.complex import adjoint, scaled
from vktrace.ops.linalg.matrices import matrix_type
from vktrace.ops.promotion import ArrayLike, cast, common_dtype, inexact


def as_matrices(
    operation: str, *operands: ArrayLike, is_square: bool = False
) -> tuple[list[Tensor], Callable[[Tensor], Tensor]]:
    """The operands in one dtype of at least 32 bits, and what rounds a result back. The first is checked."""
    dtype = inexact(common_dtype(*operands)[0])
    wide = [cast(x, dtypes.widened(dtype)) for x in operands]
    matrix_type(operation, wide[0].type, is_square)
    return wide, lambda x: cast(x, dtype) if dtype in dtypes.HALVES and x.dtype in dtypes.FLOATS else x


def hermitian_part(a: Tensor) -> Tensor:
    """Halving first, so that the sum cannot overflow."""
    return scaled(a, 0.5) + scaled(adjoint(a), 0.5)


def solve_broadcast(
    operation: str, solver: Callable[..., Tensor], factors: Sequence[Tensor], b: Tensor, is_vector: bool
) -> Tensor:
    """`solver(*factors, b)`, with the batches of the first factor and of `b` broadcast together."""
    a, sides = factors[0], b[..., None] if is_vector else b
    rank = a.ndim - 2
    try:
        batch = np.broadcast_shapes(a.shape[:rank], sides.shape[:-2])
    except ValueError:
        batch = None
    if batch is None or sides.shape[-2:-1] != a.shape[-1:]:
        raise ShapeError(
            f"{operation} cannot solve {a.type} for {b.type}.\n"
            f"The right side needs [{a.shape[-1]}] or [..., {a.shape[-1]}, k], with a batch that broadcasts."
        )
    if rank:
        stretched = (views.broadcast_to(x, batch + x.shape[rank:]) for x in factors)
        x = solver(*stretched, views.broadcast_to(sides, batch + sides.shape[-2:]))
    else:  # One matrix meets the whole batch as more columns.
        columns = views.move_axis(sides, -2, 0)
        flat = views.reshape(columns, (len(columns), int(np.prod(columns.shape[1:]))))
        x = views.move_axis(views.reshape(solver(*factors, flat), columns.shape), 0, -2)
    return x[..., 0] if is_vector else x
