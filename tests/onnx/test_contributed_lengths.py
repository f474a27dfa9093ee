"""onnxruntime's attention operators at lengths that vary."""

import numpy as np
import onnx
import pytest

import vktrace
from tests.onnx.building import build, second_opinion

ENCODER = """(int32[1,T] ids, int32[1,T] mask) => (float[1,T,16] y) {
    x, ends = com.microsoft.EmbedLayerNormalization(ids, , table, table, , gain, gain, mask)
    a = com.microsoft.Attention<num_heads = 2>(x, joint, joint_bias, ends)
    b = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(a, a, x, , mask)
    c = com.microsoft.MatMulNBits<K = 16, N = 16, bits = 4, block_size = 16>(b, levels, gain)
    y = com.microsoft.SkipLayerNormalization(c, x, gain)
}"""
# The lengths come from the mask, as onnxruntime's model builder has it.
DECODER = """(float[1,T,64] x, int32[1,S] mask, float[1,1,P,16] keys, float[1,1,P,16] values)
    => (float[1,T,32] y, float[1,1,S,16] new_keys, float[1,1,S,16] new_values)
    <int64[1] axes = {1}, int64 second = {1}, int32 one = {1}> {
    count = ReduceSum<keepdims = 0>(mask, axes)  last = Sub(count, one)
    shape = Shape(mask)  length = Gather(shape, second)  total = Cast<to = 6>(length)
    y, new_keys, new_values = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, do_rotary = 1> (x, , , keys, values, last, total, angles, angles)
}"""


@pytest.fixture
def check(rng):
    shapes = {"table": (64, 16), "gain": (16,), "joint": (16, 48), "joint_bias": (48,), "angles": (64, 8)}
    weights = {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}

    def run(text, calls):
        """How many programs the calls take."""
        proto = build(text, levels=rng.integers(0, 256, (16, 1, 8), np.uint8), **weights)
        proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        model, counters = vktrace.onnx.load(proto), vktrace.devices()[0].counters
        before = counters.recordings
        for inputs in calls:
            for actual, expected in zip(
                model.run(inputs).values(), second_opinion(proto, inputs), strict=True
            ):
                np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, strict=True)
        return counters.recordings - before

    return run


def test_an_optimised_encoder_shares_programs_among_lengths(check, rng):
    calls = [
        {"ids": rng.integers(0, 64, (1, n), np.int32), "mask": np.int32([np.arange(n) < n - 2])}
        for n in range(35, 46)
    ]
    assert check(ENCODER, calls) <= 3


def test_a_growing_cache_of_grouped_queries_shares_programs(check, rng):
    def step(past):
        keys, values = rng.standard_normal((2, 1, 1, past, 16), np.float32)
        x = rng.standard_normal((1, 1, 64), np.float32)
        return {"x": x, "mask": np.ones((1, past + 1), np.int32), "keys": keys, "values": values}

    assert check(DECODER, map(step, range(35, 46))) <= 3
