"""RNN, GRU and LSTM, each a `scan` over time after one product for all of the inputs."""

from collections.abc import Callable, Sequence
from typing import Any

from vktrace import lax, nn
from vktrace import numpy as jnp
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.tensor import Tensor
from vktrace.onnx._operators.activations import ACTIVATIONS
from vktrace.onnx._operators.indexing import reversed_prefixes
from vktrace.onnx._registry import choose, operator

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]
# (direction's number, its activations, the input's share of the gates, the recurrent bias, state) -> state
Cell = Callable[[int, list[Activation], Tensor, Tensor, State], State]
# (direction's number, rows) -> their product with that direction's weights
Product = Callable[[int, Tensor], Tensor]

# Each function, and the defaults of the alpha and beta that it takes.
_FUNCTIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "elu": (ACTIVATIONS["Elu"], (1.0,)),
    "hardsigmoid": (ACTIVATIONS["HardSigmoid"], (0.2, 0.5)),
    "leakyrelu": (ACTIVATIONS["LeakyRelu"], (0.01,)),
    "relu": (nn.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), (1.0, 1.0)),
    "sigmoid": (nn.sigmoid, ()),
    "softplus": (nn.softplus, ()),
    "softsign": (nn.soft_sign, ()),
    "tanh": (jnp.tanh, ()),
    "thresholdedrelu": (ACTIVATIONS["ThresholdedRelu"], (1.0,)),
}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Only the functions that take an alpha or a beta use one up."""
    supplies, found = (iter(alphas), iter(betas)), []
    for name in names:
        function, defaults = choose("activations", name.lower(), _FUNCTIONS)
        options = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        found.append(lambda x, function=function, options=options: function(x, *options))
    return list(found)


def _product(weights: Tensor) -> Product:
    return lambda number, rows: rows @ weights[number].T


def _recur(
    cell: Cell,
    usual: list[str],
    x: Tensor,
    project: Product,
    recurrent: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    direction: str,
    layout: int = 0,
    hidden_size: int | None = None,
    activations: list[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clears_ended: bool = False,
) -> tuple[Tensor, ...]:
    """`clears_ended` shows the cell zeros for rows that have ended, which matters if its rows interact."""
    passes = choose(
        "direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    )
    functions = _activations(activations or usual * len(passes), activation_alpha, activation_beta)
    if len(functions) < len(usual) * len(passes):
        raise ArgumentError(f"It needs {len(usual)} activations for each direction, but has {activations}.")
    if len(recurrent) != len(passes) or hidden_size not in (None, recurrent.shape[2]):
        raise ShapeError(
            f"The weights {recurrent.type} do not fit {direction!r} and hidden_size={hidden_size}."
        )

    def time_first(array: Tensor) -> Tensor:
        return array.swapaxes(0, 1) if layout else array

    def backwards(array: Tensor) -> Tensor:
        return array[::-1] if lengths is None else reversed_prefixes(array, lengths)

    x = time_first(x)
    zeros = jnp.zeros((len(passes), x.shape[1], recurrent.shape[2]), x.dtype)
    starts = [zeros if given is None else time_first(given) for given in initial]
    biases = jnp.zeros((len(passes), 2 * recurrent.shape[1]), x.dtype) if bias is None else bias
    outputs, finals = [], []
    for number, is_reversed in enumerate(passes):
        input_bias, recurrent_bias = biases[number].reshape(2, -1)

        def step(state: State, item: Any, number: int = number, bias: Tensor = recurrent_bias) -> Any:
            time, gates = item
            seen = state
            if clears_ended and lengths is not None:
                seen = jnp.where((time <= lengths)[:, None], state[0], 0), *state[1:]
            new = cell(number, functions[number * len(usual) :], gates, bias, seen)
            if lengths is None:
                return new, new[0]
            is_live = (time < lengths)[:, None]
            kept = tuple(jnp.where(is_live, *pair) for pair in zip(new, state, strict=True))
            return kept, jnp.where(is_live, new[0], 0)

        shares = project(number, backwards(x) if is_reversed else x) + input_bias
        final, hidden = lax.scan(step, tuple(start[number] for start in starts), (jnp.arange(len(x)), shares))
        outputs.append(backwards(hidden) if is_reversed else hidden)
        finals.append(final)
    every_step = jnp.stack(outputs, 1)
    states = [time_first(jnp.stack(parts)) for parts in zip(*finals, strict=True)]
    return jnp.moveaxis(every_step, 2, 0) if layout else every_step, *states


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else jnp.clip(x, -clip, clip)


@operator("RNN", since=7, kind="product")
def simple_network(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    clip: float | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(number: int, functions: list[Activation], gates: Tensor, bias: Tensor, state: State) -> State:
        return (functions[0](_clipped(gates + state[0] @ recurrent[number].T + bias, clip)),)

    return _recur(cell, ["Tanh"], x, _product(weights), recurrent, bias, lengths, [hidden], **attributes)


@operator("GRU", since=7, kind="product")
def gated_unit(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int,
    clip: float | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(number: int, functions: list[Activation], gates: Tensor, bias: Tensor, state: State) -> State:
        (old,), matrix, split = state, recurrent[number], 2 * recurrent.shape[2]
        shares = old @ matrix.T + bias if linear_before_reset else old @ matrix[:split].T + bias[:split]
        update, reset = jnp.split(functions[0](_clipped(gates[:, :split] + shares[:, :split], clip)), 2, -1)
        memory = (
            reset * shares[:, split:]
            if linear_before_reset
            else (reset * old) @ matrix[split:].T + bias[split:]
        )
        return ((1 - update) * functions[1](_clipped(gates[:, split:] + memory, clip)) + update * old,)

    return _recur(
        cell, ["Sigmoid", "Tanh"], x, _product(weights), recurrent, bias, lengths, [hidden], **attributes
    )


@operator("LSTM", since=7, kind="product")
def long_short_term_memory(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    products = _product(weights), _product(recurrent)
    return long_short_term_memory_by(
        *products, x, recurrent, bias, lengths, [hidden, memory], peepholes, **attributes
    )


def long_short_term_memory_by(
    project: Product,
    recall: Product,
    x: Tensor,
    recurrent: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    peepholes: Tensor | None,
    *,
    input_forget: int,
    clip: float | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """`project` multiplies the input, and `recall` the hidden state. `recurrent` gives only a shape."""

    def cell(number: int, functions: list[Activation], gates: Tensor, bias: Tensor, state: State) -> State:
        shares = jnp.split(gates + recall(number, state[0]) + bias, 4, -1)

        def gate(which: int, memory: Tensor) -> Tensor:
            """The order is input, output, forget."""
            share = shares[which]
            if peepholes is not None:
                share = share + peepholes[number].reshape(3, -1)[which] * memory
            return functions[0](_clipped(share, clip))

        admitted = gate(0, state[1])
        retained = 1 - admitted if input_forget else gate(2, state[1])
        memory = retained * state[1] + admitted * functions[1](_clipped(shares[3], clip))
        return gate(1, memory) * functions[2](memory), memory

    usual = ["Sigmoid", "Tanh", "Tanh"]
    return _recur(cell, usual, x, project, recurrent, bias, lengths, initial, **attributes)
