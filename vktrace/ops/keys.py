"""Between typed random keys and their words. Both are the same bytes, so neither direction costs anything."""

from vktrace.core.dtypes import UINT32
from vktrace.core.errors import ArgumentError
from vktrace.core.key_dtype import KEY, WORDS_PER_KEY, records_of, words_of
from vktrace.core.primitive import Primitive
from vktrace.core.types import ArrayType


def _not_a_key(given: ArrayType) -> ArgumentError:
    return ArgumentError(f"Expected a random key, but got {given}.", "make one with `random.key(seed)`.")


def keys_type(words: ArrayType) -> ArrayType:
    """The type of the keys that these words make up."""
    if words.dtype != UINT32 or words.shape[-1:] != (WORDS_PER_KEY,):
        raise _not_a_key(words)
    return ArrayType(words.shape[:-1], KEY)


def _words_type(keys: ArrayType) -> ArrayType:
    if keys.dtype is not KEY:
        raise _not_a_key(keys)
    return keys.as_words()


words_to_keys: Primitive = Primitive(
    "words_to_keys",
    infer=keys_type,
    numpy=records_of,
    batch=lambda words: words_to_keys(words),
    on_words=lambda words: words,
)
keys_to_words: Primitive = Primitive(
    "keys_to_words",
    infer=_words_type,
    numpy=words_of,
    batch=lambda keys: keys_to_words(keys),
    on_words=lambda words: words,
)
