"""Writes the loops and branches of a nest, with their stages."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

from vktrace.compiler.codegen import scalars
from vktrace.compiler.index import Index
from vktrace.compiler.primitives import is_formula
from vktrace.compiler.whole_loops.carries import advance
from vktrace.compiler.whole_loops.code import Code, Effort, Perch
from vktrace.compiler.whole_loops.estimates import room_for_weights
from vktrace.compiler.whole_loops.folds import Fold
from vktrace.compiler.whole_loops.nest import Branches, Control, Declined, Loop
from vktrace.compiler.whole_loops.order import Order, Task
from vktrace.compiler.whole_loops.plans import MAX_OWN, Place
from vktrace.compiler.whole_loops.shares import Share
from vktrace.core import dtypes
from vktrace.core.graph import Value
from vktrace.ops.indexing import dynamic_slice

# The numbers of a step's inputs that are loaded before its first barrier.
MAX_PREFETCHED = 16
# A driver takes long over a larger body if it unrolls it, and gains nothing.
MAX_UNROLLED_NODES = 64


class Steps:
    """The `interruptible` loops can stop between two steps, and go on in another dispatch."""

    def __init__(self, code: Code, interruptible: Sequence[Loop]) -> None:
        self._code, self._shares, self._stages = code, code.plan.shares, code.plan.stages
        self._interruptible, self._order, self._done = interruptible, Order(self._shares), set[Task]()
        # What a step of each such loop takes, without the interruptible loops inside it.
        self.efforts: dict[Loop, Effort] = {}

    def loop(self, loop: Loop) -> None:
        code = self._code
        firsts = [(x.old, x.first) for x in loop.carries if code.plan.place(x.old) is not Place.MEMORY]
        code.meet()
        if loop in self._interruptible:
            steps = f"steps[{self._interruptible.index(loop)}]"
            with code.scope(f"if ({steps} == 0u)"):
                self._assign(firsts)
                code.statement(f"{steps} = 1u;")
        else:
            self._assign(firsts)
        code.meet()
        if loop.parent is None:
            room = room_for_weights(self._stages.examples, code.plan.team, code.target)
            code.add_perch(Perch({"example", "thread"}, room))
        if loop in self._interruptible:
            self._while_there_is_fuel(loop)
        else:
            assert loop.count is not None
            with code.rounds(loop.count, may_unroll=len(self._stages.nodes) <= MAX_UNROLLED_NODES):
                self._step(loop)

    def _while_there_is_fuel(self, loop: Loop) -> None:
        code, number, flags = self._code, self._interruptible.index(loop), loop.carries[0].old
        with code.loop_scope("while (true)"):
            outer, code.effort = code.effort, Effort(iterations=2)
            goes_on = self._any(flags) if loop.count is None else f"steps[{number}] <= {loop.count}u"
            code.statement(f"if (!({goes_on})) break;")
            code.statement(f"if (fuel < FUEL[{number}]) return false;")
            code.statement(f"fuel -= FUEL[{number}];")
            if loop.count is None and flags.type.dtype == dtypes.BOOL and self._shares[flags].length == 1:
                code.true.add(flags)
            self._step(loop)
            for inner, other in enumerate(self._interruptible):
                if loop in other.chain[1:]:
                    code.statement(f"steps[{inner}] = 0u;")
            if loop.count is not None:
                code.statement(f"steps[{number}]++;")
            self.efforts[loop], code.effort = code.effort, outer
        code.note_read(code.hold(flags))

    def _any(self, flags: Value) -> str:
        held = self._code.hold(flags)
        if held.share.length > MAX_OWN:
            raise Declined("its examples stop at different times, and read each other")
        names = (self._code.item(held, Index(item)) for item in range(held.share.length))
        return " || ".join(f"{name} != {scalars.constant(0, held.dtype)}" for name in names)

    def _step(self, loop: Loop) -> None:
        code = self._code
        with self._region():
            known = code.perches[-1].known | self._input_positions(loop)
            code.add_perch(Perch(known, MAX_PREFETCHED if code.plan.team > 1 else 0))
            self._run(self._shares.step_sources(loop), loop)
            advance(code, loop.carries)
            code.perches.pop()

    def _input_positions(self, loop: Loop) -> set[str]:
        """Finds at once where the step's inputs lie, so that their loads can overlap its stages."""
        variables = set[str]()
        for node in self._stages.nodes:
            if node.primitive is not dynamic_slice or self._stages.nest.home(node.outputs[0]) is not loop:
                continue
            x, *starts = node.inputs
            for start, whole, part in zip(starts, x.type.shape, node.params["shape"], strict=True):
                if self._done.issuperset(self._order.tasks(self._shares.sources(start, Share.whole(1)))):
                    variables |= self._code.clamped(start, Index(), whole - part).variables
        return variables

    def _branches(self, branches: Branches) -> None:
        code, shares = self._code, self._shares
        code.meet()
        selector = code.element(branches.selector, Index())
        # A barrier in one branch would not stand between this read and a later store in the others.
        code.meet()
        for number, outputs in enumerate(branches.outputs):
            pairs = [pair for pair in zip(branches.results, outputs, strict=True) if pair[0] in shares]
            with code.scope(f"if ({selector} == {number})"), self._region():
                self._run([x for result, new in pairs for x in shares.sources(new, shares[result])], branches)
                self._assign(pairs)

    @contextlib.contextmanager
    def _region(self) -> Iterator[None]:
        """What is done within it is lost after it."""
        done = set(self._done)
        yield
        self._code.meet()
        self._done = done

    def _run(self, roots: Sequence[Value], where: Control) -> None:
        """After this the roots can be read."""
        for task in self._order.before(roots, where, self._done):
            if isinstance(task, Loop):
                self.loop(task)
            elif isinstance(task, Branches):
                self._branches(task)
            else:
                self._stage(task)
            self._done.add(task)
        self._code.prepare(reads=roots)

    def _stage(self, value: Value) -> None:
        code, node = self._code, self._stages.producers[value]
        code.prepare(reads=self._shares.needs(value))
        if is_formula(node):
            code.fill(code.hold(value), lambda index: code.evaluate(node, index))
        else:
            Fold(code, node).write()

    def _assign(self, pairs: Iterable[tuple[Value, Value]]) -> None:
        """Give roots the values of formulas that do not read them."""
        for root, formula in pairs:
            self._code.fill(self._code.hold(root), functools.partial(self._code.element, formula))
