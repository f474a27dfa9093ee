"""Attention and its derivative as primitives, so that their kernels need never store the scores.

The operands are queries [..., q, d], keys [..., k, d], values [..., k, e], a float32 scale [...], and a
mask and a float32 bias [..., q, k]. A score is `bias`, plus `product * scale` where the mask holds.

A second scale, mask and bias may follow, which *cap* the scores. They modify the product in the same way, and
the tanh of that takes the product's place. So `50 * tanh(product / 50)` has the scales 50 and 1 / 50.

*Dropout* adds two last operands: a float32 gain [...], and `kept` [..., q, k]. The gain multiplies the
weights. A boolean `kept` then selects among them. One of uint8 zeros and ones multiplies, and so keeps NaN.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from vktrace.core.dtypes import BOOL, FLOAT32
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.matmul import matmul, swap_last
from vktrace.ops.reductions import reduce_max, reduce_sum
from vktrace.ops.transcendental import exp2, tanh

Operand = TypeVar("Operand")


def cap_and_dropout(optional: Sequence[Operand]) -> tuple[list[Operand], list[Operand]]:
    """Shares out the operands after the first bias. Either list may be empty."""
    count = len(optional) // 3 * 3
    return list(optional[:count]), list(optional[count:])


def _along_rows(x: Tensor, like: Tensor) -> Tensor:
    return views.restore_axes(x, range(x.ndim, like.ndim), like.shape)


def _modified(x: Tensor, scale: Tensor, mask: Tensor, bias: Tensor) -> Tensor:
    return ew.select(mask, x * _along_rows(scale, x) + bias, bias)


def _slopes_before(slopes: Tensor, scale: Tensor, mask: Tensor) -> Tensor:
    """From the cotangent of `_modified` to that of its `x`."""
    return ew.select(mask, slopes * _along_rows(scale, slopes), views.zeros(slopes.type))


def _products(q: Tensor, k: Tensor, inner: Sequence[Tensor], precision: str) -> Tensor:
    products = matmul(q, swap_last(k), FLOAT32, precision)
    return tanh(_modified(products, *inner)) if inner else products


def _dropped(x: Tensor, dropout: Sequence[Tensor]) -> Tensor:
    if not dropout:
        return x
    gain, kept = dropout
    x = x * _along_rows(gain, x)
    return ew.select(kept, x, views.zeros(x.type)) if kept.dtype == BOOL else x * ew.convert(kept, x.dtype)


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, and each row's peak and total."""
    last = [scores.ndim - 1]
    peak = ew.stop_gradient(reduce_max.over(scores, last))
    # Spelled with `exp`, this would be recognised as attention again.
    powers = exp2((scores - _along_rows(peak, scores)) * math.log2(math.e))
    total = reduce_sum.over(powers, last)
    return powers / _along_rows(total, powers), peak, total


def _attend(
    q: Tensor, k: Tensor, v: Tensor, *modifiers: Tensor, dtype: np.dtype, precision: str = "highest"
) -> list[Tensor]:
    inner, dropout = cap_and_dropout(modifiers[3:])
    weights, peak, total = _softmax(_modified(_products(q, k, inner, precision), *modifiers[:3]))
    return [matmul(ew.convert(_dropped(weights, dropout), v.dtype), v, dtype, precision), peak, total]


def _attention_type(
    q: ArrayType,
    k: ArrayType,
    v: ArrayType,
    *modifiers: ArrayType,
    dtype: np.dtype,
    precision: str = "highest",
) -> list[ArrayType]:
    per_row = ArrayType(q.shape[:-1], FLOAT32)
    return [ArrayType((*q.shape[:-1], v.shape[-1]), dtype), per_row, per_row]


def _attention_vjp(operands: Sequence[Tensor], active: Sequence[bool], dtype: np.dtype, **params: Any) -> Any:
    if any(active[3:]):
        return NotImplemented  # The gradient of a bias is as large as the scores anyway.
    results = attention.bind(operands, {"dtype": dtype, **params})

    def pullback(cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        # The peaks and totals go to `attention_backward` alone, whose expansion does not read them.
        (cotangent,) = views.or_zeros(cotangents[:1], results[:1])
        return [
            *attention_backward.bind([*operands, cotangent, *results], params),
            *[None] * len(operands[3:]),
        ]

    return results, pullback


def _gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: Tensor,
    mask: Tensor,
    bias: Tensor,
    *others: Tensor,
    precision: str = "highest",
) -> list[Tensor]:
    (inner, dropout), cotangent = cap_and_dropout(others[:-4]), ew.convert(others[-4], v.dtype)
    products = _products(q, k, inner, precision)
    weights, _, _ = _softmax(_modified(products, scale, mask, bias))
    slopes = _dropped(matmul(cotangent, swap_last(v), FLOAT32, precision), dropout)
    centred = slopes - _along_rows(reduce_sum.over(weights * slopes, [q.ndim - 1]), slopes)
    slopes = _slopes_before(weights * centred, scale, mask)
    if inner:
        slopes = _slopes_before(slopes * ((1 - products) * (1 + products)), *inner[:2])
    slopes = ew.convert(slopes, q.dtype)
    return [
        matmul(slopes, k, precision=precision),
        matmul(swap_last(slopes), q, precision=precision),
        matmul(swap_last(ew.convert(_dropped(weights, dropout), v.dtype)), cotangent, precision=precision),
    ]


def _batched(
    primitive: Primitive, operands: Sequence[Tensor], batched: Sequence[bool], size: int, **params: Any
) -> Any:
    return primitive.bind(views.with_batch_axis(operands, batched, size), params), [True] * 3


# Returns the weighted values, and each row's peak and total.
attention: Primitive = Primitive(
    "attention",
    infer=_attention_type,
    expand=_attend,
    has_kernel=True,
    joint_vjp=_attention_vjp,
    joint_batch=lambda *arguments, **params: _batched(attention, *arguments, **params),
)

# Takes attention's operands, the cotangent and attention's results. Returns the cotangents of q, k and v.
attention_backward: Primitive = Primitive(
    "attention_backward",
    infer=lambda q, k, v, *others, precision="highest": [q, k, v],
    expand=_gradients,
    has_kernel=True,
    joint_batch=lambda *arguments, **params: _batched(attention_backward, *arguments, **params),
)


def _with_fresh_peaks(*operands: Tensor) -> list[Tensor]:
    results = attention.bind(operands[:6], {"dtype": operands[7].dtype})
    return attention_backward.bind([*operands[:7], *results], {})


# Exported files may hold this older form, whose peaks are in powers of two. It finds them again.
Primitive("attention_gradients", infer=lambda q, k, v, *others: [q, k, v], expand=_with_fresh_peaks)
