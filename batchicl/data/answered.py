"""From a table's cells to texts and their answers, for generation."""

import ast
import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from batchicl.data.labelled import Blank, labelled_rows, texts_of
from batchicl.data.table import Table, is_blank
from batchicl.task.spelling import shortened
from batchicl.task.structured import parsed


def answered_rows(
    table: Table, columns: Sequence[int], answer_columns: Sequence[int], blank: Blank = "error", schema: Any = None
) -> tuple[list[list[str]], list[Any]]:
    """Read each row's text and answer. An object, or several answer columns, become JSON text."""
    rows = list(table.rows())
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
        answers = [row.cells[answer_columns[0]] for row in rows]
        if answers and all(isinstance(answer, dict) for answer in map(_from_python, answers)):
            answers = list(map(_from_python, answers))
    if not any(isinstance(answer, dict) for answer in answers):
        return labelled_rows(table, columns, answer_columns, classes=False, blank=blank, lists=False)
    for row, answer in zip(rows, answers, strict=True):
        if not isinstance(answer, dict):
            where = f"{table.unit.capitalize()} {row.number} of {table.name}"
            raise ValueError(
                f"{where} has no JSON object as its answer, as other rows do. Fill it in, or delete the row."
            )
    texts = [texts_of(row, columns, table) for row in rows]
    return texts, [json.dumps(answer, ensure_ascii=False, default=str) for answer in answers]


def are_objects(answers: Sequence[Any], place: str) -> bool:
    """Whether all are the text of a JSON object. If only most are, the others are likely mistakes."""
    others = [answer for answer in answers if parsed(answer) is None]
    if 0 < len(others) < len(answers) / 2:
        message = f"In {place}, the answers are read as plain text, since {shortened(others[0])!r} is no JSON object."
        warnings.warn(message, stacklevel=2)
    return bool(answers) and not others


def _from_python(cell: Any) -> Any:
    """Parse a cell that holds a dict's repr, as pandas writes to CSV. Other cells are returned unchanged."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(cell, str) and cell.lstrip().startswith(("{'", "{}")):
            return ast.literal_eval(cell.strip())
    return cell


def _typed(cells: list[Any], schema: Any) -> list[Any]:
    """Parse a column as numbers or booleans if its schema has no strings or, with no schema, if that is lossless."""
    texts = {cell: cell.strip().lower() for cell in cells if isinstance(cell, str) and not is_blank(cell)}
    try:
        values = {cell: json.loads(text) for cell, text in texts.items()}
    except (ValueError, RecursionError):
        return cells
    exact = all(json.dumps(values[cell]) == text for cell, text in texts.items())
    convert = exact if schema is None else '"string"' not in json.dumps(schema)
    if not convert or not all(isinstance(value, int | float) for value in values.values()):
        return cells
    return [values.get(cell, cell) if isinstance(cell, str) else cell for cell in cells]
