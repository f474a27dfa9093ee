"""Quantised weights: their error, their products, and that no kernel stores them at full width."""

import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.target import MatrixShape, Target
from vktrace.core.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from vktrace.quantization import QuantizedArray, quantize
from vktrace.runtime.numpy_device import NumpyDevice

BF16 = ml_dtypes.bfloat16
REFERENCE = NumpyDevice()


def unpacked(q):
    """The documented layout, read by NumPy alone, in float64. Also each weight's distance between levels."""
    levels = np.asarray(q.words).view(np.uint8)
    if q.bits == 4:
        levels = np.stack([levels & 15, levels >> 4], -1).reshape(*levels.shape[:-1], 2 * levels.shape[-1])
    scales, offsets = (np.repeat(np.asarray(x, np.float64), q.group_size, -1) for x in (q.scales, q.offsets))
    return [np.moveaxis(x[..., : q.length], -1, q.axis) for x in (levels * scales + offsets, scales)]


def on_host(rng, shape, bits, dtype=np.float32, **options):
    """Quantised by the NumPy device, which spares a kernel, with the weights that they stand for."""
    with vktrace.default_device(REFERENCE):
        q = vktrace.device_get(quantize(rng.standard_normal(shape).astype(dtype), bits, **options))
    return q, unpacked(q)[0]


def abstract(shape, bits, dtype=np.float16, **options):
    return vktrace.eval_shape(lambda w: quantize(w, bits, **options), vktrace.ShapeDtypeStruct(shape, dtype))


def assert_close(result, expected, tolerance=1e-5):
    assert result.shape == expected.shape
    np.testing.assert_allclose(
        np.asarray(result, np.float64), expected, atol=tolerance * abs(expected).max(), rtol=0
    )


@pytest.mark.parametrize(
    ("bits", "group_size", "shape", "axis", "dtype"),
    [(4, 64, (7, 128), -1, np.float32), (8, 32, (2, 33, 7), 1, np.float32), (4, 8, (7, 21), 1, BF16)],
)
def test_every_weight_is_within_half_a_level(rng, bits, group_size, shape, axis, dtype):
    lines = np.moveaxis(rng.standard_normal(shape), axis, -1)
    sizes, shifts = np.array([1, 1e-20, 1e20, 0, 0, 1, 1]), np.array([0, 0, 0, 0, 0.3, 100, -100])
    weights = np.moveaxis(lines * sizes[:, None] + shifts[:, None], -1, axis).astype(dtype)
    q = quantize(weights, bits, group_size=group_size, axis=axis)
    found, spacing = unpacked(q)

    assert (q.shape, q.dtype, q.ndim, q.size) == (shape, dtype, len(shape), weights.size)
    assert (abs(found - weights.astype(np.float64)) <= 0.5001 * spacing).all()
    first = np.moveaxis(weights, axis, -1)[..., 0, :group_size].astype(np.float64)
    assert (
        np.asarray(q.scales, np.float64)[..., 0, 0] <= 1.02 * np.ptp(first, axis=-1) / (2**bits - 1)
    ).all()
    np.testing.assert_allclose(
        np.asarray(q.dequantize(), np.float64), found, rtol=float(ml_dtypes.finfo(dtype).eps)
    )


@pytest.mark.parametrize("bits", [8, 4])
def test_the_largest_float16_stays_finite(bits):
    ends = [(-65504, 65504), (-65504, 0), (0, 65504), (-65504, -65504), (65504, 65504)]
    weights = np.array([np.linspace(*pair, 64) for pair in ends], np.float16)
    q = quantize(weights, bits)
    wrong = np.abs(np.asarray(q.dequantize(), np.float64) - weights.astype(np.float64))
    assert (wrong <= np.asarray(q.scales, np.float64) + 16).all()


def test_a_group_with_nan_or_infinity_becomes_nan_and_no_other_does():
    weights = np.ones((7, 128), np.float32)
    weights[[0, 1, 2], [5, 70, 0]] = np.nan, np.inf, -np.inf
    expected = np.ones_like(weights)
    expected[0, :64] = expected[1, 64:] = expected[2, :64] = np.nan
    np.testing.assert_array_equal(quantize(weights, 4).dequantize(), expected)


def test_size_counts_the_scales():
    assert [abstract((128, 256), bits).nbytes * 8 / (128 * 256) for bits in (4, 8)] == [4.5, 8.5]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("lines", "length"), [(33, 192), (6, 77)])
def test_products_on_either_side(rng, bits, lines, length):
    q, w = on_host(rng, (lines, length), bits)
    x, y = (rng.standard_normal((3, n), dtype=np.float32) for n in (length, lines))

    def products(w, x, y):
        return x @ w.T, w @ x[0], y @ w

    for result, expected in zip(vktrace.jit(products)(q, x, y), products(w, x, y), strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3), (BF16, 2e-2)])
def test_tiled_products(rng, dtype, tolerance):
    q, w = on_host(rng, (520, 257), 4, dtype, axis=0, group_size=32)
    x = rng.standard_normal((129, 520)).astype(dtype)
    layer = vktrace.jit(lambda x, w: x @ w)
    assert any("TILES_K" in kernel for kernel in layer.lower(x, q).kernels)
    result = layer(x, q)
    assert result.dtype == dtype
    assert_close(result, x.astype(np.float64) @ w, tolerance)


def test_a_product_that_is_split_along_its_depth(rng):
    q, w = on_host(rng, (2, 8192 + 64), 4, np.float16)
    x = rng.standard_normal(8192 + 64).astype(np.float16)
    product = vktrace.jit(lambda w, x: w @ x)
    assert product.lower(q, x).dispatch_count == 2
    assert_close(product(q, x), w @ x, 2e-3)


def test_eager_use_with_numpy_arrays_and_as_a_constant(rng):
    q, w = on_host(rng, (4, 8), 8, group_size=8)
    x = rng.standard_normal((2, 8), dtype=np.float32)
    assert_close(x @ q.T, x @ w.T)
    assert_close(vktrace.jit(lambda x: x @ q.T)(x), x @ w.T)
    assert_close(q @ q.T, w @ w.T)


@pytest.mark.parametrize(
    ("weights", "x", "expected"),
    [
        (np.float16, np.float32, np.float32),
        (BF16, BF16, BF16),
        (np.float32, BF16, np.float32),
        (BF16, np.int32, BF16),
    ],
)
def test_dtypes_promote_as_with_ordinary_weights(weights, x, expected):
    result = vktrace.eval_shape(
        lambda w, x: w @ x, abstract((4, 8), 4, np.float32).astype(weights), np.ones(8, x)
    )
    assert result.dtype == expected


def test_gradients_reach_the_activations(rng):
    q, w = on_host(rng, (8, 16), 4, group_size=8)
    x = rng.standard_normal((2, 16), dtype=np.float32)
    gradient = vktrace.grad(lambda x, w: ((x @ w.T) ** 2).sum())
    assert_close(vktrace.jit(gradient)(x, q), 2 * x @ w.T @ w)
    with vktrace.default_device(REFERENCE):
        assert_close(gradient(x, q), 2 * x @ w.T @ w)


def test_gradients_reach_the_scales_and_offsets(rng):
    q, w = on_host(rng, (3, 8), 4, group_size=8)
    scales, offsets = q.scales.astype(np.float32), q.offsets.astype(np.float32)

    def total(scales, offsets):
        return dataclasses.replace(q, scales=scales, offsets=offsets).dequantize().sum()

    by_scale, by_offset = vktrace.jit(vktrace.grad(total, (0, 1)))(scales, offsets)
    assert_close(by_scale, ((w - offsets) / scales).sum(-1, keepdims=True))
    assert_close(by_offset, np.full((3, 1), 8.0))


def test_stacks_work_with_vmap_scan_and_broadcasting(rng):
    q, w = on_host(rng, (3, 8, 8), 8, group_size=4)
    x = rng.standard_normal((3, 8), dtype=np.float32)

    @vktrace.jit
    def uses(q, x):
        chained, _ = vktrace.lax.scan(lambda h, layer: (layer @ h, None), x[0], q)
        shared = vktrace.vmap(lambda row: q @ row)(x)
        return vktrace.vmap(lambda layer, row: row @ layer.T)(q, x), chained, shared, x @ q.mT

    expected = (
        np.einsum("lij,lj->li", w, x),
        w[2] @ w[1] @ w[0] @ x[0],
        np.einsum("lij,rj->rli", w, x),
        x @ w.mT,
    )
    for result, wanted in zip(uses(q, x), expected, strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize(("shape", "axis"), [((9, 20), -1), ((9, 20), -2), ((9, 5, 3), -2)])
def test_row_lookup(rng, shape, axis):
    q, w = on_host(rng, shape, 4, group_size=8, axis=axis)
    rows, inside = np.array([[8, 0], [-2, 50]]), np.array([[8, 0], [7, 8]])
    many, one = vktrace.jit(lambda q, rows: (q[rows], q[3]))(q, rows)
    assert_close(many, w[inside])
    assert_close(one, w[3])


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_weights(shape):
    q = quantize(np.ones(shape, np.float32), 4)
    assert q.shape == shape
    np.testing.assert_array_equal(q @ np.ones(shape[1], np.float32), np.zeros(shape[0]))


HALF_SHAPES = (MatrixShape(16, 16, 16, "float16"),)
LARGE = Target(1024, 48 << 10, cores=132, subgroup_size=32, matrix_shapes=HALF_SHAPES)
USES = {
    "x @ w.T": lambda x, w: x @ w.T,
    "x @ w": lambda x, w: x @ w,
    "w @ x.T": lambda x, w: w @ x.T,
    "with an epilogue": lambda x, w: vktrace.nn.relu(x @ w.T + 1),
    "einsum": lambda x, w: jnp.einsum("ri,oi->ro", x, w.dequantize()),
    "lookup": lambda x, w: w[x[:, 0].astype(np.int32)],
    "gradient": lambda x, w: vktrace.vjp(lambda x: x @ w.T, x)[1](x)[0],
}


def lowered(use, rows, weights, target):
    graph = vktrace.make_graph(use)(vktrace.ShapeDtypeStruct((rows, weights.shape[1]), np.float16), weights)
    return compile_graph(graph, target)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("bits", "rows", "target"),
    [
        (4, 1, LARGE),
        (8, 5, Target()),
        (4, 2048, Target()),
        (8, 2048, dataclasses.replace(LARGE, workgroup_matrices=True)),
    ],
)
def test_nothing_is_stored_at_full_width(use, bits, rows, target):
    program = lowered(USES[use], rows, abstract((4096, 4096), bits), target)
    assert (program.dispatch_count, program.scratch_bytes) == (1, 0)


def test_weights_with_several_readers_or_in_a_loop_are_not_stored_either():
    def tied(x, w):
        return (w[x[:, 0].astype(np.int32)] @ w.T) @ w

    def looped(x, w):
        return vktrace.lax.fori_loop(0, 10, lambda _, x: x @ w.T, x)

    weights = abstract((4096, 4096), 4)
    for use in (tied, looped):
        assert lowered(use, 1, weights, LARGE).scratch_bytes < weights.nbytes / 100


@pytest.mark.parametrize("bits", [4, 8])
def test_a_vector_product_loads_each_word_and_scale_once_for_many_weights(bits):
    (kernel,) = lowered(USES["x @ w.T"], 1, abstract((4096, 4096), bits), LARGE).kernels
    step = kernel.split("void accumulate")[1].split("void store")[0]
    assert step.count("np_unpack_field") >= 4 * len(re.findall(r"Read\w+\(", step))
    assert "np_round" not in step


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda w, q: quantize(w, 3), ArgumentError, "8 or 4 bits"),
        (lambda w, q: quantize(w, 4, group_size=12), ArgumentError, "multiple of 8"),
        (lambda w, q: quantize(w, group_size=0), ArgumentError, "positive"),
        (lambda w, q: quantize(w[None], axis=0), ArgumentError, "last two axes"),
        (lambda w, q: quantize(w[0]), ShapeError, "needs a matrix"),
        (lambda w, q: quantize(w.astype(np.int32)), DTypeError, "floating"),
        (lambda w, q: q.astype(np.int8), DTypeError, "floating"),
        (lambda w, q: w @ q, ShapeError, r"try `\.T`"),
        (lambda w, q: quantize(w[None]).T, ShapeError, "mT"),
        (lambda w, q: jnp.tanh(q), ArgumentError, "dequantize"),
        (lambda w, q: np.asarray(q), ArgumentError, "dequantize"),
        (lambda w, q: q[:, 0], IndexingError, "dequantize"),
        (lambda w, q: q[w[:, 0] > 0], IndexingError, "dequantize"),
        (lambda w, q: w @ vktrace.tree.map(lambda x: x.astype(BF16), q).T, ShapeError, "is_leaf"),
    ],
)
def test_mistakes_are_named(call, error, words):
    with pytest.raises(error, match=words):
        vktrace.eval_shape(call, np.ones((4, 64), np.float32), abstract((4, 64), 8))


def test_it_prints_whatever_its_leaves_are():
    q = abstract((4, 64), 8).T
    assert "shape=(64, 4)" in repr(q)
    assert isinstance(vktrace.tree.map(lambda _: 0, q), QuantizedArray)
    assert "bits=8" in repr(vktrace.tree.map(lambda _: 0, q))


@pytest.mark.parametrize("wrap", [vktrace.jit, lambda function: function], ids=["jit", "eager"])
def test_a_dense_layer_takes_quantised_weights(rng, wrap):
    q, weights = on_host(rng, (70, 9), 4, axis=-2)
    x, bias = rng.standard_normal((3, 70), np.float32), rng.standard_normal(9, np.float32)
    y, _ = wrap(vktrace.layers.Dense(9).apply)({"weight": q, "bias": bias}, {}, x)
    np.testing.assert_allclose(y, x @ weights + bias, rtol=1e-4, atol=1e-4)
