"""A *group* is the roots that one kernel computes. Each *member* has a role in it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from vktrace.compiler.index import Index, Stripe
from vktrace.compiler.primitives import is_formula
from vktrace.compiler.template import Template
from vktrace.core.graph import Node, Value
from vktrace.ops.indexing import update_slice
from vktrace.ops.reductions import Reduction

# Bounds on a kernel.
MAX_NODES = 320
MAX_BUFFERS = 32


class Role(enum.Enum):
    ELEMENT = "one value for each element of the group"
    WINDOW = "like ELEMENT, but written into a part of a larger array"
    ROW = "one value for each row"
    FOLD = "a reduction of each row"
    ANCHOR = "the operation that the group's template is for"


def first_role(node: Node) -> Role:
    """The role that a node has in a group of its own."""
    if is_formula(node):
        return Role.ELEMENT
    if node.primitive is update_slice:
        return Role.WINDOW
    return Role.FOLD if isinstance(node.primitive, Reduction) else Role.ANCHOR


class Member(NamedTuple):
    node: Node
    role: Role
    # The member's own flat index in terms of the group's, which is the variable `element`.
    position: Index
    # Set if it covers only some of the group's elements, and then it stands in for `position`.
    stripe: Stripe | None = None


@dataclass(eq=False)
class Group:
    size: int
    # It exceeds that of every group that this one depends on, so groups of one level can run side by side.
    level: int
    # The anchor's, if it has one.
    template: Template | None = None
    members: list[Member] = field(default_factory=list)
    # The member that makes each value.
    makers: dict[Value, Member] = field(default_factory=dict)
    # For a group with reductions: the length of a row, and whether neighbours in memory differ in their row.
    columns: int | None = None
    is_strided: bool = False
    # For a map whose invocations own short axes, how many there are; see bundles.py.
    points: int | None = None
    nodes: int = 0
    # How many additions each member's arithmetic is worth.
    costs: dict[Node, int] = field(default_factory=dict)
    buffers: set[Value] = field(default_factory=set)
    has_dependants: bool = False
    # A small group that this one's kernel computes first; see leads.py.
    lead: Group | None = None
    # Groups that fold to single numbers, which a map or a reduction computes first, and the results of those
    # that it stores for other kernels.
    totals: list[Group] = field(default_factory=list)
    publishes: list[Value] = field(default_factory=list)
    # Results that are written over an input which the kernel also reads; see donation.py.
    replaces: dict[Value, Value] = field(default_factory=dict)

    @property
    def leads(self) -> list[Group]:
        return [self.lead] if self.lead else self.totals

    @property
    def writes_whole_arrays(self) -> bool:
        return all(member.role is not Role.WINDOW for member in self.members)

    @property
    def anchor(self) -> Node | None:
        return self.members[0].node if self.members[0].role is Role.ANCHOR else None

    @property
    def head(self) -> Node:
        """The node whose primitive decides the template: the anchor, else a reduction, else any."""
        return next((member for member in self.members if member.role is Role.FOLD), self.members[0]).node
