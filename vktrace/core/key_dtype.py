"""The dtype of typed random keys: two 32-bit words that move together and are never numbers."""

from typing import Any

import numpy as np

from vktrace.core.errors import DTypeError

WORDS_PER_KEY = 2
# How NumPy holds a key. An array of these has the same bytes as the array of its words.
KEY_RECORD = np.dtype([("first", np.uint32), ("second", np.uint32)])


class extended(np.generic):
    """The kind of every dtype that is not NumPy's, for `issubdtype`."""


class prng_key(extended):
    """The kind of the dtype of typed random keys, for `issubdtype`."""


class _KeyDType:
    name = "key<fry>"
    type = prng_key
    kind, itemsize, isnative = KEY_RECORD.kind, KEY_RECORD.itemsize, True
    # NumPy takes any object with this attribute as a dtype.
    dtype = KEY_RECORD

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other == self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> str:
        return "KEY"

    def __repr__(self) -> str:
        return self.name


# It stands wherever a NumPy dtype does.
KEY: Any = _KeyDType()


def words_of(records: np.ndarray) -> np.ndarray:
    """Keys on the host as uint32, along a new last axis."""
    return np.ascontiguousarray(records).view(np.uint32).reshape(*records.shape, WORDS_PER_KEY)


def records_of(words: np.ndarray) -> np.ndarray:
    """Undo `words_of`."""
    return np.ascontiguousarray(words).view(KEY_RECORD).reshape(words.shape[:-1])


def not_numbers(operation: str, operands: str) -> DTypeError:
    return DTypeError(
        f"{operation} cannot take {operands}: random keys are not numbers.",
        "`random.key_data` gives the words of keys, and `random.wrap_key_data` makes keys of words.",
    )
