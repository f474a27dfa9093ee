"""Reads what stands between square brackets into a static plan and the arrays that it needs."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ConcretizationError, IndexingError
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.tracer import is_tracing
from vktrace.core.types import ArrayType, Shape
from vktrace.numpy._conversion import asarray
from vktrace.numpy._nonzero import nonzero

_MAY_BE_MASKS = (bool, np.bool_, np.ndarray, Tensor)
_PLAIN = frozenset({int, type(None), type(Ellipsis)})


class Span(NamedTuple):
    """A slice of one axis. It counts up from `start`, and is then reversed if `step` is negative."""

    # None if it comes with the arrays.
    start: int | None
    length: int
    step: int = 1

    @property
    def extent(self) -> int:
        return max((self.length - 1) * abs(self.step) + 1, 0)


class Pick(NamedTuple):
    """An integer index of one axis, or None for an integer array, which comes with the arrays."""

    position: int | None


class Plan(NamedTuple):
    """An index without its data. It can be hashed, so that an eager call finds its program again."""

    # The array's shape, with an axis of length 1 for each new one.
    shape: Shape
    selectors: tuple[Span | Pick, ...]
    # How many sliced axes come before the picked elements' axes in the result.
    picks_at: int


def is_mask(item: Any) -> bool:
    return isinstance(item, _MAY_BE_MASKS) and type_of(item).dtype == dtypes.BOOL


def _checked(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice | int):
        return item
    if isinstance(item, list | tuple | range):
        item = asarray(item)
        item = item if item.size else item.astype(dtypes.INT32)
    if isinstance(item, Tensor | np.ndarray | np.generic):
        if item.dtype not in dtypes.BITS:
            raise IndexingError(
                f"An index must hold integers or booleans, not {item.dtype}.", "use `.astype(int)`."
            )
        if isinstance(item, Tensor) or item.ndim:
            return item
        return item.item()
    if hasattr(item, "__array__"):
        return _checked(np.asarray(item))
    if hasattr(item, "__index__"):
        return operator.index(item)
    raise IndexingError(
        f"{item!r:.60} cannot be an index.",
        "use integers, slices, `...`, None, and arrays of integers or booleans.",
    )


def _axes_used(item: Any) -> int:
    return 0 if item is None or item is Ellipsis else type_of(item).ndim if is_mask(item) else 1


def _span(item: slice, length: int) -> Span:
    try:
        taken = range(*item.indices(length))
    except ConcretizationError:
        raise IndexingError(
            f"The bounds of a slice decide the result's shape, so they cannot be traced: {item}.",
            "for a window of fixed size, use `lax.dynamic_slice` or `lax.dynamic_update_slice`.",
        ) from None
    except (TypeError, ValueError) as error:
        raise IndexingError(f"{item} cannot be an index: {error}") from None
    if len(taken) < 2:
        return Span(taken[0] if taken else 0, len(taken))
    return Span(min(taken[0], taken[-1]), len(taken), taken.step)


def _mask_positions(mask: Any, lengths: Shape, indexed: ArrayType) -> tuple[Any, ...]:
    if mask.shape != lengths:
        raise IndexingError(f"A mask of shape {mask.shape} does not fit the axes {lengths} of {indexed}.")
    try:
        return np.nonzero(mask) if isinstance(mask, np.ndarray) else nonzero(mask)
    except ConcretizationError:
        raise TracedMaskError(
            f"A traced mask cannot index {indexed}, because its values decide the result's shape.",
            "keep the shape with `jnp.where(mask, x, 0)`, or fix it with `jnp.nonzero(mask, size=...)`.",
        ) from None


class TracedMaskError(ConcretizationError, IndexError):
    """A boolean index has no values yet."""


def parse(indexed: ArrayType, index: Any) -> tuple[Plan, tuple[Any, ...]]:
    """The plan, and for each of its axes the data that it left out, or None.

    Eagerly, integers and the starts of slices count as data, so that a loop over them compiles once.
    """
    items, eager = index if isinstance(index, tuple) else (index,), not is_tracing()
    key: list[Any] = []
    for item in items:
        if type(item) in _PLAIN:
            key.append(item)
        elif type(item) is slice and _PLAIN.issuperset(
            map(type, bounds := (item.start, item.stop, item.step))
        ):
            key.append(bounds)
        else:
            return _parse(indexed, list(map(_checked, items)), eager)
    return _parse_plain(indexed, eager, *key)


@functools.lru_cache(maxsize=1024)
def _parse_plain(indexed: ArrayType, eager: bool, *key: Any) -> tuple[Plan, tuple[Any, ...]]:
    """Parsing takes as long as the rest of an eager call. Slices come as tuples, which can be hashed."""
    return _parse(indexed, [slice(*item) if type(item) is tuple else item for item in key], eager)


def _parse(indexed: ArrayType, items: list[Any], eager: bool) -> tuple[Plan, tuple[Any, ...]]:
    spare = indexed.ndim - sum(map(_axes_used, items))
    ellipses = sum(item is Ellipsis for item in items)
    if spare < 0:
        raise IndexingError(
            f"Too many indices for {indexed}: it has {indexed.ndim} axes, not {indexed.ndim - spare}."
        )
    if ellipses > 1:
        raise IndexingError("An index can hold only one `...`.")
    remaining = list(indexed.shape)
    axes: list[tuple[int, Span | Pick, Any]] = []
    picking: list[int] = []
    for number, item in enumerate(items if ellipses else [*items, Ellipsis]):
        used = spare if item is Ellipsis else _axes_used(item)
        lengths, remaining = tuple(remaining[:used]), remaining[used:]
        if item is None or item is Ellipsis:
            axes += [(length, Span(0, length), None) for length in ((1,) if item is None else lengths)]
        elif isinstance(item, slice):
            span = _span(item, lengths[0])
            if eager and 0 < span.extent < lengths[0]:
                axes.append((lengths[0], Span(None, span.length, span.step), span.start))
            else:
                axes.append((lengths[0], span, None))
        else:
            picking.append(number)
            axes += _picks(item, lengths, indexed, eager)
    shape, selectors, data = zip(*axes, strict=True) if axes else ((), (), ())
    # NumPy's rule: picks that stand together stay in their place, and otherwise they go to the front.
    together = bool(picking) and picking[-1] - picking[0] == len(picking) - 1
    picks_at = [isinstance(selector, Pick) for selector in selectors].index(True) if together else 0
    return Plan(shape, selectors, picks_at), data


def _picks(item: Any, lengths: Shape, indexed: ArrayType, eager: bool) -> list[tuple[int, Span | Pick, Any]]:
    if is_mask(item):
        if not lengths:  # A scalar mask picks from a new axis of length 1.
            item, lengths = item[None] if isinstance(item, Tensor) else np.array([item]), (1,)
        positions = _mask_positions(item, lengths, indexed)
        return [(length, Pick(None), found) for length, found in zip(lengths, positions, strict=True)]
    if isinstance(item, int):
        item = min(max(item, -(2**31)), 2**31 - 1)
        if not eager:
            return [(lengths[0], Pick(item), None)]
    return [(lengths[0], Pick(None), item)]
