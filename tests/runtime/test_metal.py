"""Kernels for MoltenVK, which translates them to Metal."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vktrace
import vktrace.numpy as jnp
from tests.runtime import programs
from vktrace.compiler.codegen.library import read_kernel_file
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.target import Target
from vktrace.runtime.vulkan import spirv
from vktrace.runtime.vulkan.adapter import Adapter
from vktrace.runtime.vulkan.api import lib
from vktrace.runtime.vulkan.capabilities import find_capabilities
from vktrace.runtime.vulkan.counters import Counters
from vktrace.runtime.vulkan.glsl import find_compilers
from vktrace.runtime.vulkan.instance import Instance

NAME, MEMBER_NAME, EXTENDED, EXECUTION_MODE, DECORATE, MULTIPLY = 5, 6, 12, 16, 71, 133
NO_CONTRACTION, PRESERVE_NAN, FMA, MOLTENVK = 42, 4461, 50, 14
METAL = Target(through_metal=True)
VECTORS = """
void main() {
    uint i = gl_GlobalInvocationID.x;
    precise vec2 pair = vec2(in0[i], in1[i]) * in1[i] * vec2(in0[i], -1.0);
    precise float result = pair.x + pair.y;
    out0[i] = result;
}
"""


def instructions(source):
    words, found = np.frombuffer(next(find_compilers()).compile(source, False), np.uint32).tolist()[5:], []
    while words:
        found.append((words[0] & 0xFFFF, *words[1 : words[0] >> 16]))
        del words[: words[0] >> 16]
    return found


def kernels_of(function, target, *shapes):
    return compile_graph(
        vktrace.make_graph(function)(*(np.ones(s, np.float32) for s in shapes)), target
    ).kernels


def precise_marks(module):
    return [each for each in module if each[0] == DECORATE and each[2] == NO_CONTRACTION]


def arithmetic(x, y):
    return x * y, x * y + x, jnp.exp(x) * jnp.sin(y), jnp.log1p(x * x) / y


def on_vectors(x, y):
    return vktrace.kernel(VECTORS, out_shape=x, grid=x.size // 64)(x, y)


def attention(q):
    return vktrace.nn.softmax(q @ q.T) @ q


@pytest.mark.parametrize("minimal", [False, True])
def test_moltenvk_is_known_by_its_driver(hardware, minimal):
    adapter = Adapter(hardware.adapter.instance, hardware.adapter.handle)
    for driver in (MOLTENVK, MOLTENVK - 1):
        adapter.properties_12.driverID = driver
        found = find_capabilities(adapter, replace(hardware.settings, minimal=minimal, matmul=""), Counters())
        assert found.target.through_metal == (driver == MOLTENVK)


def test_no_name_reaches_a_driver():
    sources = [*kernels_of(attention, METAL, (256, 32)), programs.kernel("own", "float level = 1.0;").source]
    assert any("float bias(" in source for source in sources)
    for source in sources:
        assert not {each[0] for each in instructions(source)} & {NAME, MEMBER_NAME}


@pytest.mark.parametrize("function", [arithmetic, on_vectors, lambda x, y: attention(x + y)])
def test_nothing_asks_metal_for_an_unoptimised_call_or_allows_fast_math(function):
    for source in kernels_of(function, METAL, (256, 32), (256, 32)):
        module = instructions(source)
        assert not precise_marks(module)
        assert any(each[0] == EXECUTION_MODE and each[2:] == (PRESERVE_NAN, 32) for each in module)


def test_metal_gets_no_product_that_it_could_fuse_and_other_drivers_keep_theirs():
    def counts(target):
        (module,) = map(instructions, kernels_of(lambda x, y: x * y + x, target, (1,), (1,)))
        fused = sum(each[0] == EXTENDED and each[4] == FMA for each in module)
        return sum(each[0] == MULTIPLY for each in module), fused, len(precise_marks(module))

    assert counts(METAL) == (0, 1, 0)
    assert counts(Target()) == (1, 0, 2)


@pytest.mark.parametrize(("qualifier", "products"), [("precise", 0), ("", 1)])
def test_only_a_product_inside_a_plain_sum_stays_one(qualifier, products):
    source = f"""
        float square(float x) {{ return x * x; }}
        void main() {{ {qualifier} float sum = square(in0[0]) + in0[1] * in0[2]; out0[0] = sum; }}
    """
    (module,) = map(
        instructions, kernels_of(lambda x: vktrace.kernel(source, out_shape=x, grid=1)(x), METAL, (3,))
    )
    assert sum(each[0] == MULTIPLY for each in module) == products


@pytest.mark.parametrize("function", [arithmetic, on_vectors])
def test_products_for_metal_keep_every_bit(hardware, open_device, monkeypatch, tmp_path, rng, function):
    # This driver may reorder what is not `precise`, which Metal does not.
    monkeypatch.setattr(spirv, "without_precise", lambda module: module)
    metal = open_device(replace(hardware.target, through_metal=True), cache_folder=tmp_path)
    edges = np.array([0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 3e38], np.float32)
    x, y = (np.append(each, rng.standard_normal(960, np.float32)) for each in np.meshgrid(edges, edges))
    found, usual = (np.array(vktrace.jit(function, device=each)(x, y)) for each in (metal, open_device()))
    assert_array_equal(found, usual)
    assert_array_equal(np.signbit(found[found == 0]), np.signbit(usual[usual == 0]))


@pytest.mark.parametrize(("before", "after"), [(None, "2"), ("1", "2"), ("0", "0")])
def test_moltenvk_is_told_to_heed_the_kernels_before_it_loads(monkeypatch, before, after):
    def first_call(*arguments):
        raise InterruptedError(os.environ.get("MVK_CONFIG_FAST_MATH_ENABLED"))

    monkeypatch.setattr(os, "environ", {"MVK_CONFIG_FAST_MATH_ENABLED": before} if before else {})
    monkeypatch.setattr(lib, "vkEnumerateInstanceExtensionProperties", first_call)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(InterruptedError, match=f"^{after}$"):
        Instance(validate=False)


@pytest.mark.spirv_val
@pytest.mark.parametrize("function", [arithmetic, on_vectors, lambda x, y: attention(x + y)])
def test_kernels_for_metal_are_valid(function):
    doubles = programs.kernel(
        "own", "precise dvec2 x = dvec2(i) * double(i); WORDS(0)[i] = uint(x.y);"
    ).source
    doubles = doubles.replace("void main", read_kernel_file("common/through_metal.glsl") + "void main")
    for source in (*kernels_of(function, METAL, (256, 32), (256, 32)), doubles):
        module = next(find_compilers()).compile(source, False)
        subprocess.run(["spirv-val", "--target-env", "vulkan1.2", "-"], input=module, check=True)
