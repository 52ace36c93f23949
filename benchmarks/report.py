"""Writes results as a table, as JSON and as a chart."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

Row = dict[str, Any]  # the results of one contender in one case

_OUR_COLOUR = "#2a6fbb"
_PEER_COLOUR = "#b0b0b0"
_PACKAGES = (
    "nvidia-dali-cuda120",
    "nvidia-dali-cuda130",
    "torch",
    "tensorflow",
    "jax",
    "grain",
    "h5py",
    "numpy",
    "llvmlite",
)


def describe_machine() -> dict[str, Any]:
    """The hardware, and the versions of the packages that bear on speed."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    facts = {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "python": platform.python_version(),
    }
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        facts["gpus"] = subprocess.check_output(query, text=True).splitlines()
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def format_table(rows: list[Row]) -> str:
    lines = [
        "| Case | Contender | Best setting | Samples/s | Range | Ratio | Stored GB/s "
        "| CPU ms/sample | Peak GB |",
        "|---|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        cells = [
            row["case"],
            row["contender"],
            row["setting"],
            f"{row['samples_per_second']:,.1f}",
            f"{min(row['rounds']):,.1f} to {max(row['rounds']):,.1f}",
            f"{row['ratio']:.1f}" if row["ratio"] else "",
            f"{row['stored_gb_per_second']:.2f}",
            f"{row['cpu_ms_per_sample']:.3f}",
            f"{row['peak_memory_gb']:.1f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def write(folder: Path, about: dict[str, Any], rows: list[Row]) -> None:
    """Write the results. Each file is replaced at once, so a killed run leaves a whole one."""
    folder.mkdir(parents=True, exist_ok=True)
    texts = {
        "results.md": f"{format_table(rows)}\n\n{format_facts(about)}\n",
        "results.json": json.dumps({"run": about, "results": rows}, indent=1),
    }
    for name, text in texts.items():
        (folder / "partial").write_text(text)
        (folder / "partial").replace(folder / name)


def format_facts(about: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in about.items())


def draw_charts(folder: Path, rows: list[Row]) -> None:
    if importlib.util.find_spec("matplotlib"):
        _draw_rates(folder / "results.png", rows)
        _draw_ratios(folder / "speed.png", rows)


def _draw_rates(path: Path, rows: list[Row]) -> None:
    """A panel for each case, with a bar for each loader and the range of its rounds."""
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(row["case"] for row in rows))
    shown = [row for row in rows if not re.search("limit|host feed", row["contender"])]
    figure = Figure(figsize=(8, 0.3 * len(shown) + 0.8 * len(cases)), layout="constrained")
    for case, [axes] in zip(cases, figure.subplots(len(cases), squeeze=False), strict=True):
        case_rows = [row for row in reversed(shown) if row["case"] == case]
        names = [row["contender"] for row in case_rows]
        rates = [row["samples_per_second"] for row in case_rows]
        below = [row["samples_per_second"] - min(row["rounds"]) for row in case_rows]
        above = [max(row["rounds"]) - row["samples_per_second"] for row in case_rows]
        colours = [_OUR_COLOUR if name.startswith("dali_cosmo") else _PEER_COLOUR for name in names]
        bars = axes.barh(names, rates, xerr=[below, above], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(f"{case}, samples/s", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _draw_ratios(path: Path, rows: list[Row]) -> None:
    """One bar for each case, as the README shows it: our speed over that of the fastest peer."""
    from matplotlib.figure import Figure

    ours = [row for row in reversed(rows) if row["contender"] == "dali_cosmo" and row["ratio"]]
    if not ours:
        return
    figure = Figure(figsize=(7, 0.9 + 0.28 * len(ours)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [row["case"] for row in ours], [row["ratio"] for row in ours], color=_OUR_COLOUR
    )
    axes.bar_label(bars, fmt="{:.1f}\u00d7", padding=3)
    axes.axvline(1, color="#404040", linestyle="--", linewidth=1)
    axes.set_xlabel("Times as fast as the best PyTorch DataLoader (dashed)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
