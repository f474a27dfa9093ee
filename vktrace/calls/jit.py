"""The call path: trace once, compile once, then look the executable up by the arguments' types."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np

from vktrace.calls import arguments, recompiles, varying
from vktrace.calls.arguments import NOTHING, Call, Names, Numbers, Selection
from vktrace.calls.array import DeviceArray, Placed
from vktrace.calls.captures import demanded_devices, with_captures_on
from vktrace.calls.matchers import Matcher, matcher_for
from vktrace.calls.modes import settings
from vktrace.calls.specializations import (
    Specialization,
    Specializations,
    caching,
    forget_all_specializations,
    next_use,
    remember,
)
from vktrace.compiler.pipeline import compile_graph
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
from vktrace.runtime.reporting import compile_with_effects
from vktrace.transforms.effects import has_reports, with_reports_as_outputs
from vktrace.transforms.host_calls import calls_host

# Writing a shortcut takes as long as some dozens of look-ups do.
LOOK_UPS_BEFORE_SHORTCUT = 8
# A padded plan holds no graph and no program of its own, and making it again takes a trace.
MAX_PADDED_PLANS = 8192
_NO_TRACE = tracer.Traced(Graph((), (), ()), ())


@dataclass(slots=True)
class _Plan:
    """Everything that a repeated call needs."""

    specialization: Specialization
    device: Device
    executable: Executable
    results: tuple[Placed, ...]
    result_structure: tree.Structure
    donated: tuple[int, ...]
    # Arguments that are on another device, and get here by way of the host.
    strays: tuple[int, ...]
    # It overwrites donated arguments, and meanwhile calls Python, which may look at them or raise.
    donates_early: bool
    look_ups: int = 0
    matcher: Matcher | None = None

    @property
    def last_use(self) -> int:
        return self.specialization.last_use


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
        self._function, self._static, self._donated, self._device = function, static, donated, device
        self._tune, self._varying_axes = tune, varying_axes
        self._plans: dict[Any, _Plan] = {}
        self._padded_plans: dict[Any, _Plan] = {}
        self._buckets = varying.Buckets()
        # By context: the plan whose shortcut to try first.
        self._latest: dict[Any, _Plan] = {}
        self._specializations = Specializations(function)
        with caching:
            _all_jitted.add(self)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy starts with no plans, because those hold a device's memory."""
        own = {
            "_function",
            "_static",
            "_donated",
            "_device",
            "_tune",
            "_plans",
            "_padded_plans",
            "_buckets",
            "_latest",
            "_specializations",
        }
        attributes = {name: value for name, value in vars(self).items() if name not in own}
        return (
            self._function,
            self._static,
            self._donated,
            DeviceReference(self._device),
            self._tune,
            attributes,
        )

    def __setstate__(self, state: tuple[Any, ...] | dict[str, Any]) -> None:
        if isinstance(state, dict):  # vktrace 0.1.0 pickled all attributes.
            vars(self).update(state)
            state = self.__getstate__()
        function, *selections, reference, tune, attributes = state
        static, donated = (NOTHING if each == NOTHING else each for each in selections)
        Jitted.__init__(self, function, static, donated, reference.device, tune)
        vars(self).update(attributes)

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

    def _look_up(self, call: Call, context: tuple[Any, ...]) -> tuple[_Plan, tuple[list[Any], list[Any]]]:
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
            plan = self._plan(call, leaves, placed)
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
            self._specializations.for_call(call)  # It raises the same error, with the argument's name.
            raise

    def _plan(self, call: Call, leaves: Sequence[Any], placed: Sequence[Placed | None]) -> _Plan:
        for leaf in leaves:
            if isinstance(leaf, DeviceArray):
                leaf.live_storage()
        places = [place for place in placed if place is not None]
        specialization = self._specializations.for_call(call)
        graph, captured = specialization.traced
        if captured:
            raise captured[0].leaked()
        device, committed = self._choose_device(places, graph)
        donated, wrap = call.leaves_in(self._donated), settings.mode.wrap
        # A check reads the arguments after the call.
        choice = self._choose_graph(call, specialization)
        overwritten = frozenset() if wrap else choice.overwritten(donated)
        executable = choice.executables.get((device, overwritten, self._tune))
        complete = choice.bucket and varying.Completion(device, choice.bucket, choice.numbers)
        if executable is None:
            local = with_captures_on(device, choice.graph)
            if self._tune and not graph.has_effects and not calls_host(graph):
                data = _data_on(device, leaves)
                executable = device.compile_tuned(local, overwritten, complete(data) if complete else data)
            else:
                executable = compile_with_effects(device, local, overwritten)
            choice.executables[device, overwritten, self._tune] = executable
            recompiles.note_compile(self._function, call, choice.refusal)
        if complete:
            executable = varying.AtLengths(executable, complete)
            self._specializations.forget(specialization)
            specialization = Specialization(_NO_TRACE, specialization.result_structure)
        if wrap:
            executable = wrap(executable, device, graph, recompiles.code_of(self._function) is None)
        return _Plan(
            specialization,
            device,
            executable,
            tuple(Placed(type, device, committed) for type in graph.output_types),
            specialization.result_structure,
            tuple(number for number in donated if places[number].device is not None),
            tuple(number for number, place in enumerate(places) if place.device not in (None, device)),
            bool(overwritten) and calls_host(graph) and not has_reports(graph),
        )

    def _choose_graph(self, call: Call, specialization: Specialization) -> varying.Choice:
        """A padded graph, if other lengths can share it. Debugging would find NaN in its padding."""
        graph = specialization.traced.graph
        if self._varying_axes is None or settings.mode.wrap:
            return varying.Choice(graph, specialization.executables)
        if self._varying_axes is varying.WHATEVER_CHANGES:
            choice = self._buckets.choose(None, graph, lambda: None)
        else:
            axes = varying.axes_of_leaves(self._function, self._varying_axes, call)

            def neighbour() -> Graph | None:
                try:
                    return self._specializations.for_call(varying.lengthened(call, axes)).traced.graph
                except Exception:  # The function need not take a length that nobody has passed.
                    return None

            choice = self._buckets.choose(varying.fixed_part(call, axes), graph, neighbour)
        return choice if choice.numbers else choice._replace(executables=specialization.executables)

    def _choose_device(self, places: Sequence[Placed], graph: Graph) -> tuple[Device, bool]:
        chosen = {self._device, *demanded_devices(graph), *(p.device for p in places if p.committed)}
        devices = [device for device in chosen if device is not None]
        if len(devices) > 1:
            raise ArgumentError(
                f"One call cannot mix devices, but this one has {' and '.join(sorted(map(repr, devices)))}.",
                "move the arrays to one device with `vktrace.device_put(x, device)`, outside any "
                "traced function: `jit`, `grad` and `vmap` run all of a function on one device.",
            )
        return (devices[0], True) if devices else (current_device(), False)

    def _inline(self, call: Call) -> Any:
        specialization = self._specializations.for_call(call)
        graph, captured = specialization.traced
        operands = map(as_tensor, call.flatten()[0])
        results = self._on_own_device(graph.apply(self._on_own_device([*captured, *operands])))
        return specialization.result_structure.unflatten(results)

    def _on_own_device(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors if self._device is None else [ordering.placed(x, device=self._device) for x in tensors]

    def trace(self, *args: Any, **kwargs: Any) -> tuple[Graph, tree.Structure]:
        """The graph for these arguments, which may be bare types, and the structure of its results."""
        specialization = self._specializations.for_call(arguments.split(args, kwargs, self._static))
        return specialization.traced.graph, specialization.result_structure

    def lower(self, *args: Any, **kwargs: Any) -> Program:
        """The program that these arguments would run. They may be `ShapeDtypeStruct`s."""
        call = arguments.split(args, kwargs, self._static)
        leaves = call.flatten()[0]
        choice = self._choose_graph(call, self._specializations.for_call(call))
        graph = choice.graph
        places = [x.placed for x in leaves if isinstance(x, DeviceArray) and x.placed]
        device, _ = self._choose_device(places, graph)
        if has_reports(graph):
            program = compile_graph(with_reports_as_outputs(graph)[0], device.target)
        else:
            program = compile_graph(graph, device.target, choice.overwritten(call.leaves_in(self._donated)))
        if choice.refusal is None:
            return program
        remark = f"It is compiled for this exact shape, because {choice.refusal}."
        return replace(program, remarks=(remark, *program.remarks))

    def prepare(self, *args: Any, **kwargs: Any) -> tuple[Device, Executable, list[Any]]:
        """What a call would run, where, and on which data."""
        call = arguments.split(args, kwargs, self._static)
        plan, (leaves, _) = self._look_up(call, _context_of(call))
        return plan.device, plan.executable, _data_on(plan.device, leaves)

    def clear_cache(self) -> None:
        """Forget every trace and executable of this function."""
        with caching:
            self._plans.clear()
            self._padded_plans.clear()
            self._buckets.clear()
            self._latest.clear()
            self._specializations.clear()


def _context_of(call: Call) -> tuple[Any, ...]:
    """All that picks a plan, other than the array arguments."""
    return call.static and call.static_key(), current_device(), settings.mode, options.in_force()


def _data_on(device: Device, leaves: Sequence[Any]) -> list[Any]:
    """The leaves as arguments for an executable, the slow and simple way."""
    return [
        leaf.storage
        if isinstance(leaf, DeviceArray) and leaf.device is device
        else host_data(leaf, type_of(leaf))
        for leaf in leaves
    ]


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
