"""All of a model but its arrays: the module, its exports, and the function that runs one."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from vktrace import tree_util
from vktrace._front_ends.questions import KnownData, Pending, Question
from vktrace._front_ends.weights import recast_dtype, unpacked_weights
from vktrace.calls.jit import Jitted, jit
from vktrace.calls.varying import WHATEVER_CHANGES
from vktrace.core import dtypes, options
from vktrace.core.errors import ArgumentError, DTypeError, UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType, Shape
from vktrace.ops.promotion import cast
from vktrace.torch._export import Export, export
from vktrace.torch._interpreter import Interpreter
from vktrace.torch._tensors import OUR_DTYPES, TORCH_DTYPES, as_argument
from vktrace.transforms.custom import custom_jvp

_ARRAYS = (Tensor, np.ndarray, np.generic, torch.Tensor)


@dataclass(frozen=True)
class _Slot:
    """Stands for an array in a call's arguments, by its number in PyTorch's order."""

    number: int


def _dtype_of(x: Any) -> np.dtype:
    if isinstance(x, torch.Tensor) and x.dtype not in OUR_DTYPES:
        raise DTypeError(f"vktrace has no arrays of {x.dtype}.")
    return OUR_DTYPES[x.dtype] if isinstance(x, torch.Tensor) else x.dtype


def _in_first_order(tree: Any, orders: dict[frozenset[Any], list[Any]]) -> Any:
    """Our transforms sort a dict's keys, which a module would notice. So the first call fixes their order."""

    def reordered(x: Any) -> Any:
        if type(x) is not dict:
            return x
        return {key: _in_first_order(x[key], orders) for key in orders.setdefault(frozenset(x), list(x))}

    return _pytree.tree_map(reordered, tree, is_leaf=lambda x: type(x) is dict)


class _Form:
    """Calls whose arguments differ only in their arrays."""

    def __init__(self, arguments: Any, float_dtype: np.dtype, dynamic_shapes: Any) -> None:
        leaves, structure = _pytree.tree_flatten(arguments)
        self.first_shapes = tuple(tuple(x.shape) for x in leaves if isinstance(x, _ARRAYS))
        self.dynamic_shapes = dynamic_shapes
        self.dtypes: list[np.dtype] = []
        for position, x in enumerate(leaves):
            if isinstance(x, _ARRAYS):
                leaves[position], dtype = _Slot(len(self.dtypes)), _dtype_of(x)
                # Other arrays than PyTorch's have the dtypes that NumPy and `jit` happen to prefer.
                if not isinstance(x, torch.Tensor):
                    dtype = float_dtype if dtype in dtypes.FLOATS else dtype
                    dtype = dtypes.INT64 if dtype == dtypes.INT32 else dtype
                self.dtypes.append(dtype)
        self.template = _pytree.tree_unflatten(leaves, structure)
        slots = [x.number for x in tree_util.tree_leaves(self.template) if isinstance(x, _Slot)]
        self.order = [slots.index(number) for number in range(len(slots))]
        self.exports: dict[bool | None, list[Export]] = {}
        self.chosen: dict[tuple[bool | None, tuple[Shape, ...]], Export] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy exports the module again."""
        return vars(self) | {"exports": {}, "chosen": {}}

    def examples(self, shapes: Sequence[Shape]) -> Any:
        def example(x: Any) -> Any:
            if not isinstance(x, _Slot):
                return x
            return torch.empty(shapes[x.number], dtype=TORCH_DTYPES[self.dtypes[x.number]])

        return _pytree.tree_map(example, self.template)


def _refuse_derivatives(x: Tensor, names: Sequence[str]) -> Tensor:
    def refuse(primals: Any, tangents: Any) -> Any:
        raise UnsupportedError(
            f"The module uses {', '.join(names)}, whose own `backward` an export does not keep.",
            'train it through `torch.compile(module, backend="vktrace")`.',
        )

    identity = custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity(x)


def _outline(module: torch.nn.Module) -> set[tuple[str, str]]:
    """What must stay the same for a later export to fit the weights that were copied."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    parts = {(name, type(part).__qualname__) for name, part in module.named_modules()}
    return parts | {(name, f"{x.dtype} {tuple(x.shape)} {x.device}") for name, x in tensors}


class Definition:
    """A model's copies share this, and with it their exports and compiled programs."""

    def __init__(self, module: torch.nn.Module, pads: bool) -> None:
        self.module, self._pads = module, pads
        self.modes = {name: part.training for name, part in module.named_modules()}
        self._outline = _outline(module)
        first: dict[int, str] = {}
        tensors = [
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        ]
        # A tied tensor has several names, and is held under the first.
        self.held = {name: first.setdefault(id(x), name) for name, x in tensors}
        self.saved_names = tuple(name for name in module.state_dict() if name in self.held)
        types = {name: ArrayType(tuple(x.shape), _dtype_of(x)) for name, x in tensors}
        self.weight_types = {
            name: types[name] for name, _ in module.named_parameters() if types[name].dtype in dtypes.INEXACT
        }
        self.state_types = {name: types[name] for name in first.values() if name not in self.weight_types}
        floats = (type.dtype for type in self.weight_types.values() if type.dtype in dtypes.FLOATS)
        self._float_dtype = next(floats, dtypes.FLOAT32)
        self._forms: dict[Any, _Form] = {}
        self._key_orders: dict[frozenset[Any], list[Any]] = {}
        self.compiled = self._jitted()

    def _jitted(self) -> Jitted:
        varying_axes = WHATEVER_CHANGES if self._pads else None
        return jit(self._trace, static_argnames=("chosen", "answers"), varying_axes=varying_axes)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "compiled"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.compiled = self._jitted()

    def __deepcopy__(self, memo: object) -> Definition:
        return self

    def prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool | None, dynamic_shapes: Any = None
    ) -> tuple[Export, tuple[Any, ...]]:
        """The export for a call, which is made if none fits, and the call's arrays in its order."""
        leaves, structure = tree_util.tree_flatten((args, kwargs))
        arrays = [x for x in leaves if isinstance(x, _ARRAYS)]
        others = tuple(
            _dtype_of(x).kind.replace("V", "f") if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves
        )
        if (form := self._forms.get((structure, others))) is None:
            arguments = _in_first_order((args, kwargs), self._key_orders)
            form = self._forms[structure, others] = _Form(arguments, self._float_dtype, dynamic_shapes)
        arrays = [arrays[position] for position in form.order]
        shapes = tuple(tuple(x.shape) for x in arrays)
        if (chosen := form.chosen.get((training, shapes))) is None:
            chosen = form.chosen[training, shapes] = self._export_for(form, training, shapes)
        return chosen, tuple(map(as_argument, arrays, form.dtypes))

    def first_export(self) -> Export:
        form = next(iter(self._forms.values()))
        return self._export_for(form, None, form.first_shapes)

    def _export_for(self, form: _Form, training: bool | None, shapes: tuple[Shape, ...]) -> Export:
        modes = self.modes if training is None else dict.fromkeys(self.modes, training)
        exports = form.exports.setdefault(None if modes == self.modes else training, [])
        if not exports and form.dynamic_shapes is not None:
            examples = form.examples(form.first_shapes)
            exports.append(self._export(modes, examples, form.dynamic_shapes))
        found = next((each for each in exports if each.sizes.admit(shapes)), None)
        if found is None:
            exports.append(found := self._export(modes, form.examples(shapes), None))
        return found

    def _export(self, modes: Mapping[str, bool], examples: Any, dynamic_shapes: Any) -> Export:
        if (outline := _outline(self.module)) != self._outline:
            raise ArgumentError(
                f"This call needs the module exported again, but its {min(outline ^ self._outline)[0]!r} "
                "has been cast, moved or replaced since `load`.",
                "load it again, or load a `copy.deepcopy` of it.",
            )
        return export(self.module, modes, examples, dynamic_shapes, self.held)

    @options.exact_dtypes()
    def _trace(
        self,
        weights: tuple[Any, ...],
        state: Mapping[str, Tensor],
        arrays: tuple[Tensor, ...],
        key: Tensor | None,
        chosen: Export,
        answers: tuple[KnownData, ...],
    ) -> Any:
        recast = recast_dtype(weights, self.weight_types.values())
        held = {**unpacked_weights(self.weight_types, weights), **state}
        tables: dict[str, Any] = {"held": held, "argument": arrays}
        inputs = [tables[kind][which] if kind in tables else which for kind, which in chosen.sources]
        try:
            results = Interpreter(answers, recast, key).run(chosen.body, *inputs)
        except Question as question:
            return Pending(question.value, question.step)
        updated = dict(zip(chosen.updated, results, strict=False))
        finish = functools.partial(self._finished, recast=recast, lost=chosen.custom_gradients)
        return [finish(x) for x in results[len(updated) :]], updated

    @staticmethod
    def _finished(x: Any, recast: np.dtype | None, lost: Sequence[str]) -> Any:
        if not isinstance(x, Tensor) or x.dtype not in dtypes.FLOATS:
            return x
        x = cast(x, recast) if recast else x
        return _refuse_derivatives(x, lost) if lost else x
