"""Spellings of attention under vktrace's own transformations, and the remarks on those that stay unfused."""

import jax
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.lowering import f32, lower
from vktrace import lax, nn

LENGTH = 48
CAUSAL = np.tril(np.ones((LENGTH, LENGTH), bool))


def rows(x):
    return x.sum(-1, keepdims=True)


def row_peaks(x):
    return x.max(-1, keepdims=True)


def softmax(lib, scores, peak=row_peaks, normalise=lambda powers: powers / rows(powers)):
    return normalise(lib.numpy.exp(scores - peak(scores)))


def as_jax_writes_it(lib, scores):
    return softmax(lib, scores, lambda x: lib.lax.stop_gradient(lib.numpy.maximum(-np.inf, row_peaks(x))))


def with_own_rule(lib, scores):
    own = lib.custom_jvp(lambda x: softmax(lib, x))
    own.defjvps(lambda tangent, out, x: out * (tangent - rows(out * tangent)))
    return own(scores)


def all_at_once(lib, scores):
    keys = lib.numpy.arange(scores.shape[-1])
    scores = lib.numpy.where(keys % 3 > 0, 3 * lib.numpy.tanh((scores + keys / len(keys)) / 3), -np.inf)
    return softmax(
        lib, scores, lambda x: x.max(-1, keepdims=True, initial=-np.inf), lambda e: rows(e) ** -1 * e
    )


SPELLINGS = {
    "maximum": as_jax_writes_it,
    "initial": lambda lib, s: softmax(lib, s, lambda x: lib.numpy.max(x, -1, initial=-np.inf)[..., None]),
    "one over": lambda lib, s: softmax(lib, s, normalise=lambda e: e * (1 / rows(e))),
    "reciprocal": lambda lib, s: softmax(lib, s, normalise=lambda e: e * lib.numpy.reciprocal(rows(e))),
    "float power": lambda lib, s: softmax(lib, s, normalise=lambda e: e * rows(e) ** -1.0),
    "repeated": lambda lib, s: (
        lib.numpy.exp(s / 2 - row_peaks(s / 2)) / rows(lib.numpy.exp(s / 2 - row_peaks(s / 2)))
    ),
    "checkpoint": lambda lib, s: lib.checkpoint(lambda x: lib.nn.softmax(lib.numpy.where(CAUSAL, x, -1e9)))(
        s
    ),
    "jit": lambda lib, s: lib.jit(lambda x: as_jax_writes_it(lib, x))(s),
    "custom_jvp": with_own_rule,
    "capped": lambda lib, s: lib.nn.softmax(lib.numpy.tanh(s * 0.25) * 4),
    "all at once": all_at_once,
}


def both_passes(lib, spelling, around=lambda lib, attend: attend):
    def attend(q, k, v):
        return spelling(lib, q @ k.mT) @ v

    def run(*operands):
        out, pull_back = lib.vjp(around(lib, attend), *operands)
        return out, *pull_back(lib.numpy.cos(out))

    return run


def in_scan(lib, attend):
    return lambda q, k, v: lib.lax.scan(lambda x, layer: (attend(x, *layer), None), q[0], (k, v))[0]


def check(rng, spelling, *around):
    operands = rng.standard_normal((3, 2, LENGTH, 8), np.float32)
    step = vktrace.jit(both_passes(vktrace, spelling, *around))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(both_passes(jax, spelling, *around))(*operands)
    for ours, theirs in zip(step(*operands), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())
    program = step.lower(*operands)
    names = [dispatch.kernel.name for dispatch in program.dispatches]
    assert sum(name.startswith("attention") for name in names) >= 3
    assert not any(name.startswith("matmul") for name in names)
    assert not attention_remarks(program)


def attention_remarks(program):
    return [remark for remark in program.remarks if remark.startswith("Attention")]


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=list(SPELLINGS))
def test_both_passes_fuse(rng, spelling):
    check(rng, spelling)


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "custom_jvp"])
def test_it_is_recognised_before_it_is_differentiated(name):
    graph = vktrace.make_graph(both_passes(vktrace, SPELLINGS[name]))(*[f32(LENGTH, 8)] * 3)
    assert "attention_backward" in {node.primitive.name for node in graph.nodes}


@pytest.mark.parametrize(
    "around",
    [lambda lib, attend: lib.vmap(attend), in_scan, lambda lib, attend: lib.checkpoint(attend)],
    ids=["vmap", "scan", "checkpoint"],
)
def test_inside_other_transformations(rng, around):
    check(rng, all_at_once, around)
    program = lower(both_passes(vktrace, all_at_once, around), *[f32(2, 4096, 8)] * 3)
    assert program.scratch_bytes < 4096**2 // 4


def test_the_rest_of_the_graph_keeps_its_derivatives_at_ties(rng):
    def loss(q, floored):
        return (as_jax_writes_it(vktrace, q @ q.T) @ q).sum() + jnp.maximum(-np.inf, floored).sum()

    slopes = vktrace.jit(vktrace.grad(loss, (0, 1)))(
        np.ones((LENGTH, 8), np.float32), np.float32([-np.inf, 1])
    )
    np.testing.assert_array_equal(slopes[1], [0.5, 1])


NEAR_MISSES = {
    "clipped": (lambda s, v: jnp.minimum(nn.softmax(s), 0.5) @ v, "with or without dropout"),
    "pruned": (lambda s, v: jnp.where((w := nn.softmax(s)) > 0.01, w, 0) @ v, "needs its weights"),
    "two kinds of mask": (
        lambda s, v: jnp.where(CAUSAL, nn.softmax(s), 0) * (s > 0) @ v,
        "another multiplies",
    ),
    "returned": (lambda s, v: ((w := nn.softmax(s)) @ v, w), "the caller needs its weights"),
    "read": (lambda s, v: (w := nn.softmax(s)) @ v + w.max(), "`reduce_max` at test_attention_pattern.py"),
    "unknown operation": (lambda s, v: nn.softmax(jnp.sin(s) + CAUSAL) @ v, "pass through `sin`"),
    "array of scales": (lambda s, v: nn.softmax(s * v[:, 0]) @ v, "scales its scores by an array"),
    "no peak": (lambda s, v: (e := jnp.exp(s)) / rows(e) @ v, "does not subtract the maximum"),
    "wide": (lambda s, v: nn.softmax(s) @ jnp.tile(v, 40), "320 features"),
    "two values": (lambda s, v: (w := nn.softmax(s)) @ v + w @ (v * v), "more than one array"),
    "logsumexp": (lambda s, v: jnp.exp(nn.log_softmax(s)) @ v, "not multiplied by its powers"),
    "learned bias": (
        lambda s, v: vktrace.vjp(lambda b: nn.softmax(v @ v.T + b) @ (v * v), s)[0],
        "bias",
    ),
}


@pytest.mark.parametrize(("function", "reason"), NEAR_MISSES.values(), ids=list(NEAR_MISSES))
def test_a_near_miss_names_its_reason_and_its_line(function, reason):
    (remark,) = attention_remarks(lower(lambda q, k, v: function(q @ k.T, v), *[f32(LENGTH, 8)] * 3))
    assert reason in remark
    assert f"See test_attention_pattern.py:{function.__code__.co_firstlineno}," in remark


def test_layers_from_one_line_share_a_remark():
    def model(x, k, v):
        for _ in range(3):
            x = NEAR_MISSES["clipped"][0](x @ k.T, v)
        return x.sum()

    assert len(attention_remarks(lower(vktrace.grad(model, (0, 1, 2)), *[f32(LENGTH, 8)] * 3))) == 1


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits: nn.log_softmax(logits)[:, 0].sum(),
        lambda logits: jnp.log(nn.softmax(logits)[:, 0]).sum(),
        lambda logits: (nn.logsumexp(30 * jnp.tanh(logits / 30), -1) - logits[:, 0]).sum(),
        lambda logits: (nn.softmax(logits) * lax.stop_gradient(logits)).sum(),
    ],
)
def test_a_classifier_gets_no_remark(loss):
    def model(x, hidden, last, bias):
        return loss(nn.silu(x @ hidden) @ last.T + bias)

    step = vktrace.value_and_grad(model, (0, 1, 2, 3))
    assert not attention_remarks(lower(step, f32(64, 100), f32(100, 100), f32(100, 100), f32(100)))
