"""The way back from a labels file to its input, which is the user's file that its rows were chosen from."""

import os
import warnings
from contextlib import suppress

from batchicl.data.columns import text_columns
from batchicl.data.labelled import texts_in
from batchicl.data.labels_sheet import (
    FILE,
    LABEL,
    ROW,
    STATUS,
    field_columns,
    input_columns,
    is_labels_file,
    read_labels_sheet,
)
from batchicl.data.reading import read_table, split_source
from batchicl.data.table import Table, is_blank
from batchicl.task.task import text_key


def find_labels_file(source: str) -> Table | None:
    """Return the table of a file of examples if it is a labels file, and otherwise None."""
    if not os.path.isfile(source):
        return None
    with warnings.catch_warnings(action="ignore"):  # they were given when the examples were read
        table = read_table(source, [ROW, LABEL])
        return read_labels_sheet(table) if is_labels_file(table) else None


def find_input(source: str) -> str | None:
    """Return the file that a labels file's last rows were chosen from, or None if it is not there."""
    sheet = find_labels_file(source)
    if sheet is None:
        return None
    names = [str(record[FILE]) for _, record in sheet.records() if record.get(FILE)]
    if not names:
        return None
    path = os.path.normpath(os.path.join(os.path.dirname(source), names[-1]))
    file, _ = split_source(path)
    return path if os.path.exists(file) else None


def has_rows_left(source: str, sheet: Table, encoding: str | None) -> bool:
    """Tell whether the input `source` may have a text that has no answer yet in the labels file `sheet`."""
    fields = field_columns(sheet) or ["text"]
    answered = set()
    for _, record in sheet.records():
        if not is_blank(record[LABEL]) or not is_blank(record.get(STATUS)):
            answered.add(text_key(str(record.get(name) or "") for name in fields))

    # Any trouble with the input is left for the command that labels it to report.
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):
        titles = input_columns(sheet) or fields
        table = read_table(source, titles, encoding)
        texts = texts_in(table, text_columns(table, titles))
        return any(any(text) and text_key(text) not in answered for text in texts)
    return True
