"""SGD, Adam and AdamW, and the clipping of gradients.

As in Optax, complex parameters descend when they are given the conjugate of what `grad` returns.
"""

import math
from collections.abc import Callable
from typing import Any

import vktrace.numpy as jnp
from vktrace import tree
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError
from vktrace.core.tensor import Tensor
from vktrace.ops.complex import squared_magnitude
from vktrace.ops.promotion import cast, widened, working_dtype
from vktrace.optim._base import GradientTransformation, Tree, chain, for_each_group, recorded
from vktrace.optim._schedules import Schedule

Rate = float | Schedule


def _require_range(name: str, value: Any, limit: float = math.inf) -> None:
    # A traced value, as in a sweep under vmap, cannot be checked.
    if isinstance(value, Tensor):
        return
    if not hasattr(value, "__float__") or not 0 <= value < limit:
        bound = "finite" if limit == math.inf else f"below {limit}"
        raise ArgumentError(f"{name} must be a number, at least 0 and {bound}, not {value!r}.")


def _zeros(params: Tree, is_real: bool = False) -> Tree:
    # Running averages of 16-bit gradients would underflow or stall.
    def zeros(p: Any) -> Tensor:
        dtype = working_dtype(p)
        return jnp.zeros_like(p, dtypes.real_of(dtype) if is_real else dtype)

    return tree.map(zeros, params)


def _stateless(change: Callable[[Tree, Tree], Tree]) -> GradientTransformation:
    return GradientTransformation(
        lambda params: (), lambda gradients, state, params=None: (change(gradients, params), state)
    )


def _no_wider_than(g: Any, rate: Any) -> Any:
    is_wide = isinstance(rate, Tensor) and rate.dtype == dtypes.FLOAT64
    return cast(rate, dtypes.real_of(working_dtype(g))) if is_wide else rate


def _descend(learning_rate: Rate) -> GradientTransformation:
    if not callable(learning_rate):
        _require_range("The learning rate", learning_rate)
        return _stateless(lambda gradients, _: tree.map(lambda g: g * -learning_rate, gradients))

    def update(gradients: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        rate = learning_rate(state["count"])
        return tree.map(lambda g: -_no_wider_than(g, rate) * g, gradients), {"count": state["count"] + 1}

    return GradientTransformation(lambda params: {"count": jnp.zeros((), jnp.int32)}, update)


@recorded
def sgd(learning_rate: Rate, momentum: float | None = None, nesterov: bool = False) -> GradientTransformation:
    """Gradient descent. With `momentum`, it follows `velocity = gradient + momentum * velocity`."""
    if momentum is None:
        if nesterov:
            raise ArgumentError("nesterov=True needs a momentum.")
        return _descend(learning_rate)
    _require_range("momentum", momentum, 1)

    def push(gradients: Tree, velocity: Tree) -> Tree:
        return tree.map(lambda g, v: g + momentum * v, gradients, velocity)

    def update(gradients: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        velocity = push(gradients, state["velocity"])
        return push(gradients, velocity) if nesterov else velocity, {"velocity": velocity}

    accumulate = GradientTransformation(lambda params: {"velocity": _zeros(params)}, update)
    return chain(accumulate, _descend(learning_rate))


def _filled_share(decay: Any, count: Any) -> Any:
    """`1 - decay**count`, without the cancellation that costs float32 four digits at a decay of 0.999."""
    if isinstance(decay, Tensor):
        return -jnp.expm1(count * jnp.log(decay))
    return -jnp.expm1(count * math.log(decay)) if decay else 1.0


def _adaptive(b1: float, b2: float, eps: float, eps_root: float) -> GradientTransformation:
    for name, value, limit in (("b1", b1, 1), ("b2", b2, 1), ("eps", eps, math.inf)):
        _require_range(name, value, limit)

    def init(params: Tree) -> Tree:
        return {"count": jnp.zeros((), jnp.int32), "mean": _zeros(params), "square": _zeros(params, True)}

    def update(gradients: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        gradients = tree.map(lambda g, m: cast(g, m.dtype), gradients, state["mean"])
        count = state["count"] + 1
        mean = tree.map(lambda m, g: b1 * m + (1 - b1) * g, state["mean"], gradients)
        square = tree.map(lambda s, g: b2 * s + ((1 - b2) * g * g.conj()).real, state["square"], gradients)
        first, second = 1 / _filled_share(b1, count), 1 / _filled_share(b2, count)
        updates = tree.map(lambda m, s: m * first / (jnp.sqrt(s * second + eps_root) + eps), mean, square)
        return updates, {"count": count, "mean": mean, "square": square}

    # A group that is unfrozen late has empty averages. Under a shared count, nothing would correct for
    # that, and its first steps would be several times too long.
    return for_each_group(GradientTransformation(init, update))


@recorded
def adam(
    learning_rate: Rate, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8, eps_root: float = 0.0
) -> GradientTransformation:
    """Adam. The learning rate is a number or a schedule."""
    return chain(_adaptive(b1, b2, eps, eps_root), _descend(learning_rate))


@recorded
def adamw(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    *,
    weight_decay: float = 1e-4,
    mask: Tree | Callable[[Tree], Tree] = None,
) -> GradientTransformation:
    """Adam with decoupled weight decay. `mask`, a tree of booleans or a function that makes one from the
    parameters, says which of them decay."""
    _require_range("weight_decay", weight_decay)

    def decay(updates: Tree, params: Tree) -> Tree:
        if params is None:
            raise ArgumentError("adamw needs the parameters.", "call `update(gradients, state, params)`.")
        chosen = tree.broadcast(True if mask is None else mask(params) if callable(mask) else mask, params)
        return tree.map(lambda u, p, decays: u + weight_decay * p if decays else u, updates, params, chosen)

    return chain(_adaptive(b1, b2, eps, eps_root), _stateless(decay), _descend(learning_rate))


def global_norm(updates: Tree) -> Any:
    """The Euclidean length of all leaves together."""
    return jnp.sqrt(sum(jnp.sum(squared_magnitude(widened(x))) for x in tree.leaves(updates)))


@recorded
def clip(max_delta: float) -> GradientTransformation:
    """Limit each element to the range from `-max_delta` to `max_delta`."""
    _require_range("max_delta", max_delta)
    return _stateless(lambda gradients, _: tree.map(lambda g: jnp.clip(g, -max_delta, max_delta), gradients))


@recorded
def clip_by_global_norm(max_norm: float) -> GradientTransformation:
    """Scale all gradients by one factor, so that their `global_norm` is at most `max_norm`."""
    _require_range("max_norm", max_norm)

    def shorten(gradients: Tree, _: Tree) -> Tree:
        norm = global_norm(gradients)
        factor = jnp.where(norm <= max_norm, 1.0, max_norm / norm)
        return tree.map(lambda g: (factor * g).astype(jnp.result_type(g)), gradients)

    return _stateless(shorten)
