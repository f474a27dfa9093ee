"""Every reduction folds the rows of a matrix. Long rows are folded in parts, and then the parts."""

import math

from vktrace.compiler import sizes
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.target import Target
from vktrace.compiler.template import Operands, Template
from vktrace.compiler.templates.rows.layout import choose_layout
from vktrace.compiler.templates.rows.passes import Passes
from vktrace.compiler.templates.rows.totals import total_slots
from vktrace.core.graph import Node
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.promotion import widened_if_half
from vktrace.ops.reductions import Reduction


@legal_form(Reduction)
def _legal_form(target: Target, node: Node, x: Tensor) -> Tensor:
    assert isinstance(node.primitive, Reduction)
    return fold_rows(node.primitive, x, node.params["axes"], target)


def fold_rows(primitive: Reduction, x: Tensor, axes: tuple[int, ...], target: Target) -> Tensor:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [x.shape[axis] for axis in kept]
    rows, columns = math.prod(shape), math.prod(x.shape[axis] for axis in axes)
    matrix = views.reshape(views.transpose(x, [*kept, *axes]), (rows, columns))
    is_strided = any(x.shape[axis] > 1 for axis in kept if axis > max(axes))
    parts, length = _parts(rows, columns, is_strided, target)
    if parts == 1:
        return views.reshape(primitive.over(matrix, [1]), shape)
    pieces = views.move_axis(
        views.split_axis(widened_if_half(matrix), 1, parts, length, primitive.identity(x.dtype)), 1, 0
    )
    partial = views.reshape(primitive.over(views.reshape(pieces, (parts * rows, length)), [1]), (parts, rows))
    return views.reshape(ew.convert(fold_rows(primitive, partial, (0,), target), x.dtype), shape)


def _parts(rows: int, columns: int, is_strided: bool, target: Target) -> tuple[int, int]:
    """Into how many parts of what length to split rows, so that few outputs still occupy the device."""
    model = target.model
    if is_strided:
        groups, longest = sizes.ceil_div(rows, model.lanes), sizes.MAX_STRIDED_ROW_LENGTH
        worthwhile, shortest = model.shallowest_split, model.shortest_part // model.lanes
    else:
        groups, longest = rows, sizes.MAX_ROW_LENGTH
        worthwhile, shortest = model.small_size, model.shortest_part
    filling_device = model.folding_groups_per_core * target.cores // groups
    wanted = min(filling_device, columns // shortest) if columns > worthwhile else 1
    return sizes.split_length(columns, max(wanted, sizes.ceil_div(columns, longest)), 8)


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    lanes, height, _, threads, _ = layout = choose_layout(shader)
    passes = Passes(shader, layout)
    bands, shuffles = passes.rows // height, passes.shuffled > 1
    threads = min(threads, max(sizes.power_of_two_above(bands) * lanes, shader.target.subgroup_size or 1))
    return shader.launch(
        sizes.ceil_div(bands, threads // lanes),
        subgroups=shuffles,
        shared=passes.shared(threads),
        shuffles=int(shuffles),
        threads=threads,
        rows=passes.text(),
        **total_slots(shader),
    )


ROWS = Template("rows", (Reduction,), _write, operands=Operands.FORMULAS)
