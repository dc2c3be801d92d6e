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

# These are the titles of the columns that a labels file has beside the texts and the user's ids.
ROW = "row"
LABEL = "label"
RANDOM = "random"
STATUS = "status"
KIND = "kind"
CHECKSUM = "checksum"
COLUMN = "column"
FILE = "file"
DRAWN = "drawn"
KNOWN_CLASSES = "known_classes"
CONFIRMED = "confirmed"
"""This column is true where a person has checked the row's label, so that no doubt is cast on it again."""
OWN_COLUMNS = (ROW, LABEL, RANDOM, STATUS, KIND, CHECKSUM, COLUMN, FILE, DRAWN, KNOWN_CLASSES, CONFIRMED)

# A row that was answered without a label has one of these as its status.
SKIPPED = "skipped"
NONE_FITS = "none fits"
CHECK = "check"
"""This value of the column `drawn` says that a row was drawn from all rows alike, to correct a summary."""
LABEL_KINDS = ("classification", "multi_label", "spans")

# More rows than this would bury the sentence that names them. It is a rough choice, not tuned.
LISTED_PLACES = 5
# This much of a text is enough to search a file for, and fits a line. It is a rough choice, not tuned.
QUOTED_CHARACTERS = 70
_FILE_TITLE = re.compile(r"(file|filename|document)( \d+)?")


def is_labels_file(table: Table) -> bool:
    """Tell whether a table has the columns that every labels file has."""
    return {ROW, RANDOM, LABEL} <= set(map(plain, table.columns))


def checksum_of(fields: Iterable[Any]) -> str:
    """Return a digest for each field in turn, after a letter that keeps a spreadsheet from seeing a number."""
    return "x" + "".join(text_digest([compose(str(field))]) for field in fields)


def field_columns(sheet: Table) -> list[str]:
    """Return the titles of a labels file's text columns if its texts have several fields, and otherwise none."""
    titles = sheet.columns[sheet.columns.index(ROW) + 1 : sheet.columns.index(LABEL)]
    return titles if len(titles) > 1 and "text" not in titles else []


def input_columns(sheet: Table) -> list[str]:
    """Return the titles that a labels file's text columns have in the user's own file."""
    stated = [str(record[COLUMN]) for _, record in sheet.records() if record.get(COLUMN)]
    return stated[-1].split("\t") if stated else field_columns(sheet)


def name_row(record: Mapping[str, Any]) -> str:
    """Name a row as all messages do: by its number in a spreadsheet, with its file and any of the user's ids.

    A row that was added by hand has no number, and is named by its text. Saves hold these names, so none has a folder.
    """
    titles = list(record)
    if is_blank(record.get(ROW)):
        fields = ["text"] if "text" in record else [title for title in titles if title not in OWN_COLUMNS]
        return name_by_text(" / ".join(str(record[title]) for title in fields if not is_blank(record[title])))

    name = f"row {record[ROW]}"
    if record.get(FILE):
        name += f" of {_without_folder(record[FILE])}"
    if RANDOM in record and FILE in record:  # the user's ids stand between these two columns
        between = titles[titles.index(RANDOM) + 1 : titles.index(FILE)]
        ids = [_name_id(title, str(record[title])) for title in between if title not in OWN_COLUMNS and record[title]]
        if ids:
            name += f" ({', '.join(ids)})"
    return name


def name_by_text(text: str) -> str:
    """Name a row of which nothing else is known."""
    return f"the row that reads {shorten(text.strip(), QUOTED_CHARACTERS)!r}"


def _name_id(title: str, cell: str) -> str:
    is_path = _FILE_TITLE.fullmatch(plain(title)) or PureWindowsPath(cell).root
    shown = _without_folder(cell) if is_path else cell
    return f"{title} {shorten(shown)}"


def _without_folder(path: Any) -> str:
    """Return a path's last part. It is read as a Windows path, which takes the slashes of either system."""
    return PureWindowsPath(str(path)).name


def list_places(places: Iterable[str]) -> str:
    """List rows by their names, the lowest numbers first, and say how many more there are."""

    def number_in(place: str) -> int:
        found = re.search(r"\d+", place)
        return int(found[0]) if found else 0

    distinct = sorted(set(places), key=lambda place: (number_in(place), place))
    more = len(distinct) - LISTED_PLACES
    listed = "; ".join(distinct[:LISTED_PLACES])
    return f"{listed}; and {more:,} more" if more > 0 else listed


def read_labels_sheet(table: Table) -> Table:
    """Return a labels file's table with its titles as they were written, its marks as booleans, and its kind."""
    titles = [plain(title) if plain(title) in (*OWN_COLUMNS, "text") else title for title in table.columns]
    mark_columns = [titles.index(title) for title in (RANDOM, CONFIRMED) if title in titles]

    def rows() -> Iterator[Row]:
        for number, written in table.rows():
            cells = _without_guards(titles, written)
            for at in mark_columns:
                mark = cells[at]
                if is_blank(mark):
                    continue
                flag = flag_of(mark)
                if flag is None:
                    place = sheet.place(number)
                    raise ValueError(f"{place} has {shorten(mark)!r} as {titles[at]}. Write true or false.")
                cells[at] = flag
            yield Row(number, cells)

    sheet = replace(table, columns=titles, rows=rows, row_names=name_rows(table, titles))
    _warn_of_altered_texts(sheet)
    kind = _stated_kind(sheet)
    return replace(sheet, kind=kind or "unstated", label_titles=(LABEL,) if kind else ())


def name_rows(table: Table, titles: list[str]) -> dict[int, str]:
    """Name each row by its number here. A row with neither a number of its own nor a text gets no name."""
    nameless = name_by_text("")
    names = {}
    for number, cells in table.rows():
        name = name_row(dict(zip(titles, _without_guards(titles, cells), strict=True)))
        if name != nameless:
            names[number] = name
    return names


def _without_guards(titles: list[str], cells: list[Any]) -> list[Any]:
    """Remove the apostrophes that guard formulas in a CSV file, unless the checksum shows them to be the text's own."""
    return cells if _matches_checksum(titles, cells) else list(map(without_guard, cells))


def _warn_of_altered_texts(sheet: Table) -> None:
    altered = [row.number for row in sheet.rows() if _matches_checksum(sheet.columns, row.cells) is False]
    if altered:
        warnings.warn(
            f"In {sheet.name}, {len(altered)} texts are not as they were written ({sheet.list_rows(altered)}). "
            f"A spreadsheet may have changed their letters, numbers or dates. Mend them, or clear their {CHECKSUM}.",
            stacklevel=2,
        )


def _matches_checksum(titles: list[str], cells: list[Any]) -> bool | None:
    """Tell whether each field in a row's checksum is still among its cells. Return None if it has no checksum."""
    if CHECKSUM not in titles:
        return None
    checksum = cells[titles.index(CHECKSUM)]
    if is_blank(checksum):
        return None
    present = checksum_of("" if cell is None else cell for cell in cells)
    wanted = plain(checksum)
    return all(wanted[at : at + ROW_DIGITS] in present for at in range(1, len(wanted), ROW_DIGITS))


def _stated_kind(sheet: Table) -> str | None:
    """Return the kind of task in the column `kind`. JSON Lines needs no such column, since its labels show the kind."""
    records = [record for _, record in sheet.records()]
    kinds = {plain(record[KIND]) for record in records if not is_blank(record.get(KIND))}.intersection(LABEL_KINDS)
    if len(kinds) > 1:
        raise ValueError(f"{sheet.name} has rows of the kinds {format_list(sorted(kinds))}. Keep one in a file.")
    if kinds:
        return kinds.pop()
    if not sheet.name.lower().endswith((".jsonl", ".ndjson")):
        return None

    labels = [record[LABEL] for record in records if not is_blank(record[LABEL])]
    lists = [label for label in labels if isinstance(label, list)]
    if any(isinstance(item, dict) for items in lists for item in items):
        return "spans"
    if lists:
        return "multi_label"
    return "classification" if labels else None
