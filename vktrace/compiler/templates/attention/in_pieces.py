"""Attention of float32 at the precision "tensorfloat32": the kernel of nv2.py, on two pieces of each array.

Queries and cotangents are cut as left operands, and keys and values as right ones, once for all kernels.
Each kernel cuts its weights and slopes as the opposite of the array that they multiply.
"""

from collections.abc import Sequence

from vktrace.compiler.sizes import round_up
from vktrace.compiler.target import Target
from vktrace.compiler.templates import pieces
from vktrace.compiler.templates.attention import nv2
from vktrace.compiler.templates.attention.flash import FlashPlan, FlashProblem, attention_template
from vktrace.core.dtypes import BFLOAT16
from vktrace.core.tensor import Tensor


def _plans(problem: FlashProblem, target: Target) -> list[FlashPlan]:
    is_allowed = target.workgroup_matrices and pieces.may_cut(problem.dtype, problem.precision, target)
    if not is_allowed or not problem._replace(dtype=BFLOAT16).fragment(target):
        return []
    own, other, threads = target.model.attention_on_workgroups
    # With few features there are registers for a square block, unless there are two results.
    other = own if problem.features <= own and problem.mode != "keys" else other
    return [FlashPlan(problem.mode, own, other, round_up(problem.features, 32), threads, in_pieces=True)]


def cut_arrays(arrays: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The first pieces of q, k, v and any cotangent, and their second pieces."""
    pairs = [pieces.cut(x, is_left=number not in (1, 2)) for number, x in enumerate(arrays)]
    return [first for first, _ in pairs], [second for _, second in pairs]


IN_PIECES = attention_template(
    "attention_nv2", rank=0, plans=_plans, store_operands=nv2.store_operands, write=nv2.write
)
