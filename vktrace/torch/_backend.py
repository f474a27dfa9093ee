"""The back end for `torch.compile`. PyTorch derives the backward pass, and each pass is one program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from vktrace import random, tree_util
from vktrace._front_ends.questions import KnownData, Pending, Question, until_answered
from vktrace.calls.jit import jit
from vktrace.calls.varying import WHATEVER_CHANGES
from vktrace.core import options
from vktrace.core.errors import ArgumentError
from vktrace.core.tensor import Tensor
from vktrace.torch import _residence
from vktrace.torch._decompositions import without_ours
from vktrace.torch._interpreter import Interpreter
from vktrace.torch._masks import is_random
from vktrace.torch._parser import parse
from vktrace.torch._tensors import OUR_DTYPES, as_argument, to_torch

aten = torch.ops.aten

# The operands that our gradients of these do not read, so that the forward pass need not compute them.
_UNREAD = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (4, 5),
    aten.max_pool2d_with_indices_backward.default: (7,),
    aten.max_pool3d_with_indices_backward.default: (7,),
}


@tree_util.register_static
@dataclass(frozen=True)
class _Number:
    """An output that is no tensor, such as a size. It is a part of the results' structure."""

    value: Any


def _order_in_memory(example: Any) -> list[int] | None:
    """PyTorch takes views of results, and counts on the strides that it has predicted."""
    if not isinstance(example, torch.Tensor):
        return None
    strides = [n if isinstance(n, int) else n.node.hint for n in example.stride()]
    if None in strides:
        return None
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    return None if order == sorted(order) else order


class _Pass:
    """A graph as a function of CPU tensors.

    The inputs at `weights` stay on the device. `saved` names the nodes that only pass from the forward
    graph to the backward one, which stay there too.
    """

    def __init__(self, module: fx.GraphModule, weights: Sequence[int], saved: set[str], results: int) -> None:
        self._boxed_call = True  # PyTorch then hands over the inputs as one list.
        self._body, self._weights = parse(module), set(weights)
        inputs, outputs = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
        self._saved_inputs = {n for n, node in enumerate(inputs) if node.name in saved}
        self._saved_outputs = set(range(results, len(outputs)))
        self._handed_on = {n: inputs.index(node) for n, node in enumerate(outputs) if node in inputs}
        examples = [node.meta.get("val") if isinstance(node, fx.Node) else node for node in outputs]
        self._orders = [_order_in_memory(example) for example in examples]
        self._is_tensor = [isinstance(example, torch.Tensor) for example in examples]
        graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
        self._is_random = any(is_random(node) for graph in graphs for node in graph.nodes)
        is_dynamic = any(isinstance(node.meta.get("val"), torch.SymInt) for node in inputs)
        varying_axes = WHATEVER_CHANGES if is_dynamic else None
        self.compiled = jit(self._trace, static_argnames=("numbers", "answers"), varying_axes=varying_axes)

    @options.exact_dtypes()
    def _trace(
        self, arrays: list[Any], seed: Any, numbers: tuple[Any, ...], answers: tuple[KnownData, ...]
    ) -> Any:
        key = None if seed is None else random.wrap_key_data(seed)
        inputs = [number if x is None else x for x, number in zip(arrays, numbers, strict=True)]
        try:
            results = Interpreter(answers, None, key).run(self._body, *inputs)
        except Question as question:
            return Pending(question.value, question.step)
        return [
            None if n in self._handed_on else x if self._is_tensor[n] else _Number(x)
            for n, x in enumerate(results)
        ]

    def _argument(self, position: int, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return None
        if x.device.type != "cpu":
            raise ArgumentError(f"The vktrace back end takes CPU tensors, but one is on {x.device}.")
        if position in self._saved_inputs:
            return _residence.activation(x)
        if position in self._weights or isinstance(x, torch.nn.Parameter) or _residence.is_resident(x):
            return _residence.resident(x)
        return as_argument(x.detach().clone(), OUR_DTYPES[x.dtype])

    def _result(self, position: int, x: Tensor | _Number) -> Any:
        if isinstance(x, _Number):
            return x.value
        if position in self._saved_outputs:
            return _residence.stand_in(x)
        tensor, order = to_torch(x), self._orders[position]
        return torch.empty_permuted(x.shape, order, dtype=tensor.dtype).copy_(tensor) if order else tensor

    def __call__(self, inputs: list[Any]) -> list[Any]:
        arrays = [self._argument(position, x) for position, x in enumerate(inputs)]
        numbers = tuple(None if isinstance(x, torch.Tensor) else x for x in inputs)
        # From PyTorch's generator, so that `torch.manual_seed` holds.
        seed = torch.randint(2**32, (2,)).numpy().astype("uint32") if self._is_random else None
        results, _ = until_answered(self.compiled, arrays, seed, numbers)
        return [
            inputs[self._handed_on[position]] if position in self._handed_on else self._result(position, x)
            for position, x in enumerate(results)
        ]


class _Compilation:
    """PyTorch's callbacks for one graph, and what each tells the next."""

    def __init__(self) -> None:
        self._results: int | None = None
        self._saved: set[str] = set()

    def partition(self, joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **settings: Any) -> Any:
        for node in joint.graph.nodes:
            for position in _UNREAD.get(node.target, ()):
                node.update_arg(position, node.args[1])
        joint.graph.eliminate_dead_code()
        parse(joint)  # What either pass lacks is listed at once.
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **settings
        )
        self._results = num_fwd_outputs
        saved = forward.graph.output_node().args[0][num_fwd_outputs:]
        self._saved = {node.name for node in saved if node.op != "placeholder"}
        return forward, backward

    def forward(self, module: fx.GraphModule, examples: Any) -> _Pass:
        context = torch._guards.TracingContext.try_get()
        weights = context.fw_metadata.static_input_indices if context and context.fw_metadata else ()
        results = len(module.graph.output_node().args[0]) if self._results is None else self._results
        return _Pass(module, weights, set(), results)

    def backward(self, module: fx.GraphModule, examples: Any) -> _Pass:
        return _Pass(module, (), self._saved, len(module.graph.output_node().args[0]))


def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """What `torch.compile(module, backend="vktrace")` calls for each graph."""
    compilation = _Compilation()
    return aot_autograd(
        fw_compiler=compilation.forward,
        bw_compiler=compilation.backward,
        partition_fn=compilation.partition,
        decompositions=without_ours(core_aten_decompositions()),
    )(module, examples)
