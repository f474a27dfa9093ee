"""The merge that lays its inputs side by side."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

import vktrace.numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError, GraphError, ShapeError
from vktrace.stages._data import Columns
from vktrace.stages._nodes import MergeNode
from vktrace.stages._wiring import Link, Reference, as_reference

PAD_MODES = ("constant", "edge", "reflect", "wrap")
STRATEGIES = ("concatenate", "first", "last", "mean")


def side_by_side(columns: Sequence[Any], numpy: Any) -> Any:
    """Columns joined on their last axis, where one number for each sample counts as a width of 1."""
    widened = [x[:, None] if x.ndim == 1 else x for x in columns]
    if len({x.shape[:-1] for x in widened}) != 1:
        shapes = ", ".join(str(x.shape[1:]) for x in columns) or "nothing"
        raise ShapeError(f"Columns can lie side by side only if their last axes alone differ, not {shapes}.")
    return numpy.concatenate(widened, axis=-1)


class ConcatNode(MergeNode):
    """Concatenates on `axis`, which does not count the batch: 0 is a sample's first axis.

    With `pad` ("constant", "edge", "reflect" or "wrap"), the other axes are filled up at their ends.
    `targets` and `tags` each say which columns travel on: "first" or "last" input's, those of an input
    given by node, reference or label, the "mean" of the inputs' columns, or "concatenate", which keeps
    all columns and lays those that share a name side by side.
    """

    def __init__(
        self,
        label: str,
        inputs: Iterable[Link] | None = None,
        axis: int = -1,
        *,
        pad: str | None = None,
        pad_value: float = 0,
        targets: Link = "first",
        tags: Link = "first",
    ) -> None:
        super().__init__(label, inputs)
        if pad is not None and pad not in PAD_MODES:
            raise ArgumentError(f"pad must be None or one of {PAD_MODES}, not {pad!r}.")
        if pad != "constant" and pad_value != 0:
            raise ArgumentError('pad_value needs pad="constant".')
        self.axis, self.pad, self.pad_value = axis, pad, pad_value
        # Once the graph has found a named input, its position takes the name's place.
        self.strategies: dict[str, str | Reference | int] = {
            role: choice if isinstance(choice, str) and choice in STRATEGIES else as_reference(choice)
            for role, choice in (("targets", targets), ("tags", tags))
        }

    def merge(self, values: Sequence[Any]) -> Any:
        shapes = [x.shape[1:] for x in values]
        rank, listing = len(shapes[0]), " and ".join(map(str, shapes))
        if any(len(shape) != rank for shape in shapes):
            raise ShapeError(f"Samples of the shapes {listing} differ in their number of axes.")
        if not -rank <= self.axis < rank:
            raise ShapeError(f"Samples of the shapes {listing} have no axis {self.axis}.")
        axis = self.axis % rank
        longest = [max(lengths) for lengths in zip(*shapes, strict=True)]
        pieces = []
        for x, shape in zip(values, shapes, strict=True):
            missing = [0 if n == axis else longest[n] - shape[n] for n in range(rank)]
            if any(missing):
                if self.pad is None:
                    hint = 'pass `pad="constant"` to fill up the shorter ones.'
                    raise ShapeError(f"Samples of the shapes {listing} differ outside axis {axis}.", hint)
                options = {"constant_values": self.pad_value} if self.pad == "constant" else {}
                # Promoting first keeps a fractional fill value from being truncated.
                x = x.astype(jnp.result_type(*values, self.pad_value))
                lowest, highest = dtypes.extremes(x.dtype)
                if x.dtype in dtypes.INTEGERS and not lowest <= self.pad_value <= highest:
                    hint = "convert the inputs to a wider dtype, or give it as a float."
                    raise DTypeError(f"The pad_value {self.pad_value} does not fit in {x.dtype}.", hint)
                x = jnp.pad(x, [(0, n) for n in (0, *missing)], self.pad, **options)
            pieces.append(x)
        return jnp.concatenate(pieces, axis=axis + 1)

    def merge_columns(self, role: str, columns: Sequence[Columns]) -> Columns:
        strategy = self.strategies[role]
        if isinstance(strategy, int):
            return columns[strategy]
        if strategy in ("first", "last"):
            return columns[0 if strategy == "first" else -1]
        names = dict.fromkeys(name for each in columns for name in each)
        groups = {name: [each[name] for each in columns if name in each] for name in names}
        if strategy == "concatenate":
            return {name: side_by_side(xs, np) if len(xs) > 1 else xs[0] for name, xs in groups.items()}
        for name, group in groups.items():
            if len(group) < len(columns) or len({x.shape for x in group}) > 1:
                raise ShapeError(f"The mean of the {role} needs {name!r} in every input, with one shape.")
            if any(x.dtype.kind in "OSUTMm" for x in group):
                raise DTypeError(f"The mean of the {role} needs numbers, but {name!r} is {group[0].dtype}.")
        return {name: np.mean(group, axis=0) for name, group in groups.items()}

    def _rewired(self, replacements: Sequence[Sequence[Reference]]) -> Self:
        strategies = dict(self.strategies)
        for role, position in self.strategies.items():
            if isinstance(position, int):
                if len(replacements[position]) != 1:
                    raise GraphError(f"{self} takes its {role} from an input that would be gone.")
                strategies[role] = sum(map(len, replacements[:position]))
        return super()._rewired(replacements)._changed(strategies=strategies)
