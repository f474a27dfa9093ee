"""A seed becomes a graph, its arguments and a target, and is checked against the reference."""

import contextlib
import math
import random
from typing import NamedTuple
from unittest import mock

import numpy as np

import vktrace
from tests.compiler.fuzzing import (
    images,
    loop_nests,
    operations,
    ordering,
    patterns,
    rare,
    recurrences,
    solvers,
    stretching,
    tensorfloat32,
    training,
    wide_range,
)
from tests.compiler.fuzzing.attention import Attention
from tests.compiler.fuzzing.builder import (
    DTYPES,
    EDGE_LENGTHS,
    LONG_LENGTHS,
    MAX_SIZE,
    SMALL_LENGTHS,
    Builder,
    Item,
    Menu,
    random_data,
)
from tests.compiler.fuzzing.foreign import unrecognised
from tests.compiler.fuzzing.targets import random_target
from vktrace.compiler.passes import precompute
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.whole_loops import kernel
from vktrace.core import dtypes, reference, tree
from vktrace.core.graph import remove_dead_nodes
from vktrace.core.tracing import trace_tree

OPERATIONS = (
    operations.WEIGHTS
    | ordering.WEIGHTS
    | loop_nests.WEIGHTS
    | patterns.WEIGHTS
    | images.WEIGHTS
    | recurrences.WEIGHTS
    | tensorfloat32.WEIGHTS
    | solvers.WEIGHTS
    | stretching.WEIGHTS
    | training.WEIGHTS
    | wide_range.WEIGHTS
)
# What a graph starts with, so that the rare and the many-sided operations are tried often enough.
FIRST = [None] * 8 + [
    *patterns.WEIGHTS,
    *images.WEIGHTS,
    *recurrences.WEIGHTS,
    *solvers.WEIGHTS,
    *training.WEIGHTS,
    *wide_range.WEIGHTS,
    operations.control,
    *[loop_nests.looping_examples] * 2,
    *stretching.WEIGHTS,
    *[patterns.large_product] * 2,
]


class Case(NamedTuple):
    graph: vktrace.Graph
    arguments: list[np.ndarray]
    donated: tuple[int, ...]
    target: object
    # () -> for each output, the right value and how far from it a result may be.
    expected: object


def _random_shape(rng, lengths):
    shape = [rng.choice(lengths) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4]))]
    while math.prod(shape) > MAX_SIZE:
        shape[rng.randrange(len(shape))] = rng.choice(SMALL_LENGTHS)
    return shape


def _exact_case(rng, target):
    menu = Menu(OPERATIONS, DTYPES + [dtypes.INT64] * target.int64, target.preserves_nan)
    groups = rng.choices([SMALL_LENGTHS, EDGE_LENGTHS, LONG_LENGTHS, [0]], [10, 6, 1.5, 0.2], k=3)
    lengths, dtype = list(map(rng.choice, groups)), rng.choice(DTYPES)
    arguments = [
        random_data(rng, _random_shape(rng, lengths), dtype if rng.random() < 0.7 else rng.choice(DTYPES))
        for _ in range(rng.randint(1, 3))
    ]
    gradients = []

    def function(*inputs):
        b = Builder(rng.getrandbits(32), [Item(x, 3) for x in inputs], menu)
        b.grow(rng.randint(2, 10), first=rng.choice(FIRST))
        gradients.extend(b.gradients)
        shown = [b.pool[-1], *b.dead_ends(), *b.finished, *rng.choices(b.pool, k=rng.choice([0, 0, 1, 2]))]
        return [*b.gradients, *(item.x for item in shown)]

    def expected():
        # Ties share a derivative, which makes fractions.
        return [
            (x, 1e-4 * (1 + np.abs(x).max(initial=0)) if number < len(gradients) else 0)
            for number, x in enumerate(reference.evaluate(remove_dead_nodes(graph), arguments))
        ]

    graph = trace_tree(function, arguments)[0].graph
    return graph, arguments, expected


def _attention_case(rng, target):
    attention = Attention(rng.getrandbits(32), target.preserves_nan)

    def expected():
        """As it is spelled, in float32. Where float64 disagrees with that, rounding decides the result."""
        wide = [x.astype(np.float32) if x.dtype in dtypes.FLOATS else x for x in attention.arguments]
        with unrecognised():
            spelled = trace_tree(attention, wide)[0].graph
        single, token = reference.evaluate(spelled, wide), reference.double_precision.set(True)
        try:
            double = reference.evaluate(spelled, wide)
        finally:
            reference.double_precision.reset(token)
        with np.errstate(invalid="ignore"):
            doubts = [np.nan_to_num(abs(x - y), posinf=0).max() for x, y in zip(single, double, strict=True)]
        return [
            (x, slack + 2 * doubt)
            for x, slack, doubt in zip(single, attention.slack(single), doubts, strict=True)
        ]

    return trace_tree(attention, attention.arguments)[0].graph, attention.arguments, expected


def build_case(seed, own_target):
    rng = random.Random(seed)
    target = random_target(rng, own_target)
    graph, arguments, expected = (_attention_case if rng.random() < 0.3 else _exact_case)(rng, target)
    donated = tuple(number for number in range(len(arguments)) if rng.random() < 0.3)
    return Case(graph, arguments, donated, target, expected)


def rare_case(number, own_target):
    return directed_case(rare.PROGRAMS[number], number, own_target)


def directed_case(program, seed, own_target):
    function, shapes, types, change = program
    rng = np.random.default_rng(seed)
    arguments = [rng.integers(-2, 3, shape).astype(dtype) for shape, dtype in zip(shapes, types, strict=True)]
    graph = trace_tree(function, arguments)[0].graph
    return Case(
        graph,
        arguments,
        (),
        change(own_target),
        lambda: [(x, 0) for x in reference.evaluate(graph, arguments)],
    )


@contextlib.contextmanager
def _as_if_large():
    """Some rewrites begin at sizes that would make a graph too slow to check."""
    with (
        mock.patch.object(kernel, "MAX_ITERATIONS", 400),
        mock.patch.object(precompute, "MAX_SIZE", 70_000),
    ):
        yield


def compile_case(case):
    with _as_if_large():
        return compile_graph(case.graph, case.target, frozenset(case.donated))


def check_case(case, device):
    inputs = [vktrace.device_put(x, device) for x in case.arguments]
    with mock.patch.object(device, "_target", case.target), _as_if_large():
        results = tree.flatten(vktrace.jit(case.graph, donate_argnums=case.donated, device=device)(*inputs))[
            0
        ]
    for number, (got, (wanted, slack)) in enumerate(zip(results, case.expected(), strict=True)):
        assert got.dtype == case.graph.output_types[number].dtype
        got, wanted = (np.asarray(x, np.float64 if x.dtype in dtypes.FLOATS else None) for x in (got, wanted))
        if slack and case.graph.output_types[number].dtype == dtypes.FLOAT16:
            # The reference is float32. Where it leaves float16's range, so may the terms of any of its sums.
            overflows = (abs(wanted[np.isfinite(wanted)]) + slack > 65504).any()
            got = np.where(np.isfinite(got), got, wanted) if overflows else got
        if slack:
            # Whether a sum with an infinite term is NaN depends on which weights round to 0.
            got, wanted = (np.where(np.isfinite(x), x, np.nan) for x in (got, wanted))
            np.testing.assert_allclose(got, wanted, rtol=0, atol=slack, err_msg=f"output {number}")
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=f"output {number}")
    for x, original in zip(inputs, case.arguments, strict=True):
        assert x.is_deleted() or np.asarray(x).tobytes() == original.tobytes()
