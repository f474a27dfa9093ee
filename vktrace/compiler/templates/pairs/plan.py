"""What a kernel for all pairs computes, and how its invocations share that out."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from vktrace.compiler.passes.pair_values import MAX_UNROLLED_DEPTH
from vktrace.compiler.primitives import serial_fold
from vktrace.compiler.sizes import ceil_div, power_of_two_above, split_length
from vktrace.compiler.target import Target
from vktrace.core.graph import Graph
from vktrace.core.primitive import Primitive
from vktrace.core.types import ArrayType
from vktrace.ops.elementwise import Elementwise
from vktrace.ops.reductions import Reduction
from vktrace.ops.views import pad_p

THREADS = 128
# Eight neighbours that each store four float32 fill a cache line.
USUAL_ACROSS = 8
# The elements that the loop of a deep fold takes in each round.
DEPTH_PER_ROUND = 4
# A bound on the steps for one patch, all of which are written out.
MAX_PATCH_NODES = 640
# Each invocation's loops stay far below the 65,535 iterations that lavapipe allows.
MAX_ITERATIONS = 8192
# Fewer turns would not repay merging their totals.
LEAST_TURNS = 8
# How often the workgroups should fill the device, so that the last ones do not leave it idle for long.
WAVES = 4
ROWS, COLUMNS = 1, 2


@dataclass(frozen=True)
class PairFormulas:
    """A graph whose outputs are `[sheets, rows, columns, a few]`. Equal ones can share a kernel."""

    graph: Graph = field(compare=False)
    structure: Hashable = field(repr=False)

    @staticmethod
    def of(graph: Graph) -> "PairFormulas":
        values = [*graph.inputs, *(node.outputs[0] for node in graph.nodes)]
        number = {value: n for n, value in enumerate(values)}.__getitem__
        nodes = tuple(
            (
                node.primitive,
                repr(node.params) if node.primitive is pad_p else tuple(node.params.items()),
                tuple(map(number, node.inputs)),
            )
            for node in graph.nodes
        )
        return PairFormulas(graph, (graph.input_types, nodes, tuple(map(number, graph.outputs))))


class Total(NamedTuple):
    reduction: Reduction
    # The axis that is folded, `ROWS` or `COLUMNS`.
    axis: int


class Plan(NamedTuple):
    """A workgroup is `down` by `across` invocations, and each takes patches of `height` by `width` pairs."""

    height: int
    width: int
    down: int
    across: int
    # It takes one strip of rows, and one part of the columns, which it goes through in so many turns.
    strips: int
    parts: int
    turns: int
    # The additions for one pair.
    cost: int


def _partial_types(
    *sources: ArrayType, formulas: PairFormulas, totals: tuple[Total, ...], plan: Plan
) -> list[ArrayType]:
    types = []
    for type, (_, axis) in zip(formulas.graph.output_types, totals, strict=True):
        sheets, rows, columns, few = type.shape
        count, kept = (plan.parts, rows) if axis == COLUMNS else (plan.strips, columns)
        types.append(type.with_shape((count, sheets, kept, few)))
    return types


# For each output of the formulas, its totals over each part of the columns, or over each strip of rows.
fold_pairs = Primitive("fold_pairs", infer=_partial_types)
# The one output of the formulas.
map_pairs = Primitive("map_pairs", infer=lambda *sources, formulas, plan: formulas.graph.output_types[0])


class Work(NamedTuple):
    """What one pair takes: steps that are written out, additions, and rounds of loops."""

    nodes: int
    cost: int
    rounds: int


def work_of(graph: Graph) -> Work:
    sheets, rows, columns, _ = graph.output_types[0].shape
    nodes = cost = rounds = 0
    for node in graph.nodes:
        count = node.outputs[0].type.size // (sheets * rows * columns)
        if node.primitive is serial_fold:
            depth = node.inputs[0].type.shape[-1]
            rounds += count * depth // DEPTH_PER_ROUND * (depth > MAX_UNROLLED_DEPTH)
            each, count = 1, count * depth
        elif isinstance(node.primitive, Elementwise):
            each = node.primitive.cost
        else:
            continue
        cost += each * count
        # Whatever is that deep lies inside a loop.
        nodes += min(each, 4) * (DEPTH_PER_ROUND if rounds and count > MAX_UNROLLED_DEPTH else min(count, 16))
    return Work(nodes, cost, rounds)


def choose_plan(graph: Graph, work: Work, totals: tuple[Total, ...], target: Target) -> Plan:
    (sheets, rows, columns, _), model = graph.output_types[0].shape, target.model
    few = sum(type.shape[-1] for type in graph.output_types)
    enough = target.cores * model.invocations_per_core
    # Totals over rows meet in each turn, which a tall patch makes rarer.
    is_tall = any(axis == ROWS for _, axis in totals)
    patches = [(8, 4), (8, 2), (8, 1)] if is_tall else [(8, 4)] * bool(work.rounds) + [(4, 4), (4, 2)]
    height, width = next(
        (
            (height, width)
            for height, width in [*patches, (4, 1), (2, 1)]
            if height * width * (work.nodes + few) <= MAX_PATCH_NODES * (1 + is_tall)
            and height * few <= model.usual_totals
            and height * width * enough <= 2 * sheets * rows * columns
        ),
        (1, 1),
    )
    height, width = min(height, power_of_two_above(rows)), min(width, power_of_two_above(columns))
    across = min(USUAL_ACROSS, power_of_two_above(ceil_div(columns, width)))
    down = min(THREADS // across, power_of_two_above(ceil_div(rows, height)))
    across = THREADS // down
    strips, turn = ceil_div(rows, down * height), across * width
    all_turns = ceil_div(columns, turn)
    filling_device = ceil_div(WAVES * enough, sheets * strips * THREADS)
    worthwhile = all_turns * (1 + work.rounds) // LEAST_TURNS if totals else all_turns
    iterations = all_turns * (1 + work.rounds + is_tall * few * down)
    wanted = max(min(filling_device, worthwhile, all_turns), ceil_div(iterations, MAX_ITERATIONS))
    parts, length = split_length(columns, wanted, turn)
    return Plan(height, width, down, across, strips, parts, ceil_div(length, turn), work.cost)
