"""Loops and branches over pytrees, which run on the device."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from vktrace.calls.modes import settings
from vktrace.calls.specializations import trace_body
from vktrace.core import dtypes, tree
from vktrace.core.errors import ArgumentError, ConcretizationError, DTypeError, ShapeError
from vktrace.core.graph import Graph
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.tracer import Traced
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.checks import listed
from vktrace.ops.promotion import ArrayLike, common_dtype, promote
from vktrace.transforms.batching import vmap
from vktrace.transforms.branches import cond_p
from vktrace.transforms.loops import scan_p, while_p
from vktrace.transforms.subgraphs import over_shared_constants, types_of

_ABSENT: Any = object()


def _each(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    leaves, structure = tree.flatten_tensors(first)
    columns = zip(leaves, *(tree.flatten_tensors(other)[0] for other in others), strict=True)
    return structure.unflatten(function(*column) for column in columns)


def check_callable(operation: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise ArgumentError(f"{operation} needs functions, but got a {type(function).__name__}.")


def _path(structure: tree.Structure, number: int) -> str:
    return "".join(f"[{step!r}]" for step in structure.paths()[number])


def _check_unroll(unroll: int | bool | None) -> None:
    """Unrolling changes no result, and steps are recorded in chunks whatever it says."""
    if unroll is not None and operator.index(unroll) < 0:
        raise ArgumentError(f"unroll must be a boolean or a count, not {unroll}.")


def _trace_step(
    operation: str,
    function: Callable[..., Any],
    step: Callable[..., tuple[Any, Any]],
    init: Any,
    *others: Any,
) -> tuple[Traced, list[Tensor], tree.Structure]:
    """Trace `step(carry, *others) -> (carry, y)`, after Python scalars in the carry take on its dtypes.

    `function` is the user's, and with `operation` it must decide all that `step` does.
    """
    carry, structure = tree.flatten_tensors(init)
    while True:
        traced, results = trace_body(
            operation, function, step, (structure.unflatten(types_of(carry)), *others)
        )
        if results.child(0) != structure:
            raise ArgumentError(
                f"{operation}'s body must return a carry of the structure that it takes, {structure}, "
                f"but returns {results.child(0)}."
            )
        returned = traced.graph.output_types[: len(carry)]
        promoted = [
            ew.convert(x, *common_dtype(x, new)) if x.weak_type and x.dtype != new.dtype else x
            for x, new in zip(carry, returned, strict=True)
        ]
        if types_of(promoted) == types_of(carry):
            break
        carry = promoted
    for number, (x, new) in enumerate(zip(carry, returned, strict=True)):
        if not new.matches(x.type):
            raise (ShapeError if x.shape != new.shape else DTypeError)(
                f"{operation}'s carry{_path(structure, number)} starts as {x.type}, "
                f"but the body returns {new}.",
                "give the initial value the shape and dtype that the body returns.",
            )
    return traced, carry, results


def _scan_length(operation: str, xs: Sequence[Tensor], length: int | None) -> int:
    if any(not x.ndim for x in xs):
        raise ShapeError(f"{operation} needs a leading axis on each array, but got {listed(types_of(xs))}.")
    lengths = {len(x) for x in xs} | ({operator.index(length)} if length is not None else set())
    if not lengths:
        raise ArgumentError(f"{operation} has nothing to loop over.", "give it arrays, or a `length`.")
    if len(lengths) > 1 or min(lengths) < 0:
        raise ShapeError(f"{operation} needs one length, which is not negative, but got {sorted(lengths)}.")
    return lengths.pop()


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` along the leading axis of `xs`. Returns the last carry and the stacked ys.

    `f` is traced once, so the program's size does not depend on the number of steps.

    >>> total, before = lax.scan(lambda total, x: (total + x, total), 0, jnp.arange(4))
    >>> int(total), before.tolist()
    (6, [0, 0, 1, 3])
    """
    check_callable("scan", f)
    _check_unroll(unroll)
    return _scan("scan", f, f, init, xs, length, reverse)


def _scan(
    operation: str,
    function: Callable[..., Any],
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    length: int | None,
    reverse: bool,
) -> tuple[Any, Any]:
    """`f` is the step that `operation` has made of the user's `function`."""
    leaves, structure = tree.flatten_tensors(xs)
    length = _scan_length("scan", leaves, length)

    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        pair = f(carry, x)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ArgumentError(
                f"scan's body must return (carry, y), not {tree.flatten(pair)[1]}.",
                "return `carry, None` if there is nothing to collect.",
            )
        return pair[0], pair[1]

    if settings.disabled and length:
        init, rows, order = _each(lambda x: x, init), [], -1 if reverse else 1
        for number in range(length)[::order]:
            init, y = step(init, structure.unflatten(x[number] for x in leaves))
            rows.append(y)
        return init, _each(lambda *ys: views.concatenate(promote(*(y[None] for y in ys)), 0), *rows[::order])

    x = structure.unflatten(x.type.with_shape(x.shape[1:]) for x in leaves)
    traced, carry, results = _trace_step(operation, function, step, init, x)
    (body,), consts = over_shared_constants([traced])
    params = {
        "length": length,
        "reverse": bool(reverse),
        "const_count": len(consts),
        "carry_count": len(carry),
    }
    return results.unflatten(scan_p.bind([*consts, *carry, *leaves], {"body": body, **params}))  # type: ignore[return-value]


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """Repeat `value = body_fun(value)` while `cond_fun(value)` holds. It has no reverse-mode derivative.

    >>> int(lax.while_loop(lambda x: x < 100, lambda x: 2 * x, 1))
    128
    """
    check_callable("while_loop", cond_fun, body_fun)
    if settings.disabled:
        try:
            while cond_fun(init_val):
                init_val = body_fun(init_val)
            return init_val
        except ConcretizationError:
            pass  # Under vmap, say. The traced loop takes over from the last finished step.
    step, carry, results = _trace_step(
        "while_loop", body_fun, lambda carry: (body_fun(carry), None), init_val
    )
    structure = results.child(0)
    test, test_structure = trace_body(
        "condition", cond_fun, cond_fun, (structure.unflatten(types_of(carry)),)
    )
    if not test_structure.is_leaf() or test.graph.output_types != (ArrayType((), dtypes.BOOL),):
        found = listed(test.graph.output_types) if test_structure.is_leaf() else test_structure
        raise ShapeError(f"while_loop's condition must return one boolean scalar, not {found}.")
    (condition, body), consts = over_shared_constants([test, step])
    params = {"condition": condition, "body": body, "const_count": len(consts)}
    return structure.unflatten(while_p.bind([*consts, *carry], params))


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[Any, Any], Any],
    init_val: Any,
    *,
    unroll: int | bool | None = None,
) -> Any:
    """Run `value = body_fun(i, value)` for i from `lower` up to `upper`.

    With bounds that are known while tracing it is a `scan`, and otherwise a `while_loop`.
    """
    check_callable("fori_loop", body_fun)
    _check_unroll(unroll)
    first, last = promote(lower, upper)
    if first.ndim or last.ndim or first.dtype not in dtypes.INTEGERS:
        raise DTypeError(
            f"fori_loop needs integer scalars as bounds, not {type_of(lower)} and {type_of(upper)}."
        )

    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        return state[0] + 1, body_fun(*state)

    try:
        length = max(int(upper) - int(lower), 0)
    except ConcretizationError:
        return while_loop(lambda state: state[0] < last, step, (first, init_val))[1]
    return _scan(
        "fori_loop", body_fun, lambda state, _: (step(state), None), (first, init_val), None, length, False
    )[0][1]


def _trace_branches(
    operation: str, branches: Sequence[Callable[..., Any]], operands: Sequence[Any]
) -> tuple[list[Graph], list[Tensor], tree.Structure]:
    traces, structures = zip(
        *(trace_body("branch", branch, branch, operands) for branch in branches), strict=True
    )
    for traced, structure in zip(traces[1:], structures[1:], strict=True):
        if structure != structures[0]:
            raise ArgumentError(
                f"{operation}'s branches must return one structure, not {structures[0]} and {structure}."
            )
        for number, pair in enumerate(
            zip(traces[0].graph.output_types, traced.graph.output_types, strict=True)
        ):
            if not ArrayType.matches(*pair):
                raise (ShapeError if pair[0].shape != pair[1].shape else DTypeError)(
                    f"{operation}'s branches must agree, but result{_path(structure, number)} is {pair[0]} "
                    f"in one and {pair[1]} in another."
                )
    return *over_shared_constants(traces), structures[0]


def _branch(
    operation: str,
    index: ArrayLike,
    branches: Sequence[Callable[..., Any]],
    operands: Sequence[Any],
    operand: Any,
) -> Any:
    """`index` is an int32 scalar or a Python integer, and is in range."""
    check_callable(operation, *branches)
    if operand is not _ABSENT:
        if operands:
            raise ArgumentError(f"{operation} takes either positional operands or `operand=`, not both.")
        operands = (operand,)
    if settings.disabled:
        try:
            index = int(index)
        except ConcretizationError:
            pass
        else:
            return branches[index](*operands)
    graphs, consts, structure = _trace_branches(operation, branches, operands)
    inputs = [*consts, *tree.flatten_tensors(operands)[0]]
    if isinstance(index, int):
        return structure.unflatten(graphs[index].apply(inputs))
    return structure.unflatten(cond_p.bind([index, *inputs], {"branches": tuple(graphs)}))


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    *operands: Any,
    operand: Any = _ABSENT,
) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`. Under `vmap` of `pred`, both run.

    >>> float(lax.cond(jnp.array(True), jnp.sqrt, jnp.square, 4.0))
    2.0
    """
    if type_of(pred).ndim:
        raise ShapeError(f"cond needs a scalar to decide by, not {type_of(pred)}.", "use `jnp.where`.")
    index = (
        ew.convert(ew.convert(pred, dtypes.BOOL), dtypes.INT32)
        if isinstance(pred, Tensor)
        else int(bool(pred))
    )
    return _branch("cond", index, (false_fun, true_fun), operands, operand)


def switch(
    index: ArrayLike, branches: Sequence[Callable[..., Any]], *operands: Any, operand: Any = _ABSENT
) -> Any:
    """`branches[index](*operands)`, with `index` clamped into range."""
    branches, declared = tuple(branches), type_of(index)
    if declared.ndim or declared.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"switch needs an integer scalar to decide by, not {declared}.")
    if not branches:
        raise ArgumentError("switch needs at least one branch.")
    if not isinstance(index, Tensor):
        return _branch("switch", min(max(int(index), 0), len(branches) - 1), branches, operands, operand)
    highest = views.full(declared, min(len(branches) - 1, dtypes.extremes(declared.dtype)[1]))
    index = ew.convert(ew.minimum(ew.maximum(index, views.zeros(declared)), highest), dtypes.INT32)
    return _branch("switch", index, branches, operands, operand)


def map(f: Callable[[Any], Any], xs: Any, *, batch_size: int | None = None) -> Any:
    """Stack `f(x)` along the leading axis of `xs`, one `x` or one batch at a time, to save memory."""
    if batch_size is None:
        return scan(lambda _, x: (None, f(x)), None, xs)[1]
    if batch_size < 0:
        raise ArgumentError(f"map's batch_size cannot be negative, but is {batch_size}.")
    length = _scan_length("map", tree.flatten_tensors(xs)[0], None)
    if not 0 < batch_size < length:
        return vmap(f)(xs)
    whole = length - length % batch_size
    batches = _each(lambda x: views.reshape(x[:whole], (whole // batch_size, batch_size, *x.shape[1:])), xs)
    ys = _each(lambda y: views.reshape(y, (whole, *y.shape[2:])), map(vmap(f), batches))
    if whole == length:
        return ys
    return _each(lambda *parts: views.concatenate(parts, 0), ys, vmap(f)(_each(lambda x: x[whole:], xs)))
