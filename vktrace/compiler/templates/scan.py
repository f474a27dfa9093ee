"""The template for running totals of any associative operator, whose state is a few scalars.

A workgroup runs along whole lines, in one pass over memory. Lines that are too few to occupy the device are
cut into *spans*: one kernel folds each span, the totals are scanned, and each span then starts from its own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from vktrace.compiler import sizes
from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.index import Index, ravel, variable
from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.primitives import fold_spans, scan_spans
from vktrace.compiler.target import Target
from vktrace.compiler.template import Epilogues, Operands, Shared, Template
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.primitive import constant
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.transforms.associative import associative_scan_p, words_each

# An invocation's loops stay short, for the watchdog and for lavapipe.
MAX_TURNS = 256
# Fewer turns are over sooner than two more dispatches.
MOST_UNSPLIT_TURNS = 8


class Layout(NamedTuple):
    threads: int
    lanes: int
    side_by_side: int
    run: int

    @property
    def turn(self) -> int:
        """The positions of a line that a turn covers."""
        return self.lanes * self.run


def _state_bytes(operator: Graph) -> int:
    return 4 * len(operator.outputs) * words_each(operator.output_types)


def _layout(shape: Sequence[int], operator: Graph, target: Target) -> Layout:
    (sheets, length, columns), model, words = shape, target.model, _state_bytes(operator) // 4
    # Along memory, neighbouring invocations are a run apart, so a longer one would waste sectors.
    run = min(model.scanned_run // (2 if columns == 1 else 1), sizes.power_of_two_above(length))
    while run > 2 and run * words > 2 * model.most_row_elements:
        run //= 2
    is_wide = columns >= model.lanes and run * words <= model.usual_row_elements
    most = sizes.workgroup_size(target, model.invocations_per_core if is_wide else None)
    while 2 * most * _state_bytes(operator) > target.shared_bytes:
        most //= 2
    side_by_side = min(model.lanes, sizes.power_of_two_above(columns), most)
    lanes = min(most // side_by_side, sizes.power_of_two_above(sizes.ceil_div(length, run)))
    # More lanes mean more rounds among them, so they need only fill the device and read whole cache lines.
    filling_device = sizes.ceil_div(target.cores * model.invocations_per_core, sheets * columns)
    lanes = min(lanes, sizes.power_of_two_above(max(filling_device, model.lanes // side_by_side)))
    return Layout(max(lanes * side_by_side, min(most, model.usual_workgroup)), lanes, side_by_side, run)


@legal_form(associative_scan_p)
def _legal_form(target: Target, node: Node, *xs: Tensor) -> list[Tensor]:
    return running_totals(xs, target=target, **node.params)


def running_totals(
    xs: Sequence[Tensor], operator: Graph, axis: int, reverse: bool, target: Target
) -> list[Tensor]:
    """`operator` takes the scalars of an earlier state and of a later one. `xs` have one shape."""
    original = xs[0].shape
    sheets, length, columns = shape = (
        math.prod(original[:axis]),
        original[axis],
        math.prod(original[axis + 1 :]),
    )
    operands, layout = [views.reshape(x, shape) for x in xs], _layout(shape, operator, target)
    turns, groups = (
        sizes.ceil_div(length, layout.turn),
        sizes.ceil_div(sheets * columns * layout.lanes, layout.threads),
    )
    if turns > MOST_UNSPLIT_TURNS and 2 * groups < target.cores:
        turns = sizes.ceil_div(turns, target.cores * target.model.folding_groups_per_core // groups)
    span = min(turns, MAX_TURNS) * layout.turn
    params = {"operator": operator, "reverse": reverse, "span": span}
    if span < length:
        operands += running_totals(fold_spans.bind(operands, params), operator, 1, False, target)
    return [views.reshape(x, original) for x in scan_spans.bind(operands, params)]


def _combine(shader: Shader, operator: Graph) -> str:
    block, count = Block(shader), len(operator.outputs)
    fields = [f"{side}.field{number}" for side in ("earlier", "later") for number in range(count)]
    names = {
        x: block.let(scalars.glsl_type(x.type.dtype), field)
        for x, field in zip(operator.inputs, fields, strict=True)
    }
    for node in operator.nodes:
        (result,) = node.outputs
        if node.primitive is constant:
            names[result] = block.constant(node.params["value"].to_host(), result.type.dtype)
        else:
            names[result] = block.apply(node, [names[x] for x in node.inputs])
    block.lines.append(
        f"return State({', '.join(block.exact(names[x], x.type.dtype) for x in operator.outputs)});"
    )
    return block.text()


def _state_at(block: Block, arrays: Sequence[Value], index: Index) -> str:
    return f"State({', '.join(block.exact(block.element(x, index), x.type.dtype) for x in arrays)})"


def _run_places(block: Block, node: Node, run: int) -> list[tuple[Index, list[str]]]:
    """The index of each element of an invocation's run, and the conditions for it to exist."""
    sheets, length, columns = shape = node.inputs[0].type.shape
    number, places = variable("run", sizes.round_up(length, node.params["span"]) // run), []
    for item in range(run):
        conditions: list[str] = []
        position = block.confine(number * run + item, length, conditions)
        position = length - 1 - position if node.params["reverse"] else position
        places.append(
            (ravel([variable("sheet", sheets), position, variable("column", columns)], shape), conditions)
        )
    return places


def _span_place(totals: Value) -> Index:
    shape = totals.type.shape
    return ravel([variable(*pair) for pair in zip(("sheet", "span", "column"), shape, strict=True)], shape)


def _store(shader: Shader, node: Node, run: int) -> str:
    block = Block(shader)
    if node.primitive is fold_spans:
        places = {run - 1: (_span_place(node.outputs[0]), list[str]())}
    else:
        places = dict(enumerate(_run_places(block, node, run)))
    for item, (index, conditions) in places.items():
        block.finish(index, f"items[{item}].field0")
        for number, result in enumerate(node.outputs[1:], 1):
            if result in shader.fusion.stored:
                block.write(result, index, f"items[{item}].field{number}")
        # Elements that exist or not together are stored together, as vectors.
        if item + 1 not in places or places[item + 1][1] != conditions:
            block.flush(["is_real", *conditions])
    return block.text()


def _write(shader: Shader, node: Node, layout: Layout) -> Launch:
    operator, span, count = node.params["operator"], node.params["span"], len(node.outputs)
    (sheets, length, columns), starts = node.inputs[0].type.shape, node.inputs[count:]
    spans = sizes.ceil_div(length, span) - (node.primitive is fold_spans)
    load, load_start = Block(shader), Block(shader)
    for item, (index, _) in enumerate(_run_places(load, node, layout.run)):
        load.lines.append(f"items[{item}] = {_state_at(load, node.inputs[:count], index)};")
    unused = f"State({', '.join(scalars.constant(0, x.type.dtype) for x in node.outputs)})"
    load_start.lines.append(
        f"return {_state_at(load_start, starts, _span_place(starts[0])) if starts else unused};"
    )
    lines = sheets * spans * columns
    return shader.launch(
        sizes.ceil_div(lines, layout.threads // layout.lanes),
        totals_only=int(node.primitive is fold_spans),
        turns=span // layout.turn,
        lines=lines,
        spans=spans,
        columns=columns,
        state=" ".join(f"{scalars.glsl_type(x.type.dtype)} field{n};" for n, x in enumerate(node.outputs)),
        combine=_combine(shader, operator),
        load=load.text(),
        load_start=load_start.text(),
        store=_store(shader, node, layout.run),
        **layout._asdict(),
    )


SCAN = Template(
    "scan",
    (fold_spans, scan_spans),
    _write,
    describe=lambda node, orders: (node.inputs[0].type.shape, node.params["operator"]),
    plans=lambda problem, target: [_layout(problem[0], problem[1], target)],
    shared=lambda problem, layout, target: [
        Shared("totals", "State", _state_bytes(problem[1]), (2, layout.threads))
    ],
    operands=Operands.FORMULAS,
    epilogues=Epilogues.FORMULAS,
    optional_results=lambda node: node.outputs[1:],
)
