"""Times programs under vktrace and under JAX, checks that they agree, and prints the ratios.

python benchmarks/run.py                      the 18 workloads
python benchmarks/run.py --programs           ordinary programs, in two precisions and through the JAX plugin
python benchmarks/run.py --only NAME ...      these rows, or sets of rows

The exit status is 1 if a row fails or disagrees with JAX.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import report
from catalogue import PROGRAM_SETS, ROWS, SET_OF, SETS
from measuring import CONFIGURATIONS, PEER, Job
from results import Results, Rows, faults, jobs_for
from waves import Runner


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    names = {"choices": [*SETS, *ROWS], "metavar": "NAME"}
    add("--only", nargs="+", **names, help=f"rows, or the sets {', '.join(SETS)}")
    add(
        "--programs", dest="only", action="store_const", const=list(PROGRAM_SETS), help="the sets of programs"
    )
    add("--operations", dest="only", action="store_const", const=["operations"], help="single operations")
    add(
        "--small", action="store_true", help="run programs at tiny sizes, which checks them and times nothing"
    )
    add(
        "--configurations",
        nargs="+",
        choices=CONFIGURATIONS,
        metavar="NAME",
        help=f"some of {', '.join(CONFIGURATIONS)}; by default all but khr, or jax and vktrace for workloads",
    )
    add("--no-peer", action="store_true", help="skip JAX, and so the check of the outputs")
    add(
        "--alone",
        nargs="*",
        **names,
        help="measure these rows, or all, each in a quiet machine and again with a warm cache: "
        "slow, but exact for first calls",
    )
    add("--processes", type=positive, default=min(os.cpu_count() or 1, 16), help="how many compile at once")
    add("--memory", type=positive, default=64, metavar="GIB", help="how much of the device they may fill")
    add("--timeout", type=positive, default=600, metavar="SECONDS", help="when to give a row up")
    add("--profile", action="store_true", help="print each row's kernels to stderr")
    add("--json", type=Path, help="also write the figures to this file, as they come")
    add(
        "--read",
        nargs="+",
        type=Path,
        metavar="JSON",
        help="measure nothing, and report these files' figures",
    )
    add("--chart", type=Path, help="draw the ratios to this file; needs matplotlib")
    return parser


def rows_named(names: list[str]) -> list[str]:
    return list(dict.fromkeys(row for name in names for row in SETS.get(name, [name])))


def measure(jobs: list[Job], alone: list[str], options: argparse.Namespace) -> Rows:
    results = Results(jobs, options.json)
    runner = Runner(
        results, options.processes, options.memory, options.timeout, options.small, options.profile
    )
    for backend in dict.fromkeys(each.backend for each in CONFIGURATIONS.values()):
        own = [job for job in jobs if job.backend == backend]
        for job in [job for job in own if job.configuration == "khr"]:
            row = results.rows[job.row]
            if "ms" in row and not row["uses_nv2"]:
                results.add(job, {"ms": row["ms"]})
                own.remove(job)
        runner.side_by_side([job for job in own if job.row not in alone])
        for job in own:
            if job.row in alone:
                runner.alone(job)
    return results.rows


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    if options.chart and options.no_peer:
        parser.error("--chart draws ratios to JAX, so it cannot go with --no-peer")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json needs the folder {options.json.parent}")
    names = rows_named(options.only or (list(PROGRAM_SETS) if options.small else ["workloads"]))
    if options.small and (fixed := [name for name in names if SET_OF[name] not in PROGRAM_SETS]):
        parser.error(f"--small is for programs, and there is no small size of {', '.join(fixed)}")
    alone = names if options.alone == [] else rows_named(options.alone or [])
    if strangers := [name for name in alone if name not in names]:
        parser.error(f"--alone names rows that are not among those to run: {', '.join(strangers)}")
    jobs = [job for name in names for job in jobs_for(name, options.configurations)]
    jobs = [job for job in jobs if not (options.no_peer and job.backend == PEER)]
    if not jobs:
        parser.error("these rows run only under real JAX, and none of these configurations uses it")

    if options.read:
        rows: Rows = {}
        for path in options.read:
            for name, row in json.loads(path.read_text()).items():
                rows[name] = rows.get(name, {}) | row
    else:
        rows = measure(jobs, alone, options)
    print(report.tables(rows), flush=True)
    for fault in faults(rows):
        print(fault, file=sys.stderr)
    if options.chart:
        report.draw(rows, options.chart)
    return int(bool(faults(rows)))


if __name__ == "__main__":
    sys.exit(main())
