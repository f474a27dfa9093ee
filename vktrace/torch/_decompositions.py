"""Which operators PyTorch rewrites in terms of others, before we see a graph."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._decomp import get_decompositions

from vktrace.torch._registry import find_operator

# PyTorch has rules for these too, though its table for the core operators leaves them out.
_FURTHER = (
    "addmv",
    "upsample_nearest1d",
    "upsample_nearest2d",
    "upsample_nearest3d",
    "upsample_nearest2d_backward",
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "upsample_bicubic2d",
    "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d",
    "_upsample_nearest_exact3d",
    "bucketize",
    "dist",
    "native_batch_norm_backward",
    "permute_copy",
    "view_copy",
)


def without_ours(table: Mapping[Any, Any]) -> dict[Any, Any]:
    """`table` and our further rules, less those for operators that we take whole."""
    further = get_decompositions([getattr(torch.ops.aten, name) for name in _FURTHER])
    return {op: rule for op, rule in {**further, **dict(table.items())}.items() if not find_operator(op)}
