"""The report of an evaluation, which averages over draws and is saved as a table, JSON and a plot."""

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

# This stands in the column `task` of a row that averages over tasks.
MEAN_OF_TASKS = "(mean)"
# These measures also get their standard deviation over draws.
_SCORES = ("accuracy", "exact_match", "bleu", "chrf", "field_f1", "macro_f1", "micro_f1", "scope_auroc", "span_f1")
# Columns with these endings describe one task's uncertainty, so they are not averaged over tasks.
_UNCERTAINTY_SUFFIXES = ("_sd", "_se", "_low", "_high")
# The table shows one decimal place, except in these columns, whose values are small.
_DECIMAL_PLACES = {"log_loss": 3, "brier": 3, "calibration_error": 3, "query_seconds": 3}


class Report:
    """A report holds the results of `evaluate`.

    `rows` has a dict for each task, number of shots and method, with each measure's mean over the draws. `cells` has
    the answers of every draw, and `about` describes the model and the options.

    In a row, `accuracy_low` and `accuracy_high` bound a 90% interval, and `accuracy_sd` is the standard deviation over
    the draws, if they differ. `vs_prompt` is the lead over the plain prompt in points, and `vs_prompt_se` is its
    standard error, paired by test row. `order_min` and `order_max` are the plain prompt's worst and best scores over
    several orders of the first draw.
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
        self.rows: list[dict[str, Any]] = []
        groups = _group(cells)
        reordered_groups = _group(reordered)
        for (task, shots, method), draws in groups.items():
            prompt_draws = groups.get((task, shots, "prompt"))
            other_orders = reordered_groups.get((task, shots, method))
            self.rows.append(_summarise(draws, prompt_draws, other_orders, precision))
        self.rows += _means_over_tasks(self.rows)

    def table(self) -> str:
        """Return the rows as a Markdown table."""
        frame = pd.DataFrame(self.rows)
        frame = frame.round({column: _DECIMAL_PLACES.get(column, 1) for column in frame.columns})
        with_blanks = frame.astype(object).where(frame.notna(), None)
        return with_blanks.to_markdown(index=False, missingval="")

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write a bar chart of the main measures to a picture file."""
        drawing.draw(path, plots.scores, self.rows)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write results.md and results.json to a folder, and results.png if the `plots` extra is installed."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "results.md").write_text(self.table() + "\n", encoding="utf-8")
        (folder / "results.json").write_text(json.dumps({"about": self.about, "rows": self.rows}, indent=1))
        drawing.draw(drawing.if_possible(folder / "results.png"), plots.scores, self.rows)


def _group(cells: Sequence[RunResult]) -> dict[tuple[str, int, str], list[RunResult]]:
    """Group the cells by task, number of shots and method."""
    groups = defaultdict(list)
    for cell in cells:
        groups[cell.task, cell.shots, cell.method].append(cell)
    return dict(groups)


def _summarise(
    draws: list[RunResult],
    prompt_draws: list[RunResult] | None,
    other_orders: list[RunResult] | None,
    precision: float | None,
) -> dict[str, Any]:
    """Return the report's row for one method's draws."""
    first = draws[0]
    row: dict[str, Any] = {"task": first.task, "shots": first.shots, "method": first.method}
    row |= _mean_measures(draws, precision)
    if prompt_draws and prompt_draws is not draws and len(first.truth) > 1:
        lead = 100 * (_share_right_by_row(draws) - _share_right_by_row(prompt_draws))
        row["vs_prompt"] = float(lead.mean())
        row["vs_prompt_se"] = float(lead.std(ddof=1) / len(lead) ** 0.5)
    if other_orders:
        scores = [float(100 * correct(in_scope(cell)).mean()) for cell in (first, *other_orders)]
        row["order_min"] = min(scores)
        row["order_max"] = max(scores)
    row["fit_seconds"] = float(np.mean([cell.fit_seconds for cell in draws]))
    row["query_seconds"] = float(np.mean([cell.query_seconds for cell in draws]))
    return row | {"draws": len(draws), "rows": len(first.truth)}


def _mean_measures(draws: list[RunResult], precision: float | None) -> dict[str, float]:
    """Return each measure's mean over the draws, followed by any interval and standard deviation that it has."""
    by_draw = [measures(cell, precision) for cell in draws]
    columns = {}
    for name in by_draw[0]:
        values = [measured[name] for measured in by_draw]
        columns[name] = float(np.mean(values))
        if name == "accuracy":
            rows = len(in_scope(draws[0]).truth)
            columns["accuracy_low"], columns["accuracy_high"] = accuracy_interval(columns[name], rows)
        # Equal figures come of too few rows or examples, not of certainty, so they get no deviation of 0.
        if name in _SCORES and len(set(values)) > 1:
            columns[f"{name}_sd"] = float(np.std(values, ddof=1))
    return columns


def accuracy_interval(accuracy: float, rows: int) -> tuple[float, float]:
    """Return a 90% interval for an accuracy that was measured on so many test rows. All are in per cent."""
    _, (low, high) = estimate_share(round(rows * accuracy / 100), rows)
    return 100 * low, 100 * high


def _share_right_by_row(draws: list[RunResult]) -> np.ndarray:
    """Return the share of the draws that got each test row right, leaving out the rows that no class fits."""
    return np.mean([correct(in_scope(cell)) for cell in draws], 0)


def _means_over_tasks(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a row of means for each method that ran on every classification task, if there are several such tasks."""
    classification_rows = [row for row in rows if "accuracy" in row]
    task_count = len({row["task"] for row in classification_rows})
    if task_count < 2:
        return []
    groups = defaultdict(list)
    for row in classification_rows:
        groups[row["shots"], row["method"]].append(row)

    means = []
    for (shots, method), group in groups.items():
        if len(group) != task_count:
            continue
        mean = {"task": MEAN_OF_TASKS, "shots": shots, "method": method}
        for name, value in group[0].items():
            if isinstance(value, float) and not name.endswith(_UNCERTAINTY_SUFFIXES):
                mean[name] = float(np.mean([row[name] for row in group if name in row]))
        means.append(mean)
    return means
