"""Learning rates as functions of the number of steps taken so far."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import vktrace.numpy as jnp
from vktrace.core.errors import ArgumentError
from vktrace.optim._base import recorded

Schedule = Callable[[Any], Any]


def _require_steps(name: str, steps: int) -> None:
    if not steps > 0:
        raise ArgumentError(f"{name} must be positive, not {steps!r}.")


def _ratio(count: Any, steps: int) -> Any:
    """An int32 count would give float32 even with `jax_enable_x64`."""
    return (count if count.weak_type else count.astype(float)) / steps


def _progress(count: Any, begin: int, steps: int) -> Any:
    return jnp.clip(_ratio(jnp.subtract(count, begin), steps), 0.0, 1.0)


def _half_cosine(progress: Any) -> Any:
    return 0.5 + 0.5 * jnp.cos(math.pi * progress)


@recorded
def constant_schedule(value: float) -> Schedule:
    """Always `value`."""
    return lambda count: value


@recorded
def linear_schedule(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """A straight line from `init_value` to `end_value`, level before and after."""
    _require_steps("transition_steps", transition_steps)

    def schedule(count: Any) -> Any:
        done = _progress(count, transition_begin, transition_steps)
        return init_value * (1 - done) + end_value * done

    return schedule


@recorded
def cosine_decay_schedule(init_value: float, decay_steps: int, alpha: float = 0.0) -> Schedule:
    """Half a cosine from `init_value` down to `alpha * init_value`, level after that."""
    _require_steps("decay_steps", decay_steps)
    return lambda count: init_value * (alpha + (1 - alpha) * _half_cosine(_progress(count, 0, decay_steps)))


@recorded
def warmup_cosine_decay_schedule(
    init_value: float, peak_value: float, warmup_steps: int, decay_steps: int, end_value: float = 0.0
) -> Schedule:
    """A straight rise to `peak_value`, then half a cosine. `decay_steps` includes the warm-up."""
    if not 0 <= warmup_steps < decay_steps:
        raise ArgumentError(
            f"warmup_steps ({warmup_steps}) must be at least 0 and below decay_steps ({decay_steps}), "
            "which includes it."
        )
    rise = linear_schedule(init_value, peak_value, max(warmup_steps, 1))

    def schedule(count: Any) -> Any:
        left = _half_cosine(_progress(count, warmup_steps, decay_steps - warmup_steps))
        return jnp.where(count < warmup_steps, rise(count), end_value + (peak_value - end_value) * left)

    return schedule


@recorded
def exponential_decay(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Schedule:
    """Multiplies by `decay_rate` every `transition_steps`, smoothly or in jumps, until `end_value`."""
    _require_steps("transition_steps", transition_steps)

    def schedule(count: Any) -> Any:
        elapsed = jnp.maximum(count - transition_begin, 0)
        periods = elapsed // transition_steps if staircase else _ratio(elapsed, transition_steps)
        value = init_value * jnp.power(decay_rate, periods.astype(float))
        if end_value is None:
            return value
        return jnp.maximum(value, end_value) if decay_rate < 1 else jnp.minimum(value, end_value)

    return schedule


@recorded
def piecewise_constant_schedule(
    init_value: float, boundaries_and_scales: Mapping[int, float] | None = None
) -> Schedule:
    """`init_value`, multiplied by each scale from its boundary's step on."""
    jumps = sorted((boundaries_and_scales or {}).items())
    return lambda count: math.prod(
        (jnp.where(count >= boundary, scale, 1.0) for boundary, scale in jumps), start=init_value
    )
