"""Starting, Ctrl-C, threads, failures and exit, each in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.paths import PYTHON_PATH

PREAMBLE = """
import gc, os, signal, sys, threading, time
import jax, jax.numpy as jnp, numpy as np
import vktrace
from tests.jax_plugin.stalling import stall, stalled
X = np.arange(1000, dtype=np.float32)
increment = jax.jit(lambda x: x + 1)
# jaxlib raises the second where it calls a function that it has called before.
FAILURES = jax.errors.JaxRuntimeError, ValueError
def send_soon(number=signal.SIGINT, seconds=0.3):
    threading.Timer(seconds, os.kill, (os.getpid(), number)).start()
def raises(kind, action):
    try:
        action()
    except kind as error:
        return str(error)
    sys.exit(f"{action} raised no {kind}")
"""


def start(script, preamble=PREAMBLE, **variables):
    environment = {**os.environ, "PYTHONPATH": PYTHON_PATH, "JAX_PLATFORMS": "vulkan", **variables}
    return subprocess.run(
        [sys.executable, "-c", preamble + textwrap.dedent(script)],
        env={name: value for name, value in environment.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=180,
    )


def run(script, **options):
    """What a script prints. It must end well, and with no complaint of Python's or the C library's."""
    result = start(script, **options)
    assert result.returncode == 0, result.stderr
    assert not any(word in result.stderr for word in ("Traceback", "Exception", "terminate")), result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("platforms", [None, "cpu"])
def test_jax_is_untouched_unless_the_platform_is_named(platforms):
    script = """
        import sys, jax
        assert jax.numpy.ones(3).sum().device.platform != "vulkan"
        print(sorted(name for name in sys.modules if name.startswith(("vktrace", "vulkan"))))
    """
    assert run(script, preamble="", JAX_PLATFORMS=platforms) == "['vktrace_jax_entry']"


def test_the_config_names_the_platform_too_and_the_cpu_comes_along():
    script = """
        jax.config.update("jax_platforms", "vulkan")
        print(increment(X).device.platform, jax.devices("cpu")[0].platform)
    """
    assert run(script, JAX_PLATFORMS=None) == "vulkan cpu"


@pytest.mark.parametrize(
    ("change", "variables", "message"),
    [
        ("from vktrace import _plugin_extension as p; p._PACKAGE /= 'nowhere'", {}, "Install a C compiler"),
        ("from vktrace.jax_plugin._pjrt import native; del native.REVISION", {}, "another version"),
        ("jax.__version_info__ = (0, 9, 0)", {}, "It works with JAX 0.10.2 to"),
        ("", {"VK_DRIVER_FILES": os.devnull, "VK_ICD_FILENAMES": None, "VKTRACE_DEVICE": None}, "driver"),
    ],
    ids=["no extension", "stale extension", "old JAX", "no driver"],
)
def test_what_is_missing_is_named(change, variables, message):
    script = f"import sys, jax\n{change}\ntry: jax.devices()\nexcept RuntimeError as error: print(error)"
    assert message in run(script, preamble="", **variables)


def test_several_gpus():
    run("""
        from vktrace.runtime import devices
        first = devices.current_device()
        devices._search = devices._Search((first, first.sibling()))
        os.environ["VKTRACE_DEVICE"] = "vulkan"
        one, two = jax.devices()
        for host in X, X[:2]:
            x = increment(jax.device_put(increment(host), two))
            assert x.device == two and x.block_until_ready().is_ready()
            assert (jax.device_put(x, one) == host + 2).all()
        assert two.memory_stats()["bytes_in_use"] > 0

        mesh = jax.sharding.Mesh([one, two], ("x",))
        spread = jax.device_put(X, jax.NamedSharding(mesh, jax.P("x")))
        assert (np.asarray(spread) == X).all()
        for use in (
            lambda: increment(spread),
            lambda: jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(X.reshape(2, -1)),
            lambda: jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))(X),
        ):
            assert "several devices" in raises(jax.errors.JaxRuntimeError, use)
        assert (increment(X) == X + 1).all()
    """)


def test_ctrl_c_at_any_moment_is_a_keyboard_interrupt_and_spoils_nothing():
    run("""
        kept, many = increment(X), jax.jit(lambda xs: [x + 1 for x in xs])
        def work():
            results = many([kept] * 20)
            assert np.asarray(increment(X))[5] == 6 and results[-1].block_until_ready().is_ready()
            fresh.append(increment(kept))
            np.asarray(fresh[-1])
        def work_until_interrupted(seconds):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            deadline = time.monotonic() + 20
            while time.monotonic() < deadline:
                work()
        fresh = []
        work()
        # A timer, because no thread of Python's could send the signal while jaxlib holds the interpreter.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for seconds in np.random.default_rng(0).uniform(1e-4, 4e-3, 300):
            raises(KeyboardInterrupt, lambda: work_until_interrupted(seconds))
            assert all((np.asarray(x) == X + 2).all() for x in fresh)
            fresh.clear()
    """)


def test_ctrl_c_ends_a_wait_a_loop_and_a_compilation():
    run("""
        x = increment(X)
        with stalled():
            y = increment(x)
            for wait in y.block_until_ready, lambda: np.asarray(y):
                send_soon()
                raises(KeyboardInterrupt, wait)
        assert (y == X + 2).all()

        count_to = jax.jit(lambda x, n: jax.lax.while_loop(lambda x: x[0] != n, increment, x))
        count_to(x, 5.0)
        send_soon()
        raises(KeyboardInterrupt, lambda: count_to(x, -1.0))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("asked to stop"))
        send_soon(signal.SIGTERM)
        assert raises(SystemExit, lambda: count_to(x, -1.0)) == "asked to stop"
        assert count_to(x, 5.0)[0] == 5

        device = vktrace.runtime.devices.current_device()
        device.compile = lambda *_: signal.raise_signal(signal.SIGINT)
        triple = jax.jit(lambda x: 3 * x)
        raises(KeyboardInterrupt, lambda: triple(x))
        del device.compile
        assert triple(x)[1] == 6
    """)


def test_a_jitted_call_on_the_cpu_waits_for_an_unfinished_argument():
    script = """
        add, on_cpu = jax.jit(jnp.add), jax.device_put(X, jax.devices("cpu")[0])
        x = increment(X)
        add(increment(x), on_cpu)
        threading.Timer(0.3, stall()).start()
        assert (np.asarray(add(increment(x), on_cpu)) == 2 * X + 2).all()
        with stalled():
            y = increment(x)
            send_soon()
            raises(KeyboardInterrupt, lambda: raises(FAILURES, lambda: add(y, on_cpu)))
        assert add(y, on_cpu)[1] == 4
    """
    run(script, JAX_PLATFORMS="vulkan,cpu")


def test_threads_share_arrays_and_functions():
    run("""
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        latest = [increment(X)]
        def work(number):
            own = jnp.full(1000, float(number))
            step = jax.jit(lambda x: x + number, donate_argnums=0)
            for _ in range(150):
                own, latest[0] = step(own), increment(X)
                shared = latest[0]
                shared.is_ready() if number % 2 else shared.block_until_ready()
                assert np.asarray(shared)[7] == 8
            return float(own[0])
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, range(4))) == [151 * n for n in range(4)]
    """)


def test_arrays_and_executables_are_freed_while_an_exception_unwinds():
    run("""
        x = increment(X)
        before = x.device.memory_stats()["bytes_in_use"]
        for _ in range(20):
            raises(ZeroDivisionError, lambda: [increment(x), jax.device_put(X), 1 / 0])
        raises(ZeroDivisionError, lambda: [jax.jit(lambda x: x * 2).lower(x).compile(), 1 / 0])
        assert x.device.memory_stats()["bytes_in_use"] == before
    """)


def test_running_out_of_memory_is_an_error_that_loses_nothing():
    run("""
        x, size = increment(X), 4 << 20
        grow = jax.jit(lambda x: (x + 1, jnp.arange(size) + x[0]), donate_argnums=0)
        grow(increment(X))
        vktrace.set_memory_limit(60 << 20)
        held = []
        def hoard():
            while True:
                held.append(jnp.zeros(size) + len(held))
        for action in hoard, lambda: held.append(jax.device_put(np.zeros(4 * size, np.float32))):
            assert "RESOURCE_EXHAUSTED" in raises(FAILURES, action)
        held.append(jnp.zeros(size))
        assert "no room" in raises(FAILURES, lambda: grow(x))
        assert (x == X + 1).all()

        # Arrays that only a cycle holds make way.
        gc.disable()
        held.append(held)
        del held
        assert grow(x)[1][3] == 4
    """)


def test_a_device_that_never_finishes_is_an_error():
    script = """
        x = increment(X)
        with stalled():
            y = increment(x)
            for wait in y.block_until_ready, lambda: np.asarray(increment(x)):
                assert "VKTRACE_TIMEOUT" in raises(jax.errors.JaxRuntimeError, wait)
    """
    run(script, VKTRACE_TIMEOUT="1")


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("sys.exit(3)", 3)])
def test_exit_with_work_in_flight(ending, status):
    result = start(f"""
        import atexit
        atexit.register(lambda: print(np.asarray(increment(results[0]))[0]))
        x = increment(X)
        releasing = threading.Timer(0.5, stall())
        releasing.daemon = True
        results = [increment(x) for _ in range(10)]
        results[1].is_ready()
        for y in results[2:]:
            y.copy_to_host_async()
        releasing.start()
        {ending}
    """)
    assert (result.returncode, result.stdout.strip()) == (status, "3.0"), result.stderr
    assert "Traceback" not in result.stderr
