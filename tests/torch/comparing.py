"""Compares results and gradients with PyTorch's."""

import numpy as np
import torch

from vktrace.torch._tensors import to_numpy


def assert_close(actual, expected, tolerance=1e-5, name=""):
    """The tolerance is relative to the largest finite element, or to 1."""
    actual = to_numpy(actual) if isinstance(actual, torch.Tensor) else np.asarray(actual)
    expected = to_numpy(expected.detach().clone())
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, err_msg=name)
        return
    actual, expected = (
        x.astype(np.result_type(np.float64, x.dtype.char.replace("E", "f"))) for x in (actual, expected)
    )
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=name)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)
