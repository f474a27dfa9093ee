"""Decides what is measured for each row, gathers the figures as they come, and checks the outputs."""

import json
import sys
import threading
from collections.abc import Collection, Iterable
from pathlib import Path

from cases import Sample, differences
from catalogue import PROGRAM_SETS, ROWS, SET_OF
from measuring import PEER, Figures, Job

# The figures of each row, by its name.
Rows = dict[str, Figures]

# Where a row has no float32 product, the configuration on the left would only repeat that on the right.
_SAME_WITHOUT_PRODUCTS = {"jax_highest": "jax", "tf32": "vktrace"}
_TRUE_FLOAT32 = ("jax_highest", "vktrace", "khr")


def key(configuration: str, figure: str) -> str:
    return figure if configuration == "vktrace" else f"{configuration}_{figure}"


def jobs_for(name: str, configurations: Collection[str] | None) -> list[Job]:
    """The jobs of a row: its set's usual ones, or all that it can run of `configurations`."""
    if configurations is None:
        programs = SET_OF[name] in PROGRAM_SETS
        configurations = (
            ("jax", "jax_highest", "vktrace", "tf32", "plugin") if programs else ("jax", "vktrace")
        )
    if not ROWS[name].float32_products:
        configurations = [_SAME_WITHOUT_PRODUCTS.get(each, each) for each in configurations]
    jobs = [Job(name, each) for each in dict.fromkeys(configurations)]
    return [job for job in jobs if SET_OF[name] != "libraries" or job.backend.library == "jax"]


def faults(rows: Rows) -> list[str]:
    return [
        f"{kind}: {name}, {configuration}: {text}"
        for name, row in rows.items()
        for kind, field in (("FAILED", "failed"), ("WRONG RESULT", "wrong"))
        for configuration, text in row.get(field, {}).items()
    ]


class Results:
    """Several threads may add to it."""

    def __init__(self, jobs: Iterable[Job], path: Path | None) -> None:
        self.rows: Rows = {}
        self._path, self._lock = path, threading.RLock()
        # Each row's outputs are compared with the most exact that JAX gives.
        self._references: dict[str, Job] = {}
        self._samples: dict[Job, list[Sample]] = {}
        for job in jobs:
            self.rows[job.row] = {"set": SET_OF[job.row], "target": ROWS[job.row].target}
            if job.backend == PEER and (
                job.row not in self._references or job.configuration == "jax_highest"
            ):
                self._references[job.row] = job
        self._save()

    def add(self, job: Job, figures: Figures) -> None:
        names = [job.configuration]
        if SET_OF[job.row] in PROGRAM_SETS and not ROWS[job.row].float32_products:
            names += [other for other, same in _SAME_WITHOUT_PRODUCTS.items() if same == job.configuration]
        with self._lock:
            self.rows[job.row] |= {key(name, each): figures[each] for name in names for each in figures}
            self._save()

    def add_first_call(self, job: Job, figures: Figures, outputs: list[Sample]) -> None:
        with self._lock:
            self.add(job, figures)
            if reference := self._references.get(job.row):
                self._samples[job] = outputs
                if reference in self._samples:
                    for other in [
                        each for each in self._samples if each.row == job.row and each != reference
                    ]:
                        self._check(other, reference)

    def fail(self, job: Job, message: str) -> None:
        self._note(job, "failed", message.partition("\n")[0][:300])

    def has_failed(self, job: Job) -> bool:
        return job.configuration in self.rows[job.row].get("failed", {})

    def _check(self, job: Job, reference: Job) -> None:
        exact = job.configuration in _TRUE_FLOAT32 and reference.configuration in _TRUE_FLOAT32
        rounded = ROWS[job.row].float32_products and not exact
        found = differences(self._samples.pop(job), self._samples[reference], rounded)
        errors, tolerances = map(list, zip(*found, strict=True))
        self.add(job, {"error": max(errors), "errors": errors, "tolerances": tolerances})
        # JAX's own difference between its precisions is kept as a yardstick, and not judged.
        if job.backend != PEER and not all(each.acceptable for each in found):
            texts = [
                f"part {number} differs by {each.error:.1e}, and may by {each.tolerance:.1e}"
                for number, each in enumerate(found)
                if not each.acceptable
            ]
            self._note(job, "wrong", "; ".join(texts))

    def _note(self, job: Job, field: str, text: str) -> None:
        print(f"{job.configuration} {job.row} {field}: {text}", file=sys.stderr)
        with self._lock:
            self.rows[job.row].setdefault(field, {})[job.configuration] = text
            self._save()

    def _save(self) -> None:
        if self._path:
            # A run that is killed leaves a whole file.
            draft = self._path.with_name(self._path.name + ".part")
            draft.write_text(json.dumps(self.rows, indent=1))
            draft.replace(self._path)
