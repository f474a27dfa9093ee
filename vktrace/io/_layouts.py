"""Leaves whose axes are in another order than their owner declares, as an ONNX model's filters are.

Such an owner has a method `_declared_axes()`. For each of those leaves, by its key, it gives the permutation
from the leaf to the declared array. Checkpoints hold the declared arrays, which mean something without their
owner. Those of release 0.1 hold the leaves, and their descriptions lack the entry `"axes": "declared"`.
"""

import weakref
from typing import Any

import numpy as np

from vktrace import tree, tree_util
from vktrace.io._stored import Stored

Axes = tuple[int, ...]

# By identity, as arrays have no hash.
_old_leaves: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def declared_axes(nest: Any) -> dict[str, Axes]:
    """The permutations of a tree's leaves, under their names in a checkpoint."""

    def is_owner(x: Any) -> bool:
        return hasattr(type(x), "_declared_axes")

    return {
        tree_util.keystr([*path, tree_util.DictKey(key)], simple=True, separator="."): axes
        for path, node in tree.leaves_with_path(nest, is_owner)
        if is_owner(node)
        for key, axes in node._declared_axes().items()
    }


def transposed(tensor: Stored, axes: Axes) -> Stored:
    shape = tuple(tensor.shape[axis] for axis in axes)
    return Stored(shape, tensor.dtype, lambda: np.ascontiguousarray(tensor.fetch().transpose(axes)))


def as_leaf(tensor: Any, axes: Axes | None) -> Any:
    """What a checkpoint holds, in its leaf's order. One that cannot fit is left for the check of shapes."""
    if axes is None or not isinstance(tensor, Stored) or len(tensor.shape) != len(axes):
        return tensor
    return transposed(tensor, tuple(map(int, np.argsort(axes))))


def note_old_leaves(arrays: dict[str, Any]) -> None:
    """Remember that these come from an old checkpoint of an instance, and so have the order of its leaves."""
    _old_leaves.update({id(x): x for x in arrays.values() if getattr(x, "ndim", 0) > 2})


def is_old_leaf(x: Any) -> bool:
    return _old_leaves.get(id(x)) is x
