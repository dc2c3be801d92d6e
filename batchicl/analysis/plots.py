"""Plots, drawn without pyplot so that they need no display and leave no global state."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch


def plot_scores(rows: Sequence[dict[str, Any]], path: Path) -> None:
    """A panel for each measure and number of shots, with a group of bars for each task."""
    methods = list(dict.fromkeys(row["method"] for row in rows))
    panels = {
        (name, shots): panel
        for name in ("accuracy", "exact_match", "bleu")
        for shots in sorted({row["shots"] for row in rows})
        if (panel := [row for row in rows if row["shots"] == shots and name in row])
    }
    width = max(7, 2.5 + 0.25 * max(map(len, panels.values())))
    figure = Figure(figsize=(width, 3.2 * len(panels)), layout="constrained")
    for axes, ((name, shots), panel) in zip(
        figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True
    ):
        tasks = list(dict.fromkeys(row["task"] for row in panel))
        bar = 0.85 / len(methods)
        for row in panel:
            method = methods.index(row["method"])
            place = tasks.index(row["task"]) + (method - (len(methods) - 1) / 2) * bar
            bars = axes.bar(place, row[name], bar, yerr=row.get(f"{name}_sd"), color=f"C{method}", ecolor="0.25")
            axes.bar_label(bars, fmt="%.0f", fontsize=7)
        axes.set_xticks(range(len(tasks)), tasks, parse_math=False)
        axes.set_ylabel({"accuracy": "accuracy (%)", "exact_match": "exact match (%)", "bleu": "BLEU"}[name])
        axes.set_ylim(0, None if name == "bleu" else 105)
        axes.spines[["top", "right"]].set_visible(False)
        whiskers = "; whiskers: standard deviation over draws" * any(f"{name}_sd" in row for row in panel)
        axes.set_title(f"{shots} examples{' a class' * (name == 'accuracy')}{whiskers}", fontsize=10, loc="left")
    handles = [Patch(color=f"C{index}", label=method) for index, method in enumerate(methods)]
    figure.legend(handles=handles, loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=120)
