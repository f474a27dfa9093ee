import math

import ml_dtypes
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace import nn
from vktrace.transforms import attention_pattern

TOLERANCES = {np.float32: 1e-5, np.float16: 2e-3, ml_dtypes.bfloat16: 1.5e-2}


def operands(rng, dtype, queries=96, keys=96, features=32, heads=2, key_heads=2):
    shapes = [(2, queries, heads, features), (2, keys, key_heads, features), (2, keys, key_heads, features)]
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def with_gradients(function):
    def run(q, k, v):
        out, pull_back = vktrace.vjp(function, q, k, v)
        return out, *pull_back((jnp.arange(out.size) % 7 - 3).reshape(out.shape).astype(out.dtype))

    return run


@pytest.fixture
def check(monkeypatch):
    """Compares with the same function on NumPy in float32, with attention left as it was spelled."""

    def compare(function, arrays, device=None, kernel_count=1):
        jitted = vktrace.jit(lambda *arrays: function(*arrays), device=device)
        names = [dispatch.kernel.name for dispatch in jitted.lower(*arrays).dispatches]
        assert sum(name.startswith("attention") for name in names) == kernel_count
        got = vktrace.tree.leaves(jitted(*arrays))
        with monkeypatch.context() as patch:
            patch.setattr(attention_pattern, "MIN_KEYS", math.inf)
            reference = vktrace.jit(lambda *arrays: function(*arrays), device=vktrace.devices()[-1])
            expected = vktrace.tree.leaves(reference(*(x.astype(np.float32) for x in arrays)))
        for ours, theirs in zip(got, expected, strict=True):
            ours, theirs = np.asarray(ours).astype(np.float32), np.asarray(theirs)
            np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
            difference = np.linalg.norm(np.nan_to_num(ours - theirs)) / np.linalg.norm(np.nan_to_num(theirs))
            assert difference < TOLERANCES[arrays[0].dtype.type]
        return names

    return compare


def lower_triangle(scores):
    return jnp.tril(jnp.ones(scores.shape[-2:], bool))


def by_einsum(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
    weights = nn.softmax(jnp.where(lower_triangle(scores), scores, -jnp.inf).astype(np.float32))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def by_operator(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    scores = 0.2 * (q @ k.swapaxes(-1, -2))
    scores = (1 - lower_triangle(scores).astype(q.dtype)) * -1e4 + scores
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) @ v


def keys_first(q, k, v):
    scores = jnp.einsum("bkhd,bqhd->bkqh", k.astype(np.float32), q.astype(np.float32))
    hidden = np.triu(np.ones((k.shape[1], q.shape[1]), bool), 40)[:, :, None]
    weights = nn.softmax(jnp.where(hidden, -1e9, scores) / jnp.sqrt(32.0), axis=1)
    return jnp.einsum("bkhd,bkqh->bqhd", v, weights.astype(v.dtype))


def grouped(q, k, v):
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q.reshape(*q.shape[:2], 2, -1, q.shape[-1]) * 0.25, k)
    scores = scores - 0.1 * jnp.abs(jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])).astype(q.dtype)
    return jnp.einsum("bhgqk,bkhd->bqhgd", nn.softmax(scores), v)


def under_vmap(q, k, v):
    return vktrace.vmap(vktrace.vmap(lambda q, k, v: nn.softmax(q @ k.T / 4) @ v, 1, 1))(q, k, v)


@pytest.mark.parametrize("spelling", [by_einsum, by_operator, keys_first, grouped, under_vmap])
@pytest.mark.parametrize("length", [96, 128])
def test_spelled_out_attention_is_one_kernel(check, rng, spelling, length):
    names = check(spelling, operands(rng, np.float16, length, length, heads=4 if spelling is grouped else 2))
    assert not any(name.startswith("matmul") for name in names)
    # Workgroup matrices store rows a constant stride apart, so a block that spans two heads takes a copy.
    needs_copy = "attention_nv2" in names and spelling is grouped and length % 64 > 0
    assert names[-1 - needs_copy].startswith("attention")


@pytest.mark.parametrize("dtype", list(TOLERANCES))
@pytest.mark.parametrize(("queries", "keys", "features"), [(192, 192, 64), (75, 133, 20)])
def test_every_tier_attends_forward_and_backward(check, tier, rng, dtype, queries, keys, features):
    names = check(with_gradients(by_einsum), operands(rng, dtype, queries, keys, features), tier, 3)
    has_matrices = any(shape.dtype == np.dtype(dtype).name for shape in tier.target.matrix_shapes)
    assert (f"attention_{tier.target.preferred_matmul}" if has_matrices else "attention_portable") in names


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "local_window_size": 20},
        {"key_value_seq_lengths": np.array([0, 70]), "bias": np.linspace(-2, 2, 160)},
    ],
    ids=["plain", "window", "lengths"],
)
def test_dot_product_attention_with_grouped_heads(check, tier, rng, options):
    arrays = operands(rng, np.float16, 160, 160, heads=4)
    check(with_gradients(lambda q, k, v: nn.dot_product_attention(q, k, v, **options)), arrays, tier, 3)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_16_bit_softmax_is_recognised_under_grad(check, rng, dtype):
    check(with_gradients(under_vmap), operands(rng, dtype), kernel_count=3)


@pytest.mark.parametrize("dtype", list(TOLERANCES))
def test_the_gradient_for_a_single_query(check, tier, rng, dtype):
    check(with_gradients(nn.dot_product_attention), operands(rng, dtype, 1, 70, 24), tier)


def test_wide_heads(check, tier, rng):
    check(with_gradients(by_einsum), operands(rng, np.float16, 64, 64, 128, 1, 1), tier, 3)


def test_a_row_with_no_visible_key_is_nan_as_when_spelled_out(check, tier, rng):
    def strictly_causal(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4
        visible = jnp.arange(96)[:, None] > jnp.arange(96)
        return jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(jnp.where(visible, scores, -jnp.inf)), v)

    check(strictly_causal, operands(rng, np.float16), tier)


@pytest.mark.parametrize("keys", [1000, 5000])
def test_decoding_splits_many_keys(check, rng, keys):
    def decode(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4
        scores = jnp.where(jnp.arange(keys) < 700, scores, -jnp.inf)
        return jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores), v)

    names = check(decode, operands(rng, np.float16, 1, keys))
    assert names[-1].startswith("attention") == (keys == 1000)


def test_higher_derivatives_and_learned_biases_use_the_decomposed_rule(check, rng):
    def second_order(q, k, v):
        slope = vktrace.grad(lambda q: (by_einsum(q, k, v) ** 2).sum())
        return vktrace.grad(lambda q: (slope(q) ** 2).sum())(q), vktrace.jvp(slope, (q,), (v,))[1]

    def learned(q, k, v):
        return vktrace.grad(lambda bias: nn.dot_product_attention(q, k, v, bias).sum())(q[0, :, 0])

    arrays = operands(rng, np.float32, 32, 32)
    check(second_order, arrays, kernel_count=2)
    check(learned, arrays, kernel_count=0)


def test_a_learned_bias_under_a_spelled_out_softmax(check, rng):
    def learned(q, k, v):
        q, k, v = (x[0, :, 0] for x in (q, k, v))
        return vktrace.grad(lambda bias: ((nn.softmax(bias + q @ k.T / 4) @ v) ** 2).sum())(k[:, 0])

    check(learned, operands(rng, np.float32), kernel_count=0)


@pytest.mark.parametrize(
    ("between", "is_attention"),
    [
        (lambda scores: nn.softmax(scores, axis=-2), False),
        (lambda scores: nn.softmax(scores * jnp.arange(96) / 96), False),
        (lambda scores: nn.softmax(scores.reshape(2, 2, 48, 192)).reshape(scores.shape), False),
        (lambda scores: nn.softmax(scores.swapaxes(1, 2).reshape(scores.shape)), False),
        (lambda scores: nn.softmax(scores).swapaxes(0, 1), True),
        (lambda scores: nn.softmax(scores.swapaxes(2, 3)), True),
    ],
)
def test_lookalikes_keep_their_meaning(check, rng, between, is_attention):
    def function(q, k, v):
        return jnp.einsum("bhqk,bkhd->bqhd", between(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)

    check(function, operands(rng, np.float32), kernel_count=int(is_attention))


def test_memory_is_linear_in_the_sequence_length(tier):
    def scratch(length):
        x = vktrace.ShapeDtypeStruct((1, length, 4, 64), np.float16)
        step = with_gradients(lambda q, k, v: nn.dot_product_attention(q, k, v, is_causal=True))
        return vktrace.jit(step, device=tier).lower(x, x, x).scratch_bytes

    assert scratch(16384) <= 4.5 * scratch(4096)


@pytest.mark.parametrize("dtype", list(TOLERANCES))
@pytest.mark.parametrize(
    ("queries", "keys", "features"), [(1, 40, 8), (3, 333, 20), (4, 2100, 32), (7, 130, 64)]
)
def test_a_few_queries_attend_to_a_partly_filled_cache(check, rng, dtype, queries, keys, features):
    def decode(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / -4
        scores = jnp.where(jnp.arange(keys) <= keys // 2 + jnp.arange(queries)[:, None], scores, -jnp.inf)
        return jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores), v)

    assert check(decode, operands(rng, dtype, queries, keys, features)).count("rows") <= 1


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_a_scale_need_not_be_positive(check, tier, rng, scale):
    check(lambda q, k, v: nn.dot_product_attention(q, k, v, scale=scale), operands(rng, np.float16), tier)


def test_a_constant_mask_and_a_ragged_length_need_no_other_kernel(check, tier, rng):
    assert len(check(by_einsum, operands(rng, np.float16, 197, 197, 64), tier)) == 1


def test_a_mask_that_is_an_argument_is_read_anew(tier, rng):
    q, k, v = operands(rng, np.float16, 160, 160)
    attend = vktrace.jit(lambda mask: nn.dot_product_attention(q, k, v, mask=mask), device=tier)
    for visible in (10, 160):
        expected = nn.dot_product_attention(
            *(x.astype(np.float32) for x in (q, k[:, :visible], v[:, :visible]))
        )
        np.testing.assert_allclose(
            attend(np.tile(np.arange(160) < visible, (1, 1, 160, 1))), expected, atol=4e-3
        )


def test_a_transposed_cotangent_is_stored_in_order_by_its_product(check, rng):
    def gradients(q, k, v):
        cotangent = (k[0, :32, 0] @ q.reshape(-1, 32).T[:, :192]).T.reshape(2, 96, 1, 32)
        return vktrace.vjp(nn.dot_product_attention, q, k, v)[1](cotangent)

    arrays = operands(rng, np.float32, heads=1, key_heads=1)
    check(gradients, arrays, kernel_count=3)
    (storing,) = (d for d in vktrace.jit(gradients).lower(*arrays).dispatches if "rearranged" in d.operations)
    assert "matmul" in storing.operations
