"""The benchmark's figures as Markdown tables and as a chart."""

import statistics
from pathlib import Path
from typing import Any

Rows = dict[str, dict[str, Any]]

SPEED = {
    "ms": ("vktrace ms", ".3f"),
    "jax_ms": ("JAX ms", ".3f"),
    "speed": ("JAX / vktrace", ".2f"),
    "target": ("Target ms", ".3f"),
    "khr_ms": ("KHR only ms", ".3f"),
    "error": ("Difference", ".0e"),
}
COSTS = {
    "first_call_s": ("First call s", ".2f"),
    "warm_call_s": ("With a warm cache s", ".2f"),
    "jax_first_call_s": ("JAX's first call s", ".2f"),
    "memory_mib": ("Memory MiB", ".0f"),
    "dispatches": ("Dispatches", "d"),
}


def _table(rows: Rows, columns: dict[str, tuple[str, str]]) -> str:
    shown = [key for key in columns if any(row.get(key) is not None for row in rows.values())]
    lines = [f"| Workload | {' | '.join(columns[key][0] for key in shown)} |", f"|---{'|--:' * len(shown)}|"]
    for name, row in rows.items():
        cells = ("" if row.get(key) is None else format(row[key], columns[key][1]) for key in shown)
        lines.append(f"| `{name}` | {' | '.join(cells)} |")
    return "\n".join(lines)


def _means(rows: Rows) -> str:
    speeds = {name: row["speed"] for name, row in rows.items() if row["target"] and "speed" in row}
    others = [speed for name, speed in speeds.items() if name != "mlp_b1"]
    if not others:
        return ""
    return (
        f"The geometric mean of the {len(speeds)} rows with a target is "
        f"{statistics.geometric_mean(speeds.values()):.2f} times JAX's speed, "
        f"and {statistics.geometric_mean(others):.2f} without `mlp_b1`."
    )


def tables(rows: Rows) -> str:
    return "\n\n".join(filter(None, [_table(rows, SPEED), _means(rows), _table(rows, COSTS)]))


def draw(rows: Rows, path: Path) -> None:
    """Bars from 1 on a logarithmic axis, so that half the speed is as long as twice the speed."""
    import matplotlib
    from matplotlib.figure import Figure

    names = sorted(rows, key=lambda name: rows[name]["speed"])
    speeds = [rows[name]["speed"] for name in names]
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
