"""Fourier transforms against NumPy's in float64, and against JAX's dtypes and gradients."""

import jax
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests import parity
from vktrace import lax
from vktrace.core import options
from vktrace.numpy import fft

NORMS = [None, "backward", "ortho", "forward"]


def signal(*shape, dtype=np.complex64):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def widest(x):
    return x.astype(np.result_type(x, np.float64))


def assert_accurate(actual, expected, label=""):
    """The error of the whole, against its norm, is a few roundings."""
    actual = np.asarray(actual)
    assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind), label
    allowed = 4 * np.finfo(actual.dtype).eps * np.linalg.norm(expected.ravel())
    assert np.linalg.norm((actual - expected).ravel()) <= allowed, label


def check(cases):
    """Each case is a function's name, an array and keywords. One program computes them all."""

    def everything(module, arrays):
        return [getattr(module, name)(x, **more) for (name, _, more), x in zip(cases, arrays, strict=True)]

    arrays = [x for _, x, _ in cases]
    found = vktrace.jit(lambda arrays: everything(fft, arrays))(arrays)
    types = jax.eval_shape(lambda arrays: everything(jax.numpy.fft, arrays), arrays)
    for case, ours, exact, type in zip(
        cases, found, everything(np.fft, map(widest, arrays)), types, strict=True
    ):
        assert_accurate(ours, exact, (case[0], case[1].shape, case[2]))
        assert ours.dtype == type.dtype


@pytest.mark.parametrize(
    "lengths",
    [(1, 2, 12, 77, 65), (128, 512), (17, 2 * 101), (2048, 4096, 1 << 13), (4099,)],
    ids=["radices", "powers", "primes", "around shared memory", "a long prime"],
)
def test_lengths(lengths):
    check([("fft", signal(3, n), {}) for n in lengths])


def test_real_signals_of_odd_and_even_lengths():
    forward = [("rfft", signal(3, n, dtype=np.float32), {}) for n in (1, 9, 20, 19, 9000)]
    check([*forward, *(("irfft", signal(3, n // 2 + 1), {"n": n}) for n in (1, 9, 20, 19, 9000))])


def test_every_axis_and_several_at_once():
    z, x = signal(4, 6, 5), signal(4, 6, 5, dtype=np.float32)
    check([("ifft", z, {"axis": 0}), ("rfftn", x, {}), ("irfft2", z, {"axes": (2, 1), "s": (3, 7)})])


def test_norms_lengths_and_dtypes_match():
    z, x = signal(4, 6, 5), signal(4, 6, 5, dtype=np.float32)
    cases = []
    for name in ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]:
        given = x if name in ("rfft", "ihfft") else z
        cases += [(name, given, {"norm": norm, "n": n, "axis": 1}) for norm in NORMS for n in (None, 3, 13)]
        cases += [(name, whole, {}) for whole in (x > 0, (9 * x).astype(np.int16))]
        if "h" not in name:
            cases += [(name + "2", given, {"norm": norm}) for norm in NORMS]
            cases += [(name + "n", given, {"s": [7, 2, 6], "axes": [2, 0, 1], "norm": "ortho"})]
    with vktrace.default_device(parity.NUMPY):
        check(cases)
        assert fft.fftn(x, s=(2, 3)).shape == (4, 2, 3)
        assert fft.rfft(x.astype(np.float16)).dtype == np.complex64


def test_double_precision():
    if not vktrace.devices()[0].target.float64:
        with options.overridden("jax_enable_x64", True), pytest.raises(vktrace.VktraceError, match="float64"):
            fft.fft(signal(4, dtype=np.complex128))
        return
    with options.overridden("jax_enable_x64", True), jax.enable_x64(True):
        z = signal(2, 120, dtype=np.complex128)
        check([("ifft", z, {}), ("rfft", z.real, {"n": 23}), ("irfft", z, {"n": 4800})])


def test_empty_arrays():
    for name, shape in [
        ("fft", (0, 4)),
        ("fft", (3, 0)),
        ("rfft", (0, 4)),
        ("irfft", (2, 1)),
        ("irfftn", (0, 3)),
    ]:
        x = np.zeros(shape, np.float32)
        ours, theirs = getattr(fft, name)(x), jax.eval_shape(getattr(jax.numpy.fft, name), x)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert fft.fft(np.zeros(0), 2).tolist() == [0, 0]


def test_a_spectrum_divided_by_reals():
    x, k = signal(3, 10, dtype=np.float32), np.arange(1, 7, dtype=np.float32)
    found = np.asarray(vktrace.jit(lambda x, k: fft.rfft(x) / k)(x, k))
    assert_accurate(found, np.fft.rfft(widest(x)) / k)
    assert not found[:, [0, -1]].imag.any()


def test_nan_stays_in_its_own_line():
    x = signal(5, 20, dtype=np.float32)
    x[1, 3], x[4, 0] = np.nan, np.inf
    found = vktrace.jit(lambda x: [fft.rfft(x), fft.fft(x.T, 17, 0).T, fft.irfft(x)])(x)
    for result in map(np.asarray, found):
        assert np.isfinite(result).all(1).tolist() == [True, False, True, True, False]


def test_gradients_follow_jax_under_vmap_and_scan():
    def gradients(m, x, z):
        f = m.numpy.fft

        def loss(x, z):
            def step(x, _):
                return m.numpy.tanh(f.irfft2(f.rfft2(x) * z, x.shape)), None

            return (abs(f.ifft(m.lax.scan(step, x, length=2)[0], 7) + f.hfft(z, 7)) ** 2).sum()

        return m.vmap(m.grad(loss, (0, 1)), (1, None))(x, z)

    x, z = signal(2, 3, 4, dtype=np.float32), signal(2, 3)
    found = vktrace.jit(lambda x, z: gradients(vktrace, x, z))(x, z)
    for ours, theirs in zip(found, jax.jit(lambda x, z: gradients(jax, x, z))(x, z), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_an_export_holds_the_transform(tmp_path):
    x = signal(2, 10, dtype=np.float32)
    vktrace.export(fft.rfft, x).save(tmp_path / "spectrum")
    assert_accurate(vktrace.load(tmp_path / "spectrum")(x), np.fft.rfft(widest(x)))


def test_whole_frequencies_are_exact():
    with vktrace.default_device(parity.NUMPY):
        for n in (1, 6, 41, 47):
            assert fft.fftfreq(n, 1 / n).tolist() == np.fft.fftfreq(n, 1 / n).round().tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fft.fft(x, norm="none"), "norm='none'"),
        (lambda x: fft.fft(x, 0), "positive"),
        (lambda x: fft.fft(x, axis=(0, 1)), "one axis"),
        (lambda x: fft.rfft(x * 1j), "real numbers"),
        (lambda x: fft.fft2(x, axes=(0,)), "2 axes"),
        (lambda x: fft.fftn(x, axes=(0, -2)), "twice"),
        (lambda x: fft.fftn(x, (2,), (0, 1)), "a length for each"),
        (lambda x: fft.fft(x[0, 0]), "out of range"),
        (lambda x: fft.fftfreq([3]), "integer"),
        (lambda x: fft.rfftfreq(3, [1, 2]), "one spacing"),
        (lambda x: lax.fft(x, "dct", (4,)), "fft_type="),
        (lambda x: lax.fft(x, "fft", (3,)), "do not fit"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        vktrace.eval_shape(call, jnp.ones((3, 4)))
