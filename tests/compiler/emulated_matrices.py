"""Runs kernels for VK_KHR_cooperative_matrix on a device that lacks it, or lacks bfloat16.

Fragments are 8 x 8, and their operations become plain GLSL. An invocation holds one row of the totals, and an
operand is only its place in shared memory. Everything around them runs as it was written.
"""

import contextlib
import re
from dataclasses import replace
from unittest import mock

from vktrace.compiler.program import Kernel
from vktrace.compiler.target import MatrixShape
from vktrace.runtime.vulkan.pipelines import Pipelines

_DEFINITIONS = """
const int gl_CooperativeMatrixLayoutRowMajor = 0, gl_CooperativeMatrixLayoutColumnMajor = 1;
#define LANE (gl_SubgroupInvocationID % 8u)
#define IS_bfloat16_t true
#define IS_float16_t false
struct Operand { uint first, stride; int order; };
#define coopMatLoad(operand, array, first, stride, order) operand = Operand(first, stride, order)
#define coopMatStore(totals, array, first, stride, order) if (gl_SubgroupInvocationID < 8u) { \\
    array[(first) + LANE * (stride)] = floatBitsToUint(totals[0]); \\
    array[(first) + LANE * (stride) + 1u] = floatBitsToUint(totals[1]); }
"""
_FUNCTIONS = """
float element(Operand x, uint i, uint j, bool is_bfloat16) {
    uvec2 at = x.order == 0 ? uvec2(i, j) : uvec2(j, i);
    uint bits = staging[x.first + at.x * x.stride][at.y / 2u] >> at.y % 2u * 16u;
    return is_bfloat16 ? uintBitsToFloat(bits << 16) : unpackHalf2x16(bits).x;
}

mat2x4 multiply_add(Operand a, Operand b, mat2x4 totals, bool is_bfloat16) {
    [[dont_unroll]] for (uint n = 0u; n < 64u; n++) {
        float term = element(a, LANE, n / 8u, is_bfloat16) * element(b, n / 8u, n % 8u, is_bfloat16);
        totals[0] += mix(vec4(0.0), vec4(term), equal(uvec4(0, 1, 2, 3), uvec4(n % 8u)));
        totals[1] += mix(vec4(0.0), vec4(term), equal(uvec4(4, 5, 6, 7), uvec4(n % 8u)));
    }
    return totals;
}
"""
_MATRIX_EXTENSIONS = re.compile(
    r"#extension (GL_KHR_cooperative_matrix|GL_EXT_bfloat16|\w+_types_float16) .*"
)


def _emulated(source):
    if "coopMatMulAdd" not in source:
        return source
    source = re.sub(r"coopmat<float,[^>]*>", "mat2x4", _MATRIX_EXTENSIONS.sub("", source))
    source = re.sub(r"coopmat<T,[^>]*>", "Operand", source)
    source = re.sub(r"coopMatMulAdd\((.*)\);", r"multiply_add(\1, IS_##T);", source)
    source = re.sub(r"shared uvec4 staging.*", lambda found: found[0] + _FUNCTIONS, source)
    return source.replace("const uint FRAGMENT_M", _DEFINITIONS + "const uint FRAGMENT_M", 1)


def _emulated_spirv(pipelines, kernel, real=Pipelines._spirv):
    return real(pipelines, Kernel(kernel.name, _emulated(kernel.source), kernel.subgroup_size))


@contextlib.contextmanager
def with_matrices(device, **changes):
    """A sibling of `device` with matrices of both dtypes, real or not, and these changes to its target."""
    target = replace(device.target, **changes)
    with contextlib.ExitStack() as stack:
        if not any(shape.dtype == "bfloat16" for shape in target.matrix_shapes):
            shapes = tuple(MatrixShape(8, 8, 8, dtype) for dtype in ("float16", "bfloat16"))
            target = replace(target, matrix_shapes=shapes)
            stack.enter_context(mock.patch.object(Pipelines, "_spirv", _emulated_spirv))
        yield stack.enter_context(contextlib.closing(device.sibling(target)))
