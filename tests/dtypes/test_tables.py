"""The tables of `numpy`, `lax`, `nn`, `random` and `scipy` once more, with complex and with 64-bit arrays.

JAX gives the dtypes and the refusals. The values come from NumPy where the table says so, or else from JAX.
The default run takes a sample, and `-m all_dtypes` the rest.
"""

import ast
import contextlib
import itertools
import warnings
import zlib
from typing import NamedTuple

import jax
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests import parity
from tests.lax import test_functions as lax_table
from tests.nn import test_functions as nn_table
from tests.numpy import test_table as numpy_table
from tests.random import test_distributions as random_table
from tests.scipy import test_functions as scipy_table
from vktrace.core import dtypes, options

# One case in this many runs by default.
DEFAULT_SHARE = 40
# These run by default, and on the device under test too.
ON_DEVICE = {
    "complex64": ("var(x)", "vdot(x, y)", "sort(x)", "x.view(uint16)", "nan_to_num(odd)", "nn.log_softmax"),
    "float64": ("median(x)", "cumsum(b, 1)", "argmax(x)", "random.normal", "nn.standardize"),
    "complex128": ("cov(x)", "isinf(odd)"),
}


class Mode(NamedTuple):
    has_x64: bool
    # What the tables' float32 arrays become.
    dtype: type
    tolerance: float | None


MODES = {
    "complex64": Mode(False, np.complex64, 1e-4),
    "float64": Mode(True, np.float64, 1e-12),
    "complex128": Mode(True, np.complex128, 1e-12),
    # Only dtypes are compared. They show a Python scalar or a default that widens an array.
    "float32 under x64": Mode(True, np.float32, None),
}


class Case(NamedTuple):
    name: str
    # (library, *arrays) -> arrays
    function: object
    arrays: tuple
    is_eager: bool = False
    has_numpy_values: bool = False


def expression(text, heading=("numpy",)):
    row = numpy_table.Row(0, text, heading)

    def function(library, *arrays):
        module = library if library is np else library.numpy
        return row.function(module)(dict(zip(row.names, arrays, strict=True)))

    return Case(text, function, tuple(row.arguments().values()), "eager" in heading, "numpy" in heading)


def expressions(row):
    """The items of a tuple apart, so that one refusal does not hide the others."""
    whole = ast.parse(row.text, mode="eval").body
    items = whole.elts if isinstance(whole, ast.Tuple) else [whole]
    return [expression(ast.unparse(item), row.heading) for item in items]


# Where only some of the arguments may be complex, or the tables' own never are.
MIXED = """
interp(x.real, sort(rising.real), rising) ; cov(x, fweights=n[0], aweights=p[0].real) ; cov(x, y.real)
average(x.real, 1, p) ; average(i, 1, p) ; isreal(where(b, x, x.real)) ; isinf(where(b, x, odd[4] * 1j))
linspace(1j, s, 4) ; linspace(0, s.real, 7, dtype=s.dtype) ; geomspace(1j, s, 4) ; logspace(0, 1j, 3)
searchsorted(sort(i.ravel() + 1j * j.ravel()), j + 1j * i) ; unique(i + 1j * j) ; full(2, 1j) ; array(1j)
x.view(x.real.dtype) ; x.real[:, :4].copy().view(x.dtype) ; x.view(uint16)
x.byteswap().byteswap() ; half * 1j
nan_to_num(where(b, x, nan)) ; var(x, mean=s) ; pad(x, 1, constant_values=s) ; arange(0j, 3 + 3j, 1 + 1j)
sort_complex(i) ; sum(x * 1j, where=b) ; mean(x * 1j, where=b) ; max(x * 1j, 0, where=b, initial=0)
nanmax(where(b, x * 1j, nan), 0) ; nanvar(where(b, x * 1j, nan)) ; sign(i + 1j * j) ; (i + 1j * j) ** j
round(x * 1j, 2) ; isclose(x * 1j, x * 1.000001j) ; where(i * 1j) ; (x * 1j).astype(bool) ; 1j**x ; 1j * i
lexsort((i * 1j, j % 2)) ; gradient(x, 1j) ; trapezoid(x, dx=1j) ; isin(i * 1j, arange(-40, 40) * 1j)
zeros(2, complex) ; eye(2, dtype=complex) ; arange(3, dtype=complex) ; asarray([1, 1j])
"""
NUMPY_CASES = [
    *(
        case
        for row in numpy_table.ROWS
        if "only" not in row.heading
        for case in expressions(row)
        # No two libraries agree on the imaginary part of a sum of infinities.
        if not case.name.startswith("logaddexp(odd")
        and not any(module in case.name for module in ("linalg.", "fft."))
    ),
    *(expression(text, ("numpy", "eager")) for text in MIXED.strip().replace("\n", " ; ").split(" ; ")),
]
# A narrow sample is drawn from narrow noise, whatever the option and the parameters are.
NARROW_SAMPLES = [
    *(random_table.row(name, (9,), np.float32) for name in ("normal", "gumbel", "laplace", "maxwell")),
    *(random_table.row(name, 2.5, (9,), np.float32) for name in ("gamma", "t", "pareto", "chisquare")),
    random_table.row("truncated_normal", -1, 2, (9,), np.float32),
    random_table.row("randint", (9,), 0, 99, np.int32),
    random_table.row("randint", (9,), -(2**20), 2**30),
]
TABLES = {
    "lax": lax_table.ROWS,
    "nn": nn_table.ROWS + nn_table.INITIALIZERS,
    "random": random_table.ROWS + NARROW_SAMPLES,
    "scipy": scipy_table.ROWS,
}
CASES = NUMPY_CASES + [
    Case(f"{module}.{row.name}", row.function, row.arrays) for module, rows in TABLES.items() for row in rows
]


# We promote Python scalars in `lax`, and JAX does not. Its weighted quantile takes only one width of float.
MORE_LENIENT = ("lax.add", "lax.pad", "lax.reduce", "quantile(x, array(")
# JAX casts complex parameters to real ones, and its attention takes the softmax of their real parts.
REFUSERS = ("random.", "nn.dot_product_attention")
# Here JAX works in float32, or is less accurate than we are. test_accuracy.py has better answers.
ROUGH = {"nn.dot_product_attention": 1e-5, "scipy.beta": 1e-5, "scipy.betaln": 1e-5}
# JAX gives these float64 for float32 operands.
WIDENED_BY_JAX = ("scipy.ppf", "scipy.isf")


def converted(x, dtype):
    """`x` with digits that float32 lacks, and an imaginary part if the dtype has one."""
    if x.dtype != np.float32 or dtype == np.float32:
        return x
    rng = np.random.default_rng(x.size)
    wide = (x.astype(np.float64) * (1 + 1e-8 / 3)).astype(dtype)
    if wide.dtype in dtypes.COMPLEX:
        wide = np.array(wide)
        wide.imag = rng.uniform(-1, 1, x.shape)
    return wide


@contextlib.contextmanager
def both_in(mode):
    with jax.enable_x64(mode.has_x64), options.overridden("jax_enable_x64", mode.has_x64):
        yield


def assert_close(ours, theirs, tolerance):
    for got, wanted in zip(map(np.asarray, ours), map(np.asarray, theirs), strict=True):
        assert got.shape == wanted.shape
        if got.dtype not in dtypes.INEXACT:
            np.testing.assert_array_equal(got, wanted)
            continue
        allowed = max(tolerance, {2: 3e-2, 4: 1e-4, 8: 0}[dtypes.real_of(got.dtype).itemsize])
        got, wanted = got.astype(np.complex128), wanted.astype(np.complex128)
        sizes = abs(wanted[np.isfinite(wanted)])
        np.testing.assert_allclose(
            got, wanted, allowed, allowed * (np.median(sizes) if sizes.size else 0) + 1e-15
        )


def compare(case, mode, device):
    arrays = [converted(x, mode.dtype) for x in case.arrays]

    def ours(*arrays):
        return vktrace.tree.leaves(case.function(vktrace, *arrays))

    def theirs(*arrays):
        return jax.tree.leaves(case.function(jax, *arrays))

    def run(device):
        with vktrace.default_device(device):
            return (ours if case.is_eager else vktrace.jit(ours))(*map(jnp.asarray, arrays))

    def run_jax():
        return (theirs if case.is_eager else jax.jit(theirs))(*jax.device_put(arrays))

    try:
        needs_values = mode.tolerance or case.is_eager
        found = run(parity.NUMPY) if needs_values else vktrace.eval_shape(ours, *arrays)
    except vktrace.errors.DTypeError:
        assert mode.dtype(0).dtype in dtypes.COMPLEX or "1j" in case.name
        if not case.name.startswith(REFUSERS):
            with pytest.raises((TypeError, ValueError, NotImplementedError)):
                run_jax()
        return
    try:
        types = run_jax() if case.is_eager else jax.eval_shape(theirs, *arrays)
    except (TypeError, ValueError):
        assert case.name.startswith(MORE_LENIENT)
        return
    if case.name not in WIDENED_BY_JAX or mode.tolerance:
        assert [x.dtype for x in found] == [x.dtype for x in types]
    if not mode.tolerance:
        return
    tolerance = max(mode.tolerance, ROUGH.get(case.name, 0))
    try:
        assert case.has_numpy_values
        assert_close(found, case.function(np, *arrays), tolerance)
    except (
        TypeError,
        AssertionError,
    ):  # NumPy refuses some that JAX takes, and JAX departs from it in others.
        assert_close(found, run_jax(), tolerance)
    if device:
        assert_close(run(device), found, mode.tolerance)


def applies(case, mode):
    """Without a float32 array, only the option changes anything."""
    return mode == "float64" or "1j" in case.name or any(x.dtype == np.float32 for x in case.arrays)


def parameters():
    for mode, case in itertools.product(MODES, CASES):
        name, is_on_device = f"{mode}: {case.name[:70]}", case.name in ON_DEVICE.get(mode, ())
        is_default = is_on_device or zlib.crc32(name.encode()) % DEFAULT_SHARE == 0
        if applies(case, mode):
            yield pytest.param(
                mode, case, is_on_device, id=name, marks=() if is_default else pytest.mark.all_dtypes
            )


@pytest.mark.parametrize(("mode", "case", "is_on_device"), list(parameters()))
def test_matches_jax(mode, case, is_on_device, device):
    with both_in(MODES[mode]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compare(case, MODES[mode], device if is_on_device else None)
