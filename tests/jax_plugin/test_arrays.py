"""JAX's devices, arrays and calls on the vulkan platform."""

import gc
import gzip
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vktrace
import vktrace.jax_plugin
from tests.jax_plugin.stalling import stalled

X = np.arange(1000, dtype=np.float32)
increment, increment_in_place = jax.jit(lambda x: x + 1), jax.jit(lambda x: x + 1, donate_argnums=0)


def test_a_device_has_its_real_name(vulkan, device):
    assert (vulkan.platform, vulkan.device_kind, str(vulkan)) == ("vulkan", device.name, "vulkan:0")


def test_memory_stats_follow_the_arrays(vulkan):
    gc.collect()
    before = vulkan.memory_stats()["bytes_in_use"]
    x = jax.device_put(np.zeros(1 << 20, np.float32), vulkan)
    during = vulkan.memory_stats()
    assert during["bytes_limit"] > during["peak_bytes_in_use"] >= during["bytes_in_use"] == before + x.nbytes
    x.delete()
    assert vulkan.memory_stats()["bytes_in_use"] == before


def test_jax_s_memory_profile_has_the_arrays_and_survives_the_executables(vulkan):
    x = increment(jax.device_put(X, vulkan))
    profile = gzip.decompress(jax.profiler.device_memory_profile("vulkan"))
    assert str(x.device).encode() in profile and b"executable" in profile


DTYPES = ["?", "i1", "u2", "i4", "f2", "f4", "c8"]
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed with gaps": lambda x: x[::-1, :, ::-2],
    "broadcast": lambda x: np.broadcast_to(x[0, 0], (40, 5)),
    "empty": lambda x: x[:0],
    "few": lambda x: x[0, :2, 1],
    "scalar": lambda x: x[1, 1, 1, ...],
}


@pytest.mark.parametrize("dtype", [*DTYPES, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_any_array_goes_to_the_device_and_back(vulkan, cpu, dtype):
    whole = (np.arange(6 * 7 * 5).reshape(6, 7, 5) % 7).astype(dtype)
    for view in VIEWS.values():
        x = jax.device_put(view(whole), vulkan)
        assert x.on_device_size_in_bytes() == view(whole).nbytes
        on_cpu = jax.device_put(x, cpu)
        for copy in x, on_cpu, jax.device_put(on_cpu, vulkan):
            assert_array_equal(np.asarray(copy), view(whole), strict=True)


def test_any_byte_but_zero_is_true(vulkan):
    x = jax.device_put(np.array([0, 1, 172, 2], np.uint8).view(bool), vulkan)
    for number in x.view(np.int8), x.astype(np.int32):
        assert_array_equal(number, [0, 1, 1, 1])


@pytest.mark.parametrize("size", [3, 1000])
def test_an_upload_copies_before_it_returns(vulkan, size):
    host = X[:size].copy()
    with stalled():
        x = jax.device_put(host, vulkan)
        host[:] = -1
    assert_array_equal(increment(x), X[:size] + 1)


def test_a_python_number_takes_no_submission_of_its_own(vulkan, device):
    scale, x = jax.jit(jnp.multiply), jax.device_put(X, vulkan)
    scale(x, 2.0)
    before = device.counters.submissions
    y = scale(x, 3.0)
    assert device.counters.submissions == before + 1
    assert_array_equal(y, 3 * X)


def test_calls_return_before_the_work_is_done(vulkan):
    x = increment(jax.device_put(X, vulkan)).block_until_ready()
    with stalled():
        y = increment(x)
        assert x.is_ready() and not y.is_ready()
        y.copy_to_host_async()
        z = increment(y)
        assert not z.is_ready()
    assert z.block_until_ready().is_ready()
    assert_array_equal(y, X + 2)


def test_an_array_is_ready_the_first_time_that_it_is_asked(vulkan, device):
    y = increment(jax.device_put(X, vulkan))
    device.timeline.wait(device.timeline.submitted)
    assert y.is_ready()


def test_donation_updates_in_place(vulkan):
    x = jax.device_put(X, vulkan)
    address = x.unsafe_buffer_pointer()
    y = increment_in_place(x)
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address
    assert_array_equal(y, X + 1)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        increment(x)


@pytest.mark.parametrize("survivor", [0, 1])
def test_donation_updates_in_place_once_the_other_copy_is_gone(vulkan, survivor):
    twins = [jax.device_put(X, vulkan)]
    twins.append(jax.device_put(twins[0], vulkan, may_alias=False))
    x = twins[survivor]
    twins[1 - survivor].delete()
    address = x.unsafe_buffer_pointer()
    y = increment_in_place(x)
    assert y.unsafe_buffer_pointer() == address
    assert_array_equal(y, X + 1)


@pytest.mark.parametrize("values", [0.0, X])
def test_a_new_array_is_donated_without_a_copy(vulkan, values):
    with jax.default_device(vulkan):
        x = jnp.array(values)
        address = x.unsafe_buffer_pointer()
        y = increment_in_place(x)
    assert y.unsafe_buffer_pointer() == address
    assert_array_equal(y, values + 1)


def test_donation_spares_a_program_s_constant(vulkan):
    with jax.default_device(vulkan):
        constant = jax.jit(lambda: X)
        for _ in range(2):
            assert_array_equal(increment_in_place(constant()), X + 1)


@pytest.mark.parametrize("donated", [0, 1])
def test_donation_spares_the_other_copy(vulkan, donated):
    twins = [jax.device_put(X, vulkan)]
    twins.append(jax.device_put(twins[0], vulkan, may_alias=False))
    assert_array_equal(increment_in_place(twins[donated]), X + 1)
    assert_array_equal(twins[1 - donated], X)


def test_donation_spares_a_download_that_has_begun(vulkan):
    x = jax.device_put(X, vulkan)
    increment_in_place(increment(x))
    with ThreadPoolExecutor(1) as pool, stalled():
        y = increment(x)
        download = pool.submit(np.array, y)
        assert not wait([download], timeout=0.5).done
        z = increment_in_place(y)
    assert_array_equal(download.result(), X + 1)
    assert_array_equal(z, X + 2)


@pytest.mark.parametrize("size", [3, 1000])
@pytest.mark.parametrize(
    "twins",
    [
        lambda x: (x, jax.device_put(x, may_alias=False)),
        lambda x: (x, jnp.array(x, copy=True)),
        lambda x: (x, jax.jit(lambda x: x.reshape(1, -1))(x)),
        jax.jit(lambda x: (x * 1, x * 1)),
    ],
    ids=["device_put", "copy", "reshape", "two results"],
)
def test_donating_an_array_leaves_its_twin_whole(vulkan, twins, size):
    kept, given = twins(jax.device_put(X[:size], vulkan))
    assert_array_equal(increment_in_place(given).ravel(), X[:size] + 1)
    assert_array_equal(kept, X[:size])


@pytest.mark.parametrize("donated", [0, 1, (0, 1)])
def test_an_array_that_is_donated_and_passed_again_is_refused_and_kept(vulkan, donated):
    x = jax.device_put(X, vulkan)
    with pytest.raises(
        (jax.errors.JaxRuntimeError, ValueError), match=r"donated as argument . is also passed"
    ):
        jax.jit(lambda a, b: (a + b, a - b), donate_argnums=donated)(x, x)
    assert_array_equal(increment_in_place(x), X + 1)


def test_an_executable_s_constants_go_with_it(vulkan):
    x = jax.device_put(X, vulkan)
    increment(x)
    jax.clear_caches()
    gc.collect()
    before = vulkan.memory_stats()["bytes_in_use"]
    table = np.arange(1 << 18, dtype=np.float32)
    assert_array_equal(jax.jit(lambda x: jnp.take(table, x.astype(int)))(x), X)
    jax.clear_caches()
    gc.collect()
    assert vulkan.memory_stats()["bytes_in_use"] < before + table.nbytes


def test_a_compiled_function_knows_its_cost(vulkan):
    x = jax.device_put(np.ones((64, 64), np.float32), vulkan)
    compiled = jax.jit(lambda x: jnp.tanh(x @ x) @ x).lower(x).compile()
    assert compiled.cost_analysis()["flops"] == 2 * 2 * 64**3
    memory = compiled.memory_analysis()
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (x.nbytes, x.nbytes)
    assert memory.temp_size_in_bytes == x.nbytes


def test_a_profile_has_the_user_s_lines(vulkan, device):
    @jax.jit(donate_argnums=0)
    def layers(x):
        hidden = x @ x
        return hidden @ hidden

    x, results = jax.device_put(np.ones((64, 64), np.float32), vulkan), []
    report = vktrace.jax_plugin.profile(lambda: results.append(layers(x)))
    first = layers.__wrapped__.__code__.co_firstlineno + 2
    assert [kernel.lines for kernel in report.kernels] == [(f"test_arrays.py:{first + n}",) for n in (0, 1)]
    assert report.device == device.name
    assert_array_equal(results[0], np.full((64, 64), 64.0**3))


def test_a_profile_of_work_on_the_cpu_is_refused():
    with pytest.raises(vktrace.errors.UnsupportedError, match="JAX_PLATFORMS=vulkan"):
        vktrace.jax_plugin.profile(increment, X)


def test_dlpack_gives_a_copy_on_the_host(vulkan, cpu):
    with jax.enable_x64():
        x = jax.device_put(X.astype(np.float64) + 1e-9, vulkan)
    taken = np.from_dlpack(x)
    assert_array_equal(taken, X.astype(np.float64) + 1e-9)
    assert not np.shares_memory(taken, np.asarray(x))
    assert jnp.from_dlpack(increment(jax.device_put(X, vulkan)), device=vulkan).tolist() == (X + 1).tolist()
    with pytest.raises(BufferError, match="only be exported as a copy"):
        x.__dlpack__(copy=False)
    on_cpu = jax.device_put(X, cpu)
    assert np.from_dlpack(on_cpu).ctypes.data == on_cpu.unsafe_buffer_pointer()
