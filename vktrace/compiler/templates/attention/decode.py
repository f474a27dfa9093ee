"""The template for attention with a few queries, as in decoding, which is bound by reading the keys."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vktrace.compiler.codegen.scalars import HALF_NAMES
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.sizes import ceil_div, power_of_two_above, workgroup_size
from vktrace.compiler.target import Target
from vktrace.compiler.template import Shared
from vktrace.compiler.templates.attention.flash import FlashPlan, FlashProblem, attention_template
from vktrace.compiler.templates.attention.slots import Slots
from vktrace.core.graph import Node

MAX_QUERIES = 8


def _plans(problem: FlashProblem, target: Target) -> Iterator[FlashPlan]:
    if problem.mode != "forward" or problem.own > MAX_QUERIES or problem.dtype is None:
        return
    subgroup, width = target.subgroup_size or 0, max(power_of_two_above(problem.features), 8)
    most_rows, steps, most_threads = target.model.decoding
    # So many neighbouring invocations make a lane, and read a whole row.
    chunks, rows = width * problem.dtype.itemsize // 16, min(power_of_two_above(problem.own), most_rows)
    if chunks > subgroup:
        return
    for_one_turn = power_of_two_above(ceil_div(problem.other, steps)) * chunks
    threads = max(
        min(for_one_turn, most_threads, workgroup_size(target, target.model.invocations_per_core // rows)),
        subgroup,
    )
    while threads >= subgroup:
        yield FlashPlan("forward", rows, threads // chunks * steps, width, threads, is_decoding=True)
        threads //= 2


def _shared(problem: FlashProblem, plan: FlashPlan, target: Target) -> list[Shared]:
    subgroups = plan.threads // (target.subgroup_size or 1)
    return [
        Shared("shares", "vec4", 16, (subgroups, plan.own, plan.width // 4)),
        Shared("peaks_and_totals", "vec2", 8, (subgroups, plan.own)),
    ]


def _chunk_slots(dtype: np.dtype) -> dict[str, Any]:
    if dtype not in HALF_NAMES:
        return {"chunk": "vec4", "parts": 1, "unpack": "x"}
    unpack = f"np_unpack_{HALF_NAMES[dtype]}"
    return {
        "chunk": "uvec4",
        "parts": 2,
        "unpack": f"vec4({unpack}(x[2u * part]), {unpack}(x[2u * part + 1u]))",
    }


def _write(shader: Shader, node: Node, plan: FlashPlan) -> Launch:
    slots = Slots(shader, node)
    functions = slots.functions(is_packed=slots.dtype in HALF_NAMES)
    return slots.launch(subgroups=True, functions=functions, **_chunk_slots(slots.dtype))


DECODE = attention_template("attention_decode", rank=2, plans=_plans, shared=_shared, write=_write)
