"""Matrix decompositions, which are refused by name."""

from typing import Any, NoReturn

import jax
from jax.interpreters import mlir

from vktrace.core.tensor import Tensor
from vktrace.jax_plugin import _jax_internals
from vktrace.jax_plugin._translation.operation import Operation
from vktrace.jax_plugin._translation.refusals import DECOMPOSITIONS
from vktrace.jax_plugin._translation.registry import custom_call, rule

_TARGET = "vktrace.decomposition"
# JAX lowers these for its own platforms only, and its error for any other does not say what to do.
_WITHOUT_LOWERING = ("eig", "eigh", "geqp3", "svd", "schur", "hessenberg", "tridiagonal")


def register(platform: str) -> None:
    def lower(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        return jax.ffi.ffi_lowering(_TARGET)(context, *operands)

    for name in _WITHOUT_LOWERING:
        primitive = getattr(jax.lax.linalg, f"{name}_p", None) or _jax_internals.unlisted_primitive(name)
        if primitive is not None:
            mlir.register_lowering(primitive, lower, platform=platform)


@rule("stablehlo.cholesky", "stablehlo.triangular_solve")
@custom_call(_TARGET, "Qr", "ProductOfElementaryHouseholderReflectors", "Eigh", "LuDecomposition")
def _decomposition(op: Operation, *operands: Tensor) -> NoReturn:
    raise op.lacking(DECOMPOSITIONS)
