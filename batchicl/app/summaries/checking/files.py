"""One file of checks, as the page or a spreadsheet has left it."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from batchicl.app.common.class_list import Classes
from batchicl.app.summaries.checking.checks import key_of
from batchicl.app.summaries.checking.stamps import Codes, code_of, find_known, read_stamp
from batchicl.data.examples import ColumnChoice, read_rows
from batchicl.data.labelled import texts_of
from batchicl.data.labels_sheet import (
    CHECK,
    CHECKSUM,
    DRAWN,
    FILE,
    KNOWN_CLASSES,
    LABEL,
    NONE_FITS,
    ROW,
    STATUS,
    checksum_of,
    field_columns,
    input_columns,
    name_row,
)
from batchicl.data.reading import read_labelled, split_source
from batchicl.data.table import is_blank
from batchicl.task.inputs import as_several
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import plain


class Check(NamedTuple):
    """One row of a file of checks."""

    key: int
    names: tuple[Any, ...] | None
    """Its labels as they were written. There are none where no class fits, and it is None without an answer."""
    source: str
    """The file that it was drawn from, by a path from the working folder."""
    number: int | None
    """The number of its row in that file."""
    place: str
    """That row's name, for a message."""
    is_retyped: bool
    stamp: Codes | None
    known: Codes
    """The classes that its author could choose from."""

    def knows(self, name: Any) -> bool:
        """Tell whether a class existed when the check was made."""
        return code_of(name) in self.known


@dataclass(frozen=True)
class CheckFile:
    """The checks of one file, in its order, with the classes that are kept beside it."""

    name: str
    checks: list[Check]
    classes: Classes
    text_columns: list[str]
    """The titles that its texts have in their source, unless that is just "text"."""

    @classmethod
    def read(cls, name: str, multilabel: bool, separator: str | None = None) -> "CheckFile":
        """Read a file of checks.

        Its encoding is detected, since that of the user's own files does not apply to ours.
        """
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not as they were written")  # a summary's notes name those rows
            table = read_labelled(name, [ROW, LABEL])
        numbered = list(table.records())
        records = [record for _, record in numbered]
        # A row whose cells were cleared in a spreadsheet is as good as deleted.
        filled = {number: record for number, record in numbered if not all(map(is_blank, record.values()))}
        strays = [number for number, record in filled.items() if plain(record.get(DRAWN)) != CHECK]
        if not table.kind or (strays and len(strays) == len(filled)):
            raise ValueError(
                f"{table.name} has rows that were not drawn for checking, so it is no random sample. Make one with "
                "batchicl label --check, or suggest --check."
            )
        if strays:
            raise ValueError(
                f"{table.name} has rows that were not drawn for checking ({table.list_rows(strays)}): they lack "
                f"{CHECK!r} under {DRAWN!r}. Delete them, or put that back if it was lost."
            )
        if table.kind == "multi_label" and not multilabel:
            raise ValueError(f"{table.name} has several labels for each row, and the model gives one label.")
        spec = TaskSpec("multi_label" if multilabel else "classification")
        choice = ColumnChoice(field_columns(table) or ["text"], LABEL, separator)
        labelled, found = read_rows(table, spec, choice, merge_spellings=False)
        label_of = dict(zip(labelled.numbers, labelled.labels, strict=True))
        rows = list(table.rows())
        answers = [_answer_in(record, label_of.get(row.number)) for row, record in zip(rows, records, strict=True)]
        stamps = [read_stamp(record.get(KNOWN_CLASSES)) for record in records]
        classes = Classes.read_beside(Path(split_source(name)[0]))
        known = find_known(stamps, [names or () for names in answers], classes)
        checks = []
        for at, (row, record) in enumerate(zip(rows, records, strict=True)):
            text = tuple(texts_of(row, found.texts, table))
            checksum = record.get(CHECKSUM)
            check = Check(
                key=key_of(text),
                names=answers[at],
                source=_find_source(name, record.get(FILE)),
                number=int(record[ROW]) if str(record[ROW]).isdecimal() else None,
                place=name_row(record),
                is_retyped=not is_blank(checksum) and plain(checksum) != checksum_of(text),
                stamp=stamps[at],
                known=known[at],
            )
            checks.append(check)
        return cls(name, checks, classes, input_columns(table))

    def standing_answers(self) -> dict[int, list[Check]]:
        """Return the answers by their texts' keys, without a "none" that was answered again among more classes."""
        answers: dict[int, list[Check]] = {}
        for check in self.checks:
            if check.names is not None:
                answers.setdefault(check.key, []).append(check)
        for key, checks in answers.items():
            most_known = max(len(check.known) for check in checks)
            answers[key] = [check for check in checks if check.names or len(check.known) == most_known]
        return answers


def _answer_in(record: dict[str, Any], label: Any) -> tuple[Any, ...] | None:
    if label is not None:
        return tuple(sorted(as_several(label), key=str))
    return () if plain(record.get(STATUS)) == NONE_FITS else None


def _find_source(checks_name: str, cell: Any) -> str:
    """Return a check's source by a path from the working folder. A file of checks has a path from its own folder."""
    return "" if is_blank(cell) else os.path.normpath(os.path.join(os.path.dirname(checks_name), str(cell)))
