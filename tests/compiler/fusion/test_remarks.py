"""Each declined optimisation says why, and where."""

from dataclasses import replace

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.targets import RICHEST
from tests.compiler.lowering import f32
from vktrace import lax
from vktrace.compiler.pipeline import compile_graph


def compiled(function, *args, target=RICHEST):
    return compile_graph(vktrace.make_graph(function)(*args), target)


def with_copy(function):
    """Its first result is stored, so that the second has a kernel to join."""
    return lambda x: (y := jnp.exp(x), function(y))


def scanned(step):
    return lambda x: lax.scan(lambda carry, _: (step(carry), None), x, length=20)[0]


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (lambda a, b: (a @ b).sum(1), [(32, 32), (32, 32)], "an epilogue cannot reduce"),
        (lambda a, b: (a @ b)[:4] + 1, [(32, 32), (32, 32)], "another number of elements"),
        (lambda x: x.cumsum() + 1, [(8,)], "takes no epilogue"),
        (with_copy(lambda y: y.T), [(32, 32)], "another invocation computes"),
        (lambda x: (x.sum(1), x.reshape(16, 64).sum(1)), [(32, 32)], "rows have another length"),
        (lambda x: x - x.sum(0), [(64, 64)], "folds across memory"),
        (lambda x: (x + 1).at[1].set(0.0) * 2, [(64,)], "updates in part"),
        (lambda x, y: jnp.tanh(jnp.sin(x))[:, None] * y, [(8,), (8, 8)], "read many times"),
        (lambda x: [x + n for n in range(400)], [(8,)], "kernel is full"),
        (lambda x, w: (y := x / x.sum(), y @ w), [(1, 64), (64, 64)], "must reach memory"),
        (scanned(lambda x: x[::-1] + 1), [(1 << 20,)], "its examples read each other"),
        (scanned(lambda x: jnp.tanh(x @ x)), [(1024, 1024)], "longer than its dispatches"),
    ],
)
def test_a_refusal_names_its_reason_and_the_users_line(function, shapes, reason):
    remarks = compiled(function, *(f32(*shape) for shape in shapes)).remarks
    assert any(reason in remark and "test_remarks.py:" in remark for remark in remarks), remarks


def test_what_fuses_whole_leaves_no_remark():
    assert not compiled(lambda x, w, b: jnp.maximum(x @ w + b, 0), f32(8, 8), f32(8, 8), f32(8)).remarks


def test_a_template_that_declines_says_so_for_each_use_of_its_kernel():
    def twice(x, w):
        first = x[:, ::2] @ w
        return first, (x + 1)[:, ::2] @ w

    x, w = (vktrace.ShapeDtypeStruct(shape, np.float16) for shape in [(4096, 512), (256, 64)])
    program = compiled(twice, x, w, target=replace(RICHEST, preferred_matmul="nv2"))
    assert "matmul_nv2" not in {dispatch.kernel.name for dispatch in program.dispatches}
    assert sum("does not use matmul_nv2" in remark for remark in program.remarks) == 2
