"""Saving a summary as a page or as a sheet, by the ending of the file's name."""

from pathlib import Path

from batchicl.app.summaries.report.page import as_html
from batchicl.app.summaries.report.sheet import write_sheet
from batchicl.app.summaries.summary import Summary
from batchicl.data.writing import FORMATS
from batchicl.utils.files import drafting


def check_report(path: Path) -> None:
    """Refuse a path to which a summary cannot be written."""
    if path.suffix.lower() not in (".html", *FORMATS) or not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: it must be an .html, a .csv or an .xlsx file, in an existing folder.")


def write_report(summary: Summary, path: Path) -> None:
    """Write a summary as a page or as a table. The file appears only once it is complete."""
    check_report(path)
    suffix = path.suffix.lower()
    with drafting(path) as draft:
        if suffix == ".html":
            draft.write_text(as_html(summary), "utf-8")
        else:
            write_sheet(summary, draft, FORMATS[suffix])
