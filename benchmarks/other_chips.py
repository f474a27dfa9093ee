"""Compiles the benchmark's kernels at full size for AMD's, Intel's and Apple's GPUs, and for Metal.

It needs none of them: Mesa's compilers come from Debian's packages, and nothing is run. It needs Linux on
x86-64, apt and a C compiler. The exit status is 1 if, for any chip, a kernel with over 1% of a program's
arithmetic or traffic spills, 2% of all kernels do, or one fails or takes over 5 s to compile.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import catalogue
import platformdirs
from chips import lowering, tiles, verdict
from chips.compilers import CHIPS, USUAL_CHIPS, Compiler, find_shims
from chips.debian import SetupError, Suite
from chips.metal import Translator
from tqdm import tqdm

from vktrace.runtime.vulkan.disk_cache import DiskCache

METAL = "metal"


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, folder = parser.add_argument, platformdirs.user_cache_path("vktrace-drivers")
    add(
        "names",
        nargs="*",
        default=["workloads"],
        help=f"rows of the benchmark, or its sets: {', '.join(catalogue.SETS)}",
    )
    add("--chips", nargs="+", choices=[*CHIPS, METAL], default=[*USUAL_CHIPS, METAL])
    add("--suites", nargs="+", default=["sid", "trixie"], help="of Debian; trixie has Mesa 25.0")
    add(
        "--drivers",
        type=Path,
        default=folder,
        help="holds a folder for each suite, which is fetched if it is missing",
    )
    add("--mirror", help="of Debian, if the system's apt names none")
    add(
        "--tiles",
        action="store_true",
        help="instead, list the cycles of every tile, by which the models choose",
    )
    add("--verbose", action="store_true", help="list every kernel, and not only those that spill")
    options = parser.parse_args(arguments)
    options.names = [row for name in options.names for row in catalogue.SETS.get(name, [name])]
    if unknown := [name for name in options.names if name not in catalogue.ROWS]:
        parser.error(f"the benchmark has no row or set named {', '.join(unknown)}")
    return options


def compilers(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Compiler | Translator]]:
    cache, missing = DiskCache(options.drivers / "statistics"), set(options.chips)
    suites = [Suite(options.drivers, name, options.mirror) for name in options.suites]
    for suite in suites:
        for name in options.chips:
            chip = CHIPS.get(name)
            if chip is None:
                compiler: Compiler | Translator = Translator(suite)
            elif suite.manifest(chip.driver) and (shims := find_shims(chip, [suite, *suites], scratch)):
                compiler = Compiler(chip, suite, shims, cache, scratch)
            else:
                print(f"{name}, {suite.name}: there is no driver for it")
                continue
            missing.discard(name)
            with contextlib.closing(compiler):
                yield f"{name}, {suite.name}, {compiler.driver}", compiler
    if missing:
        raise SetupError(f"None of these suites has a driver for {', '.join(sorted(missing))}.")


def check(title: str, compiler: Compiler | Translator, names: list[str], verbose: bool) -> bool:
    if not compiler.target.float64 and (wide := [name for name in names if catalogue.ROWS[name].needs_x64]):
        print(f"{title}: it has no float64 for {', '.join(wide)}")
        names = [name for name in names if name not in wide]
    uses = [use for name in names for use in verdict.uses_in(name, lowering.lower(name, compiler.target))]
    kernels = tqdm(dict.fromkeys(use.kernel for use in uses), title, leave=False, disable=None)
    built = {kernel: compiler.build(kernel) for kernel in kernels}
    summary = f"{title}: {len(built)} kernels"
    if isinstance(compiler, Compiler):
        spilling, slowest = (
            sum(made.does_spill for made in built.values()),
            max((made.seconds for made in built.values()), default=0),
        )
        summary += f", {spilling} spill, the slowest takes {slowest:.1f} s"
    faults = verdict.faults(uses, built)
    notes = [
        verdict.describe(use, built[use.kernel]) for use in uses if verbose or built[use.kernel].does_spill
    ]
    lines = [
        *(f"  {note}" for note in notes if note not in faults),
        *(f"  FAULT {fault}" for fault in faults),
    ]
    print(summary, *lines, sep="\n", flush=True)
    return not faults


def main(arguments: list[str] | None = None) -> int:
    options, passed = parse(arguments), True
    try:
        with tempfile.TemporaryDirectory() as scratch:
            for title, compiler in compilers(options, Path(scratch)):
                if not options.tiles:
                    passed &= check(title, compiler, options.names, options.verbose)
                elif isinstance(compiler, Compiler):
                    print(title, *tiles.compare(compiler, tiles.every_tile()), sep="\n  ", flush=True)
    except SetupError as error:
        print(error, file=sys.stderr)
        return 2
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
