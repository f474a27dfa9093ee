"""Conversions between every pair of dtypes, reinterpretation of bits, and literals."""

import math

import numpy as np
import pytest

from tests.kernels.sweeps import (
    SPECIAL,
    any_floats,
    around,
    assert_same,
    on_device,
    special_values,
    without_subnormals,
)
from vktrace.core.dtypes import (
    ALL,
    BFLOAT16,
    BOOL,
    COMPLEX,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REAL_NUMBERS,
    real_of,
)
from vktrace.ops.elementwise import bitcast, convert, select
from vktrace.ops.views import full

DTYPES = sorted(ALL, key=str)
each_half = pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)


def samples(dtype, rng):
    if dtype == BOOL:
        return np.array([False, True, True, False, True])
    if dtype in COMPLEX:
        parts = samples(real_of(dtype), rng)
        return np.stack([parts, np.roll(parts, 1)], -1).view(dtype)[:, 0]
    if dtype == FLOAT64:
        ties = [1 + 2.0**-bits for bits in (8, 11, 24)]
        edges = around([*ties, 65520, 2**31, 2**32, 2**53, 2**63, 2**64, 2**128 - 2**103], 2, FLOAT64)
        wide = np.concatenate([edges, rng.normal(0, 200, 500), rng.normal(0, 2**62, 100), [1e300, -1e-300]])
        return np.concatenate([samples(FLOAT32, rng), wide])
    if dtype in FLOATS:
        edges = around([0.5, 1, 127, 128, 255, 256, 2**15, 65520, 2**16, 2**31, 2**32, 2**63, 2**64], steps=2)
        parts = [SPECIAL, edges, rng.normal(0, 200, 500), any_floats(rng, 500)]
        return np.concatenate(parts, dtype=np.float32).astype(dtype)
    edges = [sign * (2**bit + step) % 2**64 for bit in range(64) for step in (-1, 0, 1) for sign in (1, -1)]
    scattered = rng.integers(0, 2**64, 500, np.uint64) >> rng.integers(0, 64, 500, np.uint64)
    return np.concatenate([np.array(edges, np.uint64), scattered]).astype(dtype)


def rounded_once(x, dtype):
    """Some casts from float64 to 16 bits go by way of float32, and so round twice."""
    bits, least = (11, -13) if dtype == FLOAT16 else (8, -125)
    spacing = np.ldexp(1.0, np.maximum(np.frexp(x)[1], least) - bits)
    return (np.rint(x / spacing) * spacing).astype(dtype)


def converted(x, dtype):
    if dtype in COMPLEX:
        parts = (x.real, x.imag) if x.dtype in COMPLEX else (x, np.zeros_like(x))
        parts = [converted(part, real_of(dtype)) for part in parts]
        return np.stack(parts, -1).view(dtype)[:, 0]
    x = x.real if x.dtype in COMPLEX and dtype != BOOL else x
    if x.dtype == FLOAT64 and dtype in HALVES:
        return rounded_once(x, dtype)
    if FLOAT64 in (x.dtype, dtype) and dtype not in INTEGERS:
        return x.astype(dtype)
    if x.dtype in FLOATS and dtype in INTEGERS:
        limits = np.iinfo(dtype)
        values = [0 if math.isnan(value) else value for value in x.astype(np.float64).tolist()]
        return np.array([int(min(max(value, limits.min), limits.max)) for value in values], dtype)
    return (x.astype(np.float32) if x.dtype in FLOATS or dtype in FLOATS else x).astype(dtype)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_conversion_to_every_dtype(rng, source):
    x = samples(source, rng)
    results = on_device(lambda x: [convert(x, dtype) for dtype in DTYPES], x)
    for actual, dtype in zip(results, DTYPES, strict=True):
        assert_same(actual, converted(x, dtype), x)


@each_half
def test_every_16_bit_float_widens_exactly(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_same(on_device(lambda x: convert(x, FLOAT32), x), x.astype(np.float32), x)


@each_half
@pytest.mark.parametrize("leftover", [0, 1], ids=["whole_vectors", "odd_length"])
def test_narrowing_rounds_ties_to_even_even_inside_a_kernel(dtype, leftover):
    values = np.arange(2**15, dtype=np.uint16).view(dtype).astype(np.float64)
    values = values[np.isfinite(values)]
    ties = values + np.diff(values, append=2 * values[-1] - values[-2]) / 2
    awkward_nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    x = np.concatenate([awkward_nans, SPECIAL, around(ties, steps=1)])
    x = np.resize(x, x.size + -x.size % 1024 + leftover)
    assert_same(on_device(lambda x: convert(x, dtype), x), x.astype(dtype), x)
    and_back = on_device(lambda x: convert(convert(x, dtype), FLOAT32), x)
    assert_same(and_back, x.astype(dtype).astype(np.float32), x)


@pytest.mark.parametrize("source", sorted(REAL_NUMBERS, key=str), ids=str)
def test_bitcast_to_every_dtype_of_the_same_width(rng, source):
    x = samples(source, rng)
    x = x[~np.isnan(x)]  # A NaN's payload need not survive.
    targets = [
        dtype for dtype in DTYPES if dtype.itemsize == source.itemsize and dtype in REAL_NUMBERS - {source}
    ]
    results = on_device(lambda x: [bitcast(x, dtype=dtype) for dtype in targets], x)
    for actual, dtype in zip(results, targets, strict=True):
        assert_same(actual, x.view(dtype), x)


@pytest.mark.parametrize("dtype", sorted(NUMBERS, key=str), ids=str)
def test_literals_keep_every_bit(dtype):
    if dtype in INEXACT:
        values = without_subnormals([*SPECIAL, 0.1, 1 / 3, 6e-8, 1.0000001, 16777215, 3]).astype(
            real_of(dtype)
        )
        wide = [*special_values(FLOAT64), 0.1, 1 / 3, 1e-301, 1 + 2**-52, 1e22, 1e23]
        values = (np.array(wide) if values.dtype == FLOAT64 else values).view(dtype)
    else:
        limits = np.iinfo(dtype)
        values = np.array([limits.min, limits.min + 1, 0, limits.max // 2 + 1, limits.max], dtype)

    def look_up(index, result):
        for position, value in enumerate(values):
            result = select(index == position, full(result.type, value), result)
        return result

    assert_same(on_device(look_up, np.arange(values.size, dtype=np.int32), np.ones_like(values)), values)


def test_a_cast_from_float64_rounds_even_inside_a_kernel(rng):
    x, narrow = samples(FLOAT64, rng), [FLOAT32, FLOAT16, BFLOAT16]
    results = on_device(lambda x: [convert(convert(x, dtype), FLOAT64) for dtype in narrow], x)
    for actual, dtype in zip(results, narrow, strict=True):
        assert_same(actual, converted(x, dtype).astype(FLOAT64), x)
