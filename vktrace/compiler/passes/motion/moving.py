"""Takes out of a scan the products and sums that the next step does not wait for, and does all at once.

Those that need only the stacked inputs go before the loop. Those that only feed stacked outputs or running
totals, such as a weight's gradient, go after it, and the loop stacks their operands instead.
"""

from collections.abc import Sequence

from vktrace.compiler.passes.motion.allowance import Allowance
from vktrace.compiler.passes.motion.splitting import with_products_split
from vktrace.compiler.passes.motion.stacks import Stacks
from vktrace.compiler.passes.motion.steps import Link, Steps, ancestors
from vktrace.compiler.passes.motion.totals import Total, total_of_link
from vktrace.compiler.primitives import LEAST_INEXACT_COST, is_formula
from vktrace.core import dtypes
from vktrace.core.graph import Node, Value, uses
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops.convolution import CONVOLUTIONS
from vktrace.ops.ordering import after


def lighter_scan(loop: Node, operands: Sequence[Tensor], allowance: Allowance) -> list[Tensor] | None:
    """Binds the scan, whose body is simplified, in its parts. None if it is best left whole."""
    body = loop.params["body"]
    # A checkpoint says that memory is short.
    if loop.params["length"] < 2 or body.has_effects or uses(body, [after]):
        return None
    steps = with_products_split(loop, Steps(loop, body, allowance))
    stacks = Stacks(loop, steps, operands)
    early = _compute_early(steps, stacks)
    later = _Later(steps, stacks)
    if not (early or later.totals or later.ys):
        return None
    last = stacks.run(later.stacked, later.totals)
    for old, links in steps.totals.items():
        for total in (later.totals[link] for link in links if link in later.totals):
            wide = ew.convert(last[old], dtypes.widened(old.type.dtype))
            last[old] = ew.add(wide, total.bind(stacks.of))
        last[old] = ew.convert(last[old], old.type.dtype)
    return [*(last[old] for old in steps.carry), *map(stacks.of, steps.ys)]


def _compute_early(steps: Steps, stacks: Stacks) -> list[Node]:
    """Makes stacked inputs of the products that need no earlier step."""
    moved = []
    # What only adds to a total is better added up than stacked.
    in_totals = {link.node for links in steps.totals.values() for link in links if total_of_link(steps, link)}
    kept = [node for node in steps.body.nodes if node not in in_totals]
    terms = (
        x
        for links in steps.totals.values()
        for node, _ in links
        if node not in in_totals
        for x in node.inputs
    )
    for node in ancestors(kept, [*steps.ys, *terms, *(steps.successors[old] for old in steps.state)]):
        result = node.outputs[0]
        if result in steps.varying and result not in steps.recurrent and (worth := steps.worth(node)):
            work = ancestors(steps.body.nodes, [result], stacks.known)
            size = sum(
                steps.stored_bytes(each, stacks.known) for each in work if each.outputs[0] in steps.varying
            )
            if size <= worth and steps.allowance.take(size * steps.length):
                stacks.known[result] = stacks.of(result)
                moved.append(node)
    return moved


class _Later:
    """Chooses the totals and the stacked outputs that come after the loop, and what it stacks for them."""

    def __init__(self, steps: Steps, stacks: Stacks) -> None:
        self._steps, self._known = steps, set(stacks.known)
        self.stacked: list[Value] = []
        self.totals: dict[Link, Total] = {}
        self.ys: list[Value] = []
        # The results of products and sums that could wait, and what follows from them.
        self._late: set[Value] = set()
        for node in steps.body.nodes:
            (result, *_), follows = node.outputs, not self._late.isdisjoint(node.inputs)
            can_wait = node not in steps.urgent and result in steps.varying and result not in self._known
            if can_wait and (follows or steps.worth(node)) and steps.can_do_all_at_once(node):
                self._late.add(result)
        # What an operation that stays in the loop reads is there anyway.
        staying = (x for node in steps.body.nodes if self._stays(node) for x in node.inputs)
        self._late -= {x for node in ancestors(steps.body.nodes, staying) for x in node.outputs}

        for y, is_free in {y: not self._cheapest_sources(y) for y in steps.ys if y not in self._late}.items():
            self._add_output(y, is_free)
        found = {link: total_of_link(steps, link) for links in steps.totals.values() for link in links}
        # Products come first, since sums often find their operands stacked for them.
        for link, total in sorted(((x, y) for x, y in found.items() if y), key=lambda pair: -pair[1].worth):
            if self._provide(total.reads, total.worth):
                self.totals[link] = total
        for y in filter(self._late.__contains__, steps.ys):
            self._add_output(y, is_free=self._provide([y], y.type.nbytes))

    def _stays(self, node: Node) -> bool:
        is_link = any(node is link.node for links in self._steps.totals.values() for link in links)
        return not is_link and not self._steps.can_do_all_at_once(node)

    def _add_output(self, y: Value, is_free: bool) -> None:
        if not is_free:
            self._stack([y])
        elif y not in self.stacked:
            self.ys.append(y)

    def _stack(self, values: Sequence[Value]) -> None:
        self.stacked += values
        self._known.update(values)

    def _provide(self, wanted: Sequence[Value], worth: float) -> bool:
        """Stacks what it takes to compute `wanted` afterwards, unless that is more than it is worth."""
        steps = self._steps
        late = [node for node in steps.body.nodes if node.outputs[0] in self._late]
        work = ancestors(late, wanted, self._known)
        made = {node.outputs[0] for node in work}
        read = [x for x in (*wanted, *(x for node in work for x in node.inputs)) if x not in made]
        sources = list(dict.fromkeys(source for x in read for source in self._cheapest_sources(x)))
        stored = sum(node.outputs[0].type.nbytes for node in work if not is_formula(node))
        size = stored + sum(x.type.nbytes for x in sources)
        if size > worth + sum(map(steps.worth, work)) or not all(map(steps.can_stack, (*wanted, *sources))):
            return False
        # A product's operands may be stored once more, if they are formulas.
        copies = {*map(steps.beneath_views, read)} & steps.varying - self._known - {*sources}
        if not steps.allowance.take((size + sum(x.type.nbytes for x in copies)) * steps.length):
            return False
        self._stack(sources)
        return True

    def _cheapest_sources(self, wanted: Value) -> list[Value]:
        """The fewest bytes to stack, from which views and exact arithmetic give `wanted`."""
        steps, best = self._steps, dict[Value, list[Value]]()

        def sources(value: Value) -> list[Value]:
            return [] if value in self._known or value not in steps.varying else best.get(value, [value])

        # A convolution's operand has its channels last, as the loop's other readers want them.
        is_image = any(user and user.primitive in CONVOLUTIONS for user in steps.users[wanted])
        formulas = [node for node in steps.body.nodes if _is_exact_formula(node)]
        for node in filter(steps.can_do_all_at_once, ancestors(formulas, [wanted], self._known)):
            own = list(dict.fromkeys(source for x in node.inputs for source in sources(x)))
            extra = sum(x.type.nbytes for x in own) - node.outputs[0].type.nbytes
            if extra < 0 or (extra == 0 and not is_image and not isinstance(node.primitive, ew.Elementwise)):
                best[node.outputs[0]] = own
        return sources(wanted)


def _is_exact_formula(node: Node) -> bool:
    """Two kernels agree on it to the last digit, so it still equals its own maximum."""
    primitive = node.primitive
    return primitive.cost < LEAST_INEXACT_COST if isinstance(primitive, ew.Elementwise) else is_formula(node)
