"""float64, complex numbers and Fourier transforms, against JAX on a CPU."""

import dataclasses
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import vktrace
from tests.compiler.fuzzing.targets import RICHEST
from tests.jax_plugin.both_ways import translated
from tests.jax_plugin.oracle import assert_agrees, assert_text_agrees, joined, numbers, run_function, run_text
from vktrace.compiler.pipeline import compile_graph
from vktrace.core import options
from vktrace.jax_plugin._translation.registry import OPERATIONS

TOLERANCES = {"float64": 1e-13, "complex64": 1e-5, "complex128": 1e-13}


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_arguments_constants_and_callbacks_keep_every_bit(rng, dtype):
    short, long = numbers(rng, dtype, 2, 3), numbers(rng, dtype, 150)
    short.real[0] = -0.0, np.inf, np.nan

    def function(scalar, x):
        called = jax.pure_callback(lambda x: np.asarray(x)[::-1], jax.ShapeDtypeStruct(x.shape, dtype), x)
        return scalar, called, joined(short, long, jnp.full(2, long[0]), lax.pad(x, long[1], [(1, 0, 1)]))

    assert_agrees(function, numbers(rng, dtype), numbers(rng, dtype, 9))


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_elementwise_operations(rng, dtype):
    def function(x, y):
        unary = [lax.sign, lax.neg, lax.exp, lax.exp2, lax.log1p, lax.rsqrt, lax.logistic, lax.sin, lax.asinh]
        parts = abs(x), x.real, x.imag, lax.complex(y.real, x.real), x.real.astype(np.int8), x.astype(bool)
        return joined(*(f(x) for f in unary), *parts, x / y, x == y, x < y, jnp.maximum(x, y), x.conj() ** 3)

    x, y = numbers(rng, dtype, 2, 7)
    x[0] = y[0]
    assert_agrees(function, x, y, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_operations_on_whole_arrays(rng, dtype):
    def function(x, index):
        return joined(
            x @ x.T,
            jnp.convolve(x[0], x[1, :3]),
            *(fold(x, 1) for fold in (jnp.sum, jnp.prod, jnp.max, jnp.cumsum)),
            lax.reduce_window(x, np.zeros((), dtype), lax.add, (1, 2), (1, 2), "SAME"),
            jnp.sort(x[0], descending=True),
            x[0].at[index].add(x[1, index]),
            x[0].at[index].multiply(x[1, :3]),
            lax.fori_loop(0, index[0], lambda _, z: z * z, x[0]),
            jax.grad(lambda z: abs(z * z + 1).sum())(x),
        )

    assert_agrees(function, numbers(rng, dtype, 2, 5), np.int32([2, 0, 2]), tolerance=TOLERANCES[dtype])


def test_what_depends_on_the_bits_of_float64(rng):
    def function(x, key):
        rounded = [lax.reduce_precision(x, *bits) for bits in ((11, 40), (8, 23), (5, 2))]
        values, order = lax.top_k(x, 3)
        drawn = jax.random.uniform(key, (3,))
        return joined(*rounded, values, order, x.argmax(), drawn, lax.nextafter(x, 1.0), x.view(np.uint16))

    x = np.append(rng.standard_normal(4), [1, 1 + 1e-15, 1e300, -1e-300, -0.0])
    assert_agrees(function, x, np.uint32([1, 2]))


def test_operations_that_jax_does_not_write(rng):
    assert_text_agrees(
        """%0, %1, %2 = "stablehlo.batch_norm_training"(%a, %b, %b) {epsilon = 0.5 : f32, feature_index = 1}
            : ([4x2xf64], [2xf64], [2xf64]) -> ([4x2xf64], [2xf64], [2xf64])
        return %0, %2 : [4x2xf64], [2xf64]""",
        rng.standard_normal((4, 2)),
        rng.standard_normal(2),
        tolerance=1e-14,
    )


def test_the_bits_of_complex_numbers_as_narrower_ones(rng):
    body = """%0 = stablehlo.bitcast_convert %a : ([3xcomplex<f64>]) -> [3x2xcomplex<f32>]
        return %0 : [3x2xcomplex<f32>]"""
    narrow = numbers(rng, "complex64", 3, 2)
    np.testing.assert_array_equal(run_text("vulkan", body, narrow.view(np.complex128)[:, 0])[0], narrow)


def test_a_fused_multiply_add_of_float64_rounds_once(rng):
    a, b = rng.standard_normal((2, 200))
    c = np.where(np.arange(200) % 2, -a * b, rng.standard_normal(200))
    exact = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c, strict=True)]
    with options.overridden("jax_enable_x64", True):
        found = vktrace.jit(lambda *operands: OPERATIONS["stablehlo.fma"](None, *operands))(a, b, c)
        np.testing.assert_array_equal(found, exact)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_fourier_transforms(rng, dtype):
    def function(z):
        empty = jnp.fft.fft(z[:0])
        return joined(
            jnp.fft.ifft2(z), jnp.fft.rfft2(z.real), jnp.fft.irfft2(z, (3, 5)), jnp.fft.fft(z), empty
        )

    assert_agrees(function, numbers(rng, dtype, 3, 4), tolerance=TOLERANCES[dtype])


def test_the_options_of_our_own_api_do_not_reach_jax():
    with options.overridden("jax_enable_x64", True):
        (found,) = run_function("vulkan", lambda x: jnp.cumsum(x) + x.argmax(), np.float32([1, 3, 2]))
    assert found.tolist() == [2, 5, 7]


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_device_without_float64_refuses_it(dtype):
    graph = translated(lambda x: x * x, np.ones(3, dtype))
    with pytest.raises(vktrace.errors.UnsupportedError, match="shaderFloat64"):
        compile_graph(graph, dataclasses.replace(RICHEST, float64=False))
