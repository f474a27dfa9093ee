"""Every dtype's record, against NumPy and on the device. A new dtype is tested by being listed."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vktrace
import vktrace.numpy as jnp
from vktrace.compiler.codegen import scalars
from vktrace.compiler.target import Target
from vktrace.core import dtypes
from vktrace.core.dtype_records import RECORDS
from vktrace.core.options import exact_dtypes
from vktrace.ops.promotion import narrowed_if_half, widened, widened_if_half

each_dtype = pytest.mark.parametrize("dtype", RECORDS, ids=str)


@pytest.fixture(autouse=True)
def every_dtype_means_itself():
    with exact_dtypes():
        yield


def corners(dtype):
    values = [0, 1, *dtypes.extremes(dtype)]
    if dtype in dtypes.INEXACT:
        limits = ml_dtypes.finfo(dtype)
        values += [-0.0, 0.5, -1 / 3, limits.max, limits.smallest_normal]
    if dtype in dtypes.COMPLEX:
        values += [complex(0, -0.0), 1j / 3]
    return np.array(values, dtype)


def test_the_families():
    def names(family):
        return " ".join(sorted(map(dtypes.short_name, family)))

    assert names(dtypes.SIGNED) == "i16 i32 i64 i8"
    assert names(dtypes.UNSIGNED) == "u16 u32 u64 u8"
    assert names(dtypes.HALVES) == "bf16 f16"
    assert names(dtypes.COMPUTED_IN_FLOAT32) == "bf16 f16 f32"
    assert names(dtypes.FLOATS) == "bf16 f16 f32 f64"
    assert names(dtypes.COMPLEX) == names(dtypes.NUMBERS - dtypes.REAL_NUMBERS) == "c128 c64"
    assert dtypes.INEXACT == dtypes.DIFFERENTIABLE == dtypes.FLOATS | dtypes.COMPLEX
    assert {dtypes.BOOL} == dtypes.ALL - dtypes.NUMBERS == dtypes.BITS - dtypes.INTEGERS


@each_dtype
def test_the_arithmetic_dtype_holds_every_value_and_has_the_same_glsl_type(dtype):
    record, values = RECORDS[dtype], corners(dtype)
    assert values.astype(record.arithmetic).astype(dtype).tobytes() == values.tobytes()
    assert (record.glsl, record.vector) == (
        RECORDS[record.arithmetic].glsl,
        RECORDS[record.arithmetic].vector,
    )


@each_dtype
def test_literals_and_words_keep_the_corners(dtype):
    values = corners(dtype)

    @vktrace.jit
    def spelled(x, places):
        chosen = x
        for place, value in enumerate(values):
            chosen = jnp.where(places == place, jnp.asarray(value, dtype), chosen)
        return chosen, x.astype(bool)

    places = np.arange(2 * len(values))
    result, truths = spelled(jnp.asarray(np.tile(values[::-1], 2), dtype), places)
    assert np.asarray(result).tobytes() == np.concatenate([values, values[::-1]]).tobytes()
    assert_array_equal(truths, np.tile(values[::-1], 2).astype(bool))


@each_dtype
def test_a_dtype_asks_for_its_feature_and_no_other(dtype):
    source = f"{scalars.glsl_type(dtype)} x = {scalars.constant(1, dtype)};"
    if dtype in (dtypes.INT64, dtypes.UINT64):
        (line,) = scalars.extensions_for(source, Target(int64=True))
        assert line == "#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require"
        with pytest.raises(vktrace.errors.UnsupportedError, match="has no 64-bit integers"):
            scalars.extensions_for(source, Target())
    elif dtype in (dtypes.FLOAT64, dtypes.COMPLEX128):
        (line,) = scalars.extensions_for(source, Target(float64=True))
        assert line == "#extension GL_EXT_shader_explicit_arithmetic_types_float64 : require"
        with pytest.raises(vktrace.errors.UnsupportedError, match="has no float64"):
            scalars.extensions_for(source, Target(int64=True))
    else:
        assert scalars.extensions_for(source, Target()) == []


@each_dtype
def test_only_16_bit_floats_are_widened_and_narrowed_again(dtype):
    def steps(x):
        return widened(x), widened_if_half(x), narrowed_if_half(widened_if_half(x), dtype)

    results = vktrace.eval_shape(steps, vktrace.ShapeDtypeStruct((2,), dtype))
    is_half = dtype.name in ("float16", "bfloat16")
    wide = dtype if dtype in dtypes.INEXACT and not is_half else np.float32
    assert [x.dtype for x in results] == [wide, np.float32 if is_half else dtype, dtype]
