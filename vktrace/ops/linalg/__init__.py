"""Decompositions of the matrices in the last two axes, real or complex, with their derivatives.

compiler/passes/linalg/ has the algorithms. A matrix that cannot be decomposed gives NaN or infinity, and
leaves the others of its batch alone.
"""

from vktrace.ops.linalg import matrices, operands
from vktrace.ops.linalg.matrices import DTYPES
from vktrace.ops.linalg.orthogonal import householder, qr, reflect
from vktrace.ops.linalg.spectral import eig, eigh, svd
from vktrace.ops.linalg.triangular import cholesky, lu, lu_solve, solve_lower, solve_triangular

__all__ = [
    "DTYPES", "cholesky", "eig", "eigh", "householder", "lu", "lu_solve", "matrices", "operands", "qr",
    "reflect", "solve_lower", "solve_triangular", "svd",
]  # fmt: skip
