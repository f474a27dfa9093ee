"""How an operator is declared.

An operator is a function. Its positional parameters take the node's inputs, and attributes arrive by name,
with the standard's defaults filled in. An input is a tensor, unless its annotation says otherwise.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol, TypeVar

import numpy as np

from vktrace.core.errors import UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.onnx._values import Value

# An input that decides a shape or an axis. It arrives as a NumPy array.
Static = Annotated[Any, "static"]
# An input that arrives as it is, so that the operator can make use of a known value.
Raw = Annotated[Any, "raw"]
# A tensor that is no weight even where the file stores it as one, such as a running mean.
Frozen = Annotated[Any, "frozen"]
# A tensor, or a `Carried` one whose own dtype matters to the operator.
Typed = Annotated[Any, "typed"]
# An input of a contributed operator whose dtype is its own. Those annotated as `Tensor` share one.
Own = Annotated[Any, "own"]
# An input of a contributed operator that is not supported. A node that has it is refused at load.
Refused = Annotated[Any, "refused"]
# A graph attribute, as a function from its inputs to the list of its outputs.
Subgraph = Callable[..., list[Value]]

# "product": runs in the weights' dtype when those have been cast.
# "direct": is never folded on the host, as it handles known values itself or has more than its inputs.
Kind = Literal["plain", "product", "direct"]
F = TypeVar("F", bound=Callable[..., Any])


class Undecided(Exception):
    """A subgraph needs a value that it cannot have while it is traced as a device loop or branch."""


class Context(Protocol):
    """What an operator with a parameter named `context` may ask of the interpreter."""

    def known(self, value: Value) -> np.ndarray:
        """The data of `value`. The rest of the model is specialised by it."""

    def count(self, mask: Value) -> int:
        """How many elements of `mask` are true. It may be a guess, which the model checks afterwards."""

    def on_device(self) -> AbstractContextManager[None]:
        """Inside, `known` and `next_key` raise `Undecided` for what they cannot give."""

    def next_key(self) -> Tensor:
        """A random key that no other node gets."""

    def settled(self, value: Value) -> Value:
        """`value` as tensors whose dtypes stay the same across branches and iterations."""


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    kind: Kind
    signature: inspect.Signature
    annotations: tuple[Any, ...]
    # How many outputs a contributed operator can give. The standard's have a schema that says so.
    outputs: int = 1

    def role(self, position: int) -> Any:
        """The annotation of an input. A variadic parameter comes last, and serves all further inputs."""
        return self.annotations[min(position, len(self.annotations) - 1)]

    def wants(self, name: str) -> bool:
        return name in self.signature.parameters

    def accepts(self, attribute: str) -> bool:
        """A function with `**attributes` passes them on to one that raises for any it does not know."""
        return self.wants(attribute) or any(
            p.kind == p.VAR_KEYWORD for p in self.signature.parameters.values()
        )


# For each name, the implementation that holds from each operator set on.
_OPERATORS: dict[str, dict[int, Operator]] = {}


def operator(*names: str, since: int = 1, kind: Kind = "plain", outputs: int = 1) -> Callable[[F], F]:
    """Register a function for operators. Outside the default domain, a name starts with its domain.

    It may also take `context` and `output_count`. By returning `NotImplemented` it leaves a node to the
    function body that the standard gives.
    """

    def register(function: F) -> F:
        signature = inspect.signature(function)
        inputs = [p for p in signature.parameters.values() if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        for name in names:
            entry = Operator(function, kind, signature, tuple(p.annotation for p in inputs), outputs)
            _OPERATORS.setdefault(name, {})[since] = entry
        return function

    return register


def contributed(*names: str, kind: Kind = "plain", outputs: int = 1) -> Callable[[F], F]:
    """Register a function for operators that onnxruntime adds to the standard.

    Its signature is their schema: parameters have onnxruntime's defaults, and a `Literal` lists the values of
    an attribute that are supported.
    """
    return operator(*(f"com.microsoft.{name}" for name in names), kind=kind, outputs=outputs)


def find_operator(name: str, opset: int) -> Operator | None:
    versions = _OPERATORS.get(name, {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def choose(attribute: str, value: Any, choices: dict[Any, Any] | tuple[Any, ...]) -> Any:
    """What an attribute's value stands for, or with a tuple of choices the value itself."""
    if value not in choices:
        raise UnsupportedError(f"{attribute}={value!r} is not one of {', '.join(map(repr, choices))}.")
    return choices[value] if isinstance(choices, dict) else value
