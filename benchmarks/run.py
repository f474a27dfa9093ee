"""Times each workload under vktrace and under JAX, checks that they agree, and prints the ratios.

python benchmarks/run.py [--only NAME ... | --operations] [--no-peer] [--profile] [--json FILE] [--chart FILE]
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import report
from measuring import CASES, Measured, measure_all
from operations import OPERATIONS
from workloads import WORKLOADS

# The workloads whose first call is also timed with a warm disk cache.
LARGE = ("gpt2_forward", "gpt2_grad", "resnet50_b1", "vit_train")


def apart(
    library: str, names: Sequence[str], profile: bool = False, **environment: str
) -> tuple[str, dict[str, Measured]]:
    """Measure in a new process. Even an idle context of the other library would add to short calls."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_all, library, names, environment, profile).result()


def relative_error(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    """The worst over the outputs. It is NaN if any of them is."""
    norm = np.linalg.norm
    return float(np.max([norm((a - b).ravel()) / norm(b.ravel()) for a, b in zip(ours, theirs, strict=True)]))


def add_cold_and_warm(
    names: Sequence[str], rows: report.Rows, profile: bool
) -> tuple[str, dict[str, Measured]]:
    """Each large workload starts from an empty cache of its own, and the driver's own cache is off."""
    found = {}
    for batch in (
        [name for name in names if name not in LARGE],
        *([name] for name in names if name in LARGE),
    ):
        if not batch:
            continue
        with tempfile.TemporaryDirectory() as folder:
            cache = {
                "VKTRACE_CACHE_DIR": folder,
                "__GL_SHADER_DISK_CACHE": "0",
                "MESA_SHADER_CACHE_DISABLE": "true",
            }
            title, cold = apart("vktrace", batch, profile, **cache)
            found |= cold
            if batch[0] in LARGE:
                warm = apart("vktrace", batch, False, **cache)[1][batch[0]]
                rows[batch[0]]["warm_call_s"] = warm.figures["first_call_s"]
    return title, found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(WORKLOADS), metavar="NAME")
    parser.add_argument(
        "--operations",
        dest="only",
        action="store_const",
        const=list(OPERATIONS),
        help="time single operations",
    )
    parser.add_argument("--no-peer", action="store_true", help="skip JAX, and so the check of the outputs")
    parser.add_argument("--profile", action="store_true", help="print each workload's kernels to stderr")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--chart", type=Path, help="draw the ratios to this file; needs matplotlib")
    options = parser.parse_args()
    if options.chart and options.no_peer:
        parser.error("--chart draws ratios to JAX, so it cannot go with --no-peer")

    rows: report.Rows = {name: {"target": CASES[name][1]} for name in options.only}
    title, ours = add_cold_and_warm(list(rows), rows, options.profile)
    with_nv2 = [name for name in rows if ours[name].figures["uses_nv2"]]
    without_nv2 = apart("vktrace", with_nv2, VKTRACE_MATMUL="khr")[1] if with_nv2 else {}
    peer_title, theirs = ("", {}) if options.no_peer else apart("jax", list(rows))
    for name, row in rows.items():
        khr = without_nv2.get(name, ours[name])
        row |= ours[name].figures | ({"khr_ms": khr.figures["ms"]} if with_nv2 else {})
        if peer := theirs.get(name):
            row |= {"jax_ms": peer.figures["ms"], "jax_first_call_s": peer.figures["first_call_s"]}
            row["speed"] = row["jax_ms"] / row["ms"]
            row["error"] = float(np.max([relative_error(x.outputs, peer.outputs) for x in (ours[name], khr)]))

    print(f"{title}\n{peer_title}\n\n{report.tables(rows)}")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    if options.chart:
        report.draw(rows, options.chart)
    wrong = [name for name, row in rows.items() if not row.get("error", 0) <= row["tolerance"]]
    if wrong:
        print(f"WRONG RESULT: {', '.join(wrong)}", file=sys.stderr)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
