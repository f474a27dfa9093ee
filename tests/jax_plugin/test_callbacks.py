"""JAX's callbacks, prints and checks on the plugin, against the same program on JAX's CPU."""

import gc
import io
import logging
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Mesh, PartitionSpec

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


@pytest.fixture(autouse=True)
def on_vulkan(vulkan):
    with jax.default_device(vulkan):
        yield


def in_a_nest(tell, x):
    def inner(state):
        i, x = state
        lax.cond(i % 2 == 0, lambda: tell(i, x), lambda: None)
        return i + 1, x + 1

    def outer(x, count):
        tell(count, x)
        return lax.while_loop(lambda state: state[0] < count, inner, (0, x))[1], x

    return lax.scan(outer, x, jnp.array([3, 0, 2]))


def under_grad(tell, x):
    @jax.checkpoint
    def step(y, i):
        tell(i, y)
        return y * y, None

    return jax.grad(lambda x: lax.scan(step, x, jnp.arange(2))[0].sum())(x)


def under_vmap(tell, x):
    return jax.vmap(lambda i, y: (tell(i, y), y * 2)[1])(jnp.arange(2), x)


def in_a_shard_map(tell, x):
    mesh = Mesh(np.array([jax.config.jax_default_device]), ["rows"])
    rows = PartitionSpec("rows")
    return jax.shard_map(lambda y: (tell(1, y), y * 2)[1], mesh=mesh, in_specs=rows, out_specs=rows)(x)


def twice_with_no_results(tell, x):
    for _ in range(2):
        tell(1, x)
        tell(2, x[:0])


PROGRAMS = [in_a_nest, under_grad, under_vmap, in_a_shard_map, twice_with_no_results]


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_debug_callbacks_come_as_on_the_cpu(vulkan, cpu, program, ordered):
    def run(device, ordered):
        seen = []

        def note(i, x):
            seen.append((int(i), x.tolist(), type(x), x.devices()))

        def tell(*values):
            jax.debug.callback(note, *values, ordered=ordered)

        with jax.default_device(device):
            results = jax.jit(lambda x: program(tell, x))(jnp.array([2.0, 3.0]))
            jax.effects_barrier()
        return seen, jax.tree.map(lambda x: x.tolist(), results)

    # Even calls that JAX does not order keep the program's order.
    ours, expected = run(vulkan, ordered), run(cpu, True)
    assert ours == expected and ours[0]


def test_prints_and_logs(capsys, caplog):
    @jax.jit
    def function(x):
        lax.fori_loop(0, 2, lambda i, _: jax.debug.print("{} of {y}", i, y=x * 2, ordered=True), None)
        jax.debug.log("logged {}", x)

    with caplog.at_level(logging.INFO):
        function(jnp.arange(2))
    jax.debug.print("eagerly {}", jnp.float32(1.5))
    assert capsys.readouterr().out == "0 of [0 2]\n1 of [0 2]\neagerly 1.5\n"
    assert "logged [0 1]" in caplog.text


def test_a_breakpoint_shows_values():
    shown = io.StringIO()

    @jax.jit
    def function(x):
        y = x * 2
        jax.debug.breakpoint(stdin=io.StringIO("p y + 1\nc\n"), stdout=shown, backend="cli", num_frames=1)
        return y

    assert function(jnp.int32(20)) == 40
    assert "Array(41, dtype=int32)" in shown.getvalue()


@pytest.mark.parametrize("ordered", [False, True])
def test_io_callbacks_feed_a_loop(ordered):
    source = iter(range(1, 100))

    def take():
        return io_callback(lambda: np.float32(next(source)), SCALAR, ordered=ordered)

    @jax.jit
    def function():
        take()  # Its result is unused.
        return lax.while_loop(lambda total: total < 20, lambda total: total + take(), 0.0), take(), take()

    assert function() == (2 + 3 + 4 + 5 + 6, 7, 8)
    assert function() == (10 + 11, 12, 13)


@pytest.mark.parametrize("method", ["sequential", "expand_dims"])
def test_pure_callbacks_under_vmap_and_grad(vulkan, method):
    @jax.custom_jvp
    def sine(x):
        return jax.pure_callback(np.sin, x, x, vmap_method=method)

    sine.defjvp(lambda x, t: (sine(x[0]), sine(x[0] + np.pi / 2) * t[0]))
    x = np.linspace(0, 1, 3, dtype=np.float32)
    for function in (jax.vmap(jax.grad(sine)), jax.jit(jax.vmap(jax.grad(sine)))):
        slopes = function(x)
        assert slopes.devices() == {vulkan}
        np.testing.assert_allclose(slopes, np.cos(x), rtol=1e-5)


def test_a_callback_in_a_pmap(vulkan):
    doubled = jax.pmap(lambda x: jax.pure_callback(lambda y: y * 2, x, x) + 1, devices=[vulkan])
    assert doubled(np.array([[1, 2]], np.int32)).tolist() == [[3, 5]]


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_callback_may_run_jax_on_the_same_device(vulkan, in_a_thread):
    def on_host(x):
        found = []

        def work():
            found.append(np.asarray(-jax.device_put(x, vulkan)))

        thread = threading.Thread(target=work)
        (thread.start(), thread.join(60)) if in_a_thread else work()
        return found[0]

    function = jax.jit(lambda x: (x * 10).max() + jax.pure_callback(on_host, x, x))
    assert function(jnp.array([3, 1, 2])).tolist() == [27, 29, 28]


def test_an_exception_arrives_with_its_type_and_text():
    def on_host(x):
        if x < 0:
            raise LookupError("no negative numbers")
        return np.zeros(2) if x == 0 else x

    function = jax.jit(lambda x: jax.pure_callback(on_host, SCALAR, x) + 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="LookupError: no negative numbers"):
        function(-1.0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Incorrect output shape"):
        function(0.0)
    assert function(1.0) == 2


def test_functions_that_look_alike_are_never_confused():
    def adding(n):
        return jax.jit(lambda x: jax.pure_callback(lambda y: y + n, SCALAR, x))

    for n in range(20):  # Each is freed before the next is made, which may then get its address.
        assert adding(n)(0.0) == n
        gc.collect(0)
    lowered = [adding(n).lower(0.0) for n in range(3)]
    jax.clear_caches()
    assert [each.compile()(0.0) for each in lowered] == [0, 1, 2]


def test_the_function_lives_as_long_as_the_executable():
    def on_host(x):
        return x * 2

    alive = weakref.ref(on_host)
    compiled = jax.jit(lambda x, f=on_host: jax.pure_callback(f, SCALAR, x)).lower(1.0).compile()
    executable = compiled.runtime_executable()
    del on_host, compiled
    jax.clear_caches()
    gc.collect()
    (result,) = executable.execute([jnp.float32(4)])
    assert result == 8
    del executable
    jax.device_put(1.0)  # The plugin frees what JAX has let go of in its next call.
    gc.collect()
    assert alive() is None


def test_export_refuses_a_callback():
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        jax.export.export(jax.jit(lambda x: jax.pure_callback(np.sin, x, x)), platforms=["vulkan"])(1.0)


def test_checkify_finds_faults_in_loops():
    def function(x, i):
        def step(y, _):
            checkify.check(y < 5, "{y} is too large", y=y)
            checkify.debug_check(y != 2.5, "unlucky")
            return y + x[i], None

        return lax.scan(step, x[0], length=3)[0]

    checked = jax.jit(checkify.checkify(function, checkify.user_checks | checkify.index_checks))
    x = jnp.array([1.0, 3.0, 1.5, 0.0])
    assert checked(x, 0)[0].get() is None
    for i, message in [(1, "7.0 is too large"), (2, "unlucky"), (4, "out-of-bounds indexing")]:
        assert message in checked(x, i)[0].get()
    assert jax.jit(lambda x: (checkify.debug_check(x < 0, "ignored"), x)[1])(1.0) == 1


def test_a_buffer_callback_fills_in_its_results_and_leaves_its_arguments(vulkan):
    def fill(context, results, x, total):
        assert not x.writeable
        np.asarray(results[0])[...] = np.asarray(x)[::-1]
        np.asarray(results[1])[...] += np.from_dlpack(x)

    x, total = jax.device_put([np.arange(50), np.full(50, 7)], vulkan)
    call = buffer_callback(fill, (x, total), input_output_aliases={1: 1})
    expected = [np.arange(50)[::-1], np.arange(50) + 7, np.full(50, 7)]
    np.testing.assert_array_equal(jax.device_get([*jax.jit(call)(x, total), total]), expected)
