"""What each tile of any family costs on one chip, by its compiler's estimate."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

import vktrace
from chips.compilers import Compiler
from chips.worker import Built
from vktrace.compiler.device_model import Speed, Tile
from vktrace.compiler.families import FAMILIES
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.compiler.templates.matmul.tiles import ranked

_DTYPES = {"matmul_registers": np.float32, "matmul_khr": np.float16, "matmul_pieces": np.float32}
# With an odd number of slices, each round of a kernel's loop takes one.
_SIDE, _SLICES = 8192, 31


def every_tile() -> list[Tile]:
    return sorted({tile for model in FAMILIES.values() for tile in model.tiles if tile.template in _DTYPES})


def _build(compiler: Compiler, tile: Tile) -> Built | None:
    """The kernel of a large product with this tile, if the device can run that."""
    dtype, depth = np.dtype(_DTYPES[tile.template]), _SLICES * tile.k
    model = replace(compiler.target.model, tiles={tile: Speed(1, 1)}, most_totals=128)
    target = replace(compiler.target, model=model)
    if not ranked(Problem(1, _SIDE, _SIDE, depth, dtype, "tensorfloat32"), target):
        return None
    operands = [vktrace.ShapeDtypeStruct(shape, dtype) for shape in ((_SIDE, depth), (depth, _SIDE))]
    graph = vktrace.make_graph(lambda a, b: vktrace.numpy.matmul(a, b, precision="tensorfloat32"))(*operands)
    (kernel,) = {each.kernel for each in compile_graph(graph, target).dispatches if each.choice}
    return compiler.build(kernel)


def compare(compiler: Compiler, tiles: Iterable[Tile]) -> Iterator[str]:
    """A line for each tile that fits, with the cost to all its subgroups of 1,024 multiplications.

    A compiler counts a loop a fixed number of times, so figures compare only within one template and chip.
    """
    for tile in tiles:
        if (built := _build(compiler, tile)) is None:
            continue
        count, unit = (built.cycles, "cycles") if built.cycles else (built.instructions, "instructions")
        subgroups = (
            tile.parts / (built.subgroup_size or 1) if tile.template == "matmul_registers" else tile.parts
        )
        cost = 1024 * count * subgroups / (tile.m * tile.n * tile.k)
        figures = f"{cost:8.1f} {unit} {built.registers:4} registers {built.spills:5} spills"
        yield f"{tile.template:17}{tile!s:18}{built.error or figures}"
