"""Several labels for each row: as lists, as cells to split, or as a column of 0s and 1s for each label."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from batchicl.data.table import Row, Table, is_blank
from batchicl.task.inputs import type_name
from batchicl.task.spelling import flag_of, shortened

# Far above any row's labels. It bounds the work of parsing.
_LONGEST_LIST = 20_000


def label_sets(table: Table, columns: Sequence[int], separator: str | None) -> list[set[Any]] | None:
    """Each row's labels, or None if these are single labels."""
    if len(columns) > 1:
        return [_flagged(table, row, columns) for row in table.rows()]
    cells = [row.cells[columns[0]] for row in table.rows()]
    lists = list(map(_as_list, cells))
    written = [items for items in lists if items is not None]
    # A class may be named for a range, such as "[0, 10]".
    ranges = all(len(items) == 2 and not isinstance(items[0], str) for items in written)
    if not separator and ranges and not any(isinstance(cell, list) for cell in cells):
        return None
    sets = []
    for row, cell, items in zip(table.rows(), cells, lists, strict=True):
        if items is None:
            items = str(cell).split(separator) if separator and not is_blank(cell) else [cell]
        labels = [label.strip() if isinstance(label, str) else label for label in items if not is_blank(label)]
        if any(type_name(label) is None or _is_broken_list(label) for label in labels):
            raise ValueError(
                f'{_place(table, row)} has {shortened(str(cell))!r} for its labels. Write a list like ["a", "b"].'
            )
        sets.append(set(labels))
    return sets


def _flagged(table: Table, row: Row, columns: Sequence[int]) -> set[Any]:
    flags = {at: flag_of(row.cells[at]) for at in columns}
    for at, flag in flags.items():
        if flag is None:
            cell, title = shortened(str(row.cells[at])), shortened(table.columns[at])
            raise ValueError(f"{_place(table, row)} has {cell!r} for the label {title!r}. Write 1 or 0.")
    return {table.columns[at].strip() for at, flag in flags.items() if flag}


def _as_list(cell: Any) -> list[Any] | None:
    """Return a list cell, or parse one as JSON, Python or NumPy writes it. Any other cell gives None."""
    if isinstance(cell, list):
        return cell
    if isinstance(cell, str) and len(cell) < _LONGEST_LIST and re.fullmatch(r"(?s)\[.*\]", text := cell.strip()):
        for parse in (json.loads, _literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return found if isinstance(found := parse(text), list) else None
    return None


def _literal(text: str) -> Any:
    # NumPy leaves out the commas, and Python would then join the strings.
    return ast.literal_eval(re.sub(r"""(?<=[^\s,\[]['"])\s+(?=['"])|(?<=\d)\s+(?=\d+[\d\s]*\]$)""", ",", text))


def _is_broken_list(label: Any) -> bool:
    return isinstance(label, str) and re.match(r"""\[ ?['"“‘]|\[.*,""", label) is not None  # noqa: RUF001


def _place(table: Table, row: Row) -> str:
    return f"{table.unit.capitalize()} {row.number} of {table.name}"
