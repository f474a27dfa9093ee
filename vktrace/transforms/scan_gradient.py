"""Reverse mode for `scan`: the way back runs each step again, from the carry that the step started with.

That carry is restored by undoing the step where that is cheap, and is otherwise stacked on the way there.
Nothing is kept that the way back does not read.
"""

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from vktrace.core.graph import Graph, Node, Value, without_effects
from vktrace.core.primitive import PRIMITIVES
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import is_tracing
from vktrace.core.types import ArrayType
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
    first, count = params["const_count"], params["carry_count"]
    if not params["length"]:
        before, behind = [None] * first, [None] * (len(operands) - first - count)
        return PRIMITIVES["scan"].bind(operands, params), lambda given: [*before, *given[:count], *behind]

    with remembering():
        loop = (_Loop if is_tracing() else _eager_loop)(tuple(types_of(operands)), tuple(active), **params)
    results, stacks = split(loop.forward.apply(operands), len(params["body"].outputs))

    @remembering()
    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        graph, read, reached = loop.backward(present(cotangents))
        records, needed = spread(stacks, loop.kept), read[: len(loop.kept)]
        if either(loop.kept, needed) != loop.kept:
            records = spread(loop.recording(needed).apply(operands), needed)
        given = [*records, *operands, *results[:count], *without_gaps(cotangents)]
        return spread(graph.apply(chosen(given, read)), reached)

    return results, pullback


class _Backward(NamedTuple):
    graph: Graph
    # Which it takes of the records, the operands, the last carry and the results' cotangents.
    read: list[bool]
    # The operands whose cotangents it returns.
    reached: list[bool]


class _Loop:
    """The two passes of one scan. Its *records* are the stacks that the first can keep for the second."""

    def __init__(
        self,
        types: Sequence[ArrayType],
        active: Flags,
        body: Graph,
        length: int,
        reverse: bool,
        const_count: int,
        carry_count: int,
        is_rerun: bool = False,
    ) -> None:
        self._types, self._body, self._length, self._reverse = types, body, length, reverse
        self._counts = const_count, carry_count
        self._wanted, self._active = active, varying_inputs(body, active, *self._counts)
        self._step = forward_pass(body, self._active)
        self._trails = carry_trails(self._step, *self._counts)
        self._strides = counters(self._step, *self._counts)
        self._is_undone = either(present(self._trails), present(self._strides))
        self._everything = subgraph(self._run_forwards, types)
        self._result_types, self._record_types = split(self._everything.output_types, len(body.outputs))
        self._backward: dict[tuple[bool, ...], _Backward] = {}

        # Which cotangents will come is not known yet, so keep enough for all. If the way back cannot be
        # traced for all, that is an error only once they do come.
        varying = split(self._active, *self._counts)[1] + varying_outputs(body, self._active)[carry_count:]
        self.kept = [False] * len(self._record_types)
        with contextlib.suppress(Exception):
            self.kept = self.backward(varying).read[: len(self.kept)]
        # From the operands to the results and the kept records.
        self.forward = pruned(self._everything, [True] * len(body.outputs) + self.kept)

    def _run_forwards(self, operands: list[Tensor]) -> list[Tensor]:
        def step(consts: list[Tensor], carry: list[Tensor], x: list[Tensor]) -> list[Tensor]:
            outputs, logs = run_with_logs(self._step, [*consts, *carry, *x], without_gaps(self._trails))
            whole = chosen(carry, [not flag for flag in self._is_undone])
            return [*outputs, *whole, *(entry for log in logs for entry in log)]

        groups = split(operands, *self._counts)
        final, stacks = bind_scan(step, *groups, length=self._length, reverse=self._reverse)
        return final + stacks

    def recording(self, records: list[bool]) -> Graph:
        """The forward pass once more, for these records alone."""
        return pruned(without_effects(self._everything), [False] * len(self._result_types) + records)

    def backward(self, arriving: Flags) -> _Backward:
        """The way back, for cotangents of the `arriving` results."""
        reached: list[bool] = []

        def run(*groups: list[Tensor]) -> list[Tensor]:
            records, operands, final, cotangents = groups
            shares = self._run_backwards(records, operands, final, spread(cotangents, arriving))
            reached.extend(map(operator.and_, present(shares), self._wanted))
            return without_gaps(chosen(shares, reached))

        if tuple(arriving) not in self._backward:
            final, cotangents = self._result_types[: self._counts[1]], chosen(self._result_types, arriving)
            graph = subgraph(run, self._record_types, self._types, final, cotangents)
            graph = pruned(graph, [True] * len(graph.outputs))
            read = read_inputs(graph)
            self._backward[tuple(arriving)] = _Backward(with_inputs(graph, read), read, reached)
        return self._backward[tuple(arriving)]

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
            step, consts, state, saved, length=self._length, reverse=not self._reverse, is_rerun=True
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


# Outside jit, a training loop differentiates the same scan again and again.
_eager_loop = functools.lru_cache(maxsize=32)(_Loop)
