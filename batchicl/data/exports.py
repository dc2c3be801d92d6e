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
from typing import Any, NamedTuple

from batchicl.data.labels_sheet import is_labels_file, read_labels_sheet
from batchicl.data.spans import as_data, from_tokens
from batchicl.data.table import Row, Table, failing_as, is_blank
from batchicl.task.inputs import as_several

Record = dict[str, Any]

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+?),?(?: ,)?(?!\S) ?")
# Label Studio writes several choices into a CSV cell as an object that starts like this.
_CHOICES = re.compile(r"""\{\s*["']choices["']\s*:""")
# Such a cell is looked for in this many of the first rows. It is a rough choice, not tuned.
_SAMPLE_ROWS = 5_000
# These columns and keys are the tools' own, and so are neither texts nor labels.
_LABEL_STUDIO_COLUMNS = {"annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement"}
_DOCCANO_COLUMNS = ("Comments", "entities", "relations")
_PRODIGY_KEYS = ("label", "answer", "score", "priority")
# An object with one of these keys is the value of a control, which is Label Studio's word for a question.
_CONTROL_KEYS = {"choices", "labels", "taxonomy", "rating"}


class _AnnotatedRow(NamedTuple):
    """A text that several people may have labelled."""

    number: int
    fields: Record
    votes: dict[str, list[Any]]
    """Each question has a list of the answers that were given to it."""


def is_fasttext(path: Path, encoding: str) -> bool:
    """Tell whether a file is in fastText's format, by whether its first line starts or ends with a label."""
    with path.open(encoding=encoding) as file:
        words = next(filter(str.strip, file), "").split()
    return bool(words) and any(word.startswith("__label__") for word in (words[0], words[-1]))


def read_fasttext(path: Path, encoding: str) -> Table:
    """Read a file that has a text on each line, with its labels written as `__label__name`."""

    def records() -> Iterator[tuple[int, Record]]:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    labels = _FASTTEXT_LABEL.findall(line) or None
                    yield number, {"text": _FASTTEXT_LABEL.sub("", line).strip(), "label": labels}

    return _unwrap_single_labels(Table.of_records(str(path), "line", records), ["label"])


def with_plain_rows(table: Table) -> Table:
    """Give an export's texts columns of their own, where they are nested or in tokens. Other tables stay unchanged."""
    first = next(table.rows(), None)
    if first is None:
        return table
    columns = set(table.columns)

    def holds(title: str, kind: type) -> bool:
        return isinstance(first.cells[table.columns.index(title)], kind)

    if {"fields", "responses"} <= columns:
        return _map_rows(table, _flatten_argilla) if holds("fields", dict) else table
    if "tokens" in columns and "text" not in columns:
        return from_tokens(table) if holds("tokens", list) else table
    if "data" in columns and columns & {"annotations", "completions"}:
        return _read_label_studio(table) if holds("data", dict) else table
    return table


def with_plain_labels(table: Table) -> Table:
    """Turn an export's annotations into plain label columns, with a row for each text. Other tables stay unchanged."""
    columns = set(table.columns)
    if is_labels_file(table):
        return read_labels_sheet(table)
    if any(title.endswith(".responses") for title in columns):
        return _read_argilla(table)
    if {"annotation_id", "annotator"} <= columns or _has_choices(table):
        return _read_flat_label_studio(table)
    if "answer" in columns and columns & {"label", "accept", "spans"}:
        answers = {str(record["answer"]) for _, record in table.records() if not is_blank(record["answer"])}
        return _read_prodigy(table) if answers and answers <= {"accept", "reject", "ignore"} else table
    if columns & {"label", "entities"} and ({"id", "Comments"} <= columns or {"id", "data", "label"} == columns):
        return _read_doccano(table)
    return table


def _has_choices(table: Table) -> bool:
    cells = (cell for row in islice(table.rows(), _SAMPLE_ROWS) for cell in row.cells)
    return any(isinstance(cell, str) and _CHOICES.match(cell) for cell in cells)


def _read_label_studio(table: Table) -> Table:
    """Read Label Studio's JSON, which has each task's fields under `data`, and a list of its annotations."""
    tasks = []
    controls: dict[str, None] = {}
    for number, task in table.records():
        with failing_as(f"{table.place(number)} is not a task as Label Studio exports it."):
            annotations = [_labels_by_control(annotation["result"]) for annotation in _counted_annotations(task)]
            tasks.append((number, {"id": task.get("id"), **task["data"]}, annotations))
            controls.update(dict.fromkeys(name for annotation in annotations for name in annotation))
    rows = [_AnnotatedRow(number, fields, _votes_of(annotations, controls)) for number, fields, annotations in tasks]
    return _label_by_majority(table, rows, list(controls))


def _counted_annotations(task: Record) -> list[Record]:
    """Return a task's annotations that are marked as ground truth, or else all that were not cancelled."""
    annotations = task.get("annotations") or task.get("completions") or ()
    done = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    return [annotation for annotation in done if annotation.get("ground_truth")] or done


def _labels_by_control(results: list[Record]) -> Record:
    """Gather the results of one annotation into a list of labels for each control."""
    labels: Record = {}
    for result in results:
        if "value" in result:  # a relation has none
            labels.setdefault(result["from_name"], []).extend(_labels_in(result["value"]))
    return labels


def _labels_in(value: Record) -> list[Any]:
    """Return the spans, the paths in a taxonomy, or the other answers that a control's value holds."""
    if "start" in value:
        span = {key: value.get(key) for key in ("start", "end", "text")}
        return [span | {"label": label} for label in value["labels"]]
    if "taxonomy" in value:
        return [" > ".join(path) for path in value["taxonomy"]]
    for key in ("choices", "rating", "number", "text"):
        if key in value:
            return value[key] if isinstance(value[key], list) else [value[key]]
    return []


def _read_flat_label_studio(table: Table) -> Table:
    """Read Label Studio's CSV or JSON-MIN, which has a row of fields and controls for each annotation."""
    tasks: dict[str, list[tuple[int, Record]]] = defaultdict(list)
    controls: dict[str, None] = {}
    for number, written in table.records():
        record = {name: cell for name, cell in written.items() if name not in _LABEL_STUDIO_COLUMNS}
        for name, cell in record.items():
            values = as_several(as_data(cell))
            if values and all(isinstance(value, dict) and _CONTROL_KEYS & set(value) for value in values):
                with failing_as(f"{table.place(number)} is not an annotation as Label Studio exports it."):
                    record[name] = [label for value in values for label in _labels_in(value)]
                controls[name] = None
        tasks[str(record.get("id", number))].append((number, record))

    # What differs between the annotations of one task must be a control, too.
    for task in tasks.values():
        _, first = task[0]
        for name, cell in first.items():
            if any(other[name] != cell for _, other in task):
                controls[name] = None

    rows = []
    for task in tasks.values():
        number, first = task[0]
        annotations = [{name: record[name] for name in controls if not is_blank(record[name])} for _, record in task]
        answered = [annotation for annotation in annotations if annotation]
        rows.append(_AnnotatedRow(number, first, _votes_of(answered, controls)))
    return _label_by_majority(table, rows, list(controls))


def _flatten_argilla(record: Record) -> Record:
    """Flatten a record in the way that Argilla itself does."""
    flat = {"id": record.get("id"), **(record["fields"] or {}), **(record.get("metadata") or {})}
    for question, responses in (record["responses"] or {}).items():
        flat[f"{question}.responses"] = [response.get("value") for response in responses]
        flat[f"{question}.responses.status"] = [response.get("status") for response in responses]
    return flat


def _read_argilla(table: Table) -> Table:
    """Read Argilla's flat export, where a question's column lists the responses, and another their statuses."""
    questions = [title for title in table.columns if title.endswith(".responses")]
    rows = []
    for number, record in table.records():
        votes = {question: _submitted_responses(record, question) for question in questions}
        fields = {name: cell for name, cell in record.items() if not re.search(r"\.(responses|suggestion)\b", name)}
        rows.append(_AnnotatedRow(number, fields, votes))
    return _label_by_majority(table, rows, questions)


def _submitted_responses(record: Record, question: str) -> list[Any]:
    """Return the responses to a question that were submitted, or that have no status."""

    def items_in(title: str) -> list[Any]:
        cell = as_data(record.get(title))
        return [] if is_blank(cell) else as_several(cell)

    pairs = zip_longest(items_in(question), items_in(f"{question}.status"))
    return [response for response, status in pairs if response is not None and status in (None, "submitted")]


def _votes_of(annotations: list[Record], controls: Iterable[str]) -> dict[str, list[Any]]:
    """Return each annotation's answer to each control. Leaving a control open is a vote for no label."""
    return {name: [annotation.get(name, []) for annotation in annotations] for name in controls}


def _label_by_majority(table: Table, rows: list[_AnnotatedRow], questions: list[str]) -> Table:
    """Return a table with a column for each question, which has the commonest answer, or a blank for a tie."""

    def as_key(labels: Any) -> str:
        return json.dumps(sorted(labels, key=str) if isinstance(labels, list) else [labels])

    records = []
    tied = []
    for number, fields, votes in rows:
        labels = dict.fromkeys(questions)
        for question in filter(votes.get, questions):
            (winner, most), *runner_up = Counter(map(as_key, votes[question])).most_common(2)
            if any(count == most for _, count in runner_up):
                tied.append(number)
            else:
                labels[question] = json.loads(winner)
        records.append((number, fields | labels))
    if tied:
        message = f"In {table.name}, {len(tied)} rows count as unlabelled: their votes tie ({table.list_rows(tied)})."
        warnings.warn(message, stacklevel=2)
    return _unwrap_single_labels(Table.of_records(table.name, table.unit, lambda: iter(records)), questions)


def _read_doccano(table: Table) -> Table:
    """Read doccano's export. Its CSV joins labels with #, and a text that nobody has labelled has an empty list."""
    cells = (record.get("label") or record.get("entities") for _, record in table.records())
    labelled = [cell for cell in cells if cell]
    # Where most texts have spans, though, an empty list says that a text has none.
    is_mostly_labelled = 2 * len(labelled) > table.count
    has_spans = is_mostly_labelled and isinstance(labelled[0], list) and isinstance(labelled[0][0], list | dict)
    empty: Any = [] if has_spans else None

    def plain_record(record: Record) -> Record:
        labels = record.pop("label", None) or record.pop("entities", None)
        if isinstance(labels, str):
            labels = re.split(r"#(?=[^#])", labels)
        kept = {name: cell for name, cell in record.items() if name not in _DOCCANO_COLUMNS}
        renamed = {"text" if name == "data" else name: cell for name, cell in kept.items()}
        return renamed | {"label": labels or empty}

    return _unwrap_single_labels(_map_rows(table, plain_record), ["label"])


def _read_prodigy(table: Table) -> Table:
    """Read Prodigy's export, which has a row for each decision, so that one text may have several rows."""
    decisions = list(table.records())
    asked = {str(record.get("label")) for _, record in decisions}
    # If one label was asked about throughout, a rejection is the other class. Otherwise it does not tell what is right.
    is_binary = len(asked) == 1 and not {"accept", "spans"} & set(table.columns)
    rows: dict[str, tuple[int, Record]] = {}
    for number, record in decisions:
        fields = _prodigy_fields(record)
        _, row = rows.setdefault(json.dumps(fields, default=str), (number, fields | {"label": None}))
        if record["answer"] == "accept":
            row["label"] = [*(row["label"] or ()), *_accepted_labels(record)]
        elif record["answer"] == "reject" and is_binary:
            row["label"] = [f"not {record['label']}"]
    return _unwrap_single_labels(Table.of_records(table.name, table.unit, lambda: iter(rows.values())), ["label"])


def _accepted_labels(decision: Record) -> Any:
    """Return the label that Prodigy asked about, or else the options that were chosen or the spans that were marked."""
    if not decision.get("label"):
        for key in ("accept", "spans"):
            if key in decision:
                return decision[key] or []
    return [decision.get("label")]


def _prodigy_fields(decision: Record) -> Record:
    """Return the texts of a decision, without what Prodigy has added."""
    return {
        name: cell
        for name, cell in decision.items()
        if isinstance(cell, str) and name not in _PRODIGY_KEYS and not name.startswith("_")
    }


def _map_rows(table: Table, change: Callable[[Record], Record]) -> Table:
    def records() -> Iterator[tuple[int, Record]]:
        return ((number, change(record)) for number, record in table.records())

    return Table.of_records(table.name, table.unit, records)


def _unwrap_single_labels(table: Table, names: Sequence[str]) -> Table:
    """Mark these columns as labels, and replace the lists in a column by single labels if no row has more.

    The tools write lists whatever the task.
    """
    single = {table.columns.index(name) for name in names}
    for _, cells in table.rows():
        single -= {at for at in single if isinstance(cells[at], list) and _needs_list(cells[at])}

    def rows() -> Iterator[Row]:
        for number, written in table.rows():
            cells = list(written)
            for at in single:
                if isinstance(cells[at], list):
                    cells[at] = cells[at][0] if cells[at] else None
            yield Row(number, cells)

    return replace(table, rows=rows, label_titles=tuple(names))


def _needs_list(labels: list[Any]) -> bool:
    """Tell whether a list has several different labels, or spans."""
    return len(set(map(str, labels))) > 1 or any(isinstance(label, dict | list) for label in labels)
