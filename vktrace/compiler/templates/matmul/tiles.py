"""What the tiled templates share: their record, and the estimate by which their tiles compare."""

import math
from collections.abc import Callable
from typing import Any

from vktrace.compiler.device_model import DeviceModel, Speed, Tile
from vktrace.compiler.fusion.operands import store_for_vector_loads
from vktrace.compiler.fusion.roots import Roots
from vktrace.compiler.sizes import ceil_div
from vktrace.compiler.target import Target
from vktrace.compiler.template import Epilogues, Operands, Template, plans_for
from vktrace.compiler.templates.matmul.problem import Problem, describe
from vktrace.compiler.templates.pieces import may_cut
from vktrace.core import dtypes
from vktrace.core.graph import Node
from vktrace.core.primitive import Primitive
from vktrace.ops.matmul import matmul_p

# What each tiled template computes, by its name.
_PRIMITIVES: dict[str, Primitive] = {}


def tiled_template(
    name: str,
    can_run: Callable[[Problem, Tile, Target], bool],
    primitive: Primitive = matmul_p,
    **fields: Any,
) -> Template:
    """A template whose plans are those of the model's tiles that have its name, and that it `can_run`."""

    def plans(problem: Problem, target: Target) -> list[Tile]:
        tiles = () if problem.is_thin(target) else target.model.tiles
        return [tile for tile in tiles if tile.template == name and can_run(problem, tile, target)]

    _PRIMITIVES[name] = primitive
    return Template(
        name,
        (primitive,),
        describe=describe,
        plans=plans,
        cost=_rank,
        is_tuned=True,
        operands=Operands.VIEWS,
        store_operands=_store_operands,
        epilogues=Epilogues.FORMULAS,
        **fields,
    )


def ranked(problem: Problem, target: Target, primitive: Primitive = matmul_p) -> list[Tile]:
    """The tiles that the device can run, best first."""
    return [plan for plan in plans_for(primitive, describe, problem, target) if isinstance(plan, Tile)]


def rivals(problem: Problem, tile: Tile, target: Target) -> list[Tile]:
    """The tiles that could take this one's place, best first."""
    return ranked(problem, target, _PRIMITIVES[tile.template])


def _rank(problem: Problem, tile: Tile, target: Target) -> float:
    if (problem, tile) in target.tuned:
        return -math.inf
    time = estimate(problem, tile, target)
    # The preferred tier comes before all others, and keeps its own order.
    return -1 / time if tile.template == f"matmul_{target.preferred_matmul}" else time


def estimate(problem: Problem, tile: Tile, target: Target, parts: int = 1, length: int = 0) -> float:
    """Microseconds for the busiest core's tiles, plus the pass over `parts` partial sums of `length`."""
    model = target.model
    speed, slices = model.tiles[tile], ceil_div(length or problem.k, tile.k)
    if problem.k % 8 and tile.k > 32 and problem.dtype in dtypes.HALVES:
        # Unaligned elements arrive one to a register, and a deep slice crowds out others.
        speed = Speed(speed.rate / 2, speed.resident)
    partial_bytes = parts * problem.batch * problem.m * problem.n * 8
    summing = model.dispatch_time + partial_bytes / model.bytes_per_microsecond if parts > 1 else 0
    groups = ceil_div(problem.tile_count(tile) * parts, target.cores)
    return core_time(tile, speed, slices, groups, model) + summing


def core_time(tile: Tile, speed: Speed, slices: int, groups: int, model: DeviceModel) -> float:
    """Microseconds for one core to finish so many workgroups."""
    rate, resident = speed
    multiplying = 2 * tile.m * tile.n * tile.k / (rate * 1e6 / model.cores)

    def wave(count: int) -> float:
        """A workgroup waits for memory once a slice, and then stores its results."""
        each_slice = max(count * multiplying, model.memory_wait + model.unhidden_share * multiplying)
        storing = count * tile.m * tile.n / model.results_per_microsecond
        return slices * each_slice + model.workgroup_time + storing if count else 0.0

    full, rest = divmod(groups, resident)
    return full * wave(resident) + wave(rest)


def _store_operands(roots: Roots, node: Node) -> None:
    a, b = node.inputs[:2]
    is_cut = may_cut(a.type.dtype, node.params["precision"], roots.target)
    if a.type.dtype in dtypes.HALVES or is_cut:
        store_for_vector_loads(roots, a, passes=ceil_div(b.type.shape[2], roots.model.usual_tile_lines))
        store_for_vector_loads(roots, b, passes=ceil_div(a.type.shape[1], roots.model.usual_tile_lines))
