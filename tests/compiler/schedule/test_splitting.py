"""Dispatches that are too long for one submission."""

import contextlib
import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vktrace
import vktrace.numpy as jnp
from tests.compiler.lowering import f32
from vktrace import lax, nn
from vktrace.compiler.device_model import H100
from vktrace.compiler.families import FAMILIES
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.schedule.splitting import load_of
from vktrace.compiler.target import Target
from vktrace.core.tracing import trace_tree
from vktrace.errors import ArgumentError
from vktrace.runtime.devices import current_device
from vktrace.runtime.vulkan.executable import VulkanExecutable
from vktrace.runtime.vulkan.stream import Stream


def open_device(**figures):
    target = current_device().target
    return contextlib.closing(
        current_device().sibling(replace(target, cores=1, model=replace(target.model, **figures)))
    )


@pytest.fixture(scope="module")
def whole():
    with open_device(largest_dispatch_load=math.inf) as device:
        yield device


@pytest.fixture(scope="module")
def cutting():
    """It makes all other choices as `whole` does, so their results have the same bits."""
    budget = current_device().target.model.submission_flops_per_core
    with open_device(largest_dispatch_load=2e4 / budget) as device:
        yield device


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(math.prod(shape)).integers(-3, 4, shape).astype(dtype)


def assert_same_in_pieces(function, arguments, kernel, whole, cutting):
    one, many = (vktrace.jit(function, device=device) for device in (whole, cutting))
    before, after = (f.lower(*arguments).dispatches for f in (one, many))
    assert all(x.first_group is None for x in before)
    assert any(x.first_group and x.kernel.name.startswith(kernel) for x in after)
    for figure in (lambda x: x.flops, lambda x: x.effort):
        assert sum(map(figure, before)) == sum(map(figure, after))
    vktrace.tree.map(assert_array_equal, many(*arguments), one(*arguments))


def attention_slopes(q):
    return vktrace.grad(lambda q: (nn.dot_product_attention(q, q, q, is_causal=True) ** 2).sum())(q)


def distances(x):
    return ((x[:, None] - x) ** 2).sum(-1)


def convolve(x, w, groups=1):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=groups)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kernel", "function", "shapes"),
    [
        ("matmul", lambda a, b: jnp.maximum(a @ b, 0), [(300, 260), (260, 270)]),
        ("matmul_thin", jnp.matmul, [(2, 300), (300, 700)]),
        ("map", lambda x: jnp.tanh(x.T) + 1, [(301, 257)]),
        ("map", lambda x: x[:, None] * x, [(700,)]),
        ("rows", nn.softmax, [(301, 257)]),
        ("attention", lambda q: nn.dot_product_attention(q, q, q), [(1, 70, 2, 16)]),
        ("pairs", lambda x: jnp.exp(-distances(x)).sum(1), [(1100, 3)]),
        slow("pairs", distances, [(800, 24)]),
        slow("matmul", convolve, [(2, 32, 40, 40), (64, 32, 3, 3)]),
        slow("depthwise", lambda x, w: convolve(x, w, 32), [(2, 32, 40, 40), (32, 1, 3, 3)]),
        slow("attention", attention_slopes, [(1, 70, 2, 16)]),
        slow("scan", lambda x: x.cumsum(1), [(40, 3000)]),
        slow("sort", jnp.argsort, [(300, 100)]),
        slow("fft", jnp.fft.fft, [(300, 256)]),
        slow("map", jnp.linalg.det, [(3000, 5, 5)]),
        slow("scatter", lambda x: jnp.zeros(7).at[x.astype(int) + 3].add(x), [(300_000,)]),
    ],
)
def test_pieces_give_the_bits_of_the_whole(whole, cutting, kernel, function, shapes):
    assert_same_in_pieces(function, [numbers(*shape) for shape in shapes], kernel, whole, cutting)


def step(x):
    return (3 * x.T + 1).cumsum(1) % 17


def in_branches(x, n):
    return lax.cond(n > 2, step, lambda x: x.T - 1, x)


def in_while(x, n):
    return lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, step(s[1])), (0, x))[1]


def in_scan(x, n):
    return lax.fori_loop(0, 5, lambda i, x: in_branches(x, i + n), x)


def after_a_callback(x, n):
    n = lax.cond(n > 2, lambda n: vktrace.pure_callback(lambda n: n + 1, n, n), lambda n: n, n)
    return step(x + n)


@pytest.mark.parametrize("idle_groups", [0, 1 << 20], ids=["indirect", "tested"])
@pytest.mark.parametrize("function", [in_branches, in_while, slow(in_scan), slow(after_a_callback)])
def test_pieces_obey_gates(cutting, function, idle_groups):
    figures = {"largest_dispatch_load": 10 * cutting.target.model.largest_dispatch_load}
    with open_device(**figures, most_idle_groups_per_core=idle_groups) as device:
        compiled, x = vktrace.jit(function, device=device), numbers(301, 301, dtype=np.int32)
        gated = [d for d in compiled.lower(x, np.int32(0)).dispatches if d.first_group and d.gate]
        assert gated and all(d.tests_gate == bool(idle_groups) for d in gated)
        for n in map(np.int32, (0, 2, 3)):
            assert_array_equal(compiled(x, n), vktrace.jit(function, device=vktrace.devices()[-1])(x, n))


def test_an_update_in_place_reaches_each_element_once(cutting):
    x, add = numbers(100_003), vktrace.jit(lambda x: x + 1, donate_argnums=0, device=cutting)
    assert add.lower(x).dispatch_count > 1
    assert_array_equal(add(vktrace.device_put(x, cutting)), x + 1)


def test_no_submission_holds_more_than_the_budget(monkeypatch):
    budget, recorded, submitted = 2e7, defaultdict(int), []
    emit, submit = VulkanExecutable._emit, Stream.submit

    def note_dispatch(executable, commands, dispatch):
        recorded[commands.handle] += dispatch.flops
        emit(executable, commands, dispatch)

    def note_submission(stream, command_buffers, *arguments):
        submitted.append(sum(recorded[handle] for handle in command_buffers))
        return submit(stream, command_buffers, *arguments)

    monkeypatch.setattr(VulkanExecutable, "_emit", note_dispatch)
    monkeypatch.setattr(Stream, "submit", note_submission)
    x, shift = numbers(384, 384), np.roll(np.eye(384, dtype=np.float32), 1, 1)
    with open_device(submission_flops_per_core=budget, largest_dispatch_load=1) as device:
        shifted = vktrace.jit(lambda x, w: lax.fori_loop(0, 3, lambda _, x: x @ w, x), device=device)
        assert_array_equal(shifted(x, shift), np.roll(x, 3, 1))
    assert sum(submitted) == 3 * 2 * 384**3 and max(submitted) <= budget


def compiled(function, *types, **target):
    limits = {"max_invocations": 1024, "shared_bytes": 1 << 15, "max_allocation_bytes": 1 << 32}
    return compile_graph(trace_tree(function, types)[0].graph, Target(**limits, **target))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("nvidia", "cpu")])
def test_a_small_gpu_of_any_family_takes_a_huge_product_in_pieces(family):
    model, cores = FAMILIES[family], 4
    program = compiled(jnp.matmul, f32(8192, 8192), f32(8192, 8192), model=model, cores=cores)
    flops = [dispatch.flops for dispatch in program.dispatches]
    assert sum(flops) == 2 * 8192**3 and max(flops) <= model.submission_flops_per_core * cores
    assert len(program.kernels) == 1


def test_an_h100_takes_it_whole():
    assert compiled(jnp.matmul, f32(8192, 8192), f32(8192, 8192), model=H100, cores=132).dispatch_count == 1


@pytest.mark.parametrize(
    ("function", "types"),
    [
        (lambda x: jnp.tanh(jnp.sin(x[:, None] * x)).astype(jnp.int8), [f32(1 << 15)]),
        (lambda q: nn.dot_product_attention(q, q, q), [f32(1, 1 << 14, 8, 64)]),
        (attention_slopes, [f32(1, 1 << 13, 8, 64)]),
        (convolve, [f32(64, 256, 56, 56), f32(256, 256, 3, 3)]),
        (lambda x: nn.softmax(jnp.sin(x)), [f32(1 << 15, 1 << 14)]),
    ],
)
def test_large_work_of_other_kinds_stays_within_the_budget(function, types):
    target = {"model": replace(H100, largest_dispatch_load=1), "cores": 2}
    loads = [load_of(x, Target(**target)) for x in compiled(function, *types, **target).dispatches]
    assert max(loads) <= 1 < sum(loads)


def test_float64_counts_for_more():
    target = {"model": replace(H100, largest_dispatch_load=1), "float64": True}
    with vktrace.enable_x64():
        narrow, wide = (vktrace.ShapeDtypeStruct((2048, 2048), name) for name in ("float32", "float64"))
        assert compiled(jnp.matmul, narrow, narrow, **target).dispatch_count == 1
        assert compiled(jnp.matmul, wide, wide, **target).dispatch_count > 1


def test_a_gather_is_not_charged_for_its_whole_table():
    rows, model = vktrace.ShapeDtypeStruct((512,), "int32"), replace(H100, largest_dispatch_load=1)
    assert compiled(lambda x, i: x[i], f32(1 << 22, 128), rows, model=model, cores=1).dispatch_count == 1


PLACES = """
void main() {
    uvec3 at = gl_GlobalInvocationID, size = gl_NumWorkGroups * gl_WorkGroupSize;
    uint group = gl_WorkGroupID.x + 10u * gl_WorkGroupID.y + 100u * gl_WorkGroupID.z;
    out0[(at.z * size.y + at.y) * size.x + at.x] = int(group) + in0[0];
}
"""


def places(glsl=PLACES, flops=2e5):
    shape = vktrace.ShapeDtypeStruct((6, 10, 28), "int32")
    return vktrace.kernel(glsl, out_shape=shape, grid=(7, 5, 3), workgroup=(4, 2, 2), flops=flops)


@pytest.mark.parametrize("inputs", [1, 57, 58])
def test_a_users_kernel_sees_its_whole_grid(cutting, inputs):
    arguments = [np.full(1, 1000 + n, np.int32) for n in range(inputs)]
    gated = vktrace.jit(
        lambda flag, *xs: lax.cond(flag, places(), lambda *_: jnp.zeros((6, 10, 28), jnp.int32), *xs),
        device=cutting,
    )
    assert sum(x.kernel.name == "kernel" for x in gated.lower(True, *arguments).dispatches) > 5
    z, y, x = np.indices((6, 10, 28))
    assert_array_equal(gated(True, *arguments), 1000 + x // 4 + y // 2 * 10 + z // 2 * 100)
    assert not np.any(gated(False, *arguments))


def test_a_users_kernel_whose_workgroups_may_wait_stays_whole(cutting):
    waiting = places(PLACES.replace("in0[0]", "atomicAdd(out0[0], 0)"))
    program = vktrace.jit(waiting, device=cutting).lower(np.zeros(1, np.int32))
    assert program.dispatch_count == 1 and "may meet the watchdog" in program.remarks[0]


@pytest.mark.parametrize("flops", [-1, math.nan, math.inf, "many", None, True])
def test_a_kernels_flops_must_be_a_count(flops):
    with pytest.raises(ArgumentError, match="flops"):
        places(flops=flops)
