"""Matrices that are hard to decompose, and the errors of a decomposition beside LAPACK's."""

import numpy as np
import scipy.linalg

import vktrace.numpy as jnp
from vktrace.scipy import linalg as solvers


def adjoint(a):
    return a.conj().mT


def wide(x):
    x = np.asarray(x)
    return x.astype(np.result_type(x, np.longdouble)) if x.dtype.kind in "fc" else x


def noise(rng, dtype, *shape):
    return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.kind == "c" else 0)


def _basis(rng, dtype, rows, columns):
    return np.linalg.qr(noise(rng, dtype, rows, columns))[0]


def _spectra(dtype, count, is_regular):
    eps, ramp = np.finfo(dtype).eps, np.linspace(0, 1, count)
    regular = [1 + ramp, (100 * eps) ** ramp, np.ones(count), np.where(ramp < 0.5, 1, 2), 1 + 8 * eps * ramp]
    return (
        regular if is_regular else [*regular, ramp > 0.5, np.arange(count) == 0, 0 * ramp, eps ** (2 * ramp)]
    )


def _at_the_ends(dtype, matrices):
    """Also tiny and huge ones, whose squares are out of range."""
    scale = float(np.finfo(dtype).max) ** 0.7
    return np.stack([*matrices, matrices[0] * scale, matrices[0] / scale]).astype(dtype)


def general(rng, dtype, rows, columns, is_regular=False):
    """Random, ill-conditioned, with equal or clustered values, and unless `is_regular`, of low rank."""
    depth = min(rows, columns)
    made = [
        _basis(rng, dtype, rows, depth) * values @ adjoint(_basis(rng, dtype, columns, depth))
        for values in _spectra(dtype, depth, is_regular)
    ]
    graded = noise(rng, dtype, rows, columns) * np.logspace(0, -4, columns)
    return _at_the_ends(dtype, [noise(rng, dtype, rows, columns), *made, graded, np.eye(rows, columns)[::-1]])


def hermitian(rng, dtype, order, is_definite=False):
    bases = [(_basis(rng, dtype, order, order), values) for values in _spectra(dtype, order, is_definite)]
    made = [basis * values @ adjoint(basis) for basis, values in bases] + [
        np.diag(np.arange(order, 0, -1) // 2 + 1)
    ]
    if not is_definite:
        links, full = np.eye(order, k=1) + np.eye(order, k=-1), noise(rng, dtype, order, order)
        # Wilkinson's matrix, whose eigenvalues come in very close pairs.
        made += [full, links, np.diag(abs(np.arange(order) - order // 2)) + links, np.ones((order, order))]
    return _at_the_ends(dtype, [(a + adjoint(a)) / 2 for a in made])


def _norm(x):
    return np.sqrt((abs(wide(x)) ** 2).sum((-2, -1)))


def _miss(found, wanted):
    return _norm(found - wanted) / np.where(_norm(wanted) > 0, _norm(wanted), 1)


def _skew(q):
    return _miss(adjoint(q) @ q, np.broadcast_to(np.eye(q.shape[-1]), (len(q), q.shape[-1], q.shape[-1])))


def _solution_errors(a, b, x):
    return {"residual": _norm(a @ x - b) / (_norm(a) * _norm(x))}


def _lu_errors(a, packed, pivots):
    depth, a = pivots.shape[-1], a.copy()
    for matrix, swaps in zip(a, pivots, strict=True):
        for k, other in enumerate(swaps):
            matrix[[k, other]] = matrix[[other, k]]
    left = np.tril(packed, -1)[..., :depth] + np.eye(a.shape[-2], depth)
    assert abs(left).max() <= 2**0.5 + 1e-6
    return {"residual": _miss(left @ np.triu(packed)[:, :depth], a)}


def _cholesky_errors(a, factor):
    assert not np.triu(factor, 1).any()
    return {"residual": _miss(factor @ adjoint(factor), a)}


def _qr_errors(a, q, r):
    assert not np.tril(r, -1).any()
    return {"residual": _miss(q @ r, a), "orthogonality": _skew(q)}


def _eigh_errors(a, values, vectors):
    assert (np.diff(values) >= 0).all()
    return {
        "residual": _miss(vectors * values[:, None] @ adjoint(vectors), a),
        "orthogonality": _skew(vectors),
    }


def _svd_errors(a, u, s, vh):
    assert (np.diff(s) <= 0).all() and (s >= 0).all()
    product = u[..., : s.shape[-1]] * s[:, None] @ vh[:, : s.shape[-1]]
    return {"residual": _miss(product, a), "orthogonality": np.maximum(_skew(u), _skew(adjoint(vh)))}


def _system(rng, dtype, rows, columns, triangle=False):
    a = general(rng, dtype, rows, rows, is_regular=True)
    a = np.stack([scipy.linalg.qr(x)[1] for x in a]) if triangle else a
    return [a, (a @ noise(rng, dtype, len(a), rows, columns)).astype(dtype)]


def _one(make, **options):
    return lambda rng, dtype, rows, columns: [
        make(rng, dtype, *([rows, columns] if make is general else [rows]), **options)
    ]


def _lu_factor(a):
    factor = scipy.linalg.get_lapack_funcs("getrf", (a,))
    return factor(a)[:2]


# name: (its operands, our function, LAPACK's for one example, the errors of either's results)
PROBLEMS = {
    "cholesky": (
        _one(hermitian, is_definite=True),
        lambda a: [jnp.linalg.cholesky(a)],
        lambda a: [scipy.linalg.cholesky(a, lower=True)],
        _cholesky_errors,
    ),
    "lu": (_one(general), solvers.lu_factor, _lu_factor, _lu_errors),
    "solve_triangular": (
        lambda *sizes: _system(*sizes, triangle=True),
        lambda a, b: [solvers.solve_triangular(a, b)],
        lambda a, b: [scipy.linalg.solve_triangular(a, b)],
        _solution_errors,
    ),
    "solve": (
        _system,
        lambda a, b: [jnp.linalg.solve(a, b)],
        lambda a, b: [scipy.linalg.lu_solve(_lu_factor(a), b)],
        _solution_errors,
    ),
    "qr": (_one(general), jnp.linalg.qr, lambda a: scipy.linalg.qr(a, mode="economic"), _qr_errors),
    "eigh": (_one(hermitian), jnp.linalg.eigh, lambda a: scipy.linalg.eigh(a, driver="evd"), _eigh_errors),
    "svd": (_one(general), jnp.linalg.svd, scipy.linalg.svd, _svd_errors),
}


def assert_near_lapack(name, operands, results):
    """Each matrix's error is within ten times LAPACK's, which counts as at least one unit of rounding."""
    _, _, lapack, measure = PROBLEMS[name]
    theirs = map(np.stack, zip(*map(lapack, *operands), strict=True))
    ours, theirs = (measure(*map(wide, [*operands, *each])) for each in (results, theirs))
    eps = np.finfo(operands[0].dtype).eps
    for kind, errors in ours.items():
        ratios = errors / np.maximum(theirs[kind], eps)
        report = f"{kind}: {errors.max() / eps:.1f} eps; {ratios.max():.1f} x LAPACK's at {ratios.argmax()}"
        print(report)
        assert (ratios <= 10).all(), report
