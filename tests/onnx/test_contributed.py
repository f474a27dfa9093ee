"""onnxruntime's own operators, against onnxruntime.

What an operator means does not depend on the device, so the tables run on NumPy's, which compiles nothing.
"""

import ml_dtypes
import numpy as np
import pytest

import vktrace
from tests.onnx.building import assert_matches_onnxruntime, one_node, program, second_opinion
from vktrace.errors import FileFormatError, UnsupportedError

RNG = np.random.default_rng(0)


def f(*shape):
    return RNG.standard_normal(shape, np.float32)


def u8(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def i8(*shape):
    # Without VNNI, onnxruntime's sums of two products saturate unless weights keep to 7 bits.
    return RNG.integers(-64, 64, shape, np.int8)


def step(*shape):
    return np.asarray(RNG.uniform(0.01, 0.03, shape), np.float32)


def case(name, *inputs, outputs=1, **options):
    label = "-".join([name, "".join("_" if x is None else str(np.ndim(x)) for x in inputs), *options])
    return pytest.param(name, inputs, outputs, options, id=label)


def ints(*values):
    return np.int32(values)


X, G, IDS = f(2, 5, 16), f(16), RNG.integers(0, 9, (2, 5), np.int32)
PADDED = ints([1, 1, 1, 0, 0], [1, 1, 1, 1, 1])
TABLES, PLACES = (f(20, 8), f(20, 8)), RNG.integers(0, 20, (2, 5))
SUM = ["y0", "", "", "y3"]
NORMS = [
    case("LayerNormalization", X, G, G, domain="", version=11),
    case("LayerNormalization", X, f(5, 16), outputs=3, domain="", version=14, axis=1, epsilon=0.1),
    case("SimplifiedLayerNormalization", X, G, domain="", version=21),
    case("SimplifiedLayerNormalization", X, f(5, 16), outputs=2, domain="", axis=1, epsilon=0.1,
         stash_type=1),
    case("SkipLayerNormalization", X, f(2, 5, 16), G),
    case("SkipLayerNormalization", X, f(1, 5, 16), G, f(16), f(16), outputs=SUM, epsilon=0.1),
    case("SkipLayerNormalization", X, f(5, 16), G, None, f(16), outputs=4),
    case("SkipSimplifiedLayerNormalization", X, f(2, 5, 16), G),
    case("SkipSimplifiedLayerNormalization", X, f(2, 5, 16), G, f(16), outputs=4, epsilon=0.1),
    case("EmbedLayerNormalization", IDS, None, f(9, 16), f(7, 16), None, G, f(16), outputs=2),
    case("EmbedLayerNormalization", IDS, IDS % 2, f(9, 16), f(7, 16), f(2, 16), G, f(16), PADDED, IDS % 7,
         outputs=3, epsilon=0.1),
    case("EmbedLayerNormalization", IDS, None, f(9, 16), f(7, 16), None, G, G, PADDED, IDS[:1] % 7,
         outputs=2, mask_index_type=0),
]  # fmt: skip
IMAGE, FILTERS = f(1, 4, 6, 6), f(2, 4, 3, 3)
FUSED = [
    case("Gelu", X),
    case("BiasGelu", X, G),
    case("FastGelu", X),
    case("FastGelu", X, G),
    case("QuickGelu", X),
    case("QuickGelu", X, alpha=1.0),
    case("FusedMatMul", X, f(16, 3), alpha=0.5),
    case("FusedMatMul", f(2, 4, 3), f(2, 5, 4), transA=1, transB=1),
    case("FusedMatMul", f(3, 2, 6, 4), f(5, 2, 6, 4), transBatchA=1, transBatchB=1, transB=1),
    case("FusedMatMul", G, f(16, 3), transA=1),
    case("FusedGemm", f(3, 4), f(5, 4), f(5), transB=1, alpha=0.5, beta=2.0, activation="Relu"),
    case("FusedGemm", f(4, 3), f(4, 5), transA=1, activation="LeakyRelu", activation_alpha=0.3),
    case("FusedGemm", f(3, 4), f(4, 5), activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.4),
    case("FusedGemm", f(3, 4), f(4, 5), activation="Selu", activation_alpha=1.3, activation_gamma=0.4),
    case("FusedConv", IMAGE, FILTERS, f(2), f(1, 2, 4, 4), activation="Relu"),
    case("FusedConv", IMAGE, f(2, 2, 3, 3), group=2, strides=[2, 1], pads=[1, 0, 2, 1], activation="Tanh"),
    case("FusedConv", IMAGE, FILTERS, dilations=[2, 1], activation="Clip", activation_params=[-1.0, 2.0]),
    case("FusedConv", IMAGE, FILTERS, auto_pad="SAME_UPPER", activation="HardSigmoid",
         activation_params=[0.2, 0.4]),
    case("FusedConv", IMAGE, FILTERS, kernel_shape=[3, 3], activation="LeakyRelu", activation_params=[0.2]),
]  # fmt: skip
ROTARY = [
    case("RotaryEmbedding", f(2, 5, 32), PLACES, *TABLES),
    case("RotaryEmbedding", f(2, 5, 32), np.int64([3]), *TABLES, interleaved=1),
    case("RotaryEmbedding", f(2, 3, 5, 16), PLACES, *TABLES, scale=1.0),
    case("RotaryEmbedding", f(2, 5, 48), PLACES, *TABLES, num_heads=2, rotary_embedding_dim=16),
    case("RotaryEmbedding", f(2, 2, 5, 24), PLACES, *TABLES, num_heads=2, rotary_embedding_dim=16,
         interleaved=1),
]  # fmt: skip
SELF, PAST = (X, f(16, 48) / 4, f(48)), f(2, 2, 2, 3, 8)
CROSS = X, f(2, 7, 16), f(2, 7, 12)
ATTENTION = [
    case("Attention", *SELF, num_heads=2),
    case("Attention", *SELF, ints(3, 0), num_heads=2, scale=0.2, mask_filter_value=-2.0),
    case("Attention", *SELF, ints(3, 5, 1, 2), num_heads=2),
    case("Attention", *SELF, PADDED, None, f(1, 2, 5, 5), num_heads=2),
    case("Attention", *SELF, RNG.integers(0, 2, (2, 5, 5), np.int32), num_heads=4, mask_filter_value=-3.0),
    case("Attention", *SELF, None, PAST, outputs=2, num_heads=2, unidirectional=1),
    case("Attention", *SELF, PADDED[:, ::-1], num_heads=2, unidirectional=1, mask_filter_value=-3.0),
    case("Attention", *SELF, num_heads=2, qkv_hidden_sizes=[12, 12, 24]),
    case("QAttention", u8(2, 5, 16), i8(16, 48), f(48), step() / 4, step(), PADDED, u8(), i8(), num_heads=2,
         scale=0.1),
    case("QAttention", u8(2, 5, 16), i8(16, 48), f(48), step() / 4, step(48), None, u8(), i8(48), PAST,
         outputs=2, num_heads=2, unidirectional=1),
    case("MultiHeadAttention", *CROSS, num_heads=2),
    case("MultiHeadAttention", X, X, X, None, None, None, *PAST[:, :, :, :0], outputs=3, num_heads=2),
    case("MultiHeadAttention", *CROSS, f(44), ints(3, 7), f(2, 1, 5, 7), num_heads=2, scale=0.2),
    case("MultiHeadAttention", X, X, X, None, PADDED, num_heads=2, mask_filter_value=-2.0, unidirectional=1),
    case("MultiHeadAttention", X, X, X, None, RNG.integers(0, 2, (2, 5, 5), np.int32), num_heads=2,
         mask_filter_value=-2.0),
    case("MultiHeadAttention", X, f(2, 2, 7, 8), f(2, 2, 7, 8), f(48), num_heads=2),
    case("MultiHeadAttention", X, X, X, f(48), None, None, *PAST, outputs=3, num_heads=2, unidirectional=1),
    case("MultiHeadAttention", X[:, :1], X[:, 1:2], X[:, 2:3], None, PADDED[:, 1:], None, *PAST, outputs=3,
         num_heads=2),
]  # fmt: skip


def grouped(new, past, ends, *more, **options):
    cache = f(2, len(ends), 2, past, 16) if past is not None else (None, None)
    parts = f(len(ends), new, 64), f(len(ends), new, 32), f(len(ends), new, 32)
    parts = (np.concatenate(parts, -1), None, None) if options.pop("packed", False) else parts
    inputs = *parts, *cache, ints(*ends) - 1, np.int32(max(ends)), *more
    return case("GroupQueryAttention", *inputs, outputs=3, num_heads=4, kv_num_heads=2, **options)


GROUPED = [
    grouped(5, None, [5, 5]),
    grouped(5, 0, [3, 5], scale=0.1),
    grouped(5, 9, [5, 5], softcap=1.5, packed=True),
    grouped(1, 6, [7, 7], *TABLES, do_rotary=1),
    grouped(1, 9, [4, 7], *TABLES, do_rotary=1, rotary_interleaved=1),
    grouped(3, 4, [7], *TABLES, do_rotary=1, local_window_size=2),
    grouped(5, 0, [5, 5], *TABLES, np.tile(np.arange(5), (2, 1)), do_rotary=1),
    grouped(1, 6, [7, 7], *TABLES, PLACES[:, :1], f(2, 1, 1, 7), do_rotary=1),
    grouped(2, 9, [6], None, None, None, f(1, 4, 2, 6), softcap=2.0),
    grouped(5, 0, [2, 5], *TABLES, do_rotary=1, local_window_size=4),
    grouped(3, 9, [7], *TABLES, PLACES[:1, :3], do_rotary=1),
    grouped(5, 0, [5, 5], *TABLES, PLACES, do_rotary=1),
    grouped(5, None, [5], smooth_softmax=1),
    grouped(1, 6, [7], None, None, None, None, f(4), softcap=2.0),
]


def packed(depth, bits, zeros, *more, stored=(1, 2, 3), **options):
    blocks = -(-depth // 16)
    zeros = {None: None, "packed": u8(6, -(-blocks * bits // 8)), "float": f(6, blocks) + 7}[zeros]
    inputs = f(2, 3, depth), u8(6, blocks, 2 * bits), step(6, blocks), zeros, *more
    return case("MatMulNBits", *inputs, stored=stored, K=depth, N=6, bits=bits, block_size=16, **options)


def nibbles(*shape, dtype=ml_dtypes.int4):
    return RNG.integers(0, 8, shape).astype(dtype)


BLOCKS = [
    packed(64, 4, None),
    packed(40, 4, "packed", None, f(6), accuracy_level=1),
    packed(48, 4, "float"),
    packed(48, 4, "packed", stored=()),
    packed(48, 4, "float", RNG.integers(0, 3, 48, np.int32)),
    packed(48, 8, "packed"),
    packed(48, 8, None),
    packed(48, 2, None),
    case("GatherBlockQuantized", nibbles(9, 32), IDS, step(9, 2), stored=[0], block_size=16),
    case("GatherBlockQuantized", nibbles(32, 9, dtype=ml_dtypes.uint4), IDS, step(2, 9), stored=[0],
         block_size=16, gather_axis=1, quantize_axis=0),
    case("GatherBlockQuantized", nibbles(9, 40), IDS, step(9, 3), nibbles(9, 3), stored=[0, 3],
         block_size=16),
    case("GatherBlockQuantized", u8(9, 16), IDS, step(9, 2), block_size=16),
    case("GatherBlockQuantized", u8(9, 24), IDS, step(9, 3), u8(9, 2), block_size=16),
    case("GatherBlockQuantized", u8(9, 32), IDS, step(9, 2), block_size=16, bits=8),
]  # fmt: skip


def levels(*shape):
    return u8(*shape), step(), np.uint8(120)


def lstm(passes, *optional, columns=(), **options):
    weights = i8(passes, 6, 16), i8(passes, 4, 16)
    ranges = [x for _ in weights for x in (step(passes, *columns), np.zeros((passes, *columns), np.int8))]
    inputs = f(5, 2, 6), *weights, *optional, *[None] * (5 - len(optional)), *ranges
    return case("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=4, **options)


OUT = np.float32(0.0317), np.uint8(100)
INTEGERS = [
    case("QEmbedLayerNormalization", IDS, IDS % 2, u8(9, 16), u8(7, 16), u8(2, 16), u8(16), u8(16), PADDED,
         *step(5), *u8(5), outputs=2, epsilon=0.1),
    case("MatMulIntegerToFloat", u8(2, 3, 8), i8(8, 4), step(), step()),
    case("MatMulIntegerToFloat", u8(2, 3, 8), i8(8, 4), step(1), step(4), u8(1), i8(4), f(4)),
    case("DynamicQuantizeMatMul", X, i8(16, 4), step()),
    case("DynamicQuantizeMatMul", X, u8(16, 4), step(4), u8(4), f(4)),
    case("MatMulInteger16", i8(3, 8).astype("i2") * 90, i8(8, 4).astype("i2")),
    case("QGemm", *levels(8, 3), i8(4, 8), step(4), i8(4), ints(1, -900, 3, 4), alpha=0.5, transA=1,
         transB=1),
    case("QGemm", *levels(3, 8), i8(8, 4), step(), i8(), None, *OUT),
    case("QuantizeLinear", X, step(5), u8(5), axis=1),
    case("DequantizeLinear", *levels(3, 4)),
    case("QLinearAdd", *levels(3, 4), *levels(4), *OUT),
    case("QLinearMul", i8(3, 4), step(), i8(), i8(3, 1), step(), i8(), OUT[0], i8()),
    case("QLinearSigmoid", *levels(3, 4), *OUT),
    case("QLinearLeakyRelu", *levels(3, 4), *OUT, alpha=0.2),
    case("QLinearSoftmax", *levels(2, 3, 4), np.float32(1 / 256), np.uint8(0), stored=[1, 2, 3, 4], opset=13,
         axis=1),
    case("QLinearConcat", *OUT, *levels(3, 4), *levels(3, 2), axis=1),
    case("QLinearWhere", f(3, 4) > 0, *levels(3, 4), *levels(4), *OUT),
    case("QLinearGlobalAveragePool", *levels(1, 3, 4, 5), *OUT),
    case("QLinearGlobalAveragePool", *levels(1, 3, 4, 5), *OUT, channels_last=1),
    case("QLinearAveragePool", *levels(1, 2, 5, 5), *OUT, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    case("QLinearAveragePool", *levels(1, 5, 5, 2), *OUT, kernel_shape=[3, 3], pads=[1] * 4,
         count_include_pad=1, channels_last=1),
    lstm(1),
    lstm(2, f(2, 32), ints(2, 4), direction="bidirectional"),
    lstm(2, f(2, 32), None, f(2, 2, 4), f(2, 2, 4), f(2, 12), columns=[16], direction="bidirectional"),
    lstm(1, f(1, 32), ints(4, 4), direction="reverse", clip=0.8, input_forget=1),
    lstm(1, activations=["HardSigmoid", "Tanh", "Tanh"], activation_alpha=[0.3], activation_beta=[0.4]),
]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "options"),
    [*NORMS, *FUSED, *ROTARY, *ATTENTION, *GROUPED, *BLOCKS, *INTEGERS],
)
def test_matches_onnxruntime(name, inputs, outputs, options):
    model, feed = one_node(name, inputs, outputs, **options)
    with vktrace.default_device(vktrace.devices("numpy")[0]):
        assert_matches_onnxruntime(model, feed, tolerance=2e-5)


def test_packed_queries_keys_and_values_mean_what_separate_ones_do():
    parts = f(2, 5, 2, 3, 8)
    separate = [parts[:, :, :, n].reshape(2, 5, 16) for n in range(3)]
    (expected,) = second_opinion(*one_node("MultiHeadAttention", separate, num_heads=2))
    for inputs in ([parts], [separate[0], parts[:, :, :, 1:]]):
        model, feed = one_node("MultiHeadAttention", inputs, num_heads=2)
        np.testing.assert_allclose(vktrace.onnx.load(model)(**feed), expected, atol=1e-5)


def test_causal_attention_to_another_length_is_refused():
    model, feed = one_node("MultiHeadAttention", CROSS, num_heads=2, unidirectional=1)
    with pytest.raises(UnsupportedError, match="as many new keys as queries"):
        vktrace.onnx.load(model)(**feed)


def test_lookups_unpack_only_their_rows():
    table = u8(4096, 32)
    parts = table, u8(7, 32), None, u8(32), u8(32), None, *step(2), None, *step(2), *u8(2), None, *u8(2)
    for model, feed in (
        one_node("QEmbedLayerNormalization", [IDS, None, *parts], 2),
        one_node("GatherBlockQuantized", [table, IDS, step(4096, 4), u8(4096, 2)], block_size=16),
    ):
        assert program(vktrace.onnx.load(model), feed).scratch_bytes < table.nbytes / 16


LONG = f(1, 40, 16)


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "options"),
    [
        case("Attention", LONG, *SELF[1:], ints(33), num_heads=2, unidirectional=1),
        case("MultiHeadAttention", LONG, LONG, LONG, f(48), ints(33), f(1, 2, 40, 40), num_heads=2),
        grouped(
            40, 0, [40], f(40, 8), f(40, 8), None, None, f(4), do_rotary=1, softcap=2.0, local_window_size=9
        ),
        grouped(1, 64, [33, 40]),
    ],
)
def test_attention_reaches_a_flash_kernel(name, inputs, outputs, options):
    model, feed = one_node(name, inputs, outputs, **options)
    dispatches = program(assert_matches_onnxruntime(model, feed, tolerance=2e-5), feed).dispatches
    names = [dispatch.kernel.name for dispatch in dispatches]
    assert any(kernel.startswith("attention") for kernel in names), names
    assert sum(kernel.startswith("matmul") for kernel in names) == (name == "Attention")


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 4e-3)])
def test_four_bit_weights_stay_packed_in_one_dispatch(dtype, tolerance):
    inputs = f(1, 256).astype(dtype), u8(64, 8, 16), step(64, 8).astype(dtype), u8(64, 4)
    proto, feed = one_node("MatMulNBits", inputs, stored=[1, 2, 3], K=256, N=64, block_size=32)
    lowered = program(assert_matches_onnxruntime(proto, feed, tolerance=tolerance), feed)
    assert (lowered.dispatch_count, lowered.scratch_bytes) == (1, 0)
    assert "np_unpack_field" in lowered.kernels[0]


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "options", "error", "message"),
    [
        ("Attention", SELF, 1, {"num_heads": 2, "do_rotary": 1}, UnsupportedError,
         "Attention with do_rotary=1"),
        ("Attention", SELF, 1, {}, FileFormatError, "'node' lacks the attribute 'num_heads'"),
        ("Attention", SELF, 1, {"num_heads": 2.0}, FileFormatError, "'num_heads' of the wrong type"),
        ("Attention", [*SELF, None, None, None, ints(1)], 1, {"num_heads": 2}, UnsupportedError,
         "input past_sequence_length"),
        ("Attention", [X], 1, {"num_heads": 2}, FileFormatError, "lacks the input 'weights'"),
        ("MultiHeadAttention", CROSS, 4, {"num_heads": 2}, UnsupportedError, "more outputs than 3"),
        ("Gelu", [X], 1, {"novel": 1}, UnsupportedError, "Gelu with the attribute novel"),
        ("QuickGelu", [X, X], 1, {}, UnsupportedError, "more than 1 inputs"),
        ("FusedConv", [IMAGE, FILTERS], 1, {"activation": "Mish"}, UnsupportedError, "activation='Mish'"),
        ("BeamSearch", [X], 1, {}, UnsupportedError, "com.microsoft.BeamSearch"),
        ("Gelu", [X], 1, {"domain": "", "version": 17}, UnsupportedError,
         "Gelu in operator set 17, as it exists only from 20"),
        ("MatMulNBits", [X, u8(4, 1, 8), f(5)], 1, {"K": 16, "N": 4, "block_size": 16, "stored": [1, 2]},
         FileFormatError, "'node' is invalid"),
    ],
)  # fmt: skip
def test_refused_at_load_by_name(name, inputs, outputs, options, error, message):
    with pytest.raises(error, match=message):
        vktrace.onnx.load(one_node(name, inputs, outputs, **options)[0])
