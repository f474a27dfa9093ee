"""The template for attention on VK_KHR_cooperative_matrix. Each subgroup holds one fragment's rows."""

from collections.abc import Iterator

from vktrace.compiler.codegen.scalars import HALF_NAMES
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.sizes import round_up
from vktrace.compiler.target import MatrixShape, Target
from vktrace.compiler.template import Shared
from vktrace.compiler.templates.attention.flash import FlashPlan, FlashProblem, attention_template
from vktrace.compiler.templates.attention.slots import Slots
from vktrace.compiler.templates.matrices import extensions, matrix_shape
from vktrace.core.graph import Node


def _plans(problem: FlashProblem, target: Target) -> Iterator[FlashPlan]:
    fragment, subgroup, model = problem.fragment(target), target.subgroup_size, target.model
    if fragment is None or subgroup is None or subgroup % fragment.m:
        return
    lanes_of_a_row = subgroup // fragment.m
    # The gradients of keys and values are two results.
    most_totals = min(model.usual_totals, model.most_totals // (2 if problem.mode == "keys" else 1))
    if problem.features > most_totals * lanes_of_a_row or target.matrices_waste_registers:
        return
    width = round_up(problem.features, max(fragment.n, fragment.k))
    for subgroups, other in model.attention_on_subgroups:
        scores_of_a_lane = other // lanes_of_a_row
        fits_registers = (
            scores_of_a_lane % 8 == 0 and scores_of_a_lane * problem.sets <= model.most_row_elements
        )
        is_whole_fragments = other >= max(fragment.n, fragment.k)
        if fits_registers and is_whole_fragments and subgroups * subgroup <= target.max_invocations:
            yield FlashPlan(problem.mode, subgroups * fragment.m, other, width, subgroups * subgroup)


def _runs(plan: FlashPlan, fragment: MatrixShape) -> tuple[int, int]:
    """The vectors in a row of features, and in a row of scores. A spare one staggers the banks."""
    # The latter then holds the weights as 16-bit floats, and a fragment's row of factors after them.
    return plan.width // 8 + 1, max(plan.other // 4, plan.other // 8 + fragment.n // 4) + 1


def _shared(problem: FlashProblem, plan: FlashPlan, target: Target) -> list[Shared]:
    fragment = problem.fragment(target)
    assert fragment is not None
    run, sheet_run = _runs(plan, fragment)
    return [
        Shared("staging", "uvec4", 16, (max(2 * plan.other, plan.own) * run,)),
        Shared("sheets", "uvec4", 16, (problem.sets * plan.own * sheet_run,)),
    ]


def _write(shader: Shader, node: Node, plan: FlashPlan) -> Launch:
    slots = Slots(shader, node)
    fragment = matrix_shape(slots.dtype, shader.target)
    assert fragment is not None
    run, sheet_run = _runs(plan, fragment)
    return slots.launch(
        subgroups=True,
        functions=slots.functions(is_packed=True),
        fragment_m=fragment.m,
        fragment_n=fragment.n,
        fragment_k=fragment.k,
        run=run,
        sheet_run=sheet_run,
        extensions=extensions({slots.dtype}, workgroup=False),
        pack=f"np_pack_{HALF_NAMES[slots.dtype]}",
    )


KHR = attention_template("attention_khr", rank=1, plans=_plans, shared=_shared, write=_write)
