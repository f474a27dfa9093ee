"""`vktrace.tree` and `vktrace.tree_util` behave as JAX's do."""

import collections
import dataclasses

import jax
import pytest

import vktrace
from vktrace import tree, tree_util

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Layer:
    weight: float
    name: str = tree.static(default="dense")


@dataclasses.dataclass
class Pair:
    first: object
    second: object

    def tree_flatten(self):
        return (self.first, self.second), None

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls(*children)


@dataclasses.dataclass
class Keyed:
    value: object

    def tree_flatten_with_keys(self):
        return [("it", self.value)], None

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls(*children)


@dataclasses.dataclass(frozen=True)
class Settings:
    power: int


for utilities in (tree_util, jax.tree_util):
    utilities.register_dataclass(Layer)
    utilities.register_pytree_node_class(Pair)
    utilities.register_pytree_with_keys_class(Keyed)
    utilities.register_static(Settings)

NEST = {
    "z": [1, None, (2, Point(3, 4))],
    "a": Pair(Layer(5), {"y": Keyed(6), "b": Settings(2)}),
    "m": collections.OrderedDict(q=7, p=8),
    "d": collections.defaultdict(list, q=9, p=10),
}


def is_point(x):
    return isinstance(x, Point)


QUESTIONS = {
    "leaves": lambda m: [m.tree.leaves(NEST), m.tree.leaves(NEST, is_point)],
    "round_trip": lambda m: m.tree.unflatten(*m.tree.flatten(NEST)[::-1]),
    "map": lambda m: m.tree.map(lambda a, b: (a, b), NEST, m.tree.map(lambda x: [x], NEST), is_leaf=is_point),
    "paths": lambda m: m.tree.map_with_path(lambda path, _: m.tree_util.keystr(path), NEST),
    "simple_paths": lambda m: [
        m.tree_util.keystr(path, simple=True, separator="/") for path, _ in m.tree.flatten_with_path(NEST)[0]
    ],
    "reduce": lambda m: [m.tree.reduce(lambda a, b: a - b, NEST), m.tree.reduce(max, [], 0)],
    "all": lambda m: [m.tree.all(NEST), m.tree.all([1, 0])],
    "broadcast": lambda m: m.tree.broadcast((1, 2), ([0, 0], {"a": 0})),
    "transpose": lambda m: m.tree.transpose(m.tree.structure([0, 0]), None, [Point(1, 2), Point(3, 4)]),
    "all_leaves": lambda m: [m.tree_util.all_leaves(items) for items in ([1, 2], [1, Layer(2)])],
    "children": lambda m: [
        (child.num_leaves, m.tree_util.treedef_is_leaf(child))
        for child in m.tree_util.treedef_children(m.tree_util.treedef_tuple(map(m.tree.structure, [NEST, 1])))
    ],
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_matches_jax(name):
    # As text, so that the order of dicts counts.
    assert repr(QUESTIONS[name](vktrace)) == repr(QUESTIONS[name](jax))


def test_a_traced_function_sees_sorted_dicts_whatever_their_order():
    first_value = vktrace.jit(lambda values: next(iter(values.values())))
    assert [int(first_value(values)) for values in ({"b": 2, "a": 1}, {"a": 1, "b": 2})] == [1, 1]


def test_registered_classes_pass_through_transformations():
    def loss(layer, function, settings):
        return function(layer.weight) ** settings.power

    scaled = tree_util.Partial(lambda scale, x, shift: scale * x + shift, 2.0, shift=1.0)
    layer, function = vktrace.jit(vktrace.grad(loss, (0, 1)))(Layer(3.0, "out"), scaled, Settings(2))
    assert (float(layer.weight), layer.name) == (28, "out")
    assert list(map(float, tree.leaves(function))) == [42, 14]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tree.map(max, [1, 2], (1, 2)), "does not fit"),
        (lambda: tree_util.register_pytree_node_class(Pair), "already registered"),
        (lambda: tree_util.register_dataclass(Layer, ["weight"], []), "must name each"),
        (lambda: tree_util.register_dataclass(Layer, ["weight"]), "needs both"),
    ],
)
def test_misuse_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
