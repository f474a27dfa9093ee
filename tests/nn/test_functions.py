"""Every function of `nn` and `nn.initializers`, against JAX, differences and a loop over examples."""

import ml_dtypes
import numpy as np
import pytest

import vktrace
from tests import parity
from tests.parity import Row, between, integers, normal
from vktrace import nn

row = parity.calls_of(lambda library: library.nn)
X, MASK = 3 * normal(5, 65), normal(5, 65) > -0.5
ACTIVATIONS = [
    "identity",
    "relu",
    "relu6",
    "leaky_relu",
    "elu",
    "celu",
    "selu",
    "gelu",
    "sigmoid",
    "tanh",
    "silu",
    "swish",
    "softplus",
    "log_sigmoid",
    "mish",
    "soft_sign",
    "squareplus",
    "sparse_plus",
    "sparse_sigmoid",
    "hard_tanh",
    "hard_sigmoid",
    "hard_silu",
    "hard_swish",
]
QUERY, KEY, VALUE = normal(2, 9, 4, 8), normal(2, 11, 2, 8), normal(2, 11, 2, 8)


def attention(*args, **options):
    return row("dot_product_attention", QUERY, KEY, VALUE, *args, **options)


ROWS = [
    *(row(name, X) for name in ACTIVATIONS),
    *(row(name, X, between(0.1, 2, 65)) for name in ("leaky_relu", "elu", "celu", "squareplus")),
    row("gelu", X, False),
    row("gelu", X.astype(ml_dtypes.bfloat16)),
    row("relu", integers(-5, 5, 9)),
    row("log1mexp", between(1e-2, 9, 65)),
    row("glu", normal(6, 5), 0),
    row("one_hot", [[0, 2], [1, 7]], 3),
    row("one_hot", (1, 0), 2, axis=0),
    row("one_hot", integers(-1, 6, 3, 4), 5),
    row("one_hot", integers(0, 5, 3, 4), 5, dtype=np.int8, axis=1),
    *(row(name, X) for name in ("softmax", "log_softmax", "logsumexp", "logmeanexp", "standardize")),
    row("softmax", X, (0, 1), MASK),
    row("softmax", X.astype(np.float16), 0),
    row("softmax", X, where=np.zeros(65, bool), smooth=False),
    row("log_softmax", X, where=MASK, smooth=False),
    row("logsumexp", X, 1, between(0, 1, 65), True, where=MASK),
    row("logsumexp", X, 0, normal(5, 1), return_sign=True, tolerance=1e-4),
    row("logsumexp", np.array([[-np.inf, -np.inf], [np.inf, 1], [1e3, 1e3]], np.float32), 1, smooth=False),
    row("logmeanexp", X, 1, MASK, True),
    row("standardize", X, (0, 1), where=MASK, algorithm="stable"),
    row("standardize", X, 0, normal(65), between(1, 2, 65), 0.1),
    attention(),
    attention(normal(4, 9, 11), normal(2, 1, 9, 11) > -1, scale=0.2, is_causal=True),
    attention(local_window_size=(2, 1)),
    attention(
        query_seq_lengths=np.array([9, 4], np.int32), key_value_seq_lengths=np.array([3, 11], np.int32)
    ),
    attention(return_residual=True, smooth=False),
    row("dot_product_attention", *(normal(7, 2, 8, dtype=ml_dtypes.bfloat16) for _ in "qkv"), is_causal=True),
]


def initializer(name, *args, shape=(3, 6, 7), **options):
    def draw(m, key):
        made = getattr(m.nn.initializers, name)
        return (made if name in ("zeros", "ones") else made(*args, **options))(key, shape)

    return Row(name, draw, (np.array([3, 4], np.uint32),))


FAMILIES = ["glorot", "xavier", "he", "kaiming", "lecun"]
INITIALIZERS = [
    *(initializer(f"{family}_{kind}") for family in FAMILIES for kind in ("normal", "uniform")),
    *map(initializer, ["zeros", "ones", "uniform", "normal", "orthogonal", "delta_orthogonal"]),
    initializer("constant", 2.5, np.float16),
    initializer("truncated_normal", 3.0, lower=-1, upper=0.5),
    initializer("orthogonal", 2.0, 0),
    *(initializer(f"he_{kind}", dtype=np.complex64) for kind in ("normal", "uniform")),
    initializer("variance_scaling", 3.0, "fan_out", "normal", 0, (1, 2)),
    initializer("variance_scaling", 0.5, "fan_geo_avg", "uniform", batch_axis=0),
]


def test_every_function_has_a_row():
    assert set(nn.__all__) - {"initializers"} == set(parity.ids(ROWS))
    assert set(nn.initializers.__all__) - {"Initializer"} == set(parity.ids(INITIALIZERS))


@pytest.mark.parametrize("case", ROWS + INITIALIZERS, ids=parity.ids(ROWS + INITIALIZERS))
def test_matches_jax(case):
    parity.check_against_jax(case)


@pytest.mark.parametrize("case", ROWS + INITIALIZERS, ids=parity.ids(ROWS + INITIALIZERS))
def test_composes_with_vmap_and_derivatives(case):
    parity.check_vmap(case)
    parity.check_derivatives(case)


def test_activations_match_jax_at_kinks_and_extremes():
    def values_and_slopes(m, x):
        return [m.vmap(m.value_and_grad(getattr(m.nn, name)))(x) for name in ACTIVATIONS]

    points = np.array([-200, -6, -3, -1, 0, 1, 3, 6, 200], np.float32)
    parity.check_against_jax(Row("kinks", values_and_slopes, (points,)))


def test_activations_keep_nan():
    results = vktrace.jit(lambda x: [getattr(nn, name)(x) for name in ACTIVATIONS])(np.float32("nan"))
    assert np.isnan(vktrace.device_get(results)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.glu(X), "even length"),
        (lambda: nn.standardize(X, algorithm="slow"), "algorithm"),
        (lambda: nn.dot_product_attention(QUERY[:, :, :3], KEY, VALUE), "K divides N"),
        (lambda: nn.dot_product_attention(QUERY, KEY, VALUE, mask=normal(9, 11)), "needs bool"),
        (lambda: nn.dot_product_attention(QUERY, KEY, VALUE, normal(11, 9)), "does not broadcast"),
        (lambda: nn.dot_product_attention(QUERY, KEY, VALUE, implementation="cudnn"), "cudnn"),
        (lambda: nn.initializers.he_normal()(vktrace.random.key(0), (3,)), "no input and output axes"),
        (lambda: nn.initializers.variance_scaling(1.0, "fan", "normal"), "mode must be"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        vktrace.eval_shape(call)
