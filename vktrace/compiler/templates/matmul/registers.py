"""The template for tiled products on any device, in any dtype."""

from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.device_model import Tile
from vktrace.compiler.target import Target
from vktrace.compiler.template import Shared
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.compiler.templates.matmul.product import Operand, Product
from vktrace.compiler.templates.matmul.tiles import tiled_template
from vktrace.core.dtype_records import RECORDS
from vktrace.core.graph import Node


def _can_run(problem: Problem, tile: Tile, target: Target) -> bool:
    most = target.model.most_totals * 4 // max(problem.dtype.itemsize, 4)
    return tile.part_size <= most and tile.parts <= target.max_invocations


def _planes(problem: Problem) -> int:
    return max(problem.dtype.itemsize // 4, 1)


def _shared(
    problem: Problem, tile: Tile, target: Target, along_depth: tuple[bool, bool] = (True, True)
) -> list[Shared]:
    """A spare vector staggers the banks for an operand that is stored transposed."""
    planes = _planes(problem)
    vector = f"{RECORDS[problem.dtype].vector.removesuffix('4')}{4 // planes}"
    return [
        Shared(name, vector, 16, (2, tile.k, planes, lines // 4 + spare))
        for name, lines, spare in zip(("slices_a", "slices_b"), (tile.m, tile.n), along_depth, strict=True)
    ]


def _write(shader: Shader, node: Node, tile: Tile) -> Launch:
    product = Product(shader, node)
    problem, (height, width, depth) = product.problem, product.padded(tile)
    vector = RECORDS[problem.dtype].vector

    def load(operand: Operand, line_count: int) -> str:
        block = Block(shader)
        names = [product.element(block, operand, *at) for at in product.chunk(operand, 4, line_count, depth)]
        block.lines.append(f"return {vector}({', '.join(names)});")
        return block.text()

    return shader.launch(
        problem.tile_count(tile),
        flops=problem.flops,
        shared=_shared(problem, tile, shader.target, (product.a.along_depth, product.b.along_depth)),
        vector=vector,
        planes=_planes(problem),
        is_float=int(RECORDS[problem.dtype].kind == "f"),
        tiles=product.tiles(tile),
        load_a=load(product.a, height),
        load_b=load(product.b, width),
        store=product.epilogue([f"totals.{part}" for part in "xyzw"], height, width).text(),
    )


REGISTERS = tiled_template("matmul_registers", _can_run, shared=_shared, write=_write)
