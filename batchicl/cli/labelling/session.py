"""What the page shows and changes. It never waits for the model."""

import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

from batchicl.cli.labelling.labels_file import LabelsFile, Record
from batchicl.data.labels_sheet import NONE_FITS, RANDOM, ROW, SKIPPED, STATUS
from batchicl.task.kinds import KINDS, check_length
from batchicl.task.spans import checked_spans
from batchicl.task.spelling import label_key
from batchicl.task.unlabelled import RANDOM_ONE_IN
from batchicl.utils.hashing import text_digest

MAX_UNDO = 200


class Session:
    """`lock` guards all of it, and is notified when the labels change."""

    def __init__(self, file: LabelsFile, classes: Sequence[str]) -> None:
        file.kind = file.kind or "classification"
        self.file = file
        self.kind = file.kind
        self.lock = threading.Condition()
        if self.kind == "spans" and len(file.fields) > 1:
            raise ValueError("Spans are offsets into one text. Name one --text-column.")
        self.version = 0
        self._classes = list(classes)
        self._digests = {row: text_digest(text) for row, text in file.texts.items()}
        self._done = self._answered(file.records)
        self._history: list[tuple[list[Record], list[str]]] = []
        row_of = {digest: row for row, digest in self._digests.items()}
        listed = ((row_of.get(text_digest(file.text_of(record))), record[RANDOM]) for record in file.records)
        self.queue: dict[int, bool] = {row: bool(is_random) for row, is_random in listed if row is not None}
        """The next rows, and whether each was drawn at random. The first is the one that is shown."""
        self.guesses: dict[int, Any] = {}
        """For some of those: the probability of each class, or the spans."""
        self.status = "Loading the model. You can start already."
        self.quality = dict[str, Any]()

    def state(self) -> dict[str, Any]:
        with self.lock:
            counts = Counter(name for record in self.file.records for name in self._names(record["label"]))
            row = self.current()
            return {
                "kind": self.kind,
                "version": self.version,
                "file": self.file.path.name,
                "row": row,
                "fields": [] if row is None else list(zip(self.file.fields, self.file.texts[row], strict=True)),
                "guess": self.guesses.get(row) if row is not None else None,
                "classes": [(name, counts[name]) for name in dict.fromkeys([*self._classes, *counts])],
                "labelled": sum(record["label"] is not None for record in self.file.records),
                "status": self.status,
                "quality": self.quality,
                "can_undo": bool(self._history or self.file.records),
            }

    def current(self) -> int | None:
        """Until the model has chosen some, rows come at random."""
        self.queue = {row: is_random for row, is_random in self.queue.items() if self._digests[row] not in self._done}
        if not self.queue:
            rows = list(self._digests)
            row = next((row for row in [*rows[::RANDOM_ONE_IN], *rows] if self._digests[row] not in self._done), None)
            self.queue = {} if row is None else {row: True}
        return next(iter(self.queue), None)

    def answer(self, row: int, label: Any, status: str | None) -> None:
        """A second answer for one row, as from another tab, takes the place of the first."""
        with self.lock:
            if row not in self._digests or status not in (None, SKIPPED, NONE_FITS):
                raise ValueError("There is no such row, or no such status.")
            if status == NONE_FITS and self.kind != "classification":
                label = []
                status = None
            records = [r for r in self.file.records if text_digest(self.file.text_of(r)) != self._digests[row]]
            earlier = next((r[RANDOM] for r in self.file.records if r[ROW] == row), False)
            record = self.file.new_record(row, self.queue.get(row, earlier))
            record |= {STATUS: status} if status else {"label": self._checked(label, self.file.texts[row][0])}
            self._change([*records, record], [*self._classes, *self._names(record["label"])])

    def rename(self, old: str, new: str) -> None:
        """To the name of another class, it merges the two."""
        with self.lock:
            new = self._known(new, [name for name, _ in self.state()["classes"] if name != old])

            def renamed(label: Any) -> Any:
                if isinstance(label, list):
                    return list(map(renamed, label)) if self.kind == "spans" else sorted(set(map(renamed, label)))
                return (
                    label | {"label": renamed(label["label"])}
                    if isinstance(label, dict)
                    else new
                    if label == old
                    else label
                )

            self.guesses = {}
            self._change(
                [record | {"label": renamed(record["label"])} for record in self.file.records],
                list(map(renamed, self._classes)),
            )

    def undo(self) -> None:
        with self.lock:
            before = self.file.records
            records, classes = self._history[-1] if self._history else (before[:-1], self._classes)
            self._write(records, classes)
            del self._history[-1:]
            row_of = {digest: row for row, digest in self._digests.items()}
            reopened = ((text_digest(self.file.text_of(record)), record[RANDOM]) for record in before)
            self.queue = {
                row_of[key]: bool(is_random) for key, is_random in reopened if key in row_of and key not in self._done
            } | self.queue

    def _change(self, records: list[Record], classes: list[str]) -> None:
        before = self.file.records, self._classes
        self._write(records, classes)
        self._history = [*self._history[-MAX_UNDO:], before]

    def _write(self, records: list[Record], classes: list[str]) -> None:
        self.file.write(records)
        self._classes, self._done = list(dict.fromkeys(classes)), self._answered(records)
        self.version += 1
        self.lock.notify_all()

    def _answered(self, records: list[Record]) -> set[str]:
        """A row that `suggest` has added is still open."""
        done = (record for record in records if record["label"] is not None or record.get(STATUS))
        return {text_digest(self.file.text_of(record)) for record in done}

    def _names(self, label: Any) -> list[Any]:
        return [] if label is None else KINDS[self.kind].names_in(label)

    def _checked(self, label: Any, text: str) -> Any:
        classes = [name for name, _ in self.state()["classes"]]
        if self.kind == "classification":
            return self._known(label, classes)
        if not isinstance(label, list):
            raise ValueError("The answer must be a list.")
        if self.kind == "multi_label":
            return sorted({self._known(name, classes) for name in label})
        return [
            span._replace(label=self._known(span.label, classes))._asdict()
            for span in checked_spans(text, label, "The answer")
        ]

    def _known(self, name: Any, classes: list[str]) -> str:
        """In the spelling of the class that it names, if there is one."""
        if not isinstance(name, str) or not name.strip():
            raise ValueError("A class needs a name.")
        check_length(name, "The name")
        return next((known for known in classes if label_key(known) == label_key(name)), " ".join(name.split()))
