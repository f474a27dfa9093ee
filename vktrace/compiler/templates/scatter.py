"""The legal form of scatters, and the map for those with distinct places. `atomics.py` has the others."""

import math

from vktrace.compiler import sizes
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.index import variable
from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.passes.simplify import is_one_in_each_row
from vktrace.compiler.primitives import copy
from vktrace.compiler.target import Target
from vktrace.compiler.template import Operands, Template
from vktrace.compiler.templates.map import launch_items
from vktrace.compiler.templates.scan import running_totals
from vktrace.compiler.templates.sorting.whole import order_and_keys
from vktrace.core import dtypes
from vktrace.core.graph import Node
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, views
from vktrace.ops.promotion import widened_if_half
from vktrace.transforms.scalar_graphs import scalar_graph


@legal_form(indexing.scatter)
def _legal_form(target: Target, node: Node, *operands: Tensor) -> Tensor:
    return _scatter(target, *operands, **node.params)


def _scatter(target: Target, x: Tensor, updates: Tensor, *indices: Tensor, mode: str) -> Tensor:
    """The kernel takes [place, column] operands and one index. It needs distinct places or atomics."""
    places, count = math.prod(x.shape[: len(indices)]), indices[0].size
    place, inside = views.zeros(indices[0].type), indexing.in_range(x, indices)
    for index, length in zip(indices, x.shape, strict=False):
        place = place * length + index
    place = views.reshape(ew.select(inside, place, views.full(place.type, -1)), (count,))
    matrix, updates = (
        views.reshape(x, (places, x.size // places)),
        views.reshape(updates, (count, x.size // places)),
    )
    combine = indexing.SCATTER_MODES[mode]

    if is_one_in_each_row(x, indices):
        if combine is not None:
            old = widened_if_half(indexing.gather(matrix, place))
            updates, mode = ew.convert(combine(old, widened_if_half(updates)), x.dtype), "set"
    elif combine is None:
        # Of several updates to one place, keep the last.
        if 1 < count * count <= places:
            place = ew.select(indexing.is_repeated_later([place]), views.full(place.type, -1), place)
        elif count > 1:
            order = views.iota((count,))
            nobody = views.full(ArrayType((places,), dtypes.INT32), -1)
            is_last = indexing.gather(_scatter(target, nobody, order, place, mode="maximum"), place) == order
            place = ew.select(is_last, place, views.full(place.type, -1))
    elif count == 1 or x.itemsize == 8 or (target.deterministic and x.dtype in dtypes.FLOATS):
        place, totals = _fold_duplicates(combine, place, widened_if_half(updates), places, target)
        updates, mode = (
            ew.convert(combine(widened_if_half(indexing.gather(matrix, place)), totals), x.dtype),
            "set",
        )
    else:
        if _repays_sorting(matrix, updates, target):
            place, updates = _in_order(place, updates, places, target)
        if x.itemsize < 4:
            wide = dtypes.widened(x.dtype) if x.dtype in dtypes.FLOATS else dtypes.INT32
            matrix, updates = ew.convert(matrix, wide), ew.convert(updates, wide)
    return views.reshape(
        ew.convert(indexing.scatter(copy(matrix), updates, place, mode=mode), x.dtype), x.shape
    )


def _repays_sorting(matrix: Tensor, updates: Tensor, target: Target) -> bool:
    """In order, most rows are added to their neighbours in registers. Layers of a network share the sort."""
    model, (places, columns) = target.model, matrix.shape
    repeats = len(updates) >= model.scattered_run * places and 4 * matrix.size > target.shared_bytes
    return repeats and columns >= model.shortest_sorted_row and updates.size >= model.smallest_sorted_scatter


def _in_order(place: Tensor, updates: Tensor, places: int, target: Target) -> tuple[Tensor, Tensor]:
    order, keys = order_and_keys(ew.convert(place + 1, dtypes.UINT32), places.bit_length(), target)
    return ew.convert(keys, dtypes.INT32) - 1, indexing.gather(updates, order)


def _fold_duplicates(
    combine: ew.Elementwise, place: Tensor, updates: Tensor, places: int, target: Target
) -> tuple[Tensor, Tensor]:
    """Sort the updates by place and fold each run in a fixed order. All but a run's last get the place -1."""
    place, totals = _in_order(place, updates, places, target)

    def restarting(total: Tensor, at: Tensor, update: Tensor, later_at: Tensor) -> list[Tensor]:
        return [ew.select(at == later_at, combine(total, update), update), later_at]

    if len(place) > 1:
        operator = scalar_graph(restarting, [totals.dtype, place.dtype] * 2)
        totals, _ = running_totals(
            [totals, views.restore_axes(place, [1], totals.shape)], operator, 0, False, target
        )
    is_last = views.pad(place, [(-1, 1, 0)], -2) != place
    return ew.select(is_last, place, views.full(place.type, -1)), totals


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    (x, updates, places), block, conditions = node.inputs, Block(shader), list[str]()
    size, columns = updates.type.size, updates.type.shape[1]
    is_large = size >= shader.target.model.smallest_vector_map
    width = sizes.dividing_width(columns, min(8, 16 // x.type.dtype.itemsize)) if is_large else 1
    first = variable("item", size // width) * width
    place = variable(block.let("uint", f"uint({block.element(places, first // columns)})"), 1 << 32)
    index = block.confine(place, x.type.shape[0], conditions) * columns + first % columns
    for part in range(width):
        block.write(node.outputs[0], index + part, block.element(updates, first + part))
    block.flush(conditions)
    return launch_items(shader, size // width, body=block.text())


DISTINCT = Template(
    "map",
    (indexing.scatter,),
    _write,
    describe=lambda node, orders: node.params["mode"],
    plans=lambda mode, target: [None] if mode == "set" else [],
    operands=Operands.FORMULAS,
)
