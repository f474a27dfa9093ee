"""The order in which a kernel runs the stages, inner loops and branches that a result needs."""

import functools
from collections.abc import Collection, Iterable

from vktrace.compiler.whole_loops.nest import Branches, Control, Loop
from vktrace.compiler.whole_loops.shares import Share, Shares
from vktrace.core.graph import Value

Task = Value | Loop | Branches


class Order:
    def __init__(self, shares: Shares) -> None:
        self._shares, self._stages, self._nest = shares, shares.stages, shares.stages.nest
        self._numbers = {self._task(value): number for number, value in enumerate(self._nest.changing)}
        self._needs = functools.cache(self._find_needs)

    def tasks(self, roots: Iterable[Value]) -> list[Task]:
        """What makes these roots. A step has its operands and its own carry already."""
        operands, carries = self._stages.operands, self._stages.carries
        return [
            self._task(x) for x in roots if x not in operands and not (x in carries and x is carries[x].old)
        ]

    def before(self, roots: Iterable[Value], where: Control, done: Collection[Task]) -> list[Task]:
        """What the roots need that belongs here or further out, even if only an inner loop reads it."""
        pending, found = self.tasks(roots), set[Task]()
        while pending:
            if (task := pending.pop()) not in found and task not in done:
                found.add(task)
                pending += self._needs(task)
        # Stages of one level share a barrier.
        levels: dict[Task, int] = {}
        for task in sorted((x for x in found if self._home(x) in where.chain), key=self._numbers.__getitem__):
            earlier = self._needs(task) if isinstance(task, Value) else levels
            levels[task] = 1 + max((levels.get(other, 0) for other in earlier), default=0)
        return sorted(levels, key=levels.__getitem__)

    def _task(self, root: Value) -> Task:
        return self._nest.owners.get(root, root)

    def _home(self, task: Task) -> Control | None:
        return self._nest.home(task) if isinstance(task, Value) else task.parent

    def _find_needs(self, task: Task) -> list[Task]:
        """A branch's own stages are left until it is taken."""
        shares = self._shares
        if isinstance(task, Loop):
            firsts = (root for x in task.carries for root in shares.sources(x.first, shares[x.old]))
            return self.tasks([*firsts, *shares.step_sources(task)])
        if isinstance(task, Branches):
            return self.tasks(shares.sources(task.selector, Share.whole(1)))
        return self.tasks(shares.needs(task))
