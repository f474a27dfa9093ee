"""Checks that feature sets, which are read side by side, describe the same samples."""

import itertools
from collections.abc import Sequence

import numpy as np

from vktrace.core.errors import GraphError
from vktrace.stages._data import Batch, FeatureSet, indexes_disagree


def require_same_samples(sets: Sequence[FeatureSet]) -> None:
    for a, b in itertools.combinations(sets, 2):
        hint = f"order the rows by an id column, as in `{b.label}.joined_to({a.label}, on='id')`."
        if a.rows != b.rows:
            rows = {each.label: each.rows for each in (a, b)}
            raise GraphError(f"It needs feature sets with equally many rows, but they have {rows}.", hint)
        if a.ids is not None and b.ids is not None:
            if len(rows_apart := np.flatnonzero(a.ids.astype(object) != b.ids.astype(object))):
                row = rows_apart[0]
                raise GraphError(
                    f"The sample ids of {a} and {b} disagree: row {row} is {a.ids[row]} in one, "
                    f"and {b.ids[row]} in the other.",
                    hint,
                )
        elif indexes_disagree(a._index, b._index):
            raise GraphError(f"The sample ids of {a} and {b} disagree: their frames' indexes differ.", hint)


def require_same_splits(sets: Sequence[FeatureSet]) -> None:
    for a, b in itertools.combinations(sets, 2):
        for name in a.splits:
            if name in b.splits and len(apart := np.setxor1d(a.splits[name], b.splits[name])):
                raise GraphError(
                    f"{a} and {b} disagree about the split {name!r}: they differ in {len(apart)} rows.",
                    "split only one of them, and the others follow it.",
                )


def batches_of(sets: Sequence[FeatureSet], rows: np.ndarray) -> list[Batch]:
    """The same rows of each, under the ids of the first that has any."""
    ids = next((each.ids[rows] for each in sets if each.ids is not None), rows)
    return [each.batch(rows)._named(ids) for each in sets]
