"""What can be done with a compiled function, besides calling it."""

import jax
import numpy as np
import pytest
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from numpy.testing import assert_array_equal

from vktrace.core.errors import FileFormatError
from vktrace.jax_plugin._pjrt import serialized

X = np.arange(1000, dtype=np.float32)


def compiled_increment(device, **options):
    return jax.jit(lambda x: x + 1, **options).lower(jax.device_put(X, device)).compile()


def test_a_serialized_function_loads_with_its_donations(vulkan):
    saved = serialize(compiled_increment(vulkan, donate_argnums=0))
    x = jax.device_put(X, vulkan)
    assert_array_equal(deserialize_and_load(*saved, backend="vulkan")(x), X + 1)
    assert x.is_deleted()


def test_a_damaged_function_does_not_load(vulkan):
    saved, *trees = serialize(compiled_increment(vulkan))
    with pytest.raises(jax.errors.JaxRuntimeError, match="is damaged"):
        deserialize_and_load(saved.replace(b"StableHLO", b"StableHLo"), *trees, backend="vulkan")


def test_other_bytes_and_later_versions_are_refused():
    saved = serialized.pack(3, b"module")
    assert serialized.unpack(saved) == (3, b"module")
    for other in b"", saved[:20], saved[1:]:
        with pytest.raises(FileFormatError, match="not a function"):
            serialized.unpack(other)
    with pytest.raises(FileFormatError, match="version 2"):
        serialized.unpack(saved.replace(b"\n\1", b"\n\2"))


def test_its_text_lists_its_kernels(vulkan, cpu):
    increment = compiled_increment(vulkan)
    ordered = jax.jit(jax.numpy.sort).lower(jax.device_put(X[:64], vulkan)).compile()
    assert "sort" in ordered.as_text()
    assert "map" in increment.as_text() and "sort" not in increment.as_text()
    assert compiled_increment(cpu).as_text().startswith("HloModule")
