"""Changes to the examples while they are served. Each is on disk at once, and is learned in the background.

The file of corrections: a line of JSON for each text whose label is not that of the saved model.

A line has `texts` with their `labels`, or the hash of a saved example that is `removed`. `was` is a hash of what the
save said of that text, so that a later save which says something else has the last word.
"""

import copy
import json
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from batchicl.app.teaching.student_predictor import match_key
from batchicl.prediction.model import Model
from batchicl.prediction.rules import CERTAINTY
from batchicl.saved.schema import StudentRecord
from batchicl.task.task import Task
from batchicl.task.template import Fields, as_given
from batchicl.utils.files import write_whole
from batchicl.utils.hashing import digest_of

_STARTS = (b'{"texts"', b'{"remove')


class CorrectionsFile:
    def __init__(self, path: Path, saved: Task, student: StudentRecord | None = None) -> None:
        """A `student` has no examples, and keeps their labels under hashes."""
        self.path = path
        self.saved = saved
        self._labels = _labels_by_text(saved)
        self._student = student
        path.touch(0o600)

    def read(self) -> Task:
        """The saved task, with the corrections."""
        saved = self.saved
        label_of = dict[Fields, Any]()
        removed = set[Fields]()
        text_of = {digest_of(text): text for text in saved.texts}
        for number, line in enumerate(self.path.read_bytes().splitlines(keepends=True), 1):
            try:
                change = json.loads(line) if line.strip() else {"texts": []}
                texts = [text_of.get(change["removed"])] if "removed" in change else saved.read_texts(change["texts"])
                for at, text in enumerate(texts):
                    if text is None or change.get("was", self._was(text)) != self._was(text):
                        continue
                    if "labels" in change:
                        label_of[text] = saved.kind.kept_form(change["labels"][at])
                        removed.discard(text)
                    else:
                        label_of.pop(text, None)
                        removed.add(text)
            except (ValueError, LookupError, TypeError) as error:
                is_torn = not line.endswith(b"\n") and any(start.startswith(line[:8]) for start in _STARTS)
                if not is_torn:  # a torn line was never acknowledged
                    raise ValueError(
                        f"Line {number} of {self.path} is no correction for this model: {error}"
                    ) from error
        names = [name for label in label_of.values() for name in saved.kind.names_in(label)] if saved.classes else []
        task = saved.corrected(list(label_of), list(label_of.values()), names) if label_of else saved
        return task.without(removed) if removed else task

    def write(self, task: Task) -> None:
        """Only how the task differs from the saved one, so no text stays of an example that was removed."""
        labels = _labels_by_text(task)
        changes = [
            {"texts": [as_given(task.template.fields, text)], "labels": [json.loads(given[0])], "was": self._was(text)}
            for text, given in labels.items()
            if given != self._labels.get(text)
        ]
        changes += [{"removed": digest_of(text), "was": self._was(text)} for text in self._labels if text not in labels]
        write_whole(self.path, "".join(json.dumps(change) + "\n" for change in changes).encode())

    def _was(self, text: Fields) -> str:
        return digest_of(self._student.exact_matches.get(match_key(text)) if self._student else self._labels.get(text))


def is_corrections_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8) in _STARTS and b'"was"' in file.readline()


def as_json(label: Any) -> str:
    return json.dumps(label, default=lambda number: number.item())


def _labels_by_text(task: Task) -> dict[Fields, list[str]]:
    found = defaultdict(set)
    for text, label in zip(task.texts, task.plain_labels(), strict=True):
        found[text].add(as_json(label))
    return {text: sorted(labels) for text, labels in found.items()}


Change = dict[str, Any]
"""`texts` with their `labels` and any `new_classes`; or `texts` alone, to remove them."""


class Corrections:
    """The task as it is now. The file is applied to the saved examples at every start."""

    def __init__(self, file: CorrectionsFile, model: Model) -> None:
        """The model has learned the file's corrections."""
        self._file = file
        self._model = model
        self.task = model.predictor_.task
        file.write(self.task)
        self.pending: dict[Fields, Any] = {}
        """The labels of the texts that have been corrected, and not yet learned."""
        self._lock = threading.Condition()

    def apply(self, change: Change) -> None:
        with self._lock:
            task = _apply_change(self.task, change)
            predictor = self._model.predictor_
            predictor.check_task(task)
            self._file.write(task)
            label_of = dict(zip(task.texts, task.plain_labels(), strict=True))
            touched = task.read_texts(change["texts"])
            self.task = task
            self.pending = {text: label_of[text] for text in [*self.pending, *touched] if text in label_of}
            self._lock.notify()

    def listed(self) -> list[dict[str, Any]]:
        task = self.task
        return [
            {"text": as_given(task.template.fields, text), "label": _plain(label)}
            for text, label in zip(task.texts, task.plain_labels(), strict=True)
        ]

    def overlaid(
        self, texts: Sequence[Fields], answers: list[dict[str, Any]], pending: dict[Fields, Any]
    ) -> list[dict[str, Any]]:
        """A text of those that were `pending` gets its new label. Its other keys would be the old model's."""
        for text, answer in zip(texts, answers, strict=True):
            if text in pending:
                label = _plain(pending[text])
                key = next(iter(answer))
                if self.task.kind.has_spans:
                    label = [span | {"text": text[0][span["start"] : span["end"]], "score": 1.0} for span in label]
                sure = {
                    name: value for name, value in (("confidence", CERTAINTY), ("finished", True)) if name in answer
                }
                answer |= dict.fromkeys(answer) | sure | {key: label}
        return answers

    def learn_in_background(self, serve: Callable[[Model], None]) -> None:
        """If the model itself holds a correction once it has learned it, that is then left to it."""
        holds = self._model.predictor_.uses_exact_matches

        def work(learned: Task) -> None:
            while True:
                with self._lock:
                    self._lock.wait_for(lambda learned=learned: self.task is not learned)  # type: ignore[misc]
                    learned = self.task
                try:
                    serve(model := copy.copy(self._model).fit_task(learned))
                    self._model = model
                except Exception:  # the old model goes on, and so do the corrections' own answers
                    traceback.print_exc()
                    continue
                with self._lock:
                    self.pending = {} if holds and self.task is learned else self.pending

        threading.Thread(target=work, args=[self.task], daemon=True).start()


def _apply_change(task: Task, change: Change) -> Task:
    texts = task.read_texts(change["texts"])
    if "labels" not in change:
        if not set(texts) <= set(task.texts):
            raise ValueError("One of these texts is not an example.")
        return task.without(set(texts))
    if len(set(zip(texts, map(as_json, change["labels"]), strict=False))) > len(set(texts)):
        raise ValueError("One text has two different labels. Send one of them.")
    return task.corrected(texts, change["labels"], change.get("new_classes", ()))


def _plain(label: Any) -> Any:
    return json.loads(as_json(label))
