"""The algorithms behind ops/linalg/, as traced code for real and complex numbers alike.

Each has three sizes. A tiny matrix is scalars in one invocation's registers. A panel of up to 64 columns is
a loop over them, which `whole_loops` gives a workgroup if it fits. Anything wider is halved, with products in
between.

    tiny, rotations       matrices in registers
    steps                 what the loops share
    panels                kernels for the panels of a large real matrix
    elimination           triangular solves, Cholesky and LU
    reflections           QR, and the reduction to a tridiagonal matrix
    secular               the eigenvectors of a tridiagonal matrix
    spectra               eigh and the SVD
"""

import functools
import math
from typing import Any

import numpy as np

from vktrace.compiler.passes.linalg import elimination, reflections, spectra
from vktrace.compiler.target import Target
from vktrace.core.primitive import Primitive, Rule
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.linalg import orthogonal, spectral, triangular
from vktrace.transforms.host_calls import HostFunction, call_host


def _with_one_batch_axis(
    primitive: Primitive, algorithm: Rule, target: Target, *operands: Tensor, **params: Any
) -> list[Tensor]:
    rank, types = operands[0].ndim - 2, primitive.result_types([x.type for x in operands], params)
    batch = math.prod(operands[0].shape[:rank])
    results = algorithm(target, *(views.reshape(x, (batch, *x.shape[rank:])) for x in operands), **params)
    results = [results] if isinstance(results, Tensor) else results
    return [views.reshape(x, type.shape) for x, type in zip(results, types, strict=True)]


def _eig(target: Target, a: Tensor, has_vectors: bool) -> list[Tensor]:
    types = spectral.eig_p.infer(a.type, has_vectors=has_vectors)

    def on_host(data: np.ndarray) -> list[np.ndarray]:
        return [x.astype(types[0].dtype) for x in spectral.eig_numpy(data, has_vectors)]

    return call_host(
        HostFunction(on_host, ("eig", has_vectors), "eig"), [a], types, vmap_method="expand_dims"
    )


_FOR_ONE_BATCH_AXIS: dict[Primitive, Rule] = {
    triangular.solve_lower: elimination.solve_lower,
    triangular.cholesky: elimination.cholesky,
    triangular.lu_p: elimination.lu,
    triangular.lu_solve_p: elimination.lu_solve,
    orthogonal.householder_p: reflections.householder,
    orthogonal.qr_p: lambda target, a, is_full: orthogonal.qr_by_reflections(a, is_full),
    orthogonal.reflect_p: reflections.reflect,
    spectral.eigh_p: spectra.eigh,
    spectral.svd_p: spectra.svd,
    spectral.eig_p: _eig,
}
ALGORITHMS: dict[Primitive, Rule] = {
    primitive: functools.partial(_with_one_batch_axis, primitive, algorithm)
    for primitive, algorithm in _FOR_ONE_BATCH_AXIS.items()
}
