"""NumPy, matplotlib and Python's buffers treat our arrays as they treat JAX's."""

import hashlib

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import vktrace
import vktrace.numpy as jnp

X = np.float32([[3, 1, 2], [6, 5, 4.5]])

CALLS = {
    "reshape": lambda x: np.reshape(x, -1, order="F"),
    "transpose": lambda x: np.transpose(x, (1, 0)),
    "squeeze": lambda x: np.squeeze(x[None], 0),
    "swapaxes": lambda x: np.swapaxes(x, 0, 1),
    "moveaxis": lambda x: np.moveaxis(x, 0, 1),
    "sum": lambda x: np.sum(x, 0, keepdims=True),
    "mean": lambda x: np.mean(x, where=X > 2),
    "std": lambda x: np.std(x, ddof=1),
    "max": lambda x: np.max(x, 1),
    "argmin": lambda x: np.argmin(x, 1),
    "any": lambda x: np.any(x > 5, 0),
    "cumsum": lambda x: np.cumsum(x, 1),
    "clip": lambda x: np.clip(x, 2, None),
    "round": lambda x: np.round(x / 3, 1),
    "repeat": lambda x: np.repeat(x, 2, 0),
    "flip": lambda x: np.flip(x, 0),
    "split": lambda x: np.split(x, 3, 1)[1],
    "ravel": np.ravel,
    "tanh": np.tanh,
    "sort": np.sort,
    "median": np.median,
    "stack": lambda x: np.stack([x, X]),
    "norm": np.linalg.norm,
    "frombuffer": lambda x: np.frombuffer(x, np.uint8),
}


@pytest.mark.parametrize("name", CALLS)
def test_numpys_functions_return_our_array_where_they_return_jaxs(name):
    ours, theirs = CALLS[name](jnp.asarray(X)), CALLS[name](jax.numpy.asarray(X))
    assert isinstance(ours, vktrace.Array) == isinstance(theirs, jax.Array)
    np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=1e-6, strict=True)


def test_matplotlib_takes_columns_as_data_sets(rng):
    data = rng.standard_normal((30, 3), dtype=np.float32)
    x, axes = jnp.asarray(data), Figure().subplots()
    medians = [line.get_ydata()[0] for line in axes.boxplot(x)["medians"]]
    np.testing.assert_allclose(medians, np.median(data, 0), rtol=1e-6)
    np.testing.assert_array_equal(axes.hist(x)[0], axes.hist(data)[0])
    assert len(axes.violinplot(x)["bodies"]) == len(axes.plot(x)) == 3


@pytest.mark.parametrize(
    "host", [X, X > 2, X.astype(np.float16), X.astype(np.int8), X[:0], np.array(X[0, 0])]
)
def test_memoryview_shows_the_data_read_only(host):
    ours, theirs = memoryview(jnp.asarray(host)), memoryview(jax.numpy.asarray(host))
    assert (ours.shape, ours.readonly, ours.tobytes()) == (theirs.shape, True, theirs.tobytes())
    assert np.dtype(ours.format) == np.dtype(theirs.format)


def test_a_buffer_outlives_its_array():
    x = jnp.asarray(X)
    assert hashlib.sha256(x).digest() == hashlib.sha256(X).digest()
    view = memoryview(x)
    vktrace.jit(lambda x: x + 1, donate_argnums=0)(x)
    assert view.tolist() == X.tolist()
    with pytest.raises(vktrace.VktraceError, match="donated or deleted"):
        np.asarray(x)


def test_bfloat16_has_no_buffer_but_still_converts():
    x = jnp.asarray(X, jnp.bfloat16)
    # Python 3.11 has no way to pass on the BufferError.
    with pytest.raises((BufferError, SystemError)):
        memoryview(x)
    assert np.asarray(x).dtype == jnp.bfloat16


def test_ctrl_c_reaches_the_caller_while_numpy_waits_for_a_buffer(monkeypatch):
    x = jnp.asarray(X)

    def interrupted(*arguments):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(type(x.storage), "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        np.asarray(x)
    np.testing.assert_array_equal(x, X)
