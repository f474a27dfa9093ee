"""Splits and folds that are stratified, grouped or ordered in time, by scikit-learn's splitters.

Everything here deals positions from 0 to `count - 1`.
"""

import importlib
import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from vktrace.core.errors import ArgumentError

# A split that is both stratified and grouped is put together from at most this many folds.
_MOST_PIECES = 20


class Keys(NamedTuple):
    """For each row its class, its group and its time, as ranks. None is for what does not matter."""

    classes: np.ndarray | None
    groups: np.ndarray | None
    times: np.ndarray | None

    @property
    def any(self) -> bool:
        return any(each is not None for each in self)

    def of(self, rows: np.ndarray) -> "Keys":
        return Keys(*(None if each is None else each[rows] for each in self))


def _splitter(name: str, *args: Any, **options: Any) -> Any:
    try:
        selection = importlib.import_module("sklearn.model_selection")
    except ImportError as error:
        raise ArgumentError("Such splits need scikit-learn.", "`pip install scikit-learn`.") from error
    return getattr(selection, name)(*args, **options)


def _pairs(splitter: Any, count: int, keys: Keys) -> list[tuple[np.ndarray, np.ndarray]]:
    try:
        return list(splitter.split(np.zeros((count, 1)), keys.classes, keys.groups))
    except ValueError as error:
        raise ArgumentError(f"{type(splitter).__name__} cannot divide these rows: {error}") from error


def _require_time_alone(keys: Keys) -> None:
    if keys.classes is not None or keys.groups is not None:
        raise ArgumentError("Time decides every row's place, so `order_by` excludes `stratify` and `groups`.")


def folds(how: Any, count: int, keys: Keys, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Pairs of training and validation rows. `how` is their number, or a splitter."""
    if hasattr(how, "get_n_splits"):
        order = np.arange(count) if keys.times is None else np.argsort(keys.times, kind="stable")
        return [(order[a], order[b]) for a, b in _pairs(how, count, keys.of(order))]
    if keys.times is not None:
        _require_time_alone(keys)
        # Moments are dealt, and not rows, so that no moment is both trained on and validated.
        pairs = _pairs(_splitter("TimeSeriesSplit", how), keys.times.max() + 1, Keys(None, None, None))
        times = keys.times
        return [(np.flatnonzero(np.isin(times, a)), np.flatnonzero(np.isin(times, b))) for a, b in pairs]
    name = "Stratified" * (keys.classes is not None) + "Group" * (keys.groups is not None) + "KFold"
    return _pairs(_splitter(name, how, shuffle=True, random_state=seed), count, keys)


def cuts(shares: Iterable[float], count: int) -> list[int]:
    return [round(share * count) for share in itertools.accumulate(shares)][:-1]


def parts(shares: Sequence[float], count: int, keys: Keys, seed: int) -> list[np.ndarray]:
    """The rows of each share."""
    if len(shares) == 1 or not count:
        return [np.arange(count) for _ in shares]
    if keys.times is not None:
        _require_time_alone(keys)
        order = np.argsort(keys.times, kind="stable")
        times = keys.times[order]
        # A cut moves back to where its moment begins.
        return np.split(order, np.searchsorted(times, times[np.minimum(cuts(shares, count), count - 1)]))
    if keys.classes is not None and keys.groups is not None:
        denominators = (Fraction(share).limit_denominator(100).denominator for share in shares)
        number = max(min(math.lcm(*denominators), _MOST_PIECES, keys.groups.max() + 1), 2)
        piece = np.zeros(count, int)
        for position, (_, held_out) in enumerate(folds(int(number), count, keys, seed)):
            piece[held_out] = position
        share_of_row = np.searchsorted(cuts(shares, number), piece, side="right")
        return [np.flatnonzero(share_of_row == position) for position in range(len(shares))]
    name = "GroupShuffleSplit" if keys.classes is None else "StratifiedShuffleSplit"
    found, rest = [], np.arange(count)
    for position, share in enumerate(shares[:-1]):
        units = len(rest) if keys.groups is None else len(np.unique(keys.groups[rest]))
        size = max(round(units * share / sum(shares[position:])), 1)
        splitter = _splitter(name, 1, train_size=size, test_size=units - size, random_state=seed)
        ((taken, left),) = _pairs(splitter, len(rest), keys.of(rest))
        found.append(rest[taken])
        rest = rest[left]
    return [*found, rest]
