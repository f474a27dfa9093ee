"""The template for large float32 products at the precision "tensorfloat32", as one product of float16."""

from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.device_model import Tile
from vktrace.compiler.index import Index, variable
from vktrace.compiler.sizes import ceil_div
from vktrace.compiler.target import Target
from vktrace.compiler.template import Shared
from vktrace.compiler.templates.matmul import in_pieces, khr
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.compiler.templates.matmul.product import Operand, Product
from vktrace.compiler.templates.matmul.scaling import BLOCK
from vktrace.compiler.templates.matmul.tiles import tiled_template
from vktrace.compiler.templates.matrices import matrix_shape
from vktrace.core.dtypes import BFLOAT16, FLOAT16
from vktrace.core.graph import Node
from vktrace.core.primitive import Primitive
from vktrace.ops.matmul import matmul_p

# A workgroup lists its slices in shared memory, so a deeper product is split.
MAX_DEPTH = 1 << 13

# Takes `matmul`'s operands, and then the two of each field of `Scaled`, in turn.
scaled_matmul = Primitive(
    "scaled_matmul", infer=lambda a, b, *others, **params: matmul_p.infer(a, b, **params)
)


def _can_run(problem: Problem, tile: Tile, target: Target) -> bool:
    # Both kinds of product add to the same totals.
    shapes = {shape and shape[:3] for shape in (matrix_shape(dtype, target) for dtype in (FLOAT16, BFLOAT16))}
    return len(shapes) == 1 and in_pieces.can_stage(problem, tile, target)


def _lists(problem: Problem, tile: Tile) -> list[Shared]:
    slices = ceil_div(min(problem.k, MAX_DEPTH), tile.k)
    return [Shared(name, "uint", 4, (slices,)) for name in ("unfit", "order")]


def _shared(problem: Problem, tile: Tile, target: Target) -> list[Shared]:
    return [*khr.most_shared(problem._replace(dtype=FLOAT16), tile, target), *_lists(problem, tile)]


def _is_unfit(product: Product, flags: Operand) -> str:
    block = Block(product.shader)
    index = flags.offset(product.batch, variable("line", flags.lines), variable("depth", flags.depth))
    block.lines.append(f"return {block.element(flags.value, index)};")
    return f"line = min(line, {flags.lines - 1}u);\n    {block.text()}"


def _write(shader: Shader, node: Node, tile: Tile) -> Launch:
    product, block = Product(shader, node), Block(shader)
    halves, flags = product.alongside(*node.inputs[2:4]), product.alongside(*node.inputs[4:6])
    block.lines.append(f"return {' + '.join(block.element(x, Index()) for x in node.inputs[6:])};")
    return khr.launch(
        product,
        tile,
        tile,
        [FLOAT16, BFLOAT16],
        _lists(product.problem, tile),
        halves=khr.halves(product, tile, halves),
        pieces=in_pieces.pieces(product, tile),
        block=BLOCK,
        is_unfit_a=_is_unfit(product, flags[0]),
        is_unfit_b=_is_unfit(product, flags[1]),
        exponent=block.text(),
    )


SCALED = tiled_template("matmul_scaled", _can_run, scaled_matmul, shared=_shared, write=_write)
