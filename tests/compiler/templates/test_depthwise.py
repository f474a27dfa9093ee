"""The depthwise template. Small whole numbers make every sum exact."""

import ml_dtypes
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.training import DEPTHWISE, as_if_large, depthwise
from vktrace.runtime.devices import current_device


@pytest.fixture(scope="module")
def eager_device():
    device = current_device().sibling(as_if_large(current_device().target))
    yield device
    device.close()


@pytest.mark.parametrize("function, shapes, dtype", DEPTHWISE)
def test_results_and_gradients(eager_device, rng, function, shapes, dtype):
    arrays = [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]
    jitted = vktrace.jit(function, device=eager_device)
    assert [d.kernel.name for d in jitted.lower(*arrays).dispatches].count("depthwise") >= 2
    expected = vktrace.jit(function, device=vktrace.devices()[-1])(*arrays)
    for ours, theirs in zip(jitted(*arrays), expected, strict=True):
        np.testing.assert_array_equal(np.asarray(ours, np.float32), np.asarray(theirs, np.float32))


def test_an_infinite_pixel_reaches_only_the_taps_that_meet_it(eager_device):
    x, w = np.ones((2, 5, 13, 4), np.float32), np.ones((3, 3, 1, 4), np.float32)
    x[:, :, -1] = np.inf
    convolve = depthwise("NHWC", padding="VALID")
    gradient = vktrace.jit(vktrace.grad(lambda w, x: convolve(x, w).sum()), device=eager_device)(w, x)
    np.testing.assert_array_equal(gradient[0, :, 0, 0], [66, 66, np.inf])


def test_a_bias_and_an_activation_are_its_epilogue():
    shapes = (8, 32, 32, 64), (7, 7, 1, 64), (64,)
    layer = vktrace.jit(lambda x, w, b: jnp.maximum(depthwise("NHWC")(x, w) + b, 0))
    program = layer.lower(*(vktrace.ShapeDtypeStruct(shape, ml_dtypes.bfloat16) for shape in shapes))
    assert [dispatch.kernel.name for dispatch in program.dispatches] == ["depthwise"]
