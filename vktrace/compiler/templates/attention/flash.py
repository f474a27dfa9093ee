"""The primitive that attention's kernels compute, and the record that their templates share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace.compiler.fusion.groups import Member
from vktrace.compiler.index import Index, ravel, variable
from vktrace.compiler.target import MatrixShape, Target
from vktrace.compiler.template import Epilogues, Operands, Template
from vktrace.compiler.templates.matrices import Side, StridedTile, matrix_shape, strided_tile
from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.core.primitive import Primitive
from vktrace.core.types import ArrayType

# Fewer rows get no matrices.
MIN_MATRIX_ROWS = 16


class FlashProblem(NamedTuple):
    """A workgroup holds a block of its `own` side's rows, and passes over all of the `other` side's."""

    # "forward", or for gradients the side that a workgroup holds: "queries" or "keys".
    mode: str
    own: int
    other: int
    features: int
    # None if q and v differ in theirs.
    dtype: np.dtype | None
    drops: bool = False
    precision: str = "highest"

    @staticmethod
    def of(mode: str, q: ArrayType, k: ArrayType, v: ArrayType) -> "FlashProblem":
        own, other = (k.shape[-2], q.shape[-2]) if mode == "keys" else (q.shape[-2], k.shape[-2])
        features = max(q.shape[-1], v.shape[-1])
        return FlashProblem(mode, own, other, features, q.dtype if q.dtype == v.dtype else None)

    @property
    def sets(self) -> int:
        """The products of the scores' shape: a gradient has the slopes too."""
        return 1 if self.mode == "forward" else 2

    def fragment(self, target: Target) -> MatrixShape | None:
        """The shape of tensor cores' products, if they suit."""
        if (
            self.dtype is None
            or self.own < MIN_MATRIX_ROWS
            or self.features > target.model.most_matrix_features
        ):
            return None
        return matrix_shape(self.dtype, target)


class FlashPlan(NamedTuple):
    """A workgroup holds `own` rows of one side, and passes over the other side `other` rows at a time."""

    mode: str
    own: int
    other: int
    width: int
    threads: int
    # Whether it has so few queries that reading the keys is all of its work.
    is_decoding: bool = False
    # Whether the weighted values are divided by their total. Those of a part of the keys are not.
    divides: bool = True
    # Whether the products pass through a tanh.
    is_capped: bool = False
    # What dropout does to a weight that it drops: "select" makes it 0, and "multiply" 0 times as large.
    dropout: str | None = None
    # Whether the arrays are float32 that was cut into two pieces of bfloat16; see in_pieces.py.
    in_pieces: bool = False

    @property
    def array_count(self) -> int:
        return 3 if self.mode == "forward" else 4


def _flash_type(
    q: ArrayType,
    k: ArrayType,
    v: ArrayType,
    *others: ArrayType,
    problem: FlashProblem,
    plan: FlashPlan,
    dtype: np.dtype,
) -> list[ArrayType]:
    per_row = ArrayType(q.shape[:2], dtypes.FLOAT32)
    results = {
        "forward": [per_row, per_row],
        "queries": [],
        "keys": [v.with_dtype(dtype) if plan.in_pieces else v],
    }
    return [(k if plan.mode == "keys" else q).with_dtype(dtype), *results[plan.mode]]


# One attention kernel, over one batch axis. Its operands are q, k, v and, for gradients,
# the cotangent; the scale, mask and bias; whether keys may be skipped; three spans of keys for each block of
# queries; and, for gradients, each query's peak, the inverse of its total and its mean slope.
# A capped one ends with the scale, mask and bias inside its tanh. With dropout, the three operands of
# dropout.py come next. The second pieces of arrays that were cut are the very last.
flash = Primitive("flash", infer=_flash_type)


def describe(node: Node, orders: Sequence[Index]) -> FlashProblem:
    return node.params["problem"]


def attention_template(name: str, rank: int, **fields: Any) -> Template:
    """Of those that have a plan, the one of the lowest `rank` is taken."""
    return Template(
        name,
        (flash,),
        describe=describe,
        cost=lambda problem, plan, target: rank,
        operands=Operands.VIEWS,
        epilogues=Epilogues.VIEWS,
        why_not_epilogue=_why_not_epilogue,
        # The peaks and totals, which only a gradient reads.
        optional_results=lambda node: [x for x in node.outputs if x.type.ndim == 2],
        **fields,
    )


def _why_not_epilogue(node: Node, member: Member) -> str | None:
    is_strided = result_block(node, member.node.outputs[0], member.position) is not None
    return None if is_strided else "a block of results would not be a plainly strided array"


def result_block(node: Node, root: Value, position: Index) -> StridedTile | None:
    """Where an attention kernel's block of results lies in `root`, whose elements are at `position`."""
    count, length, width = shape = node.outputs[0].type.shape

    def offset(row: Index, column: Index) -> Index:
        return position.substitute({"element": ravel([variable("batch", count), row, column], shape)})

    return strided_tile(
        root, offset, Side("block", node.params["plan"].own, length), Side("features", width, width)
    )
