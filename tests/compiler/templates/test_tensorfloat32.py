"""float32 on tensor cores keeps TensorFloat-32's bound for every element, whatever the operands hold."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.emulated_matrices import with_matrices
from tests.compiler.fuzzing.targets import RICHEST
from vktrace import lax, nn
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.target import Target
from vktrace.compiler.templates import pieces
from vktrace.runtime.devices import current_device

F32, LARGEST = np.float32, np.finfo(np.float32).max
# Two roundings to 11 bits, and those of the sum.
BOUND = 2.0**-10 + 2.0**-18
M, N, K = 136, 72, 200


@pytest.fixture(autouse=True)
def allowed():
    with vktrace.default_matmul_precision("tensorfloat32"):
        yield


def forced(template):
    model = replace(current_device().target.model, most_thin_flops=0, many_lines=64, shallowest_split=256)
    return with_matrices(current_device(), preferred_matmul=template, model=model)


@pytest.fixture(scope="module", params=["pieces", "scaled"])
def cores(request):
    with forced(request.param) as device:
        yield device


def kernel_for(template, device):
    """Matrices need subgroups, even emulated ones."""
    return f"matmul_{template if device.target.subgroup_size else 'registers'}"


def product(a, b):
    return a @ b


def product_of_transposes(a, b):
    return a.mT @ b.mT


def assert_within_bound(got, a, b):
    got, a, b = (np.asarray(x, np.float64) for x in (got, a, b))
    with np.errstate(all="ignore"):
        terms = a[..., None] * b[..., None, :, :]
        expected, size = terms.sum(-2), abs(terms).sum(-2)
        # What flushing subnormal pieces and results may cost.
        flushed = 2.0**-124 * (((a != 0) & (abs(a) < 2.0**-121)) @ abs(np.nan_to_num(b)) + a.shape[-1])
        flushed += 2.0**-124 * (abs(np.nan_to_num(a)) @ ((b != 0) & (abs(b) < 2.0**-121)))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    assert (abs(got[finite] - expected[finite]) <= (BOUND * size + flushed)[finite]).all()


def _normal(rng, *shape):
    return rng.standard_normal(shape)


def _spread(rng, decades, *shape):
    return 10.0 ** rng.uniform(-decades, decades, shape)


def _one_in_each_column(rng):
    return np.eye(K)[:, rng.integers(0, K, N)]


def _with(rng, x, *numbers):
    x.flat[rng.choice(x.size, len(numbers), replace=False)] = numbers
    return x


def _opposite_scales(rng):
    scales = _spread(rng, 30, K)
    return _normal(rng, M, K) * scales, _normal(rng, K, N) / scales[:, None]


def _few_tiny(rng):
    """Only some slices are unfit, and some results consist of nothing but their tiny elements."""
    a, b = _normal(rng, M, K), np.eye(K)[:, rng.permutation(K)[:N]]
    a[70, 64:128] *= 1e-20
    return a, b


def _blocks_of_all_sizes(rng, decades):
    """Each block is fit by itself, and each result comes from one of them."""
    sizes = np.kron(_spread(rng, decades, 3, 4) * (rng.random((3, 4)) < 0.8), np.ones((64, 64)))
    return rng.uniform(1, 2, (M, K)) * sizes[:M, :K], _one_in_each_column(rng) * _normal(rng, N)


CASES = {
    "near blocks": functools.partial(_blocks_of_all_sizes, decades=10),
    "far blocks": functools.partial(_blocks_of_all_sizes, decades=34),
    "normal": lambda rng: (_normal(rng, M, K), _normal(rng, K, N)),
    "zeros": lambda rng: (np.zeros((M, K)), _normal(rng, K, N)),
    "single terms": lambda rng: (_normal(rng, M, K), _one_in_each_column(rng) * _normal(rng, N)),
    "wide rows": lambda rng: (_spread(rng, 36, M, K), _one_in_each_column(rng)),
    "wide columns": lambda rng: (np.eye(M, K) * 1.7, -_spread(rng, 36, K, N)),
    "rows of all sizes": lambda rng: (_normal(rng, M, K) * _spread(rng, 18, M, 1), _spread(rng, 15, K, N)),
    "opposite scales": _opposite_scales,
    "few tiny": _few_tiny,
    "tiny by huge": lambda rng: (_normal(rng, M, K) * 1e-35, _normal(rng, K, N) * 1e37),
    "tiny by tiny": lambda rng: (_normal(rng, M, K) * 1e-20, _normal(rng, K, N) * 1e-15),
    "huge by huge": lambda rng: (_normal(rng, M, K) * 1e18, _normal(rng, K, N) * 1e17),
    "largest left": lambda rng: (LARGEST * rng.uniform(0.98, 1, (M, K)), _one_in_each_column(rng) * -0.3),
    "largest right": lambda rng: (
        np.eye(M, K) * 0.7,
        _with(rng, _normal(rng, K, N), *[LARGEST, -LARGEST] * 99),
    ),
    "smallest": lambda rng: (2.0 ** rng.uniform(-126, -115, (M, K)), _one_in_each_column(rng) * 1e30),
    "not finite": lambda rng: (
        _with(rng, _normal(rng, M, K).round(), *[np.inf, -np.inf, np.nan] * 5),
        _with(rng, _normal(rng, K, N).round() * 1e-30, *[np.inf, -np.inf, np.nan] * 5),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_element_keeps_the_bound(cores, rng, case):
    a, b = (x.astype(F32) for x in CASES[case](rng))
    assert_within_bound(vktrace.jit(product, device=cores)(a, b), a, b)


def test_short_integers_and_selections_are_exact(cores, rng):
    multiply = vktrace.jit(product, device=cores)
    assert multiply.lower(np.ones((M, K), F32), np.ones((K, N), F32)).dispatches[-1].kernel.name == (
        kernel_for(cores.target.preferred_matmul, cores)
    )
    for a, b in [
        (rng.integers(-60, 60, (M, K)), rng.integers(-60, 60, (K, N))),
        (rng.integers(-2048, 2049, (M, K)), _one_in_each_column(rng)),
        (np.eye(M, K), rng.integers(-2048, 2049, (K, N))),
    ]:
        np.testing.assert_array_equal(multiply(a.astype(F32), b.astype(F32)), a @ b)


def test_a_nan_with_only_low_bits_stays_one(cores):
    a, b = np.ones((M, K), F32), np.ones((K, N), F32)
    a.view(np.uint32)[0, 0], b.view(np.uint32)[1, 1] = 0x7F800001, 0xFFFFFFFF
    got = np.isnan(np.asarray(vktrace.jit(product, device=cores)(a, b)))
    assert got[0].all() and got[:, 1].all() and got.sum() == M + N - 1


def test_a_ragged_batch_of_transposes_that_is_split_along_its_depth(cores, rng):
    a, b = _normal(rng, 2, 19, 1100).astype(F32), _normal(rng, 2, 1100, 21).astype(F32)
    a[1, 3, 700:] *= 1e-25
    b[1, :700, 5] = 0
    multiply, stored = (
        vktrace.jit(product_of_transposes, device=cores),
        [x.swapaxes(1, 2).copy() for x in (a, b)],
    )
    assert_within_bound(multiply(*stored), a, b)
    assert multiply.lower(*stored).dispatches[-1].kernel.name == "rows"


def test_a_padded_convolution(rng):
    x, w = _normal(rng, 2, 7, 6, 8).astype(F32), _normal(rng, 3, 3, 8, 16).astype(F32)

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    exact = vktrace.jit(convolve, device=vktrace.devices()[-1])
    with forced("scaled") as device:
        ours = vktrace.jit(convolve, device=device)
        assert [each.kernel.name for each in ours.lower(x, w).dispatches] == [kernel_for("pieces", device)]
        error = abs(np.asarray(ours(x, w)) - np.asarray(exact(x, w)))
    assert (error <= BOUND * np.asarray(exact(abs(x), abs(w)))).all()


def test_no_pair_of_numbers_exceeds_the_bound(rng):
    """The worst lie just above a power of two, and halfway between two bfloat16."""
    x = np.concatenate([1 + np.arange(1024) / 2**14, rng.uniform(1, 2, 1000), [0, LARGEST]]).astype(F32)
    left, right = (
        np.asarray(vktrace.jit(pieces.cut, static_argnums=1)(x, side), float) for side in (True, False)
    )
    exact = np.outer(x.astype(float), x)
    assert (abs(left.T @ right - exact) <= 0.77 * 2**-10 * exact).all()


def attention_and_gradients(q, k, v):
    out, pull_back = vktrace.vjp(functools.partial(nn.dot_product_attention, is_causal=True), q, k, v)
    # With q's or k's size in the cotangent, a gradient would be subnormal, which a device may flush.
    return out, *pull_back(q * k * v)


@pytest.mark.parametrize("size", [1, 1e-15])
def test_attention_has_the_error_of_its_products(rng, size):
    q, k, v = (_normal(rng, 1, 75, 2, 40).astype(F32) * F32(scale) for scale in (size, 1 / size, 1e-5))
    expected = vktrace.jit(attention_and_gradients, device=vktrace.devices()[-1])(q, k, v)
    for ours, exact in zip(vktrace.jit(attention_and_gradients)(q, k, v), expected, strict=True):
        ours, exact = np.asarray(ours, float), np.asarray(exact, float)
        assert np.linalg.norm(ours - exact) < 2**-11 * np.linalg.norm(exact)


def kernels(function, *shapes, target=RICHEST):
    graph = vktrace.make_graph(function)(*(vktrace.ShapeDtypeStruct(shape, F32) for shape in shapes))
    return [dispatch.kernel for dispatch in compile_graph(graph, target).dispatches]


def names(*arguments, **options):
    return [kernel.name for kernel in kernels(*arguments, **options)]


def test_attention_takes_tensor_cores_only_if_all_its_products_may():
    def attend(precision):
        return lambda q, k, v: jnp.matmul(nn.softmax(q @ k.T), v, precision=precision)

    assert names(attend(None), *[(128, 64)] * 3)[-1] == "attention_nv2"
    assert names(attend("highest"), *[(128, 64)] * 3) == ["attention_portable"]


def test_the_model_chooses_by_size_and_epilogues_fuse():
    def layer(x, w):
        return nn.relu(x @ w + 1)

    assert names(layer, (4, 4096), (4096, 4096)) == ["matmul_thin"]
    assert names(layer, (100_000, 64), (64, 64)) == ["matmul_pieces"]
    assert names(layer, (4096, 4096), (4096, 4096)) == ["rows", "rows", "matmul_scaled"]
    assert names(layer, (4096, 4096), (4096, 4096), target=Target()) == ["matmul_registers"]


def test_operands_that_were_16_bits_take_one_product():
    def widened(left, right):
        return lambda a, b: a.astype(left).astype(F32) @ b.astype(right).astype(F32)

    assert names(widened("float16", "float16"), *[(512, 512)] * 2)[-1] == "matmul_khr"
    assert names(widened("float16", "bfloat16"), *[(512, 512)] * 2)[-1] != "matmul_khr"


def test_a_product_and_its_gradients_share_their_copies():
    def both(x, w, cotangent):
        out, pull_back = vktrace.vjp(product, x, w)
        return out, pull_back(cotangent)

    assert sorted(names(both, *[(4096, 4096)] * 3)) == ["matmul_scaled"] * 3 + ["rows"] * 3


def test_the_kernels_compile_for_real_matrices(device):
    found = [
        *kernels(attention_and_gradients, *[(1, 75, 2, 40)] * 3),
        *kernels(product, (100_000, 60), (60, 50)),
        *kernels(product_of_transposes, (4001, 4000), (4002, 4001)),
    ]
    special = [kernel for kernel in found if "coopMat" in kernel.source]
    assert [kernel.name for kernel in special] == [*["attention_nv2"] * 3, "matmul_pieces", "matmul_scaled"]
    for kernel in special:
        device.capabilities.compiler.compile(kernel.source, allow_1_6=True)
