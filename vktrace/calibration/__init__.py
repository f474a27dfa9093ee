"""Measures a device, and makes a model of it from that of its family."""

import time
from dataclasses import replace

from tqdm import tqdm

from vktrace.calibration import products, rates, sizes
from vktrace.calibration.bench import Bench
from vktrace.calibration.cases import Cases
from vktrace.compiler.device_model import DeviceModel

__all__ = ["calibrate"]


def calibrate(bench: Bench, family: DeviceModel, patience: float) -> DeviceModel:
    """After `patience` seconds, the sizes that are still untried stay as they are."""
    deadline = time.monotonic() + patience
    with tqdm(total=3 + products.RUNGS + len(sizes.KNOBS), bar_format="{l_bar}{bar}| {elapsed}") as bar:
        bar.set_description("Memory and arithmetic")
        measured = rates.measure(bench, family)
        cases, model = Cases(measured, bench.target_for(family)), replace(family, **measured.fields())
        bar.update()

        bar.set_description("Subgroups")
        model = sizes.choose(bench, model, family, sizes.subgroups(bench.subgroup_sizes), cases)
        bar.update()

        bar.set_description("Tiles")
        curves = products.measure(bench, model, measured, bar.update)
        model = sizes.for_registers(products.with_tiles(model, curves, bench, measured), bench, measured)

        bar.set_description(sizes.UNROLLING.title)
        model = sizes.choose(bench, model, family, sizes.UNROLLING, cases)
        if model.uses_matrices and model.slices_per_round != family.slices_per_round:
            if again := products.measure_matrices_again(bench, model, measured):
                model = products.with_tiles(model, curves | again, bench, measured)
            else:
                model = replace(model, slices_per_round=family.slices_per_round)
        bar.update()

        for knob in sizes.KNOBS:
            bar.set_description(knob.title)
            if time.monotonic() < deadline:
                model = sizes.choose(bench, model, family, knob, cases)
            else:
                bench.remarks.append(f"{knob.title}: not tried, because time ran out.")
            bar.update()
        bar.set_description("Calibrated")
    return model
