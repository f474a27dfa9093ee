"""The template for products with few rows or little work.

Each invocation takes a small block of the result and a share of the depth, straight from memory.
"""

from typing import NamedTuple

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader, shared_array
from vktrace.compiler.index import variable
from vktrace.compiler.sizes import ceil_div, dividing_width, power_of_two_above, workgroup_size
from vktrace.compiler.template import Epilogues, Operands, Shared, Template, bytes_of
from vktrace.compiler.templates.matmul.packing import packed_share
from vktrace.compiler.templates.matmul.problem import describe
from vktrace.compiler.templates.matmul.product import Operand, Product
from vktrace.compiler.templates.rows.passes import lead_passes
from vktrace.core.graph import Node
from vktrace.ops.matmul import matmul_p


class Step(NamedTuple):
    """An invocation multiplies `height` x `depth` elements by `depth` x `width`, `together` times at once."""

    height: int
    width: int
    depth: int
    together: int
    # Whether neighbouring invocations take neighbouring steps, and not neighbouring blocks.
    along_depth: bool


class Team(NamedTuple):
    """A workgroup has `threads` invocations, of which `lanes` take turns at the steps of one block."""

    threads: int
    lanes: int


def _streamed(product: Product) -> Operand:
    """The larger operand decides the layout, because streaming it is most of the work."""
    return product.b if product.problem.n >= product.problem.m else product.a


def _is_vector(product: Product) -> bool:
    return min(product.problem.m, product.problem.n) == 1


def _choose_step(product: Product) -> Step:
    problem, streamed = product.problem, _streamed(product)
    per_load = 8 if problem.dtype.itemsize <= 2 else 4

    def side(operand: Operand) -> int:
        most = (2 if operand.along_depth else per_load) if _is_vector(product) else 4
        return min(most, power_of_two_above(operand.lines))

    step = Step(
        side(product.a), side(product.b), per_load if streamed.along_depth else 4, 4, streamed.along_depth
    )
    if share := packed_share(product, streamed, step.height if streamed is product.b else step.width):
        lines = min(share.lines, power_of_two_above(streamed.lines))
        height, width = (step.height, lines) if streamed is product.b else (lines, step.width)
        step = Step(height, width, share.depth, share.together, share.along_depth)
    return step._replace(depth=min(step.depth, power_of_two_above(problem.k)))


def _shared(product: Product, step: Step, threads: int) -> list[Shared]:
    """A lead's results and totals, and the lanes' totals. A spare column staggers the banks of those."""
    shader = product.shader
    folding = lead_passes(shader, shader.group.lead, threads).shared(threads) if shader.group.lead else []
    partial = shared_array("partial", product.problem.dtype, step.height * step.width, threads + 1)
    return [*shader.held_arrays(), *folding, partial]


def _choose_team(product: Product, step: Step, blocks: int) -> Team:
    target, model = product.shader.target, product.shader.target.model
    threads = workgroup_size(target)
    while bytes_of(_shared(product, step, threads)) > target.shared_bytes:
        threads //= 2
    half_filling_device = power_of_two_above(target.cores * model.invocations_per_core // 2 // blocks)
    filling_sectors = model.lanes if step.along_depth and _is_vector(product) else 2
    with_work = power_of_two_above(ceil_div(product.problem.k, step.depth))
    leaving_neighbours = 2 * model.lanes if step.along_depth else threads // 2
    lanes = min(max(half_filling_device, filling_sectors), with_work, leaving_neighbours, threads)

    threads = min(threads, max(power_of_two_above(blocks) * lanes, model.lanes))
    # Smaller workgroups, until there is one for every core.
    while threads > 2 * max(model.lanes, lanes) and blocks * lanes < threads * target.cores:
        threads //= 2
    if product.shader.group.lead:
        threads = max(threads, target.subgroup_size or model.lanes)
    return Team(threads, lanes)


def _accumulate(product: Product, step: Step, blocks_m: int, blocks_n: int, steps: int) -> str:
    block = Block(product.shader)
    row, column = (
        variable("block_row", blocks_m) * step.height,
        variable("block_column", blocks_n) * step.width,
    )
    depth = variable("step", steps) * step.depth
    for k in range(step.depth):
        a = [product.element(block, product.a, row + i, depth + k) for i in range(step.height)]
        b = [product.element(block, product.b, column + j, depth + k) for j in range(step.width)]
        block.lines += [
            f"totals[{i * step.width + j}] += {x} * {y};" for i, x in enumerate(a) for j, y in enumerate(b)
        ]
    return block.text()


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    product = Product(shader, node)
    problem, step = product.problem, _choose_step(product)
    blocks_m, blocks_n = ceil_div(problem.m, step.height), ceil_div(problem.n, step.width)
    blocks = problem.batch * blocks_m * blocks_n
    threads, lanes = _choose_team(product, step, blocks)
    turns = ceil_div(problem.k, step.depth * lanes)
    lead = lead_passes(shader, shader.group.lead, threads) if shader.group.lead else None
    shuffles = lead is not None and lead.shuffled > 1
    return shader.launch(
        ceil_div(blocks, threads // lanes),
        flops=problem.flops,
        subgroups=shuffles,
        shared=_shared(product, step, threads),
        shuffles=int(shuffles),
        lead=lead.text() if lead else "",
        has_lead=int(bool(lead)),
        type=product.type,
        zero=scalars.constant(0, problem.dtype),
        threads=threads,
        lanes=lanes,
        turns=turns,
        together=dividing_width(turns, step.together) if 2 * turns > 3 * step.together else turns,
        height=step.height,
        width=step.width,
        blocks=blocks,
        blocks_m=blocks_m,
        blocks_n=blocks_n,
        lanes_adjacent=int(step.along_depth),
        columns_adjacent=int(_streamed(product) is product.b),
        accumulate=_accumulate(product, step, blocks_m, blocks_n, turns * lanes),
        store=product.epilogue(["total"], blocks_m * step.height, blocks_n * step.width).text(),
    )


THIN = Template(
    "matmul_thin",
    (matmul_p,),
    _write,
    describe=describe,
    plans=lambda problem, target: [None] if problem.is_thin(target) else [],
    operands=Operands.VIEWS_AND_CASTS,
    epilogues=Epilogues.FORMULAS,
    takes_lead=True,
)
