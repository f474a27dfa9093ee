"""Layers against plain NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import vktrace
import vktrace.numpy as jnp
from vktrace import ShapeDtypeStruct, layers, nn, random
from vktrace.quantization import quantize


def weights_for(layer, x, rng):
    """Random everywhere, so that a forgotten bias or scale shows."""
    types = vktrace.eval_shape(lambda: layer.init(random.key(0), x))
    return vktrace.tree.map(lambda t: rng.uniform(0.5, 1.5, t.shape).astype(np.float32), types)


def run(layer, weights, x, **options):
    return vktrace.device_get(vktrace.jit(lambda w, x: layer.apply(*w, x, **options))(weights, x))


def softmax(x):
    shifted = np.exp(x - x.max(-1, keepdims=True))
    return shifted / shifted.sum(-1, keepdims=True)


def test_sizes_come_from_an_abstract_input():
    model = layers.Sequential(
        layers.Conv2D(4, 3),
        layers.BatchNorm(),
        nn.relu,
        layers.MaxPool2D(),
        layers.Flatten(),
        layers.Dense(5),
    )
    params, state = vktrace.eval_shape(
        lambda: model.init(random.key(0), ShapeDtypeStruct((1, 6, 8, 2), float))
    )
    assert vktrace.tree.map(lambda t: t.shape, params) == [
        {"weight": (3, 3, 2, 4), "bias": (4,)},
        {"scale": (4,), "bias": (4,)},
        {},
        {},
        {},
        {"weight": (48, 5), "bias": (5,)},
    ]
    assert [sorted(each) for each in state] == [[], ["mean", "variance"], [], [], [], []]


def test_fresh_weights_keep_the_variance_and_differ_between_layers():
    model = layers.Sequential(layers.Dense(200), layers.Dense(200))
    (first, second), _ = model.init(random.key(0), ShapeDtypeStruct((1, 200), float))
    assert np.var(np.asarray(first["weight"])) == pytest.approx(1 / 200, rel=0.03)
    assert not np.array_equal(first["weight"], second["weight"])


def test_sequential_of_dense_layers(rng):
    model = layers.Sequential(layers.Flatten(), layers.Dense(4), jnp.sin, layers.Dense(2, use_bias=False))
    x = rng.standard_normal((5, 2, 3), np.float32)
    params, _ = weights = weights_for(model, x, rng)
    expected = np.sin(x.reshape(5, 6) @ params[1]["weight"] + params[1]["bias"]) @ params[3]["weight"]
    assert_allclose(run(model, weights, x)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "border"),
    [({}, 1), ({"padding": "valid", "stride": 2}, 0), ({"padding": 2, "dilation": 2, "groups": 2}, 2)],
)
def test_conv2d(rng, options, border):
    layer, x = layers.Conv2D(4, 3, **options), rng.standard_normal((2, 7, 6, 2), np.float32)
    params, _ = weights = weights_for(layer, x, rng)
    padded = np.pad(x, [(0, 0), (border, border), (border, border), (0, 0)])
    span, step, gap = 2 * layer.dilation + 1, layer.stride, layer.dilation
    patches = sliding_window_view(padded, (span, span), (1, 2))[:, ::step, ::step, :, ::gap, ::gap]
    groups = zip(np.split(patches, layer.groups, 3), np.split(params["weight"], layer.groups, 3), strict=True)
    expected = np.concatenate([np.einsum("nyxcij,ijcf->nyxf", p, w) for p, w in groups], -1) + params["bias"]
    assert_allclose(run(layer, weights, x)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "fold"), [(layers.MaxPool2D, np.nanmax), (layers.AveragePool2D, np.nanmean)]
)
@pytest.mark.parametrize(("window", "stride", "padding"), [(2, None, 0), (3, 2, 1)])
def test_pooling_ignores_its_padding(rng, kind, fold, window, stride, padding):
    x = rng.standard_normal((2, 5, 6, 3), np.float32) - 3
    padded = np.pad(x, [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)], constant_values=np.nan)
    patches = sliding_window_view(padded, (window, window), (1, 2))[:, :: stride or 2, :: stride or 2]
    found, _ = run(kind(window, stride, padding or "valid"), ({}, {}), x)
    assert_allclose(found, fold(patches, (-1, -2)), rtol=1e-6)


def test_global_average_pooling(rng):
    x = rng.standard_normal((2, 5, 6, 3), np.float32)
    assert_allclose(run(layers.GlobalAveragePool2D(), ({}, {}), x)[0], x.mean((1, 2)), atol=1e-6)


def test_an_embedding_gives_nan_for_an_unknown_token(rng):
    layer, tokens = layers.Embedding(300, 2), np.array([[0, 299], [300, -1]])
    weights = weights_for(layer, tokens, rng)
    found, _ = run(layer, weights, tokens)
    assert_array_equal(found[0], weights[0]["table"][[0, 299]])
    assert np.isnan(found[1]).all()
    assert_array_equal(run(layer, weights, np.array([255], np.uint8))[0], weights[0]["table"][[255]])


def test_layer_norm_survives_a_large_mean(rng):
    x = rng.standard_normal((3, 16), np.float32) + 1000
    params, _ = weights = weights_for(layers.LayerNorm(), x, rng)
    exact = x.astype(np.float64)
    standard = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    expected = standard * params["scale"] + params["bias"]
    assert_allclose(run(layers.LayerNorm(), weights, x)[0], expected, atol=1e-3)


def test_batch_norm_learns_statistics_in_training_and_uses_them_after(rng):
    layer, x = layers.BatchNorm(momentum=0.75), rng.normal(2, 3, (6, 4, 3)).astype(np.float32)
    params, state = weights = weights_for(layer, x, rng)

    def normalised(mean, variance):
        return (x - mean) / np.sqrt(variance + 1e-5) * params["scale"] + params["bias"]

    y, after = run(layer, weights, x, training=True)
    assert_allclose(y, normalised(x.mean((0, 1)), x.var((0, 1))), atol=1e-5)
    assert_allclose(after["mean"], 0.75 * state["mean"] + 0.25 * x.mean((0, 1)), rtol=1e-5)
    assert_allclose(after["variance"], 0.75 * state["variance"] + 0.25 * x.var((0, 1)), rtol=1e-5)
    y, after = run(layer, weights, x)
    assert_allclose(y, normalised(state["mean"], state["variance"]), atol=1e-5)
    assert_array_equal(after["mean"], state["mean"])


def test_dropout_acts_only_in_training_with_a_mask_for_each_layer():
    model, x = layers.Sequential(layers.Dropout(0.2), layers.Dropout(0.2)), np.ones(10_000, np.float32)
    weights = ([{}, {}], [{}, {}])
    assert_array_equal(run(model, weights, x)[0], x)
    y, _ = run(model, weights, x, training=True, key=random.key(1))
    assert_allclose(np.unique(y), [0, 1 / 0.64], rtol=1e-6)
    assert np.mean(y > 0) == pytest.approx(0.64, abs=0.02)


@pytest.mark.parametrize("causal", [False, True])
def test_attention(rng, causal):
    layer, x = layers.MultiHeadAttention(2, causal), rng.normal(0, 0.3, (2, 5, 6)).astype(np.float32)
    params, _ = weights = weights_for(layer, x, rng)
    context, mask = (x, np.tri(5, dtype=bool)) if causal else (x[:, :3] + 0.1, np.array([True, False, True]))

    def project(name, x):
        return x.astype(np.float64) @ params[name]["weight"] + params[name]["bias"]

    sources = {"query": x, "key": context, "value": context}
    q, k, v = (project(name, source).reshape(2, -1, 2, 3) for name, source in sources.items())
    scores = np.where(mask, np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(3), -np.inf)
    expected = project("output", np.einsum("bhqk,bkhd->bqhd", softmax(scores), v).reshape(x.shape))
    options = {} if causal else {"context": context, "mask": mask}
    assert_allclose(run(layer, weights, x, **options)[0], expected, rtol=1e-4, atol=1e-5)


def trace(layer, shape, made_for=None, **options):
    def both(x):
        weights = layer.init(random.key(0), ShapeDtypeStruct(made_for or shape, float))
        return layer.apply(*weights, x, **options)

    return vktrace.eval_shape(both, ShapeDtypeStruct(shape, float))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layers.Dense(0), "features must be a positive integer"),
        (lambda: layers.Dropout(1.0), "rate"),
        (lambda: layers.Conv2D(1, 3, padding="full"), '"same", "valid"'),
        (lambda: layers.MaxPool2D(2, padding=2), "smaller than its window"),
        (lambda: layers.Sequential(layers.Flatten), r"write `Flatten\(...\)`"),
        (lambda: layers.Sequential([layers.Flatten()]), "Expected a layer"),
        (lambda: trace(layers.Conv2D(1, 3), (2, 5, 5)), "batch, height, width, channels"),
        (lambda: trace(layers.Conv2D(1, 7, padding="valid"), (2, 5, 5, 1)), "larger than the image"),
        (lambda: trace(layers.Conv2D(4, 3, groups=2), (2, 5, 5, 3)), "must divide"),
        (lambda: trace(layers.MultiHeadAttention(4), (2, 5, 6)), "must divide"),
        (lambda: trace(layers.Dense(2), (2, 4), made_for=(2, 5)), r"length 5, but got f32\[2,4\]"),
        (lambda: trace(layers.LayerNorm(), (2, 4), made_for=(2, 1)), "length 1"),
        (lambda: trace(layers.Embedding(3, 2), (2,)), "takes integers"),
        (lambda: trace(layers.Dropout(0.5), (2,), training=True), "needs a key"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        mistake()


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_an_average_of_float16_does_not_overflow_in_its_sum(padding):
    # Eagerly, since a fused kernel keeps extra precision anyway.
    y, _ = layers.AveragePool2D(4, padding=padding).apply({}, {}, np.full((1, 4, 4, 1), 5000, np.float16))
    assert (y.dtype, y.item()) == (np.float16, 5000)


def test_an_embedding_takes_a_quantised_table():
    table = quantize(np.random.default_rng(0).normal(size=(3, 64)))
    rows, _ = run(layers.Embedding(3, 64), ({"table": table}, {}), np.array([2, 0, 3, -1]))
    assert_allclose(rows[:2], np.asarray(table.dequantize())[[2, 0]], atol=1e-6)
    assert np.isnan(rows[2:]).all()
