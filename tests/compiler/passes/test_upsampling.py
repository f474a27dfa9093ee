import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.training import upsampled


@pytest.mark.parametrize(
    ("function", "repeats"), [(upsampled, True), (lambda x: x[jnp.arange(5) // 2], False)]
)
def test_only_an_even_repeat_needs_no_scatter(rng, function, repeats):
    x = rng.integers(-9, 9, (3, 4, 5, 2)).astype(np.float32)
    step = vktrace.value_and_grad(lambda x: (function(x) ** 2).sum())
    operations = {name for d in vktrace.jit(step).lower(x).dispatches for name in d.operations}
    assert operations.isdisjoint({"gather", "scatter"}) == repeats
    expected = vktrace.jit(step, device=vktrace.devices()[-1])(x)
    for ours, theirs in zip(vktrace.jit(step)(x), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
