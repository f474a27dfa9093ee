"""What JAX emits, against JAX on a CPU. Each program does many things, because compiling takes the time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.jax_plugin.both_ways import shaped, translated
from tests.jax_plugin.oracle import assert_agrees, assert_equal_arrays, run_function

FLOATS = [np.float32, np.float16, jnp.bfloat16]
AWKWARD = np.array([0.0, -0.0, 1.5, -2.5, 0.5, np.inf, -np.inf, np.nan, 300.0, -300.0, 60000.0, 0.49999997])


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_integers_at_their_corners(dtype):
    limits = np.iinfo(dtype)
    corners = np.array(
        [0, 1, 2, 7, limits.bits - 1, limits.bits, limits.min, limits.max, limits.max - 2], dtype
    )
    x, y = np.array(list(itertools.product([*corners, ~dtype(0)], repeat=2)), dtype).T
    binary = lax.div, lax.rem, lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, lax.mulhi

    def corner_cases(x, y):
        unary = lax.clz(x), lax.population_count(x), lax.sign(x), lax.neg(x), lax.clamp(y, x, dtype(9))
        return *(each(x, y) for each in binary), *unary, x.astype(np.int16), x.astype(bool)

    with jax.enable_x64():
        assert_agrees(corner_cases, x, y)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_round_and_convert_exactly(dtype):
    def exact(x):
        rounded = [lax.round(x, method) for method in lax.RoundingMethod]
        converted = [x.astype(each) for each in (bool, np.int8, np.uint16, np.int32, np.uint32)]
        reduced = [lax.reduce_precision(x, *bits) for bits in [(5, 10), (8, 2), (3, 0), (4, 30)]]
        finite = jnp.nan_to_num(x)
        small = lax.bitcast_convert_type(finite, np.uint8)
        return rounded, converted, reduced, lax.sign(x), small, lax.bitcast_convert_type(small, dtype)

    assert_agrees(exact, np.append(AWKWARD, [0.01, 1.375, 15.5]).astype(dtype))


def test_special_functions(rng):
    names = "acos asin atan atanh asinh sinh cosh erf erfc erf_inv lgamma digamma bessel_i1e exp2 tan cbrt"

    def special(x):
        binary = lax.zeta(x + 2, x), lax.polygamma(1.0, x), lax.nextafter(x, -x)
        return [getattr(lax, name)(x) for name in names.split()], lax.acosh(x + 1), binary

    assert_agrees(special, rng.uniform(0.1, 0.9, 9).astype(np.float32), tolerance=1e-5)


def test_constants_of_every_dtype_and_size(rng):
    dtypes = [bool, np.int8, np.uint16, np.int32, np.int64, np.uint64, *FLOATS]
    arrays = [
        rng.integers(-99, 99, shape).astype(dtype) for dtype in dtypes for shape in [(2, 3), (3, 70), (0, 2)]
    ]
    arrays += [np.full(4, -0.0, jnp.bfloat16), AWKWARD.astype(jnp.bfloat16), np.full(2, 2**64 - 1, np.uint64)]
    with jax.enable_x64():
        assert_equal_arrays(run_function("vulkan", lambda: [jnp.asarray(x) for x in arrays]), arrays)


def test_shapes_and_empty_arrays(rng):
    def rearranged(x, fill, start):
        nothing = x[:0]
        return (
            lax.broadcast_in_dim(x, (4, 2, 5), (0, 2)),
            lax.pad(x, fill, [(1, -1, 2), (-2, 3, 0)]),
            lax.pad(nothing, fill, [(1, 1, 1), (0, 0, 0)]),
            lax.dynamic_update_slice(x, x[::-2, 1:3], (start, start)),
            lax.dynamic_slice(x, (start, start - start), (2, 3)),
            jnp.concatenate([nothing, x]).T,
            *(nothing.sum(0), nothing.T @ nothing, jnp.sort(nothing), x[nothing.astype(int)]),
        )

    assert_agrees(rearranged, rng.normal(size=(4, 5)).astype(np.float32), np.float32(7), np.uint32(2**32 - 1))


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (None, "tensorfloat32"),
        ("tensorfloat32", "tensorfloat32"),
        ("TF32_TF32_F32", "tensorfloat32"),
        ("BF16_BF16_F32_X3", "high"),
        ("F32_F32_F32", "highest"),
        ("highest", "highest"),
        (("default", "highest"), "highest"),
    ],
)
def test_a_product_is_as_accurate_as_on_cuda(asked, expected):
    graph = translated(lambda x: jnp.dot(x, x, precision=asked), shaped(4, 4))
    assert [node.params["precision"] for node in graph.nodes if "precision" in node.params] == [expected]


def test_products_of_mixed_dtypes(rng):
    def products(a, b):
        halves, bytes_ = (
            (a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)),
            (a.astype(np.int8), b.astype(np.int8)),
        )
        sizes = jnp.array([1, 2])
        return (
            jnp.einsum("bik,bkj->jbi", a, b, precision="high"),
            jnp.matmul(*halves, preferred_element_type=np.float32),
            jnp.matmul(a, b, precision="BF16_BF16_F32_X3"),
            *(jnp.matmul(*bytes_, preferred_element_type=each) for each in (np.int8, np.int32, np.float32)),
            (a > 0) @ (b > 8),
            lax.ragged_dot(a[0], b, sizes),
        )

    assert_agrees(
        products, *(rng.integers(-12, 12, shape).astype(np.float32) for shape in [(2, 3, 4), (2, 4, 5)])
    )


@pytest.mark.parametrize("length", [0, 1, 11])
def test_reductions_with_any_region(rng, length):
    def compose(first, second):
        """Of two affine maps. It is associative, but does not commute."""
        return first[0] * second[0], first[1] * second[0] + second[1]

    def reductions(x, y):
        return (
            lax.reduce((x, y), (1, 0), compose, [1]),
            lax.reduce(x, 0, lambda a, b: lax.max(lax.abs(a), lax.abs(b)), [0, 1]),
            lax.reduce(x, np.int32(2), lax.max, [0]),
            (x > 0).any(0),
            jnp.argmax(x, axis=0),
        )

    assert_agrees(reductions, *rng.integers(-3, 4, (2, 3, length), np.int32))


def test_gathers_with_windows_batches_and_stray_indices(rng):
    def gathers(x, i):
        window = lax.GatherDimensionNumbers((0, 2, 3), (), (2, 0))
        pairs = jnp.stack([i, i[::-1]], -1)
        return (
            *(lax.gather(x, pairs, window, (2, 3, 4), mode=mode) for mode in ("clip", "fill")),
            lax.gather(x, pairs[0], lax.GatherDimensionNumbers((0, 1), (1,), (2, 0)), (2, 1, 4), mode="clip"),
            jax.vmap(lambda plane, j: lax.dynamic_slice(plane, (j, 1), (2, 3)), (1, 0))(x, i),
            *(x[:, i], x[i, :, i], jnp.take_along_axis(x, i[None, :, None], 2)),
        )

    with jax.enable_x64():
        assert_agrees(gathers, rng.normal(size=(4, 5, 6)).astype(np.float32), np.array([1, -9, 3, 2**32, 1]))


def test_scatters_with_any_region_and_stray_windows(rng):
    def scatters(x, i):
        window = lax.ScatterDimensionNumbers((1, 2), (), (0, 1))
        pairs, patches = jnp.stack([i, i[::-1]], -1), jnp.arange(36).reshape(6, 2, 3)
        return (
            *(
                each(x, pairs, patches, window)
                for each in (lax.scatter_add, lax.scatter_sub, lax.scatter_max)
            ),
            *(lax.scatter_mul(x, pairs[n : n + 1], patches[:1], window) for n in (0, 1)),
            x.at[:, i].set(5),
            x.at[i].apply(lambda value: 2 * value + 1),
            (x > 0).at[i].max(True),
            x.at[1:3].add(1),
            jax.vmap(lambda row, j: row.at[j].min(-1), (1, 0))(x, i),
        )

    assert_agrees(scatters, rng.integers(-9, 9, (5, 6), np.int32), np.array([1, 4, 1, -1, 1, 2], np.int32))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_sorting_orders_zeros_and_nans_as_jax_does(rng, dtype):
    def orders(x, other):
        by_two = lax.sort((other, x, jnp.arange(x.size).reshape(x.shape)), dimension=0, num_keys=2)
        largest = lax.top_k(x, 5), lax.top_k(x, 1), lax.top_k(other, 3)
        return jnp.argsort(x), jnp.argsort(x, descending=True), by_two, largest

    assert_agrees(orders, rng.choice(AWKWARD, (6, 21)).astype(dtype), rng.random((6, 21)) < 0.5)


def test_jaxs_comparators_reach_the_sort_kernel(vulkan):
    def dispatches(function):
        with jax.default_device(vulkan):
            return jax.jit(function).lower(np.ones(200, np.float32)).compile().cost_analysis()["dispatches"]

    assert dispatches(jnp.sort) <= 2
    assert dispatches(lambda x: lax.sort((x, -x), num_keys=2)) <= 4


def test_approximate_top_k_is_exact(rng):
    x = rng.permutation(60).reshape(20, 3).astype(np.float32)
    assert_agrees(lambda x: (lax.approx_max_k(x, 4, 0), lax.approx_min_k(x, 2, aggregate_to_topk=False)), x)


@pytest.mark.parametrize("algorithm", [lax.RandomAlgorithm.RNG_DEFAULT, lax.RandomAlgorithm.RNG_THREE_FRY])
def test_bit_generators_give_the_cpus_bits(algorithm):
    def draws(state):
        requests = [((3, 5), np.uint32), ((3, 4), np.uint8), ((), np.uint16), ((3,), np.uint64)]
        return [lax.rng_bit_generator(state, *request, algorithm) for request in requests]

    with jax.enable_x64():
        assert_agrees(draws, np.array([0x123456789ABCDEF, 2**64 - 2], np.uint64))


def test_the_stateful_generator_draws_anew_at_each_step():
    def step(_, low):
        return None, (lax.rng_uniform(low, low + 2, (500,)), lax.rng_uniform(3, 6, (500,)))

    floats, integers = map(np.asarray, run_function("vulkan", lambda x: lax.scan(step, None, x), np.ones(2)))
    assert 1 <= floats.min() < 1.1 and 2.9 < floats.max() < 3 and (floats[0] != floats[1]).any()
    assert set(integers.flat) == {3, 4, 5}


@pytest.mark.parametrize("index", [-1, 1, 7])
def test_branches_calls_and_barriers(rng, index):
    @jax.checkpoint
    def chosen(x, index):
        return lax.switch(index, [jnp.sin, jax.jit(jnp.square), lambda y: y * x[0]], x).sum()

    assert_agrees(jax.value_and_grad(chosen), rng.random(3, np.float32), index, tolerance=1e-6)


def test_one_device_makes_a_mesh(vulkan, cpu, rng):
    def collectives(x):
        joined = (
            lax.psum(x, "i") + lax.all_gather(x, "i", tiled=True) + lax.all_to_all(x, "i", 0, 1, tiled=True)
        )
        moved = lax.ppermute(x, "i", [(0, 0)]) + 2 * lax.ppermute(x, "i", [])
        return joined + moved + lax.psum_scatter(x, "i", tiled=True) + lax.axis_index("i")

    def on(device):
        mesh = Mesh([device], "i")
        sharding = NamedSharding(mesh, P("i"))
        mapped = jax.shard_map(collectives, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
        constrained = jax.jit(lambda x: mapped(lax.with_sharding_constraint(x + 1, sharding)))
        return constrained(jax.device_put(x, sharding)), jax.pmap(collectives, "i", devices=[device])(x[None])

    x = rng.integers(0, 9, (2, 3), np.int32)
    assert_equal_arrays(on(vulkan), on(cpu))


def test_an_exported_function_with_symbolic_shapes(rng):
    def pipeline(x):
        padded = jnp.pad(x, [(0, x.shape[0]), (0, 0)])
        return lax.top_k(padded.T, x.shape[0]), x[::2].reshape(-1), jnp.cumsum(jnp.arange(x.shape[0]))

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    exported = jax.export.export(jax.jit(pipeline), platforms=["cpu", "vulkan"])(shape)
    assert_agrees(exported.call, rng.random((5, 3), np.float32))
