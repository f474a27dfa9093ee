"""Attention with dropout, against the same program with its scores stored."""

import ml_dtypes
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.foreign import unrecognised
from tests.compiler.templates.test_attention import check, lower_triangle, with_gradients  # noqa: F401
from vktrace import nn, random


def coins(shape):
    return random.bernoulli(random.PRNGKey(3), 0.8, shape)


def selected(w):
    return jnp.where(coins(w.shape), w / 0.8, 0)


def shared_by_heads(w):
    return w * (coins((1, *w.shape[1:])).astype(w.dtype) / 0.8)


SPELLINGS = [
    selected,
    shared_by_heads,
    lambda w: w * coins(w.shape) / 0.8,
    lambda w: jnp.where(~coins(w.shape), 0, w) * 1.25,
    lambda w: w * jnp.where(coins(w.shape), 1.25, 0),
    lambda w: w * coins(w.shape[-1:]).astype(np.int32) * coins((*w.shape[:-1], 1)),
]


def attention(drop, visible=lower_triangle):
    def attend(q, k, v):
        scores = jnp.matmul(q, k.mT, preferred_element_type=np.float32) / 4
        return drop(nn.softmax(jnp.where(visible(scores), scores, -np.inf))).astype(v.dtype) @ v

    return attend


def operands(rng, dtype=np.float32, queries=40, keys=70):
    return [rng.standard_normal((2, length, 16)).astype(dtype) for length in (queries, keys, keys)]


def written_out(function):
    def run(*arrays):
        with unrecognised():
            return with_gradients(function)(*arrays)

    return run


@pytest.mark.parametrize("differentiate", [with_gradients, written_out])
@pytest.mark.parametrize("drop", SPELLINGS)
def test_every_spelling_keeps_its_meaning(check, rng, drop, differentiate):  # noqa: F811
    check(differentiate(attention(drop)), operands(rng, queries=8, keys=33), kernel_count=1)
    program = vktrace.jit(differentiate(attention(drop))).lower(*operands(rng))
    assert sum(dispatch.kernel.name.startswith("attention") for dispatch in program.dispatches) == 3


@pytest.mark.parametrize("drop, dtype", [(selected, np.float16), (shared_by_heads, ml_dtypes.bfloat16)])
def test_every_tier_drops_the_same_weights(check, rng, tier, drop, dtype):  # noqa: F811
    check(with_gradients(attention(drop)), operands(rng, dtype), tier, kernel_count=3)


def test_a_gradient_alone_shows_the_dropout(check, rng):  # noqa: F811
    check(lambda *xs: written_out(attention(selected))(*xs)[1], operands(rng), kernel_count=2)


@pytest.mark.parametrize("queries, keys", [(40, 70), (3, 9000)])
@pytest.mark.parametrize("drop", [lambda w, mask: jnp.where(mask, w, 0), jnp.multiply])
def test_only_a_selection_clears_a_row_of_nan(check, rng, drop, queries, keys):  # noqa: F811
    """The first row sees no key, and the second has an infinite score."""
    rows = np.arange(queries)[:, None]
    visible = (rows > 0) & (np.arange(keys) % 3 > 0)

    def kept():
        return (rows > 1) & (jnp.arange(keys) % 2 > 0)

    q, k, v = operands(rng, queries=queries, keys=keys)
    q[:, 1, 0] = np.inf
    check(attention(lambda w: drop(w, kept()), lambda _: visible), [q, k, v])


def test_the_random_bits_are_hashed_once(rng):
    program = vktrace.jit(with_gradients(attention(selected))).lower(*operands(rng))
    assert sum("threefry_mixed" in dispatch.operations for dispatch in program.dispatches) == 1
