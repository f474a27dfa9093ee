"""Matrix products."""

from collections.abc import Sequence

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.jax_plugin._translation.attributes import python_value
from vktrace.jax_plugin._translation.operation import Operation
from vktrace.jax_plugin._translation.registry import rule
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.matmul import canonical_precision, contract
from vktrace.ops.promotion import wide_float

AxisPairs = tuple[Sequence[int], Sequence[int]]

_PRECISIONS = {"DEFAULT": "tensorfloat32", "HIGH": "tensorfloat32", "HIGHEST": "highest"}


def precision_of(op: Operation) -> str:
    """`DEFAULT` allows TensorFloat-32, as on CUDA. An algorithm gets the fastest way that is as accurate."""
    if (given := op.get("algorithm")) is not None:
        algorithm = stablehlo.DotAlgorithm(given)
        types = {str(algorithm.lhs_precision_type), str(algorithm.rhs_precision_type)}
        if algorithm.num_primitive_operations == 1:
            return "highest" if types & {"f32", "f64"} else "tensorfloat32"
        return "high" if (types, algorithm.num_primitive_operations) == ({"bf16"}, 3) else "highest"
    return canonical_precision([_PRECISIONS[name] for name in op.get("precision_config", ()) or ["DEFAULT"]])


def multiplicands(a: Tensor, b: Tensor, result: np.dtype) -> tuple[Tensor, Tensor, np.dtype]:
    """The operands of a product in one dtype that it takes, and the dtype that it should give."""
    if result == dtypes.BOOL and a.dtype == b.dtype == dtypes.BOOL:
        common = result = dtypes.INT32  # A count of the terms that are true.
    elif a.dtype == b.dtype and dtypes.COMPUTED_IN_FLOAT32.issuperset((a.dtype, result)):
        common = a.dtype
    elif result in dtypes.INTEGERS and dtypes.BITS.issuperset((a.dtype, b.dtype)):
        common = result  # Sums and products wrap around, so narrowing first changes nothing.
    else:
        inexact = {wide_float(result)} | dtypes.INEXACT.intersection((a.dtype, b.dtype))
        common = result = dtypes.promote(frozenset((each, False) for each in inexact))[0]
    return ew.convert(a, common), ew.convert(b, common), result


def _product(
    op: Operation, a: Tensor, b: Tensor, contracted: AxisPairs, batch: AxisPairs = ((), ())
) -> Tensor:
    a, b, dtype = multiplicands(a, b, op.result_type.dtype)
    return ew.convert(contract(a, b, contracted, batch, dtype, precision_of(op)), op.result_type.dtype)


@rule("stablehlo.dot_general")
def _dot_general(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    axes = stablehlo.DotDimensionNumbers(op["dot_dimension_numbers"])
    contracted = axes.lhs_contracting_dimensions, axes.rhs_contracting_dimensions
    batch = axes.lhs_batching_dimensions, axes.rhs_batching_dimensions
    shared, rank = len(batch[0]), op.result_type.ndim
    left_axes = range(shared, a.ndim - len(contracted[0]))
    if _last_axis_when_read(op) not in left_axes:
        return _product(op, a, b, contracted, batch)
    # JAX writes a weight's gradient as the transpose of a product. The swapped product needs none.
    swapped = _product(op, b, a, contracted[::-1], batch[::-1])
    first = rank - len(left_axes)
    return views.transpose(swapped, [*range(shared), *range(first, rank), *range(shared, first)])


def _last_axis_when_read(op: Operation) -> int | None:
    """The axis of the result that comes last, if all that reads the result is one transpose."""
    readers = [use.owner.operation for use in op.step.mlir.results[0].uses]
    if len(readers) != 1 or readers[0].name != "stablehlo.transpose" or not op.result_type.ndim:
        return None
    return python_value(readers[0].attributes["permutation"])[-1]


@rule("stablehlo.dot")
def _dot(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    return _product(op, a, b, ([a.ndim - 1], [0]))


@rule("stablehlo.einsum")
def _einsum(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    a, b, dtype = multiplicands(a, b, op.result_type.dtype)
    return ew.convert(
        jnp.einsum(op["einsum_config"], a, b, preferred_element_type=dtype), op.result_type.dtype
    )


@rule("stablehlo.unary_einsum")
def _unary_einsum(op: Operation, x: Tensor) -> Tensor:
    return ew.convert(jnp.einsum(op["einsum_config"], x), op.result_type.dtype)
