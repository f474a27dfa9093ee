"""The form that all optimisers share, and the record of how one was made."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import optree

import vktrace.numpy as jnp
from vktrace import tree
from vktrace.core.errors import ArgumentError
from vktrace.core.tree import NAMESPACE

Tree = Any
F = TypeVar("F", bound=Callable[..., Any])


class GradientTransformation(NamedTuple):
    """`init(params)` gives a state, and `update(gradients, state, params)` gives `(updates, state)`.

    >>> optimizer, params = optim.adam(1e-3), {"w": jnp.ones(3)}
    >>> state = optimizer.init(params)
    >>> updates, state = optimizer.update({"w": jnp.ones(3)}, state, params)
    >>> params = optim.apply_updates(params, updates)
    """

    init: Callable[[Tree], Tree]
    update: Callable[..., tuple[Tree, Tree]]


class Recipe(NamedTuple):
    """The call that made an optimiser or a schedule, so that a checkpoint can repeat it."""

    maker: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_recipes: weakref.WeakKeyDictionary[Callable[..., Any], Recipe] = weakref.WeakKeyDictionary()


def _function_of(made: Any) -> Any:
    return made.update if isinstance(made, GradientTransformation) else made


def recorded(maker: F) -> F:
    """Make `recipe_of` know what `maker` returns."""

    @functools.wraps(maker)
    def make(*args: Any, **kwargs: Any) -> Any:
        made = maker(*args, **kwargs)
        _recipes[_function_of(made)] = Recipe(make, tuple(map(copy.copy, args)), kwargs)
        return made

    return cast(F, make)


def recipe_of(made: Any) -> Recipe | None:
    try:
        return _recipes.get(_function_of(made))
    except TypeError:  # Not everything can be weakly referred to.
        return None


class Groups(dict[str, Tree]):
    """Parameters in groups that may join training at different times. Leaves keep the groups' order."""


optree.register_pytree_node(
    Groups,
    lambda groups: (tuple(groups.values()), tuple(groups), tuple(groups)),  # type: ignore[attr-defined]
    lambda names, children: Groups(zip(names, children, strict=True)),  # type: ignore[call-overload]
    namespace=NAMESPACE,
)


def for_each_group(inner: GradientTransformation) -> GradientTransformation:
    """`inner`, with a state of its own for each of the `Groups`, if the parameters are in groups."""

    def init(params: Tree) -> Tree:
        if not isinstance(params, Groups):
            return inner.init(params)
        return Groups({name: inner.init(group) for name, group in params.items()})

    def update(gradients: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        if not isinstance(gradients, Groups):
            return inner.update(gradients, state, params)
        updates, states = Groups(), Groups()
        for name, group in gradients.items():
            updates[name], states[name] = inner.update(group, state[name], params and params[name])
        return updates, states

    return GradientTransformation(init, update)


def is_optimizer(candidate: Any) -> bool:
    # Optax's have the same form, but compute with JAX.
    if type(candidate).__module__.partition(".")[0] == "optax":
        return False
    return all(callable(getattr(candidate, name, None)) for name in GradientTransformation._fields)


@recorded
def chain(*transformations: GradientTransformation) -> GradientTransformation:
    """Pass the gradients through each transformation in turn.

    >>> optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(3e-4))
    """
    for each in transformations:
        if not is_optimizer(each):
            raise ArgumentError(f"chain takes optimisers, with `init` and `update`, but got {each!r:.60}.")

    def init(params: Tree) -> Tree:
        return tuple(each.init(params) for each in transformations)

    def update(gradients: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        states = []
        for each, own in zip(transformations, state, strict=True):
            gradients, own = each.update(gradients, own, params)
            states.append(own)
        return gradients, tuple(states)

    return GradientTransformation(init, update)


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`, leaf by leaf. Each parameter keeps its dtype."""
    return tree.map(lambda p, update: jnp.add(p, update).astype(jnp.result_type(p)), params, updates)
