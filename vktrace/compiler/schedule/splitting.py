"""Cuts a dispatch that could meet the watchdog into pieces, each of which runs some of its workgroups.

Vulkan runs workgroups in any order, so no kernel can tell. The pieces share one pipeline, which finds the
number of its first workgroup in the push constants. Each then fills a submission of its own.
"""

import math
from dataclasses import replace

from vktrace.compiler.codegen.shader import fill
from vktrace.compiler.program import MAX_BINDINGS_OF_A_PIECE, Dispatch, Kernel
from vktrace.compiler.sizes import ceil_div
from vktrace.compiler.target import Target

# The last line of prelude.glsl starts so. Nothing before it asks where its workgroup is.
_GROUP = "#define GROUP "
# Pieces number their workgroups in 32 bits.
_MOST_GROUPS = 1 << 32


def load_of(dispatch: Dispatch, target: Target) -> float:
    """The dispatch's work, where 1 is what one submission may hold."""
    model = target.model
    work = max(
        max(dispatch.flops, dispatch.effort) / model.submission_flops_per_core,
        dispatch.bytes_moved / model.submission_bytes_per_core,
    )
    return work / target.cores


def groups_in_a_piece(dispatch: Dispatch, target: Target) -> int | None:
    """None if the dispatch may stay whole."""
    model, count = target.model, math.prod(dispatch.groups)
    if load_of(dispatch, target) <= model.largest_dispatch_load or not target.cores < count < _MOST_GROUPS:
        return None
    # A few steps cannot move all of a large array, as in a gather from a table.
    reach = model.sector_bytes * max(dispatch.flops, dispatch.effort)
    load = load_of(replace(dispatch, bytes_moved=min(dispatch.bytes_moved, reach)), target)
    if load <= model.largest_dispatch_load:
        return None
    # Fewer workgroups than cores would end no sooner, and a last wave that is not full wastes time.
    most = max(int(count * model.largest_dispatch_load / load) // target.cores, 1) * target.cores
    return min(most, target.max_groups_x)


def in_pieces(dispatch: Dispatch, length: int) -> list[Dispatch]:
    """Dispatches of at most `length` workgroups, with their shares of the work. It has no gate yet."""
    count, has_room = math.prod(dispatch.groups), len(dispatch.bindings) <= MAX_BINDINGS_OF_A_PIECE
    shared = _starting_at(f"call.slot_pairs[{MAX_BINDINGS_OF_A_PIECE // 2}]", dispatch)

    def piece(first: int) -> Dispatch:
        end = min(first + length, count)

        def share(whole: int) -> int:
            return ceil_div(whole * end, count) - ceil_div(whole * first, count)

        return replace(
            dispatch,
            kernel=shared if has_room else _starting_at(f"{first}u", dispatch),
            first_group=first if has_room else None,
            groups=(end - first, 1, 1),
            flops=share(dispatch.flops),
            bytes_moved=share(dispatch.bytes_moved),
            effort=share(dispatch.effort),
        )

    return [piece(first) for first in range(0, count, length)]


def _starting_at(first: str, whole: Dispatch) -> Kernel:
    (x, y, z), source = whole.groups, whole.kernel.source
    assert _GROUP in source
    renumbering = fill("common/piece.glsl", first=first, x=x, y=y, z=z)
    return replace(whole.kernel, source=source.replace(_GROUP, f"{renumbering}\n{_GROUP}", 1))
