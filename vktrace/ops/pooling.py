"""The extreme of a window. Unlike a reduction's, its whole derivative goes to the first element of a tie."""

from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import Reduction, reduce_max, reduce_min, reduce_sum


def _first_wins(tangent: Tensor, out: Tensor, x: Tensor, rank: int) -> Tensor:
    axes, window = range(out.ndim, x.ndim), x.type.with_shape(x.shape[out.ndim :])
    offset = views.broadcast_to(views.reshape(views.iota([window.size]), window.shape), x.shape)
    ties = ew.equal(x, views.restore_axes(out, axes, x.shape))
    first = reduce_min.over(ew.select(ties, offset, views.full(offset.type, window.size)), axes)
    won = ew.equal(offset, views.restore_axes(first, axes, x.shape))
    return reduce_sum.over(ew.select(won, tangent, views.zeros(tangent.type)), axes)


def _pooling(name: str, reduction: Reduction) -> Primitive:
    """Folds the last `rank` axes."""
    primitive: Primitive = Primitive(
        name,
        infer=lambda x, rank: reduction.infer(x, axes=tuple(range(x.ndim - rank, x.ndim))),
        expand=lambda x, rank: reduction.over(x, range(x.ndim - rank, x.ndim)),
        jvp=(_first_wins,),
        batch=lambda x, rank: primitive(x, rank=rank),
    )
    return primitive


pool_max = _pooling("pool_max", reduce_max)
pool_min = _pooling("pool_min", reduce_min)
