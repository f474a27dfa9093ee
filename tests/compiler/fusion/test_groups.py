"""How many kernels a function takes."""

import os
import subprocess
import sys

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.lowering import LAYERS, f32, lower, predict
from vktrace import lax, nn
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.target import Target
from vktrace.testing import assert_matches_numpy


def layer_norm(x, scale):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale


ONE_KERNEL = {
    "elementwise chain": (lambda x: nn.gelu(x * 2 + 1), [(33, 65)]),
    "views": (lambda x, y: jnp.pad(x.T[::-2], 1).reshape(-1)[:20] + jnp.concatenate([y, y]), [(6, 8), (10,)]),
    "siblings": (lambda x: (x + 1, jnp.exp(x)), [(33, 65)]),
    "around a reduction": (lambda x, y: jnp.sqrt(((x - y) ** 2).sum(1)), [(33, 65), (65,)]),
    "matmul epilogue": (lambda x, w, b: nn.relu(x @ w.T + b).T, [(5, 17), (65, 17), (65,)]),
    "softmax": (nn.softmax, [(33, 1000)]),
    "layer norm": (layer_norm, [(33, 1024), (1024,)]),
    "argmax": (lambda x: x.argmax(1), [(33, 65)]),
    "gather": (lambda x: x[x[0, :3].astype(int)] * 2, [(9, 8)]),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_is_one_kernel_with_no_scratch(name, rng):
    function, shapes = ONE_KERNEL[name]
    args = [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]
    program = lower(function, *args)
    assert (program.dispatch_count, program.barrier_count, program.scratch_bytes) == (1, 0, 0)
    assert_matches_numpy(function, *args)


@pytest.mark.parametrize("function", [nn.softmax, lambda x: layer_norm(x, 2)])
def test_a_row_is_read_as_often_as_by_a_plain_sum(function):
    def loads(f):
        (source,) = lower(f, f32(512, 1024)).kernels
        return source.count("ReadQuad(buffer")

    assert loads(function) == loads(lambda x: x.sum(1)) > 0


@pytest.mark.parametrize("batch", [1, 128, 10_000])
def test_predict_is_three_dispatches(batch):
    program = lower(predict, LAYERS, f32(batch, 784))
    assert (program.dispatch_count, program.barrier_count) == (3, 2)


@pytest.mark.parametrize(("shape", "axis"), [((1 << 22,), 0), ((1 << 20, 4), 0), ((2, 1 << 21), 1)])
def test_a_reduction_with_few_outputs_splits_across_workgroups(shape, axis):
    first, *rest = lower(lambda x: x.sum(axis), f32(*shape)).dispatches
    assert first.groups[0] >= 8 and rest


def test_identical_kernels_compile_once():
    program = lower(lambda x, ws: [x := jnp.tanh(x @ w) for w in ws], f32(4, 32), [f32(32, 32)] * 6)
    assert (program.dispatch_count, len(program.kernels)) == (6, 1)


def test_a_declined_optimisation_says_why():
    (remark,) = lower(lambda x: x.at[1].set(0), f32(9)).remarks
    assert "belongs to the caller" in remark


def test_a_loops_text_does_not_grow_with_its_length():
    def count(length, width):
        return lower(
            lambda xs: lax.scan(lambda c, x: (c + x, c), xs[0], xs), f32(length, width)
        ).dispatch_count

    assert count(10, 5000) == count(10_000, 5000)
    # A small loop runs thousands of steps in each dispatch, and the rest in one more.
    assert count(10, 4) <= count(100_000, 4) == count(10_000_000 - 4096, 4)


def test_a_program_draws_its_fused_groups_and_barriers():
    program = lower(lambda x, w: (nn.softmax(jnp.tanh(x @ w)), -w), f32(4, 32), f32(32, 32))
    drawing = program.to_mermaid()
    assert "matmul, tanh" in drawing and "exp" in drawing
    assert drawing.count('(["barrier"])') == program.barrier_count == 1
    assert "step0 -> step2;" in program.to_dot() and "step1 -> step2;" in program.to_dot()
    assert drawing in program._repr_markdown_()


def test_compiling_twice_gives_the_same_text_even_in_another_process():
    script = """
import hashlib
from tests.compiler.fuzzing.cases import build_case, compile_case
from tests.compiler.fuzzing.targets import RICHEST
for seed in range(25):
    program = compile_case(build_case(seed, RICHEST))
    print(seed, hashlib.sha256(f"{program}{program.kernels}".encode()).hexdigest())
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second and len(first.splitlines()) == 25


def test_a_device_without_int64_says_so():
    graph = vktrace.make_graph(lambda x: x.astype(jnp.int64) + 1)(1)
    with pytest.raises(NotImplementedError, match="no 64-bit integers"):
        compile_graph(graph, Target())


def test_the_sines_of_a_rotary_embedding_are_computed_once_and_a_mask_is_not_stored():
    def rotated(x):
        angles = jnp.arange(256)[:, None] / 10000 ** (jnp.arange(32) / 32)
        return x * jnp.sin(angles)

    table, product = lower(rotated, f32(16, 256, 32)).dispatches
    assert "sin" in table.operations and "sin" not in product.operations
    assert lower(jnp.tril, f32(16, 256, 32)).dispatch_count == 1
