"""What can be done with a compiled function, besides calling it."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from numpy.testing import assert_array_equal

from vktrace.core.errors import FileFormatError
from vktrace.jax_plugin._pjrt import executables, serialized

X = np.arange(1000, dtype=np.float32)


def compiled_increment(device, **options):
    return jax.jit(lambda x: x + 1, **options).lower(jax.device_put(X, device)).compile()


def test_a_serialized_function_loads_with_its_donations(vulkan):
    saved = serialize(compiled_increment(vulkan, donate_argnums=0))
    x = jax.device_put(X, vulkan)
    assert_array_equal(deserialize_and_load(*saved, backend="vulkan")(x), X + 1)
    assert x.is_deleted()


@pytest.fixture
def translations():
    with mock.patch.object(executables, "translate", wraps=executables.translate) as translate:
        yield translate


def test_a_program_is_compiled_again_only_by_other_source_or_for_another_device(vulkan, device, translations):
    def power(x):
        return jax.lax.fori_loop(0, 3, lambda _, y: jnp.dot(y, x, precision="highest"), np.tri(40, dtype="f"))

    shift = np.eye(40, k=1, dtype=np.float32)
    saved = serialize(jax.jit(power).lower(jax.device_put(shift, vulkan)).compile())

    def translations_to_load():
        translations.reset_mock()
        loaded = deserialize_and_load(*saved, backend="vulkan")
        assert_array_equal(loaded(shift), np.tri(40) @ np.eye(40, k=3))
        return translations.call_count

    assert translations_to_load() == 0
    with mock.patch.object(serialized, "_source_digest", return_value=bytes(32)):
        assert translations_to_load() == 1
    with mock.patch.object(type(device), "compiles_as", "another"):
        assert translations_to_load() == 1


@pytest.fixture
def persistent_cache(tmp_path):
    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[name] for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    yield
    apply(before)


def test_jax_s_persistent_cache_saves_compiling(vulkan, persistent_cache, translations):
    for _ in range(2):
        assert_array_equal(compiled_increment(vulkan)(X), X + 1)
    assert translations.call_count == 1


def test_the_persistent_cache_does_not_mix_up_callbacks(vulkan, persistent_cache):
    def adding(amount):
        return jax.jit(lambda x: jax.pure_callback(lambda x: np.asarray(x) + amount, x, x))

    functions, x = [adding(1), adding(2)], jax.device_put(X, vulkan)
    assert_array_equal(jax.device_get([function(x) for function in functions]), [X + 1, X + 2])


def test_a_damaged_function_does_not_load(vulkan):
    saved, *trees = serialize(compiled_increment(vulkan))
    with pytest.raises(jax.errors.JaxRuntimeError, match="is damaged"):
        deserialize_and_load(saved.replace(b"StableHLO", b"StableHLo"), *trees, backend="vulkan")


def test_other_bytes_and_later_versions_are_refused():
    saved = serialized.pack(serialized.Saved(3, b"module"))
    assert serialized.unpack(saved) == (3, b"module", None)
    for other in b"", saved[:20], saved[1:]:
        with pytest.raises(FileFormatError, match="not a function"):
            serialized.unpack(other)
    with pytest.raises(FileFormatError, match="version 2"):
        serialized.unpack(saved.replace(b"\n\1", b"\n\2", 1))


def test_its_text_lists_its_kernels(vulkan, cpu):
    increment = compiled_increment(vulkan)
    ordered = jax.jit(jnp.sort).lower(jax.device_put(X[:64], vulkan)).compile()
    assert "sort" in ordered.as_text()
    assert "map" in increment.as_text() and "sort" not in increment.as_text()
    assert compiled_increment(cpu).as_text().startswith("HloModule")


def test_compiler_options_are_checked_as_on_the_cpu(vulkan):
    x = jax.device_put(np.float32(2), vulkan)
    lowered = jax.jit(lambda x: x * x).lower(x)
    assert lowered.compile({"xla_embed_ir_in_executable": True})(x) == 4
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option: 'xla_embed_it'"):
        lowered.compile({"xla_embed_it": True})
    with pytest.raises(jax.errors.JaxRuntimeError, match="not a valid bool"):
        lowered.compile({"xla_embed_ir_in_executable": "perhaps"})


def test_compiling_logs_no_complaint(vulkan, caplog):
    with caplog.at_level("INFO", "jax._src.cache_key"):
        jax.jit(lambda x: x + 7)(jax.device_put(1.0, vulkan))
    assert [record.getMessage() for record in caplog.records if record.name == "jax._src.cache_key"] == []
