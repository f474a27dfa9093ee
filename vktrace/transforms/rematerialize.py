"""`checkpoint`, which trades arithmetic for memory in reverse mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from vktrace.core import tree
from vktrace.core.errors import ArgumentError, UnsupportedError
from vktrace.core.tracer import is_tracing
from vktrace.transforms.calls import checkpoint_p
from vktrace.transforms.subgraphs import over_shared_constants


def checkpoint(
    fun: Callable[..., Any] | None = None,
    *,
    prevent_cse: bool = True,
    policy: None = None,
    static_argnums: int | Sequence[int] = (),
) -> Callable[..., Any]:
    """Make `grad` keep only the arguments of `fun`, and compute its intermediate values again when needed.

    Without `prevent_cse`, it is up to the compiler whether to keep them. A loop's body is always run again.

    >>> block = vktrace.checkpoint(lambda x: jnp.sin(jnp.sin(x)))
    >>> slope = vktrace.grad(block)(1.0)
    """
    if policy is not None:
        raise UnsupportedError("checkpoint has no policies.", "checkpoint smaller parts to keep more values.")
    if fun is None:
        return functools.partial(checkpoint, prevent_cse=prevent_cse, static_argnums=static_argnums)
    numbers = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)

    @functools.wraps(fun, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= number < len(args) for number in numbers):
            raise ArgumentError(f"static_argnums={static_argnums}, but there are {len(args)} arguments.")
        if not (is_tracing() and prevent_cse):
            return fun(*args, **kwargs)
        static = {number % len(args): args[number] for number in numbers}
        dynamic = tuple(None if number in static else argument for number, argument in enumerate(args))

        def with_static(*own: Any, **keywords: Any) -> Any:
            return fun(*(static.get(number, argument) for number, argument in enumerate(own)), **keywords)

        names = tree.leaf_names(fun, dynamic, kwargs)
        traced, structure = tree.trace_tree(with_static, dynamic, kwargs, known=True, names=names)
        (body,), consts = over_shared_constants([traced])
        operands = [*consts, *tree.flatten_tensors((dynamic, kwargs))[0]]
        return structure.unflatten(checkpoint_p.bind(operands, {"body": body}))

    return checkpointed
