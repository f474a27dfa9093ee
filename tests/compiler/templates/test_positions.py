"""argmax and argmin read their operand once."""

from dataclasses import replace

import numpy as np
import pytest

import vktrace
from tests.compiler.fuzzing.targets import RICHEST
from tests.compiler.lowering import f32
from vktrace.compiler.pipeline import compile_graph
from vktrace.core import dtypes


def both(x):
    return x.argmax(-1), x.argmin(-1)


@pytest.mark.parametrize("length", [5, 33, 70001])
@pytest.mark.parametrize("dtype", [np.float32, dtypes.BFLOAT16])
def test_the_first_of_equals_wins_and_so_does_the_first_nan(rng, length, dtype):
    choices = [[0.0, -0.0], [-np.inf], [np.inf, -np.inf, 1], [np.nan, -np.nan, np.inf, 2], [-1, -2, -1e30]]
    x = np.stack([rng.choice(numbers, length) for numbers in choices]).astype(dtype)
    np.testing.assert_array_equal(vktrace.jit(both)(x), both(x.astype(np.float32)))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8, np.bool_])
def test_integers_at_the_ends_of_their_range(rng, dtype):
    lowest, highest = dtypes.extremes(np.dtype(dtype))
    x = np.stack([rng.choice(numbers, 40) for numbers in ([lowest], [highest], [lowest, 0, highest])])
    np.testing.assert_array_equal(vktrace.jit(both)(x.astype(dtype)), both(x))


def test_sixteen_bit_candidates_are_rounded_before_they_compete():
    x = np.linspace(0, 1e-4, 50).astype(np.float16)
    assert vktrace.jit(lambda x: (x + 1).argmax())(x) == 0


@pytest.mark.parametrize(("has_int64", "passes"), [(True, 1), (False, 2)])
def test_passes_over_a_long_row(has_int64, passes):
    graph = vktrace.make_graph(lambda x: x.argmax())(f32(1 << 22))
    dispatches = compile_graph(graph, replace(RICHEST, int64=has_int64)).dispatches
    assert sum(any(x.region.size == 4 << 22 for x in d.bindings) for d in dispatches) == passes
