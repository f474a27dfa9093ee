"""`image.resize`, against JAX."""

import jax
import numpy as np
import pytest

import vktrace
from tests import parity
from vktrace.image import ResizeMethod, resize

IMAGE = np.random.default_rng(0).uniform(0, 1, (2, 7, 12, 1)).astype(np.float32)
METHODS = ["nearest", "bilinear", "cubic", "cubic-pytorch", "lanczos3", "lanczos5", "area"]


def test_every_method_matches_jax():
    def resized(m, x):
        cases = [((2, 16, 5, 1), True), ((2, 3, 24, 2), False)]
        return [m.image.resize(x, shape, method, smooth) for method in METHODS for shape, smooth in cases]

    expected = jax.jit(lambda x: resized(jax, x))(IMAGE)
    parity.assert_trees_close(
        vktrace.jit(lambda x: resized(vktrace, x), device=parity.NUMPY)(IMAGE), expected
    )


def test_gradients_and_integers_on_the_device():
    def results(m, x):
        gradient = m.vmap(m.grad(lambda x: (m.image.resize(x, (4, 13, 1), "cubic") ** 2).sum()))(x)
        pixels = (9 * x[0]).astype(np.uint8)
        return gradient, [m.image.resize(pixels, (14, 5, 1), method) for method in METHODS[:2]]

    expected = jax.jit(lambda x: results(jax, x))(IMAGE)
    parity.assert_trees_close(vktrace.jit(lambda x: results(vktrace, x))(IMAGE), expected)


def test_halves_keep_their_dtype_and_empty_results_their_shape():
    with vktrace.default_device(parity.NUMPY):
        assert resize(IMAGE.astype(np.float16), [2, 3, 3, 1], ResizeMethod.LINEAR).dtype == np.float16
        assert resize(IMAGE, (2, 0, 3, 1), "linear").shape == (2, 0, 3, 1)


@pytest.mark.parametrize(
    ("image", "shape", "method", "message"),
    [
        (IMAGE, (3, 3), "linear", "every axis"),
        (IMAGE[:0], IMAGE.shape, "nearest", "cannot give"),
        (IMAGE, IMAGE.shape, "sinc", "method='sinc'"),
    ],
)
def test_bad_arguments_name_their_cause(image, shape, method, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        resize(image, shape, method)
