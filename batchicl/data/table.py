"""A table of any format: checked once from end to end, and then streamed as often as needed."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from batchicl.task.inputs import format_list
from batchicl.task.spelling import shorten

if TYPE_CHECKING:
    import pyarrow as pa

Unit = Literal["line", "row"]

# What a column holds is judged from this many of the first rows, so that a large file is not read through for it.
# It is a rough choice, not tuned.
SAMPLE_ROWS = 200
# `json.loads` and `ast.literal_eval` raise these for a cell that they cannot parse.
PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
# A message names this many rows, so that it stays short. It is a rough choice, not tuned.
_LISTED_ROWS = 5
# A message quotes this much of another library's error. It is a rough choice, not tuned.
_QUOTED_ERROR_CHARACTERS = 300


class Row(NamedTuple):
    """A table's row and its place in the source."""

    number: int
    """The number counts from 1, in the table's `unit`."""
    cells: list[Any]


class ExtraHeader(NamedTuple):
    """A row that continues or repeats the header, and so is not among a table's rows."""

    rows_before: int
    """This many of the table's rows stand above the extra header."""
    row: Row


@dataclass(frozen=True)
class Table:
    """A table's columns, size and digest, with a function that streams its rows."""

    name: str
    unit: Unit
    """A row's number counts the lines of a text file, or else rows."""
    columns: list[str]
    """The column names are as they were written, so they may be empty or repeat."""
    rows: Callable[[], Iterator[Row]]
    """Each call streams the rows from the start."""
    count: int
    digest: str
    """The digest covers the column names, and every row with its number."""
    types: "list[pa.DataType] | None" = None
    """These are the columns' types, where the format has them."""
    label_titles: tuple[str, ...] = ()
    """These columns hold labels, where the format tells."""
    kind: str | None = None
    """A labels file has its kind of task here, or "unstated". Any other table has None."""
    subtitles: tuple[str, ...] = ()
    """These are the columns' second names, where the header has a second row."""
    extra_headers: tuple[ExtraHeader, ...] = ()
    derived: frozenset[int] = frozenset()
    """These columns only repeat a field that is nested in another column, so the source does not have them."""
    parts: tuple["Table", ...] = ()
    """These tables were joined into this one. Its rows are then numbered straight through, from 1."""
    row_names: Mapping[int, str] = field(default_factory=dict)
    """A labels file names its rows by their places in the user's file. These are the names, by row number."""

    def origins(self) -> Iterator[tuple["Table", int]]:
        """Yield, for each row, the table that it was read from and its number there."""
        return ((part, row.number) for part in self.parts or [self] for row in part.rows())

    def list_rows(self, numbers: Sequence[int]) -> str:
        """Name the first few of these rows for a message. Joined rows are named as their own files have them."""
        if any(number in self.row_names for number in numbers):
            return format_list(list(map(self.name_of, numbers)), _LISTED_ROWS)
        if not self.parts:
            unit = f"{self.unit}s" if len(numbers) > 1 else self.unit
            return f"{unit} {format_list(numbers, _LISTED_ROWS)}"
        wanted = set(numbers[: _LISTED_ROWS + 1])  # one more makes the list end in dots
        origins = enumerate(islice(self.origins(), max(wanted)), 1)
        places = [f"{part.unit} {own} of {part.name}" for number, (part, own) in origins if number in wanted]
        return format_list(places, _LISTED_ROWS)

    def name_of(self, number: int) -> str:
        """Name a row, for a message that has named the table."""
        return self.row_names.get(number, f"{self.unit} {number}")

    def locate(self, number: int) -> str:
        """Name a row together with the table."""
        preposition = "in" if number in self.row_names else "of"
        return f"{self.name_of(number)} {preposition} {self.name}"

    def place(self, number: int) -> str:
        """Name a row together with the table, with a capital letter to begin a message."""
        place = self.locate(number)
        return place[0].upper() + place[1:]

    def records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row's number, and its cells by their columns' names."""
        return ((number, dict(zip(self.columns, cells, strict=True))) for number, cells in self.rows())

    def with_extra_headers(self, rows: Iterable[list[Any]], width: int) -> Iterator[list[Any]]:
        """Put the extra headers back among an output's rows, one for each of the table's, with blanks up to `width`."""
        remaining = iter(rows)
        done = 0
        for rows_before, (_, cells) in self.extra_headers:
            yield from islice(remaining, rows_before - done)
            yield [*cells, *[None] * (width - len(cells))]
            done = rows_before
        yield from remaining

    def without_derived(self, cells: Iterable[Any]) -> list[Any]:
        """Leave out the cells, or the titles, of the columns that the source does not have."""
        return [cell for at, cell in enumerate(cells) if at not in self.derived] if self.derived else list(cells)

    @classmethod
    def of_records(cls, name: str, unit: Unit, records: Callable[[], Iterator[tuple[int, Any]]]) -> "Table":
        """Build a table from numbered dicts, with a column for each key that any of them has."""
        keys: dict[str, None] = {}
        for number, record in records():
            if not isinstance(record, dict):
                place = f"{unit.capitalize()} {number} of {name}"
                raise ValueError(f'{place} is not an object. Write each row like {{"text": "..."}}.')
            keys.update(dict.fromkeys(record))

        def rows() -> Iterator[Row]:
            for number, record in records():
                yield Row(number, list(map(record.get, keys)))

        return cls.scan(name, unit, list(keys), rows)

    @classmethod
    def scan(
        cls,
        name: str,
        unit: Unit,
        header: Sequence[str],
        rows: Callable[[], Iterator[Row]],
        types: "list[pa.DataType] | None" = None,
        keep_all: bool = False,
    ) -> "Table":
        """Build a table in one pass over rows that may be ragged.

        Columns with no name and no content are dropped, unless `keep_all` is set.
        """
        used = {at for at, title in enumerate(header) if title.strip() or keep_all}
        count = 0
        digest = hashlib.sha256()
        for row in rows():
            used.update(at for at, cell in enumerate(row.cells) if at not in used and not is_blank(cell))
            digest.update(ascii(tuple(row)).encode())  # with its number, by which a job's journal knows it
            count += 1
        kept = sorted(used)

        def regular() -> Iterator[Row]:
            keeps_first_columns = kept == list(range(len(kept)))
            for row in rows():
                cells = row.cells
                if keeps_first_columns and len(cells) == len(kept):  # nearly all rows of a big file are like this
                    yield Row(row.number, list(cells))
                else:
                    yield Row(row.number, [cells[at] if at < len(cells) else None for at in kept])

        columns = [header[at] if at < len(header) else "" for at in kept]
        digest.update(ascii(columns).encode())
        kept_types = None if types is None else [types[at] for at in kept]
        return cls(name, unit, columns, regular, count, digest.hexdigest(), kept_types)


def is_blank(cell: Any) -> bool:
    """Tell whether a cell is None, NaN, or nothing but white space."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell != cell  # only NaN differs from itself


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Turn any error from a library that reads a user's file into a ValueError, since their types vary."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{problem} ({_describe(error)})") from error


def _describe(error: BaseException) -> str:
    """Return the messages of an error and of its cause, shortened and on one printable line."""
    errors = filter(None, (error, error.__cause__))
    messages = [shorten(str(each), _QUOTED_ERROR_CHARACTERS) or type(each).__name__ for each in errors]
    printable = "".join(letter if letter.isprintable() else " " for letter in " ".join(messages))
    return " ".join(printable.split())
