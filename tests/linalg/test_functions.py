"""The public functions against JAX's, and their derivatives against finite differences."""

import jax
import jax.scipy.linalg
import numpy as np
import pytest
import scipy.linalg

import vktrace
import vktrace.numpy as jnp
from tests.linalg.hard import adjoint, noise
from vktrace.core import options
from vktrace.testing import check_grads

_rng, F32, C64 = np.random.default_rng(0), np.dtype(np.float32), np.dtype(np.complex64)
_SHAPES = {"a": (2, 5, 5), "b": (2, 5, 3), "tall": (6, 4), "v": (5,), "y": (6,)}
ARRAYS = {name: noise(_rng, F32, *shape).astype(F32) for name, shape in _SHAPES.items()}
ARRAYS["z"] = noise(_rng, C64, 2, 5, 5).astype(C64)
ARRAYS["h"] = ARRAYS["z"] @ adjoint(ARRAYS["z"]) + np.eye(5, dtype=F32)


def namespace(library):
    names = {"np": library.numpy, "la": library.numpy.linalg, "sl": library.scipy.linalg, "lib": library}
    return {**names, "ll": library.lax.linalg}


@pytest.fixture(autouse=True)
def on_numpy():
    with vktrace.default_device(vktrace.devices()[-1]):
        yield


@pytest.mark.parametrize(
    "text",
    [
        "la.cholesky(h), la.cholesky(h, upper=True), sl.cholesky(h), ll.cholesky(h)",
        "la.qr(tall), la.qr(tall.T, 'complete'), la.qr(z, 'raw'), la.qr(tall, 'r'), ll.qr(tall)",
        "la.eigvalsh(z, 'U', symmetrize_input=False), la.svdvals(z)",
        "la.svd(h, hermitian=True)[1], ll.eigh(h)[1], ll.svd(a, compute_uv=False)",
        "abs(la.svd(z[0, :3], False)[2]), abs(ll.svd(z[0, :3], full_matrices=False)[0])",
        "la.solve(a, v), la.solve(a[0], b), la.solve(z, b), la.inv(z), la.matrix_power(a, -2)",
        "la.det(z), la.det(a[:, :3, :3]), la.slogdet(z), la.slogdet(a), la.det(np.arange(4).reshape(2, 2))",
        "la.pinv(tall), la.pinv(z, 0.3), la.lstsq(tall, y), la.lstsq(tall.T, tall[:4])[::2]",
        "la.matrix_rank(tall), la.matrix_rank(v), la.matrix_rank(b @ b.mT), la.matrix_rank(a, tol=1.5)",
        "la.cond(a), la.cond(a, 1), la.norm(z, 'nuc', (2, 1), True), la.norm(tall, -2), la.norm(z)",
        "la.tensorinv(tall[:4].reshape(2, 2, 4)), la.tensorsolve(tall[:4].reshape(4, 2, 2), y[:4])",
        "np.polyfit(y, tall, 2), np.polyfit(y, y**3, 2, full=True)",
        "np.polyfit(y, tall, 1, cov=True, w=abs(y))",
        "np.poly(a[0]), np.sort(np.roots(np.pad(v, 1), strip_zeros=False).real), np.sort(la.eigvals(a).real)",
        "sl.solve_triangular(a, b, 1), sl.solve_triangular(z[0], v, 'C', lower=True, unit_diagonal=True)",
        "ll.triangular_solve(z, z[:, :2], lower=True, transpose_a=True)",
        "ll.triangular_solve(a, b, left_side=True), sl.solve(h, b, assume_a='pos'), ll.lu(tall)",
        "sl.solve(a[:, :2, :2], tall[:2, :2]), sl.solve(a, a[0])",
        "sl.cho_solve(sl.cho_factor(h), b), sl.cho_solve(sl.cho_factor(h[0], True), v)",
        "sl.lu_factor(z), sl.lu_solve(sl.lu_factor(z), b, 2), sl.lu_solve(sl.lu_factor(a[0]), v)",
        "sl.expm(3 * z[0]), sl.expm(a[0] * 1e6), sl.block_diag(tall, v, 2.0), sl.block_diag()",
        "lib.grad(lambda a: la.det(a).sum())(a.at[:, 4].set(0))",
        "lib.grad(lambda h: sl.solve(h, v, assume_a='pos')[0])(h[0].real)",
        "sl.expm(np.diag(np.array([-4e5, 0]))), sl.expm(-5 * np.eye(2), max_squarings=0)",
        "lib.vmap(la.solve, (None, 2))(a, b[..., None]), lib.vmap(la.qr, 2)(z)",
        "lib.random.orthogonal(lib.random.key(0), 3, (2,), m=5)",
    ],
)
def test_values_and_dtypes_are_jaxs(text):
    def evaluate(library):
        return library.tree.leaves(
            library.jit(lambda arrays: eval(text, {**namespace(library), **arrays}))(ARRAYS)
        )

    for ours, theirs in zip(evaluate(vktrace), evaluate(jax), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, 1e-3, 1e-4 * np.abs(np.nan_to_num(theirs)).max(initial=0))


@pytest.mark.parametrize("dtype", [F32, C64], ids=str)
@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("la.cholesky(x @ x.conj().mT)", (2, 3, 4)),
        (
            "sl.solve_triangular(x[:, :3], x[:, 3:], 'C'), sl.solve_triangular(x[:, :3], x, 0, True, True)",
            (3, 5),
        ),
        ("la.solve(x[:, :4], x[:, 4:]), la.det(x[:, :4]), la.slogdet(x[:, :4])", (4, 6)),
        ("sl.solve(x @ x.conj().mT + np.eye(2), x[0], assume_a='pos')", (2, 2, 3)),
        ("sl.lu_factor(x)[0], sl.lu_factor(x.T)[0]", (3, 5)),
        ("la.qr(x), la.qr(x.T)", (3, 5)),
        ("la.eigvalsh(x), abs(la.eigh(x)[1])", (4, 4)),
        (
            "[(s, u @ vh, abs(u)) for u, s, vh in (la.svd(x, False), la.svd(x.T, False))], la.svdvals(x)",
            (3, 5),
        ),
        ("la.pinv(x), la.lstsq(x[:, :2], x[:, 2])[:2]", (5, 3)),
        ("sl.expm(3 * x, max_squarings=4)", (3, 3)),
    ],
)
def test_derivatives_to_second_order(text, shape, dtype, rng):
    check_grads(
        lambda x: eval(text, {**namespace(vktrace), "x": x}), (noise(rng, dtype, *shape).astype(dtype),), 2
    )


def test_the_pseudo_inverse_has_a_slope_where_singular_values_are_equal():
    check_grads(jnp.linalg.pinv, (np.eye(4, 3, dtype=F32),))


_SINGULAR = np.array([[1, 2, 3, 4], [2, 4, 6, 8], [1, 0, 2, 1], [0, 1, 1, 3]])


@pytest.mark.parametrize(
    "a",
    [
        *(_SINGULAR * 2.0**power for power in (-35, -24, 0, 35)),
        *((_SINGULAR + np.eye(4)) * 2.0**power for power in (-40, 35)),
        np.diag([1e8, 1, 1, 0]),
        np.eye(4, k=1) * 1e-6,
        np.zeros((4, 4)),
    ],
)
def test_the_determinants_gradient_holds_the_cofactors_at_any_scale(a):
    minors = [[np.delete(np.delete(a, i, 0), j, 1) for j in range(4)] for i in range(4)]
    cofactors = np.linalg.det(minors) * (-1) ** np.add.outer(range(4), range(4))
    found = vktrace.grad(jnp.linalg.det)(a.astype(F32))
    np.testing.assert_allclose(found, cofactors, rtol=0, atol=1e-5 * abs(cofactors).max())


def test_a_weak_int64_keeps_its_digits_once_64_bit_types_are_off():
    with options.overridden("jax_enable_x64", True):
        large = jnp.asarray(2**40 + 1)
    assert int(large + 1) == 2**40 + 2 and large > 5


def test_general_eigenvalues_have_a_first_derivative():
    check_grads(lambda z: abs(jnp.linalg.eigvals(z)).sum(), (ARRAYS["z"],))


def test_the_exponential_has_float64s_digits(rng):
    a = rng.standard_normal((3, 6, 6)) * np.array([0.01, 1, 10])[:, None, None]
    with options.overridden("jax_enable_x64", True):
        np.testing.assert_allclose(vktrace.scipy.linalg.expm(a), scipy.linalg.expm(a), rtol=1e-11)


def test_a_relative_tolerance_for_the_rank_is_relative():
    assert jnp.linalg.matrix_rank(np.diag(np.float32([100, 10, 1])), rtol=0.05) == 2


def test_16_bit_matrices_are_decomposed_in_float32():
    a = ARRAYS["a"].astype(np.float16)
    np.testing.assert_array_equal(
        jnp.linalg.inv(a), np.linalg.inv(a.astype(F32)).astype(np.float16), strict=True
    )


@pytest.mark.parametrize("method", ["cholesky", "eigh", "svd"])
def test_gaussian_vectors_have_their_covariance(method):
    cov = np.float32([[2, 1], [1, 3]])
    samples = vktrace.random.multivariate_normal(
        vktrace.random.key(0), jnp.zeros(2), cov, (20000,), method=method
    )
    np.testing.assert_allclose(np.cov(np.asarray(samples).T), cov, atol=0.1)


def test_an_export_keeps_the_decompositions_and_their_derivatives(tmp_path):
    def fit(a):
        parts = jnp.linalg.solve(a, a.mT), jnp.linalg.qr(a)[1], jnp.linalg.svdvals(a), jnp.linalg.eigvalsh(a)
        return sum(x.sum() for x in parts) + abs(jnp.linalg.eigvals(a)).sum()

    vktrace.export(fit, ARRAYS["a"]).save(tmp_path / "fit.vkt")
    loaded = vktrace.load(tmp_path / "fit.vkt")
    np.testing.assert_array_equal(vktrace.grad(loaded)(ARRAYS["a"]), vktrace.grad(fit)(ARRAYS["a"]))


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("la.inv(tall)", ValueError, r"inv needs square matrices, but got f32\[6,4\]"),
        ("la.qr(v)", ValueError, "qr needs matrices"),
        ("la.solve(a, y)", ValueError, r"cannot solve f32\[2,5,5\] for f32\[6\]"),
        ("la.solve(a, np.ones((3, 5, 1)))", ValueError, "a batch that broadcasts"),
        ("la.qr(a, 'economic')", ValueError, "mode='economic'"),
        ("la.lstsq(tall, v)", ValueError, "a row on the right for each row"),
        ("lib.grad(lambda x: la.svd(x)[0].sum())(tall)", NotImplementedError, "full_matrices=False"),
        ("lib.grad(lambda x: la.qr(x, 'complete')[0].sum())(tall)", NotImplementedError, "not unique"),
        ("lib.grad(lambda x: abs(la.eig(x)[1]).sum())(a)", NotImplementedError, "eigvals"),
        ("sl.lu_solve((a, np.arange(5)), b)", ValueError, "a pivot for each row"),
    ],
)
def test_mistakes_name_their_cause(text, error, words):
    with pytest.raises(error, match=words):
        eval(text, {**namespace(vktrace), **ARRAYS})
