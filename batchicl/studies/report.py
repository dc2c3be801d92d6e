"""Results over draws, as a table, JSON and a plot."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from batchicl.prediction.accuracy import estimate_share
from batchicl.studies import plots
from batchicl.studies.cells import RunResult, correct, in_scope, measures
from batchicl.utils import drawing

MEAN_OF_TASKS = "(mean)"
_SCORES = ("accuracy", "exact_match", "bleu", "chrf", "field_f1", "macro_f1", "micro_f1", "scope_auroc", "span_f1")
_PLACES = {"log_loss": 3, "brier": 3, "calibration_error": 3, "query_seconds": 3}


class Report:
    """`rows` has a dict for each task, number of shots and method, with means over draws; `cells` has the answers.

    `accuracy_low` and `accuracy_high` are a 90% interval, and `accuracy_sd` the spread of any draws that differ.
    `vs_prompt` is the lead over the plain prompt in points, and
    `vs_prompt_se` its standard error, paired by test row. `order_min` and `order_max` are the plain prompt's extremes
    over orders of the first draw.
    """

    def __init__(
        self,
        cells: Sequence[RunResult],
        reordered: Sequence[RunResult] = (),
        about: Any = None,
        precision: float | None = None,
    ) -> None:
        self.cells = list(cells)
        self.about = about
        groups = _group(cells)
        orders = _group(reordered)
        self.rows = [
            _summary(group, groups.get((task, shots, "prompt")), orders.get((task, shots, method)), precision)
            for (task, shots, method), group in groups.items()
        ]
        self.rows += _means_over_tasks(self.rows)

    def table(self) -> str:
        """Markdown."""
        frame = pd.DataFrame(self.rows)
        frame = frame.round({column: _PLACES.get(column, 1) for column in frame.columns})
        return frame.astype(object).where(frame.notna(), None).to_markdown(index=False, missingval="")

    def plot(self, path: str | os.PathLike[str]) -> None:
        drawing.draw(path, plots.scores, self.rows)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes results.md, results.json and results.png."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "results.md").write_text(self.table() + "\n", encoding="utf-8")
        (folder / "results.json").write_text(json.dumps({"about": self.about, "rows": self.rows}, indent=1))
        drawing.draw(drawing.if_possible(folder / "results.png"), plots.scores, self.rows)


def _group(cells: Sequence[RunResult]) -> dict[tuple[str, int, str], list[RunResult]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[cell.task, cell.shots, cell.method].append(cell)
    return dict(groups)


def _summary(
    cells: list[RunResult], prompt: list[RunResult] | None, reordered: list[RunResult] | None, precision: float | None
) -> dict[str, Any]:
    first = cells[0]
    row: dict[str, Any] = {"task": first.task, "shots": first.shots, "method": first.method}
    measured = [measures(cell, precision) for cell in cells]
    for name in measured[0]:
        values = [each[name] for each in measured]
        row[name] = float(np.mean(values))
        if name == "accuracy":
            rows = len(in_scope(first).truth)
            row["accuracy_low"], row["accuracy_high"] = (
                100 * edge for edge in estimate_share(round(rows * row[name] / 100), rows)[1]
            )
        if name in _SCORES and len(set(values)) > 1:  # equal figures come of too few rows or examples, not of certainty
            row[f"{name}_sd"] = float(np.std(values, ddof=1))
    if prompt and prompt is not cells and len(first.truth) > 1:
        ours, theirs = (np.mean([correct(in_scope(cell)) for cell in group], 0) for group in (cells, prompt))
        lead = 100 * (ours - theirs)
        row |= {"vs_prompt": float(lead.mean()), "vs_prompt_se": float(lead.std(ddof=1) / len(lead) ** 0.5)}
    if reordered:
        scores = [float(100 * correct(in_scope(cell)).mean()) for cell in (first, *reordered)]
        row |= {"order_min": min(scores), "order_max": max(scores)}
    for name in ("fit_seconds", "query_seconds"):
        row[name] = float(np.mean([getattr(cell, name) for cell in cells]))
    return row | {"draws": len(cells), "rows": len(first.truth)}


def _means_over_tasks(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For the methods that ran on every classification task, where there are several."""
    classified = [row for row in rows if "accuracy" in row]
    tasks = {row["task"] for row in classified}
    groups = defaultdict(list)
    for row in classified:
        groups[row["shots"], row["method"]].append(row)
    means = []
    for (shots, method), group in groups.items():
        if len(group) == len(tasks) > 1:
            names = [
                name
                for name in group[0]
                if isinstance(group[0][name], float) and not name.endswith(("_sd", "_se", "_low", "_high"))
            ]
            averages = {name: float(np.mean([row[name] for row in group if name in row])) for name in names}
            means.append({"task": MEAN_OF_TASKS, "shots": shots, "method": method} | averages)
    return means
