"""The template for 16-bit products on tensor cores, through VK_KHR_cooperative_matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader, fill
from vktrace.compiler.device_model import Tile
from vktrace.compiler.sizes import ceil_div
from vktrace.compiler.target import MatrixShape, Target
from vktrace.compiler.template import Shared
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.compiler.templates.matmul.product import Operand, Product
from vktrace.compiler.templates.matmul.tiles import tiled_template
from vktrace.compiler.templates.matrices import MATRIX_TYPES, extensions, matrix_shape
from vktrace.core.graph import Node

# A slice's multiplications are unrolled, and lavapipe takes minutes to compile many small ones.
MAX_MULTIPLICATIONS_PER_LANE = 4
MAX_STRIP_COLUMNS = 64
# Once the operands have left their registers, this many for each total may hold what the epilogue reads.
EARLY_WORDS_PER_TOTAL = 0.5


def can_run(problem: Problem, tile: Tile, target: Target) -> bool:
    fragment, subgroup = matrix_shape(problem.dtype, target), target.subgroup_size
    if fragment is None or subgroup is None:
        return False
    threads, totals = tile.parts * subgroup, tile.part_size
    is_whole_fragments = not (tile.part_m % fragment.m or tile.part_n % fragment.n or tile.k % fragment.k)
    multiplications = totals * tile.k // (fragment.m * fragment.n * fragment.k)
    return (
        is_whole_fragments
        and threads <= target.max_invocations
        and not (target.matrices_waste_registers and tile.k > 2 * fragment.k)
        and totals <= target.model.most_totals * subgroup
        and multiplications <= MAX_MULTIPLICATIONS_PER_LANE * subgroup
    )


class Staging(NamedTuple):
    """The layout of shared memory, in vectors of 16 bytes. It holds two slices, and later the results."""

    slice_a: int
    slice_b: int
    # Results leave in strips of one fragment's height: their columns, a row's vectors, and one's size.
    strip_n: int
    strip_run: int
    strip_size: int

    def arrays(self, tile: Tile) -> list[Shared]:
        return [
            Shared("staging", "uvec4", 16, (max(self.slice_a + self.slice_b, tile.parts * self.strip_size),))
        ]


def _staging(tile: Tile, fragment: MatrixShape, along_depth: tuple[bool, bool]) -> Staging:
    """Each run of vectors is followed by spare ones, which stagger the banks."""
    slice_a, slice_b = (
        lines * tile.k // 8 + (lines if along else tile.k)
        for lines, along in zip((tile.m, tile.n), along_depth, strict=True)
    )
    strip_n = tile.part_n // ceil_div(tile.part_n, MAX_STRIP_COLUMNS)
    strip_run = strip_n // 4 + 2  # Four rows of a fragment are stored at once, eight words of each.
    return Staging(slice_a, slice_b, strip_n, strip_run, fragment.m * strip_run)


def most_shared(problem: Problem, tile: Tile, target: Target) -> list[Shared]:
    """For operands that lie in the order which has the most runs."""
    fragment = matrix_shape(problem.dtype, target)
    assert fragment is not None
    return _staging(tile, fragment, (tile.m > tile.k, tile.n > tile.k)).arrays(tile)


def loads(product: Product, tile: Tile, operands: tuple[Operand, Operand]) -> dict[str, str]:
    """The bodies of the functions that load 16 bytes of each operand."""
    *line_counts, depth = product.padded(tile)
    texts = {}
    for name, operand, line_count in zip(("load_a", "load_b"), operands, line_counts, strict=True):
        block, width = Block(product.shader), 16 // operand.value.type.dtype.itemsize
        chunk = product.chunk(operand, width, line_count, depth)
        places = [product.place(block, operand, *at) for at in chunk]
        block.lines.append(f"return {block.packed(operand.value, places)};")
        texts[name] = block.text()
    return texts


def halves(product: Product, tile: Tile, operands: tuple[Operand, Operand]) -> str:
    """The GLSL that multiplies 16-bit operands."""
    return fill(
        "matmul/halves.glsl",
        **loads(product, tile, operands),
        round=product.shader.target.model.slices_per_round,
        half=MATRIX_TYPES[operands[0].value.type.dtype],
    )


def _store_width(product: Product) -> int:
    """How many neighbours an invocation finishes. If they fill one vector, a store fills whole sectors."""
    shader = product.shader
    sizes = [
        member.node.outputs[0].type.dtype.itemsize for member in shader.fusion.stored_members(shader.group)
    ]
    width = 4 if min(sizes, default=4) >= 4 or product.problem.dtype.itemsize == 4 else 8
    return 1 if product.problem.n % width else width


def _finishing(product: Product, tile: Tile, fragment: MatrixShape, strip_n: int) -> str:
    """The GLSL that stores the totals."""
    width, (rows, columns, _) = _store_width(product), product.padded(tile)
    totals = [f"{half}.{part}" for half in ("low", "high") for part in "xyzw"][:width]
    strips = tile.part_size // (fragment.m * strip_n)
    turns, rest = divmod(fragment.m * strip_n // width, product.shader.target.subgroup_size or 1)
    together = min(max(turns, 1), 4 if width == 8 else 8)
    # Vectors for each turn. Reading early pays if it serves two strips or more.
    room = (
        int(strips * width * EARLY_WORDS_PER_TOTAL) // 4
        if together == turns and not rest and width > 1
        else 0
    )
    epilogue = product.epilogue(totals, rows, columns, most_early=room // 2)
    early = len(epilogue.vectors)
    return fill(
        "matmul/finishing.glsl",
        width=width,
        together=together,
        early=early,
        early_strips=max(n for n in range(1, strips + 1) if strips % n == 0 and n * early <= room),
        store=epilogue.text(),
        load_early=epilogue.loads(),
    )


def launch(
    product: Product,
    tile: Tile,
    staged: Tile,
    dtypes: Sequence[np.dtype],
    shared: Sequence[Shared] = (),
    **slots: Any,
) -> Launch:
    """A kernel whose slices in shared memory are as deep as `staged`'s, and hold one of `dtypes`."""
    shader, problem = product.shader, product.problem
    fragment = matrix_shape(dtypes[0], shader.target)
    assert fragment is not None
    staging = _staging(staged, fragment, (product.a.along_depth, product.b.along_depth))
    fragments = fill(
        "matmul/fragments.glsl",
        **staging._asdict(),
        shared="\n".join(map(str, staging.arrays(tile))),
        staged_k=staged.k,
        subgroup=shader.target.subgroup_size,
        fragment_m=fragment.m,
        fragment_n=fragment.n,
        fragment_k=fragment.k,
    )
    return shader.launch(
        problem.tile_count(tile),
        flops=problem.flops,
        subgroups=True,
        shared=shared,
        extensions=extensions(set(dtypes), workgroup=False),
        tiles=product.tiles(tile),
        fragments=fragments + _finishing(product, tile, fragment, staging.strip_n),
        **slots,
    )


def _write(shader: Shader, node: Node, tile: Tile) -> Launch:
    product = Product(shader, node)
    multiplying = halves(product, tile, (product.a, product.b))
    return launch(product, tile, tile, [product.problem.dtype], halves=multiplying)


KHR = tiled_template("matmul_khr", can_run, shared=most_shared, write=_write)
