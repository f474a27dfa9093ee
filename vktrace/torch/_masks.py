"""Drops attention masks that hide nothing, or only the future.

While a graph is being captured, `transformers` spells out every mask. The kernels are faster without one.
"""

from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

aten = torch.ops.aten


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _fixed_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those that depend on no input."""
    fixed: set[fx.Node] = set()
    for node in graph.nodes:
        is_defined = isinstance(node.target, torch._ops.OpOverload) and "empty" not in str(node.target)
        if is_defined and not is_random(node) and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
    return fixed


def _evaluate(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    if node not in values:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: _evaluate(operand, values))
        values[node] = node.target(*args, **kwargs)
    return values[node]


def _is_causal(mask: torch.Tensor, lengths: tuple[int, int]) -> bool | None:
    """False if it hides nothing, and None if it does something else."""
    for is_causal in (False, True):
        visible = torch.ones(lengths, dtype=torch.bool).tril() if is_causal else torch.tensor(True)
        if (mask == (visible if mask.dtype == torch.bool else torch.where(visible, 0, -torch.inf))).all():
            return is_causal
    return None


def drop_plain_masks(graph: fx.Graph) -> None:
    fixed = _fixed_nodes(graph)
    values: dict[fx.Node, Any] = {}
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        names = [parameter.name for parameter in node.target._schema.arguments]
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        lengths = given["query"].meta["val"].shape[-2], given["key"].meta["val"].shape[-2]
        if given.get("attn_mask") not in fixed or not all(isinstance(n, int) for n in lengths):
            continue
        with unset_fake_temporarily():
            is_causal = _is_causal(_evaluate(given["attn_mask"], values), lengths)
        if is_causal is not None:
            given |= {"attn_mask": None, "is_causal": is_causal or given.get("is_causal", False)}
            node.args, node.kwargs = (), given
