"""The template for attention on VK_KHR_cooperative_matrix. Each subgroup holds one fragment's rows."""

from collections.abc import Iterator

from vktrace.compiler.codegen.scalars import HALF_NAMES
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.sizes import round_up
from vktrace.compiler.target import Target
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
    if problem.features > model.usual_totals * lanes_of_a_row:
        return
    width = round_up(problem.features, max(fragment.n, fragment.k))
    for subgroups, other in model.attention_on_subgroups:
        scores_of_a_lane = other // lanes_of_a_row
        fits_registers = (
            scores_of_a_lane % 8 == 0 and scores_of_a_lane * problem.sets <= model.most_row_elements
        )
        # A sheet's rows hold the weights as 16-bit floats, and a fragment of factors after them.
        fits_sheet = other >= max(2 * fragment.n, fragment.k)
        if fits_registers and fits_sheet and subgroups * subgroup <= target.max_invocations:
            yield FlashPlan(problem.mode, subgroups * fragment.m, other, width, subgroups * subgroup)


def _runs(plan: FlashPlan) -> tuple[int, int]:
    """The vectors in a row of features, and in a row of scores. A spare one staggers the banks."""
    return plan.width // 8 + 1, plan.other // 4 + 1


def _shared(problem: FlashProblem, plan: FlashPlan, target: Target) -> list[Shared]:
    run, sheet_run = _runs(plan)
    return [
        Shared("staging", "uvec4", 16, (max(2 * plan.other, plan.own) * run,)),
        Shared("sheets", "uvec4", 16, (problem.sets * plan.own * sheet_run,)),
    ]


def _write(shader: Shader, node: Node, plan: FlashPlan) -> Launch:
    slots, (run, sheet_run) = Slots(shader, node), _runs(plan)
    fragment = matrix_shape(slots.dtype, shader.target)
    assert fragment is not None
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
