"""What a module says about gradients, which an export by itself forgets."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from vktrace import lax
from vktrace.torch._registry import OPERATORS, Operator

aten = torch.ops.aten

# Rewriting a graph drops `detach`, but keeps an operator that it does not know.
_library = torch.library.Library("vktrace", "DEF")
_library.define("stop_gradient(Tensor x) -> Tensor")
_library.impl("stop_gradient", torch.clone, "CompositeExplicitAutograd")
OPERATORS["vktrace.stop_gradient.default"] = Operator(lax.stop_gradient, "view", frozenset())


def _aliases_operand(user: fx.Node, operand: fx.Node, *, writes: bool) -> bool:
    schema = getattr(user.target, "_schema", None)
    alias = schema.arguments[0].alias_info if schema and user.args and user.args[0] is operand else None
    return alias is not None and alias.is_write == writes


def _is_written(node: fx.Node) -> bool:
    """Whether anything changes it in place, even through a view."""
    return any(
        _aliases_operand(user, node, writes=True)
        or (_aliases_operand(user, node, writes=False) and _is_written(user))
        for user in node.users
    )


def _is_view(node: fx.Node) -> bool:
    operand = node.args[0] if node.args else None
    return isinstance(operand, fx.Node) and any(
        _aliases_operand(node, operand, writes=writes) for writes in (False, True)
    )


def _stop(node: fx.Node) -> None:
    # A copy would cut a write off from the tensor that it is meant for.
    if not isinstance(node.meta.get("val"), torch.Tensor) or (_is_view(node) and _is_written(node)):
        return
    with node.graph.inserting_after(node):
        stopped = node.graph.call_function(torch.ops.vktrace.stop_gradient.default, (node,))
    stopped.meta.update(node.meta)
    node.replace_all_uses_with(stopped, lambda user: user is not stopped)


def keep_gradient_stops(module: fx.GraphModule) -> None:
    """Mark the results of `detach` and of `torch.no_grad()` blocks."""
    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            continue
        for node in list(part.graph.nodes):
            if node.target in (aten.detach.default, aten.detach_.default):
                _stop(node)
            elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
                for result in list(node.users):
                    _stop(result)
        part.recompile()


@contextlib.contextmanager
def noting_custom_gradients() -> Iterator[set[str]]:
    """Collects the names of the `torch.autograd.Function`s that this thread applies. PyTorch has no hook."""
    found: set[str] = set()
    original, thread = vars(torch.autograd.Function)["apply"], threading.get_ident()

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and not cls.__module__.startswith("torch."):
            found.add(cls.__name__)
        return original.__func__(cls, *args, **kwargs)

    torch.autograd.Function.apply = classmethod(apply)
    try:
        yield found
    finally:
        torch.autograd.Function.apply = original
