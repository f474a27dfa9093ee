"""`checkpoint`, which trades arithmetic for memory in reverse mode."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

from vktrace.core import tree
from vktrace.core.errors import ArgumentError, UnsupportedError
from vktrace.core.tracer import is_tracing
from vktrace.core.tracing import trace_tree
from vktrace.transforms.calls import checkpoint_p
from vktrace.transforms.subgraphs import over_shared_constants


class Policy(enum.Enum):
    """Which intermediate values a checkpoint is allowed to keep."""

    NOTHING = enum.auto()
    UNBATCHED_PRODUCTS = enum.auto()
    PRODUCTS = enum.auto()
    EVERYTHING = enum.auto()


def checkpoint(
    fun: Callable[..., Any] | None = None,
    *,
    prevent_cse: bool = True,
    policy: Policy | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[..., Any]:
    """Make `grad` keep only the arguments of `fun`, and compute its intermediate values again when needed.

    That holds whatever `prevent_cse` is. In a loop's body, it also stops the compiler from stacking values.
    Of the `checkpoint_policies`, only `everything_saveable` keeps more than the arguments.

    >>> block = vktrace.checkpoint(lambda x: jnp.sin(jnp.sin(x)))
    >>> slope = vktrace.grad(block)(1.0)
    """
    if not isinstance(policy, Policy | None):
        raise UnsupportedError(
            "checkpoint takes no policies but those in `vktrace.checkpoint_policies`.",
            "checkpoint smaller parts to keep more values.",
        )
    if fun is None:
        return functools.partial(
            checkpoint,
            prevent_cse=prevent_cse,
            policy=policy,
            static_argnums=static_argnums,
            static_argnames=static_argnames,
        )
    numbers = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)
    keywords = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)

    @functools.wraps(fun, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= number < len(args) for number in numbers):
            raise ArgumentError(f"static_argnums={static_argnums}, but there are {len(args)} arguments.")
        if not is_tracing() or policy is Policy.EVERYTHING:
            return fun(*args, **kwargs)
        static = {number % len(args): args[number] for number in numbers}
        dynamic = tuple(None if number in static else argument for number, argument in enumerate(args))
        fixed = {name: kwargs.pop(name) for name in keywords if name in kwargs}

        def with_static(*own: Any, **named: Any) -> Any:
            return fun(*(static.get(n, argument) for n, argument in enumerate(own)), **named, **fixed)

        names = tree.leaf_names(fun, dynamic, kwargs)
        traced, structure = trace_tree(with_static, dynamic, kwargs, known=True, names=names)
        (body,), consts = over_shared_constants([traced])
        operands = [*consts, *tree.flatten_tensors((dynamic, kwargs))[0]]
        return structure.unflatten(checkpoint_p.bind(operands, {"body": body}))

    return checkpointed
