"""The template for float32 products at the precision "tensorfloat32", as two products of bfloat16."""

from vktrace.compiler.codegen.shader import Launch, Shader, fill
from vktrace.compiler.device_model import Tile
from vktrace.compiler.target import Target
from vktrace.compiler.template import Shared
from vktrace.compiler.templates.matmul import khr
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.compiler.templates.matmul.product import Product
from vktrace.compiler.templates.matmul.tiles import tiled_template
from vktrace.compiler.templates.pieces import may_cut
from vktrace.core.dtypes import BFLOAT16
from vktrace.core.graph import Node


def _staged(tile: Tile) -> Tile:
    return tile._replace(k=2 * tile.k)


def can_stage(problem: Problem, staged: Tile, target: Target) -> bool:
    """Whether slices of pieces that are as deep as `staged` can be loaded and multiplied."""
    threads = staged.parts * (target.subgroup_size or 0)
    loads_whole_runs = not (threads * 4 % staged.m or threads * 4 % staged.n or threads * 8 % staged.k)
    return (
        may_cut(problem.dtype, problem.precision, target)
        and loads_whole_runs
        and khr.can_run(problem._replace(dtype=BFLOAT16), staged, target)
    )


def _can_run(problem: Problem, tile: Tile, target: Target) -> bool:
    return can_stage(problem, _staged(tile), target)


def _shared(problem: Problem, tile: Tile, target: Target) -> list[Shared]:
    return khr.most_shared(problem._replace(dtype=BFLOAT16), _staged(tile), target)


def pieces(product: Product, tile: Tile) -> str:
    """The GLSL that stages the float32 operands."""
    return fill("matmul/pieces.glsl", **khr.loads(product, tile, (product.a, product.b)))


def _write(shader: Shader, node: Node, tile: Tile) -> Launch:
    product = Product(shader, node)
    return khr.launch(product, tile, _staged(tile), [BFLOAT16], pieces=pieces(product, tile))


IN_PIECES = tiled_template("matmul_pieces", _can_run, shared=_shared, write=_write)
