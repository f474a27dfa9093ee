"""Spellings that exporters use, whose results hang on rounding, and files that are invalid."""

import itertools

import numpy as np
import pytest

import vktrace
from tests.onnx.building import assert_matches_onnxruntime, build, load, one_node
from vktrace.errors import FileFormatError


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_resize_picks_onnxruntimes_pixels(rounding):
    modes = ["asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
    for mode, (lengths, scales) in itertools.product(
        modes, [((12, 35), (1 / 3, 1.2)), ((30, 9), (0.6, 5 / 3)), ((4, 10), (1, 1.05))]
    ):
        x = np.arange(np.prod(lengths), dtype=np.float32).reshape(1, 1, *lengths)
        model, feed = one_node(
            "Resize", [x, None, np.float32([1, 1, *scales])], stored=[2], domain="", version=19,
            nearest_mode=rounding, coordinate_transformation_mode=mode,
        )  # fmt: skip
        with vktrace.default_device(vktrace.devices("numpy")[0]):
            assert_matches_onnxruntime(model, feed, tolerance=0)


NORMS = {
    "power": "s = Pow(x, two)  m = ReduceMean<axes = [-1]>(s)  e = Add(m, small)  r = Sqrt(e)  y = Div(x, r)",
    "product": "s = Mul(x, x)  m = ReduceMean<axes = [-1]>(s)  r = Sqrt(m)  i = Reciprocal(r)  y = Mul(i, x)",
    "centred": """c = ReduceMean<axes = [-1]>(x)  d = Sub(x, c)  s = Pow(d, two)
        m = ReduceMean<axes = [-1]>(s)  r = Sqrt(m)  y = Div(d, r)""",
    "sum": "m = ReduceSumSquare<axes = [-1]>(x)  e = Max(m, small)  r = Sqrt(e)  y = Div(x, r)",
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("declared", ["float16", "float"])
def test_a_norm_spelled_out_in_float16_survives_an_outlier(rng, norm, declared):
    dtype = np.float16 if declared == "float16" else np.float32
    text = f"({declared}[2,384] x) => ({declared}[2,384] z) {{ {NORMS[norm]} z = Mul(y, gain) }}"
    model = load(text, 17, two=dtype(2), small=dtype(1e-4), gain=np.ones(384, dtype)).astype(np.float16)
    x = rng.standard_normal((2, 384)).astype(np.float16)
    x[:, 0] = 8000
    exact = x.astype(float) - (norm == "centred") * x.astype(float).mean(-1, keepdims=True)
    exact /= np.sqrt((np.sum if norm == "sum" else np.mean)(exact**2, -1, keepdims=True))
    result = model(x)
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, exact, 2e-3, 1e-5)


def test_the_phase_of_a_bin_that_cancels_is_finite():
    text = """(float[3,20] x, float[20] w) => (float[3,1,11] y, float[3,1,11,2] s)
        <int64 hop = {5}, int64 n = {20}, int64 i0 = {0}, int64 i1 = {1}> {
        s = STFT(x, hop, w, n)  re = Gather<axis = 3>(s, i0)  im = Gather<axis = 3>(s, i1)
        q = Div(im, re)  y = Atan(q) }"""
    steps = np.array([-1, 1, 0, 0, 0, 0, 0, 0, 0, 1, -1, -1, -1, 0, 1, 1, -1, 1, 1, 0])
    frames = np.float32([-0.1065545529127121 + steps * 2.0**-27, np.full(20, 0.25), np.zeros(20)])
    window = np.hanning(21)[:20].astype(np.float32)
    phase, spectrum = map(np.asarray, load(text, 20)(frames, window))
    assert np.isfinite(phase[:2]).all()
    assert not spectrum[2].any()
    assert spectrum[0, 0, 0, 0] < 0 < spectrum[0, 0, 0, 1]  # The phase is +pi, as atan2 has it.
    np.testing.assert_allclose(
        spectrum[:, 0] @ [1, 1j], np.fft.rfft(frames * window.astype(float)), atol=5e-7
    )


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu(x)  y = Neg(x)", "'y' more than once"),
        ("x = Relu(w)  y = Neg(x)", "'x' more than once"),
        ("odd = Add(x, i)  y = Relu(odd)", "Add.*odd.*int64"),
        ("odd = MatMul(x, w)  y = Relu(odd)", "MatMul.*odd"),
        ("odd = Concat<axis = 5>(x, x)  y = Relu(odd)", "Concat.*odd"),
        ("odd = Transpose<perm = [0, 7]>(x)  y = Relu(odd)", "Transpose.*odd"),
        ("y = Cast<to = 7>(x)", "Cast.*y"),
        ('y = Pad<mode = "mirror">(x, i)', "Pad node 'y' has mode='mirror'"),
    ],
)
def test_an_invalid_file_fails_at_load_by_name(nodes, message):
    with pytest.raises(FileFormatError, match=message):
        load(f"(float[2,3] x, int64[3] i) => (float[2,3] y) {{ {nodes} }}", w=np.ones((4, 3), np.float32))


def test_stale_shapes_of_inner_values_are_no_fault():
    proto = build("(float[2] x) => (float[2] y) <float[7,7] a> { a = Relu(x)  y = Neg(a) }")
    assert vktrace.onnx.load(proto)(np.float32([1, -1])).tolist() == [-1, 0]


def test_an_axis_of_minus_one_is_dynamic():
    proto = build("(float[1] x) => (float[3] y) { y = Add(x, w) }", w=np.ones(3, np.float32))
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    assert vktrace.onnx.load(proto)(np.ones(3, np.float32)).tolist() == [2, 2, 2]
