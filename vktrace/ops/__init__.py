"""The segment reductions, as in `jax.ops`. The modules beneath are internal: the primitives, by family."""

from vktrace.ops.segments import segment_max, segment_min, segment_prod, segment_sum

__all__ = ["segment_max", "segment_min", "segment_prod", "segment_sum"]
