"""How the invocations of a workgroup share out rows and their columns."""

import math
from typing import NamedTuple

from vktrace.compiler.codegen.shader import Shader
from vktrace.compiler.fusion.groups import Group
from vktrace.compiler.fusion.strides import interleaved_rows, run_of_rows
from vktrace.compiler.sizes import ceil_div, dividing_width, power_of_two_above, workgroup_size
from vktrace.compiler.target import Target

# With many rows, fewer elements for each lane are not worth the folding across lanes.
LEAST_HELD = 8
# Up to this many columns, a row is a small window that overlaps its neighbours.
MAX_WINDOW = 9
# So many rows that alternate in memory make one band, which then reads one run of it.
MAX_INTERLEAVED = 8


class Layout(NamedTuple):
    """`lanes` invocations share `height` rows, and take turns at chunks of `width` columns."""

    lanes: int
    height: int
    width: int
    threads: int
    # Whether neighbouring invocations take different rows.
    is_across: bool = False


def shape_of(group: Group) -> tuple[int, int]:
    assert group.columns is not None
    return group.size // group.columns, group.columns


def choose_layout(shader: Shader) -> Layout:
    group, (rows, columns) = shader.group, shape_of(shader.group)
    height = interleaved_rows(shader.fusion.accesses[group.head], columns, MAX_INTERLEAVED)
    if height > 1 and columns > MAX_WINDOW:
        return _along_rows(shader, rows // height, columns)._replace(height=height)
    return (_across_rows if group.is_strided else _along_rows)(shader, rows, columns)


def _enough_invocations(target: Target) -> int:
    return target.cores * target.model.invocations_per_core


def _across_rows(shader: Shader, rows: int, columns: int) -> Layout:
    """Neighbours in memory differ in their row, so neighbouring invocations do too."""
    target, threads = shader.target, workgroup_size(shader.target)
    is_large = rows * columns >= target.model.small_size and rows >= 64
    height = _height(shader, rows, columns) if is_large else 1
    leaving_neighbours = threads // min(power_of_two_above(rows // height), 8)
    keeping_busy = power_of_two_above(ceil_div(columns, LEAST_HELD))
    filling_device = power_of_two_above(_enough_invocations(target) * height // rows)
    return Layout(min(leaving_neighbours, keeping_busy, filling_device), height, 1, threads, is_across=True)


def _height(shader: Shader, rows: int, columns: int) -> int:
    """Rows that are neighbours in memory share vector loads, and sliding windows share their elements."""
    group = shader.group
    if columns > MAX_WINDOW:
        return dividing_width(rows, min(shader.vector_width(group), 4))
    run = math.gcd(run_of_rows(shader.fusion.accesses[group.members[0].node], columns) or rows, rows)
    even = dividing_width(run, shader.vector_width(group))
    return even if even >= 4 else max(height for height in range(1, 8) if run % height == 0)


def _along_rows(shader: Shader, rows: int, columns: int) -> Layout:
    """A row is contiguous, so neighbouring invocations are its lanes."""
    target, threads = shader.target, workgroup_size(shader.target)
    width = dividing_width(columns, shader.vector_width(shader.group))
    lanes = _lanes_for_one_row(columns, width, rows >= _enough_invocations(target), target)
    # Few rows take more lanes, as long as each keeps two chunks.
    while rows * lanes < _enough_invocations(target) and lanes * 4 <= columns // width:
        lanes *= 2
    is_long = columns > threads * target.model.usual_row_elements
    lanes = min(lanes, workgroup_size(target, target.model.invocations_per_core) if is_long else threads)
    return Layout(lanes, 1, width, max(threads, lanes))


def _lanes_for_one_row(columns: int, width: int, rows_fill_device: bool, target: Target) -> int:
    model, chunks = target.model, columns // width
    reading_whole_lines = min(model.lanes, power_of_two_above(chunks))
    holding_the_row = power_of_two_above(ceil_div(columns, model.usual_row_elements))
    lanes = max(reading_whole_lines, holding_the_row)
    if rows_fill_device:
        lanes = min(lanes, power_of_two_above(ceil_div(columns, min(LEAST_HELD, 4 * width))))
    # Half as many need no barrier, and fewer of them idle.
    half_suffices = ceil_div(chunks, model.lanes) * width <= model.most_row_elements
    return model.lanes if lanes == 2 * model.lanes and chunks % lanes and half_suffices else lanes
