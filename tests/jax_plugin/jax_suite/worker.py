"""The process that runs cases, one at a time, so that a crash costs only the case in hand."""

import faulthandler
import functools
import importlib
import itertools
import os
import re
import sys
import time
import traceback
import unittest
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.jax_plugin.jax_suite.records import Record

# JAX keeps every program that it has compiled.
CASES_BETWEEN_CLEARING = 200
MAX_MESSAGE_LENGTH = 6000
# Sent ahead of each answer, once the imports are done.
LOADED = "loaded"
# These check which of a function's branches a platform's name selects, so no other can stand in for it.
ABOUT_A_PLATFORM = re.compile(r"platform_dependent")


class Settings(NamedTuple):
    platform: str
    tests: Path
    cases: int
    x64: bool
    output: Path


def serve(connection, settings):
    """Answer `("list", file)` with the names of its cases, and `("run", name)` with a `Record`."""
    try:
        jax, utilities = _start(settings)
    except Exception:
        connection.send(RuntimeError(f"JAX did not start on {settings.platform}:\n{traceback.format_exc()}"))
        return
    for count in itertools.count(1):
        request, subject = connection.recv()
        try:
            cases = _cases_of(subject.partition(":")[0])
            connection.send(LOADED)
            connection.send(list(cases) if request == "list" else _run(subject, cases[subject], utilities))
        except Exception as error:
            connection.send(Record(subject, "failed", f"{type(error).__name__}: {error}"))
        if count % CASES_BETWEEN_CLEARING == 0:
            jax.clear_caches()


def _start(settings):
    log = os.open(settings.output / f"{settings.platform}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    for stream in (1, 2):
        os.dup2(log, stream)
    faulthandler.enable()
    os.environ["JAX_PLATFORMS"] = "cpu" if settings.platform == "cpu" else f"{settings.platform},cpu"
    os.environ["JAX_NUM_GENERATED_CASES"] = str(settings.cases)
    os.environ["JAX_ENABLE_X64"] = str(int(settings.x64))
    # JAX's tests read the command line, and Hypothesis writes to the working directory.
    sys.argv, sys.dont_write_bytecode = sys.argv[:1], True
    sys.path[:] = [*map(os.path.abspath, sys.path), str(settings.tests)]
    os.chdir(settings.output)
    jax, utilities = map(importlib.import_module, ("jax", "jax._src.test_util"))
    # JAX's wheel leaves out a few modules that only its tests import.
    jax._src.__path__.append(str(settings.tests.parent / "jax" / "_src"))
    assert jax.default_backend() == settings.platform
    # The CPU gets one device too, so cases that need several are skipped on both platforms.
    utilities.request_cpu_devices = lambda count: None
    return jax, utilities


@functools.cache
def _cases_of(file):
    def flattened(suite):
        return (
            [x for each in suite for x in flattened(each)]
            if isinstance(suite, unittest.TestSuite)
            else [suite]
        )

    suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(f"{file}_test"))
    return {f"{file}:{type(case).__name__}.{case._testMethodName}": case for case in flattened(suite)}


def _run(name, case, utilities):
    start = time.monotonic()
    outcome, message = _attempt(case)
    # Some tests run only on the platforms that they list. Only that list is deceived, and the work
    # still runs on the plugin. All other tests keep the CPU's tolerances.
    ran_as = ""
    if utilities.device_under_test() != "cpu" and not ABOUT_A_PLATFORM.search(name):
        for platform in "gpu", "cpu":
            if outcome == "skipped":
                with mock.patch.object(utilities, "_get_device_tags", return_value={platform}):
                    (outcome, message), ran_as = _attempt(case), platform
    arguments = re.sub(r" at 0x[0-9a-f]+", "", case.id().partition(case._testMethodName)[2]).strip()
    return Record(name, outcome, message, arguments[:1000], round(time.monotonic() - start, 2), ran_as)


class _Result(unittest.TestResult):
    """Keeps the exception itself, with its causes, and of the traceback only the places."""

    def _exc_info_to_string(self, error, test):
        frames = traceback.extract_tb(error[2])
        shown = [frame for frame in frames[:-3] if frame.filename.endswith("_test.py")] + frames[-3:]
        places = [f"    {os.path.basename(frame.filename)}:{frame.lineno}: {frame.line}" for frame in shown]
        messages, exception = [], error[1]
        while exception is not None and len(messages) < 4:
            messages.append(f"{type(exception).__name__}: {str(exception).strip()[:MAX_MESSAGE_LENGTH]}")
            exception = exception.__cause__ or exception.__context__
        return "\n".join(["\nafter ".join(messages), *places])


def _attempt(case):
    result = _Result()
    unittest.TestSuite([whole := type(case)(case._testMethodName)]).run(result)
    if any(skipped is whole for skipped, _ in result.skipped):
        # A case that is skipped in its set-up leaves its cache behind, and is then failed for that.
        importlib.import_module("jax._src.compilation_cache").reset_cache()
        return "skipped", result.skipped[0][1]
    if problems := result.errors + result.failures:
        return "failed", problems[0][1]
    if result.unexpectedSuccesses:
        return "failed", "It passed, but was expected to fail."
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")
