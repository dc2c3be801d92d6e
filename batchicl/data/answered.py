"""From a table's cells to texts and their answers, for generation."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from batchicl.data.labelled import Labelled, labelled_rows, with_texts
from batchicl.data.table import Table, is_blank
from batchicl.task.numbers import decimal_mark, number_of
from batchicl.task.spelling import plain, shortened
from batchicl.task.structured import RECORDS, are_records, as_answer, parsed

_MISSING = ("", "-", "n/a", "na", "null", "none", "nan")


def answered_rows(table: Table, columns: Sequence[int], answer_columns: Sequence[int], schema: Any = None) -> Labelled:
    """The rows that have a text and an answer. An object, or several answer columns, become JSON text."""
    rows = [row for row in table.rows() if not all(is_blank(row.cells[at]) for at in answer_columns)]
    if len(answer_columns) > 1:
        names, known = [table.columns[at].strip() for at in answer_columns], {}
        with suppress(TypeError, KeyError):
            known = dict(schema["properties"])
        values = [
            _typed([row.cells[at] for row in rows], known.get(name))
            for name, at in zip(names, answer_columns, strict=True)
        ]
        answers = [
            {name: cell for name, cell in zip(names, cells, strict=True) if not is_blank(cell)}
            for cells in zip(*values, strict=True)
        ]
    else:
        answers = [_as_object(row.cells[answer_columns[0]]) for row in rows]
        if are_records(answers):
            answers = [{RECORDS: answer} if isinstance(answer, list) else answer for answer in answers]
    objects = sum(isinstance(answer, dict) for answer in answers)
    broken = sum(isinstance(answer, str) and re.match(r"""\s*\{\s*["']""", answer) is not None for answer in answers)
    if not objects or 2 * (objects + broken) <= len(answers):
        return labelled_rows(table, columns, answer_columns, classes=False, lists=False)
    written = {}
    for row, answer in zip(rows, answers, strict=True):
        written[row.number] = json.dumps(answer, ensure_ascii=False, default=str)
        if parsed(written[row.number]) is None:
            raise ValueError(
                f"{table.place(row.number)} has no valid JSON object as its answer, as other rows do, but "
                f"{shortened(str(answer))!r}. Mend it, or delete the row."
            )
    # Among fields that may be missing, a row with none is an example, unless most of the file is blank.
    blank = "{}" if len(answer_columns) > 1 and 2 * len(rows) >= table.count else None
    return with_texts(table, columns, (written.get(row.number, blank) for row in table.rows()))


def are_objects(answers: Sequence[Any]) -> bool:
    return bool(answers) and None not in map(parsed, answers)


def _as_object(cell: Any) -> Any:
    """Parse a cell that holds JSON, or a dict's repr as pandas writes it to CSV. Other cells are returned unchanged."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(cell, str) and cell.lstrip().startswith(("{", "[{", "[]")):
            return parsed(cell) or as_answer(parsed(f'{{"{RECORDS}": {cell}}}')) or ast.literal_eval(cell.strip())
    return cell


def _typed(cells: list[Any], schema: Any) -> list[Any]:
    """Read a column as numbers or booleans, unless its schema has strings or, without one, it looks like codes."""
    texts = {cell for cell in cells if isinstance(cell, str) and plain(cell) not in _MISSING}
    point = decimal_mark(texts)
    values = {text: {"true": True, "false": False}.get(plain(text), number_of(text, point)) for text in texts}
    if None in values.values() or (
        _are_codes(list(map(str.strip, texts))) if schema is None else '"string"' in json.dumps(schema)
    ):
        return [str(cell) if texts and isinstance(cell, int | float) and not is_blank(cell) else cell for cell in cells]
    return [values.get(cell) if isinstance(cell, str) else cell for cell in cells]


def _are_codes(texts: list[str]) -> bool:
    """Postcodes, phone numbers and ids. As numbers, later ones would lose their leading zeros."""
    has_one_width = len(set(map(len, texts))) == 1 and all(text.isdigit() and len(text) >= 5 for text in texts)
    is_round = all(text.endswith("00") for text in texts)
    return any(re.match(r"0\d|\+\d{6}", text) for text in texts) or (has_one_width and not is_round)
