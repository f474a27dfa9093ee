"""float64 and complex numbers in every template and pass. No float64 may pass through float32 on its way.

WIDE_GRAPHS sets how many random graphs to try in float64. Above 100, all of their directed programs are tried
too, and each of `wide_programs.py` runs in each dtype.
"""

import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing import rare
from tests.compiler.fuzzing.cases import build_case, rare_case
from tests.compiler.fuzzing.doubled import can_double, check_doubled, single_precision_in
from tests.compiler.fuzzing.reach import COMPLEX_PASSES, Unreached
from tests.compiler.fuzzing.targets import RICHEST
from tests.compiler.wide_programs import PROGRAMS
from vktrace import lax, nn
from vktrace.compiler.passes.algorithms import with_algorithms
from vktrace.compiler.passes.complex import complex_as_pairs, functions
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.sizes import MAX_ITERATIONS
from vktrace.core import dtypes, reference
from vktrace.core.options import overridden
from vktrace.core.primitive import Primitive
from vktrace.errors import UnsupportedError
from vktrace.ops import elementwise as ew
from vktrace.ops.ordering import after
from vktrace.runtime.vulkan.report import describe

COUNT = int(os.environ.get("WIDE_GRAPHS", "2"))
IS_THOROUGH = COUNT > 100
# complex128 is made of the operations of float64, so it serves for both.
_AS_COMPLEX = ("maps", "reductions", "pairs", "small_work", "scans", "scatters", "loops", "host_calls")
RUNS = [*((subject, "complex128") for subject in _AS_COMPLEX), ("products", "float64"), ("sorts", "float64")]
if IS_THOROUGH:
    RUNS = [(subject, dtype) for subject in PROGRAMS for dtype in ("float64", "complex128", "complex64")]


@pytest.fixture
def x64():
    with overridden("jax_enable_x64", True):
        yield


def as_if_large(target):
    return replace(target, model=replace(target.model, fewest_pairs=256, most_thin_flops=1 << 18))


def drawn(rng, shape, dtype):
    x = rng.normal(size=(*shape, 2)).view(np.complex128)[..., 0]
    return (x if np.dtype(dtype).kind == "c" else x.real).astype(dtype)


def graph_of(subject, dtype):
    shapes, function, _ = PROGRAMS[subject]
    return vktrace.make_graph(function)(*(vktrace.ShapeDtypeStruct(shape, dtype) for shape in shapes))


def assert_close(results, expected):
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        assert got.dtype == wanted.dtype
        tolerance = 1e-13 if got.dtype in (np.float64, np.complex128) else 2e-5 * (got.dtype.kind in "fc")
        slack = tolerance * abs(wanted * 1).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=slack, err_msg=f"result {number}")


@pytest.mark.parametrize(("subject", "dtype"), RUNS)
def test_programs_match_the_reference(device, rng, x64, subject, dtype):
    graph = graph_of(subject, dtype)
    arguments = [drawn(rng, x.shape, dtype) for x in graph.input_types]
    with mock.patch.object(device, "_target", as_if_large(device.target)):
        results = vktrace.jit(graph.apply)(arguments)
    assert_close(results, reference.evaluate(graph, arguments))


@pytest.mark.parametrize("subject", PROGRAMS)
def test_no_kernel_of_float64_names_float32_even_with_tensor_cores(x64, subject):
    program = compile_graph(graph_of(subject, "float64"), as_if_large(RICHEST))
    assert PROGRAMS[subject][2] in {dispatch.kernel.name for dispatch in program.dispatches}
    assert not single_precision_in(program)


def test_a_detour_through_float32_would_be_seen(x64):
    assert single_precision_in(vktrace.jit(lambda x: x.astype("float32").astype(x.dtype)).lower(np.ones(3)))


def test_random_graphs_in_float64(device):
    cases = [(build_case, seed) for seed in range(COUNT)]
    cases += [(rare_case, number) for number in range(len(rare.PROGRAMS) * IS_THOROUGH)]
    for make, seed in cases:
        print(make.__name__, seed)
        if can_double(case := make(seed, device.target)):
            check_doubled(case, device)


def test_attention_in_float64_keeps_every_digit(rng, x64):
    q, k, v, bias = rng.normal(size=(4, 1, 8, 8, 8))
    powers = np.exp(np.einsum("btnh,bsnh->bnts", q, k) / 8**0.5 + bias) * np.tri(8)
    expected = np.einsum("bnts,bsnh->btnh", powers / powers.sum(-1, keepdims=True), v)
    assert_close([nn.dot_product_attention(q, k, v, bias, is_causal=True)], [expected])


def test_a_loop_that_is_interrupted_keeps_its_wide_carry(x64):
    def step(state):
        count, x, z = state
        return count + 1, x + 2.0**-50, z + (1 - 2j) * 2.0**-50

    count = 2 * MAX_ITERATIONS + 1
    run = vktrace.jit(lambda x, z: lax.while_loop(lambda state: state[0] < count, step, (0, x, z))[1:])
    assert [x.item() for x in run(1.0, 1 + 1j)] == [
        1 + count * 2.0**-50,
        1 + 1j + (1 - 2j) * count * 2.0**-50,
    ]


@pytest.mark.parametrize("dtype", ["float64", "complex64", "complex128"])
def test_eager_calls_scalars_and_donation(rng, x64, dtype):
    host, scalar = drawn(rng, (9, 9), dtype), drawn(rng, (), dtype).item()
    x = jnp.asarray(host)
    assert_close([x * scalar, x[2, 3]], [host * scalar, host[2, 3]])
    # A product of complex numbers reads both parts before it may overwrite either.
    result = vktrace.jit(lambda x, y: (x * x).at[1].set(y), donate_argnums=0)(x, scalar)
    assert_close([result], [np.where(np.arange(9)[:, None] == 1, scalar, host * host)])
    assert x.is_deleted()


def test_tuning_compares_wide_results(device, rng, x64, monkeypatch):
    monkeypatch.setattr("vktrace.runtime.vulkan.tuning.MAX_CANDIDATES", 2)
    x, own = drawn(rng, (40, 160), "float64") * 1e30, device.sibling(as_if_large(device.target))
    assert_close([vktrace.jit(lambda x: x @ x.T * 1j, device=own, tune=True)(x)], [x @ x.T * 1j])
    own.close()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T,
        lambda x: (x @ x).real.astype("float32"),
        lambda x: x > 0,
        lambda x: x.astype("complex64"),
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_device_without_float64_refuses(x64, function, dtype):
    graph = vktrace.make_graph(function)(np.ones((3, 3), dtype))
    with pytest.raises(
        UnsupportedError, match=r"(?s)has no float64 \(Vulkan's shaderFloat64\).*jax_enable_x64"
    ):
        compile_graph(graph, replace(RICHEST, float64=False))


def test_info_says_whether_a_device_has_float64(device):
    def said(target):
        bare = replace(device.capabilities, offered=frozenset(), usable=frozenset())
        return describe(device.adapter, bare, target, device.settings)["float64"]

    assert said(RICHEST) == "yes"
    assert said(replace(RICHEST, float64=False)) == "no: the device or its driver lacks this"


def test_complex64_needs_no_float64():
    graph = vktrace.make_graph(lambda z: jnp.tanh(z @ z) / abs(z))(np.ones((3, 3), np.complex64))
    assert compile_graph(graph, replace(RICHEST, float64=False)).dispatch_count


def _every_function(z):
    results = [ew.convert(z, dtypes.BOOL), ew.convert(z, dtypes.FLOAT32), after(z, z), jnp.linalg.cholesky(z)]
    results.append(lax.cond(z[0, 0] == 0, lambda x: abs(x * 1j), lambda x: x, abs(z)))
    for primitive in functions.RULES.keys() - {ew.convert_p}:
        results.append(primitive(*[z] * (2 if primitive.name in _BINARY else 1)))
    return results


_BINARY = [
    "multiply",
    "divide",
    "equal",
    "not_equal",
    "less",
    "less_equal",
    "maximum",
    "minimum",
    "power",
    "arctan2",
]
_WITHOUT_A_RULE = Primitive("without_a_complex_rule", infer=lambda z: z)


def test_programs_reach_every_statement_of_the_complex_pass():
    z, unreached = np.ones((2, 2), np.complex64), Unreached(COMPLEX_PASSES)
    graphs = [graph_of(subject, "complex64") for subject in PROGRAMS if subject != "attention"]
    graphs += [with_algorithms(vktrace.make_graph(_every_function)(z), RICHEST), graph_of("maps", "float32")]
    graphs.append(with_algorithms(vktrace.make_graph(jnp.linalg.inv)(z[None][:0]), RICHEST))
    with unreached.watching():
        for graph in graphs:
            complex_as_pairs(graph)
        with pytest.raises(UnsupportedError, match="no rule for complex numbers"):
            complex_as_pairs(vktrace.make_graph(lambda z: _WITHOUT_A_RULE(z))(z))
    assert not unreached, f"No program reached:\n{unreached}"
