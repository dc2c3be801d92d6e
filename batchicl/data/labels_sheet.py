"""The file of labels that `batchicl label` and `suggest` write, as it comes back from an editor or a spreadsheet."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from batchicl.data.table import Row, Table, is_blank
from batchicl.data.writing import without_guard
from batchicl.task.inputs import format_list
from batchicl.task.spelling import compose, flag_of, plain, shorten
from batchicl.utils.hashing import ROW_DIGITS, text_digest

CONFIRMED = "confirmed"
"""It is true where a person has checked the row's label, so that no doubt is cast on it again."""
_COLUMNS = "row", "label", "random", "status", "kind", "checksum", "column", "file", "drawn", "known_classes"
ROW, LABEL, RANDOM, STATUS, KIND, CHECKSUM, COLUMN, FILE, DRAWN, KNOWN_CLASSES = _COLUMNS
OWN_COLUMNS = *_COLUMNS, CONFIRMED
SKIPPED, NONE_FITS = "skipped", "none fits"
CHECK = "check"
"""How a row was drawn: from all rows alike, to correct a summary."""
LABEL_KINDS = ("classification", "multi_label", "spans")
# More rows than this would bury the sentence that names them.
LISTED_PLACES = 5
# This much of a text is enough to search a file for, and fits a line.
QUOTED_CHARACTERS = 70
_FILE_TITLE = re.compile(r"(file|filename|document)( \d+)?")


def is_labels_file(table: Table) -> bool:
    return {ROW, RANDOM, LABEL} <= set(map(plain, table.columns))


def checksum_of(fields: Iterable[Any]) -> str:
    """Its first letter keeps a spreadsheet from taking it for a number."""
    return "x" + "".join(text_digest([compose(str(field))]) for field in fields)


def field_columns(sheet: Table) -> list[str]:
    """The titles of its texts, if they have several fields."""
    titles = sheet.columns[sheet.columns.index(ROW) + 1 : sheet.columns.index(LABEL)]
    return titles if len(titles) > 1 and "text" not in titles else []


def input_columns(sheet: Table) -> list[str]:
    """The titles that those have in the user's own file."""
    stated = [str(record[COLUMN]) for _, record in sheet.records() if record.get(COLUMN)]
    return stated[-1].split("\t") if stated else field_columns(sheet)


def name_row(record: Mapping[str, Any]) -> str:
    """The one way to name a row: as a spreadsheet shows it, with its file and any of the user's ids.

    A row that was added by hand has no number, and is named by its text. Saves hold these names, so none has a folder.
    """
    titles = list(record)
    if is_blank(record.get(ROW)):
        fields = ["text"] if "text" in record else [title for title in titles if title not in OWN_COLUMNS]
        return name_by_text(" / ".join(str(record[title]) for title in fields if not is_blank(record[title])))
    ids = titles[titles.index(RANDOM) + 1 : titles.index(FILE)] if RANDOM in record and FILE in record else []
    cells = [_name_id(title, str(record[title])) for title in ids if title not in OWN_COLUMNS and record[title]]
    place = f"row {record[ROW]} of {_without_folder(record[FILE])}" if record.get(FILE) else f"row {record[ROW]}"
    return f"{place} ({', '.join(cells)})" if cells else place


def name_by_text(text: str) -> str:
    """Name a row of which nothing else is known."""
    return f"the row that reads {shorten(text.strip(), QUOTED_CHARACTERS)!r}"


def _name_id(title: str, cell: str) -> str:
    is_path = _FILE_TITLE.fullmatch(plain(title)) or PureWindowsPath(cell).root
    return f"{title} {shorten(_without_folder(cell) if is_path else cell, 40)}"


def _without_folder(path: Any) -> str:
    """A Windows path takes both kinds of slash, and the file may have been written on either system."""
    return PureWindowsPath(str(path)).name


def list_places(places: Iterable[str]) -> str:
    """List rows by their names, the lowest numbers first, and say how many more there are."""

    def number_in(place: str) -> int:
        found = re.search(r"\d+", place)
        return int(found[0]) if found else 0

    distinct = sorted(set(places), key=lambda place: (number_in(place), place))
    more = len(distinct) - LISTED_PLACES
    return "; ".join(distinct[:LISTED_PLACES]) + (f"; and {more:,} more" if more > 0 else "")


def read_labels_sheet(table: Table) -> Table:
    """With our own spelling of the titles and the marks, and the kind of task that the file states."""
    titles = [plain(title) if plain(title) in (*OWN_COLUMNS, "text") else title for title in table.columns]

    def unguarded(cells: list[Any]) -> list[Any]:
        """In a CSV file, we put a mark before whatever a spreadsheet would run."""
        return cells if _has_its_text(titles, cells) else list(map(without_guard, cells))

    names = {number: name_row(dict(zip(titles, unguarded(cells), strict=True))) for number, cells in table.rows()}
    # A row with neither a number nor a text can be found only by its place in this file.
    names = {number: name for number, name in names.items() if name != name_by_text("")}
    marks = [titles.index(title) for title in (RANDOM, CONFIRMED) if title in titles]

    def rows() -> Iterator[Row]:
        for number, written in table.rows():
            cells = unguarded(written)
            for at in marks:
                if is_blank(mark := cells[at]):
                    continue
                if flag_of(mark) is None:
                    raise ValueError(
                        f"{sheet.place(number)} has {shorten(mark)!r} as {titles[at]}. Write true or false."
                    )
                cells[at] = flag_of(mark)
            yield Row(number, cells)

    sheet = replace(table, columns=titles, rows=rows, row_names=names)
    if altered := [row.number for row in rows() if _has_its_text(titles, row.cells) is False]:
        warnings.warn(
            f"In {table.name}, {len(altered)} texts are not as they were written "
            f"({sheet.list_rows(altered)}). "
            f"A spreadsheet may have changed their letters, numbers or dates. Mend them, or clear their {CHECKSUM}.",
            stacklevel=2,
        )
    kind = _stated_kind(sheet)
    return replace(sheet, kind=kind or "unstated", label_titles=(LABEL,) if kind else ())


def _has_its_text(titles: list[str], cells: list[Any]) -> bool | None:
    """None if the row has no checksum."""
    if CHECKSUM not in titles or is_blank(checksum := cells[titles.index(CHECKSUM)]):
        return None
    present = checksum_of("" if cell is None else cell for cell in cells)
    wanted = plain(checksum)
    return all(wanted[at : at + ROW_DIGITS] in present for at in range(1, len(wanted), ROW_DIGITS))


def _stated_kind(sheet: Table) -> str | None:
    """JSON needs no column for it, since several labels are a list there."""
    records = [record for _, record in sheet.records()]
    kinds = {plain(record[KIND]) for record in records if not is_blank(record.get(KIND))}.intersection(LABEL_KINDS)
    if len(kinds) > 1:
        raise ValueError(f"{sheet.name} has rows of the kinds {format_list(sorted(kinds))}. Keep one in a file.")
    if kinds or not sheet.name.lower().endswith((".jsonl", ".ndjson")):
        return next(iter(kinds), None)
    items = [record[LABEL] for record in records if isinstance(record[LABEL], list)]
    if any(isinstance(item, dict) for row in items for item in row):
        return "spans"
    if items:
        return "multi_label"
    return "classification" if any(not is_blank(record[LABEL]) for record in records) else None
