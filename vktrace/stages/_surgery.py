"""Rewiring. Each function makes a new topology, so a failure leaves the old one as it was."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from vktrace.core.errors import ArgumentError, GraphError
from vktrace.stages._data import FeatureSet, Sampler
from vktrace.stages._nodes import AppliedLoss
from vktrace.stages._topology import Topology
from vktrace.stages._wiring import ROLES, Link, Node, Reference, as_reference

# A consumer's id, and the position among its inputs.
_Edge = tuple[str, int]


def _redirected(
    nodes: Iterable[Node], edges: Sequence[_Edge], change: Callable[[Reference], Sequence[Reference]]
) -> list[Node]:
    return [
        node._rewired(
            [change(each) if (node.id, n) in edges else [each] for n, each in enumerate(node.inputs)]
        )
        for node in nodes
    ]


def _edges_from(topology: Topology, link: Link) -> list[_Edge]:
    """The edges that leave a node; for a reference with selectors, those that select the same."""
    source, wanted = topology[link], as_reference(link).selectors
    return [
        (node.id, position)
        for node in topology.nodes.values()
        for position, each in enumerate(node.inputs)
        if each.id == source.id and all(w in (None, s) for w, s in zip(wanted, each.selectors, strict=True))
    ]


def _require_node(node: Node) -> None:
    if not isinstance(node, Node):
        raise ArgumentError(f"Expected the new node, but got {node!r:.60}.")


def _narrowed(inner: Reference, outer: Reference) -> Reference:
    chosen = {role: getattr(outer, role) for role in ROLES if getattr(outer, role) is not None}
    return replace(inner, **chosen)


def remove(topology: Topology, link: Link) -> Topology:
    gone = topology[link]
    others = [node for node in topology.nodes.values() if node is not gone]
    edges = _edges_from(topology, gone)
    return Topology(_redirected(others, edges, lambda each: [_narrowed(x, each) for x in gone.inputs]))


def swap(topology: Topology, link: Link, new: Node) -> Topology:
    _require_node(new)
    old = topology[link]
    if not new.inputs and not isinstance(new, FeatureSet):
        new = new._changed(inputs=old.inputs)
    nodes = _redirected(topology.nodes.values(), _edges_from(topology, old), lambda each: [each.to(new)])
    return Topology(new if node.id == old.id else node for node in nodes)


def _insert(topology: Topology, new: Node, edges: Sequence[_Edge], place: str) -> Topology:
    _require_node(new)
    references = [topology.nodes[key].inputs[position] for key, position in edges]
    if not references:
        raise GraphError(f"There is no edge {place} to put {new} on.")
    first = references[0]
    if len({(each.id, each.features) for each in references}) > 1:
        raise GraphError(
            f"The edges {place} carry different values, so {new} cannot serve them all.",
            "use `insert_node_between`, or name the features with `node.select(...)`.",
        )
    # The consumers keep their own choice of targets and tags, unless all made the same.
    shared = len({each.selectors for each in references}) == 1
    new = new._changed(inputs=(first if shared else replace(first, targets=None, tags=None), *new.inputs))

    def change(each: Reference) -> list[Reference]:
        return [new.select() if shared else new.select(None, each.targets, each.tags)]

    return Topology([*_redirected(topology.nodes.values(), edges, change), new])


def insert_between(topology: Topology, new: Node, upstream: Link, downstream: Link) -> Topology:
    consumer = topology[downstream]
    edges = [edge for edge in _edges_from(topology, upstream) if edge[0] == consumer.id]
    return _insert(topology, new, edges, f"from {topology[upstream]} to {consumer}")


def insert_before(topology: Topology, new: Node, link: Link) -> Topology:
    consumer = topology[link]
    # A loss's second input is its target, which stays as it is.
    count = 1 if isinstance(consumer, AppliedLoss) else len(consumer.inputs)
    return _insert(topology, new, [(consumer.id, n) for n in range(count)], f"into {consumer}")


def insert_after(topology: Topology, new: Node, link: Link) -> Topology:
    _require_node(new)
    source = topology[link]

    def follows(key: str, position: int) -> bool:
        consumer = topology.nodes[key]
        is_data_target = (
            isinstance(source, FeatureSet) and isinstance(consumer, AppliedLoss) and position == 1
        )
        return not isinstance(consumer, Sampler) and not is_data_target

    edges = [edge for edge in _edges_from(topology, link) if follows(*edge)]
    if not edges:
        return Topology([*topology.nodes.values(), new._changed(inputs=(as_reference(link), *new.inputs))])
    return _insert(topology, new, edges, f"out of {source}")
