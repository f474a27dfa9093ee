"""Finds each example's share of every array that the kernel holds.

An example must have whatever its own results read. So the search starts from a guess for the carry, and
follows the symbolic indices back. An array that is read across examples is held whole by each of them, and
computed by each. That is right for a counter or a common key, and too large where examples interact.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from vktrace.compiler.fusion.access import Read, Survey
from vktrace.compiler.index import Index, Variable, variable
from vktrace.compiler.primitives import is_formula
from vktrace.compiler.whole_loops.nest import Branches, Carry, Loop, Patch
from vktrace.compiler.whole_loops.stages import Stages, depth_of, term_of
from vktrace.core.graph import Value


class Share(NamedTuple):
    """An array of `size` elements gives each of the `examples` a `run` of them, in turn and over again."""

    size: int
    examples: int
    run: int

    @staticmethod
    def whole(size: int) -> Share:
        return Share(size, 1, size)

    @staticmethod
    def holding(index: Index, size: int, examples: int) -> Share:
        """A share in which the index stays."""
        run = dict(index.terms).get(Variable("example", examples), 0)
        share = Share(size, examples, run)
        fits = run > 0 and size % (examples * run) == 0 and share.within(index) is not None
        return share if fits else Share.whole(size)

    @property
    def length(self) -> int:
        return self.size // self.examples

    def place(self, item: Index) -> Index:
        """From an index within the share to one in the array."""
        first = variable("example", self.examples) * self.run
        return item // self.run * (self.examples * self.run) + first + item % self.run

    def within(self, index: Index) -> Index | None:
        """The way back, if the element is sure to be the example's."""
        if self.examples == 1:
            return index
        rest, period = index - variable("example", self.examples) * self.run, self.examples * self.run
        is_own = rest.low >= 0 and (rest % period).high < self.run
        return rest // period * self.run + rest % period if is_own else None


def possible_shares(value: Value, examples: int) -> list[Share]:
    """Those that divide it along its axes, with the longest runs first, and then the whole."""
    shape, size = value.type.shape, value.type.size
    tails = [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
    runs = [tail // examples for tail in tails if tail % examples == 0] + tails
    shares = (Share(size, examples, run) for run in runs if examples > 1 and size % (examples * run) == 0)
    return [*dict.fromkeys(shares), Share.whole(size)]


class Shares:
    """The share of each held root. A carry goes by its value at the start of a step."""

    def __init__(self, stages: Stages) -> None:
        self.stages, self._found = stages, dict[Value, Share]()
        self._surveyed = functools.cache(self._survey)
        carries = (carry.old for loop in stages.nest.loops for carry in loop.carries)
        for value in sorted(carries, key=lambda x: (not stages.is_read(stages.carries[x]), -x.type.size)):
            if value not in self._found:
                trials = (self._with(value, share) for share in possible_shares(value, stages.examples))
                self._found = min(trials, key=_redundancy)

    def __getitem__(self, value: Value) -> Share:
        return self._found[self.key(value)]

    def __contains__(self, value: Value) -> bool:
        return self.key(value) in self._found

    def __iter__(self) -> Iterator[Value]:
        return iter(self._found)

    def key(self, value: Value) -> Value:
        return self.stages.carries[value].old if value in self.stages.carries else value

    def sources(self, value: Value, share: Share) -> list[Value]:
        """The roots that a formula reads."""
        return [read.root for read in self._surveyed(value, share, is_made=False)]

    def needs(self, stage: Value) -> list[Value]:
        """The roots that a stage is made from."""
        return [read.root for read in self._surveyed(stage, self[stage], is_made=True)]

    def step_sources(self, loop: Loop) -> list[Value]:
        """The roots that the next carry is made from."""
        found = []
        for carry in loop.carries:
            if self.stages.is_patched(carry):
                found += [read.root for each in self.patches(carry) for read in self._patch_reads(*each)]
            else:
                found += self.sources(carry.new, self[carry.old])
        return found

    def patches(self, carry: Carry) -> list[tuple[Patch, Share]]:
        """Each has a share, or the search would have made the carry whole."""
        shares = (self._of_patch(patch, self[carry.old]) for patch in carry.patches)
        return list(zip(carry.patches, filter(None, shares), strict=True))

    def _of_patch(self, patch: Patch, share: Share) -> Share | None:
        """The share of the update that lands in this share of the carry."""
        for own in possible_shares(patch.update, share.examples):
            place, _ = Survey(self.stages).locate(patch.window, own.place(variable("item", own.length)))
            if share.within(place) is not None:
                return own
        return None

    def _patch_reads(self, patch: Patch, share: Share) -> list[Read]:
        survey, index = Survey(self.stages), share.place(variable("item", share.length))
        survey.locate(patch.window, index)
        survey.element(patch.update, index)
        survey.element(patch.allowed, index)
        return list(survey.reads)

    def _with(self, value: Value, share: Share) -> dict[Value, Share]:
        """All that follows from one more share. Two different ones of an array make the whole."""
        found, pending = dict(self._found), [(value, share)]
        while pending:
            value, share = pending.pop()
            share = share if found.get(value, share) == share else Share.whole(share.size)
            if found.get(value) != share:
                found[value] = share
                pending += [
                    (self.key(root), Share.holding(offset, root.type.size, self.stages.examples))
                    for root, offset in self._reads(value, share)
                    if root not in self.stages.operands
                ]
        return found

    def _reads(self, value: Value, share: Share) -> list[Read]:
        stages, owner = self.stages, self.stages.nest.owners.get(value)
        if owner is None:
            return self._surveyed(value, share, is_made=True)
        if isinstance(owner, Branches):
            formulas = [outputs[owner.results.index(value)] for outputs in owner.outputs]
            reads = [read for x in formulas for read in self._surveyed(x, share, is_made=False)]
            return reads + self._surveyed(owner.selector, Share.whole(1), is_made=False)
        carry = stages.carries[value]
        reads = list(self._surveyed(carry.first, share, is_made=False))
        if not stages.is_patched(carry):
            return reads + self._surveyed(carry.new, share, is_made=False)
        for patch in carry.patches:
            own = self._of_patch(patch, share)
            # An update that may land anywhere counts as a read of all places.
            reads += self._patch_reads(patch, own) if own else [Read(value, variable("item", share.size))]
        return reads

    def _survey(self, value: Value, share: Share, is_made: bool) -> list[Read]:
        survey, index = Survey(self.stages), share.place(variable("item", share.length))
        if not is_made:
            survey.element(value, index)
        elif is_formula(node := self.stages.producers[value]):
            survey.evaluate(node, index)
        else:
            for operand, place in term_of(node, index, variable("term", depth_of(node))):
                survey.element(operand, place)
        return list(survey.reads)


def _redundancy(shares: dict[Value, Share]) -> int:
    """The elements that every example would have."""
    return sum(share.size for share in shares.values() if share.examples == 1)
