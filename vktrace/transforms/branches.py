"""The branching primitive, `cond`, with its derivative and batching rules."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.graph import Graph, without_effects
from vktrace.core.primitive import Primitive
from vktrace.core.reference import evaluate
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.transforms.batching import batch_graph
from vktrace.transforms.forward import Tangent, jvp_graph
from vktrace.transforms.reverse import vjp_graph
from vktrace.transforms.subgraphs import (
    Flags,
    batch_flags,
    batched_subgraph,
    check_types,
    either,
    filled,
    present,
    spread,
    subgraph,
    tangent_flags,
    types_of,
)


def _cond_type(index: ArrayType, *operands: ArrayType, branches: tuple[Graph, ...]) -> list[ArrayType]:
    check_types("cond's index", [index], [ArrayType((), dtypes.INT32)])
    for branch in branches:
        check_types("A branch", operands, branch.input_types)
        check_types("cond's result", branch.output_types, branches[0].output_types)
    return [
        ArrayType(options[0].shape, options[0].dtype, all(option.weak_type for option in options))
        for options in zip(*(branch.output_types for branch in branches), strict=True)
    ]


def _cond_numpy(index: np.ndarray, *operands: np.ndarray, branches: tuple[Graph, ...]) -> list[np.ndarray]:
    return evaluate(branches[int(index)], operands)


def _cond(index: Tensor, rule: Any, branches: Sequence[Graph], *groups: Sequence[Tensor]) -> list[Tensor]:
    """Bind a choice between `rule(branch, *groups)` for each of the branches."""
    graphs = tuple(subgraph(functools.partial(rule, branch), *map(types_of, groups)) for branch in branches)
    return cond_p.bind([index, *(x for group in groups for x in group)], {"branches": graphs})


def _cond_jvp(operands: Sequence[Tensor], tangents: Sequence[Tangent], branches: tuple[Graph, ...]) -> Any:
    (index, *primals), flags = operands, present(tangents[1:])
    output_flags = either(*(tangent_flags(branch, flags) for branch in branches))

    def rule(branch: Graph, primals: list[Tensor], slopes: list[Tensor]) -> list[Tensor]:
        outputs, output_slopes = jvp_graph(branch, primals, spread(slopes, flags))
        return [*outputs, *filled(output_slopes, outputs, output_flags)]

    results = _cond(index, rule, branches, primals, filled(tangents[1:], primals, flags))
    return results[: len(output_flags)], spread(results[len(output_flags) :], output_flags)


def _cond_vjp(operands: Sequence[Tensor], active: Flags, branches: tuple[Graph, ...]) -> Any:
    """The way back takes the same branch, and runs it again."""
    index, *primals = operands
    results = _cond(index, lambda branch, inputs: vjp_graph(branch, inputs, active[1:])[0], branches, primals)

    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        flags = present(cotangents)

        def rule(branch: Graph, primals: list[Tensor], incoming: list[Tensor]) -> list[Tensor]:
            _, pull = vjp_graph(without_effects(branch), primals, active[1:])
            return filled(pull(spread(incoming, flags)), primals, active[1:])

        return spread(_cond(index, rule, branches, primals, filled(cotangents, results, flags)), active)

    return results, pullback


def _where(mask: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return ew.select(views.restore_axes(mask, range(1, x.ndim), x.shape), x, y)


def _cond_batch(operands: Sequence[Tensor], batched: Flags, size: int, branches: tuple[Graph, ...]) -> Any:
    (index, *inputs), flags = operands, list(batched[1:])
    if not batched[0]:
        output_flags = either(*(batch_flags(branch, flags, size) for branch in branches))
        graphs = tuple(batched_subgraph(branch, flags, output_flags, size) for branch in branches)
        return cond_p.bind(operands, {"branches": graphs}), output_flags

    # Examples disagree, so every branch runs. Cutting the derivative of the examples that did not choose a
    # branch keeps its NaNs out of their gradients; so shared floats must become one copy for each example.
    floats = [x.dtype in dtypes.FLOATS for x in inputs]
    inputs = views.with_batch_axis(
        inputs, [has or not own for has, own in zip(flags, floats, strict=True)], size
    )
    results: list[Tensor] = []
    for number, branch in enumerate(branches):
        taken = index == number
        guarded = [_where(taken, x, ew.stop_gradient(x)) if x.dtype in dtypes.FLOATS else x for x in inputs]
        outputs = views.with_batch_axis(*batch_graph(branch, guarded, either(flags, floats), size), size)
        results = [_where(taken, *pair) for pair in zip(outputs, results, strict=True)] if number else outputs
    return results, [True] * len(results)


# (index, *operands) -> branches[index](*operands). The index is an int32 scalar, already in range.
cond_p: Primitive = Primitive(
    "cond",
    infer=_cond_type,
    numpy=_cond_numpy,
    joint_jvp=_cond_jvp,
    joint_vjp=_cond_vjp,
    joint_batch=_cond_batch,
)
