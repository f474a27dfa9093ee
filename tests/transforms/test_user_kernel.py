"""`vktrace.kernel`."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace import ShapeDtypeStruct as Type
from vktrace import jit, kernel, lax
from vktrace.runtime.devices import numpy_device
from vktrace.testing import MismatchError, assert_matches_numpy

REVERSED_SUM = """
// Text such as $x, ${preamble} and //preamble// stays as it is.
void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < out0_size) out0[i] = in0[out0_size - 1 - i] + in1[i % in1_size];
}
"""
X = np.arange(70, dtype=np.float32)


def reference(x, y):
    return x[::-1] + y


def reversed_sum(x, y, reference=reference):
    return kernel(REVERSED_SUM, out_shape=x, grid=2, reference=reference, name="reversed_sum")(x, y)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: reversed_sum(x * 2, x[::-1]) + 1,
        lambda x: reversed_sum(x, x),
        lambda x: reversed_sum(x.reshape(7, 10).T.ravel(), 3.0),
        lambda x: reversed_sum(jnp.asarray(X), X) + x,
        lambda x: lax.fori_loop(0, 3, lambda i, y: reversed_sum(y, x), x),
        lambda x: lax.cond(x[1] > 0, reversed_sum, jnp.add, x, x),
        lambda x: vktrace.vmap(reversed_sum, (None, 0))(x, x[:3]),
    ],
    ids=["fused around", "twice", "view and scalar", "constants", "loop", "branch", "vmap"],
)
def test_a_kernel_takes_its_place_in_a_graph(function):
    assert "reversed_sum" in [step.kernel.name for step in jit(function).lower(X).dispatches]
    assert_matches_numpy(function, X)


def test_an_eager_kernel_is_compiled_once(device):
    np.testing.assert_array_equal(reversed_sum(X, 1.0), X[::-1] + 1)
    before = device.counters.recordings
    np.testing.assert_array_equal(reversed_sum(X, 2.0), X[::-1] + 2)
    assert device.counters.recordings == before


def test_several_outputs_small_dtypes_shared_memory_and_a_grid_of_two_axes():
    glsl = """
    shared int seen[2];
    void main() {
        uint lane = gl_LocalInvocationID.y;
        uint i = (gl_WorkGroupID.y * in0_shape[1] + gl_WorkGroupID.x) * 2 + lane;
        seen[lane] = int(in0[i]);
        barrier();
        out0[i] = float16_t(float(seen[1 - lane]));
        out1[i] = uint8_t(uint(seen[lane] > 0));
    }"""
    x = np.arange(-6, 6, dtype=np.int8).reshape(2, 3, 2)
    shapes = {"a": Type(x.shape, jnp.float16), "b": Type(x.shape, bool)}
    results = kernel(glsl, out_shape=shapes, grid=(3, 2), workgroup=(1, 2))(x)
    np.testing.assert_array_equal(results["a"], x[..., ::-1].astype("f2"), strict=True)
    np.testing.assert_array_equal(results["b"], x > 0, strict=True)


def test_a_compile_error_quotes_the_users_line():
    glsl = "void main() {\n    out0[0] = 1.0;\n    out0[1] = misspelt;\n}"
    with pytest.raises(vktrace.VktraceError, match=r"(?s)Kernel mine .*line 3: out0\[1\] = misspelt;"):
        kernel(glsl, out_shape=X, grid=1, name="mine")()


@pytest.mark.parametrize("write", ["in1[0] = 1", "in1[in0[0]] *= 2", "in1[0]++", "atomicAdd(in1[0], 1)"])
def test_inputs_cannot_be_written(write):
    kernel(f"void main() {{ out0[in0[0]] = in1[0] == 1 || in1[0] >= 2; }} // {write}", out_shape=X, grid=1)
    with pytest.raises(vktrace.VktraceError, match="cannot write to `in1`"):
        kernel(f"void main() {{ {write}; }}", out_shape=X, grid=1)


def test_a_kernel_that_differs_from_its_reference_is_named():
    with pytest.raises(MismatchError, match="differs is kernel"):
        assert_matches_numpy(lambda x: reversed_sum(x + 1, x, np.add) * 2, X)


def test_the_nan_check_sees_through_a_kernel_with_no_reference():
    with vktrace.debug.check_nans(), pytest.raises(FloatingPointError, match=r"kernel\(f32\[70\]"):
        jit(lambda x: reversed_sum(x, -x, None))(X + np.inf)


def empty_kernel(**options):
    return kernel("void main() {}", **{"out_shape": X, "grid": 1, **options})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: vktrace.grad(lambda x: reversed_sum(x, x).sum())(X), "no derivative"),
        (lambda: vktrace.jvp(reversed_sum, (X, X), (X, X)), "no derivative"),
        (lambda: jit(empty_kernel(), device=numpy_device())(), "reference="),
        (lambda: jit(empty_kernel(reference=lambda: 1), device=numpy_device())(), "unlike its `out_shape`"),
        (lambda: empty_kernel(out_shape=(3, 4)), "ShapeDtypeStruct"),
        (lambda: empty_kernel(out_shape=X[:0])(), "empty"),
        (lambda: empty_kernel(grid=0), "positive integers"),
        (lambda: empty_kernel(grid=2.5), "positive integers"),
        (lambda: empty_kernel(grid=(1, 1 << 20))(), "device allows"),
        (lambda: empty_kernel(workgroup=(1024, 1024))(), "device allows"),
        (lambda: empty_kernel()(*[X] * 60), "at most 60"),
        (lambda: empty_kernel(out_shape=Type((1,), "i8"))(), "64-bit"),
    ],
)
def test_a_mistake_is_explained(mistake, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        mistake()
