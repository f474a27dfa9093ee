"""Integer operations of every width against Python's unbounded integers."""

import operator

import numpy as np
import pytest

from tests.kernels.sweeps import all_pairs, assert_same, on_device
from vktrace.core.dtypes import INTEGERS, SIGNED
from vktrace.ops import elementwise as ops
from vktrace.ops.transcendental import power
from vktrace.ops.views import full

each_integer = pytest.mark.parametrize("dtype", sorted(INTEGERS, key=str), ids=str)


def wrapped(values, dtype):
    return np.array([value % 2**64 for value in values], np.uint64).astype(dtype)


def edge_values(dtype, rng):
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 65, 2**32, 2**32 + 1, limits.max - 1, limits.max]
    values += [-value for value in values] + [limits.min, *rng.integers(0, 2**64, 8, np.uint64).tolist()]
    return np.unique(wrapped(values, dtype))


def truncated_quotient(x, y):
    return 0 if y == 0 else abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def truncated_power(x, y):
    return pow(x, abs(y), 2**64) if y >= 0 or abs(x) == 1 else 0


BINARY = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.divide: truncated_quotient,
    ops.remainder: lambda x, y: 0 if y == 0 else x - y * truncated_quotient(x, y),
    power: truncated_power,
    ops.shift_left: lambda x, y: x << (y if 0 <= y < 64 else 64),
    ops.shift_right: lambda x, y: x >> (y if 0 <= y < 64 else 64),
    ops.maximum: max,
    ops.minimum: min,
    ops.bitwise_and: operator.and_,
    ops.bitwise_or: operator.or_,
    ops.bitwise_xor: operator.xor,
}


@each_integer
def test_binary_operations(rng, dtype):
    x, y = all_pairs(edge_values(dtype, rng))
    results = on_device(lambda x, y: [primitive(x, y) for primitive in BINARY], x, y)
    for actual, reference in zip(results, BINARY.values(), strict=True):
        assert_same(actual, wrapped(map(reference, x.tolist(), y.tolist()), dtype), x, y)


@each_integer
def test_literal_second_operands(rng, dtype):
    x, limits = edge_values(dtype, rng), np.iinfo(dtype)
    literals = {0, 7, 64, limits.min, limits.max} | ({-1, -3} if dtype in SIGNED else set())
    primitives = (ops.divide, ops.remainder, ops.shift_left, ops.shift_right)
    cases = [(primitive, y) for primitive in primitives for y in sorted(literals)] + [(power, 7)]
    results = on_device(lambda x: [primitive(x, full(x.type, y)) for primitive, y in cases], x)
    for actual, (primitive, y) in zip(results, cases, strict=True):
        assert_same(actual, wrapped([BINARY[primitive](each, y) for each in x.tolist()], dtype), x)


@each_integer
def test_unary_operations(rng, dtype):
    references = {
        ops.negative: operator.neg,
        ops.bitwise_not: operator.invert,
        ops.sign: lambda x: (x > 0) - (x < 0),
        ops.population_count: lambda x: (x % 256**dtype.itemsize).bit_count(),
        **({ops.absolute: abs} if dtype in SIGNED else {}),
    }
    x = edge_values(dtype, rng)
    results = on_device(lambda x: [primitive(x) for primitive in references], x)
    for actual, reference in zip(results, references.values(), strict=True):
        assert_same(actual, wrapped(map(reference, x.tolist()), dtype), x)


@each_integer
def test_values_wrap_between_fused_operations(rng, dtype):
    def function(x, y):
        return [x + y < x, x * y <= y, -x == y, ~x > y, (x << 3) >> 3, (x - y) >> 1]

    x, y = all_pairs(edge_values(dtype, rng))
    for actual, expected in zip(on_device(function, x, y), function(x, y), strict=True):
        assert_same(actual, expected, x, y)
