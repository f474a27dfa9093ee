"""Whether a node *may* join a group, and in what role. `score.py` says whether it *should*.

It may if it reads the group's values only at the element, or the row, that an invocation has in hand.
Each function returns the new member, or else the reason why there is none.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vktrace.compiler.fusion.access import Access, element
from vktrace.compiler.fusion.groups import MAX_BUFFERS, MAX_NODES, Group, Member, Role, first_role
from vktrace.compiler.index import Index, Stripe, undo_permutation
from vktrace.compiler.template import Epilogues
from vktrace.core.graph import Node

_OTHER_ELEMENTS = "it reads results that another invocation computes"
_OTHER_SIZE = "it has another number of elements"


class _Inside(NamedTuple):
    """A read of one of the group's own values."""

    maker: Member
    offset: Index


def membership(group: Group, node: Node, access: Access) -> Member | str:
    inside = [_Inside(group.makers[root], offset) for root, offset in access.reads if root in group.makers]
    if group.points:
        return _OTHER_ELEMENTS
    if group.nodes + access.nodes > MAX_NODES or len(group.buffers | access.sources) >= MAX_BUFFERS:
        return "that kernel is full"
    if any(read.maker.role is Role.WINDOW for read in inside):
        return "it reads an array that the kernel updates in part"
    if group.anchor:
        return _as_epilogue(group, group.anchor, node, access, inside)
    if group.columns and first_role(node) is Role.ELEMENT and access.size == group.size // group.columns:
        return _for_each_row(node, access, inside)
    return _for_each_element(group, node, access, inside)


def _for_each_row(node: Node, access: Access, inside: Sequence[_Inside]) -> Member | str:
    row = element(access.size)
    if any(read.maker.role is Role.ELEMENT or read.offset != row for read in inside):
        return _OTHER_ELEMENTS
    return Member(node, Role.ROW, row)


def _for_each_element(group: Group, node: Node, access: Access, inside: Sequence[_Inside]) -> Member | str:
    role, own = first_role(node), element(access.size)
    if access.size != group.size:
        return _OTHER_SIZE
    if group.is_strided:
        return "that kernel folds across memory, and stores only its totals"
    if role is Role.FOLD and group.columns not in (None, node.inputs[0].type.shape[1]):
        return "its rows have another length"
    for maker, offset in inside:
        in_hand = own // group.columns if group.columns and maker.role is not Role.ELEMENT else own
        if offset != in_hand:
            return _OTHER_ELEMENTS
    return Member(node, role, own)


def _as_epilogue(
    group: Group, anchor: Node, node: Node, access: Access, inside: Sequence[_Inside]
) -> Member | str:
    template, role = group.template, first_role(node)
    if template is None or template.epilogues is Epilogues.NONE:
        return "that kernel takes no epilogue"
    if role is Role.FOLD:
        return "an epilogue cannot reduce"
    if any(root in anchor.outputs[template.results_in_hand :] for root, _ in access.reads):
        return "an epilogue has only the first result in hand"
    if template.epilogues is Epilogues.VIEWS and not _only_moves(node, access, anchor):
        return "that kernel computes nothing as it stores"
    is_stripe = role is Role.WINDOW and access.size < group.size
    member = (_as_stripe if is_stripe else _reordered)(group, node, access, inside)
    if isinstance(member, Member) and template.why_not_epilogue:
        return template.why_not_epilogue(anchor, member) or member
    return member


def _only_moves(node: Node, access: Access, anchor: Node) -> bool:
    same_dtype = node.outputs[0].type.dtype == anchor.outputs[0].type.dtype
    return first_role(node) is Role.ELEMENT and access.nodes == 1 and same_dtype


def _as_stripe(group: Group, node: Node, access: Access, inside: Sequence[_Inside]) -> Member | str:
    """Keys and values go into their caches from the product that makes them with the queries."""
    (maker, offset), *others = inside
    own = element(access.size)
    stripe = Stripe.of(offset, own, group.size) if maker.position == element(group.size) else None
    # A single column has one index for a whole row, and code is shared by index.
    if others or stripe is None or stripe.width == 1:
        return "the part that it stores is not a stripe of columns"
    return Member(node, Role.WINDOW, own, stripe)


def _reordered(group: Group, node: Node, access: Access, inside: Sequence[_Inside]) -> Member | str:
    """An anchor's results can be stored in any order, so its epilogue may see them transposed."""
    if access.size != group.size:
        return _OTHER_SIZE
    position = undo_permutation(inside[0].offset, element(access.size), inside[0].maker.position)
    if position is None or any(
        offset.substitute({"element": position}) != maker.position for maker, offset in inside
    ):
        return _OTHER_ELEMENTS
    return Member(node, first_role(node), position)
