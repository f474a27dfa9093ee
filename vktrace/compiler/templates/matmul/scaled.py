"""The template for large float32 products at the precision "tensorfloat32", as one product of float16."""

from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.device_model import Tile
from vktrace.compiler.index import variable
from vktrace.compiler.sizes import ceil_div
from vktrace.compiler.target import Target
from vktrace.compiler.template import Shared
from vktrace.compiler.templates.matmul import in_pieces, khr
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.compiler.templates.matmul.product import Operand, Product
from vktrace.compiler.templates.matmul.scaling import BLOCK, TOP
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
    return [Shared("powers", "int", 4, (tile.parts, slices)), Shared("order", "uint", 4, (slices,))]


def _shared(problem: Problem, tile: Tile, target: Target) -> list[Shared]:
    return [*khr.most_shared(problem._replace(dtype=FLOAT16), tile, target), *_lists(problem, tile)]


def _describe(product: Product, is_unfit: Operand, exponent: Operand) -> str:
    """The body of a function that gives both for one block. Lines past the end do not matter."""
    block, lines = Block(product.shader), exponent.lines
    index = exponent.offset(product.batch, variable("line", lines), variable("depth", exponent.depth))
    block.lines.append(
        f"return ivec2({', '.join(block.element(x.value, index) for x in (is_unfit, exponent))});"
    )
    return f"line = min(line, {lines - 1}u);\n    {block.text()}"


def _write(shader: Shader, node: Node, tile: Tile) -> Launch:
    product = Product(shader, node)
    halves, flags, exponents = (product.alongside(*node.inputs[first : first + 2]) for first in (2, 4, 6))
    return khr.launch(
        product,
        tile,
        tile,
        [FLOAT16, BFLOAT16],
        _lists(product.problem, tile),
        halves=khr.halves(product, tile, halves),
        pieces=in_pieces.pieces(product, tile),
        block=BLOCK,
        top=TOP,
        describe_a=_describe(product, flags[0], exponents[0]),
        describe_b=_describe(product, flags[1], exponents[1]),
    )


SCALED = tiled_template("matmul_scaled", _can_run, scaled_matmul, shared=_shared, write=_write)
