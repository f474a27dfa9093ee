"""An imported model is an ordinary function, and a pytree of its weights."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest

import vktrace
from tests.onnx.building import assert_matches_onnxruntime, build, load, primitives, second_opinion
from vktrace import numpy as jnp
from vktrace.core.errors import ArgumentError, ConcretizationError, DTypeError, IndexingError, ShapeError


@pytest.fixture
def network(rng):
    def normal(*shape):
        return rng.standard_normal(shape, np.float32) / 4

    return build(
        """(float[batch, 2, 6, 6] x) => (float[batch, 3] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, filters, bias)
            b = BatchNormalization(a, scale, shift, mean, variance)
            c = Relu(b)
            d = Conv<pads = [1, 0, 1, 0]>(c, more_filters)
            e = Add(d, c)
            f = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(e)
            g = Reshape(f, rows)
            h = Gemm<transB = 1>(g, dense)
            y = Mul(h, half)
        }""",
        filters=normal(4, 2, 3, 3),
        more_filters=normal(4, 4, 3, 1),
        dense=normal(3, 36),
        variance=normal(4) ** 2 + 1,
        rows=np.array([0, -1]),
        half=np.array(0.5, np.float32),
        **{name: normal(4) for name in ("bias", "scale", "shift", "mean")},
    )


@pytest.fixture
def images(rng):
    return rng.standard_normal((2, 2, 6, 6), np.float32)


def test_a_model_runs_at_any_batch_size_and_under_jit_and_vmap(network, images):
    model = assert_matches_onnxruntime(network, {"x": images}, {"x": images[:1]})
    (expected,) = second_opinion(network, {"x": images})
    np.testing.assert_allclose(vktrace.jit(model)(images), expected, atol=1e-5)
    np.testing.assert_allclose(vktrace.jit(lambda m, x: m(x=x))(model, images), expected, atol=1e-5)
    np.testing.assert_allclose(vktrace.jit(vktrace.vmap(model))(images[:, None])[:, 0], expected, atol=1e-5)


def test_the_weights_are_the_trainable_floats_as_the_file_has_them(network):
    model = vktrace.onnx.load(network)
    assert set(model.weights) == {"filters", "more_filters", "dense", "bias", "scale", "shift"}
    assert len(vktrace.tree.leaves(model)) == 6
    assert vktrace.tree.structure(copy.deepcopy(model)) == vktrace.tree.structure(model)
    stored = network.graph.initializer[0]
    assert np.asarray(model.weights[stored.name]).tobytes() == stored.raw_data
    with pytest.raises(ShapeError, match=r"'bias' has the shape \(4,\), not \(5,\)"):
        model.with_weights({"bias": np.zeros(5)})
    with pytest.raises(ArgumentError, match="no weight named 'mean'"):
        model.with_weights({"mean": np.zeros(4)})


def test_gradients_agree_with_differences_and_train_the_model(network, images):
    model = vktrace.onnx.load(network)
    loss = vktrace.jit(lambda model: jnp.square(model(images)).sum())
    gradients = vktrace.jit(vktrace.grad(loss))(model)
    filters, direction = (np.asarray(tree.weights["filters"]) for tree in (model, gradients))
    ahead, behind = (loss(model.with_weights({"filters": filters + h * direction})) for h in (1e-3, -1e-3))
    slope = np.vdot(direction, direction)
    np.testing.assert_allclose(slope, (float(ahead) - float(behind)) / 2e-3, rtol=2e-2)
    assert loss(vktrace.tree.map(lambda w, g: np.asarray(w) - 0.01 * np.asarray(g), model, gradients)) < loss(
        model
    )


def test_no_kernel_is_spent_on_the_layout_of_images_or_filters(network, images):
    model = vktrace.onnx.load(network)
    function, arguments = model.specialize({"x": images})

    def channels_last(x, w, statistics):
        def conv(x, filters):
            return vktrace.lax.conv_general_dilated(
                x, filters, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )

        x = conv(x.transpose(0, 2, 3, 1), w["filters"]) + w["bias"]
        x = vktrace.nn.relu((x - statistics) * (w["scale"] * statistics) + w["shift"])
        x = conv(x, w["more_filters"]) + x
        x = vktrace.lax.reduce_window(x, -np.inf, vktrace.lax.max, (1, 2, 2, 1), (1, 2, 2, 1))
        return x.transpose(0, 3, 1, 2).reshape(2, -1) @ w["dense"].T * 0.5

    weights = dict(zip(model.weights, vktrace.tree.leaves(model), strict=True))
    by_hand = vktrace.jit(channels_last).lower(images, weights, weights["bias"])
    assert function.lower(*arguments).dispatch_count <= by_hand.dispatch_count
    assert weights["filters"].shape == (3, 3, 2, 4)


def test_a_float16_model_keeps_constants_that_float16_cannot_hold(rng):
    proto = build(
        """(float[2, 8] x, int64[2, 8] mask) => (float[2, 8] y) {
            kept = Cast<to = 1>(mask)
            hidden = Sub(one, kept)
            penalty = Mul(hidden, lowest)
            scores = MatMul(x, w)
            masked = Add(scores, penalty)
            shares = Softmax(masked)
            y = MatMul(shares, w)
        }""",
        w=rng.standard_normal((8, 8), np.float32),
        one=np.array(1, np.float32),
        lowest=np.array(np.finfo(np.float32).min),
    )
    inputs = {"x": rng.standard_normal((2, 8), np.float32), "mask": np.tri(2, 8, 3, dtype=np.int64)}
    model = vktrace.onnx.load(proto).astype(jnp.float16)
    for x in (inputs["x"], inputs["x"].astype(np.float16)):
        result = model(x, inputs["mask"])
        assert result.dtype == np.float16
        np.testing.assert_allclose(result, second_opinion(proto, inputs)[0], atol=2e-2)
    graph = vktrace.make_graph(model)(*inputs.values())
    assert {node.inputs[0].type.dtype.name for node in graph.nodes if node.primitive.name == "matmul"} == {
        "float16"
    }


def test_shape_arithmetic_folds_in_int64_and_leaves_nothing_to_run():
    model = load(
        """(float[a, b] x) => (float[n] y) {
            shape = Shape(x)
            huge = Mul(shape, scale)
            back = Div(huge, scale)
            size = ReduceProd(back)
            y = Reshape(x, size)
        }""",
        scale=np.array(2**40),
    )
    assert primitives(model, {"x": np.ones((3, 5), np.float32)}) == ["reshape"]


def test_int64_values_survive_beyond_32_bits():
    proto = build("(int64[2] x) => (int64[2] y) { y = Mul(x, x) }")
    model = assert_matches_onnxruntime(proto, {"x": np.array([3, 2**30])}, {"x": np.array([1, -(2**31) - 5])})
    assert model(np.array([3, 2**30 + 1])).tolist() == [9, (2**30 + 1) ** 2]


def test_an_input_that_decides_a_shape_is_static():
    model = load("(float[6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")
    x = np.arange(6, dtype=np.float32)
    assert model.static_inputs == ("shape",)
    assert [model(x, shape).shape for shape in ([2, 3], [3, 2], jnp.array([6, 1]))] == [
        (2, 3),
        (3, 2),
        (6, 1),
    ]
    assert vktrace.jit(lambda x: model(x, [1, 6]))(x).shape == (1, 6)
    with pytest.raises(ConcretizationError, match="The input 'shape' decides a shape or an axis"):
        vktrace.jit(model)(x, np.array([2, 3]))


def test_data_that_decides_a_shape_is_computed_first_and_programs_are_shared_by_length():
    proto = build(
        """(float[2, 3] x) => (float[n] y) {
            positive = Greater(x, zero)
            places = NonZero(positive)
            rows = Transpose(places)
            y = GatherND(x, rows)
        }""",
        zero=np.array(0, np.float32),
    )
    x = np.array([[1, -2, 3], [-4, -5, 6]], np.float32)
    model = assert_matches_onnxruntime(proto, {"x": x}, {"x": -abs(x)})
    assert model.specialize({"x": x})[1][2:] == model.specialize({"x": -x})[1][2:]
    np.testing.assert_array_equal(vktrace.grad(lambda x: model(x).sum())(x), x > 0)
    with pytest.raises(ConcretizationError, match="In the NonZero node 'places', data decides a shape"):
        vktrace.jit(model)(x)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((), {"z": 1}, ArgumentError, "no input named 'z'"),
        ((np.ones((1, 2), np.float32),), {}, ArgumentError, "Nothing was given for 'ids'"),
        ((1, 2, 3), {}, ArgumentError, "3 inputs were given"),
        ((1, 2), {"x": 1}, ArgumentError, "'x' was given twice"),
        ((np.ones((1, 3), np.float32), [0]), {}, ShapeError, r"'x' has the shape \[1, 3\]"),
        ((np.ones(2, np.float32), [0]), {}, ShapeError, r"'x' has the shape \[2\]"),
        ((np.ones((1, 2), np.int32), [0]), {}, DTypeError, "'x' has the dtype int32"),
        ((np.ones((1, 2), np.float32), [0.5]), {}, DTypeError, "'ids' has the dtype float64"),
        ((np.ones((1, 2), np.float32), [2**40]), {}, DTypeError, "'ids' has the dtype int64"),
        (("text", [0]), {}, DTypeError, "'x' has the dtype <U4"),
    ],
)
def test_wrong_inputs_get_the_list_of_what_is_expected(args, kwargs, error, message):
    model = load("(float[batch, 2] x, int32[?] ids) => (float[?, 2] y) { y = Gather(x, ids) }")
    with pytest.raises(error, match=message) as caught:
        model(*args, **kwargs)
    assert caught.value.args[0].endswith("The model expects:\n  x: float32[batch, 2]\n  ids: int32[?]")


def test_a_node_that_cannot_take_its_inputs_is_named():
    model = load("(float[a] x, float[b] z) => (float[a] y) { y = Add(x, z) }")
    with pytest.raises(ShapeError, match=r"In the Add node 'y': .*f32\[2\].*f32\[3\]"):
        model(np.ones(2), np.ones(3))


def test_an_index_out_of_range_raises_if_known_and_otherwise_reads_nan():
    text = "(float[n] x, int64[2] ids) => (float[2] y) { y = Gather(x, %s) }"
    np.testing.assert_array_equal(load(text % "ids")(np.arange(3.0), [-1, 3]), [2, np.nan])
    with pytest.raises(IndexingError, match="The index 3 is out of range for an axis of 3"):
        load(text % "fixed", fixed=np.array([-1, 3]))(np.arange(3.0), [0, 0])


def test_random_operators_need_a_key_and_each_draws_its_own_numbers():
    model = load(
        """(float[4096] x) => (float[4096] a, float[4096] b, float[4096] c, float[4096] d, int32[1, 4096] e) {
            a = RandomNormalLike<mean = 2.0, scale = 3.0>(x)
            b = RandomUniform<shape = [4096], low = 1.0, high = 3.0>()
            c = Bernoulli(x)
            d = Dropout(x, ratio, training)
            e = Multinomial<sample_size = 4096>(logits)
        }""",
        ratio=np.array(0.75, np.float32),
        training=np.array(True),
        logits=np.log(np.array([[1, 3]], np.float32)),
    )
    inputs = {"x": np.full(4096, 0.25, np.float32)}
    with pytest.raises(vktrace.VktraceError, match="takes a key"):
        model.run(inputs)
    first, again, other = (
        vktrace.device_get(model.run(inputs, key=vktrace.random.key(n))) for n in (0, 0, 1)
    )
    moments = [first["a"].mean(), first["a"].std(), *(first[name].mean() for name in "bcde")]
    np.testing.assert_allclose(moments, [2, 3, 2, 0.25, 0.25, 0.75], rtol=0.1)
    assert (first["a"] == again["a"]).all() and (first["a"] != other["a"]).any()
    assert (first["c"] != first["d"]).any()


def test_float64_is_computed_as_float32_with_a_warning_and_never_overflows_on_the_way_in():
    with pytest.warns(UserWarning, match="float64"):
        prepared = vktrace.onnx.backend.prepare(build("(double[1] x) => (double[1] y) { y = Neg(x) }"))
    np.testing.assert_array_equal(prepared.run(np.array([0.5]))["y"], np.array([-0.5]), strict=True)
    with pytest.raises(DTypeError, match=r"1e\+300"):
        prepared.run(np.array([1e300]))


def test_a_model_keeps_its_own_dtypes_while_64_bit_types_are_on():
    model = load("(float[3] x) => (float y) { i = ArgMax<keepdims = 0>(x)  f = Cast<to = 1>(i)  y = Exp(f) }")
    with vktrace.enable_x64():
        np.testing.assert_allclose(model(np.array([1.0, 0.0, 3.0])), np.exp(np.float32(2)), 1e-6, strict=True)
        with pytest.raises(DTypeError, match="at most 32 bits"):
            model.astype(np.float64)
    with pytest.raises(vktrace.errors.UnsupportedError, match="complex64"):
        load("(complex64[1] x) => (complex64[1] y) { y = Identity(x) }")


def test_a_long_dft_is_a_fourier_transform(rng):
    model = load("(float[1, 5000, 1] x) => (float[1, 2501, 2] y) { y = DFT<onesided = 1>(x) }")
    x = rng.standard_normal((1, 5000, 1), np.float32)
    spectrum = np.fft.rfft(x.astype(np.float64), axis=1)
    with vktrace.default_device(vktrace.devices("numpy")[0]):
        np.testing.assert_allclose(model(x), np.concatenate([spectrum.real, spectrum.imag], -1), atol=1e-4)


def test_the_backend_runs_single_nodes_and_says_what_it_supports():
    backend, proto = vktrace.onnx.backend, build("(float[3] x) => (int64 y) { y = ArgMax<keepdims = 0>(x) }")
    x = np.array([1, 3, 2], np.float32)
    for outputs in (backend.run_node(proto.graph.node[0], [x]), backend.run_model(proto, [x])):
        np.testing.assert_array_equal(outputs[0], np.array(1), strict=True)
    assert backend.is_compatible(proto) and not backend.supports_device("CUDA")
    assert not backend.is_compatible(build("(float x) => (float y) { y = local.Unknown(x) }"))


def test_onnx_is_imported_only_when_used_and_its_absence_names_the_extra():
    program = (
        "import sys, vktrace; assert 'onnx' not in sys.modules; sys.modules['onnx'] = None; vktrace.onnx"
    )
    run = subprocess.run([sys.executable, "-c", program], env=os.environ, capture_output=True, text=True)
    assert run.stderr.endswith("pip install 'vktrace[onnx]'\n")
