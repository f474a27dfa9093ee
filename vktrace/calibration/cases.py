"""A typical use of each template, in a size that occupies the device for a short time."""

import functools
from typing import Any

import numpy as np

import vktrace.numpy as jnp
from vktrace import lax, nn
from vktrace.calibration.bench import Case
from vktrace.calibration.rates import Rates
from vktrace.compiler.sizes import power_of_two_above
from vktrace.compiler.target import Target
from vktrace.core.dtypes import FLOAT16, FLOAT32
from vktrace.core.types import ArrayType
from vktrace.transforms.reverse import grad

# The microseconds that a case would take at the device's peak rates.
IDEAL_TIME = 500
HALF_TOLERANCE = 1e-2
# Products on matrices unroll from 32 slices on, so at this depth slices of 32 and of 64 compare fairly.
DEEPEST = 2048


def _attention(q: Any, k: Any, v: Any) -> Any:
    return nn.dot_product_attention(q, k, v, is_causal=q.shape[1] > 1)


def _attention_gradient(q: Any, k: Any, v: Any, cotangent: Any) -> Any:
    return grad(lambda *x: (_attention(*x) * cotangent).astype(FLOAT32).sum(), (0, 1, 2))(q, k, v)


def _depthwise(x: Any, w: Any) -> Any:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=x.shape[-1]
    )


def _case(name: str, function: Any, dtype: np.dtype, *shapes: tuple[int, ...], checked: int = 16) -> Case:
    types = tuple(ArrayType(shape, dtype) for shape in shapes)
    return Case(name, function, types, (), HALF_TOLERANCE if dtype == FLOAT16 else 1e-4, checked)


class Cases(dict[str, Case]):
    """By their names."""

    def __init__(self, rates: Rates, target: Target) -> None:
        most = min(int(IDEAL_TIME * rates.bytes_per_microsecond) // 8, target.memory_bytes >> 9, 1 << 24)
        elements, flops = max(power_of_two_above(most), 1 << 17), IDEAL_TIME * rates.flops_per_microsecond

        def over_rows(name: str, function: Any, dtype: np.dtype, *row: int, share: int = 1) -> Case:
            return _case(name, function, dtype, (max(elements // share // int(np.prod(row)), 1), *row))

        def attention(name: str, function: Any, dtype: np.dtype, features: int, arrays: int = 3) -> Case:
            length = 1024 if flops > 1e9 else 256
            heads = min(
                max(int(flops) // (4 * length * length * features), 1), elements // length // features
            )
            return _case(name, function, dtype, *[(heads, length, 1, features)] * arrays, checked=1)

        side, depthwise = (
            1024 if elements >> 20 else 256,
            over_rows("depthwise", _depthwise, FLOAT16, 28, 28, 96),
        )
        vectors, keys = max(elements // side**2, 1), (2, side, 8, 64)
        products = min(max(int(flops) // (DEEPEST << 15), 1), elements >> 17)
        cases = (
            over_rows("map", nn.gelu, FLOAT32, 1024),
            over_rows("long rows", nn.softmax, FLOAT32, 8192),
            over_rows("rows", functools.partial(nn.standardize, axis=-1), FLOAT32, 1024),
            over_rows("short rows", nn.softmax, FLOAT16, 768),
            over_rows("columns", functools.partial(jnp.sum, axis=1), FLOAT32, 256, 512),
            over_rows("scan", functools.partial(jnp.cumsum, axis=1), FLOAT32, 4096),
            over_rows("sort", jnp.sort, FLOAT32, 4096, share=8),
            over_rows("long sort", jnp.sort, FLOAT32, elements // 8, share=8),
            _case("thin", jnp.matmul, FLOAT16, (vectors, 1, side), (vectors, side, side), checked=2),
            _case("small thin", jnp.matmul, FLOAT16, (2, 1, side), (2, side, side), checked=2),
            _case(
                "product", jnp.matmul, FLOAT16, (products, 256, DEEPEST), (products, DEEPEST, 256), checked=1
            ),
            _case("decoding", _attention, FLOAT16, (2, 1, 8, 64), keys, keys),
            _case("grouped decoding", _attention, FLOAT16, (2, 1, 32, 64), keys, keys),
            attention("attention", _attention, FLOAT16, 64),
            attention("wide attention", _attention, FLOAT16, 128),
            attention("attention's gradient", _attention_gradient, FLOAT16, 64, arrays=4),
            attention("wide attention's gradient", _attention_gradient, FLOAT16, 128, arrays=4),
            attention("float32 attention", _attention, FLOAT32, 64),
            attention("float32 attention's gradient", _attention_gradient, FLOAT32, 64, arrays=4),
            Case(
                "depthwise",
                _depthwise,
                depthwise.batched,
                (ArrayType((3, 3, 1, 96), FLOAT16),),
                HALF_TOLERANCE,
                2,
            ),
        )
        super().__init__((case.name, case) for case in cases)
