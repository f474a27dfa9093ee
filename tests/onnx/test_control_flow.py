"""Branches, loops and functions."""

import numpy as np
import pytest

import vktrace
from tests.onnx.building import assert_matches_onnxruntime, build, load, primitives
from vktrace.core.errors import FileFormatError

X = np.array([1, 2, 3], np.float32)


def test_a_branch_on_data_runs_on_the_device():
    proto = build(
        """(float[3] x, bool[1] up) => (float[3] y) {
            y = If(up) <then_branch = a () => (float[3] r) { r = Mul(x, w) },
                        else_branch = b () => (float[3] r) { r = Neg(x) }>
        }""",
        w=X,
    )
    model = assert_matches_onnxruntime(proto, *({"x": X, "up": np.array([up])} for up in (True, False)))
    assert "cond" in primitives(model, {"x": X, "up": [True]})
    np.testing.assert_array_equal(vktrace.grad(lambda m: m(X, [True]).sum())(model).weights["w"], X)


def test_branches_of_different_shapes_are_chosen_while_tracing():
    proto = build(
        """(float[3] x, bool twice) => (float[n] y) {
            y = If(twice) <then_branch = a () => (float[6] r) { r = Concat<axis = 0>(x, x) },
                           else_branch = b () => (float[3] r) { r = Neg(x) }>
        }"""
    )
    assert_matches_onnxruntime(proto, *({"x": X, "twice": np.array(twice)} for twice in (True, False)))


def test_a_counted_loop_is_a_scan_with_a_gradient():
    proto = build(
        """(float[3] x) => (float[3] y, float[n, 3] history) {
            y, history = Loop(count, yes, x) <body = step (int64 i, bool go, float[3] v)
                    => (bool on, float[3] next, float[3] seen) {
                on = Identity(go)
                next = Mul(v, x)
                number = Cast<to = 1>(i)
                seen = Add(v, number)
            }>
        }""",
        count=np.array(4),
        yes=np.array(True),
    )
    model = assert_matches_onnxruntime(proto, {"x": X})
    assert {"scan", "while"} & set(primitives(model, {"x": X})) == {"scan"}
    np.testing.assert_allclose(vktrace.jit(vktrace.grad(lambda x: model(x)[0].sum()))(X), 5 * X**4)


@pytest.mark.parametrize("collects", [False, True])
def test_a_loop_ends_at_its_condition_or_its_count(collects):
    outer, inner = (", float[n] history", ", float seen") if collects else ("", "")
    proto = build(
        f"""(float x, int64 count, bool start) => (float y{outer}) {{
            y{", history" * collects} = Loop(count, start, x) <body = step (int64 i, bool go, float v)
                    => (bool on, float next{inner}) {{
                next = Add(v, v)
                on = Less(next, bound)
                seen = Neg(v)
            }}>
        }}""",
        bound=np.array(100, np.float32),
    )
    cases = [(2**63 - 1, True), (3, True), (0, True), (5, False)]
    calls = [{"x": np.float32(1), "count": n, "start": go} for n, go in cases]
    model = assert_matches_onnxruntime(proto, *({k: np.array(v) for k, v in call.items()} for call in calls))
    assert ("scan" if collects else "while") in primitives(model, calls[0])


def test_a_loop_whose_state_grows_is_unrolled():
    proto = build(
        """(float[3] x) => (float[n] y) {
            y = Loop("", yes, x) <body = step (int64 i, bool go, float[m] v) => (bool on, float[k] next) {
                next = Concat<axis = 0>(v, x)
                total = ReduceSum<keepdims = 0>(next)
                on = Less(total, bound)
            }>
        }""",
        yes=np.array(True),
        bound=np.array(15, np.float32),
    )
    assert_matches_onnxruntime(proto, {"x": X}, {"x": 2 * X})


def test_scan_follows_its_axes_and_directions(rng):
    proto = build(
        """(float[3] start, float[3, 5] x) => (float[3] total, float[3, 5] y) {
            total, y = Scan<num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
                            scan_output_axes = [1], scan_output_directions = [1],
                            body = step (float[3] sum, float[3] item) => (float[3] next, float[3] seen) {
                next = Add(sum, item)
                seen = Mul(sum, item)
            }>(start, x)
        }"""
    )
    assert_matches_onnxruntime(proto, {"start": X, "x": rng.standard_normal((3, 5), np.float32)})


_FUNCTION = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'


def test_functions_nest_and_pass_on_attributes_and_missing_inputs():
    proto = build(
        f"""(float[3] x) => (float[3] y, float[3] z) {{
            y = local.Outer<slope = 0.25>(x)
            z = local.Inner(x, top)
        }}
        {_FUNCTION} Outer <slope> (x) => (y) {{ y = local.Inner<alpha: float = @slope>(x) }}
        {_FUNCTION} Inner <alpha: float = 0.5> (x, top) => (y) {{
            leaked = LeakyRelu<alpha: float = @alpha>(x)
            y = Clip(leaked, "", top)
        }}""",
        top=np.array(1, np.float32),
    )
    y, z = vktrace.onnx.load(proto)(np.array([-4, 0, 4], np.float32))
    assert (y.tolist(), z.tolist()) == ([-1, 0, 4], [-2, 0, 1])


def test_a_function_that_calls_itself_is_refused():
    call = "{ y = local.Again(x) }"
    with pytest.raises(FileFormatError, match="Again calls itself"):
        load(f"(float x) => (float y) {call} {_FUNCTION} Again (x) => (y) {call}")
