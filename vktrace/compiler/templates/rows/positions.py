"""argmax and argmin in one pass: each element becomes a 64-bit number, of which the largest is sought.

Its upper half ranks the element, and its lower half the position. So split rows and fused work need no more.
"""

from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.ranks import RANKED_DTYPES, RANKS, ranked_position
from vktrace.compiler.target import Target
from vktrace.core import dtypes
from vktrace.core.graph import Node
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import extreme_position, position_in_two_passes, reduce_max


@legal_form(extreme_position)
def _legal_form(target: Target, node: Node, x: Tensor) -> Tensor:
    axis = node.params["axis"]
    # Both passes over a short axis read registers.
    if not target.int64 or x.dtype not in RANKED_DTYPES or x.shape[axis] <= target.model.longest_short_axis:
        return position_in_two_passes(x, **node.params)
    positions = ew.convert(views.iota(x.shape, axis), dtypes.UINT32)
    best = reduce_max.over(ranked_position(RANKS[node.params["is_largest"]](x), positions), [axis])
    return ew.convert(ew.bitwise_not(ew.convert(best, dtypes.UINT32)), dtypes.INT32)
