"""Times eager calls, `precision="high"`, matrix-vector products and the compiler itself."""

import time

import numpy as np
import workloads
from measuring import median_seconds

import vktrace

jnp = vktrace.numpy


def eager() -> None:
    x = jnp.ones(1024)
    calls = {
        "x + x": lambda: x + x,
        "x.sum()": x.sum,
        "x * 2.0": lambda: x * 2.0,
        "x + 1": lambda: x + 1,
        "x[1:5]": lambda: x[1:5],
        "x.at[3].set(1.0)": lambda: x.at[3].set(1.0),
        "zeros(1024)": lambda: jnp.zeros(1024),
        "full(1024, 2.0)": lambda: jnp.full(1024, 2.0),
        "full(1024, 2, int8)": lambda: jnp.full(1024, 2, np.int8),
        "arange(1024)": lambda: jnp.arange(1024),
        "pad(x, 1)": lambda: jnp.pad(x, 1),
        "split(x, 2)": lambda: jnp.split(x, 2),
    }
    for name, call in calls.items():
        print(f"eager {name}: {median_seconds(vktrace, call) * 1e6:.1f} us a call")


def high_precision() -> None:
    case = workloads.matmul_f32(vktrace, "high")
    seconds = median_seconds(vktrace, lambda: case.function(*case.arguments))
    a, b = (np.asarray(x).astype(np.float64) for x in case.arguments)
    exact = a[:256] @ b
    error = np.linalg.norm(np.asarray(case.function(*case.arguments))[:256] - exact) / np.linalg.norm(exact)
    print(f'precision="high", 4096^3: {2 * 4096**3 / seconds / 1e12:.1f} TFLOP/s, relative error {error:.1e}')


def matrix_vector() -> None:
    w, x = jnp.sin(jnp.arange(1 << 28)).reshape(16384, -1).astype(np.float16), jnp.ones(16384, np.float16)
    for name, function in {"w @ x": lambda w, x: w @ x, "x @ w": lambda w, x: x @ w}.items():
        jitted = vktrace.jit(function)
        seconds = median_seconds(vktrace, lambda jitted=jitted: jitted(w, x))
        print(f"float16 {name}, 16384^2: {w.nbytes / seconds / 1e9:.0f} GB/s")


def compile_time() -> None:
    def network(x: vktrace.Array, weights: list[vktrace.Array]) -> vktrace.Array:
        for w in weights:
            x = x + vktrace.nn.softmax(x @ w)
        return x.sum()

    array = vktrace.ShapeDtypeStruct((256, 256), np.float32)
    for depth in (30, 300):
        start = time.perf_counter()
        vktrace.jit(vktrace.grad(network, 1)).lower(array, [array] * depth)
        print(f"tracing and compiling the gradient of {depth} layers: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    for measure in (eager, high_precision, matrix_vector, compile_time):
        measure()
