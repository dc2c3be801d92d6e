"""Answers to generate that are JSON objects, whether a table has each in one cell or spread over several columns."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from batchicl.data.table import PARSE_ERRORS, Row, Table, is_blank
from batchicl.task.numbers import decimal_mark, number_of
from batchicl.task.spelling import plain, shorten
from batchicl.task.structured import RECORDS, are_records, as_answer, parse_object

# In a column of numbers or booleans, these cells stand for no value.
_MISSING = ("", "-", "n/a", "na", "null", "none", "nan")
_BOOLEANS = {"true": True, "false": False}
_START_OF_OBJECT = re.compile(r"""\s*\{\s*["']""")
# A number that starts with a zero, or as an international phone number does, is a code.
_START_OF_CODE = re.compile(r"0\d|\+\d{6}")
# Numbers that all have one width are codes from this many digits on, as postcodes are. It is a rough choice, not tuned.
_CODE_DIGITS = 5


def read_json_answers(table: Table, columns: Sequence[int], schema: Any = None) -> Iterator[str | None] | None:
    """Return each row's answer as JSON text, with None for an unlabelled row. Return None if the answers are plain."""
    rows = [row for row in table.rows() if not all(is_blank(row.cells[at]) for at in columns)]
    if len(columns) > 1:
        answers = _objects_from_columns(table, rows, columns, schema)
    else:
        answers = _objects_from_cells([row.cells[columns[0]] for row in rows])
    if not _are_mostly_objects(answers):
        return None

    written = {}
    for row, answer in zip(rows, answers, strict=True):
        written[row.number] = json.dumps(answer, ensure_ascii=False, default=str)
        if parse_object(written[row.number]) is None:
            raise ValueError(
                f"{table.place(row.number)} has no valid JSON object as its answer, as other rows do, but "
                f"{shorten(str(answer))!r}. Mend it, or delete the row."
            )
    # Where each field has a column, a row with all of them blank is an example, unless most of the file is blank.
    blank = "{}" if len(columns) > 1 and 2 * len(rows) >= table.count else None
    return (written.get(row.number, blank) for row in table.rows())


def are_objects(answers: Sequence[Any]) -> bool:
    """Tell whether there are answers, and each is a JSON object."""
    return bool(answers) and None not in map(parse_object, answers)


def _are_mostly_objects(answers: list[Any]) -> bool:
    """Tell whether most answers are objects. Text that starts as an object counts too, if some answer is a real one."""
    objects = sum(isinstance(answer, dict) for answer in answers)
    broken = sum(isinstance(answer, str) and _START_OF_OBJECT.match(answer) is not None for answer in answers)
    return objects > 0 and 2 * (objects + broken) > len(answers)


def _objects_from_columns(table: Table, rows: list[Row], columns: Sequence[int], schema: Any) -> list[Any]:
    """Return an object for each row, whose keys are the titles of the columns in which it has a value."""
    names = [table.columns[at].strip() for at in columns]
    properties = {}
    with suppress(TypeError, KeyError):
        properties = dict(schema["properties"])
    converted = [
        _convert_column([row.cells[at] for row in rows], properties.get(name))
        for name, at in zip(names, columns, strict=True)
    ]
    return [
        {name: cell for name, cell in zip(names, cells, strict=True) if not is_blank(cell)}
        for cells in zip(*converted, strict=True)
    ]


def _objects_from_cells(cells: list[Any]) -> list[Any]:
    """Parse the cells that hold objects. A list of records is wrapped in an object."""
    answers = list(map(_as_object, cells))
    if are_records(answers):
        return [{RECORDS: answer} if isinstance(answer, list) else answer for answer in answers]
    return answers


def _as_object(cell: Any) -> Any:
    """Parse a cell that holds JSON, or a dict's repr as pandas writes it to CSV. Other cells are returned unchanged."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("{", "[{", "[]")):
        return cell
    with suppress(*PARSE_ERRORS):
        if json_object := parse_object(cell):
            return json_object
        if json_records := as_answer(parse_object(f'{{"{RECORDS}": {cell}}}')):
            return json_records
        return ast.literal_eval(cell.strip())
    return cell


def _convert_column(cells: list[Any], schema: Any) -> list[Any]:
    """Read a column as numbers or booleans, unless its schema has strings or, without one, it looks like codes."""
    texts = {cell for cell in cells if isinstance(cell, str) and plain(cell) not in _MISSING}
    point = decimal_mark(texts)
    values = {text: _BOOLEANS.get(plain(text), number_of(text, point)) for text in texts}
    if None in values.values():
        is_text = True
    elif schema is None:
        is_text = _are_codes([text.strip() for text in texts])
    else:
        is_text = '"string"' in json.dumps(schema)

    if not is_text:
        return [values.get(cell) if isinstance(cell, str) else cell for cell in cells]
    if not texts:
        return cells
    return [str(cell) if isinstance(cell, int | float) and not is_blank(cell) else cell for cell in cells]


def _are_codes(texts: list[str]) -> bool:
    """Tell whether numbers are postcodes, phone numbers or ids, of which later ones may have leading zeros to lose."""
    if any(map(_START_OF_CODE.match, texts)):
        return True
    has_one_width = len(set(map(len, texts))) == 1
    are_long = all(text.isdigit() and len(text) >= _CODE_DIGITS for text in texts)
    are_round = all(text.endswith("00") for text in texts)
    return has_one_width and are_long and not are_round
