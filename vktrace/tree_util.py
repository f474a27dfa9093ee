"""Pytrees, as in `jax.tree_util`: nests of tuples, lists, dicts and registered classes."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import optree

from vktrace.core.errors import ArgumentError
from vktrace.core.tree import NAMESPACE, flatten, with_sorted_keys

__all__ = [
    "DictKey",
    "FlattenedIndexKey",
    "GetAttrKey",
    "Partial",
    "PyTreeDef",
    "SequenceKey",
    "all_leaves",
    "keystr",
    "register_dataclass",
    "register_pytree_node",
    "register_pytree_node_class",
    "register_pytree_with_keys",
    "register_pytree_with_keys_class",
    "register_static",
    "tree_all",
    "tree_broadcast",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_with_path",
    "tree_reduce",
    "tree_structure",
    "tree_transpose",
    "tree_unflatten",
    "treedef_children",
    "treedef_is_leaf",
    "treedef_tuple",
]

PyTreeDef = optree.PyTreeSpec
_IsLeaf = Callable[[Any], bool] | None
_Class = TypeVar("_Class", bound=type)
_ABSENT: Any = object()


@dataclasses.dataclass(frozen=True)
class SequenceKey:
    """A step of a path into a list or a tuple."""

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"


@dataclasses.dataclass(frozen=True)
class DictKey:
    """A step of a path into a dict."""

    key: Hashable

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclasses.dataclass(frozen=True)
class GetAttrKey:
    """A step of a path into a named tuple or a dataclass."""

    name: str

    def __str__(self) -> str:
        return f".{self.name}"


@dataclasses.dataclass(frozen=True)
class FlattenedIndexKey:
    """A step of a path into a class that was registered without keys."""

    key: int

    def __str__(self) -> str:
        return f"[<flat index {self.key}>]"


def tree_flatten(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
    """The leaves in order, and the structure that holds them. None is an empty node; dicts are sorted."""
    leaves, structure = optree.tree_flatten(tree, is_leaf, namespace=NAMESPACE)
    return leaves, with_sorted_keys(structure)


def tree_unflatten(treedef: PyTreeDef, leaves: Iterable[Any]) -> Any:
    """Undo `tree_flatten`."""
    return treedef.unflatten(leaves)


def tree_leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    """The leaves in order."""
    return optree.tree_leaves(tree, is_leaf, namespace=NAMESPACE)


def tree_structure(tree: Any, is_leaf: _IsLeaf = None) -> PyTreeDef:
    """The tree without its leaves."""
    return tree_flatten(tree, is_leaf)[1]


def _up_to(structure: PyTreeDef, tree: Any) -> list[Any]:
    try:
        return structure.flatten_up_to(tree)
    except ValueError:
        raise ArgumentError(f"The tree {flatten(tree)[1]} does not fit the structure {structure}.") from None


def tree_map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """A tree of `f(leaf, *others)`, where the others lie in the same place of the `rest`.

    >>> vktrace.tree.map(lambda w, g: w - g, {"w": 3.0}, {"w": 1.0})
    {'w': 2.0}
    """
    leaves, structure = tree_flatten(tree, is_leaf)
    return structure.unflatten(list(map(f, leaves, *(_up_to(structure, other) for other in rest))))


def tree_reduce(
    function: Callable[[Any, Any], Any], tree: Any, initializer: Any = _ABSENT, is_leaf: _IsLeaf = None
) -> Any:
    """Fold the leaves from first to last."""
    start = () if initializer is _ABSENT else (initializer,)
    return functools.reduce(function, tree_leaves(tree, is_leaf), *start)


def tree_all(tree: Any, *, is_leaf: _IsLeaf = None) -> bool:
    """Whether every leaf is true."""
    return all(tree_leaves(tree, is_leaf))


def tree_broadcast(prefix_tree: Any, full_tree: Any, is_leaf: _IsLeaf = None) -> Any:
    """A tree like `full_tree`, in which each leaf of `prefix_tree` fills the subtree at its place."""

    def fill(leaf: Any, subtree: Any) -> Any:
        return tree_map(lambda _: leaf, subtree)

    return tree_map(fill, prefix_tree, full_tree, is_leaf=is_leaf)


def tree_transpose(
    outer_treedef: PyTreeDef, inner_treedef: PyTreeDef | None, pytree_to_transpose: Any
) -> Any:
    """Turn an outer tree of inner trees inside out. None takes the inner structure from the first of them."""
    subtrees = _up_to(outer_treedef, pytree_to_transpose)
    inner = tree_structure(subtrees[0]) if inner_treedef is None else inner_treedef
    rows = [_up_to(inner, subtree) for subtree in subtrees]
    return inner.unflatten(outer_treedef.unflatten(row[n] for row in rows) for n in range(inner.num_leaves))


def all_leaves(iterable: Iterable[Any], is_leaf: _IsLeaf = None) -> bool:
    """Whether every item is a leaf."""
    return optree.all_leaves(iterable, is_leaf, namespace=NAMESPACE)


def treedef_children(treedef: PyTreeDef) -> list[PyTreeDef]:
    """The structures one level down."""
    return treedef.children()


def treedef_is_leaf(treedef: PyTreeDef) -> bool:
    """Whether the structure has no children."""
    return treedef.num_nodes == 1


def treedef_tuple(treedefs: Iterable[PyTreeDef]) -> PyTreeDef:
    """The structure of a tuple of such trees."""
    return optree.treespec_tuple(treedefs, namespace=NAMESPACE)


class _GivenKey(optree.PyTreeEntry):
    """A step whose key the class's own `flatten_with_keys` chose."""


def _step(entry: optree.PyTreeEntry) -> Any:
    if isinstance(entry, _GivenKey):
        return entry.entry
    if isinstance(entry, optree.NamedTupleEntry | optree.StructSequenceEntry):
        return GetAttrKey(entry.field)
    if entry.kind != optree.PyTreeKind.CUSTOM:
        return DictKey(entry.entry) if isinstance(entry, optree.MappingEntry) else SequenceKey(entry.entry)
    return GetAttrKey(entry.entry) if isinstance(entry.entry, str) else FlattenedIndexKey(entry.entry)


def tree_flatten_with_path(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[tuple[Any, Any]], PyTreeDef]:
    """`tree_flatten`, with `(path, leaf)` for each leaf. A path is a tuple of keys such as `DictKey`."""
    leaves, structure = tree_flatten(tree, is_leaf)
    paths = [tuple(map(_step, accessor)) for accessor in structure.accessors()]
    return list(zip(paths, leaves, strict=True)), structure


def tree_leaves_with_path(tree: Any, is_leaf: _IsLeaf = None) -> list[tuple[Any, Any]]:
    """`(path, leaf)` for each leaf."""
    return tree_flatten_with_path(tree, is_leaf)[0]


def tree_map_with_path(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """`tree_map`, in which `f` gets each leaf's path first."""
    paths = (path for path, _ in tree_leaves_with_path(tree, is_leaf))
    return tree_map(lambda *leaves: f(next(paths), *leaves), tree, *rest, is_leaf=is_leaf)


def keystr(keys: Sequence[Any], *, simple: bool = False, separator: str = "") -> str:
    """A path as text, such as `['layers'][0].weight`. `simple` leaves the punctuation out."""

    def text(key: Any) -> str:
        is_ours = isinstance(key, SequenceKey | DictKey | GetAttrKey | FlattenedIndexKey)
        return str(next(iter(vars(key).values())) if simple and is_ours else key)

    return separator.join(map(text, keys))


def _register(
    nodetype: type, take_apart: Callable[..., Any], rebuild: Callable[..., Any], **options: Any
) -> None:
    try:
        optree.register_pytree_node(nodetype, take_apart, rebuild, namespace=NAMESPACE, **options)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{nodetype!r} cannot be registered as a pytree node: {error}") from None


def register_pytree_node(
    nodetype: type,
    flatten_func: Callable[[Any], tuple[Iterable[Any], Hashable]],
    unflatten_func: Callable[[Any, Any], Any],
    flatten_with_keys_func: Callable[[Any], tuple[Iterable[tuple[Any, Any]], Hashable]] | None = None,
) -> None:
    """Make a class a node: `flatten_func(x)` gives `(children, static)`, `unflatten_func` gets the reverse.

    The static part must be hashable, and `jit` traces again when it changes.
    """
    if flatten_with_keys_func is None:
        _register(nodetype, flatten_func, unflatten_func)
    else:
        register_pytree_with_keys(nodetype, flatten_with_keys_func, unflatten_func)


def register_pytree_with_keys(
    nodetype: type,
    flatten_with_keys: Callable[[Any], tuple[Iterable[tuple[Any, Any]], Hashable]],
    unflatten_func: Callable[[Any, Any], Any],
    flatten_func: Callable[[Any], Any] | None = None,
) -> None:
    """`register_pytree_node`, with `(key, child)` for each child. `flatten_func` is never needed."""

    def take_apart(node: Any) -> tuple[Any, ...]:
        keyed, static = flatten_with_keys(node)
        pairs = list(keyed)
        return [child for _, child in pairs], static, [key for key, _ in pairs]

    _register(nodetype, take_apart, unflatten_func, path_entry_type=_GivenKey)


def register_pytree_node_class(cls: _Class) -> _Class:
    """A decorator for a class with a method `tree_flatten` and a class method `tree_unflatten`."""
    register_pytree_node(cls, cls.tree_flatten, cls.tree_unflatten)  # type: ignore[attr-defined]
    return cls


def register_pytree_with_keys_class(cls: _Class) -> _Class:
    """A decorator for a class with a method `tree_flatten_with_keys` and a class method `tree_unflatten`."""
    register_pytree_with_keys(cls, cls.tree_flatten_with_keys, cls.tree_unflatten)  # type: ignore[attr-defined]
    return cls


def register_static(cls: _Class) -> _Class:
    """Make a hashable class a node with no leaves, so that its instances pass through `jit` as they are."""
    register_pytree_node(cls, lambda node: ((), node), lambda node, _: node)
    return cls


def register_dataclass(
    nodetype: _Class,
    data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None,
    drop_fields: Sequence[str] = (),
) -> _Class:
    """Make a dataclass a node, with `data_fields` as children and `meta_fields` static.

    By default, the static fields are those with `metadata={"static": True}`.

    >>> import dataclasses
    >>> @vktrace.tree_util.register_dataclass
    ... @dataclasses.dataclass
    ... class Particle:
    ...     position: vktrace.Array
    """
    is_dataclass = dataclasses.is_dataclass(nodetype)
    declared = dataclasses.fields(nodetype) if is_dataclass else ()
    fields = {field.name: field for field in declared if field.init and field.name not in drop_fields}
    if data_fields is None and meta_fields is None and is_dataclass:
        meta_fields = [name for name, field in fields.items() if field.metadata.get("static")]
        data_fields = [name for name in fields if name not in meta_fields]
    if data_fields is None or meta_fields is None:
        raise ArgumentError(
            "register_dataclass needs both data_fields and meta_fields, or a dataclass and neither."
        )
    data, meta = tuple(data_fields), tuple(meta_fields)
    if is_dataclass and sorted(data + meta) != sorted(fields):
        raise ArgumentError(
            f"data_fields and meta_fields must name each of {list(fields)} once, not {data + meta}."
        )
    _register(
        nodetype,
        lambda node: (
            [getattr(node, name) for name in data],
            tuple(getattr(node, name) for name in meta),
            data,
        ),
        lambda static, children: nodetype(**dict(zip(data + meta, (*children, *static), strict=True))),
    )
    return nodetype


class Partial(functools.partial):
    """`functools.partial` as a pytree, so that a function and its arrays can be an argument of `jit`."""

    def __new__(cls, func: Callable[..., Any], /, *args: Any, **keywords: Any) -> "Partial":
        # The base class would merge a partial function's arguments, which need not be arrays, with these.
        return super().__new__(
            cls, func.__call__ if isinstance(func, functools.partial) else func, *args, **keywords
        )


register_pytree_node(
    Partial,
    lambda partial: ((partial.args, partial.keywords), partial.func),
    lambda function, children: Partial(function, *children[0], **children[1]),
)
