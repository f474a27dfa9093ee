"""Calls `torch.export`, and keeps what running its result takes."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree

from vktrace.core.errors import UnsupportedError
from vktrace.core.types import Shape
from vktrace.torch._decompositions import without_ours
from vktrace.torch._gradient_stops import keep_gradient_stops, noting_custom_gradients
from vktrace.torch._masks import drop_plain_masks
from vktrace.torch._parser import Body, Name, parse
from vktrace.torch._tensors import uploaded

# An export puts fake tensors in the place of the module's own for a while.
_exporting = threading.RLock()
# By operator and operand.
_MATRIX_AXES = {
    ("aten.linear.default", 1): -1,
    ("aten.embedding.default", 0): -1,
    ("aten.addmm.default", 2): -2,
    ("aten.mm.default", 1): -2,
    ("aten.matmul.default", 1): -2,
}


class Sizes:
    """The shapes for which an export holds."""

    def __init__(self, examples: Sequence[torch.Tensor]) -> None:
        self.shapes = [tuple(n if isinstance(n, int) else n.node.expr for n in x.shape) for x in examples]
        symbolic = [n for x in examples for n in x.shape if not isinstance(n, int)]
        self.conditions, self.ranges = [], {}
        if symbolic:
            known = symbolic[0].node.shape_env
            self.ranges = dict(known.var_to_range)
            self.conditions = [known.replace(guard.expr) for guard in known.guards]
            for assertions in known.deferred_runtime_asserts.values():
                self.conditions += [known.replace(assertion.expr) for assertion in assertions]

    def admit(self, shapes: Sequence[Shape]) -> bool:
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            return False
        pairs = [pair for both in zip(self.shapes, shapes, strict=True) for pair in zip(*both, strict=True)]
        if any(size != length for size, length in pairs if isinstance(size, int)):
            return False
        symbolic = [(size, length) for size, length in pairs if not isinstance(size, int)]
        values = {size: length for size, length in symbolic if size.is_Symbol}
        # An export never takes the branches of the module's code for lengths of 0 and 1.
        return (
            all(length >= 2 and length in self.ranges[size] for size, length in values.items())
            and all(size.subs(values) == length for size, length in symbolic)
            and all(bool(c.subs(values)) for c in self.conditions if c.free_symbols <= values.keys())
        )


@dataclass(frozen=True, eq=False)
class Export:
    """A module's graph, for one mode and one kind of arguments."""

    body: Body
    # For each input of the body: ("held", a parameter's or a buffer's name), ("argument", its number
    # among the tensors) or ("constant", its value).
    sources: tuple[tuple[str, Any], ...]
    # The names that it reads. Each argument of a call costs time, so other buffers stay out.
    reads: frozenset[str]
    # The body's first outputs are the next values of these buffers.
    updated: tuple[str, ...]
    # The module's result as plain containers, with the numbers of the other outputs as leaves.
    result: Any
    sizes: Sizes
    # The `torch.autograd.Function`s whose own `backward` the graph has lost.
    custom_gradients: tuple[str, ...]

    def matrix_axes(self) -> dict[str, int]:
        """For each array that only products and lookups read, the axis that the first product sums over."""
        axes: dict[str, list[int | None]] = {}
        pairs = zip(self.body.inputs, self.sources, strict=True)
        held = {name: which for name, (kind, which) in pairs if kind == "held"}
        for step in self.body.steps:
            for position, argument in enumerate(step.args):
                for name in argument if isinstance(argument, list) else [argument]:
                    if isinstance(name, Name) and name in held:
                        axes.setdefault(held[name], []).append(_MATRIX_AXES.get((step.title, position)))
        return {name: axis for name, found in axes.items() if None not in found and (axis := found[0])}


def _as_plain_containers(tree: Any) -> Any:
    """Our transforms know nothing of a library's own classes, so those become dicts."""
    if isinstance(tree, int):
        return tree
    if isinstance(tree, list | tuple):
        items = [_as_plain_containers(each) for each in tree]
        if hasattr(tree, "_fields"):
            return type(tree)(*items)
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, Mapping):
        return {name: _as_plain_containers(each) for name, each in tree.items()}
    children = _pytree.tree_flatten_with_path(tree, is_leaf=lambda node: node is not tree)[0]
    return {str(path[0]).strip(".[]'"): _as_plain_containers(each) for path, each in children}


@contextlib.contextmanager
def _in_modes(module: torch.nn.Module, training: Mapping[str, bool]) -> Iterator[None]:
    before = {part: part.training for part in module.modules()}
    try:
        for name, part in module.named_modules():
            part.training = training[name]
        yield
    finally:
        for part, mode in before.items():
            part.training = mode


def _exported(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own use of its pytrees.
        try:
            program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
        except Exception as error:
            if "Cache" in str(error):
                error.add_note("To export a model of `transformers`, set `module.config.use_cache = False`.")
            raise
        keep_gradient_stops(program.graph_module)
        return program.run_decompositions(without_ours(torch.export.default_decompositions()))


def export(
    module: torch.nn.Module,
    training: Mapping[str, bool],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    dynamic_shapes: Any,
    held: Mapping[str, str],
) -> Export:
    """`training` has each submodule's mode. `held` maps every name of a parameter or buffer to its first."""
    with _exporting, _in_modes(module, training), noting_custom_gradients() as custom_gradients:
        program = _exported(module, *arguments, dynamic_shapes)
    drop_plain_masks(program.graph)
    body, signature = parse(program.graph_module), program.graph_signature
    placeholders = program.graph.find_nodes(op="placeholder")
    sources: list[tuple[str, Any]] = []
    examples: list[torch.Tensor] = []
    for spec, node in zip(signature.input_specs, placeholders, strict=True):
        if spec.kind == InputKind.USER_INPUT and isinstance(node.meta["val"], torch.Tensor):
            sources.append(("argument", len(examples)))
            examples.append(node.meta["val"])
        elif spec.kind == InputKind.USER_INPUT:
            sources.append(("constant", spec.arg.value))
        elif spec.target in held:
            sources.append(("held", held[spec.target]) if node.users else ("constant", None))
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            sources.append(("constant", uploaded(program.constants[spec.target])))
        else:
            raise UnsupportedError(f"The module's {spec.target!r} is no tensor that it had at `load`.")
    changes = [spec for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]
    # Arrays are immutable, so what the module does to its arguments is not seen outside.
    kept = [n for n, spec in enumerate(changes) if spec.kind != OutputKind.USER_INPUT_MUTATION]
    if lost := [changes[n].target for n in kept if changes[n].kind != OutputKind.BUFFER_MUTATION]:
        raise UnsupportedError(f"The module changes {', '.join(map(repr, lost))}; only buffers may change.")
    outputs = (*(body.outputs[n] for n in kept), *body.outputs[len(changes) :])
    structure = program.call_spec.out_spec
    return Export(
        Body(body.inputs, body.constants, body.steps, outputs),
        tuple(sources),
        frozenset(name for kind, name in sources if kind == "held"),
        tuple(held[changes[n].target] for n in kept),
        _as_plain_containers(_pytree.tree_unflatten(range(structure.num_leaves), structure)),
        Sizes(examples),
        tuple(sorted(custom_gradients)),
    )
