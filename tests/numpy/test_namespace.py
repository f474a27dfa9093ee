"""Dtypes, questions about arrays, and how NumPy and other libraries see our arrays."""

import inspect
import itertools

import jax
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp

X = np.arange(6, dtype=np.float32).reshape(2, 3)
NAMES = ["bool", "int8", "int16", "int32", "uint8", "uint16", "uint32", "float16", "bfloat16", "float32"]


def test_promotion_is_jaxs():
    for first, second in itertools.product([*NAMES, 1, 1.0], repeat=2):
        assert jnp.result_type(first, second) == jax.numpy.result_type(first, second), (first, second)
    assert jnp.promote_types(jnp.uint8, jnp.int8) == jnp.int16


@pytest.mark.parametrize("name", NAMES)
def test_dtype_questions_get_jaxs_answers(name):
    ours, theirs = getattr(jnp, name), getattr(jax.numpy, name)
    for kind in (jnp.floating, jnp.inexact, jnp.integer, jnp.signedinteger, jnp.number, np.float32):
        assert (
            jnp.issubdtype(ours, kind)
            == jnp.issubdtype(np.dtype(ours), kind)
            == jax.numpy.issubdtype(theirs, kind)
        )
    for kind in ("bool", "integral", "real floating", ("unsigned integer", np.float32), "numeric"):
        assert jnp.isdtype(ours, kind) == jax.numpy.isdtype(theirs, kind)
    assert ours == np.dtype(theirs) == jnp.dtype(ours) == ours(1).dtype


def test_limits_and_kinds():
    assert (jnp.finfo(jnp.bfloat16).eps, jnp.finfo(jnp.ones(1)).bits, jnp.iinfo(jnp.int8).min) == (
        2**-7,
        32,
        -128,
    )
    assert jnp.can_cast(jnp.int8, jnp.int16) and not jnp.can_cast(jnp.float32, jnp.int32)
    assert jnp.isscalar(jnp.float32(1)) and not jnp.isscalar(jnp.ones(1))
    assert jnp.isrealobj(jnp.ones(1)) and jnp.iscomplexobj(1j)
    assert isinstance(jnp.ones(1), jnp.ndarray) and isinstance(jnp.add, jnp.ufunc)
    assert (jnp.shape(X), jnp.ndim([[1]]), jnp.size(X), jnp.size(X, 1)) == ((2, 3), 2, 6, 3)
    assert jnp.broadcast_shapes((2, 1), (3,)) == (2, 3)


def test_wide_dtypes():
    for wide in (jnp.float64, jnp.double):
        with pytest.warns(UserWarning, match="float64"):
            assert wide(1).dtype == jnp.float32
    for narrow in (jnp.complex64, jnp.complex_, jnp.csingle):
        assert narrow(1).dtype == jnp.complex64 and jnp.iscomplexobj(narrow(1))
    for wide in (jnp.complex128, jnp.cdouble):
        with pytest.warns(UserWarning, match="complex128"):
            assert wide(1).dtype == jnp.complex64
    with pytest.warns(jnp.ComplexWarning):
        assert jnp.float32(jnp.complex64(2 + 1j)) == 2
    assert (jnp.int64(2**40) + 1).item() == 2**40 + 1
    assert (jnp.uint32(1) + 3_000_000_000).item() == 3_000_000_001


def test_numpys_functions_trace_on_a_symbolic_tensor():
    def function(x):
        total = np.ones(3, np.float32)
        total += np.sum(np.tanh(x), axis=0)
        joined = np.concatenate(
            [X + x, np.float32(2) * x, np.clip(x, a_min=1, a_max=4), np.where(x * 2 > X, x, 0)]
        )
        return total, joined, np.linalg.norm(X.T @ x), np.maximum.reduce(x), np.einsum("ij,ij->i", x, X)

    for ours, theirs in zip(vktrace.jit(function)(X), function(X), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    np.testing.assert_allclose(vktrace.grad(lambda x: np.sum(np.sin(x)))(X), np.cos(X), rtol=1e-5)


def test_numpys_arrays_defer_to_ours_in_operators():
    x = jnp.asarray(X)
    for mixed in (X + x, np.float32(2) * x, X.T @ x, X < x):  # noqa: SIM300
        assert isinstance(mixed, vktrace.Array)


def test_operators_leave_other_types_alone():
    class Other:
        def __radd__(self, x):
            return "theirs"

    x = jnp.asarray(X)
    assert x + Other() == "theirs"
    assert (x == None) is False  # noqa: E711
    assert 4 in x and round(x[1, 0]).dtype == jnp.int32


def test_the_array_api_and_dlpack(device):
    x = jnp.asarray(X)
    assert x.__array_namespace__(api_version=jnp.__array_api_version__) is jnp
    info = jnp.__array_namespace_info__()
    assert info.default_device() is device is x.to_device(device).device is jnp.ones(2, device=device).device
    assert device in info.devices() and list(info.dtypes(kind="real floating")) == ["float32"]
    assert info.default_dtypes()["indexing"] == jnp.int32
    assert info.capabilities().keys() == jax.numpy.__array_namespace_info__().capabilities().keys()
    np.testing.assert_array_equal(np.from_dlpack(x), X)
    np.testing.assert_array_equal(jnp.from_dlpack(jax.numpy.asarray(X)), X)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_save_and_load(tmp_path, dtype):
    jnp.save(tmp_path / "x.npy", jnp.asarray(X, dtype))
    loaded = jnp.load(tmp_path / "x.npy")
    assert loaded.dtype == dtype and loaded.tolist() == X.tolist()


def test_text_and_bytes():
    x = jnp.asarray(X)
    assert (jnp.array_str(x), jnp.array_repr(x), x.tobytes()) == (str(X), repr(X), X.tobytes())


def test_a_copy_outlives_a_donation():
    x = jnp.asarray(X)
    kept = jnp.array(x)
    vktrace.jit(lambda x: x + 1, donate_argnums=0)(x)
    np.testing.assert_array_equal(kept, X)


def test_parameters_have_jaxs_names_and_order():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        named = [p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        return [name for name in named if name not in ("out_sharding", "_dot_general")]

    differing = []
    for ours, theirs in ((jnp, jax.numpy), (jnp.linalg, jax.numpy.linalg)):
        for name in ours.__all__:
            function = getattr(ours, name)
            if inspect.isfunction(function) and not (function.__doc__ or "").startswith("Refused"):
                # Ours may also name a parameter that JAX takes by position only.
                wanted = parameters(getattr(theirs, name))
                differing += [name] * (parameters(function)[::-1][: len(wanted)] != wanted[::-1])
    assert differing == []
