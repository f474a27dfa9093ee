"""Turns a case's float32 into float64, so that the same seeds and programs try both."""

import re
from dataclasses import replace

import numpy as np

from tests.compiler.fuzzing.foreign import unrecognised
from vktrace.core import reference
from vktrace.core.dtypes import FLOAT32, FLOAT64, HALVES
from vktrace.core.graph import remove_dead_nodes, uses, with_subgraphs
from vktrace.core.options import exact_dtypes
from vktrace.core.primitive import PRIMITIVES, constant, literal
from vktrace.core.tracing import trace

_ONLY_SINGLE = [
    primitive for name, primitive in PRIMITIVES.items() if re.match("bitcast|attention|unpack", name)
]


def _wide(dtype):
    return FLOAT64 if dtype == FLOAT32 or dtype in HALVES else dtype


def _visit(node, operands):
    if node.primitive is constant:
        value = node.params["value"]
        return [literal(np.asarray(value.data).astype(_wide(value.type.dtype)), value.type.weak_type)]
    if "body" in node.params and node.primitive.expand and not node.primitive.has_kernel:
        return reference.expansion(node).interpret(operands, _visit)
    params = {name: _wide(x) if isinstance(x, np.dtype) else x for name, x in node.params.items()}
    return node.primitive.bind(operands, with_subgraphs(params, _doubled))


def _doubled(graph):
    types = [x.with_dtype(_wide(x.dtype)) for x in graph.input_types]
    return trace(lambda *inputs: graph.interpret(inputs, _visit), types).graph


def doubled(case):
    """None if it has an operation that float64 lacks."""
    if uses(case.graph, _ONLY_SINGLE):
        return None
    with exact_dtypes(), unrecognised():
        graph = _doubled(remove_dead_nodes(case.graph))
    arguments = [x.astype(_wide(x.dtype)) for x in case.arguments]

    def expected():
        results = zip(reference.evaluate(graph, arguments), case.expected(), strict=True)
        return [
            (x, slack and 1e-12 * (1 + abs(x[np.isfinite(x)]).max(initial=0))) for x, (_, slack) in results
        ]

    target = replace(case.target, float64=True)
    return case._replace(graph=graph, arguments=arguments, expected=expected, target=target)


def single_precision_in(program):
    """The lines of its kernels that name float32, outside of comments and of the maths library."""
    found = []
    for kernel in (dispatch.kernel for dispatch in program.dispatches):
        source = re.sub(r"//.*", "", kernel.source)
        source = re.sub(r"(?ms)^\w+ np_\w+\([^\n]*?(\}$|\{$.*?^\})|^#define [^\n]*", "", source)
        found += [
            f"{kernel.name}: {line}" for line in re.findall(r".*\b(?:float|vec\d|\w+ToFloat)\b.*", source)
        ]
    return found
