"""Nodes, and the references that wire them. Both are immutable, so graphs can share them."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

from vktrace.core.errors import ArgumentError, GraphError

# One column by name, several, or None for all.
Selector: TypeAlias = str | Sequence[str] | None
# Features may also arrive as a dict, with these keys for these columns. A reference holds that as pairs.
FeatureSelector: TypeAlias = Selector | Mapping[str, str] | Sequence[tuple[str, str]]
Link: TypeAlias = "Node | Reference | str"
ROLES = ("features", "targets", "tags")


@dataclass(frozen=True)
class Reference:
    """Points at a node, by id if the graph has that id and otherwise by label, and selects its columns.

    One feature column arrives as it is. A list of them arrives side by side on the last axis, and a dict
    from keys to columns arrives as a dict. The entries of a node's dict output are selected in the same way.
    """

    label: str | None = None
    id: str | None = None
    features: FeatureSelector = None
    targets: Selector = None
    tags: Selector = None

    def __post_init__(self) -> None:
        given = [part for part in (self.label, self.id) if part is not None]
        if not given or not all(isinstance(part, str) for part in given):
            raise ArgumentError("A reference needs a label or an id, as a string.", "or use `node.select()`.")
        for role in ROLES:
            selector = getattr(self, role)
            if selector is None or isinstance(selector, str):
                continue
            selector = selector.items() if isinstance(selector, Mapping) else selector
            chosen = tuple(selector) if isinstance(selector, Iterable) else (selector,)
            names = chosen
            if role == "features" and all(isinstance(x, list | tuple) and len(x) == 2 for x in chosen):
                chosen = tuple(map(tuple, chosen))
                names = sum(chosen, ())
            if not all(isinstance(name, str) for name in names):
                raise ArgumentError(f"Columns are selected by name, but {role}={selector!r}.")
            object.__setattr__(self, role, chosen)

    @property
    def selectors(self) -> tuple[FeatureSelector, ...]:
        return self.features, self.targets, self.tags

    def to(self, node: Node) -> Reference:
        """The same selection from `node`."""
        return replace(self, label=node.label, id=node.id)


def as_reference(link: Link) -> Reference:
    if isinstance(link, Reference):
        return link
    if isinstance(link, Node):
        return link.select()
    if isinstance(link, str):
        return Reference(link)
    raise ArgumentError(f"Expected a node, a reference or a label, but got {link!r:.60}.")


def as_references(links: Link | Iterable[Link] | None) -> tuple[Reference, ...]:
    if links is None:
        return ()
    if isinstance(links, str) or not isinstance(links, Iterable):
        return (as_reference(links),)
    return tuple(map(as_reference, links))


def check_label(label: Any) -> str:
    if not isinstance(label, str) or not label:
        raise ArgumentError(f"A label must be a string that is not empty, not {label!r:.60}.")
    return label


class Node:
    """A part of a `ModelGraph`. Its `id` never changes, and its `label` is for people.

    A type of node declares its limits in the three class attributes, where None is no limit.
    """

    min_inputs: ClassVar[int] = 1
    max_inputs: ClassVar[int | None] = None
    max_consumers: ClassVar[int | None] = None

    id: str
    label: str
    inputs: tuple[Reference, ...]

    def __init__(self, label: str, inputs: Link | Iterable[Link] | None = None) -> None:
        vars(self).update(id=uuid.uuid4().hex, label=check_label(label), inputs=as_references(inputs))
        self._check_inputs(complete=False)

    def select(
        self, features: FeatureSelector = None, targets: Selector = None, tags: Selector = None
    ) -> Reference:
        """A reference to some of this node's columns. Features are a `FeatureSet`'s, or a dict's entries."""
        return Reference(self.label, self.id, features, targets, tags)

    def _check_inputs(self, complete: bool) -> None:
        """Until a node is in a graph, surgery may still add to its inputs."""
        count = len(self.inputs)
        if self.max_inputs is not None and count > self.max_inputs:
            limit = f"at most {self.max_inputs}"
        elif complete and 0 < count < self.min_inputs:
            limit = f"at least {self.min_inputs}"
        else:
            return
        hint = "join them with a ConcatNode." if self.max_inputs == 1 else None
        raise GraphError(f"{self} is given {count} inputs, but takes {limit}.", hint)

    def _changed(self, **changes: Any) -> Self:
        made = copy.copy(self)
        vars(made).update(changes)
        return made

    def _rewired(self, replacements: Sequence[Sequence[Reference]]) -> Self:
        """This node, with each input replaced by any number of others."""
        return self._changed(inputs=tuple(each for group in replacements for each in group))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(
                f"The {name} of {self} is fixed. Use the graph's `rename`, `freeze` or `replace_node`."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self.label!r}"
