"""Every function of `lax`, against JAX, differences and a loop over examples."""

from types import ModuleType

import jax
import ml_dtypes
import numpy as np
import pytest

import vktrace
from tests import parity
from tests.parity import Row, between, integers, normal
from vktrace import lax
from vktrace import numpy as jnp

row = parity.calls_of(lambda library: library.lax)
BF16, F32 = ml_dtypes.bfloat16, np.float32
X, Y, CUBE, POSITIVE = normal(5, 13), normal(5, 13), normal(3, 4, 5), between(0.2, 6, 5, 13)
WORDS, SHIFTS = integers(-(2**31), 2**31, 65), integers(0, 40, 65)
TIES = integers(0, 4, 3, 70).astype(F32)
IMAGES, NHWC = normal(2, 7, 6, 4), ("NHWC", "HWIO", "NHWC")


def index(value, dtype=np.int32):
    return np.array(value, dtype)


def larger_pair(m):
    return lambda a, b: m.tree.map(lambda x, y: m.numpy.where(a[0] >= b[0], x, y), a, b)


# Windows of the cube: the second and the third stick out of it.
STARTS = index([[1, 0], [4, 1], [0, -1], [2, 1]])
SCATTERS = ["scatter", "scatter_add", "scatter_sub", "scatter_mul", "scatter_min", "scatter_max"]


def gathering(*fields):
    return lambda m: m.lax.GatherDimensionNumbers(*fields)


def scattering(*fields):
    return lambda m: m.lax.ScatterDimensionNumbers(*fields)


ROWS = [
    row("fft", normal(3, 4, 5), "IRFFT", (4, 8)),
    *(
        row("gather", CUBE, STARTS, gathering((0, 2), (0,), (2, 0)), (1, 3, 2), **options)
        for options in [
            {},
            {"mode": "fill", "fill_value": 7},
            {"mode": lambda m: m.lax.GatherScatterMode.CLIP},
        ]
    ),
    row("gather", CUBE, integers(0, 4, 2, 3, 1), gathering((2,), (1,), (1,), (0,), (1,)), (1, 1, 5)),
    row("gather", WORDS, index([3], np.uint8), gathering((), (0,), (0,)), (1,)),
    *(row(name, CUBE, STARTS, normal(3, 4, 2), scattering((0, 2), (0,), (2, 0))) for name in SCATTERS),
    row("scatter_add", CUBE, STARTS, normal(3, 4, 2), scattering((0, 2), (0,), (2, 0)), mode="clip"),
    row("scatter_add", CUBE, integers(0, 4, 3, 1), normal(3, 5), scattering((1,), (1,), (1,), (0,), (0,))),
    *(
        row(name, X)
        for name in [
            "abs",
            "neg",
            "sign",
            "floor",
            "ceil",
            "square",
            "is_finite",
            "exp",
            "exp2",
            "expm1",
            "logistic",
            "cbrt",
        ]
    ),
    *(
        row(name, X)
        for name in ["sin", "cos", "atan", "sinh", "cosh", "tanh", "asinh", "erf", "erfc", "round"]
    ),
    *(row(name, POSITIVE) for name in ["reciprocal", "log", "log1p", "sqrt", "rsqrt", "lgamma", "digamma"]),
    *(row(name, between(-0.9, 0.9, 65)) for name in ["tan", "asin", "acos", "atanh", "erf_inv"]),
    row("complex", X, Y),
    *(row(name, (X + 1j * Y).astype(np.complex64)) for name in ("real", "imag", "conj", "abs")),
    row("conj", X),
    row("acosh", POSITIVE + 1),
    row("digamma", between(-1.9, -1.1, 9)),
    *(row(name, WORDS >> (SHIFTS % 32)) for name in ("bitwise_not", "population_count", "clz")),
    row("clz", integers(0, 256, 65, dtype=np.uint8)),
    *(row(name, X, Y) for name in ["add", "sub", "mul", "max", "min", "atan2"]),
    *(row(name, X, POSITIVE) for name in ("div", "rem")),
    *(row(name, integers(-50, 50, 65), integers(1, 9, 65)) for name in ("div", "rem")),
    *(row(name, TIES, TIES[::-1])._replace(smooth=False) for name in ["eq", "ne", "lt", "le", "gt", "ge"]),
    *(row(name, WORDS, WORDS[::-1]) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")),
    *(row(name, WORDS, SHIFTS) for name in ("shift_left", "shift_right_logical", "shift_right_arithmetic")),
    row("shift_right_arithmetic", WORDS.astype(np.uint8), (SHIFTS % 10).astype(np.uint8)),
    row("add", X, 2.0),
    row("pow", POSITIVE, Y),
    row("pow", X, integers(0, 4, 5, 13)),
    *(row("integer_pow", POSITIVE, exponent) for exponent in (0, 5, -2)),
    row("round", np.arange(-6, 7, dtype=F32) / 2, smooth=False),
    row(
        "round", np.arange(-6, 7, dtype=F32) / 2, lambda m: m.lax.RoundingMethod.TO_NEAREST_EVEN, smooth=False
    ),
    row("clamp", Y - 1, X, np.array(0.5, F32)),
    row("select", X > 0, X, Y),
    row("select", np.array(True), X, Y),
    row("select_n", integers(0, 3, 5, 13), X, Y, POSITIVE),
    row("convert_element_type", X * 9, np.int8),
    row("convert_element_type", X, BF16),
    *(row("bitcast_convert_type", X, dtype, smooth=False) for dtype in (np.int32, np.uint8)),
    row("bitcast_convert_type", integers(0, 2**16, 7, 2, dtype=np.uint16), np.int32),
    row("stop_gradient", X, smooth=False),
    row("full", (2, 3), np.array(1.5, F32)),
    row("full_like", X, 3, np.int16, (4,)),
    row("iota", F32, 65),
    row("broadcasted_iota", np.int32, (2, 3, 4), 1),
    row("broadcast", X, (2, 3)),
    row("broadcast_in_dim", normal(3, 1), (2, 3, 4, 5), (1, 3)),
    row("broadcast_to_rank", X, 4),
    row("reshape", CUBE, (10, 6), (2, 0, 1)),
    row("collapse", CUBE, 1),
    row("squeeze", normal(1, 3, 1), (0, -1)),
    row("expand_dims", X, (0, -1)),
    row("transpose", CUBE, (1, 2, 0)),
    row("rev", CUBE, (0, 2)),
    Row("concatenate", lambda m, x, y: m.lax.concatenate([x, y[:, :3], x], 1), (X, Y)),
    row("split", X, (4, 0, 9), 1),
    row("pad", X, 1.5, ((1, -2, 1), (-3, 2, 2))),
    row("pad", X, np.array(2, F32), ((1, 0, 0), (2, -1, 1))),
    row("slice", CUBE, (1, 0, 1), (3, 4, 5), (1, 3, 2)),
    row("slice_in_dim", X, -9, None, 2, 1),
    row("index_in_dim", CUBE, -1, 1, False),
    row("dynamic_slice", X, index([-2, 4]), (3, 5)),
    row("dynamic_slice", X, index([-2, 40]), (3, 5), allow_negative_indices=False),
    row("dynamic_slice_in_dim", X, index(2**32 - 1, np.uint32), 4, 1),
    row("dynamic_index_in_dim", CUBE, index(-1), 2, False),
    row("dynamic_update_slice", X, normal(2, 3), index([9, -5])),
    row("dynamic_update_slice_in_dim", X, normal(5, 2), index(3), 1),
    row("dynamic_update_index_in_dim", X, normal(13), index(-2), 0),
    *(row(name, CUBE, (0, 2)) for name in ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")),
    row("reduce_prod", np.array([[0, 2, 3], [0, 0, 3]], F32), (1,)),
    *(row(name, WORDS.reshape(13, 5), (1,)) for name in ("reduce_and", "reduce_or", "reduce_xor")),
    *(row(name, TIES, 1, np.int32) for name in ("argmax", "argmin")),
    *(row(name, CUBE, 1) for name in ("cumsum", "cumprod", "cummax")),
    *(row(name, X, 1, True) for name in ("cumsum", "cummin", "cumlogsumexp")),
    row("reduce", CUBE, 0.0, lambda m: m.lax.add, (0, 2)),
    row("reduce", CUBE, 0.5, lambda m: m.lax.max, (1,)),
    Row("reduce", lambda m, x, y: m.lax.reduce((x, y), (-np.inf, 0.0), larger_pair(m), (1,)), (X, Y)),
    row("reduce_window", IMAGES, -np.inf, lambda m: m.lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME"),
    row("reduce_window", IMAGES, 0.0, lambda m: m.lax.add, (1, 2, 3, 1), (1, 1, 2, 2), "SAME_LOWER"),
    row("reduce_window", X, np.inf, lambda m: m.lax.min, (2, 3), (1, 2), ((1, 0), (2, 1)), (1, 1), (2, 2)),
    row("reduce_window", X, 0.0, lambda m: m.lax.add, (2, 3), (2, 1), ((0, 1), (1, 1)), (2, 3), (1, 2)),
    row("reduce_window", X, -np.inf, lambda m: m.numpy.logaddexp, (2, 3), (1, 2)),
    row("reduce_window", WORDS, 0, lambda m: m.lax.bitwise_or, (3,), (4,)),
    row("sort", X, 0),
    Row("sort", lambda m, *xs: m.lax.sort(xs, num_keys=2), (TIES, TIES[::-1], normal(3, 70)), smooth=False),
    row("sort_key_val", X, Y),
    *(row("top_k", TIES, k, smooth=False) for k in (0, 1, 30)),
    row("top_k", X, 2, axis=0),
    row("dot", normal(17), normal(17, 5)),
    row("dot", normal(3, 17, dtype=BF16), normal(17, 5, dtype=BF16), preferred_element_type=F32),
    row("dot", X > 1, Y.T > 1),
    row("dot", *(integers(-99, 99, 9, 9, dtype=np.int8) for _ in "ab"), preferred_element_type=np.int32),
    row(
        "dot_general", CUBE, normal(5, 2, 4), (((2,), (0,)), ((1,), (2,))), lambda m: m.lax.Precision.HIGHEST
    ),
    row("dot_general", normal(3), normal(4), (((), ()), ((), ()))),
    row("batch_matmul", CUBE, normal(3, 5, 2)),
    row("conv", normal(2, 3, 11), normal(4, 3, 4), (3,), "SAME"),
    row("conv_with_general_padding", normal(1, 2, 9), normal(3, 2, 2), (2,), ((-1, 3),), (3,), (2,)),
    row("conv_general_dilated", IMAGES, normal(3, 2, 4, 5), (2, 1), "SAME", None, (1, 2), NHWC),
    row("conv_general_dilated", IMAGES, normal(2, 3, 2, 6), (1, 2), "VALID", None, None, NHWC, 2),
    row("conv_general_dilated", IMAGES, normal(3, 3, 1, 8), (1, 1), "SAME", None, None, NHWC, 4),
    row("conv_general_dilated", IMAGES, normal(2, 2, 4, 6), (1, 1), "SAME_LOWER", None, None, NHWC, 1, 2),
    row(
        "conv_general_dilated",
        IMAGES,
        normal(2, 3, 7, 2),
        (1, 2),
        ((1, 0), (2, 1)),
        (2, 1),
        None,
        ("NCWH", "HOIW", "WCNH"),
    ),
    row("conv_general_dilated", normal(1, 2, 4, 5, 3), normal(3, 2, 2, 3, 2), (1, 2, 1), "SAME"),
    *(
        row("conv_transpose", normal(2, 5, 3), normal(size, 3, 2), (stride,), kind)
        for size, stride, kind in ((4, 3, "SAME"), (2, 3, "SAME"), (2, 3, "VALID"))
    ),
    row("conv_transpose", IMAGES, normal(3, 2, 5, 4), (2, 1), "VALID", (1, 2), transpose_kernel=True),
    row("conv_transpose", IMAGES, normal(3, 3, 4, 2), (2, 2), ((1, 0), (0, 2)), use_consistent_padding=True),
    Row("associative_scan", lambda m, x: m.lax.associative_scan(m.numpy.add, x, axis=1), (X,)),
    Row("associative_scan", lambda m, x: m.lax.associative_scan(m.numpy.matmul, x, True), (normal(6, 2, 2),)),
    Row("map", lambda m, x: m.lax.map(lambda x: (x.sum(), x * x), x), (X,)),
    Row("map", lambda m, x: m.lax.map(lambda x: {"y": x * x[0]}, x, batch_size=2), (X,)),
    Row("scan", lambda m, x, y: m.lax.scan(lambda c, x: (m.lax.sin(c) * x, c), y[0], x), (X, Y)),
    Row("fori_loop", lambda m, x: m.lax.fori_loop(1, 4, lambda i, c: m.lax.sin(c) + x[i], x[0]), (X,)),
    Row(
        "while_loop", lambda m, n: m.lax.while_loop(lambda c: c < n[0], lambda c: 2 * c, 1), (index([9, 99]),)
    ),
    Row("cond", lambda m, x: m.lax.cond(x[0, 0] > 0, m.lax.sin, m.lax.exp, x), (X,)),
    Row(
        "switch",
        lambda m, i, x: m.lax.switch(i[0], [m.lax.sin, m.lax.exp, m.lax.neg], x),
        (index([7, -3]), X),
    ),
]
# These compute on shapes alone.
SHAPE_CALLS = {
    "broadcast_shapes": ((3, 1), (2, 1, 4)),
    "padtype_to_pads": ((7, 8), (3, 4), (2, 3), "SAME"),
    "conv_dimension_numbers": ((1, 2, 3, 4), (1, 2, 3, 4), ("NHWC", "WHIO", "CHWN")),
}
every_row = pytest.mark.parametrize("case", ROWS, ids=parity.ids(ROWS))


def test_every_function_has_a_row():
    functions = {name for name in lax.__all__ if not isinstance(getattr(lax, name), type | ModuleType)}
    # Collectives and solvers have files of their own.
    apart = {
        name for name in functions if getattr(lax, name).__module__.endswith(("_collectives", "_solvers"))
    }
    assert functions - apart == {*parity.ids(ROWS), *SHAPE_CALLS}


@every_row
def test_matches_jax(case):
    parity.check_against_jax(case)


@every_row
def test_composes_with_vmap_and_derivatives(case):
    parity.check_vmap(case)
    parity.check_derivatives(case)


@pytest.mark.parametrize("name", SHAPE_CALLS)
def test_shape_arithmetic_matches_jax(name):
    assert getattr(lax, name)(*SHAPE_CALLS[name]) == getattr(jax.lax, name)(*SHAPE_CALLS[name])


def test_derivatives_at_ties_and_edges_match_jax():
    def gradients(m, x):
        pools = [(-np.inf, m.lax.max), (np.inf, m.lax.min)]
        functions = [
            *(lambda x, pool=pool: m.lax.reduce_window(x, *pool, (2, 3), (1, 2), "SAME") for pool in pools),
            lambda x: m.lax.clamp(1.0, x, 3.0),
            lambda x: m.lax.max(x, 2.0) + m.lax.reduce_max(x, (0, 1)),
            lambda x: m.lax.top_k(x, 5)[0],
        ]
        return [m.grad(lambda x, f=f: f(x).sum())(x) for f in functions]

    parity.check_against_jax(Row("ties", gradients, (TIES,)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lax.add(X, X.astype(np.int32)), "one dtype"),
        (lambda: lax.select(X, X, X), "bool"),
        (lambda: lax.integer_pow(WORDS, -1), "floating-point"),
        (lambda: lax.bitcast_convert_type(integers(0, 9, 3, dtype=np.uint8), F32), r"needs u8\[4\]"),
        (lambda: lax.dynamic_slice(X, (0,), (1, 1)), "needs 2 integer scalars"),
        (lambda: lax.dynamic_slice(X, (0, 0), (9, 1)), "does not fit"),
        (lambda: lax.split(X, (1, 2)), "do not add up"),
        (lambda: lax.gather(X, STARTS, gathering((1,), (0,), (0,))(vktrace), (1, 2)), "one entry for each"),
        (lambda: lax.gather(X, STARTS, gathering((1,), (0,), (0, 0))(vktrace), (1, 2)), "named twice"),
        (lambda: lax.gather(X, STARTS, gathering((1,), (0,), (0, 1))(vktrace), (2, 2)), "length 1"),
        (lambda: lax.scatter(X, STARTS, X[:1], scattering((1,), (0,), (0, 1))(vktrace)), "need the shape"),
        (lambda: lax.top_k(X, 14), "cannot take 14"),
        (lambda: lax.conv(IMAGES, normal(3, 3, 4, 5), (1, 1), "SAME"), "channels first"),
        (lambda: lax.conv(IMAGES, normal(3, 7, 2, 2), (1,), "SAME"), "window_strides needs 2"),
        (lambda: lax.conv(IMAGES, normal(3, 7, 2, 2), (1, 1), "FULL"), "padding="),
        (lambda: lax.conv(IMAGES, normal(3, 7, 2, 2), (1, 1), (1, 1)), "pairs"),
        (lambda: lax.conv_dimension_numbers((1,) * 4, (1,) * 4, ("NHWC", "HXIO", "NHWC")), "each of the 4"),
        (lambda: lax.reduce_window(X, jnp.zeros(2), lax.add, (1, 1)), "scalar initial value"),
        (lambda: lax.dot_general(X, Y, (((0,), (1,)), ((), ()))), "differ in length"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        vktrace.eval_shape(call)
