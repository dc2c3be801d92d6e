"""The file of corrections, with a line of JSON for each text whose label is not that of the saved model.

A line has `texts` with their `labels`, or the hash of a saved example that is `removed`. `was` is a hash of what the
save said of that text, so that a later save which says something else has the last word. Only a person's
labels count for that, so a line also confirms a teacher's label, and no teacher overrules a line.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from batchicl.app.teaching.student_predictor import match_key
from batchicl.saved.schema import StudentRecord
from batchicl.task.task import Task
from batchicl.task.template import Fields, as_given
from batchicl.utils.files import write_whole
from batchicl.utils.hashing import digest_of

# Every line that the server writes begins with one of these, which are equally long.
_STARTS = (b'{"texts"', b'{"remove')
_START_BYTES = len(_STARTS[0])


class CorrectionsFile:
    """The corrections to one `saved` task, in a file that only its owner can read.

    A student's task has no examples, so the labels that it was saved with are looked up in its record, by hash.
    """

    def __init__(self, path: Path, saved: Task, student: StudentRecord | None = None) -> None:
        self.path = path
        self.saved = saved
        self._labels = _own_labels_by_text(saved)
        self._taught = set(saved.texts) - set(self._labels)
        self._student = student
        path.touch(0o600)

    def read(self) -> Task:
        """Return the saved task with the corrections applied."""
        label_of, removed = self._read_changes()
        task = self.saved
        if label_of:
            classes = []
            if task.classes:
                classes = [name for label in label_of.values() for name in task.kind.names_in(label)]
            task = task.corrected(list(label_of), list(label_of.values()), classes)
        return task.without(removed) if removed else task

    def write(self, task: Task) -> None:
        """Write how the task differs from the saved one, and no more, so that no text stays of a removed example."""
        labels = _own_labels_by_text(task)
        changes: list[dict[str, Any]] = []
        for text, given in labels.items():
            if given != self._labels.get(text):
                as_sent = as_given(task.template.fields, text)
                changes.append({"texts": [as_sent], "labels": [json.loads(given[0])], "was": self._was(text)})
        kept = set(task.texts)
        for text in dict.fromkeys(self.saved.texts):
            if text not in kept:
                changes.append({"removed": digest_of(text), "was": self._was(text)})
        write_whole(self.path, "".join(json.dumps(change) + "\n" for change in changes).encode())

    def _read_changes(self) -> tuple[dict[Fields, Any], set[Fields]]:
        """Return the corrected texts with their labels, and the removed texts. A later line overrides an earlier."""
        label_of = dict[Fields, Any]()
        removed = set[Fields]()
        text_of = {digest_of(text): text for text in self.saved.texts}

        def apply(change: dict[str, Any]) -> None:
            texts = [text_of.get(change["removed"])] if "removed" in change else self.saved.read_texts(change["texts"])
            for at, text in enumerate(texts):
                if text is None or self._is_outdated(change, text):
                    continue  # a later save has removed or relabelled the text
                if "labels" in change:
                    label_of[text] = self.saved.kind.kept_form(change["labels"][at])
                    removed.discard(text)
                else:
                    label_of.pop(text, None)
                    removed.add(text)

        for number, line in enumerate(self.path.read_bytes().splitlines(keepends=True), 1):
            try:
                if line.strip():
                    apply(json.loads(line))
            except (ValueError, LookupError, TypeError) as error:
                if not _is_torn(line):  # a torn line was never acknowledged, so it may be dropped
                    problem = f"Line {number} of {self.path} is no correction for this model: {error}"
                    raise ValueError(problem) from error
        return label_of, removed

    def _is_outdated(self, change: dict[str, Any], text: Fields) -> bool:
        """Tell whether a person's labels for the text were changed in a save after this line was written."""
        return text not in self._taught and change.get("was", self._was(text)) != self._was(text)

    def _was(self, text: Fields) -> str:
        """Return a hash of a person's labels that the saved model has for a text."""
        if self._student:
            return digest_of(self._student.exact_matches.get(match_key(text)))
        return digest_of(self._labels.get(text))


def _is_torn(line: bytes) -> bool:
    """Tell whether a line is the start of a correction whose writing broke off."""
    return not line.endswith(b"\n") and any(start.startswith(line[:_START_BYTES]) for start in _STARTS)


def is_corrections_file(path: Path) -> bool:
    """Tell whether a server wrote this file, by its first line."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(_START_BYTES) in _STARTS and b'"was"' in file.readline()


def as_json(label: Any) -> str:
    """Return a label as JSON. It may hold NumPy's numbers."""
    return json.dumps(label, default=lambda number: number.item())


def _own_labels_by_text(task: Task) -> dict[Fields, list[str]]:
    """Return the distinct labels that a person gave each text, as JSON. Copies of a text may have different ones."""
    found = defaultdict(set)
    for text, label, origin in zip(task.texts, task.plain_labels(), task.origins, strict=True):
        if not origin.is_taught:
            found[text].add(as_json(label))
    return {text: sorted(labels) for text, labels in found.items()}
