"""Writes the move from one step's carry to the next, and the stores of the last."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from vktrace.compiler.index import Index
from vktrace.compiler.whole_loops.code import Code
from vktrace.compiler.whole_loops.nest import Carry, Patch
from vktrace.compiler.whole_loops.plans import Place
from vktrace.compiler.whole_loops.shares import Share
from vktrace.core.graph import Value
from vktrace.ops.indexing import dynamic_slice


class _Store(NamedTuple):
    root: Value
    offset: Index
    name: str
    conditions: list[str]


def advance(code: Code, carries: Sequence[Carry]) -> None:
    """All of the new carry is computed before any of it is stored. A later patch waits for an earlier."""
    rounds = [_patches(code, x) if code.plan.stages.is_patched(x) else [_renewal(code, x)] for x in carries]
    for together in itertools.zip_longest(*rounds, fillvalue=[]):
        stores = list(itertools.chain(*together))
        code.prepare(writes=[code.hold(store.root) for store in stores])
        for root, index, name, conditions in stores:
            held = code.hold(root)
            item = code.own(held.share, index)
            if held.place is Place.MEMORY:
                code.store(root, index, name, conditions)
            else:
                code.put(held, item, name, conditions)
        code.flush()


def store_last(code: Code, carry: Carry) -> None:
    held = code.hold(carry.old)
    once = _once(code, held.share, held.place is Place.SHARED)
    for item, conditions in code.sweep(held.share.length, held.place is Place.SHARED):
        code.store(carry.last, held.share.place(item), code.item(held, item), [*conditions, *once])
    code.flush()


def _once(code: Code, share: Share, is_shared: bool) -> list[str]:
    """The conditions that pick one of the invocations which have the same element."""
    in_team = ["thread == 0u"] if code.plan.team > 1 and not is_shared else []
    return [*in_team, "example == 0u"] if share.examples < code.plan.stages.examples else in_team


def _renewal(code: Code, carry: Carry) -> list[_Store]:
    held, stores = code.hold(carry.old), []
    for item, conditions in code.items(held.share.length, held.place is Place.SHARED):
        index = held.share.place(item)
        stores.append(
            _Store(carry.old, index, code.exact(code.element(carry.new, index), held.dtype), conditions)
        )
    return stores


def _patches(code: Code, carry: Carry) -> list[list[_Store]]:
    return [_patch(code, carry, patch, share) for patch, share in code.plan.shares.patches(carry)]


def _patch(code: Code, carry: Carry, patch: Patch, share: Share) -> list[_Store]:
    held, stores = code.hold(carry.old), []
    # Stores to memory from different invocations have no order, so there each place must keep to one.
    is_ordered = _is_entry(carry) if held.place is Place.MEMORY else held.place is Place.SHARED
    is_shared = code.plan.team > 1 and patch.is_distinct and is_ordered
    once = {
        Place.MEMORY: _once(code, share, is_shared),
        Place.SHARED: [] if is_shared else ["thread == 0u"],
        Place.REGISTERS: [],
    }[held.place]
    for item, conditions in code.items(share.length, is_shared):
        index = share.place(item)
        allowed, place = code.element(patch.allowed, index), code.locate(patch.window, index)[0]
        name = code.exact(code.element(patch.update, index), held.dtype)
        stores.append(_Store(carry.old, place, name, [*conditions, *once, *[allowed] * (allowed != "true")]))
    return stores


def _is_entry(carry: Carry) -> bool:
    """Whether each step replaces one whole entry, so that an invocation always has the same part of one."""
    window, *others = (patch.window for patch in carry.patches)
    lengths = zip(window.outputs[0].type.shape, window.inputs[0].type.shape, strict=False)
    return not others and (
        window.primitive is not dynamic_slice or all(n in (1, whole) for n, whole in lengths)
    )
