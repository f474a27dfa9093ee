"""The call path: what is cached, what is donated, and what a repeated call does not do."""

import copy
import dataclasses
import os
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace.calls.caches import MAX_SIGNATURES
from vktrace.core.errors import DeviceError, OutOfMemoryError
from vktrace.runtime.devices import numpy_device


def counted(function, **options):
    traces = []

    def noting(*args, **kwargs):
        traces.append(None)
        return function(*args, **kwargs)

    return vktrace.jit(noting, **options), traces


def costs(device):
    return dataclasses.replace(device.counters, submissions=0)


def test_repeated_calls_do_not_trace_compile_record_or_allocate(device, rng):
    f, traces = counted(lambda w, x: jnp.maximum(x @ w, 0) @ w.T)
    w = rng.standard_normal((8, 6), dtype=np.float32)
    resident = vktrace.device_put(w)

    def call():
        x = rng.standard_normal((2, 8), dtype=np.float32)
        np.testing.assert_allclose(f(resident, x), np.maximum(x @ w, 0) @ w.T, atol=1e-4)

    for _ in range(3):
        call()
    before = costs(device)
    for _ in range(100):
        call()
    assert (costs(device), len(traces)) == (before, 1)


def test_only_a_new_type_structure_or_static_value_traces_again():
    f, traces = counted(lambda x, n: x, static_argnums=1)
    two = np.ones(2, np.float32)
    calls = [(two, 1), (two[:1], 1), (two.astype("i4"), 1), ([two], 1), (1.0, 1), (np.float32(1), 1)]
    calls += [(two, static) for static in (2, 1.0, True, 0.0, -0.0, (1,), (1.0,))]
    for _ in range(2):
        for call in calls:
            f(*call)
        f(jnp.asarray(two), 1), f(two.astype(np.float64), 1)
        assert len(traces) == len(calls)


def test_static_arguments_may_come_by_position_or_by_name():
    f = vktrace.jit(lambda x, n=1: jnp.tile(x, n), static_argnames="n")
    assert [f(1.0).shape, f(1.0, 2).shape, f(n=3, x=1.0).shape] == [(1,), (2,), (3,)]


def test_a_method_can_be_jitted():
    class Scale:
        factor = 3

        @vktrace.jit(static_argnums=0)
        def apply(self, x):
            return x * self.factor

    assert int(Scale().apply(2)) == 6


def test_wrappers_of_one_function_share_their_work_until_caches_are_cleared():
    traces = []

    def f(x):
        traces.append(None)
        return x

    vktrace.jit(f)(1), vktrace.jit(f)(2)
    assert len(traces) == 1
    vktrace.jit(f).clear_cache()
    vktrace.jit(f)(1)
    assert len(traces) == 2


def test_the_oldest_signature_makes_way():
    f, traces = counted(lambda x: x, device=numpy_device())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for length in [*range(MAX_SIGNATURES + 1), MAX_SIGNATURES, 0]:
            f(np.ones(length))
    assert len(traces) == MAX_SIGNATURES + 2


@pytest.mark.parametrize("hits", [1, 20])
@pytest.mark.parametrize("route", ["shape", "static", "nested", "new wrapper"])
@pytest.mark.filterwarnings("ignore::vktrace.RecompileWarning")
def test_a_signature_in_use_outlives_any_number_of_others(route, hits):
    traces, device = [], numpy_device()

    def noting(x, tag):
        traces.append((len(x), tag))
        return x

    def wrapped():
        return vktrace.jit(noting, static_argnums=1, device=device)

    f = wrapped()
    call = {
        "shape": lambda n: f(np.ones(n + 1), 0),
        "static": lambda n: f(np.ones(1), n),
        "nested": lambda n: vktrace.eval_shape(lambda: f(np.ones(n + 1), 0)),
        "new wrapper": lambda n: wrapped()(np.ones(n + 1), 0),
    }[route]
    for other in range(1, 2 * MAX_SIGNATURES):
        for number in [0, other] * hits if route == "static" else [0] * hits + [other]:
            call(number)
    wrapped()(np.ones(1), 0)
    assert traces.count((1, 0)) == 1
    call(1)
    assert len(traces) == 2 * MAX_SIGNATURES + 1


def test_disable_jit_runs_plain_python():
    with vktrace.disable_jit():
        assert vktrace.jit(lambda x: "yes" if x > 0 else "no")(1.0) == "yes"


def test_a_second_process_compiles_no_glsl(device, tmp_path):
    script = """
import numpy as np, vktrace
from vktrace.runtime.devices import current_device
print(vktrace.jit(lambda x: (x @ x).sum())(np.ones((3, 3))), current_device().counters.glsl_compiles > 0)
"""
    environment = {**os.environ, "VKTRACE_CACHE_DIR": str(tmp_path)}
    outputs = [subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in range(2)]
    assert [output.split() for output in outputs] == [[b"27.0", b"True"], [b"27.0", b"False"]]


def test_results_survive_later_calls_and_changes_to_the_input():
    f, x, results = vktrace.jit(lambda x: (x + 1, x)), np.zeros(5, np.float32), []
    for number in range(100):
        x[:] = number
        results.append(f(x))
        if number % 7 == 0:
            np.asarray(results[-1][0])
    assert [(y.tolist(), same.tolist()) for y, same in results] == [
        ([n + 1] * 5, [n] * 5) for n in range(100)
    ]


def test_data_that_was_read_cannot_be_changed():
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(jnp.ones(3))[0] = 5


update = vktrace.jit(lambda x, i: x.at[i].set(9), donate_argnums=0)


def test_a_donated_array_is_updated_in_place_and_then_raises(device):
    x = jnp.zeros(1000)
    address, y = x.storage.address, update(x, 3)
    assert x.is_deleted() and y.storage.address == address
    assert np.flatnonzero(np.asarray(y)).tolist() == [3]
    with pytest.raises(RuntimeError, match="donated"):
        update(x, 3)


@pytest.mark.parametrize(
    "second_name",
    [
        copy.copy,
        jnp.array,
        lambda x: x.reshape(10, 100),
        lambda x: vktrace.device_put(x, x.device),
        vktrace.jit(lambda x: x),
        lambda x: pickle.loads(pickle.dumps(x)),
        np.asarray,
    ],
)
def test_donation_never_changes_another_array(second_name):
    x = jnp.zeros(1000)
    other = second_name(x)
    assert float(update(x, 3)[3]) == 9
    assert not np.asarray(other).any()


def test_two_results_that_are_one_value_can_be_donated_apart():
    first, second = vktrace.jit(lambda: (jnp.zeros(1000),) * 2)()
    update(first, 3)
    assert not np.asarray(second).any()


@pytest.mark.parametrize(
    ("fault", "is_lost"), [(KeyboardInterrupt, True), (DeviceError, True), (OutOfMemoryError, False)]
)
def test_a_call_that_stops_midway_leaves_no_half_updated_array(fault, is_lost, monkeypatch):
    def stop(*args):
        raise fault("stopped")

    x = jnp.zeros(1000)
    monkeypatch.setattr("vktrace.runtime.vulkan.executable.VulkanExecutable.__call__", stop)
    with pytest.raises(fault):
        update(x, 3)
    assert x.is_deleted() == is_lost


def test_donating_a_host_array_leaves_it_alone():
    x = np.zeros(1000, np.float32)
    assert float(update(x, 3)[3]) == 9 and not x.any()


def test_arrays_follow_the_device_that_one_of_them_is_committed_to(device):
    there = vktrace.device_put(np.ones(2), numpy_device())
    total = there + jnp.ones(2)
    assert total.device is numpy_device() and total.tolist() == [2, 2]
    assert vktrace.device_put(total, device).device is device


def test_a_captured_array_may_be_on_another_device(device):
    with vktrace.default_device(numpy_device()):
        there = jnp.arange(3.0)
    assert vktrace.jit(lambda x: x + there, device=device)(1.0).tolist() == [1, 2, 3]


def recompile_warnings(calls):
    with warnings.catch_warnings(record=True) as caught, vktrace.default_device(numpy_device()):
        warnings.simplefilter("always")
        for number in range(100):
            calls(number)
    assert all(w.category is vktrace.RecompileWarning and w.filename == __file__ for w in caught)
    return [str(w.message) for w in caught]


def test_many_shapes_warn_once_and_name_the_argument():
    f = vktrace.jit(lambda w, batch: w * batch["x"])
    (message,) = recompile_warnings(lambda n: f(1.0, {"x": np.ones(n)}))
    assert "the argument `batch['x']` changed from f32[31] to f32[32]" in message


def test_many_static_values_warn_once_and_name_the_argument():
    f = vktrace.jit(lambda x, rate: x * rate, static_argnums=1)
    (message,) = recompile_warnings(lambda n: f(1.0, n))
    assert "the static argument `rate` changed from 31 to 32" in message


def test_a_function_that_is_made_anew_each_time_warns_once():
    (message,) = recompile_warnings(lambda n: vktrace.jit(vktrace.grad(lambda x: x * x))(1.0))
    assert "outside any loop" in message


def test_a_few_shapes_and_eager_operations_do_not_warn():
    f = vktrace.jit(lambda x: -x)
    assert recompile_warnings(lambda n: (f(np.ones(n % 8)), jnp.exp(np.ones(n)))) == []
