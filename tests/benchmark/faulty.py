"""The benchmark's command, with a set of rows that go wrong in every way. Its workers import this too."""

import os
import sys
import time
from pathlib import Path

import catalogue
import run
from cases import Case

import vktrace


def row(mishap):
    def make(lib, small):
        step = (mishap() if lib is vktrace else None) or 1
        return Case(lib.jit(lambda x: x + step), (lib.numpy.ones(4),), 0.0)

    return catalogue.Row(make, None)


def run_out_of_memory_once():
    trace = Path("ran out of memory")
    if not trace.exists():
        trace.touch()
        raise MemoryError


FAULTY = {
    "before_the_crash": row(lambda: None),
    "crashes": row(lambda: os._exit(3)),
    "raises": row(lambda: 1 / 0),
    "hangs": row(lambda: time.sleep(1000)),
    "crowded": row(run_out_of_memory_once),
    "wrong": row(lambda: 2),
    "last": row(lambda: None),
}
catalogue.SETS["faulty"] = catalogue.PROGRAM_SETS["faulty"] = FAULTY
catalogue.ROWS.update(FAULTY)
catalogue.SET_OF.update(dict.fromkeys(FAULTY, "faulty"))

if __name__ == "__main__":
    sys.exit(run.main())
