"""Runs JAX's own tests with the plugin and on JAX's CPU, and counts against what passes on the CPU.

    git clone --depth 1 --branch jax-v0.10.2 https://github.com/jax-ml/jax /tmp/jax  # the installed version
    python -m tests.jax_plugin.run_jax_tests /tmp/jax --output /tmp/results

The output folder gets `report.txt`, with the counts and every failure, and a line for each case in
`vulkan.jsonl` and `cpu.jsonl`. JAX's tests need `absl-py`, `hypothesis`, `rich` and `scipy`.
"""

import argparse
import os
import re
import sys
import tempfile
import time
import zlib
from pathlib import Path

from tests.jax_plugin.jax_suite import records, report
from tests.jax_plugin.jax_suite.pool import Pool
from tests.jax_plugin.jax_suite.worker import Settings

FILES = [
    *("lax", "lax_autodiff", "lax_vmap", "lax_control_flow", "lax_numpy", "lax_numpy_operators"),
    *("lax_numpy_reducers", "lax_numpy_indexing", "lax_numpy_einsum", "batching", "nn", "random"),
    *("random_lax", "image", "ode", "debugging_primitives", "python_callback"),
    *("linalg", "fft", "lax_scipy", "lax_scipy_special_functions", "scipy_stats", "scipy_signal"),
]
# Of a time limit, the plugin gets this much, and the CPU the rest.
PLUGINS_SHARE = 0.8


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("checkout", type=Path, help="a checkout of jax-ml/jax")
    add("--output", type=Path, help="the folder for results (default: a new temporary one)")
    add("--files", nargs="+", default=FILES, metavar="NAME", help="test files, without `_test.py`")
    add("--match", default="", metavar="REGEX", help="run only the cases whose names have a match")
    add("--cases", type=int, default=3, help="how many cases JAX generates for each test (default: 3)")
    add("--workers", type=int, default=os.cpu_count(), help="processes (default: one for each core)")
    add("--time-limit", type=float, default=float("inf"), metavar="SECONDS", help="then report what has run")
    add("--case-limit", type=float, default=120, metavar="SECONDS", help="then a case counts as hanging")
    add("--baseline", type=Path, metavar="FILE", help="the CPU's results, read if there, and added to")
    add("--resume", action="store_true", help="keep the plugin's results that are in the output folder")
    return parser.parse_args(arguments)


def run_on(platform, options, path, deadline, priority):
    """Run the cases that `path` has no record of, in the order of `priority`. Returns all cases' names."""
    settings = Settings(platform, options.checkout.resolve() / "tests", options.cases, options.output)
    with Pool(settings, options.workers, options.case_limit, deadline) as pool:
        names = [name for name in pool.list_cases(options.files) if re.search(options.match, name)]
        pending = sorted(set(names) - set(records.read(path, options.cases)), key=priority)
        print(f"{platform}: {len(pending)} of {len(names)} cases to run", flush=True)
        for record in pool.run_cases(pending):
            records.append(path, record, options.cases)
    return names


def main(arguments=None):
    options, start = parse_arguments(arguments), time.monotonic()
    for name in options.files:
        if not (path := options.checkout / "tests" / f"{name}_test.py").is_file():
            sys.exit(f"There is no {path}.")
    options.output = (options.output or Path(tempfile.mkdtemp(prefix="jax-tests-"))).resolve()
    options.output.mkdir(parents=True, exist_ok=True)
    ours, baseline = options.output / "vulkan.jsonl", options.baseline or options.output / "cpu.jsonl"
    if not options.resume:
        ours.unlink(missing_ok=True)

    def shuffled(name):
        """So that a run which is cut short is a fair sample."""
        return zlib.crc32(name.encode())

    names = run_on("vulkan", options, ours, start + PLUGINS_SHARE * options.time_limit, shuffled)
    plugin = records.read(ours, options.cases)

    def failures_first(name):
        return name not in plugin, name in plugin and plugin[name].outcome == "passed", shuffled(name)

    cpu_names = run_on("cpu", options, baseline, start + options.time_limit, failures_first)
    summary, details = report.write_up(names, plugin, cpu_names, records.read(baseline, options.cases))
    (options.output / "report.txt").write_text(f"{summary}\n\n{details}\n")
    print(f"{summary}\n\nEvery failure is in {options.output / 'report.txt'}.")


if __name__ == "__main__":
    main()
