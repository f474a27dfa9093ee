"""How an ATen operator is declared.

An operator is a function of the arguments in its schema, with their defaults filled in. Those that the
schema takes by name arrive by name. It may also ask for `dtype`, which is that of its first result, and for
`context`. Its results are cast to the dtypes that PyTorch gives them, so it may compute in wider ones.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from vktrace.core.tensor import Tensor

# Where the weights have been cast, a "product" runs in their dtype, and a "view" keeps its operand's.
Kind = Literal["plain", "product", "view"]
F = TypeVar("F", bound=Callable[..., Any])


class Context(Protocol):
    """What an operator may ask of the interpreter."""

    def known(self, value: Tensor) -> np.ndarray:
        """The data of `value`. The rest of the program is specialised by it."""

    def next_key(self) -> Tensor:
        """A random key that no other step gets."""


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    kind: Kind
    keywords: frozenset[str]


# By name and overload, as in "aten.add.Tensor" and "aten.relu.default".
OPERATORS: dict[str, Operator] = {}


def operator(names: str, kind: Kind = "plain") -> Callable[[F], F]:
    """Register a function for each of the names. One without an overload stands for the default."""

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)
        for name in names.split():
            overload = name if "." in name else f"{name}.default"
            OPERATORS[f"aten.{overload}"] = Operator(function, kind, keywords)
        return function

    return register


def find_operator(target: Any) -> Operator | None:
    return OPERATORS.get(str(target))
