"""Saving a comparison as a page, as JSON or as a sheet of its rows, by the ending of the file's name."""

import json
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from batchicl.app.scoring.comparison import Comparison
from batchicl.app.scoring.page import as_html
from batchicl.data.writing import CELL_CHARACTERS, FORMATS, unused_names, write_table
from batchicl.prediction.intervals import Estimate
from batchicl.task.spelling import shorten
from batchicl.utils.files import drafting

# Excel counts some characters twice, so a workbook's cell holds half its limit of a text.
_SHEET_CHARACTERS = CELL_CHARACTERS // 2


def check_report(path: Path) -> None:
    """Refuse a path to which a comparison cannot be written."""
    if path.suffix.lower() not in (".html", ".json", *FORMATS) or not path.parent.is_dir() or path.is_dir():
        raise ValueError(
            f"Cannot write {path}: it must be an .html, a .json, a .csv or an .xlsx file, in an existing folder."
        )


def write_report(comparison: Comparison, path: Path) -> None:
    """Write a comparison. The file appears only once it is complete."""
    check_report(path)
    suffix = path.suffix.lower()
    with drafting(path) as draft:
        if suffix == ".html":
            draft.write_text(as_html(comparison), "utf-8", errors="replace")
        elif suffix == ".json":
            draft.write_text(_as_json(comparison), "utf-8", errors="replace")
        else:
            _write_sheet(comparison, draft, FORMATS[suffix])


def _as_json(comparison: Comparison) -> str:
    data = _as_data(comparison)
    for name, model in comparison.models.items():
        data["models"][name] |= {
            "is_clearly_worse": model.is_clearly_worse,
            "is_clearly_better": model.is_clearly_better,
            "worse_classes": [each.label for each in model.worse_classes],
        }
    return json.dumps(data, indent=1, ensure_ascii=False)


def _as_data(value: Any) -> Any:
    """Convert records to dicts. `dataclasses.asdict` would leave an `Estimate` as a tuple, with no names."""
    if isinstance(value, Estimate):
        return value._asdict()
    if is_dataclass(value):
        return _as_data(vars(value))
    if isinstance(value, dict):
        return {key: _as_data(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_data, value))
    return value


def _write_sheet(comparison: Comparison, path: Path, kind: str) -> None:
    """Write every scored row, with each model's answer, whether that is right, and how it changed."""
    names = list(comparison.models)
    titles = ["place", "text", "label"]
    for name in names:
        titles += [name, f"{name} is right"]
    titles += [f"change in {name}" for name in names[1:]]

    def rows() -> Iterator[list[Any]]:
        for row in comparison.rows:
            cells: list[Any] = [row.place, row.text, row.label]
            for name in names:
                cells += [row.answers[name], row.right[name]]
            cells += [row.changes.get(name) for name in names[1:]]
            yield [shorten(cell, _SHEET_CHARACTERS) for cell in cells] if kind == "xlsx" else cells

    write_table(path, kind, unused_names(titles), [None] * len(titles), rows, bom=True)
