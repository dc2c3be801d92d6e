"""Files as labelling tools export them. Each reader knows one tool's layout, and gives a plain table.

A row that is no example, such as one that was skipped or rejected, gets a blank label.
"""

import json
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from batchicl.data.labels_sheet import is_labels_file, read_labels_sheet
from batchicl.data.spans import as_data, from_tokens
from batchicl.data.table import Row, Table, failing_as, is_blank
from batchicl.task.inputs import as_several

Record = dict[str, Any]

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+?),?(?: ,)?(?!\S) ?")
_CHOICES = re.compile(r"""\{\s*["']choices["']\s*:""")
_SAMPLE_ROWS = 5_000
_LABEL_STUDIO_COLUMNS = {"annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement"}


def is_fasttext(path: Path, encoding: str) -> bool:
    with path.open(encoding=encoding) as file:
        first = next(filter(str.strip, file), "").split()
    return bool(first) and any(word.startswith("__label__") for word in (first[0], first[-1]))


def read_fasttext(path: Path, encoding: str) -> Table:
    def records() -> Iterator[tuple[int, Record]]:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    labels = _FASTTEXT_LABEL.findall(line) or None
                    yield number, {"text": _FASTTEXT_LABEL.sub("", line).strip(), "label": labels}

    return _unwrap_single_labels(Table.of_records(str(path), "line", records), ["label"])


def with_plain_rows(table: Table) -> Table:
    """For any file, labelled or not."""
    first = list(islice(table.rows(), 1))
    if first and {"fields", "responses"} <= set(table.columns):
        return (
            _map_rows(table, _flat_argilla)
            if isinstance(first[0].cells[table.columns.index("fields")], dict)
            else table
        )
    if first and "tokens" in table.columns and "text" not in table.columns:
        return from_tokens(table) if isinstance(first[0].cells[table.columns.index("tokens")], list) else table
    if first and "data" in table.columns and {"annotations", "completions"} & set(table.columns):
        return _label_studio(table) if isinstance(first[0].cells[table.columns.index("data")], dict) else table
    return table


def with_plain_labels(table: Table) -> Table:
    """For a file that is read for its labels."""
    columns = set(table.columns)
    if is_labels_file(table):
        return read_labels_sheet(table)
    if any(title.endswith(".responses") for title in columns):
        return _argilla(table)
    sample = (cell for row in islice(table.rows(), _SAMPLE_ROWS) for cell in row.cells)
    if {"annotation_id", "annotator"} <= columns or any(
        isinstance(cell, str) and _CHOICES.match(cell) for cell in sample
    ):
        return _label_studio_min(table)
    if "answer" in columns and columns & {"label", "accept", "spans"}:
        answers = {str(record["answer"]) for _, record in table.records() if not is_blank(record["answer"])}
        return _prodigy(table) if answers and answers <= {"accept", "reject", "ignore"} else table
    if columns & {"label", "entities"} and ({"id", "Comments"} <= columns or {"id", "data", "label"} == columns):
        return _doccano(table)
    return table


def _label_studio(table: Table) -> Table:
    """Its JSON has each task's fields under `data`, and the results of each annotation by their control's name."""
    tasks = []
    controls = dict[str, None]()
    for number, task in table.records():
        with failing_as(f"{table.place(number)} is not a task as Label Studio exports it."):
            done = [
                each
                for each in task.get("annotations") or task.get("completions") or ()
                if not each.get("was_cancelled")
            ]
            votes = [_results(each["result"]) for each in [each for each in done if each.get("ground_truth")] or done]
            tasks.append((number, {"id": task.get("id"), **task["data"]}, votes))
            controls.update(dict.fromkeys(name for vote in votes for name in vote))
    return _by_majority(table, [(*task[:2], _by_control(task[2], controls)) for task in tasks], list(controls))


def _results(results: list[Record]) -> Record:
    found: Record = {}
    for result in (result for result in results if "value" in result):  # a relation has none
        found[result["from_name"]] = found.get(result["from_name"], []) + _value(result["value"])
    return found


def _value(value: Record) -> list[Any]:
    if "start" in value:
        return [
            {key: value.get(key) for key in ("start", "end", "text")} | {"label": label} for label in value["labels"]
        ]
    if "taxonomy" in value:
        return [" > ".join(path) for path in value["taxonomy"]]
    given: Any = next((value[key] for key in ("choices", "rating", "number", "text") if key in value), [])
    return given if isinstance(given, list) else [given]


def _label_studio_min(table: Table) -> Table:
    """Its CSV and JSON-MIN have a row for each annotation, with the fields and the controls side by side."""
    rows = []
    nested = dict[str, None]()
    for number, record in table.records():
        record = {name: cell for name, cell in record.items() if name not in _LABEL_STUDIO_COLUMNS}
        for name, cell in record.items():
            values = as_several(as_data(cell))
            if values and all(
                isinstance(each, dict) and {"choices", "labels", "taxonomy", "rating"} & set(each) for each in values
            ):
                with failing_as(f"{table.place(number)} is not an annotation as Label Studio exports it."):
                    record[name] = [label for each in values for label in _value(each)]
                    nested[name] = None
        rows.append((number, record))
    by_task = defaultdict(list)
    for number, record in rows:
        by_task[str(record.get("id", number))].append((number, record))
    # What differs between the annotations of one task must be a control, too.
    differing = (
        name
        for task in by_task.values()
        for name, cell in task[0][1].items()
        if any(other[name] != cell for _, other in task)
    )
    controls = list(dict.fromkeys([*nested, *differing]))
    tasks = []
    for task in by_task.values():
        given = ({name: record[name] for name in controls if not is_blank(record[name])} for _, record in task)
        tasks.append((*task[0], _by_control(list(filter(None, given)), controls)))
    return _by_majority(table, tasks, controls)


def _flat_argilla(record: Record) -> Record:
    """As Argilla itself flattens a record."""
    flat = {"id": record.get("id"), **(record["fields"] or {}), **(record.get("metadata") or {})}
    for question, responses in (record["responses"] or {}).items():
        flat[f"{question}.responses"] = [each.get("value") for each in responses]
        flat[f"{question}.responses.status"] = [each.get("status") for each in responses]
    return flat


def _argilla(table: Table) -> Table:
    """A question's column lists the responses, and another their statuses. Only those that were submitted vote."""
    questions = [title for title in table.columns if title.endswith(".responses")]
    tasks = []
    for number, record in table.records():
        votes = {}
        for name in questions:
            given, statuses = (as_data(record.get(title)) for title in (name, f"{name}.status"))
            pairs = zip_longest(*([] if is_blank(cell) else as_several(cell) for cell in (given, statuses)))
            votes[name] = [vote for vote, status in pairs if vote is not None and status in (None, "submitted")]
        fields = {name: cell for name, cell in record.items() if not re.search(r"\.(responses|suggestion)\b", name)}
        tasks.append((number, fields, votes))
    return _by_majority(table, tasks, questions)


def _by_control(annotations: list[Record], controls: Iterable[str]) -> dict[str, list[Any]]:
    return {name: [annotation.get(name, []) for annotation in annotations] for name in controls}


def _by_majority(table: Table, tasks: list[tuple[int, Record, dict[str, list[Any]]]], controls: list[str]) -> Table:
    """Each task has its number, its fields, and the votes for each control."""

    def as_set(labels: Any) -> str:
        return json.dumps(sorted(labels, key=str) if isinstance(labels, list) else [labels])

    rows, tied = [], []
    for number, fields, votes in tasks:
        labels = dict.fromkeys(controls)
        for name in filter(votes.get, controls):
            (winner, most), *others = Counter(map(as_set, votes[name])).most_common(2)
            if others and others[0][1] == most:
                tied.append(number)
            else:
                labels[name] = json.loads(winner)
        rows.append((number, fields | labels))
    if tied:
        where = table.list_rows(tied)
        warnings.warn(
            f"In {table.name}, {len(tied)} rows count as unlabelled: their votes tie ({where}).", stacklevel=2
        )
    return _unwrap_single_labels(Table.of_records(table.name, table.unit, lambda: iter(rows)), controls)


def _doccano(table: Table) -> Table:
    """Its CSV joins labels with #. A text that nobody has labelled yet has an empty list."""
    labelled = [cell for _, record in table.records() if (cell := record.get("label") or record.get("entities"))]
    # Among spans, though, a few such texts are those that have none.
    empty: Any = (
        []
        if 2 * len(labelled) > table.count
        and isinstance(labelled[0][0] if isinstance(labelled[0], list) else "", list | dict)
        else None
    )

    def row(record: Record) -> Record:
        labels = record.pop("label", None) or record.pop("entities", None)
        kept = {
            "text" if name == "data" else name: cell
            for name, cell in record.items()
            if name not in ("Comments", "entities", "relations")
        }
        return kept | {"label": re.split(r"#(?=[^#])", labels) if isinstance(labels, str) else labels or empty}

    return _unwrap_single_labels(_map_rows(table, row), ["label"])


def _prodigy(table: Table) -> Table:
    """It has a row for each decision, so one text may have several."""
    decisions = [(number, record, _fields(record)) for number, record in table.records()]
    asked = {str(record.get("label")) for _, record, _ in decisions}
    # Asked about one label throughout, a rejection is the other class. Otherwise it does not tell what is right.
    is_binary = len(asked) == 1 and not {"accept", "spans"} & set(table.columns)
    rows: dict[str, tuple[int, Record]] = {}
    for number, record, fields in decisions:
        row = rows.setdefault(json.dumps(fields, default=str), (number, fields | {"label": None}))[1]
        if record["answer"] == "accept":
            given = next(
                (record[key] or [] for key in ("accept", "spans") if key in record and not record.get("label")), None
            )
            row["label"] = [*(row["label"] or ()), *([record.get("label")] if given is None else given)]
        elif record["answer"] == "reject" and is_binary:
            row["label"] = [f"not {record['label']}"]
    return _unwrap_single_labels(Table.of_records(table.name, table.unit, lambda: iter(rows.values())), ["label"])


def _fields(record: Record) -> Record:
    ours = "label", "answer", "score", "priority"
    return {
        name: cell
        for name, cell in record.items()
        if isinstance(cell, str) and name not in ours and not name.startswith("_")
    }


def _map_rows(table: Table, change: Callable[[Record], Record]) -> Table:
    return Table.of_records(
        table.name, table.unit, lambda: ((number, change(record)) for number, record in table.records())
    )


def _unwrap_single_labels(table: Table, names: Sequence[str]) -> Table:
    """These tools write lists whatever the task. Where no row has two labels, each text has one."""
    single = {table.columns.index(name) for name in names}
    for row in table.rows():
        lists = ((at, row.cells[at]) for at in single if isinstance(row.cells[at], list))
        single -= {
            at
            for at, cell in lists
            if len(set(map(str, cell))) > 1 or any(isinstance(each, dict | list) for each in cell)
        }

    def rows() -> Iterator[Row]:
        for number, cells in table.rows():
            yield Row(
                number,
                [
                    next(iter(cell), None) if at in single and isinstance(cell, list) else cell
                    for at, cell in enumerate(cells)
                ],
            )

    return replace(table, rows=rows, label_titles=tuple(names))
