"""`Model`, an imported PyTorch module that is both a function and a pytree of its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from vktrace import tree_util
from vktrace._front_ends.questions import until_answered
from vktrace._front_ends.weights import cast_weights, check_replacement, of_matrices
from vktrace.calls.jit import Jitted
from vktrace.core.errors import ArgumentError
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.quantization import QuantizedArray
from vktrace.torch._definition import Definition
from vktrace.torch._tensors import TORCH_DTYPES, as_argument, to_torch, uploaded


@dataclass(frozen=True, eq=False)
class _State:
    """Compared by identity, so that it can be in a pytree's structure."""

    arrays: dict[str, Any]


@dataclass(frozen=True)
class _Static:
    definition: Definition
    state: _State
    # None leaves each submodule in the mode that it had at `load`.
    training: bool | None


def _replaced(
    old: Mapping[str, Any], new: Mapping[str, Any], types: Mapping[str, ArrayType], what: str
) -> dict[str, Any]:
    merged = dict(old)
    for name, x in new.items():
        check_replacement(name, tuple(np.shape(x)), types, what)
        if not isinstance(x, Tensor | QuantizedArray):
            x = as_argument(x, types[name].dtype)
            x = x if isinstance(x, Tensor) else uploaded(x.astype(old[name].dtype))
        merged[name] = x
    return merged


def _filled(result: Any, outputs: list[Any]) -> Any:
    """`tree_map` would sort the keys of a dict."""
    if isinstance(result, int):
        return outputs[result]
    if isinstance(result, dict):
        return {name: _filled(each, outputs) for name, each in result.items()}
    items = [_filled(each, outputs) for each in result]
    return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)


class Model:
    """A PyTorch module, made by `load`. Call it like the module; as a pytree, its leaves are its weights.

    It compiles itself. Arguments unlike the examples have the module exported again.
    """

    def __init__(self, static: _Static, weights: tuple[Any, ...]) -> None:
        self._static, self._weights = static, weights

    @property
    def weights(self) -> dict[str, Any]:
        """The parameters, with the names and layouts that `named_parameters` gives them."""
        return dict(zip(self._static.definition.weight_types, self._weights, strict=True))

    @property
    def state(self) -> dict[str, Any]:
        """The buffers by name, such as batch norm's running statistics. They are no leaves."""
        return dict(self._static.state.arrays)

    @property
    def training(self) -> bool:
        """Whether it is in training mode."""
        static = self._static
        return static.definition.modes[""] if static.training is None else static.training

    def train(self, mode: bool = True) -> Model:
        """The same model with every submodule in training mode, or in evaluation mode if not `mode`."""
        return Model(replace(self._static, training=bool(mode)), self._weights)

    def eval(self) -> Model:
        """The same model in evaluation mode."""
        return self.train(False)

    def with_weights(self, weights: Mapping[str, Any]) -> Model:
        """The same model with some or all of its weights replaced. A matrix may be a quantised one."""
        merged = _replaced(self.weights, weights, self._static.definition.weight_types, "weight")
        return Model(self._static, tuple(merged.values()))

    def with_state(self, state: Mapping[str, Any]) -> Model:
        """The same model with some or all of its buffers replaced."""
        merged = _replaced(self.state, state, self._static.definition.state_types, "buffer")
        return Model(replace(self._static, state=_State(merged)), self._weights)

    def astype(self, dtype: Any) -> Model:
        """The same model with its weights, its products and its outputs in another floating dtype."""
        return Model(self._static, cast_weights(self._weights, dtype))

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The weights and buffers as CPU tensors of the module's dtypes, for its `load_state_dict`."""
        definition = self._static.definition
        types, arrays = definition.weight_types | definition.state_types, self.weights | self.state
        tensors = {}
        for name in {definition.held[name] for name in definition.saved_names}:
            x = arrays[name]
            tensor = to_torch(x.dequantize() if isinstance(x, QuantizedArray) else x)
            tensors[name] = tensor.to(TORCH_DTYPES[types[name].dtype])
        return {name: tensors[definition.held[name]] for name in definition.saved_names}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the module returns. Classes of its own, such as those of `transformers`, become dicts."""
        return self._evaluate(self._static.state.arrays, None, args, kwargs)[0]

    def apply(self, state: Mapping[str, Any], key: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """What the module returns with these buffers, and their next values.

        `key` is for dropout, and may be None if nothing is random.
        """
        if not isinstance(state, Mapping):
            raise ArgumentError("`apply` takes the buffers, a key and then the module's arguments.")
        merged = _replaced(self._static.state.arrays, state, self._static.definition.state_types, "buffer")
        result, updated, _ = self._evaluate(merged, key, args, kwargs)
        return result, {**merged, **updated}

    def specialize(self, /, *args: Any, **kwargs: Any) -> tuple[Jitted, tuple[Any, ...]]:
        """The jitted function behind a call and the arguments that it gets, to profile or to lower.

        It runs the model once, because only that shows the shapes that data decides.
        """
        return self._static.definition.compiled, self._evaluate(self.state, None, args, kwargs)[2]

    def _matrix_axes(self) -> dict[str, int]:
        """See `quantization.quantize`."""
        definition = self._static.definition
        return of_matrices(definition.first_export().matrix_axes(), definition.weight_types)

    def _evaluate(self, state: Any, key: Any, args: Any, kwargs: Any) -> tuple[Any, Any, tuple[Any, ...]]:
        definition = self._static.definition
        chosen, arrays = definition.prepare(args, kwargs, self._static.training)
        read = {name: x for name, x in state.items() if name in chosen.reads}
        given = (self._weights, read, arrays, key, chosen)
        (outputs, updated), arguments = until_answered(definition.compiled, *given)
        return _filled(chosen.result, outputs), updated, arguments

    def __repr__(self) -> str:
        definition = self._static.definition
        count = sum(type.size for type in definition.weight_types.values())
        mode = "training" if self.training else "evaluation"
        return f"Model({type(definition.module).__name__}, {count:,} weights, in {mode} mode)"


tree_util.register_pytree_with_keys(
    Model,
    lambda model: (
        zip(map(tree_util.DictKey, model._static.definition.weight_types), model._weights, strict=True),
        model._static,
    ),
    lambda static, weights: Model(static, tuple(weights)),
)


def load(
    module: torch.nn.Module,
    example_args: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> Model:
    """Import a module through `torch.export`, in the mode that it is in, with a copy of its weights.

    `dynamic_shapes` is as for `torch.export.export`, and lets many shapes share one export and a few
    programs. Anything that is unsupported raises here, all in one list.
    """
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"load needs a `torch.nn.Module`, not {type(module).__name__}.")
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    for name, x in tensors.items():
        if torch.nn.parameter.is_lazy(x):
            raise ArgumentError(f"The module's {name!r} has no shape yet.", "call the module once first.")
        if x.device.type != "cpu":
            raise ArgumentError(f"The module's {name!r} is on {x.device}.", "move the module to the CPU.")
    definition = Definition(module, pads=dynamic_shapes is not None)
    args = tuple(example_args) if isinstance(example_args, tuple | list) else (example_args,)
    definition.prepare(args, dict(example_kwargs or {}), None, dynamic_shapes)
    state = _State({name: uploaded(tensors[name]) for name in definition.state_types})
    weights = tuple(uploaded(tensors[name]) for name in definition.weight_types)
    return Model(_Static(definition, state, None), weights)
