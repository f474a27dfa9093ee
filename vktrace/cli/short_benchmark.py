"""A few timings for a report. Each takes the largest of its sizes that the device does quickly."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import vktrace
import vktrace.numpy as jnp
from vktrace import nn
from vktrace.runtime.device import Device

# A larger size is tried only if a call should take less than this.
_LONGEST_SECONDS = 0.25
_MOST_REPEATS = 20


class Timing(NamedTuple):
    function: Callable[..., Any]
    # The shapes of its one argument, which it gets as often as `operands` says.
    shapes: Sequence[tuple[int, ...]]
    # From a shape to the work of one call, in billions of the unit's kind.
    work: Callable[..., float]
    unit: str
    operands: int = 1
    dtype: type = np.float32


def _product(dtype: type) -> Timing:
    return Timing(
        jnp.matmul, [(n, n) for n in (256, 1024, 4096)], lambda n, _: 2e-9 * n**3, "GFLOP/s", 2, dtype
    )


def _streaming(function: Callable[..., Any]) -> Timing:
    return Timing(function, [(n, 1024) for n in (256, 16384)], lambda m, n: 8e-9 * m * n, "GB/s")


TIMINGS = {
    "smallest call": Timing(jnp.negative, [(1,)], lambda n: 1.0, "calls/s"),
    "elementwise": _streaming(jnp.negative),
    "softmax": _streaming(nn.softmax),
    "matmul, float32": _product(np.float32),
    "matmul, float16": _product(np.float16),
    "attention, float16": Timing(
        nn.dot_product_attention,
        [(1, n, 8, 64) for n in (128, 1024, 4096)],
        lambda _, n, heads, features: 4e-9 * n * n * heads * features,
        "GFLOP/s",
        3,
        np.float16,
    ),
}


def measure(timing: Timing, device: Device) -> dict[str, Any]:
    """The shape, and the seconds and the rate of the best call, each waited for."""
    function, found = vktrace.jit(timing.function, device=device), dict[str, Any]()
    for shape in timing.shapes:
        work = timing.work(*shape)
        if found and work / found["rate"] > _LONGEST_SECONDS:
            break
        x: np.ndarray = np.random.default_rng(0).standard_normal(shape, np.float32).astype(timing.dtype)
        seconds = _best_time(functools.partial(function, *[vktrace.device_put(x, device)] * timing.operands))
        found = {"shape": list(shape), "seconds": seconds, "rate": work / seconds, "unit": timing.unit}
    return found


def _best_time(call: Callable[[], Any]) -> float:
    call().block_until_ready()
    times: list[float] = []
    while len(times) < _MOST_REPEATS and sum(times) < _LONGEST_SECONDS:
        start = time.perf_counter()
        call().block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times)
