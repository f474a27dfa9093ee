"""Reverse mode for `scan`: the way back runs each step again, from the carry that the step started with.

That carry is restored by undoing the step where that is cheap, and is otherwise stacked on the way there.
Nothing is kept that the way back does not read.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from vktrace.core.graph import Graph, Node, Value, without_effects
from vktrace.core.primitive import PRIMITIVES
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.transforms.dependence import varying_inputs, varying_outputs
from vktrace.transforms.derived import Derived, both_passes, forward_pass
from vktrace.transforms.forward import Tangent
from vktrace.transforms.memo import remembering
from vktrace.transforms.pruning import pruned, read_inputs, with_inputs
from vktrace.transforms.sparse_sums import sum_in_place
from vktrace.transforms.subgraphs import (
    Flags,
    chosen,
    either,
    filled,
    fixed_point,
    present,
    split,
    spread,
    subgraph,
    types_of,
    without_gaps,
)
from vktrace.transforms.trails import carry_trails, counters
from vktrace.transforms.undoing import run_with_logs, undo


def bind_scan(
    step: Any, consts: Sequence[Tensor], carry: Sequence[Tensor], xs: Sequence[Tensor], **loop: Any
) -> list[list[Tensor]]:
    """Bind a scan of `step`, from lists `(consts, carry, x)` to one list. Returns `[carry, ys]`."""
    body = subgraph(step, types_of(consts), types_of(carry), [x.type.with_shape(x.shape[1:]) for x in xs])
    params = {"body": body, **loop, "const_count": len(consts), "carry_count": len(carry)}
    # By name, because the primitive is defined with this module's rule.
    return split(PRIMITIVES["scan"].bind([*consts, *carry, *xs], params), len(carry))


def scan_vjp(operands: Sequence[Tensor], active: Flags, **params: Any) -> Any:
    if not params["length"]:
        first, count = params["const_count"], params["carry_count"]
        after = [None] * (len(operands) - first - count)
        return PRIMITIVES["scan"].bind(operands, params), lambda given: [
            *[None] * first,
            *given[:count],
            *after,
        ]

    with remembering() as answers:
        loop = _Loop(operands, active, **params)
        # Which cotangents will come is not known yet, so keep enough for all. If the way back cannot be
        # traced for all, that is an error only once they do come.
        kept = [False] * len(loop.record_types)
        with contextlib.suppress(Exception):
            kept = loop.records_read(loop.backward(loop.varying).graph)
        outputs = pruned(loop.forward, [True] * len(loop.varying) + kept).apply(operands)
    results, stacks = split(outputs, len(loop.varying))

    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        with remembering(answers):
            graph, reached = loop.backward(present(cotangents))
            records, needed = spread(stacks, kept), loop.records_read(graph)
            if either(kept, needed) != kept:
                again = pruned(without_effects(loop.forward), [False] * len(results) + needed)
                records = spread(again.apply(operands), needed)
        given = [
            *records,
            *operands,
            *results[: params["carry_count"]],
            *without_gaps(cotangents),
        ]
        read = read_inputs(graph)
        return spread(with_inputs(graph, read).apply(chosen(given, read)), reached)

    return results, pullback


class _Loop:
    """The two passes of one scan. Its *records* are the stacks that the first keeps for the second."""

    def __init__(
        self,
        operands: Sequence[Tensor],
        active: Flags,
        body: Graph,
        length: int,
        reverse: bool,
        const_count: int,
        carry_count: int,
    ) -> None:
        self._body, self._length, self._reverse = body, length, reverse
        self._counts = const_count, carry_count
        self._types = types_of(operands)
        self._wanted, self._active = active, varying_inputs(body, active, *self._counts)
        # The results that may get a cotangent.
        self.varying = (
            split(self._active, *self._counts)[1] + varying_outputs(body, self._active)[carry_count:]
        )

        self._step = forward_pass(body, self._active)
        self._trails, self._strides = (
            carry_trails(self._step, *self._counts),
            counters(self._step, *self._counts),
        )
        self._is_undone = either(present(self._trails), present(self._strides))
        # From the operands to the results and all records.
        self.forward = subgraph(self._run_forwards, self._types)
        self._result_types, self.record_types = split(self.forward.output_types, len(body.outputs))
        self._backward: dict[tuple[bool, ...], Derived] = {}

    def _run_forwards(self, operands: list[Tensor]) -> list[Tensor]:
        def step(consts: list[Tensor], carry: list[Tensor], x: list[Tensor]) -> list[Tensor]:
            outputs, logs = run_with_logs(self._step, [*consts, *carry, *x], list(filter(None, self._trails)))
            whole = chosen(carry, [not flag for flag in self._is_undone])
            return [*outputs, *whole, *(entry for log in logs for entry in log)]

        final, stacks = bind_scan(
            step, *split(operands, *self._counts), length=self._length, reverse=self._reverse
        )
        return final + stacks

    def records_read(self, backward: Graph) -> list[bool]:
        return read_inputs(backward)[: len(self.record_types)]

    def backward(self, arriving: Flags) -> Derived:
        """From (records, operands, last carry, `arriving` cotangents) to the operands' cotangents."""
        key = tuple(arriving)
        if key not in self._backward:
            reached: list[bool] = []

            def run(*groups: list[Tensor]) -> list[Tensor]:
                records, operands, final, cotangents = groups
                shares = self._run_backwards(records, operands, final, spread(cotangents, arriving))
                reached.extend(
                    share is not None and flag for share, flag in zip(shares, self._wanted, strict=True)
                )
                return without_gaps(chosen(shares, reached))

            final, cotangents = self._result_types[: self._counts[1]], chosen(self._result_types, arriving)
            graph = subgraph(run, self.record_types, self._types, final, cotangents)
            self._backward[key] = Derived(pruned(graph, [True] * len(graph.outputs)), reached)
        return self._backward[key]

    def _run_backwards(
        self, records: list[Tensor], operands: list[Tensor], final: list[Tensor], cotangents: list[Tangent]
    ) -> list[Tangent]:
        consts, initial, xs = split(operands, *self._counts)
        given, y_flags = split(present(cotangents), len(final))

        def passes(flags: list[bool]) -> Derived:
            return both_passes(self._body, self._active, flags + y_flags)

        carry_flags = fixed_point(given, lambda flags: split(passes(flags).flags, *self._counts)[1])
        both = passes(carry_flags)
        const_flags, reached_carry, _ = split(both.flags, *self._counts)

        def one_step(consts: list[Tensor], state: list[Tensor], saved: list[Tensor]) -> list[Tensor]:
            totals, later, undone = split(state, sum(const_flags), sum(carry_flags))
            entries, x, y_cotangents = split(saved, len(records), len(xs))
            carry, versions = self._restore(both.graph, consts, undone, entries)

            def visit(node: Node, operands: list[Tensor]) -> list[Tensor]:
                pairs = zip(node.outputs, node.apply(operands), strict=True)
                return [versions.get(value, result) for value, result in pairs]

            outputs = both.graph.interpret([*consts, *carry, *x, *later, *y_cotangents], visit)
            shares = split(spread(outputs[len(self._body.outputs) :], both.flags), *self._counts)
            return [
                *map(ew.add, totals, without_gaps(shares[0])),
                *filled(shares[1], carry, carry_flags),
                *chosen(carry, self._is_undone),
                *without_gaps(shares[2]),
            ]

        def step(*groups: list[Tensor]) -> list[Tensor]:
            return sum_in_place(
                subgraph(one_step, *map(types_of, groups)), [x for group in groups for x in group]
            )

        # A carry that never changes is taken from the start, so that it does not wait for the forward loop.
        ends = [
            first if trail and not trail.edits else last
            for first, last, trail in zip(initial, final, self._trails, strict=True)
        ]
        state = [
            *(views.zeros(x.type) for x in chosen(consts, const_flags)),
            *filled(cotangents[: len(final)], final, carry_flags),
            *chosen(ends, self._is_undone),
        ]
        saved = [*records, *xs, *without_gaps(cotangents[len(final) :])]
        state, x_shares = bind_scan(
            step, consts, state, saved, length=self._length, reverse=not self._reverse
        )
        totals, earliest, _ = split(state, sum(const_flags), sum(carry_flags))
        # A carry that the body ignores has no cotangent. Zeros would turn an infinite slope into NaN.
        carry_shares = chosen(spread(earliest, carry_flags), reached_carry)
        return spread([*totals, *carry_shares, *x_shares], both.flags)

    def _restore(
        self, graph: Graph, consts: list[Tensor], undone: list[Tensor], entries: list[Tensor]
    ) -> tuple[list[Tensor], dict[Value, Tensor]]:
        """The carry before a step, and the values of `graph`, which repeats that step, that come with it."""
        whole, *logs = split(
            entries, self._is_undone.count(False), *(len(trail.log_types) for trail in self._trails if trail)
        )
        stacked, later, log = iter(whole), iter(undone), iter(logs)
        carry, versions = [], {}
        for trail, stride in zip(carry_trails(graph, *self._counts), self._strides, strict=True):
            if trail:
                x, met = undo(trail, next(later), next(log))
                versions.update(met)
            else:
                x = ew.subtract(next(later), *stride.apply(consts)) if stride else next(stacked)
            carry.append(x)
        return carry, versions
