"""The wiring of a model graph, in which references find their nodes. It never changes once made."""

from __future__ import annotations

import collections
import functools
import graphlib
from collections.abc import Iterable
from typing import TypeVar

from vktrace.core.errors import ArgumentError, GraphError, suggestion
from vktrace.stages._concat import STRATEGIES, ConcatNode
from vktrace.stages._data import FeatureSet, Sampler
from vktrace.stages._nodes import TOTAL, AppliedLoss, MergeNode, ModelNode
from vktrace.stages._wiring import Link, Node, Reference, as_reference

N = TypeVar("N", bound=Node)


class Topology:
    """Nodes whose limits hold. Each reference that can be resolved is pinned to its node's id."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes: dict[str, Node] = {}
        self._labelled: dict[str, str] = {}
        for node in nodes:
            if not isinstance(node, FeatureSet | ModelNode | MergeNode | AppliedLoss | Sampler):
                raise ArgumentError(f"A model graph is made of nodes, but got {node!r:.60}.")
            if node.id in self.nodes:
                raise GraphError(f"{node} is in the graph already.")
            if node.label in self._labelled:
                raise GraphError(f"Two nodes have the label {node.label!r}.")
            if isinstance(node, AppliedLoss) and node.label in (TOTAL, "epoch"):
                raise GraphError(f"A loss cannot be labelled {node.label!r}, which the history uses itself.")
            node._check_inputs(complete=True)
            self.nodes[node.id], self._labelled[node.label] = node, node.id
        self.nodes = {key: self._pinned(node) for key, node in self.nodes.items()}
        self._check_consumers()

    def find(self, link: Link) -> Node | None:
        reference = as_reference(link)
        for key in (reference.id, self._labelled.get(reference.label or "")):
            if key in self.nodes:
                return self.nodes[key]
        return self.nodes.get(link) if isinstance(link, str) else None

    def __getitem__(self, link: Link) -> Node:
        if (found := self.find(link)) is None:
            name = as_reference(link).label or str(as_reference(link).id)
            raise GraphError(f"The graph has no node {name!r}.", suggestion(name, self._labelled))
        return found

    def require(self, link: Link, kind: type[N]) -> N:
        node = self[link]
        if not isinstance(node, kind):
            raise GraphError(f"Expected a node of the type {kind.__name__}, but got {node}.")
        return node

    def of_type(self, kind: type[N]) -> list[N]:
        return [node for node in self.order if isinstance(node, kind)]

    def replaced(self, *changed: Node) -> Topology:
        return Topology({**self.nodes, **{node.id: node for node in changed}}.values())

    def with_ancestors(self, nodes: Iterable[Node]) -> list[Node]:
        wanted = {node.id for node in nodes}
        for node in reversed(self.order):
            if node.id in wanted:
                wanted.update(self[each].id for each in node.inputs)
        return [node for node in self.order if node.id in wanted]

    @functools.cached_property
    def order(self) -> tuple[Node, ...]:
        """Every node after its inputs. Labels break ties, so the order of construction does not matter."""
        nodes = sorted(self.nodes.values(), key=lambda node: node.label)
        unresolved = [(node, each) for node in nodes for each in node.inputs if self.find(each) is None]
        if unresolved:
            listing = "; ".join(f"{node} reads {each.label or each.id!r}" for node, each in unresolved)
            hint = suggestion(unresolved[0][1].label or "", self._labelled)
            raise GraphError(
                f"Some references are unresolved, as the graph has no such node: {listing}.", hint
            )
        needs = {node.label: [self[each].label for each in node.inputs] for node in nodes}
        try:
            order = tuple(self[label] for label in graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            raise GraphError(f"The graph has a cycle: {' -> '.join(error.args[1])}.") from None
        reached: set[str] = set()
        for node in order:
            if isinstance(node, FeatureSet) or not reached.isdisjoint(needs[node.label]):
                reached.add(node.label)
        if unreachable := [str(node) for node in order if node.label not in reached]:
            raise GraphError(f"These nodes are unreachable from any feature set: {', '.join(unreachable)}.")
        return order

    def _pinned(self, node: Node) -> Node:
        found = [(each, self.find(each)) for each in node.inputs]
        node = node._changed(inputs=tuple(each if to is None else each.to(to) for each, to in found))
        if isinstance(node, ConcatNode) and found and all(to is not None for _, to in found):
            strategies = {
                role: self._position(node, role, choice) if isinstance(choice, Reference) else choice
                for role, choice in node.strategies.items()
            }
            return node._changed(strategies=strategies)
        return node

    def _position(self, node: ConcatNode, role: str, choice: Reference) -> int:
        named = self.find(choice)
        positions = [n for n, each in enumerate(node.inputs) if named is not None and each.id == named.id]
        if not positions:
            raise GraphError(
                f"{node} takes its {role} from {choice.label or choice.id!r}, "
                f"which is neither one of its inputs nor one of {STRATEGIES}."
            )
        return next((n for n in positions if node.inputs[n].selectors == choice.selectors), positions[0])

    def _check_consumers(self) -> None:
        consumers = collections.defaultdict(list)
        for node in self.nodes.values():
            for key in dict.fromkeys(each.id for each in node.inputs):
                consumers[key].append(node.label)
        for key, node in self.nodes.items():
            if node.max_consumers is not None and len(consumers[key]) > node.max_consumers:
                raise GraphError(
                    f"{node} may have at most {node.max_consumers} consumers, but feeds {consumers[key]}."
                )
