"""The template for depthwise convolutions and their filters' gradients, which reuses pixels in registers."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.fusion.access import Survey
from vktrace.compiler.fusion.roots import Roots
from vktrace.compiler.fusion.walk import Place, Walk
from vktrace.compiler.index import Index, ravel, unravel, variable
from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.passes.lines import filter_lines, line_filter_gradient
from vktrace.compiler.sizes import ceil_div, dividing_width, workgroup_size
from vktrace.compiler.target import Target
from vktrace.compiler.template import Epilogues, Operands, Template
from vktrace.core.dtypes import FLOAT32
from vktrace.core.graph import Node, Value
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops.elementwise import convert
from vktrace.ops.reductions import reduce_sum

THREADS, MAX_TURNS = 128, 256
# All loads of so small a filter can be in flight at once.
MAX_UNROLLED_TAPS = 9
# By their bytes: the views and the GLSL types of vectors of words.
_VECTORS = {4: ("Word", "uint"), 8: ("Pair", "uvec2"), 16: ("Quad", "uvec4")}

# `line_filter_gradient` in float32, with a first axis for `parts` shares of the strips.
partial_gradients = Primitive(
    "partial_filter_gradients",
    infer=lambda lines, cotangent, parts, size, **_: ArrayType(
        (parts, lines.shape[0], lines.shape[2], size, lines.shape[4]), FLOAT32
    ),
)


class Strips(NamedTuple):
    """An invocation has `width` channels of `length` neighbouring results."""

    width: int
    length: int
    per_row: int


def _enough_invocations(target: Target) -> int:
    """Half the usual number, since each has many loads in flight."""
    return target.cores * target.model.invocations_per_core // 2


def _strips(results: Sequence[int], size: int, stride: int, target: Target) -> Strips:
    """Of those that fit the registers and still occupy the device, the ones with the least work."""
    (groups, rows, columns, channels), model = results, target.model
    widest, most_totals = model.depthwise_strip
    width = dividing_width(channels, widest)
    while width > 1 and width * size > max(most_totals, 32):
        width //= 2
    filling = groups * rows * columns * channels // (width * _enough_invocations(target))
    # Long filters repay longer strips, and a stride fills the registers with pixels.
    most_totals = most_totals * (2 if size >= 7 else 1) // min(stride, 2)
    longest = max(min(most_totals // width, filling, 16), 1)

    def instructions(length: int) -> int:
        loads = min((length - 1) * stride + size, length * size) + size
        return ceil_div(columns, length) * (length * size + 3 * loads)

    # With no channels to make vectors, the pixels do, and so each strip must start at a whole one.
    lengths = [n for n in range(1, longest + 1) if channels > 1 or n & (n - 1) == 0]
    length = min(lengths, key=instructions)
    return Strips(width, length, ceil_div(columns, length))


@legal_form(line_filter_gradient)
def _in_parts(target: Target, node: Node, lines: Tensor, cotangent: Tensor) -> Tensor:
    """The filters are too few to occupy the device, so each part sums some of the strips."""
    window = {name: node.params[name] for name in ("size", "stride", "dilation")}
    strips = _strips(cotangent.shape, window["size"], window["stride"], target)
    groups, rows, count, _, channels = lines.shape
    steps, invocations = rows * strips.per_row, _enough_invocations(target)
    filling = ceil_div(invocations, groups * count * channels // strips.width)
    parts = ceil_div(steps, min(ceil_div(steps, filling), MAX_TURNS))
    parts = ceil_div(parts, side := _side_by_side(channels // strips.width, target)) * side
    return convert(
        reduce_sum.over(partial_gradients(lines, cotangent, parts=parts, **window), [0]), node.params["dtype"]
    )


def _side_by_side(chunks: int, target: Target) -> int:
    """The strips that neighbouring invocations take, if the channels are too few to fill a cache line."""
    return max(target.model.lanes // 2 // chunks, 1)


def _largest_divisor(count: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if count % n == 0)


def _run_in_memory(walk: Walk, value: Value, first: Index, width: int) -> Place | None:
    """Where `width` neighbours lie, if they are one aligned vector of words."""
    found = [walk.locate_root(value, first + n) for n in range(width)]
    start = found[0]
    if (
        start is None
        or start.offset % width != Index()
        or width * start.root.type.dtype.itemsize not in _VECTORS
    ):
        return None
    return start if found == [start._replace(offset=start.offset + n) for n in range(width)] else None


def _load(
    block: Block, array: str, value: Value, at: Sequence[Index], width: int, conditions: list[str]
) -> None:
    """Fill `array` with neighbouring channels, or with zeros unless the conditions hold."""
    first = ravel(at, value.type.shape)
    if width > 1 and (place := _run_in_memory(block, value, first, width)):
        # One test serves the whole vector, and nothing waits for the bits until they are used.
        dtype, name = place.root.type.dtype, block.fresh("x")
        (view, kind), per_word = _VECTORS[width * dtype.itemsize], 4 // dtype.itemsize
        load = f"Read{view}({block.shader.buffer(place.root)}).at[{place.offset // width}]"
        test = " && ".join([*conditions, *place.conditions]) or "true"
        block.lines += [f"{kind} {name} = {kind}(0u);", f"if ({test}) {name} = {load};"]
        words = [name] if kind == "uint" else [f"{name}.{part}" for part in "xyzw"]
        names = [scalars.from_bits(words[n // per_word], dtype, n % per_word) for n in range(width)]
    else:
        names = [block.element(value, first + n) for n in range(width)]
        names = [block.unless_outside(conditions, name, 0, value.type.dtype) for name in names]
    block.lines.append(" ".join(f"{array}[{n}] = {name};" for n, name in enumerate(names)))


def _load_pixels(block: Block, node: Node, strips: Strips, at: Sequence[Index]) -> dict[str, Any]:
    """Those under one strip, where `at` has the strip's number for a pixel's. Returns the slots for them."""
    lines, (*line, strip, channel) = node.inputs[0], at
    size, stride, dilation = (node.params[name] for name in ("size", "stride", "dilation"))
    # Windows that lie far apart, or whose taps do, share no pixels and are held one after the other.
    overlap = (strips.length - 1) * stride + (size - 1) * dilation < strips.length * size
    steps = (stride, dilation) if overlap else (size, 1)
    meetings = itertools.product(range(strips.length), range(size))
    offsets = {j * steps[0] + k * steps[1]: j * stride + k * dilation for j, k in meetings}
    for place, offset in sorted(offsets.items()):
        conditions: list[str] = []
        pixel = block.confine(strip * (strips.length * stride) + offset, lines.type.shape[3], conditions)
        _load(block, f"pixels[{place}]", lines, [*line, pixel, channel], strips.width, conditions)
    return {"pixels": max(offsets) + 1, "place": f"j * {steps[0]}u + k * {steps[1]}u"}


def _launch(shader: Shader, node: Node, strips: Strips, item: Index, results: int, **slots: Any) -> Launch:
    threads, items = workgroup_size(shader.target, THREADS), item.high + 1
    return shader.launch(
        ceil_div(items, threads),
        flops=2 * results * node.inputs[0].type.shape[2] * node.params["size"],
        threads=threads,
        items=items,
        width=strips.width,
        strip=strips.length,
        taps=node.params["size"],
        **slots,
    )


def _write_forward(shader: Shader, node: Node) -> Launch:
    filters, result, target = node.inputs[1], node.outputs[0].type, shader.target
    (groups, rows, columns, channels), (_, count, size, _) = result.shape, filters.type.shape
    width, length, _ = strips = _strips(result.shape, size, node.params["stride"], target)
    # A workgroup takes some channels of neighbouring rows, which read the same lines, through the same cache.
    chunks = channels // width
    lanes = _largest_divisor(chunks, target.model.lanes)
    lanes = lanes if 4 * lanes >= target.model.lanes else chunks
    height = _largest_divisor(rows, 16) if _side_by_side(chunks, target) <= 2 else 1
    order = (groups, rows // height, strips.per_row, chunks // lanes, height, lanes)
    item = variable("item", groups * rows * strips.per_row * chunks)
    group, band, strip, section, row, lane = unravel(item, order)
    row, channel, line = band * height + row, (section * lanes + lane) * width, variable("turn", count)

    load, store = Block(shader), Block(shader)
    for tap in range(size):
        _load(load, f"taps[{tap}]", filters, [group, line, Index(tap), channel], width, [])
    slots = _load_pixels(load, node, strips, [group, row, line, strip, channel])

    def column(j: int) -> tuple[list[str], Index]:
        conditions: list[str] = []
        return conditions, store.confine(strip * length + j, columns, conditions)

    for conditions, alike in itertools.groupby(
        enumerate(list(map(column, range(length)))), lambda x: x[1][0]
    ):
        for (j, (_, own)), c in itertools.product(list(alike), range(width)):
            store.finish(ravel([group, row, own, channel + c], result.shape), f"strip[{j}][{c}]")
        store.flush(conditions)
    slots |= {"gradient": 0, "exists": "", "turns": count, "load": load.text(), "store": store.text()}
    hint = "[[unroll]]" if count * size <= MAX_UNROLLED_TAPS else "[[dont_unroll]]"
    return _launch(shader, node, strips, item, result.size, loop_hint=hint, **slots)


def _write_gradient(shader: Shader, node: Node) -> Launch:
    cotangent, result = node.inputs[1], node.outputs[0].type
    (parts, groups, count, size, channels), (_, rows, columns, _) = result.shape, cotangent.type.shape
    width, length, _ = strips = _strips(cotangent.type.shape, size, node.params["stride"], shader.target)
    side, steps = _side_by_side(channels // width, shader.target), rows * strips.per_row
    item, turns = variable("item", result.size // (size * width)), ceil_div(steps, parts)
    group, outer, line, inner, chunk = unravel(item, (groups, parts // side, count, side, channels // width))
    part, channel = outer * side + inner, chunk * width

    load, store = Block(shader), Block(shader)
    step = variable("turn", turns) * parts + part
    row, strip = unravel(load.confine(step, steps, []), (rows, strips.per_row))
    for j in range(length):
        column = load.confine(strip * length + j, columns, [])
        _load(load, f"strip[{j}]", cotangent, [group, row, column, channel], width, [])
    slots = _load_pixels(load, node, strips, [group, row, line, strip, channel])
    for tap, c in itertools.product(range(size), range(width)):
        store.finish(ravel([part, group, line, Index(tap), channel + c], result.shape), f"taps[{tap}][{c}]")
    tests = [f"{step} < {steps}u"] * (step.high >= steps)
    tests += [f"({step}) % {strips.per_row}u * STRIP + j < {columns}u"] * (columns % length > 0)
    slots |= {
        "gradient": 1,
        "exists": " && ".join(tests) or "true",
        "load": load.text(),
        "store": store.text(),
    }
    return _launch(
        shader, node, strips, item, cotangent.type.size, turns=turns, loop_hint="[[dont_unroll]]", **slots
    )


def _store_filters(roots: Roots, node: Node) -> None:
    """Every invocation loads its filters, so those that keep their channels apart are copied first."""
    filters = node.inputs[1]
    width = dividing_width(filters.type.shape[-1], 4)
    if node.primitive is filter_lines and width > 1 and filters.type.shape[0] == 1:
        first = variable("chunk", filters.type.size // width) * width
        if _run_in_memory(Survey(roots), filters, first, width) is None:
            roots.add(filters, "its reader can then load vectors")


DEPTHWISE = Template(
    "depthwise",
    (filter_lines, partial_gradients),
    lambda shader, node, plan: (_write_forward if node.primitive is filter_lines else _write_gradient)(
        shader, node
    ),
    operands=Operands.VIEWS,
    store_operands=_store_filters,
    epilogues=Epilogues.FORMULAS,
)
