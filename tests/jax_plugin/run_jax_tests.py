"""Runs JAX's own tests with the plugin and on JAX's CPU, and counts against what passes on the CPU.

    git clone --depth 1 --branch jax-v0.10.2 https://github.com/jax-ml/jax /tmp/jax  # the installed version
    python -m tests.jax_plugin.run_jax_tests /tmp/jax --output /tmp/results

The output folder gets `report.txt`, with the counts and every failure, and a line for each case in
`vulkan.jsonl` and `cpu.jsonl`. `jax_suite/exclusions.py` lists what may be left out of the count.
JAX's tests need `absl-py`, `hypothesis`, `rich` and `scipy`.
"""

import argparse
import os
import re
import tempfile
import time
import zlib
from pathlib import Path

from tests.jax_plugin.jax_suite import files, records, report
from tests.jax_plugin.jax_suite.pool import Pool
from tests.jax_plugin.jax_suite.worker import Settings

# Of a time limit, the plugin gets this much, and the CPU the rest.
PLUGINS_SHARE = 0.8


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("checkout", type=Path, help="a checkout of jax-ml/jax")
    add("--output", type=Path, help="the folder for results (default: a new temporary one)")
    add(
        "--files",
        nargs="+",
        default=["all"],
        metavar="NAME",
        help="`all`, `numerical`, or files without `_test.py`",
    )
    add("--x64", action="store_true", help="turn JAX's 64-bit types on")
    add(
        "--trust-passes", action="store_true", help="the CPU runs only the cases that the plugin did not pass"
    )
    add("--match", default="", metavar="REGEX", help="run only the cases whose names have a match")
    add("--cases", type=int, default=3, help="how many cases JAX generates for each test (default: 3)")
    add("--workers", type=int, default=os.cpu_count(), help="processes (default: one for each core)")
    add("--time-limit", type=float, default=float("inf"), metavar="SECONDS", help="then report what has run")
    add("--case-limit", type=float, default=120, metavar="SECONDS", help="then a case counts as hanging")
    add("--baseline", type=Path, metavar="FILE", help="the CPU's results, read if there, and added to")
    add("--resume", action="store_true", help="keep the plugin's results that are in the output folder")
    return parser.parse_args(arguments)


def run_on(platform, options, path, deadline, chosen_files, is_wanted):
    """Run the wanted cases that `path` has no record of. Returns the names of all cases, and the records."""
    edition = records.edition(options.cases, options.x64)
    settings = Settings(
        platform, options.checkout.resolve() / "tests", options.cases, options.x64, options.output
    )
    with Pool(settings, options.workers, options.case_limit, deadline) as pool:
        names = [name for name in pool.list_cases(chosen_files) if re.search(options.match, name)]
        pending = set(filter(is_wanted, names)) - set(records.read(path, edition))
        print(f"{platform}: {len(pending)} of {len(names)} cases to run", flush=True)
        # Shuffled, so that a file which is cut short is a fair sample.
        for record in pool.run_cases(sorted(pending, key=lambda name: zlib.crc32(name.encode()))):
            records.append(path, record, edition)
    return names, records.read(path, edition)


def main(arguments=None):
    options, start = parse_arguments(arguments), time.monotonic()
    chosen = files.named(options.checkout / "tests", options.files)
    options.output = (options.output or Path(tempfile.mkdtemp(prefix="jax-tests-"))).resolve()
    options.output.mkdir(parents=True, exist_ok=True)
    ours, baseline = options.output / "vulkan.jsonl", options.baseline or options.output / "cpu.jsonl"
    if not options.resume:
        ours.unlink(missing_ok=True)
    deadline = start + PLUGINS_SHARE * options.time_limit
    names, plugin = run_on("vulkan", options, ours, deadline, chosen, lambda name: True)
    trusted = {
        name: plugin[name] for name in plugin if options.trust_passes and plugin[name].outcome == "passed"
    }

    def needs_the_cpu(name):
        return name not in trusted and (name in plugin or name not in listed)

    listed = set(names)
    cpu_names, cpu = run_on("cpu", options, baseline, start + options.time_limit, chosen, needs_the_cpu)
    summary, details = report.write_up(names, plugin, cpu_names, cpu, trusted)
    (options.output / "report.txt").write_text(f"{summary}\n\n{details}\n")
    print(f"{summary}\n\nEvery failure is in {options.output / 'report.txt'}.")


if __name__ == "__main__":
    main()
