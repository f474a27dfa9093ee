"""Primitives that call a graph, and differ from it only in how they are differentiated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vktrace.core.errors import ArgumentError
from vktrace.core.graph import Graph
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops.ordering import after
from vktrace.ops.reductions import reduce_sum
from vktrace.ops.views import or_zeros, with_batch_axis, zeros
from vktrace.transforms.batching import batch_graph
from vktrace.transforms.dependence import varying_outputs
from vktrace.transforms.derived import (
    batched,
    batched_subgraph,
    pushforward,
    trace_both_passes,
    trace_forward_pass,
)
from vktrace.transforms.forward import Tangent
from vktrace.transforms.linearity import Demand
from vktrace.transforms.pruning import pruned, read_inputs, with_inputs
from vktrace.transforms.reverse import transpose_linear
from vktrace.transforms.subgraphs import (
    Flags,
    check_types,
    chosen,
    present,
    split,
    spread,
    types_of,
    without_gaps,
)


@dataclass(frozen=True, eq=False)
class Derivative:
    """The custom rule of the function `name`, as a function of tensors that closes over none.

    For custom_jvp it maps `[*operands, *tangents]` to `([*results, *tangents], None)`. For custom_vjp it maps
    the operands to `([*results, *residuals], backward)`, and `backward` maps `[*residuals, *cotangents]` to
    `(cotangents, which operands have one)`.
    """

    name: str
    apply: Callable[[list[Tensor]], tuple[list[Tensor], Any]]

    def __repr__(self) -> str:
        return self.name


def _call_type(*operands: ArrayType, body: Graph, **params: Any) -> Sequence[ArrayType]:
    check_types("A call", operands, body.input_types)
    return body.output_types


def _inline(*operands: Tensor, body: Graph, **params: Any) -> list[Tensor]:
    return body.apply(operands)


def _check_closure(body: Graph, rule: Derivative, const_count: int, flags: Flags) -> None:
    if any(varying_outputs(body, [flag and number < const_count for number, flag in enumerate(flags)])):
        raise ArgumentError(
            f"`{rule.name}` closes over a value that is being differentiated, which its rule cannot see.",
            "pass that value as an argument, and cover it in the rule.",
        )


def _for_batch(
    function: Callable[[list[Tensor]], tuple[list[Tensor], Any]],
    inputs: Sequence[Tensor],
    flags: Flags,
    size: int,
) -> tuple[list[Tensor], list[bool], Any]:
    """Run a rule for a batch. Returns its results, which of them have the leading axis, and its note."""
    notes = []

    def one_example(*example: Tensor) -> list[Tensor]:
        results, note = function(list(example))
        notes.append(note)
        return results

    types = [x.type.with_shape(x.shape[flag:]) for x, flag in zip(inputs, flags, strict=True)]
    graph, captured = trace(one_example, types)
    return *batch_graph(graph, [*captured, *inputs], [False] * len(captured) + list(flags), size), notes[0]


def _bind_batched(
    primitive: Primitive, operands: Sequence[Tensor], mapped: Flags, size: int, body: Graph, **params: Any
) -> Any:
    """Every result gets the leading axis, because a rule may tell examples apart where the body does not."""
    everything = [True] * len(body.outputs)
    body = batched_subgraph(body, mapped, everything, size)
    return primitive.bind(operands, {"body": body, **params}), everything


def _custom_jvp(
    operands: Sequence[Tensor], tangents: Sequence[Tangent], body: Graph, rule: Derivative, const_count: int
) -> Any:
    _check_closure(body, rule, const_count, present(tangents))
    if not any(present(tangents[const_count:])):
        params = {"body": body, "rule": rule, "const_count": const_count}
        return custom_jvp_p.bind(operands, params), [None] * len(body.outputs)
    results, _ = rule.apply([*operands, *or_zeros(tangents[const_count:], operands[const_count:])])
    return split(results, len(body.outputs))


def _custom_jvp_vjp(operands: Sequence[Tensor], active: Flags, **params: Any) -> Any:
    """The rule gives the results too, as in forward mode, and its tangents are transposed."""
    count, first = len(params["body"].outputs), params["const_count"]
    flags = [flag and number >= first for number, flag in enumerate(active)]
    made: list[bool] = []

    def rule(*tangents: Tensor) -> list[Tensor]:
        results, slopes = _custom_jvp(operands, spread(tangents, flags), **params)
        made.extend(present(slopes))
        return [*results, *without_gaps(slopes)]

    types = types_of(chosen(operands, flags))
    graph, captured = trace(rule, types)
    values = pruned(graph, [True] * count + [False] * sum(made))
    read = read_inputs(values)[len(captured) :]
    origin = [zeros(type) for type in chosen(types, read)]
    results = with_inputs(values, [True] * len(captured) + read).apply([*captured, *origin])
    demand = Demand(
        f"The rule of `{params['rule'].name}` must be linear in its tangents",
        "to change a gradient in other ways, use `custom_vjp`.",
        trusts_vjp_rules=True,
    )

    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        _check_closure(flags=active, **params)

        def slopes(tangents: list[Any]) -> list[Tangent]:
            return spread(graph.apply([*captured, *chosen(tangents, flags)])[count:], made)

        return transpose_linear(slopes, operands, flags, cotangents, demand)

    return results, pullback


def _custom_jvp_batch(
    operands: Sequence[Tensor], mapped: Flags, size: int, body: Graph, rule: Derivative, const_count: int
) -> Any:
    def apply(inputs: list[Tensor]) -> tuple[list[Tensor], None]:
        results, flags, _ = _for_batch(rule.apply, inputs, [*mapped, *mapped[const_count:]], size)
        return with_batch_axis(results, flags, size), None

    params = {"rule": Derivative(rule.name, apply), "const_count": const_count}
    return _bind_batched(custom_jvp_p, operands, mapped, size, body, **params)


# (consts, arguments) -> body(consts, arguments). The consts are what the function and its rule close over,
# and `rule` gets no tangents for them.
custom_jvp_p: Primitive = Primitive(
    "custom_jvp",
    infer=_call_type,
    expand=_inline,
    joint_jvp=_custom_jvp,
    joint_vjp=_custom_jvp_vjp,
    joint_batch=_custom_jvp_batch,
)


def _no_forward_mode(
    operands: Sequence[Tensor], tangents: Sequence[Tangent], rule: Derivative, **_: Any
) -> Any:
    raise ArgumentError(
        f"Forward-mode differentiation cannot pass through `{rule.name}`, which has only a custom_vjp.",
        "differentiate with `grad` or `jacrev`, or define the rule with `custom_jvp`.",
    )


def _custom_vjp(
    operands: Sequence[Tensor], active: Flags, body: Graph, rule: Derivative, const_count: int
) -> Any:
    computed, backward = rule.apply(list(operands))
    results, residuals = split(computed, len(body.outputs))

    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        _check_closure(body, rule, const_count, active)
        return spread(*backward([*residuals, *or_zeros(cotangents, results)]))

    return results, pullback


def _custom_vjp_batch(
    operands: Sequence[Tensor], mapped: Flags, size: int, body: Graph, rule: Derivative, const_count: int
) -> Any:
    count = len(body.outputs)

    def forward(inputs: list[Tensor]) -> tuple[list[Tensor], Any]:
        computed, flags, backward = _for_batch(rule.apply, inputs, mapped, size)

        def batched_backward(saved: list[Tensor]) -> tuple[list[Tensor], Flags]:
            shares, share_flags, given = _for_batch(backward, saved, flags[count:] + [True] * count, size)
            pairs = zip(with_batch_axis(shares, share_flags, size), chosen(mapped, given), strict=True)
            return [share if is_own else reduce_sum.over(share, [0]) for share, is_own in pairs], given

        return [*with_batch_axis(computed[:count], flags[:count], size), *computed[count:]], batched_backward

    params = {"rule": Derivative(rule.name, forward), "const_count": const_count}
    return _bind_batched(custom_vjp_p, operands, mapped, size, body, **params)


custom_vjp_p: Primitive = Primitive(
    "custom_vjp",
    infer=_call_type,
    expand=_inline,
    joint_jvp=_no_forward_mode,
    joint_vjp=_custom_vjp,
    joint_batch=_custom_vjp_batch,
)


def _checkpoint_jvp(operands: Sequence[Tensor], tangents: Sequence[Tangent], body: Graph) -> Any:
    joined, output_flags = pushforward(body, present(tangents))
    results = checkpoint_p.bind([*operands, *without_gaps(tangents)], {"body": joined})
    outputs, slopes = split(results, len(body.outputs))
    return outputs, spread(slopes, output_flags)


def _checkpoint_vjp(operands: Sequence[Tensor], active: Flags, body: Graph) -> Any:
    def pullback(cotangents: Sequence[Tangent]) -> Sequence[Tangent]:
        arrived = without_gaps(cotangents)
        again = [*(after(x, *arrived) for x in operands), *arrived]
        return trace_both_passes(body, active, present(cotangents), known=again).with_gaps(again)[1]

    # It stays a checkpoint, for a derivative of this derivative.
    return checkpoint_p.bind(operands, {"body": trace_forward_pass(body, active, known=operands)}), pullback


def _checkpoint_batch(operands: Sequence[Tensor], mapped: Flags, size: int, body: Graph) -> Any:
    body, flags = batched(body, mapped, size)
    return checkpoint_p.bind(operands, {"body": body}), flags


# Reverse mode keeps only its operands, and runs `body` again once the cotangents have arrived.
checkpoint_p: Primitive = Primitive(
    "checkpoint",
    infer=_call_type,
    expand=_inline,
    joint_jvp=_checkpoint_jvp,
    joint_vjp=_checkpoint_vjp,
    joint_batch=_checkpoint_batch,
)
