"""Primitives by family. Shape rule, NumPy meaning, derivative and batching stand together.

The modules are internal. The public names are those of `jax.ops`: the segment reductions.
"""

from vktrace.ops.segments import segment_max, segment_min, segment_prod, segment_sum

__all__ = ["segment_max", "segment_min", "segment_prod", "segment_sum"]
