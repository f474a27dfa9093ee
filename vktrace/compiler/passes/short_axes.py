"""Unrolls reductions and products over a few elements, so that they fuse as elementwise work does.

A `serial_fold` is written out element by element. Its result is a root, whose readers usually want it at
several elements, and `fusion/bundles.py` lets them join its group.
"""

import math
from collections.abc import Sequence

import numpy as np

from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.passes.simplify import producer
from vktrace.compiler.primitives import add_product, serial_fold
from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.matmul import matmul_p, swap_last
from vktrace.ops.promotion import widened_if_half
from vktrace.ops.reductions import Reduction, reduce_sum
from vktrace.ops.view_family import View
from vktrace.ops.windows import windows_p

# How many nodes may lie between a reduction and the windows that it folds.
MAX_WAY_TO_WINDOWS = 8


def unroll(node: Node, operands: Sequence[Tensor], model: DeviceModel) -> Tensor | None:
    """A rewrite for `simplify`."""
    if isinstance(node.primitive, Reduction):
        (x,), count = operands, node.outputs[0].type.size
        length = x.size // count
        # A few longer rows are done sooner by several lanes each.
        is_worthwhile = 2 * length <= model.longest_short_axis or count >= model.fewest_serial_rows
        if model.is_short(length, count) and is_worthwhile and not _slides(x):
            return fold_serially(node.primitive, x, node.params["axes"])
    elif node.primitive is matmul_p and _is_small_product(*operands, model=model):
        return multiply_serially(*operands, dtype=node.outputs[0].type.dtype)
    return None


def _slides(x: Tensor) -> bool:
    """Neighbouring windows share their elements, which the template for rows makes use of."""
    assert isinstance(x, Tracer)
    values: set[Value] = {x.value}
    for _ in range(MAX_WAY_TO_WINDOWS):
        nodes = [node for node in map(x.recorder.producers.get, values) if node]
        if any(node.primitive is windows_p for node in nodes):
            return True
        formulas = (node for node in nodes if isinstance(node.primitive, ew.Elementwise | View))
        values = {value for node in formulas for value in node.inputs if value.type.size >= x.size}
    return False


def _is_small_product(a: Tensor, b: Tensor, *, model: DeviceModel) -> bool:
    """A tile pays once an element that it has loaded serves many others."""
    depth, (fewer, more) = a.shape[-1], sorted((a.shape[-2], b.shape[-1]))
    if not model.is_short(depth, math.prod(a.shape[:-2]) * more):
        return False
    most = model.most_serial_half_products if a.dtype in dtypes.HALVES else model.most_serial_products
    return depth <= model.deepest_serial_product or (depth * fewer <= most and fewer <= model.largest_bundle)


def fold_serially(reduction: Reduction, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A reduction as a `serial_fold`."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes)]

    def in_rows(y: Tensor) -> Tensor:
        return views.reshape(views.transpose(widened_if_half(y), [*kept, *axes]), shape)

    # Squares cannot cancel, so nothing depends on their being rounded before they are added.
    if reduction is reduce_sum and (factor := _squared(x)) is not None:
        total = serial_fold(in_rows(factor), in_rows(factor), step=add_product, start=0)
    else:
        rows = in_rows(x)
        total = serial_fold(rows, step=reduction.combine, start=reduction.identity(rows.dtype))
    return total if total.dtype == x.dtype else ew.convert(total, x.dtype)


def _squared(x: Tensor) -> Tensor | None:
    found = producer(x, ew.multiply)
    factors = {factor.value for factor in found.operands if isinstance(factor, Tracer)} if found else ()
    return found.operand if found and len(factors) == 1 else None


def stretched_factors(a: Tensor, b: Tensor) -> list[Tensor]:
    """The operands of a matrix product, both as `[..., rows, columns, depth]`."""
    shape = (*a.shape[:-1], b.shape[-1], a.shape[-1])
    return [
        views.restore_axes(widened_if_half(a), [a.ndim - 1], shape),
        views.restore_axes(swap_last(widened_if_half(b)), [a.ndim - 2], shape),
    ]


def multiply_serially(a: Tensor, b: Tensor, *, dtype: np.dtype) -> Tensor:
    """A matrix product as a `serial_fold`."""
    total = serial_fold(*stretched_factors(a, b), step=add_product, start=0)
    return total if total.dtype == dtype else ew.convert(total, dtype)
