"""Kernels for hardware that this machine may lack still have to compile to valid SPIR-V."""

import subprocess
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import vktrace
from vktrace import nn
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.target import MatrixShape, Target
from vktrace.compiler.templates.matmul import tiles
from vktrace.compiler.templates.matmul.problem import Problem


def card(subgroup, m, n, k, shared_kib=48):
    shapes = tuple(MatrixShape(m, n, k, dtype) for dtype in ("float16", "bfloat16"))
    return Target(
        1024, shared_kib << 10, cores=64, subgroup_size=subgroup, float_atomics=True, matrix_shapes=shapes
    )


TARGETS = {
    "nv2": replace(
        card(32, 16, 16, 16), workgroup_matrices=True, rounds_float16=True, preferred_matmul="nv2"
    ),
    "khr-16x8x16": card(32, 16, 8, 16),
    "khr-wave64": card(64, 16, 16, 16, shared_kib=32),
    "khr-8x8x16": card(8, 8, 8, 16, shared_kib=32),
}


def block(x, w, b):
    heads = nn.gelu(x @ w + b).reshape(2, -1, 4, 64)
    heads = nn.dot_product_attention(heads, heads, heads, is_causal=True).swapaxes(1, 2)
    capped = nn.softmax(30 * vktrace.numpy.tanh(heads @ heads.mT / 30))
    return (capped @ heads).astype(np.float32).sum()


@pytest.fixture(params=TARGETS)
def name(request):
    return request.param


@pytest.fixture(params=[(np.float16, 512), (ml_dtypes.bfloat16, 394)], ids=["float16", "ragged-bfloat16"])
def modules(request, device, name):
    """The SPIR-V of each tensor-core kernel in a block's gradient, by the kernel's name."""
    dtype, rows = request.param
    types = [vktrace.ShapeDtypeStruct(shape, dtype) for shape in [(rows, 264), (264, 256), (256,)]]
    program = compile_graph(vktrace.make_graph(vktrace.grad(block, (0, 1)))(*types), TARGETS[name])
    special = {dispatch.kernel for dispatch in program.dispatches if dispatch.kernel.name.endswith(name[:3])}
    return [
        (kernel.name, device.capabilities.compiler.compile(kernel.source, allow_1_6=True))
        for kernel in special
    ]


def test_tensor_core_kernels_compile(modules, name):
    assert {kernel for kernel, _ in modules} == {f"matmul_{name[:3]}", f"attention_{name[:3]}"}


@pytest.mark.spirv_val
def test_tensor_core_kernels_are_valid(modules):
    for kernel, spirv in modules:
        checked = subprocess.run(
            ["spirv-val", "--target-env", "vulkan1.3", "-"], input=spirv, capture_output=True
        )
        assert checked.returncode == 0, (kernel, checked.stderr)


def test_small_fragments_get_only_tiles_that_compile_quickly():
    problem = Problem(1, 4096, 4096, 4096, np.dtype(np.float16), "highest")

    def parts(target):
        return {tile.part_m for tile in tiles.ranked(problem, target) if tile.template == "matmul_khr"}

    assert parts(card(8, 8, 8, 8, shared_kib=32)) == {16}
    assert parts(card(32, 16, 16, 16)) == {16, 32, 48, 64}
