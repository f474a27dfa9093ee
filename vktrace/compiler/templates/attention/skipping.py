"""Finds the keys that attention's kernels can skip, and proves on each call that skipping changes nothing.

The mask and the bias say which keys are *hidden*: those whose bias lies far below the best in their row. Such
a key has the weight 0 only if no product can close that gap, and 0 times its value is 0 only if the value is
finite. Both follow from the operands' largest magnitudes. Where they do not, the kernel visits every key.
Under a cap, the tanh takes the product's place, and it lies within 1 of 0 unless it is NaN.
"""

import math
from collections.abc import Sequence

from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.passes.simplify import precomputed, uniform_value
from vktrace.compiler.passes.stretching import compact, varying_axes
from vktrace.compiler.sizes import ceil_div
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import reduce_max, reduce_min, reduce_or

# With so few queries, even looking for the keys that nothing modifies does not pay.
FEW_QUERIES = 8
# A smaller gap would seldom be proved wide enough, because the bound on the products is loose.
MIN_GAP = 1000
# exp(-x) is 0 in float32 from here on, even with subnormal numbers.
VANISHING = 104
# Below this, neither a product nor its sum with a finite bias can overflow.
TAME = 1e30


class HiddenKeys:
    """What a mask and a bias of [..., query, key] hide. Constant ones are analysed at compile time."""

    def __init__(self, mask: Tensor, bias: Tensor, model: DeviceModel) -> None:
        *self._batch, self._queries, self._keys = mask.shape
        varying = varying_axes(mask) | varying_axes(bias) | {mask.ndim - 1}
        self._is_plain = uniform_value(mask) == 1 and uniform_value(bias) == 0
        self._mask, self._bias = (compact(x, varying) for x in (mask, bias))
        self._hidden: Tensor | None = None
        is_small = self._queries < model.least_queries_to_skip or self._keys < model.least_keys_to_skip
        if self._is_plain or is_small:
            return
        last = [mask.ndim - 1]
        best = views.restore_axes(reduce_max.over(self._bias, last), last, self._bias.shape)
        # Lowered a little, because adding a product to a large bias rounds coarsely.
        self._gaps = best - abs(best) * 2.0**-20 - self._bias
        hidden = self._gaps > MIN_GAP
        self._hidden = None if _never(hidden) else hidden

    def spans(self, block: int) -> list[Tensor]:
        """For each block of queries: the first key that matters, the first that is modified, and the end."""
        shape, keys = (*self._batch, ceil_div(self._queries, block)), self._keys
        zero, key = views.zeros(ArrayType(shape, dtypes.INT32)), views.iota(self._mask.shape, -1)

        def largest(holds: Tensor, number: Tensor) -> Tensor:
            """Over each block. The numbers are not negative, so zero can pad them."""
            last = [key.ndim - 1]
            rows = reduce_max.over(ew.select(holds, number, views.zeros(key.type)), last)
            size = min(block, rows.shape[-1])
            count = ceil_div(rows.shape[-1], size)
            blocks = views.reshape(views.grow(rows, count * size), (*rows.shape[:-1], count, size))
            return views.broadcast_to(precomputed(reduce_max.over(blocks, last)), shape)

        if self._is_plain or self._queries <= FEW_QUERIES:
            return [zero, zero + keys * self._is_plain, zero + keys]
        modified = keys - largest(~self._mask | (self._bias != 0), keys - key)
        if self._hidden is None:
            return [zero, modified, zero + keys]
        return [keys - largest(~self._hidden, keys - key), modified, largest(~self._hidden, key + 1)]

    def may_skip(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: Tensor,
        cotangent: Tensor | None = None,
        inner: Sequence[Tensor] = (),
        gain: Tensor | None = None,
    ) -> Tensor:
        """For each matrix of the batch: whether the hidden keys are proved to have no effect.

        `inner` has the scale, mask and bias inside a cap's tanh, if there is one, and `gain` is dropout's.
        A NaN among the magnitudes fails every comparison, and so the proof.
        """
        if self._hidden is None:
            return views.full(scale.type.with_dtype(dtypes.BOOL), False)
        values = _magnitude(v) if gain is None else _magnitude(v) * (1 + abs(gain))
        if cotangent is None:
            is_proved = values < math.inf
            # No product enters a score that is set to minus infinity.
            if _never(self._hidden & (self._mask | (self._bias > -math.inf))):
                return is_proved
        else:
            is_proved = values * _magnitude(cotangent) * v.shape[-1] < TAME
        products = _magnitude(q) * _magnitude(k) * q.shape[-1]
        if inner:
            inner_scale, _, inner_bias = inner
            is_proved &= (products < TAME) & (products * abs(inner_scale) < TAME) & _has_no_nan(inner_bias)
            products = views.full(products.type, 1)
        gaps = ew.select(self._hidden, self._gaps, views.full(self._gaps.type, math.inf))
        gap = precomputed(reduce_min.over(reduce_min.over(gaps, [gaps.ndim - 1]), [gaps.ndim - 2]))
        # One product may raise a hidden score while another lowers the best. Twice that covers rounding.
        needed = 2 * (2 * products * abs(scale) + VANISHING)
        return (
            is_proved & (products < TAME) & (needed < TAME) & (needed < views.broadcast_to(gap, scale.shape))
        )


def _never(holds: Tensor) -> bool:
    """Whether it is known at compile time that no element is true."""
    return bool(uniform_value(precomputed(reduce_or.over(holds, range(holds.ndim)))) == 0)


def _has_no_nan(x: Tensor) -> Tensor:
    """For each matrix of the batch."""
    distinct = compact(x, varying_axes(x))
    found = reduce_or.over(ew.not_equal(distinct, distinct), [x.ndim - 2, x.ndim - 1])
    return views.broadcast_to(~precomputed(found), x.shape[:-2])


def _magnitude(x: Tensor) -> Tensor:
    """The largest in each matrix of the batch, or NaN."""
    return ew.convert(reduce_max.over(abs(x), [x.ndim - 2, x.ndim - 1]), dtypes.FLOAT32)
