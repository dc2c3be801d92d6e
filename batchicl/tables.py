"""Reading and writing the files that users classify."""

import csv
import json
import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

JSON_LINES = (".jsonl", ".ndjson")
OUTPUT_SUFFIXES = (".csv", ".tsv", *JSON_LINES)
SEPARATORS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 20
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_table(path: Path, wanted: Sequence[str] = ()) -> pd.DataFrame:
    """A CSV, TSV or JSON Lines file, whose header is the first line with the `wanted` columns.

    Cells stay as written: `NA` is not missing, and `007` is not 7.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
        if not any(line.strip() for line in lines):
            raise ValueError(f"{path} is empty.")
        if path.suffix.lower() in JSON_LINES:
            return pd.DataFrame([json.loads(line) for line in lines if line.strip()], dtype=object)
        return _read_delimited(lines, wanted, path)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (json.JSONDecodeError, csv.Error) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def find_column(table: pd.DataFrame, name: str, path: Path, advice: str) -> str:
    """The column of this name, whatever its letter case and outer spaces."""
    found = [column for column in table.columns if _plain(column) == _plain(name)]
    if len(found) != 1:
        raise ValueError(f"{path} has no single column {name!r}; its columns are {list(table.columns)}. {advice}")
    return found[0]


def unused_name(table: pd.DataFrame, name: str) -> str:
    candidates = (name if number == 1 else f"{name}_{number}" for number in range(1, len(table.columns) + 2))
    return next(candidate for candidate in candidates if candidate not in table.columns)


def check_output(path: Path, inputs: list[Path]) -> None:
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise ValueError(f"The output's name must end in one of {', '.join(OUTPUT_SUFFIXES)}: {path}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: it must be a file in an existing, writable folder.")
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise ValueError(f"The output {path} would overwrite an input file.")


def write_table(table: pd.DataFrame, path: Path) -> None:
    """The file appears only once it is whole."""
    partial = path.with_name(path.name + ".partial")
    if path.suffix.lower() in JSON_LINES:
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        partial.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    else:
        separator = "\t" if path.suffix.lower() == ".tsv" else ","
        table.map(_inert).rename(columns=_inert).to_csv(partial, sep=separator, index=False, lineterminator="\r\n")
    partial.replace(path)


def _plain(name: object) -> str:
    return str(name).strip().casefold()


def _find_header(lines: list[str], wanted: Sequence[str]) -> tuple[int, str]:
    """The first line with the wanted columns, or else with any text, and the separator that splits it most."""

    def merit(choice: tuple[int, str]) -> tuple[bool, bool, int, int]:
        cells = [_plain(cell) for cell in next(csv.reader([lines[choice[0]]], delimiter=choice[1]))]
        has_wanted = bool(wanted) and all(_plain(name) in cells for name in wanted)
        return has_wanted, any(cells), -choice[0], len(cells)

    return max(((n, s) for n in range(min(len(lines), MAX_LINES_ABOVE_HEADER)) for s in SEPARATORS), key=merit)


def _read_delimited(lines: list[str], wanted: Sequence[str], path: Path) -> pd.DataFrame:
    start, separator = _find_header(lines, wanted)
    header, *records = csv.reader(lines[start:], delimiter=separator, strict=True)
    rows = []
    for number, cells in enumerate(records, start + 2):
        if len(header) == 1:  # with one column, a comma can only be text
            cells = [separator.join(cells)]
        if any(cells[len(header) :]):
            raise ValueError(
                f"Row {number} of {path} has {len(cells)} cells, but the header {header} has {len(header)}. "
                f"Quote text that contains {separator!r}."
            )
        if any(cell.strip() for cell in cells):
            rows.append((cells + [""] * len(header))[: len(header)])
    return pd.DataFrame(rows, columns=header, dtype=object)


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Signed numbers do not."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) and pd.isna(pd.to_numeric(cell, errors="coerce")):
        return "'" + cell
    return cell
