"""Users' derivative rules, kept so that they can run after the trace that called them has ended.

A rule may close over traced values, which are gone by the time that a transformation needs it. So it is
traced at the call, and what it closes over joins the call's operands. That cannot go on without end, since a
rule usually calls its own function. So a rule met inside a rule runs only when it is needed, and so does one
that fails to trace.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Traced, Tracer
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.transforms.subgraphs import split, types_of

# While a rule runs, the tracers that it closes over. Calls inside it keep them, for their own rules.
_enclosing: ContextVar[Sequence[Tracer] | None] = ContextVar("enclosing", default=None)
_reviving = threading.RLock()


class UserRule:
    """A function from a list of tensors to another such list, and a note for its caller."""

    def __init__(self, function: Callable[[list[Tensor]], tuple[list[Tensor], Any]]) -> None:
        self._function = function
        self.traced: Traced | None = None
        self.note: Any = None

    def trace_early(self, types: Sequence[ArrayType], known: Sequence[Tensor] = ()) -> tuple[Tracer, ...]:
        """Try to trace the rule, whose first inputs are `known`. Returns the tracers that it closes over."""
        if (enclosing := _enclosing.get()) is not None:
            return tuple(enclosing)
        # A faulty rule must not fail a call that is never differentiated. If it is, the rule raises again.
        with contextlib.suppress(Exception):
            traced, note = self._trace((), (), types, known)
            self.traced, self.note = (
                self._trace((), traced.captured, types, known) if traced.captured else (traced, note)
            )
        return self.traced.captured if self.traced else ()

    def run(
        self, closure: Sequence[Tracer], stand_ins: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], Any]:
        """Bind the rule, with `stand_ins` in the place of the tracers in `closure`."""
        if self.traced is not None:
            replacements = dict(zip(map(id, closure), stand_ins, strict=True))
            graph, captured = self.traced
            return graph.apply([*(replacements[id(x)] for x in captured), *inputs]), self.note
        operands = [*stand_ins, *inputs]
        (graph, captured), note = self._trace(closure, closure, types_of(operands), _copies(operands))
        return graph.apply([*captured, *operands]), note

    def _trace(
        self,
        closure: Sequence[Tracer],
        enclosing: Sequence[Tracer],
        types: Sequence[ArrayType],
        known: Sequence[Tensor],
    ) -> tuple[Traced, Any]:
        notes = []

        def flat(*operands: Any) -> list[Tensor]:
            stand_ins, inputs = split(operands, len(closure))
            outer = _enclosing.set(enclosing)
            try:
                with _revived(closure, stand_ins):
                    results, note = self._function(inputs)
                    notes.append(note)
                    return _copies(results) if closure else results
            finally:
                _enclosing.reset(outer)

        return trace(flat, types, known=known), notes[0]


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors that keep their meaning when the originals are revived, or cease to be."""
    return [Tracer(x.recorder, x.value) if isinstance(x, Tracer) else x for x in tensors]


@contextlib.contextmanager
def _revived(closure: Sequence[Tracer], stand_ins: Sequence[Tracer]) -> Iterator[None]:
    """Inside, the tracers that a user's closure holds refer to values of the current trace."""
    with _reviving if closure else contextlib.nullcontext():
        before = [(x.recorder, x.value) for x in closure]
        for x, stand_in in zip(closure, stand_ins, strict=True):
            x.recorder, x.value = stand_in.recorder, stand_in.value
        try:
            yield
        finally:
            for x, original in zip(closure, before, strict=True):
                x.recorder, x.value = original
