"""Tries the sizes that the templates take from a model, one after another, and keeps the fastest."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from vktrace.calibration.bench import Bench, Outcome, Trial
from vktrace.calibration.cases import Cases
from vktrace.calibration.fitting import fastest_tiles
from vktrace.calibration.products import KHR, REGISTERS
from vktrace.calibration.rates import Rates
from vktrace.compiler.device_model import H100, DeviceModel
from vktrace.compiler.target import Target

# A few cases stand for all programs, so a size must win clearly, and lose nowhere.
LEAST_GAIN = 1.05
MOST_LOSS = 1.05


class Knob(NamedTuple):
    """Some fields of a model, the values to try for them, and the names of the cases that they affect."""

    title: str
    fields: tuple[str, ...]
    values: Sequence[tuple[Any, ...]]
    cases: tuple[str, ...]
    applies: Callable[[Target], bool] = lambda target: True


def _each(*values: Any) -> list[tuple[Any]]:
    return [(value,) for value in values]


_ROWS = ("long rows", "rows", "short rows")
_ATTENTION = ("attention", "wide attention", "attention's gradient", "wide attention's gradient")
_ON_SUBGROUPS = H100.attention_on_subgroups

# It changes how fast every tile of matrices is.
UNROLLING = Knob(
    "Unrolling", ("slices_per_round",), _each(1, 2), ("product",), lambda target: bool(target.matrix_shapes)
)
KNOBS = (
    Knob("Rows", ("usual_row_elements", "most_row_elements"), [(8, 16), (16, 32)], _ROWS),
    Knob(
        "Workgroups",
        ("usual_workgroup",),
        _each(128, 256, 512),
        ("map", "rows", "short rows", "columns", "scan", "thin", "small thin"),
    ),
    Knob(
        "Occupancy",
        ("invocations_per_core",),
        _each(256, 512, 1024),
        ("long rows", "columns", "decoding", "grouped decoding", "thin", "small thin"),
    ),
    Knob("Largest workgroups", ("largest_workgroup",), _each(512, 1024), ("long rows", "decoding")),
    Knob("Decoding", ("decoding",), _each((2, 2, 256), (4, 4, 1024)), ("decoding", "grouped decoding")),
    Knob(
        "Attention on workgroups",
        ("attention_on_workgroups",),
        _each((64, 32, 128), (64, 64, 128)),
        _ATTENTION,
        lambda target: target.workgroup_matrices,
    ),
    Knob(
        "Attention on subgroups",
        ("attention_on_subgroups",),
        _each(_ON_SUBGROUPS, _ON_SUBGROUPS[1:], _ON_SUBGROUPS[3:]),
        _ATTENTION[:3],
        lambda target: bool(target.matrix_shapes) and not target.workgroup_matrices,
    ),
    Knob(
        "Attention in registers",
        ("portable_attention",),
        _each((4, 128), (8, 64), (8, 128), (16, 128)),
        ("float32 attention", "float32 attention's gradient"),
    ),
    Knob("Depthwise convolutions", ("depthwise_strip",), _each((4, 16), (4, 32)), ("depthwise",)),
    Knob("Scans", ("scanned_run",), _each(4, 8), ("scan",)),
    Knob(
        "Sorts",
        ("radix_tile",),
        _each((8, 8), (8, 16)),
        ("sort", "long sort"),
        lambda target: bool(target.subgroup_size),
    ),
)


def subgroups(sizes: Sequence[int]) -> Knob:
    cases = (*_ROWS, "sort", "decoding", "product", "attention")
    return Knob("Subgroups", ("subgroup_size",), _each(*sizes), cases, lambda target: len(sizes) > 1)


def choose(bench: Bench, model: DeviceModel, family: DeviceModel, knob: Knob, cases: Cases) -> DeviceModel:
    """The model with the best of its own value, its family's and the knob's."""
    if not knob.applies(bench.target_for(model)):
        return model
    known = [tuple(getattr(each, field) for field in knob.fields) for each in (model, family)]
    models = {
        value: replace(model, **dict(zip(knob.fields, value, strict=True)))
        for value in (*known, *knob.values)
    }
    trials = [
        Trial(cases[name], target, f"with {knob.fields[0]} {' '.join(map(str, value))}")
        for value, target in zip(models, map(bench.target_for, models.values()), strict=True)
        for name in knob.cases
    ]
    outcomes = iter(bench.run(trials))
    found = {each: [next(outcomes) for _ in knob.cases] for each in models.values()}
    working = {each: own for each, own in found.items() if not any(outcome.fault for outcome in own)}
    if not working:
        bench.remarks.append(
            f"{knob.title}: every size fails, so nothing changes. Run `vktrace info --check`."
        )
        return model
    (first, usual), *rivals = working.items()
    gains = {each: _gain(own, usual) for each, own in rivals}
    return max((each for each in gains if gains[each] > LEAST_GAIN), key=gains.__getitem__, default=first)


def _gain(outcomes: list[Outcome], usual: list[Outcome]) -> float:
    pairs = list(zip(outcomes, usual, strict=True))
    if any(new.spills > old.spills or new.times[0] > MOST_LOSS * old.times[0] for new, old in pairs):
        return 0
    return statistics.geometric_mean(old.times[0] / new.times[0] for new, old in pairs)


def for_registers(model: DeviceModel, bench: Bench, rates: Rates) -> DeviceModel:
    """Lets an invocation hold as many totals as it does in the fastest tile of registers or of matrices.

    A family that was thought to have fewer registers is too cautious in its other sizes as well. So a device
    with as many as the H100 starts from that card's sizes, the only ones that were fitted to whole programs.
    """
    subgroup = bench.target_for(model).subgroup_size or 1
    totals = max(
        tile.part_size // (1 if tile.template == REGISTERS else subgroup)
        for tile in fastest_tiles(model)
        if tile.template == REGISTERS or (tile.template == KHR and model.uses_matrices)
    )
    if totals <= model.most_totals:
        return model
    if totals < H100.most_totals:
        return replace(model, most_totals=totals, usual_totals=max(model.usual_totals, totals // 2))
    kept = ("name", "tiles", "memory_wait", "subgroup_size", "uses_matrices", *rates.fields())
    return replace(H100, **{field: getattr(model, field) for field in kept})
