"""Random spellings of attention, and of programs that are nearly attention, with their operands.

Queries and keys are small whole numbers times a power of two, so their products are exact at any size.
"""

import contextlib
import math
import random

import numpy as np

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.foreign import in_two_scans, unrecognised, wide_product
from vktrace import lax, nn
from vktrace.core.dtypes import BFLOAT16, FLOAT16, FLOAT32

LARGEST = float(np.finfo(np.float32).max)
# The rounding of a weight, with room for a few steps.
TOLERANCES = {FLOAT32: 2e-5, FLOAT16: 2e-3, BFLOAT16: 1.6e-2}
SIZES = [(1, 40), (3, 333), (2, 2100), (9, 64), (20, 31), (33, 32), (64, 96), (75, 133), (16, 2200)]
SIZES += [(64, 256), (70, 300), (130, 400), (257, 257)]


def _softmax(scores, axis, total=lambda x, axis: x.sum(axis, keepdims=True)):
    powers = jnp.exp(scores - lax.stop_gradient(scores.max(axis, keepdims=True)))
    return powers / total(powers, axis)


def _with_live_peak(scores, axis):
    powers = jnp.exp(scores - scores.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _times_inverse(invert):
    def softmax(scores, axis):
        powers = jnp.exp(scores - scores.max(axis, keepdims=True, initial=-np.inf))
        return powers * invert(powers.sum(axis, keepdims=True))

    return softmax


def _in_checkpoint(scores, axis):
    return vktrace.checkpoint(lambda scores: nn.softmax(scores * 0.5, axis))(scores * 2)


def _other(axis):
    return -3 - axis


def _with_rule(pull_back):
    """`pull_back` takes the weights, their cotangent, and a function that sums over the keys."""

    def softmax(scores, axis):
        def backward(weights, cotangent):
            return (pull_back(weights, cotangent, lambda x: x.sum(axis, keepdims=True)),)

        own = vktrace.custom_vjp(lambda scores: nn.softmax(scores, axis))
        own.defvjp(lambda scores: (nn.softmax(scores, axis),) * 2, backward)
        return own(scores)

    return softmax


SOFTMAXES = [nn.softmax, nn.softmax, _softmax, _with_live_peak]
SOFTMAXES += [_with_rule(lambda y, g, total: g * y - y * total(g * y))]
SOFTMAXES += [_times_inverse(jnp.reciprocal), _times_inverse(lambda total: total**-1.0), _in_checkpoint]
NEAR_MISSES = [
    _times_inverse(lambda total: total**-2.0),
    lambda s, axis: nn.softmax(jnp.tanh(jnp.tanh(s)), axis),
    lambda s, axis: nn.softmax(jnp.broadcast_to(s[..., :1, :], s.shape), axis),
    _with_rule(lambda y, g, total: y * (g + total(g * y))),
    _with_rule(lambda y, g, total: y * (g - total(g * y)[::-1] / 2)),
    _with_rule(lambda y, g, total: y * (g - total(g * y)) * (g > 0.3)),
    _with_rule(lambda y, g, total: y * (g - total(g * y)) * (np.arange(g.shape[-1]) % 2).astype(g.dtype)),
    lambda s, axis: nn.softmax(s, _other(axis)),
    lambda s, axis: nn.softmax(s, (-2, -1)),
    lambda s, axis: _softmax(s, axis, lambda x, axis: lax.stop_gradient(x.sum(axis, keepdims=True))),
    lambda s, axis: _softmax(s, axis, lambda x, axis: lax.stop_gradient(x).sum(axis, keepdims=True)),
    lambda s, axis: _softmax(s, axis, lambda x, axis: x.sum(axis, keepdims=True) + 1),
    lambda s, axis: _softmax(s, axis, lambda x, axis: (x * 2).sum(axis, keepdims=True)),
    lambda s, axis: _softmax(s, axis, lambda x, axis: x.max(axis, keepdims=True) * x.shape[axis]),
    lambda s, axis: _softmax(s, axis, lambda x, axis: x.sum(axis, keepdims=True)[::-1] + 0.5),
    lambda s, axis: (
        (e := jnp.exp(s - abs(s).max(axis, keepdims=True) + 9)) / (e.sum(axis, keepdims=True) + 1)
    ),
    lambda s, axis: (
        (e := jnp.exp((t := jnp.clip(s, -9, 9)) - t.min(axis, keepdims=True))) / e.sum(axis, keepdims=True)
    ),
    lambda s, axis: (e := jnp.exp(jnp.clip(s, -9, 9))) / e.sum(axis, keepdims=True),
    lambda s, axis: nn.softmax(lax.stop_gradient(s), axis),
    lambda s, axis: lax.stop_gradient(nn.softmax(s, axis)),
    lambda s, axis: nn.softmax(s * (jnp.arange(s.shape[-1]) % 2 * 0.5 + 0.5), axis),
    lambda s, axis: nn.softmax(3 - s, axis),
    lambda s, axis: nn.softmax(jnp.clip(s, -99, 99).astype(np.int32).astype(np.float32), axis),
    lambda s, axis: nn.softmax(s.mT.reshape(s.shape), axis),
    lambda s, axis: nn.softmax(s.mT.reshape(s.shape).mT.reshape(s.shape), axis),
    lambda s, axis: nn.softmax(s, axis).mT.reshape(s.shape),
    lambda s, axis: nn.softmax(s, axis) * (jnp.arange(s.shape[-1]) % 3 > 0),
    lambda s, axis: nn.softmax(s, axis)[..., ::-1],
]


def _coins(shape):
    return vktrace.random.bernoulli(vktrace.random.PRNGKey(1), 0.7, shape)


DROPOUTS = [
    lambda w: jnp.where(_coins(w.shape), w / 0.8, 0),
    lambda w: jnp.where(~_coins(w.shape), 0, w) * 1.25,
    lambda w: w * (_coins(w.shape[-2:]).astype(w.dtype) / 0.8),
    lambda w: w * _coins(w.shape).astype(np.int32),
    lambda w: jnp.where(_coins((*w.shape[:-1], 1)), w, 0),
    lambda w: w * 0.5,
]


class Attention:
    """`arguments` are q, k, v, a bias and a length for each sequence."""

    def __init__(self, seed, has_specials):
        self.rng = rng = random.Random(seed)
        self.dtype = rng.choice([FLOAT32, FLOAT32, FLOAT16, FLOAT16, BFLOAT16])
        self.queries, self.keys = rng.choice(SIZES)
        self.features, self.outputs = rng.choice(
            [(2, 2), (8, 8), (20, 20), (32, 8), (64, 64), (64, 64), (128, 128), (200, 4), (4, 256), (260, 4)]
        )
        self.batch, self.heads, self.group = rng.choice(
            [(1, 1, 1), (2, 1, 1), (1, 2, 1), (2, 2, 1), (1, 2, 2), (1, 3, 2)]
        )
        self.is_near_miss = rng.random() < 0.25
        self.softmax = rng.choice(NEAR_MISSES if self.is_near_miss else SOFTMAXES)
        self.has_specials, self.has_keys_first = has_specials, rng.random() < 0.25
        self.layout = rng.choice(["einsum", "einsum", "operator", "vmap", "broadcast"])
        self.widens = rng.random() < 0.3
        self.differentiated = rng.choice([(), (), (), (0, 1, 2), (0, 1, 2), (1,), (0, 3)])
        self.scale, self.added = 1.0, []
        self.modifiers = [self._modifier() for _ in range(rng.choice([0, 1, 2, 2, 3]))]
        if rng.random() < 0.3:
            self.modifiers.insert(rng.randint(0, len(self.modifiers)), self._cap())
        self.arguments = self._arguments()
        # Whether the backward pass is written out before the compiler sees it, and in a loop of its own.
        self.is_foreign = rng.random() < 0.5
        self.is_in_scans = self.is_foreign and self.differentiated == (0, 1, 2) and rng.random() < 0.4
        self.drop = rng.choice(DROPOUTS) if rng.random() < 0.25 else lambda weights: weights

    def _visible(self):
        """A function of the lengths."""
        rng, is_traced = self.rng, self.rng.random() < 0.5
        offset, reach = rng.choice([0, 0, -1, self.keys - self.queries]), rng.choice([1, 20])
        kind = rng.choice(["causal", "causal", "window", "padding", "left padding", "stripes"])

        def visible(lengths):
            arange = jnp.arange if is_traced else np.arange
            rows, columns = arange(self.queries)[:, None] + offset, arange(self.keys)
            return {
                "causal": columns <= rows,
                "window": abs(columns - rows) <= reach,
                "padding": columns < lengths,
                "left padding": columns >= lengths,
                "stripes": (columns + rows) % 3 > 0,
            }[kind]

        return visible

    def _cap(self):
        cap = self.rng.choice([0.5, 4, 32, -8])
        return lambda s, *_: cap * jnp.tanh(s / cap)

    def _modifier(self):
        """A function of the scores, the bias and the lengths, all with their keys last."""
        rng = self.rng
        kind = rng.choice(
            ["scale", "scale", "divide", "where", "where", "where", "unless", "add", "add", "bias", "cancel"]
        )
        if kind in ("scale", "divide"):
            factor = rng.choice([0.125, 0.5, 1, -0.25, 0.25])
            self.scale *= abs(factor)
            return lambda s, *_: s * factor if kind == "scale" else s / (1 / factor)
        if kind == "bias":
            return lambda s, bias, _: bias + s
        if kind == "cancel":
            return lambda s, bias, _: s - 4096 * bias
        fills = [-1e9, -1e9, -1e4, -2000, -3, 1e9] + [
            *[-np.inf] * 5,
            -LARGEST,
            -0.7 * LARGEST,
            LARGEST,
        ] * self.has_specials
        visible, fill = self._visible(), rng.choice(fills)
        # Biases are added to each other first. Not even float64 shows what rounding does if these two cancel.
        if kind == "add" and not (abs(fill) == LARGEST and -fill in self.added):
            self.added.append(fill)
            return lambda s, _, lengths: s + jnp.where(visible(lengths), 0, fill)
        if kind == "unless":
            return lambda s, _, lengths: jnp.where(~visible(lengths), fill, s)
        return lambda s, _, lengths: jnp.where(visible(lengths), s, fill)

    def _arguments(self):
        rng, numbers = self.rng, np.random.default_rng(self.rng.getrandbits(32))
        size = 2.0 ** rng.choice([-2, -2, -2, -1, 0, 4, 12 if self.dtype == FLOAT16 else 20])
        q = numbers.integers(-3, 4, (self.batch, self.queries, self.heads * self.group, self.features)) * size
        k = numbers.integers(-3, 4, (self.batch, self.keys, self.heads, self.features)) * size
        v = numbers.standard_normal((self.batch, self.keys, self.heads, self.outputs))
        self.slope = self.scale * 3 * size
        bias = numbers.integers(-2, 3, self.keys).astype(np.float32)
        if rng.random() < 0.3 and size <= 1:  # The products make up for the largest bias.
            q[..., 0], k[..., 0], self.slope = 64, 64 * bias[:, None], self.scale * 128
        if self.has_specials and rng.random() < 0.2:
            x = rng.choice([q, k, v, v])
            x[-1, rng.choice([0, -1]), 0, -1] = rng.choice([np.nan, np.inf, -np.inf]) if x is v else np.nan
        lengths = numbers.integers(0, self.keys + 1, self.batch, np.int32)
        return [*(x.astype(self.dtype) for x in (q, k, v)), bias, lengths]

    def _weights(self, scores, bias, lengths):
        for modifier in self.modifiers:
            scores = modifier(scores, bias, lengths)
        return self.drop(self.softmax(scores.mT, -2).mT if self.has_keys_first else self.softmax(scores, -1))

    def _attend(self, q, k, v, bias, lengths):
        product = {"preferred_element_type": FLOAT32}
        q, k = (x.astype(FLOAT32) if self.widens else x for x in (q, k))
        if self.layout == "broadcast":
            q = q.reshape(*q.shape[:2], self.heads, self.group, -1)
            scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k, **product)
            weights = self._weights(scores, bias, lengths[:, None, None, None, None])
            return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v)
        k, v = (jnp.repeat(x, self.group, 2) for x in (k, v))
        if self.layout == "einsum":
            scores = jnp.einsum("bkhd,bqhd->bhqk", k, q, **product)
            weights = self._weights(scores, bias, lengths[:, None, None, None])
            return jnp.einsum("bkhd,bhqk->bqhd", v, weights.astype(v.dtype))

        def head(q, k, v, lengths):
            scores = wide_product(q, k.mT) if self.is_foreign else jnp.matmul(q, k.mT, **product)
            return self._weights(scores, bias, lengths).astype(v.dtype) @ v

        if self.layout == "vmap":
            return vktrace.vmap(vktrace.vmap(head, (1, 1, 1, None), 1))(q, k, v, lengths)
        return head(*(x.transpose(0, 2, 1, 3) for x in (q, k, v)), lengths[:, None, None, None])

    def __call__(self, *arguments):
        """The result, and then the gradients."""

        def slopes(out):
            return (jnp.arange(out.size).reshape(out.shape) % 3 - 1).astype(out.dtype)

        def loss(*arguments):
            out = self._attend(*arguments)
            return (out * slopes(out)).astype(FLOAT32).sum(), out

        if not self.differentiated:
            return [self._attend(*arguments)]
        with unrecognised() if self.is_foreign else contextlib.nullcontext():
            if self.is_in_scans:
                return in_two_scans(self._attend, arguments[:3], arguments[3:], slopes)
            gradients, out = vktrace.grad(loss, self.differentiated, has_aux=True)(*arguments)
        return [out, *gradients]

    def slack(self, results):
        """For each result, what rounding can do to the terms of its sum, and to the sum itself."""
        rows, score_slope = math.sqrt(self.queries * self.group), 2 * math.sqrt(self.outputs)
        slopes = [score_slope * self.slope, score_slope * self.slope * rows, rows, 4096 * score_slope * rows]
        terms = [4, *(2 * slopes[n] for n in self.differentiated)]
        sums = [np.abs(x[np.isfinite(x)]).max(initial=0) for x in results]
        return [TOLERANCES[self.dtype] * max(pair) for pair in zip(terms, sums, strict=True)]
