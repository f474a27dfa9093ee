"""Arrays that are made from nothing: constants, counts, tokens and memory with no contents yet."""

import numpy as np

from vktrace.core.primitive import literal
from vktrace.core.tensor import Tensor
from vktrace.jax_plugin._translation.attributes import complex_value
from vktrace.jax_plugin._translation.operation import Operation
from vktrace.jax_plugin._translation.registry import custom_call, rule
from vktrace.jax_plugin._translation.types import TOKEN
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.complex import is_complex


@rule("stablehlo.constant", "sdy.constant")
def _constant(op: Operation) -> Tensor:
    type = op.result_type
    data = complex_value(op.step.mlir, type) if is_complex(type) else op["value"]
    if data.size and not any(data.strides):
        return views.full(type, data.flat[0])
    return literal(np.asarray(data, type.dtype))


@rule("stablehlo.iota", "stablehlo.dynamic_iota")
def _iota(op: Operation, *shape: Tensor) -> Tensor:
    return ew.convert(views.iota(op.result_type.shape, op["iota_dimension"]), op.result_type.dtype)


@rule("stablehlo.get_dimension_size")
def _dimension_size(op: Operation, x: Tensor) -> Tensor:
    return views.full(op.result_type, x.shape[op["dimension"]])


@rule("stablehlo.create_token", "stablehlo.after_all")
def _token(op: Operation, *earlier: Tensor) -> Tensor:
    """Effects keep the order in which they were bound, so a token has nothing to carry."""
    return views.zeros(TOKEN)


@custom_call("AllocateBuffer", "CreateBuffer")
def _uninitialised(op: Operation) -> list[Tensor]:
    return [views.zeros(type) for type in op.result_types]
