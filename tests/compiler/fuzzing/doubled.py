"""Turns a case's floats into float64, so that the same seeds and programs try both."""

import re
from unittest import mock

import numpy as np

import vktrace
from tests.compiler.fuzzing.cases import check_case, compile_case
from tests.compiler.fuzzing.foreign import unrecognised
from vktrace.core import reference
from vktrace.core.dtypes import COMPLEX, FLOAT32, FLOAT64, HALVES
from vktrace.core.graph import has_dtypes, remove_dead_nodes, uses, with_subgraphs
from vktrace.core.options import exact_dtypes, overridden
from vktrace.core.primitive import PRIMITIVES, constant, literal
from vktrace.core.tracing import trace

_ONLY_SINGLE = [
    primitive for name, primitive in PRIMITIVES.items() if re.match("bitcast|attention|unpack|kernel", name)
]
# A type, or a literal without float64's suffix that is no whole number.
_SINGLE = re.compile(r"\b(float|vec\d|\w+ToFloat|np_narrow\w*|\d+\.\d*[1-9]\d*(?![\del]))\b")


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


def can_double(case):
    return not uses(case.graph, _ONLY_SINGLE) and not has_dtypes(case.graph, COMPLEX)


def doubled(case):
    with exact_dtypes(), unrecognised():
        graph = _doubled(remove_dead_nodes(case.graph))
    arguments = [x.astype(_wide(x.dtype)) for x in case.arguments]

    def expected():
        results = zip(reference.evaluate(graph, arguments), case.expected(), strict=True)
        return [
            (x, slack and 1e-12 * (1 + abs(x[np.isfinite(x)]).max(initial=0))) for x, (_, slack) in results
        ]

    return case._replace(graph=graph, arguments=arguments, expected=expected)


def single_precision_in(program):
    """The lines of its kernels that name float32, outside of comments and of the maths library."""
    found = []
    for kernel in (dispatch.kernel for dispatch in program.dispatches):
        source = re.sub(r"//.*", "", kernel.source)
        source = re.sub(r"(?ms)^\w+ np_\w+\([^\n]*?(\}$|\{$.*?^\})|^#define [^\n]*", "", source)
        found += [f"{kernel.name}: {line}" for line in source.splitlines() if _SINGLE.search(line)]
    return found


def check_doubled(case, device):
    case = doubled(case)
    assert not single_precision_in(compile_case(case))
    # The arguments stay wide, while the callbacks' int64 results still narrow as they were declared to.
    with mock.patch.object(vktrace, "device_put", overridden("jax_enable_x64", True)(vktrace.device_put)):
        check_case(case, device)
