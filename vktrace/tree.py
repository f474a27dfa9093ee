"""The everyday functions of `vktrace.tree_util` under short names, as in `jax.tree`."""

import dataclasses
from typing import Any

from vktrace.tree_util import tree_all as all
from vktrace.tree_util import tree_broadcast as broadcast
from vktrace.tree_util import tree_flatten as flatten
from vktrace.tree_util import tree_flatten_with_path as flatten_with_path
from vktrace.tree_util import tree_leaves as leaves
from vktrace.tree_util import tree_leaves_with_path as leaves_with_path
from vktrace.tree_util import tree_map as map
from vktrace.tree_util import tree_map_with_path as map_with_path
from vktrace.tree_util import tree_reduce as reduce
from vktrace.tree_util import tree_structure as structure
from vktrace.tree_util import tree_transpose as transpose
from vktrace.tree_util import tree_unflatten as unflatten

__all__ = [
    "all",
    "broadcast",
    "flatten",
    "flatten_with_path",
    "leaves",
    "leaves_with_path",
    "map",
    "map_with_path",
    "reduce",
    "static",
    "structure",
    "transpose",
    "unflatten",
]


def static(**options: Any) -> Any:
    """A `dataclasses.field` that `register_dataclass` makes static."""
    return dataclasses.field(**{**options, "metadata": {**(options.get("metadata") or {}), "static": True}})
