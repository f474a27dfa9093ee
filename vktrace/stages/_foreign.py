"""The protocol through which a node holds a model of another library."""

import contextlib
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from vktrace.core.types import ArrayType

# From a model's output to the gradient of its node's losses with respect to that output.
LossGradient = Callable[[np.ndarray], np.ndarray]


class ForeignModel(ABC):
    """A model that runs and trains itself. NumPy arrays cross the boundary, and gradients do not.

    `target` is the one target column that travels with the input, or None if there is not exactly one.
    Where the graph passes a dict of arrays, that takes an array's place, as an input or as an output.
    """

    # The library's name, for messages and diagrams.
    backend = "foreign"
    # An optimiser of that library, if it uses one.
    optimizer: Any = None
    # It learns from a whole split at once: `fit` calls `train` with all rows, and steps leave it alone.
    needs_all_rows = False
    # The graph refuses to give it NaN, and names the column and the row.
    refuses_missing = False

    @abstractmethod
    def output_type(self, x: ArrayType, target: np.ndarray | None) -> ArrayType:
        """The output's shape and dtype for such an input. `target` has the whole feature set's rows."""

    @abstractmethod
    def predict(self, x: np.ndarray) -> np.ndarray:
        """The output, with no change to the model."""

    @abstractmethod
    def train(
        self, x: np.ndarray, target: np.ndarray | None, gradient: LossGradient | None, seed: int
    ) -> np.ndarray:
        """Learn from a batch, and return its output. `gradient` is None if the node has no loss."""

    @abstractmethod
    def get_state(self) -> dict[str, np.ndarray]:
        """All that has been learned, with the optimiser's state, as numeric arrays."""

    @abstractmethod
    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Undo `get_state`, on a model that was constructed in the same way."""

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """A block whose learning is undone at its end. `cross_validate` runs each fold in one."""
        before = {name: np.array(x) for name, x in self.get_state().items()}
        try:
            yield
        finally:
            self.set_state(before)


def is_instance(x: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing the library: if nobody has, `x` cannot be one of its objects."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(x, kind)


def json_as_array(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def json_from_array(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())
