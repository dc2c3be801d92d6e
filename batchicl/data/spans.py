"""Spans in users' files: as offsets in a column, or as a tag for each token."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from batchicl.data import columns
from batchicl.data.labelled import texts_of
from batchicl.data.rows import Rows
from batchicl.data.table import PARSE_ERRORS, SAMPLE_ROWS, Table, is_blank
from batchicl.task.kinds import KINDS
from batchicl.task.span_counting import recount
from batchicl.task.spans import checked_spans
from batchicl.task.spec import TaskSpec

# A column of spans usually has one of these titles.
_TITLES = ("spans", "entities", "label", "labels")
_TAG = re.compile(r"O|([BIMESLUW])[-_](.+)")
# A tag's first letter says whether its token may continue a span, and whether the span may go on after it.
_CONTINUES_SPAN = "IMEL"
_LEAVES_SPAN_OPEN = "BIM"


def is_conll(path: Path, encoding: str) -> bool:
    """Tell whether a file is in the CoNLL format, by whether its first lines all end in tags."""
    with path.open(encoding=encoding) as file:
        rows = list(filter(None, map(_token_cells, islice(file, SAMPLE_ROWS))))
    tags = [row[-1] if len(row) > 1 else "" for row in rows]
    return "O" in tags and all(map(_TAG.fullmatch, tags))


def read_conll(path: Path, encoding: str) -> Table:
    """Read a file that has a token and its tag on each line, and a blank line after each sentence."""
    with path.open(encoding=encoding) as file:
        width = min(len(cells) for cells in map(_token_cells, file) if cells)

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        with path.open(encoding=encoding) as file:
            sentence: list[list[str]] = []
            for number, line in enumerate(chain(file, [""]), 1):
                if cells := _token_cells(line):
                    sentence.append(cells)
                elif sentence and not line.strip():
                    yield number - len(sentence), _sentence_record(sentence, width)
                    sentence = []

    return Table.of_records(str(path), "line", records)


def _sentence_record(sentence: list[list[str]], width: int) -> dict[str, Any]:
    """Return the tokens and tags in a sentence's lines. A line with over `width` cells has a token with spaces."""
    is_numbered = width > 2 and all(row[0] == str(at) for at, row in enumerate(sentence, 1))
    first = 1 if is_numbered else 0
    tokens = [" ".join(row[first : first + 1 + len(row) - width]) for row in sentence]
    return {"tokens": tokens, "ner_tags": [row[-1] for row in sentence]}


def _token_cells(line: str) -> list[str]:
    """Split a line of a CoNLL file into its cells. A line with no token, such as a comment, has none."""
    content = line.rstrip()
    cells = [cell.strip() for cell in content.split("\t")] if "\t" in content else content.split()
    is_comment = line.startswith("#") and not _TAG.fullmatch(cells[-1])
    return [] if is_comment or line.startswith("-DOCSTART-") else cells


def from_tokens(table: Table) -> Table:
    """Return the table with its `tokens` joined by spaces as the text, and with their `ner_tags` as its spans."""
    tags_title = next((title for title in ("ner_tags", "tags") if title in table.columns), None)

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in table.records():
            tokens = list(map(str, record.pop("tokens") or ()))
            tags = record.pop(tags_title) if tags_title else None
            record["text"] = " ".join(tokens)
            if tags is not None:
                if not _are_tags_of(tokens, tags):
                    raise ValueError(
                        f"{table.place(number)} needs a tag such as O, B-PER or I-PER for each token. Numbers do only "
                        "in a data set or a Parquet file that has their names."
                    )
                record["label"] = tagged_spans(_token_edges(tokens), tags)
            yield number, record

    return Table.of_records(table.name, table.unit, records)


def _are_tags_of(tokens: list[str], tags: Any) -> bool:
    return isinstance(tags, list) and len(tags) == len(tokens) and all(_TAG.fullmatch(str(tag)) for tag in tags)


def _token_edges(tokens: list[str]) -> Iterator[tuple[int, int]]:
    """Yield where each token starts and ends, once they are joined by spaces."""
    start = 0
    for token in tokens:
        end = start + len(token)
        yield start, end
        start = end + 1


def span_rows(table: Table, named: Sequence[str] | None, label: str | Sequence[str] | None) -> tuple[list[int], Rows]:
    """Return the text columns, and the rows that have been labelled with spans.

    An empty list labels a text as having no spans.
    """
    usual_titles = (title for title in (*table.label_titles, *_TITLES) if columns.has_columns(table, [title]))
    spans_at = columns.label_columns(table, label or next(usual_titles, None))[0]
    text_at = columns.text_columns(table, named, [spans_at])
    rows = [row for row in table.rows() if not is_blank(row.cells[spans_at])]
    texts = [texts_of(row, text_at, table, verbatim=True) for row in rows]
    given = recount([text[0] for text in texts], [as_data(row.cells[spans_at]) for row in rows], table.name)
    labels = [
        [span._asdict() for span in checked_spans(text[0], spans, table.locate(row.number))]
        for row, text, spans in zip(rows, texts, given, strict=True)
    ]
    return text_at, Rows([{"text": text[0]} for text in texts], labels, [row.number for row in rows])


def has_spans(table: Table) -> bool:
    """Tell whether a column with a usual title has spans in its first rows."""
    likely = [at for at, title in enumerate(table.columns) if title in (*table.label_titles, *_TITLES)]
    cells = (as_data(row.cells[at]) for row in islice(table.rows(), SAMPLE_ROWS) for at in likely)
    return any(KINDS["spans"].recognises([cell], TaskSpec()) for cell in cells)


def as_data(cell: Any) -> Any:
    """Parse a list or an object that a CSV file holds as JSON, or as Python prints it. Other cells stay unchanged."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(*PARSE_ERRORS):
                return parse(cell.strip())
    return cell


def tagged_spans(edges: Iterable[tuple[int, int]], tags: Iterable[str]) -> list[dict[str, Any]]:
    """Return the spans, given where each token starts and ends, and its tag in IOB1, IOB2, BIOES, BILOU or BMES."""
    spans: list[dict[str, Any]] = []
    is_open = False
    for (start, end), tag in zip(edges, tags, strict=True):
        position, label = tag[0], tag[2:]
        if is_open and position in _CONTINUES_SPAN and label == spans[-1]["label"]:
            spans[-1]["end"] = end
        elif tag != "O":
            spans.append({"start": start, "end": end, "label": label})
        is_open = position in _LEAVES_SPAN_OPEN
    return spans
