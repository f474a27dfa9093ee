"""`jax.lax.linalg`, against JAX on a CPU. The algorithms have tests of their own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.lax import linalg

from tests.jax_plugin.both_ways import from_jax, shaped, translated
from tests.jax_plugin.oracle import (
    assert_agrees,
    assert_equal_arrays,
    assert_text_agrees,
    joined,
    numbers,
    run_function,
    run_text,
)


def positive(a):
    return a @ a.conj().swapaxes(-1, -2) + np.eye(a.shape[-2], dtype=a.dtype)


def test_triangles_are_read_and_turned_as_jax_asks(rng):
    def function(a, b, spoilt):
        ways = [(1, 1, 0, 0, 0), (1, 0, 1, 1, 1), (0, 1, 1, 0, 0), (0, 0, 0, 1, 0)]
        names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
        solved = [
            linalg.triangular_solve(a, b, **dict(zip(names, map(bool, way), strict=True))) for way in ways
        ]
        return joined(*solved, linalg.cholesky(spoilt, symmetrize_input=False))

    a, b = numbers(rng, "complex64", 2, 2, 2, 2)
    assert_agrees(function, a, b, positive(a) + np.triu(b, 1), tolerance=1e-4)


def test_stablehlo_also_has_an_upper_cholesky_factor(rng):
    a = positive(numbers(rng, "complex64", 2, 2))
    body = """%0 = stablehlo.cholesky %a, lower = false : [2x2xcomplex<f32>]
        %1 = stablehlo.slice %0 [0:1, 0:2] : ([2x2xcomplex<f32>]) -> [1x2xcomplex<f32>]
        return %1 : [1x2xcomplex<f32>]"""
    assert_text_agrees(body, np.triu(a), tolerance=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("complex64", 1e-4)])
def test_lu_and_qr(rng, dtype, tolerance):
    def function(a, c):
        packed, pivots, permutation = linalg.lu(a)
        reflectors, taus = jnp.linalg.qr(a, mode="raw")
        sides = [(c, True), (c.mT, False)]
        products = [
            linalg.ormqr(reflectors.mT, taus, x, left=left, transpose=transpose)
            for x, left in sides
            for transpose in (False, True)
        ]
        fewer = linalg.householder_product(reflectors.mT, taus[:, :1])
        floats = joined(packed, *jnp.linalg.qr(a, mode="complete"), *products, fewer)
        return floats, joined(
            pivots, permutation, *(linalg.lu_pivots_to_permutation(pivots, n) for n in (3, 4))
        )

    with jax.enable_x64():
        assert_agrees(function, *numbers(rng, dtype, 2, 2, 3, 2), tolerance=tolerance)


def test_eigenvalues_and_singular_values_with_their_subsets(rng):
    def function(a, b):
        vectors, values = linalg.eigh(a, lower=False, symmetrize_input=False, subset_by_index=(1, 3))
        u, s, vh = linalg.svd(b, full_matrices=False, subset_by_index=(1, 2))
        whole = jnp.linalg.svd(b)[2]
        rebuilt = (vectors * values) @ vectors.conj().T, (u * s) @ vh
        return *rebuilt, whole @ whole.conj().T, jnp.linalg.svdvals(b)

    a, b = numbers(rng, "complex64", 3, 3), numbers(rng, "complex64", 2, 3)
    np.fill_diagonal(a, a.diagonal().real)
    (values, vectors), (u, s, vh) = np.linalg.eigh(a, "U"), np.linalg.svd(b)
    rebuilt = (vectors * values)[:, 1:] @ vectors[:, 1:].conj().T, s[1] * np.outer(u[:, 1], vh[1])
    for pair in zip(run_function("vulkan", function, a, b), [*rebuilt, np.eye(3), s], strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


def test_a_subset_that_is_out_of_range_is_refused():
    with pytest.raises(Exception, match="has 3 values, so it cannot give those from 2 to 4"):
        run_function("vulkan", lambda a: linalg.eigh(a, subset_by_index=(2, 4)), np.eye(3))


def test_empty_matrices():
    def function(a):
        return jnp.linalg.svd(a), jnp.linalg.qr(a, mode="complete"), linalg.lu(a), jnp.linalg.eigh(a[:0])

    assert_agrees(function, np.ones((3, 0), np.float32))


def test_16_bit_floats_round_once(rng):
    a = positive(numbers(rng, "float32", 3, 3)).astype(np.float16)
    # As text, because JAX 0.11 refuses the dtype before any platform sees it.
    (found,) = run_text(
        "vulkan", "%0 = stablehlo.cholesky %a, lower = true : [3x3xf16]\nreturn %0 : [3x3xf16]", a
    )
    np.testing.assert_array_equal(found, np.linalg.cholesky(a.astype(float)).astype(np.float16), strict=True)


def test_sweeps_along_a_diagonal(rng):
    def function(bands, b, factor, pivots):
        shortest = linalg.tridiagonal_solve(*bands[..., 1:2], b[:, :1])
        updated = linalg.cholesky_update(factor, b[0, :, 0].real.at[0].set(0))
        solved = joined(linalg.tridiagonal_solve(*bands, b), shortest, updated)
        return solved, linalg.lu_pivots_to_permutation(pivots, 40)

    bands, b = numbers(rng, "complex64", 3, 2, 5), numbers(rng, "complex64", 2, 5, 3)
    bands[1, :, 0] = 0  # Only pivoting gets past it.
    factor, pivots = np.triu(numbers(rng, "float32", 5, 5)), rng.integers(np.arange(30), 40, (2, 30))
    assert_agrees(function, bands, b, factor, pivots, tolerance=1e-4)


def test_the_rest_runs_on_the_host_in_its_own_precision(rng, vulkan):
    def function(a):
        perturbed = linalg.tridiagonal_solve(a[0] * 0, a[1], a[2] * 0, a, perturb_singular=True)
        forms = linalg.eig(a), linalg.schur(a), linalg.hessenberg(a), linalg.tridiagonal(a)
        return forms, linalg.qr(a, pivoting=True)[1:], perturbed

    with jax.enable_x64():
        a = jax.device_put(rng.standard_normal((3, 3)), vulkan)
        assert_agrees(function, np.asarray(a), tolerance=1e-13)
        compiled, expected = jax.jit(jnp.linalg.eigvals).lower(a).compile(), np.linalg.eigvals(a)
    np.testing.assert_allclose(compiled(a), expected, rtol=1e-13)


def test_a_solve_and_its_gradient(rng):
    def function(a, b):
        return jax.value_and_grad(lambda a, b: (jnp.linalg.solve(a, b) ** 2).sum(), (0, 1))(a, b)

    assert_agrees(
        function, positive(numbers(rng, "float32", 4, 3, 3)), numbers(rng, "float32", 4, 3, 2), tolerance=1e-4
    )


@pytest.mark.parametrize(
    ("solve", "batch", "columns"),
    [
        (jnp.linalg.solve, (64, 1, 3), (3,)),
        (jax.vmap(jnp.linalg.solve), (4096,), ()),
        (jax.scipy.linalg.solve, (), (2,)),
        (lambda a, b: jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(a), b), (), ()),
    ],
)
def test_tiny_solves_take_one_dispatch(solve, batch, columns):
    assert len(from_jax(solve, shaped(*batch, 3, 3), shaped(*batch, 3, *columns)).dispatches) == 1


def steps_of_a_solve(a, b, spoil):
    def maybe(name, right, wrong):
        return wrong if spoil == name else right

    packed, pivots, order = linalg.lu(a)
    each = jax.vmap(lambda b, rows: b[rows])(b, maybe("rows", order, pivots))
    ordered = maybe("batch", maybe("axes", each, each.mT), each.swapaxes(0, 2))
    form = {"lower": True, "unit_diagonal": spoil != "diagonal"}
    halfway = linalg.triangular_solve(maybe("matrix", packed, a), ordered, left_side=True, **form)
    return linalg.triangular_solve(packed, halfway, left_side=True)


@pytest.mark.parametrize("spoil", [None, "rows", "axes", "batch", "diagonal", "matrix"])
def test_only_the_steps_of_a_solve_are_taken_for_one(spoil):
    graph = translated(lambda a, b: steps_of_a_solve(a, b, spoil), shaped(2, 2, 2), shaped(2, 2, 2))
    assert any(node.primitive.name == "lu_solve" for node in graph.nodes) == (spoil is None)


def test_decompositions_can_be_exported(rng):
    a = numbers(rng, "float32", 2, 2)
    exported = jax.export.export(jax.jit(jnp.linalg.svdvals), platforms=["vulkan", "cpu"])(a)
    assert_agrees(exported.call, a, tolerance=1e-5)


def test_what_runs_on_the_host_can_be_exported_for_any_batch(rng):
    def schur_and_values(a):
        return jax.lax.linalg.schur(a, compute_schur_vectors=False)[0], jnp.linalg.eigvals(a)

    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 3"), np.float32)
    exported = jax.export.export(jax.jit(schur_and_values), platforms=["vulkan"])(batch)
    a = numbers(rng, np.float32, 2, 3, 3)
    found = run_function("vulkan", jax.export.deserialize(exported.serialize()).call, a)
    assert_equal_arrays(found, run_function("cpu", schur_and_values, a))


def test_a_primitive_with_a_rule_for_the_cpu_alone_runs_on_the_host(vulkan):
    def of_a_library(effects):
        primitive = Primitive("scaled")
        primitive.def_impl(lambda x, by: jax.jit(lambda x: primitive.bind(x, by=by))(x))
        primitive.def_effectful_abstract_eval(lambda x, by: (x, effects))
        mlir.register_lowering(primitive, mlir.lower_fun(lambda x, by: x * by, False), platform="cpu")
        return jax.jit(lambda x: primitive.bind(x, by=2) + primitive.bind(x, by=3))

    x = jax.device_put(np.arange(4.0), vulkan)
    result = of_a_library(set())(x)
    assert (result.device, result.tolist()) == (vulkan, [0, 5, 10, 15])
    with pytest.raises(NotImplementedError, match="has an effect"):
        of_a_library(jax.make_jaxpr(lambda: jax.debug.print(""))().effects)(x)
