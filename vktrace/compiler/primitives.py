"""Primitives that exist only inside the compiler, where nothing is differentiated any more."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node
from vktrace.core.primitive import Primitive, constant
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops.checks import replaced
from vktrace.ops.elementwise import Elementwise, elementwise
from vktrace.ops.indexing import scatter, update_slice
from vktrace.ops.view_family import View, view
from vktrace.ops.views import concatenate, concatenate_p, cut_axis, iota_p, reshape, with_batch_axis
from vktrace.transforms.scalar_graphs import apply_to_arrays
from vktrace.transforms.subgraphs import split

# A cheaper formula holds no function whose last digits could differ between two kernels.
LEAST_INEXACT_COST = 4

# A concatenation along an axis of up to this length is left to invocations that own the axis.
MAX_SHORT_PIECES = 28

# Its result always gets memory of its own, unless it can take over its operand's.
copy = elementwise("copy", dtypes=dtypes.ALL, numpy=lambda x: x, glsl="{x}", cost=0)

# A product reads this from memory, though it would have read the operand through its views.
rearranged = elementwise("rearranged", dtypes=dtypes.ALL, numpy=lambda x: x, glsl="{x}", cost=0)

# `x + y * z`, in which the product need not be rounded.
add_product = elementwise(
    "add_product",
    dtypes=dtypes.NUMBERS,
    numpy=lambda x, y, z: x + y * z,
    glsl={dtypes.FLOATS: "np_add_product({x}, {y}, {z})", dtypes.INTEGERS: "{x} + {y} * {z}"},
)

# Folds the last axis of its operands, which have one shape, within one invocation: from `start`, each
# total is `step(the last total, *the next elements)`. Its dtype is never a 16-bit float.
serial_fold = Primitive(
    "serial_fold",
    infer=lambda x, *others, step, start: x.with_shape(x.shape[:-1]),
    numpy=lambda *operands, step, start: functools.reduce(
        lambda total, elements: step.numpy(total, *elements),
        zip(*(np.moveaxis(x, -1, 0) for x in operands), strict=True),
        np.full(operands[0].shape[:-1], start, operands[0].dtype),
    ),
)

# Element i along `axis` is the operand's element i + `distance`, going round.
rotate: View = view(
    "rotate",
    infer=lambda x, axis, distance: x,
    numpy=lambda x, axis, distance: np.roll(x, -distance, axis),
    locate=lambda guide, at, x, axis, distance: replaced(
        at, axis, (at[axis] + distance) % x.type.shape[axis]
    ),
    is_plain=True,
    transpose=lambda cotangent, out, x, axis, distance: rotate(
        cotangent, axis=axis, distance=x.shape[axis] - distance
    ),
)

# The outputs of `body`, which are reductions or products of values with an element for each pair of two sets.
# With `is_total` they fold a whole set. Otherwise there is one, which folds each pair's coordinates.
all_pairs = Primitive("all_pairs", infer=lambda *sources, body, is_total: body.output_types)

# Memory whose contents do not matter.
empty = Primitive("empty", infer=lambda type: type)

# Both loops take the body's constants and then its carry, and return the carry.
# `repeat` runs `count` times; `repeat_while` runs while the first of the carry, an int32, is 1.
repeat = Primitive("repeat", infer=lambda *operands, body, count: body.output_types)
repeat_while = Primitive("repeat_while", infer=lambda *operands, body: body.output_types)
# One dispatch of a kernel from `whole_loops`. Its last operands become its results.
loop_kernel = Primitive("loop_kernel", infer=lambda *operands, kernel, results: operands[-results:])

# A `cond` whose first `carried` results are its last operands, which each branch updates where they are.
cond_in_place = Primitive(
    "cond_in_place", infer=lambda *operands, branches, carried: branches[0].output_types
)

# Sorts every `run` keys along the last axis, and gives them with the positions that they came from.
sort_runs = Primitive("sort_runs", infer=lambda keys, run: [keys, keys.with_dtype(dtypes.INT32)])
# One round of a merge sort of (keys, order) along the last axis: `ways` sorted runs become one.
merge_runs = Primitive("merge_runs", infer=lambda keys, order, run, ways: [keys, order])
# Like `sort_runs`, for uint32 keys of which only the lowest `bits` are used. It gives (order, keys).
sort_tiles = Primitive("sort_tiles", infer=lambda keys, tile, bits: [keys.with_dtype(dtypes.INT32), keys])
# For each row of keys: how often each `tile` keys have each value in the byte at `shift`.
count_digits = Primitive(
    "count_digits",
    infer=lambda keys, tile, shift: keys.with_shape(
        (keys.size // keys.shape[-1], -(-keys.shape[-1] // tile), 256)
    ),
)
# Sorts (order, keys) by that byte, given the running totals of those counts over the tiles.
# In the place of the order it takes any payload of up to 32 bits.
move_by_digit = Primitive("move_by_digit", infer=lambda order, keys, totals, tile, shift: [order, keys])

# `take_along_last(x, argsort(keys))`.
sorted_by = Primitive("sorted_by", infer=lambda keys, x: x)

# The first `count` of `argsort(keys)`, or with `from_end` the last.
order_end = Primitive(
    "order_end",
    infer=lambda keys, count, from_end: keys.with_shape((*keys.shape[:-1], count)).with_dtype(dtypes.INT32),
)
# `argsort(keys)[rows, ranks]`, for a matrix of keys and two vectors that are in range.
# Like attention it is a composite, whose legal form leaves scatters and reductions behind.
order_at = Primitive("order_at", infer=lambda keys, rows, ranks: ranks, has_kernel=True)
# The same, where `keys` has one short row of uint32 for each rank.
find_rank = Primitive("find_rank", infer=lambda keys, ranks, bits: ranks)

# Both take the arrays of a state, each [sheet, position, column], and fold positions with `operator`.
# `fold_spans` gives the total of each `span` positions but the last ones. `scan_spans` gives every running
# total. If there are several spans, its further operands are the running totals of those totals.
fold_spans = Primitive(
    "fold_spans",
    infer=lambda *xs, operator, reverse, span: [
        x.with_shape((x.shape[0], (x.shape[1] - 1) // span, x.shape[2])) for x in xs
    ],
)
scan_spans = Primitive("scan_spans", infer=lambda *xs, operator, reverse, span: xs[: len(operator.outputs)])


def _lines_type(real: ArrayType, imag: ArrayType, roots: ArrayType, count: int) -> list[ArrayType]:
    return [real.with_shape((real.shape[0], count, real.shape[2]))] * 2


def merged_batch(
    primitive: Primitive, operands: Sequence[Tensor], size: int, *shared: Tensor, **params: Any
) -> Any:
    """The rule for `vmap` of a primitive whose first axis is a batch already."""
    merged = [reshape(x, (size * x.shape[1], *x.shape[2:])) for x in operands]
    results = primitive.bind([*merged, *shared], params)
    return [reshape(x, (size, len(x) // size, *x.shape[1:])) for x in results], [True] * len(results)


# `fourier` along the middle axis of [sheet, point, column], by parts. `roots` holds the roots of unity.
fourier_lines: Primitive = Primitive(
    "fourier_lines",
    infer=_lines_type,
    joint_batch=lambda operands, batched, size, count: merged_batch(
        fourier_lines, with_batch_axis(operands[:2], batched[:2], size), size, operands[2], count=count
    ),
)


def _in_registers_types(*operands: ArrayType, body: Graph, counts: tuple[int, ...]) -> list[ArrayType]:
    groups = zip(split(body.output_types, *counts), counts, strict=False)
    return [ArrayType((operands[0].shape[0], count), group[0].dtype) for group, count in groups]


def _column_by_column(*operands: Tensor, body: Graph, counts: tuple[int, ...]) -> list[Tensor]:
    columns = apply_to_arrays(body, [cut_axis(x, 1, n, n + 1) for x in operands for n in range(x.shape[1])])
    return [concatenate(group, 1) for group in split(columns, *counts)[:-1]]


# `body`, a graph of scalars, for each row of the operands. Its inputs are those rows one after the other, and
# its outputs make rows of the lengths `counts`. One invocation does it all.
in_registers: Primitive = Primitive(
    "in_registers",
    infer=_in_registers_types,
    expand=_column_by_column,
    has_kernel=True,
    joint_batch=lambda operands, batched, size, **params: merged_batch(
        in_registers, with_batch_axis(operands, batched, size), size, **params
    ),
)


def _partial_type(x: ArrayType, length: int) -> ArrayType:
    return x.with_shape((x.shape[0], x.shape[2], -(-x.shape[1] // length)))


# Both take float32 [sheet, row, column], and give [sheet, column, part] for parts of `length` rows.
column_sums = Primitive("column_sums", infer=lambda *xs, length: [_partial_type(x, length) for x in xs])
# A part's sum, its first row, the mean distance from that row, and the squared distances from the mean.
column_moments = Primitive("column_moments", infer=lambda x, length: [_partial_type(x, length)] * 4)


def is_formula(node: Node) -> bool:
    """Whether each element of its result can be computed alone, by whichever kernel wants it."""
    primitive = node.primitive
    if primitive is constant:
        return not node.outputs[0].type.shape
    return isinstance(primitive, Elementwise | View) or primitive in (concatenate_p, iota_p, serial_fold)


def overwritten(node: Node) -> range:
    """The operands whose memory the node turns into its results, in order. Each of them is a `copy`."""
    if node.primitive in (update_slice, scatter):
        return range(1)
    if node.primitive in (repeat, repeat_while, loop_kernel):
        return range(len(node.inputs) - len(node.outputs), len(node.inputs))
    if node.primitive is cond_in_place:
        return range(len(node.inputs) - node.params["carried"], len(node.inputs))
    return range(0)
