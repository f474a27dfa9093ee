"""Data in a model graph: columns, splits, batches, and the samplers that draw them."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType, UnionType
from typing import Any, NamedTuple

import numpy as np

from vktrace.core.errors import ArgumentError, GraphError, IndexingError, ShapeError, suggestion
from vktrace.core.tracer import Tracer
from vktrace.stages._wiring import ROLES, Link, Node

Columns = Mapping[str, Any]


def _row_count(owner: str, columns: Iterable[tuple[str, Any]]) -> int:
    shapes = [(name, np.shape(column)) for name, column in columns]
    if not all(shape for _, shape in shapes) or len({shape[0] for _, shape in shapes}) != 1:
        found = ", ".join(f"{name} {shape}" for name, shape in shapes) or "none"
        raise ShapeError(f"{owner} needs columns with one common number of rows, but has {found}.")
    return shapes[0][1][0]


def _columns(role: str, columns: Columns | None, kept: type | UnionType = np.ndarray) -> dict[str, Any]:
    columns = {} if columns is None else columns
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        raise ArgumentError(f"{role} must map names to arrays.", f'write `{role}={{"name": array}}`.')
    return {name: x if isinstance(x, kept) else np.asarray(x) for name, x in columns.items()}


def _shuffled(rows: np.ndarray, seed: int | list[int]) -> np.ndarray:
    # NumPy shuffles an empty array in place, and a split is read-only.
    return np.random.default_rng(seed).permutation(rows) if len(rows) else rows


def require_natural(name: str, value: Any, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ArgumentError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows of a feature set, or new data with the same columns. `sample_ids` are row numbers."""

    features: Columns
    targets: Columns = field(default_factory=dict)
    tags: Columns = field(default_factory=dict)
    sample_ids: Any = None

    def __post_init__(self) -> None:
        for role in ROLES:
            # A traced column would lose its gradient on the way through NumPy.
            object.__setattr__(self, role, _columns(role, getattr(self, role), np.ndarray | Tracer))
        columns = [item for role in ROLES for item in getattr(self, role).items()]
        if self.sample_ids is None:
            object.__setattr__(self, "sample_ids", np.arange(_row_count("A batch", columns)))
        else:
            _row_count("A batch", [*columns, ("sample_ids", self.sample_ids)])

    def __len__(self) -> int:
        return len(self.sample_ids)


class Output(NamedTuple):
    """What a node gave for a batch, and the columns that travelled with it.

    The value of a `FeatureSet` is its dict of feature columns.
    """

    value: Any
    targets: Columns
    tags: Columns
    sample_ids: np.ndarray


class FeatureSet(Node):
    """Named columns with one row for each sample. They stay on the host, and are never copied whole.

    Features feed models, targets feed losses, and tags, which may be strings, only travel along.

    >>> data = FeatureSet("data", {"x": np.ones((10, 3))}, {"y": np.arange(10)})
    >>> data = data.split(train=0.8, test=0.2)
    >>> len(data.batch("test"))
    2
    """

    min_inputs = max_inputs = 0
    # For a set that was loaded without its data: the rows and the splits to write when it is saved again.
    _on_file: tuple[int, Mapping[str, np.ndarray]] | None = None

    def __init__(
        self, label: str, features: Columns, targets: Columns | None = None, tags: Columns | None = None
    ) -> None:
        super().__init__(label)
        self.features: Columns = MappingProxyType(_columns("features", features))
        self.targets: Columns = MappingProxyType(_columns("targets", targets))
        self.tags: Columns = MappingProxyType(_columns("tags", tags))
        self.rows = _row_count(str(self), [item for role in ROLES for item in getattr(self, role).items()])
        self.splits: Mapping[str, np.ndarray] = MappingProxyType({})

    def indices(self, split: str | None = None) -> np.ndarray:
        """The row numbers of a split, or all of them."""
        if split is None:
            return np.arange(self.rows)
        if split not in self.splits:
            hint = suggestion(split, self.splits) or "make one with `split` or `with_splits`."
            raise GraphError(f"{self} has no split {split!r}, only {list(self.splits)}.", hint)
        return self.splits[split]

    def batch(self, rows: Any = None) -> Batch:
        """The rows with these numbers, those of the split with this name, or all of them."""
        chosen = self.indices(rows) if rows is None or isinstance(rows, str) else self._checked(rows)
        features, targets, tags = ({n: x[chosen] for n, x in getattr(self, role).items()} for role in ROLES)
        return Batch(features, targets, tags, chosen)

    def with_splits(self, **rows: Any) -> FeatureSet:
        """A view that also has these splits, each given as row numbers, a slice or a boolean mask."""
        added = {name: self._checked(chosen) for name, chosen in rows.items()}
        return self._changed(splits=MappingProxyType({**self.splits, **added}))

    def split(self, *, seed: int = 0, of: str | None = None, **fractions: float) -> FeatureSet:
        """A view in which all rows, or those of the split `of`, are dealt at random into new splits."""
        if not all(share > 0 for share in fractions.values()) or not math.isclose(sum(fractions.values()), 1):
            raise ArgumentError(f"The fractions must be positive and add up to 1, but are {fractions}.")
        order = _shuffled(self.indices(of), seed)
        ends = [round(share * len(order)) for share in itertools.accumulate(fractions.values())]
        parts = np.split(order, ends[:-1])
        return self.with_splits(**{name: np.sort(part) for name, part in zip(fractions, parts, strict=True)})

    def folds(self, count: int, *, seed: int = 0, of: str | None = None) -> list[FeatureSet]:
        """`count` views with the splits "train" and "validation". Each row is validated in exactly one.

        If there are splits already, `of` must name the one to divide, so that no test row is trained on.
        """
        require_natural("The number of folds", count, 2)
        if of is None and self.splits:
            raise ArgumentError(
                f"{self} has the splits {list(self.splits)}.", "name the one to fold in `of`."
            )
        order = _shuffled(self.indices(of), seed)
        if count > len(order):
            raise ArgumentError(f"{len(order)} rows cannot make {count} folds.")
        return [
            self.with_splits(train=np.setdiff1d(order, held_out), validation=np.sort(held_out))
            for held_out in np.array_split(order, count)
        ]

    def overlaps(self) -> dict[tuple[str, str], int]:
        """For each pair of splits that share rows, how many they share."""
        pairs = itertools.combinations(self.splits, 2)
        counts = {(a, b): len(np.intersect1d(self.splits[a], self.splits[b])) for a, b in pairs}
        return {pair: count for pair, count in counts.items() if count}

    def _checked(self, rows: Any) -> np.ndarray:
        chosen = np.arange(*rows.indices(self.rows)) if isinstance(rows, slice) else np.asarray(rows)
        if chosen.dtype == bool and chosen.shape == (self.rows,):
            chosen = np.flatnonzero(chosen)
        if chosen.ndim != 1 or (
            chosen.size and (chosen.dtype.kind not in "iu" or chosen.min() < 0 or chosen.max() >= self.rows)
        ):
            raise IndexingError(
                f"{self} needs a list of row numbers below {self.rows}, or a mask of that length, "
                f"but got {rows!r:.60}."
            )
        chosen = chosen.astype(np.int64)
        chosen.flags.writeable = False
        return chosen


class Sampler(Node):
    """Draws batches from a split of a feature set. The order depends only on `seed` and the epoch.

    Several feature sets must describe the same samples row by row, and the split is the first one's.
    Under MPI, `batch_size` counts the rows of each rank.
    """

    max_consumers = 0

    def __init__(
        self,
        label: str,
        source: Link | Iterable[Link],
        batch_size: int,
        *,
        split: str | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(label, source)
        require_natural("batch_size", batch_size, 1)
        require_natural("seed", seed, 0)
        if any(selector is not None for each in self.inputs for selector in each.selectors):
            raise ArgumentError(f"{self} draws whole rows.", "select columns in the nodes that read them.")
        self.batch_size, self.split, self.seed = batch_size, split, seed
        self.shuffle, self.drop_last = shuffle, drop_last

    def draw(self, data: FeatureSet, epoch: int = 0, ranks: int = 1) -> list[np.ndarray]:
        """The row numbers of each batch of an epoch, for that many ranks together."""
        order, size = data.indices(self.split), self.batch_size * ranks
        if self.shuffle:
            order = _shuffled(order, [self.seed, epoch])
        stop = len(order) - len(order) % size if self.drop_last else len(order)
        if not stop:
            raise GraphError(f"{self} cannot make a batch of {size} from {len(order)} rows of {data}.")
        return [order[start : start + size] for start in range(0, stop, size)]
