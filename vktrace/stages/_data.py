"""Data in a model graph: columns, splits, batches, and the samplers that draw them."""

from __future__ import annotations

import copy
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from vktrace.core.errors import ArgumentError, GraphError, IndexingError, ShapeError, suggestion
from vktrace.core.tracer import Tracer
from vktrace.stages import _splitting
from vktrace.stages._tables import Fields, Table, missing, read_table
from vktrace.stages._wiring import ROLES, Link, Node

Columns = Mapping[str, Any]


def _row_count(owner: str, columns: Iterable[tuple[str, Any]]) -> int:
    shapes = [(name, np.shape(column)) for name, column in columns]
    if not all(shape for _, shape in shapes) or len({shape[0] for _, shape in shapes}) != 1:
        found = ", ".join(f"{name} {shape}" for name, shape in shapes) or "none"
        raise ShapeError(f"{owner} needs columns with one common number of rows, but has {found}.")
    return shapes[0][1][0]


def indexes_disagree(a: Any, b: Any) -> bool:
    """Whether two pandas indexes show that rows differ. One that only counts rows may have been reset."""
    if a is None or b is None or a.equals(b):
        return False
    counts_rows = any(index.tolist() == list(range(len(index))) for index in (a, b))
    return not counts_rows or set(a) == set(b)


def _common_index(owner: str, indexes: Mapping[str, Any]) -> Any:
    for (first, a), (second, b) in itertools.combinations(indexes.items(), 2):
        if indexes_disagree(a, b):
            raise GraphError(
                f"{owner} would pair rows by position, but the indexes of {first} and {second} differ.",
                "align them with `.loc`, or call `.reset_index(drop=True)` on both if the order is right.",
            )
    return next(iter(indexes.values()), None)


def _all_indexes(tables: Mapping[str, Table]) -> dict[str, Any]:
    return {f"{name!r} in the {role}": x for role, each in tables.items() for name, x in each.indexes.items()}


def _overlaps(splits: Mapping[str, np.ndarray]) -> dict[tuple[str, str], int]:
    counts = {(a, b): len(np.intersect1d(splits[a], splits[b])) for a, b in itertools.combinations(splits, 2)}
    return {pair: count for pair, count in counts.items() if count}


def _shuffled(rows: np.ndarray, seed: int | list[int]) -> np.ndarray:
    # NumPy shuffles an empty array in place, and a split is read-only.
    return np.random.default_rng(seed).permutation(rows) if len(rows) else rows


def require_natural(name: str, value: Any, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ArgumentError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows of a feature set, or new data with the same columns, which may come as frames.

    `sample_ids` are the feature set's `ids`, or else row numbers.
    """

    features: Columns
    targets: Columns = field(default_factory=dict)
    tags: Columns = field(default_factory=dict)
    sample_ids: Any = None
    _fields: Fields = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # A traced column would lose its gradient on the way through NumPy.
        tables = {role: read_table(role, getattr(self, role), np.ndarray | Tracer) for role in ROLES}
        vars(self).update({role: x.columns for role, x in tables.items()}, _fields=tables["features"].fields)
        columns = [item for role in ROLES for item in getattr(self, role).items()]
        if self.sample_ids is None:
            object.__setattr__(self, "sample_ids", np.arange(_row_count("A batch", columns)))
        else:
            _row_count("A batch", [*columns, ("sample_ids", self.sample_ids)])
        _common_index("A batch", _all_indexes(tables))

    def __len__(self) -> int:
        return len(self.sample_ids)

    def _named(self, sample_ids: Any) -> Batch:
        made = copy.copy(self)
        vars(made)["sample_ids"] = sample_ids
        return made

    def _sliced(self, rows: slice) -> Batch:
        made = self._named(self.sample_ids[rows])
        vars(made).update({role: {n: x[rows] for n, x in getattr(self, role).items()} for role in ROLES})
        return made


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
    Each of the three is a data frame, whose columns keep their names, or a dict of arrays and frames.
    `ids` names the column that identifies samples, which is then no feature, or is an array of such ids.

    >>> data = FeatureSet("data", {"x": np.ones((10, 3))}, {"y": np.arange(10)})
    >>> data = data.split(train=0.8, test=0.2)
    >>> len(data.batch("test"))
    2
    """

    min_inputs = max_inputs = 0
    # For a set that was loaded without its data: the rows and the splits to write when it is saved again.
    _on_file: tuple[int, Mapping[str, np.ndarray]] | None = None

    def __init__(
        self, label: str, features: Any, targets: Any = None, tags: Any = None, *, ids: Any = None
    ) -> None:
        super().__init__(label)
        tables = {role: read_table(role, x) for role, x in zip(ROLES, (features, targets, tags), strict=True)}
        if isinstance(ids, str) and ids in tables["features"].columns:
            tables["tags"].columns[ids] = tables["features"].columns.pop(ids)
        self.features: Columns = MappingProxyType(tables["features"].columns)
        self.targets: Columns = MappingProxyType(tables["targets"].columns)
        self.tags: Columns = MappingProxyType(tables["tags"].columns)
        self.rows = _row_count(str(self), [item for role in ROLES for item in getattr(self, role).items()])
        self.splits: Mapping[str, np.ndarray] = MappingProxyType({})
        self._fields: Fields = tables["features"].fields
        self._index = _common_index(str(self), _all_indexes(tables))
        self.ids: np.ndarray | None = None if ids is None else self._unique(ids)

    @property
    def column_names(self) -> dict[str, list[str]]:
        """For each feature that was given as a frame inside a dict, the names along its last axis."""
        framed = (name for name, x in self.features.items() if name in self._fields and x.ndim == 2)
        return {name: [each.name for each in self._fields[name]] for name in framed}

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
        batch = Batch(features, targets, tags, chosen if self.ids is None else self.ids[chosen])
        vars(batch)["_fields"] = self._fields
        return batch

    def joined_to(self, other: FeatureSet, on: str | None = None) -> FeatureSet:
        """A copy with the samples of `other`, in its order and with its splits.

        Rows are matched by the column `on`, which is then no feature, or else by both sets' `ids`.
        """
        own, wanted = (each.ids if on is None else each._unique(on) for each in (self, other))
        if own is None or wanted is None:
            raise ArgumentError(f"{self} and {other} need `ids` to be joined.", "or name a column in `on`.")
        row_of = {each: row for row, each in enumerate(own.tolist())}
        if absent := [each for each in wanted.tolist() if each not in row_of]:
            raise GraphError(f"{self} lacks {len(absent)} of the samples of {other}, such as {absent[0]!r}.")
        rows = np.array([row_of[each] for each in wanted.tolist()], np.int64)
        columns = {role: {n: x[rows] for n, x in getattr(self, role).items()} for role in ROLES}
        if on in columns["features"]:
            columns["tags"][on] = columns["features"].pop(on)
        joined = self._changed(
            **{role: MappingProxyType(each) for role, each in columns.items()},
            rows=other.rows,
            splits=other.splits,
            ids=wanted if other.ids is None else other.ids,
            _index=None,
        )
        # Its own splits may not be overruled in silence.
        for name, chosen in self.splits.items():
            if name not in other.splits:
                joined = joined.with_splits(**{name: np.isin(rows, chosen)})
            elif len(np.setxor1d(np.flatnonzero(np.isin(rows, chosen)), other.splits[name])):
                raise GraphError(f"{self} and {other} disagree about the split {name!r}.", "split only one.")
        return joined

    def with_splits(self, **rows: Any) -> FeatureSet:
        """A view that also has these splits, each given as row numbers, a slice or a boolean mask."""
        added = {name: self._checked(chosen) for name, chosen in rows.items()}
        return self._changed(splits=MappingProxyType({**self.splits, **added}))

    def split(
        self,
        *,
        seed: int = 0,
        of: str | None = None,
        stratify: Any = None,
        groups: Any = None,
        order_by: Any = None,
        **fractions: float,
    ) -> FeatureSet:
        """A view in which all rows, or those of the split `of`, are dealt at random into new splits.

        `stratify` keeps each class's share, and `groups` keeps a group's rows together. With `order_by`, the
        splits follow each other in time. Each is a column's name, or an array with a value for every row.
        """
        if not all(share > 0 for share in fractions.values()) or not math.isclose(sum(fractions.values()), 1):
            raise ArgumentError(f"The fractions must be positive and add up to 1, but are {fractions}.")
        rows = self.indices(of)
        if (keys := self._keys(rows, stratify, groups, order_by)).any:
            parts = [rows[x] for x in _splitting.parts(list(fractions.values()), len(rows), keys, seed)]
            if empty := [name for name, part in zip(fractions, parts, strict=True) if not len(part)]:
                raise ArgumentError(f"{self} has too few groups or moments to leave any for {empty}.")
        else:
            parts = np.split(_shuffled(rows, seed), _splitting.cuts(fractions.values(), len(rows)))
        return self.with_splits(**{name: np.sort(part) for name, part in zip(fractions, parts, strict=True)})

    def folds(
        self,
        count: Any,
        *,
        seed: int = 0,
        of: str | None = None,
        stratify: Any = None,
        groups: Any = None,
        order_by: Any = None,
    ) -> list[FeatureSet]:
        """`count` views with the splits "train" and "validation". Each row is validated in exactly one.

        If there are splits already, `of` must name the one to divide, so that no test row is trained on.
        `stratify` and `groups` are as in `split`. With `order_by`, each fold trains on all that came before
        its validation rows, so the earliest are never validated. `count` may be a scikit-learn splitter.
        """
        is_splitter = hasattr(count, "get_n_splits")
        if not is_splitter:
            require_natural("The number of folds", count, 2)
        if of is None and self.splits:
            raise ArgumentError(
                f"{self} has the splits {list(self.splits)}.", "name the one to fold in `of`."
            )
        rows = self.indices(of)
        if not is_splitter and count > len(rows):
            raise ArgumentError(f"{len(rows)} rows cannot make {count} folds.")
        if (keys := self._keys(rows, stratify, groups, order_by)).any or is_splitter:
            pairs = _splitting.folds(count, len(rows), keys, seed)
            return [self.with_splits(train=np.sort(rows[a]), validation=np.sort(rows[b])) for a, b in pairs]
        order = _shuffled(rows, seed)
        return [
            self.with_splits(train=np.setdiff1d(order, held_out), validation=np.sort(held_out))
            for held_out in np.array_split(order, count)
        ]

    def overlaps(self) -> dict[tuple[str, str], int]:
        """For each pair of splits that share rows, how many they share."""
        return _overlaps(self._figures()[1])

    def _figures(self) -> tuple[int, Mapping[str, np.ndarray]]:
        """The number of rows and the splits, as they were saved if the data is not here."""
        return self._on_file or (self.rows, self.splits)

    def _column(self, chosen: Any, rows: Any = slice(None)) -> np.ndarray:
        """These rows of a column that has one value for each, given by its name or as an array."""
        if isinstance(chosen, str):
            known = {n: x for role in ROLES for n, x in getattr(self, role).items()}
            for name, inner in self.column_names.items():
                known = {**dict(zip(inner, self.features[name].T, strict=True)), **known}
            if chosen not in known:
                raise GraphError(f"{self} has no column {chosen!r}.", suggestion(chosen, known))
            name, column = f"the column {chosen!r}", known[chosen]
        else:
            table = read_table("values", {"values": chosen})
            name, column = "the given values", table.columns["values"]
            _common_index(str(self), {"its frames": self._index, name: table.indexes.get("values")})
        if column.shape not in ((self.rows,), (self.rows, 1)):
            raise ShapeError(f"{self} needs one value for each of {self.rows} rows, not {column.shape}.")
        column = column.reshape(-1)[rows]
        if (gaps := missing(column)).any():
            raise GraphError(f"In {self}, row {np.arange(self.rows)[rows][gaps][0]} is missing from {name}.")
        return column

    def _unique(self, chosen: Any) -> np.ndarray:
        if isinstance(chosen, str) and any(chosen in names for names in self.column_names.values()):
            raise GraphError(f"In {self}, the id {chosen!r} is part of a feature.", "move it to the tags.")
        ids = self._column(chosen)
        values, counts = np.unique(ids, return_counts=True)
        if len(values) < len(ids):
            raise GraphError(f"In {self}, {counts.max()} rows have the id {values[counts.argmax()]}.")
        return ids

    def _keys(self, rows: np.ndarray, *chosen: Any) -> _splitting.Keys:
        ranks = (
            None if x is None else np.unique(self._column(x, rows), return_inverse=True)[1] for x in chosen
        )
        return _splitting.Keys(*ranks)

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

    Several feature sets must describe the same samples row by row, and agree on the splits that they have.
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
