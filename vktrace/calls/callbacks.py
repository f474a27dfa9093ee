"""`pure_callback`, which uses a Python function of NumPy arrays inside a traced one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace.calls.array import DeviceArray, from_host, keys_on_host
from vktrace.core import tree
from vktrace.core.errors import ArgumentError, DTypeError
from vktrace.core.key_dtype import KEY, records_of
from vktrace.core.source import attributed_to, user_line
from vktrace.core.tensor import declared_type
from vktrace.core.tracer import is_tracing
from vktrace.core.types import ArrayType
from vktrace.ops.keys import keys_to_words
from vktrace.transforms.host_calls import VMAP_METHODS, HostFunction, call_host


def pure_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    sharding: None = None,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """`callback(*args, **kwargs)`, computed in Python from NumPy arrays while the traced function runs.

    `result_shape_dtypes` is a pytree like the result, of anything with a shape and a dtype. The call is
    dropped if nothing uses its result. Give it a derivative with `custom_jvp` or `custom_vjp`.
    Under `vmap`, the `vmap_method` "sequential" makes a call for each example. "expand_dims" and
    "broadcast_all" make one call, where shared arguments get a leading axis of length 1 or of the batch's.

    >>> invert = vktrace.jit(lambda x: vktrace.pure_callback(np.linalg.inv, x, x))
    >>> invert(2 * jnp.eye(2))[0, 0]
    Array(0.5, dtype=float32)
    """
    if not callable(callback):
        raise ArgumentError(f"pure_callback needs a function, not {type(callback).__name__}.")
    if sharding is not None:
        raise ArgumentError("vktrace has no shardings, so pure_callback takes none.")
    if vmap_method is not None and vmap_method not in VMAP_METHODS:
        raise ArgumentError(f"vmap_method is None or one of {VMAP_METHODS}, not {vmap_method!r}.")
    declared, result_structure = tree.flatten(result_shape_dtypes)
    types = list(map(_result_type, declared))
    leaves, structure = tree.flatten_tensors((args, kwargs))
    are_keys = [x.dtype is KEY for x in leaves]
    name, source = getattr(callback, "__name__", type(callback).__name__), user_line()

    def flat(*values: np.ndarray) -> list[Any]:
        filled: Any = structure.unflatten(
            keys_on_host(records_of(x)) if is_key else x for x, is_key in zip(values, are_keys, strict=True)
        )
        result = callback(*filled[0], **filled[1])
        results, found = tree.flatten(result)
        if found.num_leaves != result_structure.num_leaves:
            with attributed_to(source):
                raise ArgumentError(
                    f"The callback `{name}` returned {found}, but was declared to return {result_structure}."
                )
        return results

    # `flat` keeps the callback alive, so no other has its id.
    function = HostFunction(flat, (id(callback), structure, *are_keys), name, source)
    operands = [keys_to_words(x) if x.dtype is KEY else x for x in leaves]
    if is_tracing():
        return result_structure.unflatten(call_host(function, operands, types, vmap_method=vmap_method))
    results = function([np.array(x.to_host("A callback")) for x in operands], types)
    committed = (x.device for x in leaves if isinstance(x, DeviceArray) and x.placed and x.placed.committed)
    device = next(committed, None)
    return result_structure.unflatten(
        from_host(x, type, device) for x, type in zip(results, types, strict=True)
    )


def _result_type(leaf: Any) -> ArrayType:
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")) or isinstance(leaf, type):
        raise ArgumentError(
            f"pure_callback needs the shape and dtype of each result, but got {leaf!r:.60}.",
            "use `vktrace.ShapeDtypeStruct(shape, dtype)`.",
        )
    if leaf.dtype is KEY:
        raise DTypeError("A callback cannot return keys.", "return `random.key_data`, and wrap that.")
    return declared_type(leaf)
