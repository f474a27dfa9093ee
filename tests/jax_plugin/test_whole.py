import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from tests.jax_plugin.both_ways import assert_agrees, assert_costs_no_more, from_jax, shaped, translated
from vktrace.jax_plugin import _lowerings


@pytest.mark.parametrize("is_partitionable", [True, False])
def test_random_bits_are_those_of_the_cpu(is_partitionable):
    def draw(seed):
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), 7), (2, 3))
        bits = jax.vmap(lambda key: jax.random.bits(key, (3, 5), np.uint8))(keys[0])
        return (
            jax.random.key_data(keys),
            bits,
            jax.random.bits(keys[1, 2]),
            jax.random.bits(keys[1, 1], (0, 2)),
        )

    with jax.threefry_partitionable(is_partitionable):
        assert_agrees(draw, 1234)


def test_random_bits_take_one_hash():
    (kernel,) = from_jax(lambda key: jax.random.bits(key, (64, 999)), shaped(2, dtype="uint32")).dispatches
    assert "threefry_mixed" in kernel.operations
    assert "threefry_first" not in kernel.operations


def spelled_argmax(x, is_better=lax.gt, on_ties=lax.lt):
    def keep(first, second):
        wins = is_better(first[0], second[0]) | (first[0] != first[0])
        keeps_position = wins | ((first[0] == second[0]) & on_ties(first[1], second[1]))
        return lax.select(wins, first[0], second[0]), lax.select(keeps_position, first[1], second[1])

    start = np.float32(-np.inf if is_better is lax.gt else np.inf), np.int32(0)
    return lax.reduce((x, lax.broadcasted_iota(np.int32, x.shape, 1)), start, keep, (1,))


@pytest.mark.parametrize(
    ("options", "is_recognised"), [({}, True), ({"is_better": lax.lt}, True), ({"on_ties": lax.gt}, False)]
)
def test_a_reduction_of_values_and_positions_may_be_an_argmax(rng, options, is_recognised):
    x = rng.integers(0, 3, (5, 70)).astype(np.float32)
    x[1, 4], x[2], x[3] = np.nan, -np.inf, np.inf
    function = functools.partial(spelled_argmax, **options)
    assert_agrees(function, x)
    names = [node.primitive.name for node in translated(function, x).nodes]
    assert ("extreme_position" in names) == is_recognised


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, np.bool_])
def test_positions_of_extremes(rng, dtype):
    x = rng.integers(0, 3, (5, 70)).astype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        x[1, [4, 9]], x[2], x[3] = np.nan, -np.inf, np.inf
    assert_agrees(lambda x: (x.argmax(0), x.argmin(1), lax.argmax(x, 1, np.uint8)), x)


@pytest.mark.parametrize("reverse", [False, True])
def test_running_totals(rng, reverse):
    def function(x):
        totals = lax.cumsum, lax.cumprod, lax.cummax, lax.cummin
        exact = [total(y, 1, reverse) for total in totals for y in (x, (x * 2).astype(np.int8), x[:, :0])]
        return exact, lax.cumlogsumexp(x, 0, reverse)

    assert_agrees(function, rng.uniform(0.5, 1.5, (5, 40)).astype(np.float32))


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (lax.erf_inv, scipy.special.erfinv),
        (lax.erfc, scipy.special.erfc),
        (lax.exp2, np.exp2),
        (lax.lgamma, scipy.special.gammaln),
        (lax.logistic, scipy.special.expit),
    ],
)
def test_special_functions_are_one_operation_and_as_right_as_on_the_cpu(vulkan, cpu, function, exact):
    x = np.concatenate([np.linspace(-1, 1, 201), np.linspace(-8.9, 30, 401), [np.nan, np.inf]]).astype(
        np.float32
    )
    assert len(translated(function, x).nodes) == 1
    expected = exact(x.astype(np.float64))
    ours, theirs = (np.asarray(function(jax.device_put(x, device))) for device in (vulkan, cpu))
    usual = np.isfinite(expected)
    np.testing.assert_array_equal(ours[~usual], expected[~usual])
    usual &= expected != 0
    errors = [abs(y[usual] / expected[usual] - 1) for y in (ours, theirs)]
    # Our lgamma cancels near its negative zeros. So does JAX 0.10's, and by more, but JAX 0.12's does not.
    bound = 5e-6 if function is lax.lgamma else max(errors[1].max(), 4 * np.finfo(np.float32).eps)
    assert errors[0].max() <= bound


@pytest.mark.parametrize(
    "function",
    [
        lambda lib, x, key: x.argmax(1),
        lambda lib, x, key: lib.numpy.cumsum(x, 1),
        lambda lib, x, key: lib.lax.cummax(x, 0, True),
        lambda lib, x, key: x + lib.random.normal(key, x.shape),
        lambda lib, x, key: lib.numpy.where(lib.random.bernoulli(key, 0.9, x.shape), x, 0),
        lambda lib, x, key: lib.random.split(key, 1000),
    ],
)
def test_they_reach_the_kernels_of_our_own_api(function):
    assert_costs_no_more(function, shaped(512, 1000), shaped(2, dtype="uint32"))


def test_an_unknown_parameter_gets_the_plain_lowering(vulkan, monkeypatch, rng):
    assert not _lowerings._are_known({"axis": 0, "reverse": False, "exclusive": True}, ("axis", "reverse"))
    monkeypatch.setattr(_lowerings, "_are_known", lambda params, attributes: False)
    x = rng.standard_normal((3, 11), np.float32)
    with jax.default_device(vulkan):
        assert "vktrace" not in jax.jit(lambda x: lax.cumsum(x, 1)).lower(x).as_text()
    assert_agrees(lambda x: lax.cumsum(x, 1), x)


def test_an_exported_function_holds_no_call_of_ours(vulkan, rng):
    x = rng.standard_normal((3, 11), np.float32)
    exported = jax.export.export(jax.jit(lambda x: x.argmax(1) + x.argmax(1)), platforms=["vulkan", "cpu"])(x)
    assert_agrees(exported.call, x)
