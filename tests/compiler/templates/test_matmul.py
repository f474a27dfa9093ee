import contextlib
from dataclasses import replace

import jax
import ml_dtypes
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.emulated_matrices import with_matrices
from vktrace import lax
from vktrace.compiler.templates.matmul import tiles
from vktrace.compiler.templates.matmul.legal_form import bfloat16_triples
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.runtime.devices import current_device

BF16 = ml_dtypes.bfloat16
# A result is rounded once, to half a unit in its last place.
TOLERANCES = {np.float32: 2e-6, np.float16: 4e-4, BF16: 3e-3}


def normal(rng, dtype, *shape):
    return rng.standard_normal(shape).astype(dtype)


def error(got, expected):
    assert got.shape == expected.shape
    return np.linalg.norm(np.asarray(got).astype(np.float64) - expected) / np.linalg.norm(expected)


def wide(*arrays):
    return [x.astype(np.float64) for x in arrays]


def kernels(function, *arguments):
    return [dispatch.kernel.name for dispatch in function.lower(*arguments).dispatches]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize(
    "shape", [(256, 256, 512), (259, 515, 131), (264, 520, 136), (1, 1031, 520), (520, 3, 264)]
)
def test_products_match_numpy(tier, rng, dtype, shape):
    m, n, k = shape
    a, b = normal(rng, dtype, m, k), normal(rng, dtype, k, n)
    got = vktrace.jit(jnp.matmul, device=tier)(a, b)
    assert got.dtype == dtype
    assert error(got, np.matmul(*wide(a, b))) < TOLERANCES[dtype]


@pytest.mark.parametrize("spelling", ["bmk,bkn->bmn", "bkm,bnk->bmn", "mbk,nbk->mbn", "bkm,bkn->bnm"])
def test_transposed_and_batched_operands_need_no_copies(tier, rng, spelling):
    sizes = {"b": 3, "m": 256, "n": 384, "k": 96}
    a, b = (normal(rng, np.float16, *map(sizes.get, axes)) for axes in spelling[:7].split(","))
    multiply = vktrace.jit(lambda a, b: jnp.einsum(spelling, a, b), device=tier)
    assert error(multiply(a, b), np.einsum(spelling, *wide(a, b), optimize=True)) < TOLERANCES[np.float16]
    assert kernels(multiply, a, b) == [f"matmul_{tier.target.preferred_matmul}"]


@pytest.mark.parametrize("rows", [2, 264])
def test_bias_activation_residual_and_cast_fuse(tier, rng, rows):
    x, w, b, skip = (
        normal(rng, np.float16, *shape) for shape in [(rows, 256), (256, 392), (392,), (rows, 392)]
    )

    @vktrace.jit(device=tier)
    def layer(x, w, b, skip):
        before = x @ w + b
        return before, (jnp.maximum(before, 0) + skip).astype(np.float32)

    x64, w64, b64, skip64 = wide(x, w, b, skip)
    before, after = layer(x, w, b, skip)
    assert error(before, x64 @ w64 + b64) < 4e-4
    assert error(after, np.maximum(x64 @ w64 + b64, 0) + skip64) < 6e-4
    assert len(kernels(layer, x, w, b, skip)) == 1


def test_a_vocabulary_of_odd_size(tier, rng):
    x, words = normal(rng, np.float16, 16, 32) / 64, normal(rng, np.float16, 50257, 32)

    @vktrace.jit(device=tier)
    def there_and_back(x, words):
        logits = x @ words.T
        return logits, logits @ words, logits.T @ x

    logits, back, gradient = there_and_back(x, words)
    assert error(logits, np.matmul(*wide(x, words.T))) < 4e-4
    assert error(back, np.matmul(*wide(np.asarray(logits), words))) < 4e-4
    assert error(gradient, np.matmul(*wide(np.asarray(logits).T, x))) < 4e-4


@pytest.mark.parametrize(("m", "n", "k"), [(40, 48, 20011), (1, 8, 300001), (16, 16, 140000)])
def test_a_deep_product_with_few_outputs_splits_its_depth(tier, rng, m, n, k):
    a, b = normal(rng, np.float16, m, k), normal(rng, np.float16, k, n)
    multiply = vktrace.jit(jnp.matmul, device=tier)
    assert error(multiply(a, b), np.matmul(*wide(a, b))) < 6e-4
    assert kernels(multiply, a, b)[-1] == "rows"


def test_every_tile_gives_the_same_product(tier, rng):
    a, b = normal(rng, np.float16, 200, 328), normal(rng, np.float16, 328, 280)
    problem = Problem(1, 200, 280, 328, a.dtype, "highest")
    graph = vktrace.make_graph(jnp.matmul)(a, b)
    own = [
        tile
        for tile in tiles.ranked(problem, tier.target)
        if tile.template.endswith(tier.target.preferred_matmul)
    ]
    assert own
    for tile in own:
        program = vktrace.compiler.pipeline.compile_graph(
            graph, replace(tier.target, tuned=((problem, tile),))
        )
        assert program.dispatches[0].choice == (problem, tile)
        got = tier.load(program)([a, b])[0].read((200, 280), a.dtype)
        assert error(got, np.matmul(*wide(a, b))) < 4e-4, tile


@pytest.mark.parametrize("skip_dtype", [np.float16, np.float32])
def test_a_residual_that_is_read_early_meets_its_own_results(rng, skip_dtype):
    a, b = normal(rng, np.float16, 2, 100, 72), normal(rng, np.float16, 2, 72, 152)
    skip = normal(rng, skip_dtype, 2, 100, 160)
    problem = Problem(2, 100, 152, 72, a.dtype, "highest")
    graph = vktrace.make_graph(lambda a, b, skip: (a @ b + skip[::-1, :, 8:]).astype(a.dtype))(a, b, skip)
    expected, early = np.matmul(*wide(a, b)) + skip[::-1, :, 8:], 0
    model = replace(current_device().target.model, most_thin_flops=0)
    # Vulkan's minimum limits have no subgroups, and so no matrices.
    full = current_device().sibling(minimal=False)
    with contextlib.closing(full), with_matrices(full, model=model) as device:
        for tile in tiles.ranked(problem, device.target):
            target = replace(device.target, tuned=((problem, tile),))
            program = vktrace.compiler.pipeline.compile_graph(graph, target)
            if "early[0] =" in program.dispatches[0].kernel.source:
                early += 1
                got = device.load(program)([a, b, skip])[0].read(expected.shape, a.dtype)
                assert error(got, expected) < 4e-4, tile
    assert early


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32])
@pytest.mark.parametrize("size", [5, 270])
def test_integer_products_wrap_like_numpy(rng, dtype, size):
    a, b = (rng.integers(0, 100, (size, size)).astype(dtype) for _ in range(2))
    np.testing.assert_array_equal(vktrace.jit(jnp.matmul)(a, b), a @ b)


def test_high_precision_is_nearly_float32(tier, rng):
    a, b = normal(rng, np.float32, 256, 300), normal(rng, np.float32, 300, 272)
    multiply = vktrace.jit(lambda a, b: jnp.matmul(a, b, precision="high"), device=tier)
    assert error(multiply(a, b), np.matmul(*wide(a, b))) < 2e-5
    has_bfloat16 = any(shape.dtype == "bfloat16" for shape in tier.target.matrix_shapes)
    assert ("matmul_registers" not in kernels(multiply, a, b)) == has_bfloat16


def test_bfloat16_triples_keep_accuracy_and_infinities(rng):
    a, b = normal(rng, np.float32, 1, 20, 64), normal(rng, np.float32, 1, 64, 24)
    a[0, 0, 0], a[0, 1, 0], b[0, 0] = np.inf, 3.4e38, 0.5
    got = vktrace.jit(lambda a, b: jnp.matmul(*bfloat16_triples(a, b), preferred_element_type=np.float32))(
        a, b
    )
    assert np.all(np.asarray(got)[0, 0] == np.inf)
    np.testing.assert_allclose(got[0, 1], 1.7e38, rtol=1e-4)
    assert error(got[0, 2:], np.matmul(*wide(a, b))[0, 2:]) < 2e-5


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")])
@pytest.mark.parametrize(
    ("inputs", "window", "stride", "groups"), [(32, 3, 1, 1), (3, 7, 2, 1), (64, 1, 2, 1), (48, 3, 2, 48)]
)
def test_convolutions_and_their_gradients_store_no_patches(tier, rng, layout, inputs, window, stride, groups):
    sizes = {"N": 6, "H": 40, "W": 36, "C": inputs}
    x = normal(rng, np.float16, *map(sizes.get, layout[0]))
    w = (
        normal(
            rng, np.float16, *map({"H": window, "W": window, "I": inputs // groups, "O": 48}.get, layout[1])
        )
        / 8
    )

    def convolve(x, w):
        return lax.conv_general_dilated(
            x, w, (stride, stride), "SAME", dimension_numbers=layout, feature_group_count=groups
        )

    def with_gradients(x, w):
        out, pull_back = vktrace.vjp(convolve, x, w)
        return out, *pull_back(
            jnp.cos(jnp.arange(out.size) % 97).reshape(out.shape).astype(np.float16).astype(out.dtype)
        )

    got = vktrace.jit(with_gradients, device=tier)(x, w)
    expected = vktrace.jit(with_gradients, device=vktrace.devices()[-1])(
        x.astype(np.float32), w.astype(np.float32)
    )
    for ours, theirs in zip(got, expected, strict=True):
        assert error(ours, np.asarray(theirs, np.float64)) < 6e-4
    fused = vktrace.jit(lambda x, w: vktrace.nn.relu(convolve(x, w) + 1), device=tier).lower(x, w)
    assert fused.scratch_bytes <= 4 * x.nbytes
    assert fused.dispatches[-1].bindings[-1].region == fused.outputs[0]


def test_a_chain_of_channels_first_convolutions_copies_only_its_input_and_filters(tier, rng):
    x, w = normal(rng, np.float16, 4, 32, 48, 48), normal(rng, np.float16, 32, 32, 3, 3) / 16

    def chain(x, w):
        for _ in range(3):
            x = vktrace.nn.relu(lax.conv(x, w, (1, 1), "SAME"))
        return x

    jitted = vktrace.jit(chain, device=tier)
    expected = vktrace.jit(chain, device=vktrace.devices()[-1])(x.astype(np.float32), w.astype(np.float32))
    assert error(jitted(x, w), np.asarray(expected, np.float64)) < 1e-3
    *copies, first, second, third = jitted.lower(x, w).dispatches
    assert [each.kernel.name for each in copies] == ["map", "map"]
    for product in (first, second, third):
        assert product.kernel.name.startswith("matmul") and "ReadShort(buffer" not in product.kernel.source


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "HWIO", "NCHW")])
@pytest.mark.parametrize(("channels", "outputs", "window"), [(1, 1, 5), (1, 3, 4), (8, 8, 7), (8, 16, 5)])
def test_wide_depthwise_and_single_channel_convolutions(rng, layout, channels, outputs, window):
    x = normal(rng, np.float32, *map({"N": 3, "H": 64, "W": 96, "C": channels}.get, layout[0]))
    w = normal(rng, np.float32, window, window, 1, outputs)

    def with_gradients(x, w):
        options = {"dimension_numbers": layout, "feature_group_count": channels}
        out, pull_back = vktrace.vjp(
            lambda *xs: lax.conv_general_dilated(*xs, (1, 1), "SAME", **options), x, w
        )
        return out, *pull_back(out)

    out, pull_back = jax.vjp(
        lambda *xs: jax.lax.conv_general_dilated(*xs, (1, 1), "SAME", None, None, layout, channels), x, w
    )
    for ours, theirs in zip(vktrace.jit(with_gradients)(x, w), (out, *pull_back(out)), strict=True):
        assert error(ours, np.asarray(theirs, np.float64)) < 1e-5


def test_a_single_channel_convolution_of_more_terms_than_32_bits_count():
    x, w = (vktrace.ShapeDtypeStruct(shape, np.float32) for shape in [(1, 1, 4096, 4096), (4, 1, 11, 11)])
    assert vktrace.jit(lambda x, w: lax.conv(x, w, (1, 1), "SAME")).lower(x, w).dispatch_count == 1


@pytest.mark.parametrize("seed", range(12))
def test_a_dilated_input_in_phases(monkeypatch, device, seed):
    model = replace(device.target.model, least_phased_multiplications=0)
    monkeypatch.setattr(device, "_target", replace(device.target, model=model))
    rng = np.random.default_rng(seed)
    spacing = [(2,), (5,), (2, 2), (3, 2), (1, 4), (2, 2, 2)][seed % 6]
    rank, groups = len(spacing), int(rng.choice([1, 2, 4]))
    x = rng.integers(-3, 4, (2, 4, *rng.integers(5, 9, rank))).astype(np.float32)
    w = rng.integers(-3, 4, (8, 4 // groups, *rng.integers(1, 6, rank))).astype(np.float32)
    options = (1,) * rank, rng.integers(-2, 6, (rank, 2)).tolist(), spacing, None, None, groups
    ours = vktrace.jit(lambda x, w: lax.conv_general_dilated(x, w, *options))(x, w)
    np.testing.assert_array_equal(ours, jax.lax.conv_general_dilated(x, w, *options), strict=True)


def test_a_transposed_convolution_multiplies_no_zeros():
    x, w = (vktrace.ShapeDtypeStruct(shape, np.float16) for shape in [(32, 32, 32, 64), (4, 4, 64, 128)])
    program = vktrace.jit(lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME")).lower(x, w)
    assert sum(each.flops for each in program.dispatches) == 2 * x.size * 4 * 4 * 128
