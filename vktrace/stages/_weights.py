"""What training changes: each model's weights, and each optimiser's state."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vktrace import random, tree
from vktrace.calls.jit import jit
from vktrace.core.errors import ShapeError
from vktrace.core.key_dtype import KEY
from vktrace.core.tensor import type_of
from vktrace.core.types import ArrayType
from vktrace.layers import Imported, Layer
from vktrace.optim._base import Groups
from vktrace.stages._nodes import ModelNode
from vktrace.tree_util import keystr

Tree = Any

# In a checkpoint, this follows the path of random keys.
_KEY_WORDS = "[<flat index 0>]"


class Weights(NamedTuple):
    params: Tree
    state: Tree
    # Names the node's random numbers. It comes from the first label, and outlives a renaming.
    stream: int
    # They are as `init` made them, so nothing is lost if they are made again.
    untouched: bool = False


def stream_of(node: ModelNode, taken: Collection[int]) -> int:
    stream = zlib.crc32(node.label.encode(errors="replace"))
    # A renamed node still has the stream of its old label.
    while stream in taken:
        stream = (stream + 1) % 2**32
    return stream


def fresh_weights(
    node: ModelNode, model: Any, x: Any, seed: int, step: int, taken: Collection[int]
) -> Weights:
    """`model` is the node's, with every width filled in."""
    stream = stream_of(node, taken)
    if not isinstance(model, Layer):
        return Weights((), (), stream)
    key = random.fold_in(random.fold_in(random.key(seed), stream), step)
    # An imported model's weights are on the device already, and a program would only copy them.
    made = model.init(key, x) if isinstance(model, Imported) else jit(lambda key: model.init(key, x))(key)
    params, state = strongly_typed(made)
    return Weights(params, state, stream, untouched=True)


def strongly_typed(x: Tree) -> Tree:
    """A weak leaf would turn strong in the first step, and so have the second compiled again."""
    return tree.map(lambda leaf: leaf.astype(leaf.dtype) if leaf.weak_type else leaf, x)


def stored_name(path: Any, leaf: Any) -> str:
    return keystr(path) + (_KEY_WORDS if type_of(leaf).dtype is KEY else "")


def _stored(leaf: Any) -> Any:
    if isinstance(leaf, ArrayType):
        return leaf.as_words()
    return random.key_data(leaf) if isinstance(leaf, random.KeyArray) else leaf


def restored(stored: Any, like: Any) -> Any:
    return random.wrap_key_data(stored) if type_of(like).dtype is KEY else stored


def by_path(x: Tree) -> dict[str, Any]:
    """The leaves as a checkpoint holds them, which for random keys is as their words."""
    return {stored_name(path, leaf): _stored(leaf) for path, leaf in tree.leaves_with_path(x)}


def require_fit(expected: Mapping[str, Any], found: Mapping[str, Any], hint: str | None = None) -> None:
    """Both map paths to arrays or their types."""
    for path in sorted({*expected, *found}):
        needed, given = (
            str(type_of(side[path])) if path in side else "nothing" for side in (expected, found)
        )
        if needed != given:
            raise ShapeError(f"Its weights do not fit: {path} is {given}, but must be {needed}.", hint)


@dataclass(frozen=True)
class OptimizerState:
    """One optimiser's state, which follows its nodes as they are frozen, unfrozen, added and removed."""

    # The ids of the nodes that `live` is the state for.
    members: tuple[str, ...] = ()
    live: Tree = None
    # Leaves by path, which includes their node's id: those of frozen nodes, and those just loaded.
    resting: Mapping[str, Any] = field(default_factory=dict)

    def leaves(self) -> dict[str, Any]:
        return {**self.resting, **by_path(self.live)}

    def serving(self, optimizer: Any, params: Groups) -> OptimizerState:
        """The state for these parameters. Each node takes up where it left off."""
        if tuple(params) == self.members:
            return self
        resting = self.leaves()

        def resumed(path: Any, fresh: Any) -> Any:
            name, expected = stored_name(path, fresh), _stored(fresh)
            kept = resting.pop(name, expected)
            require_fit({name: expected}, {name: kept})
            return restored(kept, fresh)

        fresh = strongly_typed(jit(lambda groups: optimizer.init(groups))(params))
        return OptimizerState(tuple(params), tree.map_with_path(resumed, fresh), resting)

    def without(self, gone: Collection[str]) -> OptimizerState:
        if not gone:
            return self
        kept = {path: x for path, x in self.leaves().items() if not any(key in path for key in gone)}
        return OptimizerState(resting=kept)
