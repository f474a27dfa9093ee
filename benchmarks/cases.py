"""What is timed, and when two libraries' results count as the same."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

# Outputs are compared on evenly spread elements, to keep the check quick: about this many of an array,
# and of a whole tree.
MAX_OF_ARRAY, MAX_OF_TREE = 1 << 19, 1 << 23


class Tolerance(NamedTuple):
    """The largest relative error of an array, in the Frobenius norm, that counts as the same result."""

    exact: float
    # Where either side may round the operands of float32 products to TF32, if that makes a difference.
    rounded: float | None = None
    # The share of elements that is left out, worst first, because rounding can tip a decision behind them.
    outliers: float = 0.0
    # Judges a tree as one array. That is for trees in which some leaves hold nothing but rounding errors.
    pooled: bool = False


class Case(NamedTuple):
    function: Any
    arguments: tuple[Any, ...]
    # One for the whole result, or a list with one for each of its parts.
    tolerance: float | Tolerance | list[Tolerance]
    # One timed call, if that is more than `function(*arguments)`.
    call: Callable[[], Any] | None = None
    # Splits a result into the parts that a list of tolerances is for.
    parts: Callable[[Any], Sequence[Any]] = tuple


class Sample(NamedTuple):
    """One part of a result, on the host."""

    arrays: list[np.ndarray]
    tolerance: Tolerance


class Difference(NamedTuple):
    error: float
    tolerance: float

    @property
    def acceptable(self) -> bool:
        return self.error <= self.tolerance


def _spread(array: Any, count: int) -> np.ndarray:
    flat = np.asarray(array).ravel()
    stride = max(flat.size // count, 1)
    # A stride that shares a factor with the length of an axis would never see some of its positions.
    while stride > 1 and math.gcd(stride, flat.size) > 1:
        stride += 1
    return flat[::stride].astype(np.float64 if flat.dtype == np.float64 else np.float32)


def sample(lib: Any, case: Case, result: Any) -> list[Sample]:
    if isinstance(case.tolerance, list):
        parts = list(zip(case.parts(result), case.tolerance, strict=True))
    else:
        parts = [(result, case.tolerance if isinstance(case.tolerance, tuple) else Tolerance(case.tolerance))]
    samples = []
    for part, tolerance in parts:
        leaves = lib.tree.leaves(part)
        count = min(MAX_OF_ARRAY, MAX_OF_TREE // len(leaves))
        arrays = [_spread(leaf, count) for leaf in leaves]
        samples.append(Sample([np.concatenate(arrays)] if tolerance.pooled else arrays, tolerance))
    return samples


def relative_error(found: np.ndarray, expected: np.ndarray, outliers: float = 0.0) -> float:
    """It is infinite if the sizes differ or an element is not finite, even among the outliers."""
    if found.shape != expected.shape or not (np.isfinite(found).all() and np.isfinite(expected).all()):
        return math.inf
    expected = expected.astype(np.float64)
    squares = np.square(found - expected)
    if left_out := int(outliers * squares.size):
        squares = np.partition(squares, -left_out)[:-left_out]
    distance, length = math.sqrt(squares.sum()), math.sqrt(np.square(expected).sum())
    if not length:
        return math.inf if distance else 0.0
    return distance / length


def differences(found: list[Sample], expected: list[Sample], rounded: bool) -> list[Difference]:
    """For each part, the error of its worst array."""
    compared = []
    for (ours, tolerance), (theirs, _) in zip(found, expected, strict=True):
        error = math.inf
        if len(ours) == len(theirs):
            error = max(relative_error(a, b, tolerance.outliers) for a, b in zip(ours, theirs, strict=True))
        compared.append(Difference(error, (rounded and tolerance.rounded) or tolerance.exact))
    return compared
