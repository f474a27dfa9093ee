"""`vktrace info --check`: one small function for each kind of kernel, on the user's own driver."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import vktrace.numpy as jnp
from vktrace import lax, nn, random
from vktrace.core import dtypes
from vktrace.core.errors import VktraceError
from vktrace.runtime.device import Device
from vktrace.testing import assert_matches_numpy
from vktrace.transforms.reverse import grad


def _numbers(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """Small whole numbers, so that sums are exact in any order."""
    return np.random.default_rng(math.prod(shape)).integers(-3, 4, shape).astype(dtype)


def _loops(x: Any) -> Any:
    def step(state: Any) -> Any:
        count, x = state
        return count + 1, lax.cond(count % 2 == 0, lambda x: x * 2, lambda x: x - 1, x)

    total, _ = lax.scan(lambda total, row: (total + row, None), x[0], x)
    return lax.while_loop(lambda state: state[0] < 7, step, (0, total))


def _checks() -> dict[str, tuple[Callable[..., Any], list[np.ndarray]]]:
    hard = np.array([0, -0.0, 1, -1, 1e-30, 1e30, 88.5, -1e4, np.inf, -np.inf, np.nan], np.float32)
    integers = np.array([0, 1, -1, 7, -7, 33, 2**31 - 1, -(2**31)], np.int32)
    return {
        "float maths": (lambda x: [f(x) for f in (jnp.exp, jnp.log, jnp.sin, jnp.tanh, jnp.sqrt)], [hard]),
        "NaN and infinity": (lambda x, y: (x / y, x * y, jnp.maximum(x, y), x < y), [hard, hard[:, None]]),
        "integer maths": (lambda x, y: (x // y, x % y, x << y, x >> y), [integers, integers[:, None]]),
        "casts": (lambda x: [x.astype(t) for t in (jnp.int32, jnp.uint8, jnp.float16, jnp.bfloat16)], [hard]),
        "views": (lambda x: jnp.pad(jnp.concatenate([x.T, x.T[::-2]]), 3), [_numbers(130, 131)]),
        "reductions": (lambda x: (x.sum(), x.sum(0), x.argmax(1), x.cumsum(1)), [_numbers(301, 257)]),
        "softmax": (nn.softmax, [_numbers(9, 1000)]),
        "matmul, thin": (jnp.matmul, [_numbers(3, 300), _numbers(300, 65)]),
        "matmul, float32": (jnp.matmul, [_numbers(260, 300), _numbers(300, 257)]),
        "matmul, float16": (jnp.matmul, [_numbers(n, 384, dtype=np.float16) for n in (256, 384)]),
        "matmul, bfloat16": (jnp.matmul, [_numbers(n, 384, dtype=dtypes.BFLOAT16) for n in (256, 384)]),
        "gather and scatter": (
            lambda x, i: grad(lambda x: (x[i] ** 2).sum())(x),
            [_numbers(7, 33), _numbers(500, dtype=np.int32)],
        ),
        "sort": (jnp.argsort, [_numbers(1000)]),
        "random bits": (lambda: random.bits(random.key(0), (100,)), []),
        "loops and branches": (_loops, [_numbers(5, 70)]),
    }


def run(device: Device) -> int:
    """Print a line for each check, and return the exit status."""
    print("\nSelf-test against NumPy")
    if device.platform == "numpy":
        print("  Not run, because no Vulkan device is in use.")
        return 1
    checks, failures = _checks(), 0
    for name, (function, arguments) in checks.items():
        # The name goes first, so that a driver's crash shows where it happened.
        print(f"  {name:<24}", end="", flush=True)
        try:
            assert_matches_numpy(function, *arguments, device=device)
            print("ok")
        except VktraceError as error:
            failures += 1
            print("FAILED\n    " + str(error.args[0]).replace("\n", "\n  "))
    print(f"{failures} of {len(checks)} checks failed." if failures else f"All {len(checks)} checks passed.")
    return int(failures > 0)
