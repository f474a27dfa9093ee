"""Primitives that call a graph, and differ from it only in how they are differentiated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vktrace.core.errors import ArgumentError
from vktrace.core.graph import Graph, without_effects
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops.ordering import after
from vktrace.ops.reductions import reduce_sum
from vktrace.ops.views import or_zeros, with_batch_axis
from vktrace.transforms.batching import batch_graph
from vktrace.transforms.forward import Tangent, jvp_graph
from vktrace.transforms.reverse import vjp_graph
from vktrace.transforms.subgraphs import (
    Flags,
    batch_flags,
    batched_subgraph,
    check_types,
    chosen,
    filled,
    present,
    split,
    spread,
    subgraph,
    types_of,
    varying_flags,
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
    if any(varying_flags(body, [flag and number < const_count for number, flag in enumerate(flags)])):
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
    primitive: Primitive, operands: Sequence[Tensor], batched: Flags, size: int, body: Graph, **params: Any
) -> Any:
    """Every result gets the leading axis, because a rule may tell examples apart where the body does not."""
    everything = [True] * len(body.outputs)
    body = batched_subgraph(body, batched, everything, size)
    return primitive.bind(operands, {"body": body, **params}), everything


def _custom_jvp(
    operands: Sequence[Tensor], tangents: Sequence[Tangent], body: Graph, rule: Derivative, const_count: int
) -> Any:
    _check_closure(body, rule, const_count, present(tangents))
    results, _ = rule.apply([*operands, *or_zeros(tangents[const_count:], operands[const_count:])])
    return split(results, len(body.outputs))


def _custom_jvp_batch(
    operands: Sequence[Tensor], batched: Flags, size: int, body: Graph, rule: Derivative, const_count: int
) -> Any:
    def apply(inputs: list[Tensor]) -> tuple[list[Tensor], None]:
        results, flags, _ = _for_batch(rule.apply, inputs, [*batched, *batched[const_count:]], size)
        return with_batch_axis(results, flags, size), None

    params = {"rule": Derivative(rule.name, apply), "const_count": const_count}
    return _bind_batched(custom_jvp_p, operands, batched, size, body, **params)


# (consts, arguments) -> body(consts, arguments). The consts are what the function and its rule close over,
# and `rule` gets no tangents for them.
custom_jvp_p: Primitive = Primitive(
    "custom_jvp", infer=_call_type, expand=_inline, joint_jvp=_custom_jvp, joint_batch=_custom_jvp_batch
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
    operands: Sequence[Tensor], batched: Flags, size: int, body: Graph, rule: Derivative, const_count: int
) -> Any:
    count = len(body.outputs)

    def forward(inputs: list[Tensor]) -> tuple[list[Tensor], Any]:
        computed, flags, backward = _for_batch(rule.apply, inputs, batched, size)

        def batched_backward(saved: list[Tensor]) -> tuple[list[Tensor], Flags]:
            shares, share_flags, given = _for_batch(backward, saved, flags[count:] + [True] * count, size)
            pairs = zip(with_batch_axis(shares, share_flags, size), chosen(batched, given), strict=True)
            return [share if is_own else reduce_sum.over(share, [0]) for share, is_own in pairs], given

        return [*with_batch_axis(computed[:count], flags[:count], size), *computed[count:]], batched_backward

    params = {"rule": Derivative(rule.name, forward), "const_count": const_count}
    return _bind_batched(custom_vjp_p, operands, batched, size, body, **params)


custom_vjp_p: Primitive = Primitive(
    "custom_vjp",
    infer=_call_type,
    expand=_inline,
    joint_jvp=_no_forward_mode,
    joint_vjp=_custom_vjp,
    joint_batch=_custom_vjp_batch,
)


def _checkpoint_jvp(operands: Sequence[Tensor], tangents: Sequence[Tangent], body: Graph) -> Any:
    flags, output_flags = present(tangents), []

    def both(primals: list[Tensor], slopes: list[Tensor]) -> list[Tensor]:
        outputs, output_slopes = jvp_graph(body, primals, spread(slopes, flags))
        output_flags.extend(present(output_slopes))
        return [*outputs, *filled(output_slopes, outputs, output_flags)]

    slopes = filled(tangents, operands, flags)
    joined = subgraph(both, types_of(operands), types_of(slopes))
    outputs, slopes = split(checkpoint_p.bind([*operands, *slopes], {"body": joined}), len(body.outputs))
    return outputs, spread(slopes, output_flags)


def _checkpoint_vjp(operands: Sequence[Tensor], active: Flags, body: Graph) -> Any:
    def pullback(cotangents: Sequence[Tangent]) -> Sequence[Tangent]:
        arrived = chosen(cotangents, present(cotangents))
        again = [after(x, *arrived) for x in operands]
        return vjp_graph(without_effects(body), again, active)[1](cotangents)

    # It stays a checkpoint, for a derivative of this derivative.
    forward = subgraph(lambda inputs: vjp_graph(body, inputs, active)[0], types_of(operands))
    return checkpoint_p.bind(operands, {"body": forward}), pullback


def _checkpoint_batch(operands: Sequence[Tensor], batched: Flags, size: int, body: Graph) -> Any:
    flags = batch_flags(body, batched, size)
    return checkpoint_p.bind(operands, {"body": batched_subgraph(body, batched, flags, size)}), flags


# Reverse mode keeps only its operands, and runs `body` again once the cotangents have arrived.
checkpoint_p: Primitive = Primitive(
    "checkpoint",
    infer=_call_type,
    expand=_inline,
    joint_jvp=_checkpoint_jvp,
    joint_vjp=_checkpoint_vjp,
    joint_batch=_checkpoint_batch,
)
