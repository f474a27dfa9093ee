"""Series, iterations and bit patterns at float64's accuracy, and complex functions at their edges."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

import vktrace
import vktrace.numpy as jnp
from tests import parity
from vktrace import lax, nn, random
from vktrace.core import options
from vktrace.scipy import special

KEY = np.array([7, 11], np.uint32)


@pytest.fixture(autouse=True)
def x64():
    with options.overridden("jax_enable_x64", True):
        yield


def test_each_formula_of_a_function_on_both_sides_of_its_border():
    points = {
        "sinc": [[0, 1e-9, 0.0795, 0.0796, 0.3]],
        "i0": [[0, 3, 11.9, 12.1, 24.9, 25.1, -700]],
        "log_ndtr": [[-1e9, -40, -20.01, -19.99, -8.01, 0, 5]],
        "ndtri": [[1e-300, 1e-20, 0.049, 0.051, 0.7, 1 - 1e-12]],
        "betaln": [[0.5, 3, 1e-3, 7.9, 8], [20, 8.01, 9, 7.9, 8]],
    }
    points = {name: [np.array(x, np.float64) for x in arguments] for name, arguments in points.items()}

    def ours(points):
        return {
            name: getattr(special if hasattr(special, name) else jnp, name)(*x) for name, x in points.items()
        }

    for name, found in vktrace.jit(ours)(points).items():
        np.testing.assert_allclose(found, getattr(scipy.special, name)(*points[name]), 1e-13, err_msg=name)


def test_bits_beyond_the_range_of_float32():
    x = np.array([-1e-300, 1e300, -0.0, 1 + 2**-52, np.inf, 3e-40])
    powers = np.array([1900, -1900, 5, 1023, -9, -800], np.int32)

    def bits(m, x, powers):
        return m.signbit(x), *m.frexp(x), m.ldexp(x, powers), m.nextafter(x[:2], 0), m.nan_to_num(x)

    for found, wanted in zip(
        vktrace.jit(bits, static_argnums=0)(jnp, x, powers), bits(np, x, powers), strict=True
    ):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_attention_keeps_float64(rng):
    q, k, v = (rng.standard_normal((1, 17, 2, 8)) for _ in "qkv")
    scores = np.where(np.tri(17, dtype=bool), np.einsum("btnh,bsnh->bnts", q, k) / np.sqrt(8), -np.inf)
    wanted = np.einsum("bnts,bsnh->btnh", scipy.special.softmax(scores, -1), v)
    np.testing.assert_allclose(nn.dot_product_attention(q, k, v, is_causal=True), wanted, 1e-12, 1e-13)


def test_a_narrow_operand_does_not_narrow_the_work(rng):
    whole, narrow, wide = (
        np.array([2**24 + 1, 2**25 + 3, 7], np.int32),
        np.float32([0.1, 0.7, 3]),
        rng.random(3),
    )

    def mixed(m, whole, narrow, wide):
        return [
            m.mean(whole, dtype=m.float64),
            m.var(narrow, dtype=m.float64),
            m.average(whole, weights=wide),
            m.cov(whole, wide),
            m.linspace(narrow[0], narrow[1], 7, dtype=m.float64),
            m.interp(narrow[1], m.sort(narrow * narrow), wide),
        ]

    found = vktrace.jit(mixed, static_argnums=0)(jnp, whole, narrow, wide)
    wanted = mixed(np, whole, narrow.astype(np.float64), wide)
    wanted[-1] = np.interp(narrow[1], narrow * narrow, wide)
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-13)


def test_samplers_solve_for_their_quantiles_in_float64():
    a = np.repeat([0.2, 1, 30, 2e4], 5)
    with vktrace.default_device(parity.NUMPY):
        shares, tail = random.uniform(KEY, (50,)), random.truncated_normal(KEY, 3.6, 9, (50,))
        x, slope = map(np.asarray, vktrace.jvp(lambda a: random.gamma(KEY, a), (a,), (np.ones_like(a),)))
    np.testing.assert_allclose(tail, scipy.stats.truncnorm.ppf(np.asarray(shares), 3.6, 9), 1e-13)
    near, far = (
        np.subtract(
            *(
                scipy.special.gammaincinv(a * (1 + sign * step), scipy.special.gammainc(a, x))
                for sign in (1, -1)
            )
        )
        / (2 * step * a)
        for step in (1e-4, 2e-4)
    )
    np.testing.assert_allclose(slope, (4 * near - far) / 3, 1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.complex64, 5e-5), (np.complex128, 1e-12)])
def test_the_complex_gamma_function_in_every_quadrant(dtype, tolerance):
    z = np.array([1 + 1j, 0.5, 0.49 - 2j, -3.5, -4 + 1e-3j, -1.5 + 35j, -2.2 - 0.3j, 20 - 3j], dtype)
    with vktrace.default_device(parity.NUMPY):
        np.testing.assert_allclose(special.gamma(z), scipy.special.gamma(z.astype(np.complex128)), tolerance)


def test_defaults_follow_the_option():
    def defaults():
        made = [jnp.zeros(1, each) for each in (jnp.int_, jnp.uint, jnp.float_, jnp.complex_)]
        info = jnp.__array_namespace_info__()
        return (
            [x.dtype.name for x in made],
            info.default_dtypes()["complex floating"],
            "float64" in info.dtypes(),
        )

    assert defaults() == (["int64", "uint64", "float64", "complex128"], np.complex128, True)
    assert jnp.float_ == jnp.float64 and random.PRNGKey(2**40 + 5).tolist() == [256, 5]
    with options.overridden("jax_enable_x64", False):
        assert defaults() == (["int32", "uint32", "float32", "complex64"], np.complex64, False)
        assert jnp.float_ == jnp.float32 and random.PRNGKey(2**40 + 5).tolist() == [0, 5]


@pytest.mark.parametrize(
    "cast",
    [
        lambda z: z.astype(float),
        lambda z: jnp.array([z, z], jnp.int32),
        lambda z: jnp.asarray(np.array([1j]), float),
        lambda z: lax.convert_element_type(z, float),
        lambda z: z.real.at[0].set(z[1]),
        lambda z: z.sum(dtype=float),
        lambda z: jnp.dot(z, z, preferred_element_type=jnp.float32),
        lambda z: lax.dot(z, z, preferred_element_type=jnp.float32),
        lambda z: jnp.full_like(z.real, 1j),
        lambda z: jnp.pad(z.real, 1, constant_values=1j),
    ],
)
def test_losing_an_imaginary_part_warns(cast):
    with pytest.warns(np.exceptions.ComplexWarning, match="discards the imaginary part"):
        vktrace.eval_shape(cast, np.ones(3, np.complex64))


@pytest.mark.filterwarnings("error")
def test_a_real_leaf_comes_back_from_a_complex_vector_without_a_warning():
    flat, unravel = vktrace.flatten_util.ravel_pytree((np.array([1j]), np.array([0.1])))
    assert [x.tolist() for x in unravel(flat)] == [[1j], [0.1]]
