"""Arrays in the host's memory, and arrays whose axes lie in another order."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import SingleDeviceSharding
from numpy.testing import assert_array_equal

X = np.arange(3 * 4 * 5, dtype=np.float32).reshape(3, 4, 5)
# It is not its own inverse, so a transpose in the wrong direction shows.
ROTATED = (1, 2, 0)


def in_memory(device, kind):
    return SingleDeviceSharding(device, memory_kind=kind)


def in_order(device, order, kind="device"):
    return Format(Layout(order), in_memory(device, kind))


@pytest.mark.parametrize("kind", ["pinned_host", "unpinned_host"])
def test_an_array_on_the_host_takes_no_memory_of_the_device(vulkan, kind):
    def bytes_in_use():
        gc.collect()
        return vulkan.memory_stats()["bytes_in_use"]

    host, large = in_memory(vulkan, kind), np.arange(1 << 16, dtype=np.int32)
    increment = jax.jit(lambda x: x + 1, out_shardings=host).lower(jax.device_put(large, vulkan)).compile()
    before = bytes_in_use()
    arrays = [jax.device_put(large, host), jax.device_put(jax.device_put(large, vulkan), host)]
    arrays.append(increment(jax.device_put(large - 1, vulkan)))
    assert bytes_in_use() < before + large.nbytes
    assert increment.memory_analysis().host_output_size_in_bytes == large.nbytes
    for x in arrays:
        assert x.sharding.memory_kind == kind
        assert_array_equal(x, large)
    back = jax.device_put(arrays[0], in_memory(vulkan, "device"))
    assert bytes_in_use() >= before + large.nbytes
    assert_array_equal(back, large)


@pytest.mark.parametrize("x", [X, X[0, 0], X[:0]], ids=["large", "small", "empty"])
def test_a_step_can_keep_its_state_on_the_host(vulkan, x):
    host, own = in_memory(vulkan, "pinned_host"), in_memory(vulkan, "device")

    def step(state, x):
        state = jax.device_put(state, own) + x
        return jax.device_put(state, host), state * 2

    step = jax.jit(step, donate_argnums=0, out_shardings=(host, own))
    state = jax.device_put(x, host)
    kept = jax.device_put(state, host, may_alias=False)
    for _ in range(2):
        state, doubled = step(state, x)
    assert (state.sharding.memory_kind, doubled.sharding.memory_kind) == ("pinned_host", "device")
    assert_array_equal(jax.device_get([state, doubled, kept]), [3 * x, 6 * x, x])


def test_an_array_keeps_its_values_in_another_layout(vulkan, cpu):
    x = jax.device_put(X, in_order(vulkan, ROTATED))
    assert x.format.layout.major_to_minor == ROTATED
    # JAX reads an array back as it lies.
    assert np.asarray(x).transpose(ROTATED).flags.c_contiguous
    places = in_memory(vulkan, "pinned_host"), cpu, in_order(vulkan, (0, 1, 2))
    for same in x, jnp.array(x), *(jax.device_put(x, place) for place in places):
        assert_array_equal(same, X)


def test_one_function_takes_arrays_in_either_layout(vulkan):
    increment = jax.jit(lambda x: x + 1)
    for order in [(0, 1, 2), ROTATED] * 2:
        result = increment(jax.device_put(X, in_order(vulkan, order)))
        assert result.format.layout.major_to_minor == (0, 1, 2)
        assert_array_equal(result, X + 1)


def test_a_donated_array_can_change_its_layout(vulkan):
    cube = X[:, :3, :3]
    increment = jax.jit(lambda x: x + 1, donate_argnums=0, out_shardings=in_order(vulkan, ROTATED))
    assert_array_equal(increment(increment(jax.device_put(cube, vulkan))), cube + 2)


def test_a_compiled_function_refuses_another_layout(vulkan):
    compiled = jax.jit(lambda x: x + 1).lower(jax.device_put(X, vulkan)).compile()
    assert compiled.input_formats[0][0].layout.major_to_minor == (0, 1, 2)
    with pytest.raises(jax.errors.JaxRuntimeError, match="another layout"):
        compiled.runtime_executable().execute_sharded([jax.device_put(X, in_order(vulkan, ROTATED))])


def test_a_tiled_layout_is_refused(vulkan):
    tiled = Format(Layout((0, 1, 2), tiling=((2, 2),)), in_memory(vulkan, "device"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="needs more than an order of the axes"):
        jax.device_put(X, tiled)
