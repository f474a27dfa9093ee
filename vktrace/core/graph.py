"""The one intermediate representation: a DAG of typed values and operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from vktrace.core import drawing
from vktrace.core.errors import ArgumentError, GraphError, ShapeError, suggestion
from vktrace.core.source import SourceLine, attributed_to
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.types import ArrayType

if TYPE_CHECKING:
    from vktrace.core.primitive import Primitive

T = TypeVar("T")


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An edge of the graph. Values are equal only to themselves."""

    type: ArrayType
    name: str

    def __str__(self) -> str:
        return f"{self.name}: {self.type}"


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One use of a primitive. Attributes in `params` are hashable, and may hold subgraphs."""

    primitive: Primitive
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    params: Mapping[str, Any]
    source: SourceLine | None = None

    def apply(self, operands: Sequence[Any]) -> list[Tensor]:
        """Bind this node's operation to new operands."""
        return self.primitive.bind(operands, self.params)

    @property
    def has_effects(self) -> bool:
        return has_effects(self.primitive, self.params)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A closed function: its nodes are in dependency order, and read nothing but its inputs."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @property
    def input_types(self) -> tuple[ArrayType, ...]:
        """The shape and dtype of each argument."""
        return tuple(value.type for value in self.inputs)

    @property
    def output_types(self) -> tuple[ArrayType, ...]:
        """The shape and dtype of each result."""
        return tuple(value.type for value in self.outputs)

    @functools.cached_property
    def has_effects(self) -> bool:
        return any(node.has_effects for node in self.nodes)

    @functools.cached_property
    def _primitives(self) -> frozenset[Primitive]:
        inner = (graph._primitives for node in self.nodes for graph in subgraphs(node.params))
        return frozenset(node.primitive for node in self.nodes).union(*inner)

    @functools.cached_property
    def _dtypes(self) -> frozenset[Any]:
        own = (
            x.type.dtype for values in (self.inputs, *(node.outputs for node in self.nodes)) for x in values
        )
        return frozenset(own).union(
            *(graph._dtypes for node in self.nodes for graph in subgraphs(node.params))
        )

    def interpret(self, arguments: Sequence[T], visit: Callable[[Node, list[T]], Sequence[T]]) -> list[T]:
        """Pass anything along the edges: `visit` maps a node and its operands to its results.

        What `visit` binds is attributed to the node's own line. Results are dropped after their last use.
        """
        known = dict(zip(self.inputs, arguments, strict=True))
        for node, finished in zip(self.nodes, self._finished_after, strict=True):
            with attributed_to(node.source):
                known.update(zip(node.outputs, visit(node, [known[x] for x in node.inputs]), strict=True))
            for value in finished:
                del known[value]
        return [known[value] for value in self.outputs]

    @functools.cached_property
    def _finished_after(self) -> list[set[Value]]:
        live, finished = set(self.outputs), []
        for node in reversed(self.nodes):
            finished.append({*node.inputs, *node.outputs} - live)
            live.update(node.inputs)
        return finished[::-1]

    def apply(self, operands: Sequence[Any]) -> list[Tensor]:
        """Bind every node: a trace in progress records them, and otherwise they run eagerly."""
        return self.interpret(operands, Node.apply)

    def __call__(self, *arguments: Any) -> Any:
        """Run on one array for each input. Several outputs come back as a tuple."""
        if len(arguments) != len(self.inputs):
            expected = ", ".join(map(str, self.inputs))
            raise ArgumentError(f"The graph takes ({expected}), but got {len(arguments)} arguments.")
        for value, argument in zip(self.inputs, arguments, strict=True):
            if not type_of(argument).matches(value.type):
                raise ShapeError(f"The graph's input is {value}, but got {type_of(argument)}.")
        results = self.apply(arguments)
        return results[0] if len(results) == 1 else tuple(results)

    def cut(self, outputs: str | Sequence[str], inputs: str | Sequence[str] | None = None) -> Graph:
        """The part of the graph that computes the values named in `outputs`, as `print(graph)` shows them.

        It takes the same arguments as before, unless `inputs` names the values to start from.

        >>> graph = vktrace.make_graph(lambda x: jnp.exp(jnp.sin(x)))(1.0)
        >>> first_half, second_half = graph.cut("sin_0"), graph.cut("exp_1", inputs="sin_0")
        """
        results = self._named(outputs)
        starts = self.inputs if inputs is None else self._named(inputs)
        given = set(starts)
        if not results or len(given) < len(starts):
            raise GraphError("A cut needs at least one output, and can take each input only once.")
        needed, kept = set(results) - given, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(set(node.inputs) - given)
                # A node with several results must not define one that has become an input.
                made = tuple(replace(value) if value in given else value for value in node.outputs)
                kept.append(replace(node, outputs=made))
        if missing := [value.name for value in self.inputs if value in needed]:
            raise GraphError(f"The chosen outputs also depend on {missing}.", "add that to `inputs`.")
        return Graph(starts, tuple(reversed(kept)), results)

    def _named(self, names: str | Sequence[str]) -> tuple[Value, ...]:
        values = [*self.inputs, *(value for node in self.nodes for value in node.outputs)]
        found = []
        for name in [names] if isinstance(names, str) else names:
            matches = [value for value in values if value.name == name]
            if not matches:
                hint = suggestion(name, (value.name for value in values)) or "`print(graph)` shows the names."
                raise GraphError(f"The graph has no value named {name!r}.", hint)
            if len(matches) > 1:
                raise GraphError(f"The graph has {len(matches)} values named {name!r}.")
            found += matches
        return tuple(found)

    def __repr__(self) -> str:
        return drawing.to_text(self)

    def to_mermaid(self) -> str:
        """A drawing with a box for each operation, as Mermaid text."""
        return drawing.to_mermaid(self)

    def to_dot(self) -> str:
        """The same drawing as `to_mermaid`, for Graphviz."""
        return drawing.to_dot(self)

    def _repr_markdown_(self) -> str:
        return f"```mermaid\n{self.to_mermaid()}\n```"


def holds_graph(param: Any) -> bool:
    """Whether a node's attribute is a graph, or a tuple of them."""
    return any(map(holds_graph, param)) if type(param) is tuple else isinstance(param, Graph)


def subgraphs(params: Mapping[str, Any]) -> Iterator[Graph]:
    for param in params.values():
        for item in param if isinstance(param, tuple) else (param,):
            if isinstance(item, Graph):
                yield item


def has_effects(primitive: Primitive, params: Mapping[str, Any]) -> bool:
    return primitive.has_effect or any(graph.has_effects for graph in subgraphs(params))


def uses(graph: Graph, primitives: Collection[Primitive]) -> bool:
    """Whether any of the primitives is in the graph, or in a graph inside it."""
    return not graph._primitives.isdisjoint(primitives)


def has_dtypes(graph: Graph, dtypes: Collection[Any]) -> bool:
    """Whether a value has any of the dtypes, in the graph or in a graph inside it."""
    return not graph._dtypes.isdisjoint(dtypes)


def with_subgraphs(params: Mapping[str, Any], rewrite: Callable[[Graph], Graph]) -> dict[str, Any]:
    """A node's attributes, with each graph among them rewritten."""

    def rewritten(param: Any) -> Any:
        if not holds_graph(param):
            return param
        return rewrite(param) if isinstance(param, Graph) else tuple(map(rewritten, param))

    return {name: rewritten(param) for name, param in params.items()}


def remove_dead_nodes(graph: Graph) -> Graph:
    """Drop the nodes that no output or effect depends on.

    Inputs stay even when unused, because callers bind them by position.
    """
    needed = set(graph.outputs)
    kept = []
    # Nodes are in dependency order, so one backward sweep is enough.
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or node.has_effects:
            needed.update(node.inputs)
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))


def without_effects(graph: Graph) -> Graph:
    """The same results with nothing reported, as for a loop's body when it runs again on the way back."""

    def quiet(param: Any) -> Any:
        if isinstance(param, Graph):
            return without_effects(param)
        return tuple(map(quiet, param)) if type(param) is tuple else param

    if not graph.has_effects:
        return graph
    nodes = (
        replace(node, params={name: quiet(param) for name, param in node.params.items()})
        for node in graph.nodes
        if node.outputs or not node.primitive.has_effect
    )
    return replace(graph, nodes=tuple(nodes))
