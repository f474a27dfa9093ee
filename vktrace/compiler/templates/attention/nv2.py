"""The template for attention on VK_NV_cooperative_matrix2, which loads and stores whole blocks."""

from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.fusion.roots import Roots
from vktrace.compiler.index import Index, ravel, variable
from vktrace.compiler.sizes import round_up
from vktrace.compiler.target import Target
from vktrace.compiler.templates import matrices
from vktrace.compiler.templates.attention.flash import (
    FlashPlan,
    FlashProblem,
    attention_template,
    result_block,
)
from vktrace.compiler.templates.attention.slots import Slots
from vktrace.compiler.templates.matrices import Side, StridedTile, viewed_tile
from vktrace.core.dtypes import BFLOAT16
from vktrace.core.graph import Node, Value


def _plans(problem: FlashProblem, target: Target) -> list[FlashPlan]:
    if not target.workgroup_matrices or not problem.fragment(target):
        return []
    own, other, threads = target.model.attention_on_workgroups
    # A gradient with few features has registers for a square block.
    other = own if problem.features <= own and problem.sets == 2 else other
    return [FlashPlan(problem.mode, own, other, round_up(problem.features, 32), threads)]


def block_of(roots: Roots, value: Value, rows: Side, transposed: bool = False) -> StridedTile | None:
    """Some whole rows of a [batch, row, feature] value, or their transpose."""
    count, _, width = shape = value.type.shape
    batch, features = variable("batch", count), Side("features", width, width)
    if transposed:
        return viewed_tile(
            roots, value, lambda column, row: ravel([batch, row, column], shape), features, rows
        )
    return viewed_tile(roots, value, lambda row, column: ravel([batch, row, column], shape), rows, features)


def _pieces(node: Node, number: int) -> list[Value]:
    """The operands that together are q, k, v or the cotangent."""
    plan = node.params["plan"]
    return [node.inputs[number], *([node.inputs[number - plan.array_count]] if plan.in_pieces else [])]


def store_operands(roots: Roots, node: Node) -> None:
    plan = node.params["plan"]
    for number, value in ((n, x) for n in range(plan.array_count) for x in _pieces(node, n)):
        is_own = (number in (1, 2)) == (plan.mode == "keys")
        if (
            block_of(roots, value, Side("block", plan.own if is_own else plan.other, value.type.shape[1]))
            is None
        ):
            roots.add(value, "attention on workgroup matrices loads only strided arrays")


def _macros(slots: Slots) -> str:
    """A macro for each whole-block load and store."""
    shader, roots, macros = slots.shader, slots.shader.fusion.roots, {}
    own = Side("block", slots.plan.own, slots.own[0].type.shape[1])
    other = Side("turn", slots.plan.other, slots.other[0].type.shape[1])

    def load(value: Value, rows: Side, transposed: bool = False) -> str:
        loads = []
        for number, piece in enumerate(_pieces(slots.node, slots.node.inputs.index(value))):
            tile = block_of(roots, piece, rows, transposed)
            assert tile is not None
            loads.append(tile.load(f"PIECE(matrix, {number})", shader.buffer(tile.root)))
        return " ".join(loads)

    def store(root: Value, position: Index) -> str:
        tile = result_block(slots.node, root, position)
        assert tile is not None
        return tile.store("matrix", shader.buffer(root, writes=True))

    for number, value in enumerate(slots.own):
        macros[f"LOAD_OWN{number}"] = load(value, own)
    for number, value in enumerate(slots.other):
        macros[f"LOAD_OTHER{number}"] = load(value, other)
        macros[f"LOAD_OTHER{number}_TRANSPOSED"] = load(value, other, transposed=True)
    for number, homes in enumerate(slots.homes):
        macros[f"STORE{number}"] = " ".join(store(*home) for home in homes)
    return "\n".join(f"#define {name}(matrix) {text}" for name, text in macros.items())


def write(shader: Shader, node: Node, plan: FlashPlan) -> Launch:
    slots, result = Slots(shader, node), node.outputs[0].type.dtype
    return slots.launch(
        tensors=matrices.declarations({slots.dtype, result}) + _macros(slots),
        extensions=matrices.extensions({slots.dtype, result}, workgroup=True),
        in_pieces=int(plan.in_pieces),
        nearest_half="np_nearly_round_bf16(x)" if slots.dtype == BFLOAT16 else "x",
        nearest_result=matrices.before_conversion("x", result),
    )


NV2 = attention_template("attention_nv2", rank=0, plans=_plans, store_operands=store_operands, write=write)
