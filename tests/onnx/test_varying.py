"""Dynamic axes, and lengths that data decides, share programs."""

import numpy as np
import pytest

import vktrace
from tests.onnx.building import assert_matches_onnxruntime, build, load
from vktrace.calls.recompiles import MAX_QUIET_COMPILES, RecompileWarning

DOUBLED = "(float[N] x) => (float[N] y) { y = Add(x, x) }"


def test_a_growing_cache_takes_a_few_programs(compiled_graphs, rng):
    model = load("""(float[2,1,8] x, float[2,N,8] past) => (float[2,1,8] y, float[2,M,8] present) {
        present = Concat<axis=1>(past, x)  keys = Transpose<perm=[0,2,1]>(present)
        scores = MatMul(x, keys)  weights = Softmax(scores)  y = MatMul(weights, present) }""")
    rows, past = rng.standard_normal((2, 40, 8), np.float32), np.zeros((2, 0, 8), np.float32)
    for length in range(1, 41):
        x, seen = rows[:, length - 1 : length], rows[:, :length]
        y, past = model(x, past)
        powers = np.exp(x @ seen.mT)
        np.testing.assert_allclose(y, powers / powers.sum(-1, keepdims=True) @ seen, atol=1e-5)
    np.testing.assert_array_equal(past, rows)
    assert len(compiled_graphs) <= 5


def test_arithmetic_on_shapes_follows_the_true_length(compiled_graphs, rng):
    model = build("""(float[N] x) => (float[M] y, int64 n)
        <int64 zero={0}, int64 one={1}, int64[1] start={-3}> {
        n = Size(x)  steps = Range(zero, n, one)  ramp = Cast<to=1>(steps)  count = Cast<to=1>(n)
        scaled = Div(ramp, count)  sum = Add(x, scaled)  end = Shape(x)  tail = Slice(sum, start, end)
        y = Concat<axis=0>(sum, tail) }""")
    assert_matches_onnxruntime(model, *({"x": rng.standard_normal(n, np.float32)} for n in range(5, 20)))
    assert len(compiled_graphs) == 2


def test_counts_that_data_decides_share_programs(compiled_graphs, rng):
    model = build("""(float[30] x) => (float[N] y, float total) <float zero={0}> {
        mask = Greater(x, zero)  places = NonZero(mask)  index = Transpose(places)  y = GatherND(x, index)
        total = ReduceMean<keepdims=0>(y) }""")
    calls = [{"x": rng.permutation(np.arange(30, dtype=np.float32) - cut)} for cut in range(3, 25)]
    assert_matches_onnxruntime(model, *calls)
    assert len(compiled_graphs) <= 4


def test_boxes_that_survive_share_programs(compiled_graphs, rng):
    model = build("""(float[1,20,4] boxes, float[1,1,20] scores) => (int64[N,3] kept)
        <int64[1] most={20}, float[1] overlap={0.5}, float[1] least={0}> {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least) }""")
    boxes = (np.arange(20, dtype=np.float32)[:, None] * 2 + np.float32([0, 0, 1, 1]))[None]
    scores = rng.permutation(20).astype(np.float32).reshape(1, 1, 20)
    assert_matches_onnxruntime(model, *({"boxes": boxes, "scores": scores - cut} for cut in range(2, 12)))
    assert len(compiled_graphs) == 3


def test_a_wrong_guess_at_a_count_is_put_right():
    model = build("""(float[4] x) => (float[N] high, float[M] low) <float zero={0}> {
        above = Greater(x, zero)  below = Not(above)
        high = Compress(x, above)  low = Compress(x, below) }""")
    rows = np.float32(
        [[1, 2, 3, 4], [5, 6, 7, 8], [1, -2, 3, 4], [-1, -2, -3, -4], [1, -2, -3, 4], [4, 3, 2, 1]]
    )
    assert_matches_onnxruntime(model, *({"x": row} for row in rows))


def test_a_guess_whose_shapes_do_not_fit_is_dropped():
    model = build("""(float[4] x) => (float[2] y) <float zero={0}, int64[1] two={2}> {
        above = Greater(x, zero)  high = Compress(x, above)  y = Reshape(high, two) }""")
    assert_matches_onnxruntime(model, {"x": np.float32([1, -2, 3, -4])}, {"x": np.float32([-1, -2, 3, 4])})


def test_padding_can_be_turned_off(compiled_graphs):
    model = vktrace.onnx.load(build(DOUBLED), varying_axes=False)
    for length in (3, 4, 5):
        model(np.ones(length, np.float32))
    assert [graph.output_types[0].shape for graph in compiled_graphs] == [(3,), (4,), (5,)]


def test_a_model_that_cannot_be_padded_warns():
    with vktrace.default_device(vktrace.devices("numpy")[0]):
        model = load("(float[1,N,2] x) => (float[1,N,2] y) { y = DFT<axis=1>(x) }", 17)
        with pytest.warns(RecompileWarning, match="The model has been compiled .* fourier"):
            for length in range(2, MAX_QUIET_COMPILES + 5):
                model(np.ones((1, length, 2), np.float32))
