"""The nodes that compute: models, merges and losses."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

from vktrace.core.errors import ArgumentError, GraphError
from vktrace.layers import Layer
from vktrace.layers._base import as_layer
from vktrace.stages._data import Columns
from vktrace.stages._foreign import ForeignModel, is_instance
from vktrace.stages._keras import KerasModel
from vktrace.stages._scikit import ScikitModel
from vktrace.stages._torch import TorchModel
from vktrace.stages._wiring import Link, Node, Reference, as_reference

# The key of the weighted sum, among the losses' labels.
TOTAL = "total"


def _adapted(model: Any, optimizer: Any) -> Layer | ForeignModel:
    if isinstance(model, ForeignModel):
        return model
    if is_instance(model, "keras", "Model"):
        return KerasModel(model, optimizer if is_instance(optimizer, "keras", "Optimizer") else None)
    if is_instance(model, "torch.nn", "Module"):
        return TorchModel(model, optimizer if is_instance(optimizer, "torch.optim", "Optimizer") else None)
    if is_instance(model, "sklearn.base", "BaseEstimator"):
        return ScikitModel(model)
    return as_layer(model)


class ModelNode(Node):
    """One stage: a model with exactly one input.

    The model is a `vktrace.layers.Layer`, a plain function, a model from `vktrace.onnx.load` or
    `vktrace.torch.load`, a scikit-learn estimator, a PyTorch module, a Keras model or any `ForeignModel`.
    The optimiser must be of the model's own back end. The input and the output may each be a dict of arrays.
    Leave `input` out of a node that surgery will wire.
    """

    max_inputs = 1

    def __init__(
        self,
        label: str,
        model: Any,
        input: Link | None = None,
        *,
        optimizer: Any = None,
        frozen: bool = False,
    ) -> None:
        super().__init__(label, input)
        self.model = _adapted(model, optimizer)
        self.optimizer = optimizer
        self.frozen = bool(frozen)


def estimator_of(node: Node) -> ScikitModel | None:
    return node.model if isinstance(node, ModelNode) and isinstance(node.model, ScikitModel) else None


class MergeNode(Node, ABC):
    """Joins two or more inputs. A subclass defines `merge`, and has no weights.

    >>> class Sum(MergeNode):
    ...     def merge(self, values):
    ...         return sum(values)
    """

    min_inputs = 2

    @abstractmethod
    def merge(self, values: Sequence[Any]) -> Any:
        """One array from the inputs' arrays, in their order. It is traced, and keeps the batch axis."""

    def merge_columns(self, role: str, columns: Sequence[Columns]) -> Columns:
        """The "targets" or "tags" that travel on, from those of each input. By default, the first's."""
        return columns[0]


class AppliedLoss(Node):
    """Adds `weight * mean(loss(node's output, target))` to what training minimises.

    `target` names one of the target columns that travel with the output, and may be left out if there is
    only one. It may instead be a node or a reference: features to reconstruct, or another model's output.
    A loss of weight 0, such as an accuracy, is only reported.
    """

    max_inputs = 2
    max_consumers = 0

    def __init__(
        self,
        label: str,
        loss: Callable[[Any, Any], Any],
        node: Link,
        target: Link | None = None,
        *,
        weight: float = 1.0,
    ) -> None:
        other = [] if target is None or isinstance(target, str) else [target]
        super().__init__(label, [as_reference(node), *other])
        if not callable(loss):
            raise ArgumentError(f"{self} needs a function of predictions and targets, not {loss!r:.60}.")
        if not math.isfinite(weight):
            raise ArgumentError(f"The weight of {self} must be finite, not {weight}.")
        self.loss, self.weight = loss, float(weight)
        self.column = target if isinstance(target, str) else None

    def _rewired(self, replacements: Sequence[Sequence[Reference]]) -> Self:
        if any(len(group) != 1 for group in replacements):
            raise GraphError(f"{self} would not have one node to read.", "remove the loss first.")
        return super()._rewired(replacements)
