"""Runs a whole loop in one kernel, where its examples do not interact or it is small.

Each example gets an invocation, with its carry in registers, or a workgroup, with it in shared memory.

    totals, uneven                loops whose examples only seem to interact
    opening, expansions           trace the loop and those inside it into one graph, the `nest`
    stages                        which of its values are held
    shares                        which part of each belongs to an example
    plans, estimates              how many examples, and how many invocations for each
    kernel, steps, order          the GLSL of the loops and branches
    folds, carries, code          and of what they do
"""

import functools
from collections.abc import Collection, Sequence

from vktrace.compiler.passes.simplify import simplify
from vktrace.compiler.primitives import empty, loop_kernel, repeat, repeat_while
from vktrace.compiler.remarks import Refusal
from vktrace.compiler.target import Target
from vktrace.compiler.whole_loops.kernel import LoopKernel, write_kernel
from vktrace.compiler.whole_loops.nest import Declined
from vktrace.compiler.whole_loops.opening import open_up
from vktrace.compiler.whole_loops.plans import Plan, plans_for
from vktrace.compiler.whole_loops.totals import WideTotals
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value, uses
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import reduce_or
from vktrace.transforms.branches import cond_p
from vktrace.transforms.subgraphs import chosen

# Writing a kernel is what shows that a plan does not fit, so a few are tried.
MAX_TRIED = 3


def loops_as_kernels(graph: Graph, target: Target, remarks: list[str]) -> Graph:
    """The outermost loops that can be one kernel become a `loop_kernel`."""
    if not uses(graph, (repeat, repeat_while)):
        return graph
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    inner = functools.partial(loops_as_kernels, target=target, remarks=remarks)

    def rewrite(node: Node, operands: list[Tensor]) -> list[Tensor] | None:
        if node.primitive is cond_p:
            return cond_p.bind(operands, {"branches": tuple(map(inner, node.params["branches"]))})
        if node.primitive not in (repeat, repeat_while):
            return None
        try:
            return _as_kernel(node, operands, read, target)
        except Declined as reason:
            remarks.append(str(Refusal(node, "takes dispatches for each step", str(reason))))
        return node.primitive.bind(operands, {**node.params, "body": inner(node.params["body"])})

    return simplify(graph, rewrite)


def _as_kernel(node: Node, operands: list[Tensor], read: Collection[Value], target: Target) -> list[Tensor]:
    forms, totals = [(node, operands)], WideTotals(node)
    if totals.sums and node.primitive is repeat:
        forms.append(totals.loop(operands))
        read = {*read, *forms[1][0].outputs[len(node.outputs) :]}
    ways: list[tuple[Plan, Node, list[Tensor]]] = []
    failures = []
    for form in forms:
        try:
            ways += [(plan, *form) for plan in plans_for(open_up(*form), target)]
        except Declined as failure:
            failures.append(failure)
    for plan, loop, own in sorted(ways, key=lambda way: way[0].time)[:MAX_TRIED]:
        try:
            results = _follow(plan, own, [x in read for x in loop.outputs], target)
            return results if loop is node else totals.finish(operands, results)
        except Declined as failure:
            failures.insert(0, failure)
    raise failures[0]


def _follow(plan: Plan, operands: list[Tensor], is_read: list[bool], target: Target) -> list[Tensor]:
    carries, firsts = plan.stages.nest.top.carries, operands[-len(is_read) :]
    kernel = write_kernel(plan, chosen(carries, is_read), target)
    assert isinstance(operands[0], Tracer)
    given: dict[Value, Tensor] = {x: Tracer(operands[0].recorder, x) for x in plan.stages.operands}
    given |= {carry.old: first for carry, first in zip(carries, firsts, strict=True)}
    made = _run(kernel, given)
    # What is not read needs no value of its own.
    return [made.get(x.last, made.get(x.old, first)) for x, first in zip(carries, firsts, strict=True)]


def _run(kernel: LoopKernel, given: dict[Value, Tensor]) -> dict[Value, Tensor]:
    """Binds the dispatches, and gives the arrays that they write."""
    consts = [given[use.value] for use in kernel.uses if not use.writes]
    written = [use.value for use in kernel.uses if use.writes]
    state = [
        views.zeros(x.type) if x is kernel.saved else given[x] if x in given else empty(type=x.type)
        for x in written
    ]
    params = {"kernel": kernel, "results": len(written)}

    def until_finished(*inputs: Tensor) -> Sequence[Tensor]:
        results = loop_kernel.bind([*inputs[: len(consts)], *inputs[len(consts) + 1 :]], params)
        is_interrupted = views.cut_axis(results[-1], 0, 0, 1) == 1
        return [ew.convert(reduce_or.over(is_interrupted, [0, 1]), dtypes.INT32), *results]

    if kernel.dispatches == 1:
        state = loop_kernel.bind([*consts, *state], params)
    elif kernel.dispatches:
        body = trace(lambda *inputs: loop_kernel.bind(inputs, params), [x.type for x in (*consts, *state)])
        state = repeat.bind([*consts, *state], {"body": body.graph, "count": kernel.dispatches})
    else:
        operands = [*consts, views.full(ArrayType((), dtypes.INT32), 1), *state]
        body = trace(until_finished, [x.type for x in operands])
        state = repeat_while.bind(operands, {"body": body.graph})[1:]
    return dict(zip(written, state, strict=True))
