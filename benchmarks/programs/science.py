"""Fourier transforms, complex numbers, matrix decompositions and float64."""

import importlib

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree

_ROUNDING = Tolerance(1e-5)


def _positive_definite(kit: Kit, *shape: int) -> np.ndarray:
    root = kit.matrix(*shape, shape[-1])
    return root @ root.mT + np.eye(shape[-1], dtype=np.float32)


def fft_rows(kit: Kit) -> Case:
    """The spectra of 16,384 complex rows of 1,024 points."""
    shape = kit.size((16384, 1024), (4, 64))
    signals = kit.normal(*shape) + 1j * kit.normal(*shape)
    return kit.case(lambda z: abs(kit.jnp.fft.fft(z)), signals, tolerance=_ROUNDING)


def fft_odd_rows(kit: Kit) -> Case:
    """The spectra of 48,000 frames of 400 real samples, as in speech recognition."""
    return kit.case(
        lambda x: abs(kit.jnp.fft.rfft(x)), kit.normal(kit.size(48000, 4), 400), tolerance=_ROUNDING
    )


def fft_convolution(kit: Kit) -> Case:
    """64 signals of 2^17 samples, each convolved with a filter of that length."""
    fft, (count, length) = kit.jnp.fft, kit.size((64, 1 << 17), (2, 256))

    def convolve(signals: Array, taps: Array) -> Array:
        return fft.irfft(fft.rfft(signals) * fft.rfft(taps))

    return kit.case(convolve, kit.normal(count, length), kit.normal(length, scale=0.01), tolerance=_ROUNDING)


def spectral_flow(kit: Kit) -> Case:
    """20 steps of the vorticity equation on 1024 x 1024 points."""
    jnp, fft, (side, steps) = kit.jnp, kit.jnp.fft, kit.size((1024, 20), (16, 2))
    down, along = fft.fftfreq(side, 1 / side)[:, None], fft.rfftfreq(side, 1 / side)
    squares = down**2 + along**2

    def slope(waves: Array, spectrum: Array) -> Array:
        return fft.irfft2(1j * (waves * spectrum))

    def step(_: Array, vorticity: Array) -> Array:
        stream = vorticity / jnp.maximum(squares, 1)
        carried = slope(along, stream) * slope(down, vorticity) - slope(down, stream) * slope(
            along, vorticity
        )
        return (vorticity - 1e-3 * fft.rfft2(carried)) / (1 + 1e-5 * squares)

    def evolve(field: Array) -> Array:
        return fft.irfft2(kit.lax.fori_loop(0, steps, step, fft.rfft2(field)))

    return kit.case(evolve, kit.normal(side, side), tolerance=_ROUNDING)


def gaussian_process_grad(kit: Kit) -> Case:
    """The gradient of a Gaussian process's likelihood in its length scales, for 4,096 points."""
    jnp, linalg, count = (
        kit.jnp,
        importlib.import_module(f"{kit.jax.__name__}.scipy.linalg"),
        kit.size(4096, 40),
    )

    def loss(scales: Array, points: Array, values: Array) -> Array:
        similarity = jnp.exp(-(((points[:, None] - points[None]) / scales) ** 2).sum(-1))
        factor = jnp.linalg.cholesky(similarity + 0.1 * jnp.eye(count))
        whitened = linalg.solve_triangular(factor, values, lower=True)
        return 0.5 * jnp.sum(whitened**2) + jnp.log(jnp.diag(factor)).sum()

    arguments = np.ones(4, np.float32), kit.normal(count, 4), kit.normal(count)
    return kit.case(kit.jax.grad(loss), *arguments, tolerance=Tolerance(1e-3, rounded=1e-2))


def cholesky(kit: Kit) -> Case:
    """Of order 4,096."""
    return kit.case(kit.jnp.linalg.cholesky, _positive_definite(kit, kit.size(4096, 40)), tolerance=_ROUNDING)


def solve(kit: Kit) -> Case:
    """A system of order 2,048 with 16 right sides."""
    order = kit.size(2048, 40)
    return kit.case(
        kit.jnp.linalg.solve, _positive_definite(kit, order), kit.normal(order, 16), tolerance=_ROUNDING
    )


def small_solves(kit: Kit) -> Case:
    """2^18 systems of order 6."""
    count = kit.size(1 << 18, 8)
    return kit.case(
        kit.jnp.linalg.solve, _positive_definite(kit, count, 6), kit.normal(count, 6, 1), tolerance=_ROUNDING
    )


def kalman_filters(kit: Kit) -> Case:
    """4,096 filters of 6 states and 3 measurements, over 200 steps."""
    jnp = kit.jnp
    motion, sensor = 0.9 * np.eye(6, dtype=np.float32) + kit.normal(6, 6, scale=0.02), kit.normal(3, 6)

    def step(state: Tree, measured: Array) -> Tree:
        mean, spread = motion @ state[0], motion @ state[1] @ motion.T + 0.1 * jnp.eye(6)
        gain = jnp.linalg.solve(sensor @ spread @ sensor.T + jnp.eye(3), sensor @ spread).T
        return (mean + gain @ (measured - sensor @ mean), spread - gain @ sensor @ spread), None

    def last_mean(series: Array) -> Array:
        return kit.lax.scan(step, (jnp.zeros(6), jnp.eye(6)), series)[0][0]

    series = kit.normal(*kit.size((4096, 200), (2, 9)), 3)
    return kit.case(kit.jax.vmap(last_mean), series, tolerance=Tolerance(1e-4, rounded=2e-2))


def least_squares_qr(kit: Kit) -> Case:
    """The triangle of a QR decomposition of 16,384 x 256."""
    a = kit.normal(*kit.size((16384, 256), (60, 8)))
    return kit.case(lambda a: abs(kit.jnp.linalg.qr(a)[1]), a, tolerance=_ROUNDING)


def _by_product(case: Case, left: int, values: int, right: int | None) -> Case:
    """Signs of vectors are arbitrary, so they are judged by the matrix that they give again."""

    def parts(result: Tree) -> Tree:
        u, s = np.asarray(result[left]), np.asarray(result[values])
        return s, u * s @ (u.T if right is None else np.asarray(result[right]))

    return case._replace(tolerance=[Tolerance(1e-4)] * 2, parts=parts)


def eigh(kit: Kit) -> Case:
    """All eigenvalues and eigenvectors, of order 1,024."""
    case = kit.case(kit.jnp.linalg.eigh, _positive_definite(kit, kit.size(1024, 20)), tolerance=_ROUNDING)
    return _by_product(case, left=1, values=0, right=None)


def small_svds(kit: Kit) -> Case:
    """The singular values and the nearest rotation of 2^16 matrices of 3 x 3."""

    def polar(a: Array) -> Tree:
        u, s, vh = kit.jnp.linalg.svd(a)
        return s, u @ vh

    tolerances = [_ROUNDING, Tolerance(1e-4, rounded=2e-3, outliers=0.001)]
    return kit.case(polar, kit.normal(kit.size(1 << 16, 8), 3, 3), tolerance=tolerances)


def svd(kit: Kit) -> Case:
    """The thin SVD of 2,048 x 512."""
    a = kit.normal(*kit.size((2048, 512), (30, 10)))
    case = kit.case(lambda a: kit.jnp.linalg.svd(a, full_matrices=False), a, tolerance=_ROUNDING)
    return _by_product(case, left=0, values=1, right=2)


def matmul_f64(kit: Kit) -> Case:
    """A product of order 2,048 in float64."""
    order = kit.size(2048, 20)
    return kit.case(kit.jnp.matmul, *kit.rng.standard_normal((2, order, order)), tolerance=Tolerance(1e-13))
