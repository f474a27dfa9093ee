"""Compiles a program again with smaller sizes, for as long as the driver reports that its kernels spill."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vktrace.compiler.device_model import DeviceModel, Tile
from vktrace.compiler.program import Kernel, Program
from vktrace.compiler.target import Target
from vktrace.compiler.templates.matmul import tiles
from vktrace.compiler.templates.matmul.problem import Problem
from vktrace.runtime.vulkan.disk_cache import DiskCache
from vktrace.runtime.vulkan.pipelines import Pipeline

_FORMAT = "steps down 1"
MAX_ROUNDS = 10
# A shallower slice does not save so many registers.
MANY_SPILLS = 128


def _fewer_keys(model: DeviceModel) -> dict[str, Any]:
    options = model.attention_on_subgroups
    return {"attention_on_subgroups": tuple(x for x in options if x[1] < options[0][1]) or options}


def _half(number: int, least: int) -> int:
    return min(number, max(number // 2, least))


def _half_of_second(pair: tuple[int, int], least: int) -> tuple[int, int]:
    return pair[0], _half(pair[1], least)


# By a template's name: the fields of a model that make its kernels one step smaller.
_SMALLER: dict[str, Callable[[DeviceModel], dict[str, Any]]] = {
    "attention_khr": _fewer_keys,
    "attention_portable": lambda model: {
        "portable_attention": (_half(model.portable_attention[0], 2), model.portable_attention[1])
    },
    "attention_decode": lambda model: {"decoding": tuple(map(_half, model.decoding, (1, 1, 64)))},
    "rows": lambda model: {
        "usual_row_elements": _half(model.usual_row_elements, 4),
        "most_row_elements": _half(model.most_row_elements, 8),
    },
    "find_rank": lambda model: {"usual_row_elements": _half(model.usual_row_elements, 4)},
    "depthwise": lambda model: {"depthwise_strip": _half_of_second(model.depthwise_strip, 8)},
    "radix": lambda model: {"radix_tile": _half_of_second(model.radix_tile, 4)},
    "scan": lambda model: {"scanned_run": _half(model.scanned_run, 2)},
    "scatter": lambda model: {"scattered_run": _half(model.scattered_run, 2)},
    "pairs": lambda model: {"usual_totals": _half(model.usual_totals, 8)},
    "fft": lambda model: {"fourier_points": _half(model.fourier_points, 512)},
    "loop": lambda model: {
        "most_unrolled_nodes": _half(model.most_unrolled_nodes, 75),
        "share_for_weights": min(model.share_for_weights, max(model.share_for_weights / 2, 1 / 8)),
    },
}
# The steps of these change fields that attention on subgroup matrices depends on.
_SIZING_ATTENTION = ("attention_khr", "rows", "pairs")


class Steps(NamedTuple):
    """A tile for some products, and for some other templates the number of steps down."""

    tiles: dict[Problem, Tile]
    levels: dict[str, int]

    def applied_to(self, target: Target) -> Target:
        model = target.model
        for name, level in sorted(self.levels.items()):
            for _ in range(level):
                model = replace(model, **_SMALLER[name](model))
        return replace(target, model=model, tuned=(*target.tuned, *self.tiles.items()))

    def encode(self) -> bytes:
        products = [(p._asdict() | {"dtype": p.dtype.name}, tile) for p, tile in self.tiles.items()]
        return json.dumps([products, self.levels]).encode()

    @staticmethod
    def decode(saved: bytes) -> "Steps":
        products, levels = json.loads(saved)
        found = {Problem(**p | {"dtype": np.dtype(p["dtype"])}): Tile(*tile) for p, tile in products}
        return Steps(found, levels)

    def changed(self, options: dict[Problem | str, Any]) -> "Steps":
        return Steps(
            self.tiles | {subject: x for subject, x in options.items() if isinstance(subject, Problem)},
            self.levels | {subject: x for subject, x in options.items() if isinstance(subject, str)},
        )


class SteppingDown:
    """For one program. `lower` compiles it, for whatever its argument makes of the device's target."""

    def __init__(
        self,
        lower: Callable[[Callable[[Target], Target]], Program],
        build: Callable[[Iterable[Kernel]], dict[Kernel, Pipeline]],
        target: Target,
    ) -> None:
        self._lower, self._build, self._target = lower, build, target
        # Loading the program compiles nothing again while these are held.
        self.pipelines: dict[Kernel, Pipeline] = {}
        # For each product, and each other template: the spills of every option that was tried, in order.
        self._tried: dict[Problem | str, dict[Any, int]] = defaultdict(dict)
        self._settled: set[Problem | str] = {problem for problem, _ in target.tuned}

    def program(self, cache: DiskCache, *driver: str) -> Program:
        first = self._lower(lambda target: target)
        key = (_FORMAT, *driver, repr(list(self._target.model.tiles.items())), *first.kernels)
        if (saved := cache.get(*key)) is not None:
            steps = Steps.decode(saved)
            return self._lower(steps.applied_to) if any(steps) else first
        program, steps = first, Steps({}, {})
        for number in range(MAX_ROUNDS + 1):
            if _plain_attention(program) <= _plain_attention(first):
                changes = self._changes(program, steps, is_last=number == MAX_ROUNDS)
            else:
                # Attention without its matrices is worse than any spill.
                changes = {name: self._settle(name) for name in _SIZING_ATTENTION if name in self._tried}
            if not changes:
                break
            steps = steps.changed(changes)
            program = self._lower(steps.applied_to)
        if self._tried:
            cache.put(steps.encode(), *key)
        return program

    def _changes(self, program: Program, steps: Steps, is_last: bool) -> dict[Problem | str, Any]:
        """The next option for whatever spills."""
        choices = {dispatch.kernel: dispatch.choice for dispatch in program.dispatches}
        self.pipelines |= self._build(choices)
        spills: Counter[Problem | str] = Counter()
        options: dict[Problem | str, Any] = {}
        for kernel, choice in choices.items():
            if choice or kernel.name in _SMALLER:
                subject, option = choice or (kernel.name, steps.levels.get(kernel.name, 0))
                spills[subject] += self.pipelines[kernel].spills
                options[subject] = option
        changes = {}
        for subject, option in options.items():
            if subject not in self._settled and (spills[subject] or subject in self._tried):
                self._tried[subject][option] = spills[subject]
                smaller = None if is_last else self._smaller(subject, option, spills[subject], steps)
                if (following := smaller or self._settle(subject)) != option:
                    changes[subject] = following
        return changes

    def _settle(self, subject: Problem | str) -> Any:
        """The option with the fewest spills. Of equal ones, the first is the fastest."""
        self._settled.add(subject)
        return min(self._tried[subject].items(), key=lambda item: item[1])[0]

    def _smaller(self, subject: Problem | str, option: Any, spills: int, steps: Steps) -> Tile | int | None:
        if not spills:
            return None
        if isinstance(subject, Problem):
            return _smaller_tile(subject, option, spills, self._target)
        model = steps.applied_to(self._target).model
        is_smallest = all(getattr(model, name) == size for name, size in _SMALLER[subject](model).items())
        return None if is_smallest else option + 1


def _plain_attention(program: Program) -> int:
    return sum(dispatch.kernel.name == "attention_portable" for dispatch in program.dispatches)


def _smaller_tile(problem: Problem, tile: Tile, spills: int, target: Target) -> Tile | None:
    """The fastest of the same template with a smaller part, or with the same part and a shallower slice."""
    own = [other for other in tiles.rivals(problem, tile, target) if other.template == tile.template]
    part = tile.part_size
    smaller = [other for other in own if other.part_size < part]
    shallower = [other for other in own if other.part_size == part and other.k < tile.k]
    allowed = smaller if smaller and spills >= MANY_SPILLS else smaller + shallower
    return next((other for other in own if other in allowed), None)
