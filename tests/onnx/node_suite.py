"""Runs the node cases that the onnx package generates, and says how each one ends."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node

import vktrace
from vktrace.core.errors import UnsupportedError


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some cases overflow on purpose.
        return sorted(node.collect_testcases(None), key=lambda case: case.name)


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _pairs(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            yield from _pairs(*pair)
    elif expected is None:
        assert actual is None
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        yield actual, expected


def _error(actual, expected, case):
    """The largest error outside the suite's own tolerance, relative to the output's largest value."""
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return 0
    # ONNX's runner allows bfloat16 two units in the last place.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    differs = ~np.isclose(actual, expected, rtol, case.atol, equal_nan=True)
    if not differs.any():
        return 0
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return float(
        np.nan_to_num(np.abs(actual[differs] - expected[differs]).max() / scale, nan=np.inf, posinf=np.inf)
    )


def outcome(case):
    """("passes", None), ("refused", the message) or ("rounds", the error). Anything else raises."""
    errors = [0]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The model uses float64")
            prepared = vktrace.onnx.backend.prepare(case.model)
        for inputs, expected in case.data_sets:
            pairs = _pairs(prepared.run(_plain(inputs)), _plain(expected))
            errors += [_error(*pair, case) for pair in pairs]
    except UnsupportedError as error:
        return "refused", error.args[0]
    return ("rounds", max(errors)) if max(errors) else ("passes", None)
