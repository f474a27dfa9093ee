"""Prepares dropout for attention's kernels, which read its mask as bits.

Random bits cost more to hash than a score costs to compute, and three kernels need them. So they are hashed
once, and stored at a thirty-second of the scores' size. A mask that all heads share is stored once.
"""

from collections.abc import Sequence

from vktrace.compiler.passes.stretching import compact, varying_axes
from vktrace.compiler.sizes import ceil_div
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import reduce_or

WORD = 32


def kind_of(dropout: Sequence[Tensor]) -> str | None:
    """For `FlashPlan.dropout`."""
    return ("select" if dropout[1].dtype == dtypes.BOOL else "multiply") if dropout else None


def _words(kept: Tensor) -> Tensor:
    """Bit i of word j stands for key 32 * j + i. Axes along which `kept` is stretched get the length 1."""
    distinct = ew.convert(compact(kept, varying_axes(kept) | {kept.ndim - 1}), dtypes.UINT32)
    count = ceil_div(kept.shape[-1], WORD)
    bits = views.reshape(views.grow(distinct, count * WORD), (*distinct.shape[:-1], count, WORD))
    return reduce_or.over(bits << ew.convert(views.iota(bits.shape, -1), dtypes.UINT32), [kept.ndim])


def has_weights(kept: Tensor) -> Tensor:
    """For each query. One whose weights are all replaced by 0 gives 0, even if its softmax is NaN."""
    if kept.dtype != dtypes.BOOL:
        return views.broadcast_to(
            views.full(kept.type.with_shape(()).with_dtype(dtypes.BOOL), True), kept.shape[:-1]
        )
    return views.broadcast_to(reduce_or.over(_words(kept), [kept.ndim - 1]) != 0, kept.shape[:-1])


def operands_for_kernel(dropout: Sequence[Tensor], queries: int, keys: int) -> list[Tensor]:
    """The gain, the words and `has_weights`, for so many queries and keys with their padding."""
    if not dropout:
        return []
    gain, kept = dropout
    words = views.broadcast_to(_words(kept), (*kept.shape[:-1], ceil_div(kept.shape[-1], WORD)))
    return [gain, views.grow(words, queries, ceil_div(keys, WORD)), views.grow(has_weights(kept), queries)]
