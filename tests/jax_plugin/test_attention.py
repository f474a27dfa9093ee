"""Attention as JAX and its libraries spell it, with the backward pass that JAX has written out."""

import functools

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

from tests.jax_plugin.both_ways import assert_agrees, both_programs, from_jax, shaped, templates

pytestmark = pytest.mark.slow

LENGTH = 64
CAUSAL = np.tril(np.ones((LENGTH, LENGTH), bool))
# The first query sees nothing.
STRICTLY_CAUSAL = np.tril(CAUSAL, -1)
SLOPES = np.linspace(-2, 2, LENGTH, dtype=np.float32)


def operands(rng, dtype=np.float32, key_heads=2, layers=()):
    shapes = [(*layers, 2, LENGTH, heads, 8) for heads in (2, key_heads, key_heads)]
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def with_gradients(function):
    def run(*args):
        out, pull_back = jax.vjp(function, *args)
        return out, *pull_back(jnp.cos(out + jnp.arange(out.shape[-1], dtype=out.dtype)))

    return run


def kernels_and_remarks(function, *args):
    """How many of attention's kernels a large GPU would get, and the remarks on attention."""
    program = from_jax(function, *args)
    count = sum(n for name, n in templates(program).items() if name.startswith("attention"))
    return count, [remark for remark in program.remarks if remark.startswith("Attention")]


def attention_kernels(function, *args):
    return kernels_and_remarks(function, *args)[0]


def spelled(weigh):
    def attend(q, k, v):
        return jnp.einsum("bhqk,bkhd->bqhd", weigh(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)

    return attend


def with_live_peak(scores):
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def with_initial_peak(scores):
    powers = jnp.exp(scores - jnp.max(scores, -1, keepdims=True, initial=-jnp.inf))
    return powers / rows(powers)


def times_inverse(invert):
    def softmax(scores):
        powers = jnp.exp(scores - jnp.maximum(-jnp.inf, scores.max(-1, keepdims=True)))
        return powers * invert(rows(powers))

    return softmax


def capped(scores, cap=3.0):
    return cap * jnp.tanh(scores / cap)


def with_rule(pull_back):
    """A softmax whose cotangent is `pull_back(weights, the weights' cotangent)`."""
    softmax = jax.custom_vjp(lambda scores: jax.nn.softmax(scores))
    softmax.defvjp(lambda scores: (jax.nn.softmax(scores),) * 2, lambda y, g: (pull_back(y, g),))
    return softmax


def rows(x):
    return x.sum(-1, keepdims=True)


@functools.cache
def equinox_layer():
    """Traced, its initialisation would take longer to compile than attention does."""
    with jax.ensure_compile_time_eval(), jax.default_device(jax.devices("cpu")[0]):
        layer = equinox.nn.MultiheadAttention(2, 16, key=jax.random.key(0))
        return jax.tree.map(lambda x: np.asarray(x) if equinox.is_array(x) else x, layer)


def by_equinox(q, k, v):
    layer = equinox_layer()
    return jax.vmap(lambda *xs: layer(*(x.reshape(LENGTH, 16) for x in xs), mask=STRICTLY_CAUSAL))(q, k, v)


SPELLINGS = {
    "dropout": spelled(
        lambda s: jnp.where(jax.random.bernoulli(jax.random.key(1), 0.9, s.shape), jax.nn.softmax(s) / 0.9, 0)
    ),
    "linen, dropout": lambda q, k, v: linen.dot_product_attention(
        q, k, v, dropout_rng=jax.random.key(1), dropout_rate=0.1
    ),
    "linen, dropout for each head": lambda q, k, v: linen.dot_product_attention(
        q, k, v, dropout_rng=jax.random.key(1), dropout_rate=0.5, broadcast_dropout=False
    ),
    "jax.nn": jax.nn.dot_product_attention,
    "jax.nn, causal with bias": lambda q, k, v: jax.nn.dot_product_attention(
        q, k, v, bias=jnp.linspace(-2, 2, LENGTH)[None], is_causal=True, scale=-0.3
    ),
    "jax.nn, lengths and window": lambda q, k, v: jax.nn.dot_product_attention(
        q,
        k,
        v,
        query_seq_lengths=np.int32([9, 64]),
        key_value_seq_lengths=np.int32([40, 0]),
        local_window_size=7,
    ),
    "linen": lambda q, k, v: linen.dot_product_attention(q, k, v, mask=STRICTLY_CAUSAL),
    "nnx": lambda q, k, v: nnx.dot_product_attention(q, k, v, mask=CAUSAL[None, None]),
    "equinox": by_equinox,
    "minus infinity": spelled(lambda s: jax.nn.softmax(jnp.where(~CAUSAL, -jnp.inf, s / 3))),
    "live peak": spelled(lambda s: with_live_peak(0.3 * jnp.where(CAUSAL, s, -1e9))),
    "factored rule": spelled(with_rule(lambda y, g: y * (g - rows(y * g)))),
    "expanded rule": spelled(with_rule(lambda y, g: g * y - rows(g * y) * y)),
    "initial peak": spelled(with_initial_peak),
    "one over the sum": spelled(times_inverse(lambda total: 1 / total)),
    "integer power": spelled(times_inverse(lambda total: total**-1)),
    "float power": spelled(times_inverse(lambda total: total**-1.0)),
    "capped": spelled(lambda s: jax.nn.softmax(jnp.where(CAUSAL, capped(s * 0.7), -1e30))),
    "all at once": spelled(
        lambda s: times_inverse(jnp.reciprocal)(
            capped(jnp.where(CAUSAL, s + SLOPES, -9.0), 4.0) * -0.7 + SLOPES
        )
    ),
}


@pytest.mark.parametrize("attend", SPELLINGS.values(), ids=list(SPELLINGS))
def test_both_passes_reach_the_attention_kernels(rng, attend):
    args = operands(rng)
    assert attention_kernels(attend, *args) == 1
    assert kernels_and_remarks(with_gradients(attend), *args) == (3, [])
    assert_agrees(with_gradients(attend), *args)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("queries", [20, LENGTH])
def test_grouped_heads(rng, dtype, queries):
    q, k, v = operands(rng, dtype, key_heads=1)
    step = with_gradients(lambda q, k, v: jax.nn.dot_product_attention(q[:, :queries], k, v, is_causal=True))
    assert attention_kernels(step, q, k, v) == 3
    assert_agrees(step, q, k, v, tolerance=1e-5 if dtype == np.float32 else 3e-2)


@pytest.mark.parametrize(("wanted", "kernels"), [(0, 2), (1, 2), (2, 2)])
def test_one_gradient_alone(rng, wanted, kernels):
    gradient = jax.grad(lambda *args: jnp.sin(SPELLINGS["linen"](*args)).sum(), wanted)
    args = operands(rng)
    assert attention_kernels(gradient, *args) == kernels
    assert_agrees(gradient, *args)


def test_under_checkpoint_the_forward_kernel_runs_again(rng):
    step, args = with_gradients(jax.checkpoint(SPELLINGS["linen"])), operands(rng)
    assert attention_kernels(step, *args) == 4
    assert_agrees(step, *args)


def with_other_keys(q, k, v):
    product = jax.custom_vjp(lambda q, k: jnp.einsum("bqhd,bkhd->bhqk", q, k))
    product.defvjp(
        lambda q, k: (product(q, k), (q, k[:, ::-1])),
        lambda saved, g: (
            jnp.einsum("bhqk,bkhd->bqhd", g, saved[1]),
            jnp.einsum("bhqk,bqhd->bkhd", g, saved[0]),
        ),
    )
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(product(q, k)), v)


def with_weights_shown(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v) + weights.var()


def straight_through(change):
    return spelled(lambda s: jax.nn.softmax(with_slope_of_identity(change)(s)))


def with_slope_of_identity(change):
    changed = jax.custom_jvp(change)
    changed.defjvp(lambda primals, tangents: (change(*primals), *tangents))
    return changed


with_other_slope = jax.custom_jvp(jnp.tanh)
with_other_slope.defjvps(lambda tangent, out, x: tangent * (1 - jnp.tanh(x / 2) ** 2))


NEAR_MISSES = {
    "wrong sign": spelled(with_rule(lambda y, g: y * (g + rows(y * g)))),
    "unweighted mean": spelled(with_rule(lambda y, g: y * (g - rows(g)))),
    "mean over queries": spelled(with_rule(lambda y, g: y * (g - (y * g).sum(-2, keepdims=True)))),
    "another row's mean": spelled(with_rule(lambda y, g: y * (g - rows(y * g).swapaxes(0, 1)))),
    "transposed slopes": spelled(with_rule(lambda y, g: y * (g.mT - rows(y * g)))),
    "transposed result": spelled(with_rule(lambda y, g: (y * (g - rows(y * g))).mT)),
    "doubled": spelled(with_rule(lambda y, g: 2 * y * (g - rows(y * g)))),
    "masked only on the way back": spelled(
        with_rule(lambda y, g: jnp.where(CAUSAL, y * (g - rows(y * g)), 0))
    ),
    "masked only on the way there": straight_through(lambda s: jnp.where(CAUSAL, s, -3.0)),
    "scaled only on the way there": straight_through(lambda s: s * 0.3),
    "capped only on the way there": straight_through(lambda s: capped(s)),
    "the slope of another cap": spelled(lambda s: jax.nn.softmax(with_other_slope(s))),
    "capped twice": spelled(lambda s: jax.nn.softmax(capped(capped(s), 2.0))),
    "learned cap": lambda q, k, v: spelled(lambda s: jax.nn.softmax(capped(s, 3 + v[0, 0, 0, 0] / 9)))(
        q, k, v
    ),
    "other keys": with_other_keys,
    "weights shown": with_weights_shown,
    "dropout only on the way there": spelled(
        lambda s: with_slope_of_identity(lambda w: jnp.where(CAUSAL, w / 0.9, 0))(jax.nn.softmax(s))
    ),
    "learned bias": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, bias=k[0, :, 0, :1].T),
    "learned scale": lambda q, k, v: spelled(lambda s: jax.nn.softmax(s * v[0, 0, 0, 0]))(q, k, v),
}


@pytest.mark.parametrize("attend", NEAR_MISSES.values(), ids=list(NEAR_MISSES))
def test_near_misses_keep_their_meaning(rng, attend):
    args = operands(rng)
    count, (remark,) = kernels_and_remarks(with_gradients(attend), *args)
    assert count == 0
    assert "test_attention.py:" in remark
    assert_agrees(with_gradients(attend), *args)


def layers_of(attend, lib=jax, **options):
    def layer(x, weights):
        q, k, v = weights
        return lib.numpy.tanh(x + attend(x * q, k, v).reshape(x.shape)), None

    return lambda x, *weights: lib.lax.scan(layer, x, weights, **options)[0]


@pytest.mark.parametrize(
    ("attend", "options", "kernels"),
    [
        (SPELLINGS["jax.nn, causal with bias"], {}, 3),
        (SPELLINGS["jax.nn, lengths and window"], {"reverse": True}, 3),
        (SPELLINGS["linen"], {}, 3),
        (SPELLINGS["equinox"], {}, 3),
        (SPELLINGS["live peak"], {}, 3),
        (SPELLINGS["capped"], {}, 3),
        (SPELLINGS["all at once"], {}, 3),
        (jax.checkpoint(SPELLINGS["linen"]), {}, 4),
        (lambda q, k, v: linen.dot_product_attention(q, k, v, mask=k[0, :, 0, 0] > 0), {}, 3),
        (SPELLINGS["dropout"], {}, 3),
        (SPELLINGS["linen, dropout"], {}, 3),
        (NEAR_MISSES["masked only on the way there"], {}, 0),
    ],
)
def test_inside_scan(rng, attend, options, kernels):
    step, args = with_gradients(layers_of(attend, **options)), [operands(rng)[0], *operands(rng, layers=[2])]
    count, remarks = kernels_and_remarks(step, *args)
    # A loop's body is written out twice.
    assert count == 2 * kernels
    assert bool(remarks) == (not kernels)
    assert_agrees(step, *args, tolerance=3e-5)


def causal_layers(lib, x, *weights):
    model = layers_of(lambda *args: lib.nn.dot_product_attention(*args, is_causal=True), lib)
    return lib.value_and_grad(lambda *args: model(*args).sum(dtype="float32"), (0, 1, 2, 3))(x, *weights)


def test_memory_inside_scan_is_linear_in_the_sequence_length():
    def programs(length):
        x, q, k = (
            shaped(*outer, length, heads, 64, dtype="bfloat16")
            for *outer, heads in [(1, 8), (4, 1, 8), (4, 1, 2)]
        )
        return both_programs(causal_layers, x, q, k, k)

    (short, _), (long, own) = programs(4096), programs(16384)
    assert long.scratch_bytes <= 4.1 * short.scratch_bytes
    assert templates(long)["attention_nv2"] <= templates(own)["attention_nv2"]
    assert not any(name.startswith("matmul") for name in templates(long))


@pytest.mark.parametrize("in_scan", [False, True])
def test_a_capped_16_bit_softmax_under_vmap_stores_no_scores(in_scan):
    def head(q, k, v):
        scores = capped(jnp.einsum("qd,kd->qk", q, k).astype(np.float32) / 8, 50.0)
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape, bool)), scores, -2.3e38)
        return times_inverse(jnp.reciprocal)(scores).astype(v.dtype) @ v

    attend, x = jax.vmap(head), shaped(4, 8192, 64, dtype="bfloat16")
    args = [x, *[shaped(2, *x.shape, dtype="bfloat16")] * 3] if in_scan else [x] * 3
    program = from_jax(with_gradients(layers_of(attend) if in_scan else attend), *args)
    assert program.scratch_bytes < 2 * 8192**2
    assert not any(name.startswith("matmul") for name in templates(program))


@pytest.mark.parametrize("key_heads", [2, 8])
def test_it_costs_what_our_own_api_does(key_heads):
    def step(lib, *args):
        out, pull_back = lib.vjp(lambda *args: lib.nn.dot_product_attention(*args, is_causal=True), *args)
        return out, *pull_back(out)

    q, k = (shaped(4, 1024, heads, 64, dtype="bfloat16") for heads in (8, key_heads))
    plugin, own = both_programs(step, q, k, k)
    assert templates(plugin) <= templates(own)
    assert plugin.scratch_bytes <= own.scratch_bytes


def test_a_weight_gradient_is_stored_by_its_product():
    step = jax.grad(lambda w, x: lax.tanh(x @ w).sum())
    assert not templates(from_jax(step, shaped(2048, 4096), shaped(512, 2048)))["map"]
