"""The GLSL of a loop's kernel as it is written: where roots are held, and when invocations must meet."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.memory import MemoryCode
from vktrace.compiler.codegen.shader import Use, shared_array
from vktrace.compiler.index import Index, variable
from vktrace.compiler.sizes import ceil_div
from vktrace.compiler.target import Target
from vktrace.compiler.template import Shared
from vktrace.compiler.whole_loops.nest import Declined
from vktrace.compiler.whole_loops.plans import MAX_OWN, Place, Plan
from vktrace.compiler.whole_loops.shares import Share
from vktrace.core.graph import Node, Value
from vktrace.ops.elementwise import Elementwise, select

# Drivers take seconds over a longer kernel.
MAX_STATEMENTS = 8000
# Up to this length, choosing among registers beats an array that the driver would put in memory.
MAX_CHOSEN = 16


class Held(NamedTuple):
    """An example's share of a root. A fold may leave it in `parts`, which its readers `join`."""

    name: str
    dtype: np.dtype
    share: Share
    place: Place
    parts: int = 1
    join: Elementwise | None = None


@dataclass(eq=False)
class Perch:
    """A point ahead of a loop's steps, or of one step's stages, where a load can be made early."""

    # The variables that are known there, and how many more numbers may wait in registers.
    known: set[str]
    room: int
    lines: list[Any] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    loads: dict[Any, Any] = field(default_factory=dict)
    made: dict[tuple[Value, Index], str] = field(default_factory=dict)


class Effort(NamedTuple):
    """What one invocation does."""

    operations: int = 0
    iterations: int = 0


class Code(MemoryCode):
    def __init__(self, plan: Plan, target: Target) -> None:
        super().__init__(plan.stages)
        self.plan, self.target, self.thread = plan, target, variable("thread", plan.team)
        self.held: dict[Value, Held] = {}
        # Every array that is declared, and every one in memory that is used.
        self.arrays: list[Held] = []
        self.uses: dict[Value, Use] = {}
        self.uses_subgroups = False
        self.perches: list[Perch] = []
        # Roots whose only element is known to be true.
        self.true: set[Value] = set()
        self.effort, self._times, self._statements, self._loops = Effort(), 1, 0, 0
        # The shared arrays that have been used since the last barrier.
        self._written, self._read = set[str](), set[str]()

    def begin_function(self) -> None:
        """Nothing of the last one is known in it."""
        self.lines, self.perches, self._names = [], [], {}
        self._written, self._read = set(), set()

    # --- Arrays

    def declare(self, held: Held) -> Held:
        self.arrays.append(held := held._replace(name=f"held{len(self.arrays)}"))
        return held

    def hold(self, root: Value) -> Held:
        key = self.plan.shares.key(root)
        if key not in self.held:
            held = Held("", root.type.dtype, self.plan.shares[root], self.plan.place(root))
            self.held[key] = held if held.place is Place.MEMORY else self.declare(held)
        return self.held[key]

    def declarations(self, place: Place) -> list[Shared]:
        arrays = (held for held in self.arrays if held.place is place)
        return [shared_array(held.name, held.dtype, held.parts * held.share.length) for held in arrays]

    def address(self, root: Value, writes: bool, reads: bool = False) -> tuple[str, str]:
        carry = self.plan.stages.carries.get(root)
        reads |= carry is not None and root is carry.old and self.plan.stages.is_read(carry)
        self.uses[root] = use = Use(root, reads or not writes, writes or reads)
        view = "Update" if use.reads and use.writes else "Write" if writes else "Read"
        return f"array{list(self.uses).index(root)}", view

    def own(self, share: Share, index: Index) -> Index:
        """All that keeps examples apart is this test, on every access."""
        if (within := share.within(index)) is None:
            raise Declined("one of its examples reads another")
        return within

    def read(self, root: Value, index: Index) -> str:
        if root in self.true:
            return "true"
        if root in self.plan.stages.operands:
            return self._load(root, index)
        held = self.hold(root)
        item = self.own(held.share, index)
        return super().read(root, index) if held.place is Place.MEMORY else self.item(held, item)

    def item(self, held: Held, item: Index) -> str:
        kind, length = scalars.glsl_type(held.dtype), held.share.length
        if held.place is Place.REGISTERS and item.terms and length <= MAX_CHOSEN:
            name = self.item(held, Index(max(item.low, 0)))
            for n in range(max(item.low, 0) + 1, min(item.high + 1, length)):
                name = self.choose([f"{item} == {n}u"], self.item(held, Index(n)), name, held.dtype)
            return name
        if held.place is Place.SHARED:
            assert held.name not in self._written
            self._read.add(held.name)
        parts = [self.let(kind, f"{held.name}[{item + part * length}]") for part in range(held.parts)]
        return functools.reduce(functools.partial(self.joined, held), parts)

    def joined(self, held: Held, x: str, y: str) -> str:
        assert held.join
        return self.let(
            scalars.glsl_type(held.dtype), scalars.operation(held.join, [x, y], held.dtype, held.dtype)
        )

    def put(self, held: Held, item: Index, name: str, conditions: Sequence[str] = ()) -> None:
        if held.place is Place.SHARED:
            assert held.name not in self._read
            self._written.add(held.name)
        self.statement(f"{held.name}[{item}] = {name};", conditions)

    def store(self, root: Value, index: Index, name: str, conditions: Sequence[str]) -> None:
        """A store to memory. It waits only for neighbours with its conditions, and so keeps its order."""
        others = (
            (chunk.start.terms, chunk.conditions) for (x, _), chunk in self._stores.items() if x is root
        )
        if any(other != (index.terms, conditions) for other in others):
            self.flush()
        self._count(self.target.model.operations_per_load)
        self.write(root, index, name, conditions)

    def fill(self, held: Held, element: Callable[[Index], str]) -> None:
        for item, conditions in self.sweep(held.share.length, held.place is Place.SHARED):
            self.put(held, item, self.exact(element(held.share.place(item)), held.dtype), conditions)

    def statement(self, text: str, conditions: Sequence[str] = ()) -> None:
        self._count(1)
        self._lengthen()
        self.lines.append(f"if ({' && '.join(conditions)}) {text}" if conditions else text)

    # --- The team

    def items(self, length: int, is_shared: bool) -> list[tuple[Index, list[str]]]:
        """This invocation's items of so many, each with the conditions for it to exist."""
        found = []
        for first in range(0, length, self.plan.team if is_shared else 1):
            conditions: list[str] = []
            item = self.confine(self.thread + first, length, conditions) if is_shared else Index(first)
            found.append((item, conditions))
        return found

    def sweep(self, length: int, is_shared: bool) -> Iterator[tuple[Index, list[str]]]:
        """The same, but many items take a loop, and so nothing computed for one outlasts it."""
        team, thread = (self.plan.team, self.thread) if is_shared else (1, Index())
        if (turns := ceil_div(length, team)) <= (8 if is_shared else MAX_OWN):
            yield from self.items(length, is_shared)
            return
        with self.rounds(turns) as turn:
            conditions: list[str] = []
            yield self.confine(turn * team + thread, length, conditions), conditions
            self.flush()

    def prepare(self, reads: Iterable[Value] = (), writes: Iterable[Held] = ()) -> None:
        """A barrier, if these accesses need one."""
        sources = (self.held.get(self.plan.shares.key(root)) for root in reads)
        is_stale = any(held and held.name in self._written for held in sources)
        if is_stale or any(held.name in self._read or held.name in self._written for held in writes):
            self.meet()

    def meet(self) -> None:
        """A barrier, unless shared memory has not been used since the last."""
        if self._written or self._read:
            self.statement("barrier();")
            self._count(self.target.model.operations_per_barrier)
            self._written, self._read = set(), set()

    def note_read(self, held: Held) -> None:
        self._read.update([held.name] * (held.place is Place.SHARED))

    # --- Early loads

    def add_perch(self, perch: Perch) -> None:
        self.perches.append(perch)
        self.lines.append(perch.lines)

    def _perch_for(self, index: Index) -> Perch | None:
        return next((perch for perch in self.perches if index.variables <= perch.known), None)

    @contextlib.contextmanager
    def _at(self, perch: Perch) -> Iterator[None]:
        saved = self.lines, self._names, self._loads
        self.lines, self._names, self._loads = perch.lines, perch.names, perch.loads
        yield
        self.lines, self._names, self._loads = saved

    def _load(self, operand: Value, index: Index) -> str:
        self._count(self.target.model.operations_per_load)
        perch, key = self._perch_for(index), (operand, index)
        if perch and key not in perch.made and len(perch.made) < perch.room:
            with self._at(perch):
                perch.made[key] = super().read(operand, index)
        return perch.made[key] if perch and key in perch.made else super().read(operand, index)

    def below(self, index: Index, bound: int) -> tuple[str, str]:
        if not (perch := self._perch_for(index)):
            return super().below(index, bound)
        with self._at(perch):
            condition, inside = super().below(index, bound)
        for later in self.perches[self.perches.index(perch) :]:
            later.known.add(inside)
        return condition, inside

    # --- Effort

    def _count(self, operations: int) -> None:
        self.effort = self.effort._replace(operations=self.effort.operations + operations * self._times)

    def fresh(self, prefix: str) -> str:
        self._lengthen()
        return super().fresh(prefix)

    def _lengthen(self) -> None:
        self._statements += 1
        if self._statements > MAX_STATEMENTS:
            raise Declined("its kernel would be too long")

    def apply(self, node: Node, operands: Sequence[str]) -> str:
        assert isinstance(node.primitive, Elementwise)
        if node.primitive is select and operands[0] == "true":
            return operands[1]
        self._count(node.primitive.cost)
        return super().apply(node, operands)

    @contextlib.contextmanager
    def rounds(self, count: int, may_unroll: bool = False) -> Iterator[Index]:
        """A counted loop, and its counter."""
        name, outer = self.fresh("round"), self._times
        hint = "" if may_unroll else "[[dont_unroll]] "
        with self.loop_scope(f"{hint}for (uint {name} = 0u; {name} < {count}u; {name}++)"):
            self._times *= count
            self._iterate(self._times)
            yield variable(name, count)
            self._times = outer

    @contextlib.contextmanager
    def loop_scope(self, header: str) -> Iterator[None]:
        """lavapipe also counts the pass that leaves a loop, and in that pass one for each loop inside it."""
        before = self._loops
        self._loops += 1
        with self.scope(header):
            yield
        self._iterate(self._times * (self._loops - before))

    def _iterate(self, count: int) -> None:
        self.effort = self.effort._replace(iterations=self.effort.iterations + count)
