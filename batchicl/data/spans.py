"""Spans in users' files: as offsets in a column, or as a tag for each token."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any

from batchicl.data import columns
from batchicl.data.labelled import Labelled, texts_of
from batchicl.data.table import Table, is_blank
from batchicl.task.kinds import KINDS
from batchicl.task.spans import checked_spans, recount
from batchicl.task.spec import TaskSpec

_TITLES = ("spans", "entities", "label", "labels")
_TAG = re.compile(r"O|([BIMESLUW])[-_](.+)")
_SAMPLE_LINES = 200


def is_conll(path: Path, encoding: str) -> bool:
    with path.open(encoding=encoding) as file:
        rows = [cells for line in islice(file, _SAMPLE_LINES) if (cells := _token_cells(line))]
    tags = [row[-1] if len(row) > 1 else "" for row in rows]
    return "O" in tags and all(map(_TAG.fullmatch, tags))


def read_conll(path: Path, encoding: str) -> Table:
    """A token and its tag on each line, and a blank line after each sentence."""
    with path.open(encoding=encoding) as file:
        width = min(filter(None, map(len, map(_token_cells, file))))

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        with path.open(encoding=encoding) as file:
            sentence: list[list[str]] = []
            for number, line in enumerate(chain(file, [""]), 1):
                if cells := _token_cells(line):
                    sentence.append(cells)
                elif sentence and not line.strip():
                    # Some number their tokens in the first column. A row with more cells has a token with spaces.
                    first = int(width > 2 and all(row[0] == str(at) for at, row in enumerate(sentence, 1)))
                    tokens = [" ".join(row[first : first + 1 + len(row) - width]) for row in sentence]
                    yield number - len(sentence), {"tokens": tokens, "ner_tags": [row[-1] for row in sentence]}
                    sentence = []

    return Table.of_records(str(path), "line", records)


def _token_cells(line: str) -> list[str]:
    """Empty for a line that has no token."""
    cells = [cell.strip() for cell in line.rstrip().split("\t")] if "\t" in line.rstrip() else line.split()
    is_comment = line.startswith("#") and not _TAG.fullmatch(cells[-1])
    return [] if is_comment or line.startswith("-DOCSTART-") else cells


def from_tokens(table: Table) -> Table:
    """With `tokens` joined by spaces as the text, and their `ner_tags` as its spans."""
    title = next((title for title in ("ner_tags", "tags") if title in table.columns), None)

    def row(number: int, record: dict[str, Any]) -> dict[str, Any]:
        tokens = list(map(str, record.pop("tokens") or ()))
        tags = record.pop(title) if title else None
        if tags is None:
            return record | {"text": " ".join(tokens)}
        if not isinstance(tags, list) or len(tags) != len(tokens) or not all(_TAG.fullmatch(str(tag)) for tag in tags):
            raise ValueError(
                f"{table.place(number)} needs a tag such as O, B-PER or I-PER for each token. Numbers do only in a "
                "data set or a Parquet file that has their names."
            )
        edges = (
            (start, after - 1) for start, after in pairwise(accumulate((len(token) + 1 for token in tokens), initial=0))
        )
        return record | {"text": " ".join(tokens), "label": tagged_spans(edges, tags)}

    return Table.of_records(
        table.name, table.unit, lambda: ((number, row(number, record)) for number, record in table.records())
    )


def span_rows(
    table: Table, named: Sequence[str] | None, label: str | Sequence[str] | None
) -> tuple[list[int], Labelled]:
    """The text column, and the rows that have been labelled. An empty list is a text with no spans."""
    title = next((title for title in (*table.label_titles, *_TITLES) if columns.has_columns(table, [title])), None)
    at = columns.label_columns(table, label or title)[0]
    found = columns.text_columns(table, named, [at])
    rows = [row for row in table.rows() if not is_blank(row.cells[at])]
    texts = [texts_of(row, found, table, verbatim=True) for row in rows]
    given = recount([text[0] for text in texts], [as_data(row.cells[at]) for row in rows], table.name)
    labels = [
        [span._asdict() for span in checked_spans(text[0], spans, table.locate(row.number))]
        for row, text, spans in zip(rows, texts, given, strict=True)
    ]
    return found, Labelled(texts, labels, [row.number for row in rows])


def has_spans(table: Table) -> bool:
    titles = [at for at, title in enumerate(table.columns) if title in (*table.label_titles, *_TITLES)]
    cells = (as_data(row.cells[at]) for row in islice(table.rows(), _SAMPLE_LINES) for at in titles)
    return any(KINDS["spans"].recognises([cell], TaskSpec()) for cell in cells)


def as_data(cell: Any) -> Any:
    """A CSV file has JSON, or what Python prints."""
    for parse in (
        (json.loads, ast.literal_eval) if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) else ()
    ):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    return cell


def tagged_spans(edges: Iterable[tuple[int, int]], tags: Iterable[str]) -> list[dict[str, Any]]:
    """From where each token starts and ends, and its tag in IOB1, IOB2, BIOES, BILOU or BMES."""
    spans: list[dict[str, Any]] = []
    is_open = False
    for (start, end), tag in zip(edges, tags, strict=True):
        if is_open and tag[0] in "IMEL" and tag[2:] == spans[-1]["label"]:
            spans[-1]["end"] = end
        elif tag != "O":
            spans.append({"start": start, "end": end, "label": tag[2:]})
        is_open = tag[0] in "BIM"
    return spans
