"""What is added to the SPIR-V that the shader compiler gives."""

import numpy as np
import pytest

import vktrace
from tests.compiler.fuzzing.targets import RICHEST
from vktrace.compiler.pipeline import compile_graph
from vktrace.runtime.vulkan.glsl import find_compilers

EXECUTION_MODE, PRESERVE_NAN = 4 << 16 | 16, 4461


@pytest.mark.parametrize(("dtype", "widths"), [("float32", [32, 64]), ("float16", [16, 32, 64])])
def test_a_kernel_with_float64_preserves_nan_in_each_of_its_widths(dtype, widths):
    with vktrace.enable_x64():
        graph = vktrace.make_graph(lambda x: (2 * x).astype(dtype))(np.ones(4))
    (source,) = compile_graph(graph, RICHEST).kernels
    words = np.frombuffer(next(find_compilers()).compile(source, allow_1_6=False), np.uint32)
    assert sorted(words[3:][(words[:-3] == EXECUTION_MODE) & (words[2:-1] == PRESERVE_NAN)]) == widths
