"""`jit` and the path of each call: look a plan up by the arguments' types, and run it."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from vktrace.calls import arguments, varying
from vktrace.calls.arguments import NOTHING, Call, Names, Numbers, Selection
from vktrace.calls.array import DeviceArray, Placed
from vktrace.calls.caches import caching, next_use, remember
from vktrace.calls.matchers import matcher_for
from vktrace.calls.modes import settings
from vktrace.calls.plans import Plan, Planner, data_on
from vktrace.calls.specializations import forget_all_specializations
from vktrace.compiler.program import Program
from vktrace.core import options, tracer, tree
from vktrace.core.errors import ArgumentError, DeviceError, OutOfMemoryError
from vktrace.core.graph import Graph
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, host_data, type_of
from vktrace.core.tracing import trace_tree
from vktrace.ops import ordering
from vktrace.runtime.device import Device, Executable
from vktrace.runtime.devices import DeviceReference, current_device, release_memory

# Writing a shortcut takes as long as some dozens of look-ups do.
LOOK_UPS_BEFORE_SHORTCUT = 8
# A padded plan holds no graph and no program of its own, and making it again takes a trace.
MAX_PADDED_PLANS = 8192
# Those of a `Jitted`, and then those that only its pickles have.
_OWN_ATTRIBUTES = frozenset(
    {"_function", "_static", "_planner", "_plans", "_padded_plans", "_latest"}
    | {"_donated", "_device", "_tune", "_varying_axes", "_specializations"}
)

_all_jitted: weakref.WeakSet[Jitted] = weakref.WeakSet()


@functools.lru_cache(maxsize=1024)
def _host_placement(shape: tuple[int, ...], dtype: np.dtype, has_x64: bool) -> Placed:
    """`type_of` reads `has_x64` for itself, so that serves only as a part of the key."""
    return Placed(type_of(np.broadcast_to(np.zeros((), dtype), shape)))


class Jitted:
    """A function that runs as one compiled program. See `jit`."""

    # What it reads is fixed once it has been traced, so a snapshot need not look inside.
    _keeps_own_traces = True

    def __init__(
        self,
        function: Callable[..., Any],
        static: Selection = NOTHING,
        donated: Selection = NOTHING,
        device: Device | None = None,
        tune: bool = False,
        varying_axes: Any = None,
    ) -> None:
        if not callable(function):
            raise ArgumentError(f"jit needs a function, not {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._static = function, static
        self._planner = Planner(function, donated, device, tune, varying_axes)
        self._plans: dict[Any, Plan] = {}
        self._padded_plans: dict[Any, Plan] = {}
        # By context: the plan whose shortcut to try first.
        self._latest: dict[Any, Plan] = {}
        with caching:
            _all_jitted.add(self)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy starts with no plans, because those hold a device's memory."""
        planner = self._planner
        chosen = planner.donated, DeviceReference(planner.device), planner.tune
        attributes = _added_attributes(vars(self)) | {"_varying_axes": planner.varying_axes}
        return self._function, self._static, *chosen, attributes

    def __setstate__(self, state: tuple[Any, ...] | dict[str, Any]) -> None:
        if isinstance(state, dict):  # vktrace 0.1.0 pickled all attributes.
            chosen = state["_donated"], DeviceReference(state["_device"]), state["_tune"]
            state = state["_function"], state["_static"], *chosen, state
        function, *selections, reference, tune, attributes = state
        static, donated = (NOTHING if each == NOTHING else each for each in selections)
        Jitted.__init__(
            self, function, static, donated, reference.device, tune, attributes.get("_varying_axes")
        )
        vars(self).update(_added_attributes(attributes))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if settings.disabled:
            return self._function(*args, **kwargs)
        call = arguments.split(args, kwargs, self._static)
        if tracer.state.trace is not None:
            return self._inline(call)
        return self.run(call)

    def run(self, call: Call) -> Any:
        context = _context_of(call)
        try:
            plan = self._latest[context]
        except (KeyError, TypeError):
            found = None
        else:
            found = plan.matcher((call.args, call.kwargs))  # type: ignore[misc]
        if found is None:
            plan, found = self._look_up(call, context)
        leaves, data = found
        plan.specialization.last_use = next_use()

        for number in plan.strays:
            data[number] = leaves[number].to_host()
        if plan.donated:
            _check_donation(leaves, plan.donated)
            if plan.donates_early:
                _delete(leaves, plan.donated)
        try:
            buffers = plan.executable(data)
        except (KeyboardInterrupt, DeviceError) as error:
            # Memory runs out before any work starts. Otherwise the arrays may be half overwritten.
            _delete(leaves, () if isinstance(error, OutOfMemoryError) else plan.donated)
            raise
        if plan.donated:
            _delete(leaves, plan.donated)
        return plan.result_structure.unflatten(map(DeviceArray, plan.results, buffers))

    def _look_up(self, call: Call, context: tuple[Any, ...]) -> tuple[Plan, tuple[list[Any], list[Any]]]:
        """The plan for any call, and the leaves of its arguments with the data of each."""
        leaves, structure = call.flatten()
        placed: list[Placed | None] = []
        data: list[Any] = []
        for leaf in leaves:
            if type(leaf) is DeviceArray:
                placed.append(leaf.placed)
                data.append(leaf.storage)
            else:
                if type(leaf) is np.ndarray:
                    place = _host_placement(leaf.shape, leaf.dtype, options.has_x64())
                else:
                    place = self._place_other(leaf, call)
                placed.append(place)
                data.append(host_data(leaf, place.type))

        key = (structure, context, *placed)
        try:
            plan = (self._padded_plans and self._padded_plans.get(key)) or self._plans[key]
        except (KeyError, TypeError):
            plan = None
        if plan is None:
            plan = self._planner.plan(call, leaves, placed)
            if isinstance(plan.executable, varying.AtLengths) and plan.executable.is_light:
                plan = remember(self._padded_plans, key, plan, MAX_PADDED_PLANS)
            else:
                plan = remember(self._plans, key, plan)
        plan.look_ups += 1
        if plan.look_ups == LOOK_UPS_BEFORE_SHORTCUT:
            plan.matcher = matcher_for((call.args, call.kwargs))
        if plan.matcher:
            if context not in self._latest:
                remember(self._latest, context, plan)
            self._latest[context] = plan
        return plan, (leaves, data)

    def _place_other(self, leaf: Any, call: Call) -> Placed:
        if isinstance(leaf, tracer.Tracer):
            raise leaf.leaked()
        try:
            return Placed(type_of(leaf))
        except ArgumentError:
            # This raises the same error, with the argument's name.
            self._planner.specializations.for_call(call)
            raise

    def _inline(self, call: Call) -> Any:
        specialization = self._planner.specializations.for_call(call)
        graph, captured = specialization.traced
        operands = map(as_tensor, call.flatten()[0])
        results = self._on_own_device(graph.apply(self._on_own_device([*captured, *operands])))
        return specialization.result_structure.unflatten(results)

    def _on_own_device(self, tensors: list[Tensor]) -> list[Tensor]:
        device = self._planner.device
        return tensors if device is None else [ordering.placed(x, device=device) for x in tensors]

    def trace(self, *args: Any, **kwargs: Any) -> tuple[Graph, tree.Structure]:
        """The graph for these arguments, which may be bare types, and the structure of its results."""
        specialization = self._planner.specializations.for_call(arguments.split(args, kwargs, self._static))
        return specialization.traced.graph, specialization.result_structure

    def lower(self, *args: Any, **kwargs: Any) -> Program:
        """The program that these arguments would run. They may be `ShapeDtypeStruct`s."""
        return self._planner.lower(arguments.split(args, kwargs, self._static))

    def prepare(self, *args: Any, **kwargs: Any) -> tuple[Device, Executable, list[Any]]:
        """What a call would run, where, and on which data."""
        call = arguments.split(args, kwargs, self._static)
        plan, (leaves, _) = self._look_up(call, _context_of(call))
        return plan.device, plan.executable, data_on(plan.device, leaves)

    def clear_cache(self) -> None:
        """Forget every trace and executable of this function."""
        with caching:
            self._plans.clear()
            self._padded_plans.clear()
            self._latest.clear()
            self._planner.clear()


def _added_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Those that a `Jitted` took from its function or got from the user."""
    return {name: value for name, value in attributes.items() if name not in _OWN_ATTRIBUTES}


def _context_of(call: Call) -> tuple[Any, ...]:
    """All that picks a plan, other than the array arguments."""
    return call.static and call.static_key(), current_device(), settings.mode, options.in_force()


def _delete(leaves: Sequence[Any], donated: Sequence[int]) -> None:
    for number in donated:
        leaves[number].delete()


def _check_donation(leaves: Sequence[Any], donated: Sequence[int]) -> None:
    if len(set(map(id, leaves))) == len(leaves):
        return
    identities = list(map(id, leaves))
    if any(identities.count(identities[number]) > 1 for number in donated):
        raise ArgumentError(
            "A donated array was passed twice, so updating it would change the other argument.",
            "pass a copy, made with `jnp.array(x)`.",
        )


@overload
def jit(fun: Callable[..., Any], /, **keywords: Any) -> Jitted: ...
@overload
def jit(**keywords: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(  # type: ignore[misc]
    fun: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
    device: Device | None = None,
    tune: bool = False,
    varying_axes: Any = None,
    inline: bool = False,
    keep_unused: bool = False,
) -> Any:
    """Compile `fun` into fused kernels, once for each combination of argument shapes and dtypes.

    Static arguments are ordinary Python values that the function may branch on; a new value traces it
    again. Donated arguments give up their memory, so that the function can update them in place.
    With `tune`, the first call times several kernels for each matrix product and keeps the best on disk.
    `varying_axes` names the axes whose lengths change between calls, as `vmap`'s `in_axes` would, with a set
    for several axes of one array. Each new length is traced, but a bucket of lengths shares one program.
    JAX's hints `inline` and `keep_unused` change nothing: a nested call is always inlined.

    >>> @vktrace.jit
    ... def affine(x, w, b):
    ...     return x @ w + b
    """

    def wrap(function: Callable[..., Any]) -> Jitted:
        static = arguments.select(function, static_argnums, static_argnames, "static")
        donated = arguments.select(function, donate_argnums, donate_argnames, "donate")
        if static.positions & donated.positions or static.names & donated.names:
            raise ArgumentError("An argument cannot be both static and donated.")
        return Jitted(function, static, donated, device, tune, varying_axes)

    if device is not None and not isinstance(device, Device):
        raise ArgumentError(f"jit needs a device, not {device!r}.", "pick one of `vktrace.devices()`.")
    return wrap if fun is None else wrap(fun)


def make_graph(
    fun: Callable[..., Any], static_argnums: Numbers = None, static_argnames: Names = None
) -> Callable[..., Graph]:
    """A function that returns the graph of `fun` for its arguments. It needs no data and no device.

    >>> print(vktrace.make_graph(lambda x: x * x)(2.0))
    """
    jitted = jit(fun, static_argnums=static_argnums, static_argnames=static_argnames)
    return lambda *args, **kwargs: jitted.trace(*args, **kwargs)[0]


def eval_shape(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The shapes and dtypes of `fun(*args, **kwargs)`, found with no data and no device."""
    traced, structure = trace_tree(fun, args, kwargs)
    return structure.unflatten(traced.graph.output_types)


def clear_caches() -> None:
    """Forget every trace and executable in memory, and free unused device memory. The caches on disk stay."""
    with caching:
        for jitted in list(_all_jitted):
            jitted.clear_cache()
        forget_all_specializations()
    release_memory()
