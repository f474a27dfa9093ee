"""The benchmark's figures as Markdown tables and as a chart."""

import statistics
from pathlib import Path

from catalogue import PROGRAM_SETS, SETS
from measuring import CONFIGURATIONS, Figures
from results import Rows, key

# A heading and a format for each figure.
Columns = dict[str, tuple[str, str]]

WORKLOAD_SPEED: Columns = {
    "ms": ("vktrace ms", ".3f"),
    "jax_ms": ("JAX ms", ".3f"),
    "speed": ("JAX / vktrace", ".2f"),
    "target": ("Target ms", ".3f"),
    "khr_ms": ("KHR only ms", ".3f"),
    "plugin_ms": ("Plugin ms", ".3f"),
    "plugin_cost": ("Plugin / vktrace", ".2f"),
    "worst_error": ("Difference", ".0e"),
}
PROGRAM_SPEED: Columns = {
    "tf32_ms": ("vktrace ms, TF32", ".3f"),
    "jax_ms": ("JAX ms", ".3f"),
    "speed": ("JAX / vktrace", ".2f"),
    "target": ("Target ms", ".3f"),
    "ms": ("vktrace ms, float32", ".3f"),
    "jax_highest_ms": ("JAX ms, float32", ".3f"),
    "float32_speed": ("JAX / vktrace, float32", ".2f"),
    "khr_ms": ("KHR only ms, float32", ".3f"),
    "plugin_ms": ("Plugin ms", ".3f"),
    "plugin_cost": ("Plugin / vktrace", ".2f"),
    "worst_error": ("Difference", ".0e"),
}
LIBRARY_SPEED: Columns = {
    "plugin_ms": ("Plugin ms", ".3f"),
    "jax_ms": ("JAX ms", ".3f"),
    "speed": ("JAX / plugin", ".2f"),
    "target": ("Target ms", ".3f"),
    "jax_highest_ms": ("JAX ms, float32", ".3f"),
    "worst_error": ("Difference", ".0e"),
}
COSTS: Columns = {
    "first_call_s": ("First call s", ".2f"),
    "warm_call_s": ("With a warm cache s", ".2f"),
    "tf32_first_call_s": ("First call s, TF32", ".2f"),
    "plugin_first_call_s": ("Plugin's first call s", ".2f"),
    "jax_first_call_s": ("JAX's first call s", ".2f"),
    "first_call_share": ("First call / JAX's", ".2f"),
    "quiet": ("Machine", "s"),
    "memory_mib": ("Memory MiB", ".0f"),
    "dispatches": ("Dispatches", "d"),
    "tf32_dispatches": ("Dispatches, TF32", "d"),
}
# The ratios that are summed up, and how to find the worst of each.
WORST = {"speed": min, "float32_speed": min, "plugin_cost": max, "first_call_share": max}


def _with_ratios(row: Figures) -> Figures:
    """A row's speed is that of the configuration which may round as JAX does by default."""
    main = "plugin" if row["set"] == "libraries" else "tf32" if row["set"] in PROGRAM_SETS else "vktrace"
    quotients = {
        "speed": ("jax_ms", key(main, "ms")),
        "float32_speed": ("jax_highest_ms", "ms"),
        "plugin_cost": ("plugin_ms", key(main, "ms")),
        "first_call_share": (key(main, "first_call_s"), "jax_first_call_s"),
    }
    derived = {name: row[a] / row[b] for name, (a, b) in quotients.items() if a in row and b in row}
    errors = [row.get(key(each, "error")) for each in ("vktrace", "tf32", "plugin", "khr")]
    derived["worst_error"] = max((error for error in errors if error is not None), default=None)
    derived["quiet"] = "quiet" if any(key(each, "alone") in row for each in CONFIGURATIONS) else "busy"
    return row | derived


def _column(rows: Rows, figure: str) -> dict[str, float]:
    return {name: row[figure] for name, row in rows.items() if row.get(figure) is not None}


def _table(rows: Rows, columns: Columns) -> str:
    shown = [each for each in columns if _column(rows, each)]
    lines = [
        f"| Workload | {' | '.join(columns[each][0] for each in shown)} |",
        f"|---{'|--:' * len(shown)}|",
    ]
    for name, row in rows.items():
        cells = ("" if row.get(each) is None else format(row[each], columns[each][1]) for each in shown)
        mark = " **wrong**" if row.get("wrong") else " **failed**" if row.get("failed") else ""
        lines.append(f"| `{name}`{mark} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _summary(rows: Rows, columns: Columns) -> str:
    lines = []
    for ratio, find_worst in WORST.items():
        if ratio in columns and (found := _column(rows, ratio)):
            worst = find_worst(found, key=found.__getitem__)
            mean, median = statistics.geometric_mean(found.values()), statistics.median(found.values())
            lines.append(
                f"| {columns[ratio][0]} | {len(found)} of {len(rows)} | {mean:.2f} | {median:.2f} "
                f"| {found[worst]:.2f}, `{worst}` |"
            )
    heading = ["| Ratio | Rows | Geometric mean | Median | Worst |", "|---|--:|--:|--:|---|"]
    return "\n".join(heading + lines) if lines else ""


def _means_of_targets(rows: Rows) -> str:
    speeds = {name: speed for name, speed in _column(rows, "speed").items() if rows[name]["target"]}
    others = [speed for name, speed in speeds.items() if name != "mlp_b1"]
    if not others:
        return ""
    return (
        f"The geometric mean of the {len(speeds)} rows with a target is "
        f"{statistics.geometric_mean(speeds.values()):.2f} times JAX's speed, "
        f"and {statistics.geometric_mean(others):.2f} without `mlp_b1`."
    )


def tables(rows: Rows) -> str:
    devices = [row.get(key(each, "device")) for each in CONFIGURATIONS for row in rows.values()]
    blocks = ["\n".join(dict.fromkeys(filter(None, devices)))]
    for title in SETS:
        if own := {name: _with_ratios(row) for name, row in rows.items() if row["set"] == title}:
            programs = PROGRAM_SPEED if title in PROGRAM_SETS else WORKLOAD_SPEED
            speed = LIBRARY_SPEED if title == "libraries" else programs
            blocks += [f"## {title.capitalize()}", _table(own, speed), _summary(own, speed | COSTS)]
            blocks += [_means_of_targets(own) if title == "workloads" else "", _table(own, COSTS)]
    return "\n\n".join(filter(None, blocks))


def draw(rows: Rows, path: Path) -> None:
    """Bars from 1 on a logarithmic axis, so that half the speed is as long as twice the speed."""
    import matplotlib
    from matplotlib.figure import Figure

    found = _column({name: _with_ratios(row) for name, row in rows.items()}, "speed")
    if not found:
        raise SystemExit("There is nothing to draw: no row was timed under both JAX and vktrace.")
    names = sorted(found, key=found.__getitem__)
    speeds = [found[name] for name in names]
    figure = Figure(figsize=(7, 0.9 + 0.26 * len(names)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="vktrace's speed, in multiples of JAX's on CUDA")
    colours = ["#2a6fb0" if speed >= 1 else "#c8553d" for speed in speeds]
    bars = axes.barh(names, [speed - 1 for speed in speeds], left=1, color=colours)
    axes.bar_label(bars, [f"{speed:.2f}" for speed in speeds], padding=3)
    ticks = [2.0**power for power in range(-6, 9)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set(xlim=(min(*speeds, 1) / 1.6, max(*speeds, 1) * 1.7), ymargin=0.01)
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "vktrace"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
