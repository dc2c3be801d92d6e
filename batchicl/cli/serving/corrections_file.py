"""The file of corrections: a line of JSON for each text whose label is not that of the saved model.

A line has `texts` with their `labels`, or the hash of a saved example that is `removed`. `was` is a hash of what the
save said of that text, so that a later save which says something else has the last word.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchicl.task.task import Task
from batchicl.task.template import Fields, as_given
from batchicl.utils.files import write_whole
from batchicl.utils.hashing import digest_of

_STARTS = (b'{"texts"', b'{"remove')


class CorrectionsFile:
    def __init__(self, path: Path, saved: Task, saved_labels: Callable[[Fields], Any] | None = None) -> None:
        """A student has no examples, and so tells its `saved_labels` for a text."""
        self.path, self.saved, self._labels = path, saved, _labels_by_text(saved)
        self._saved_labels = saved_labels or self._labels.get

    def read(self) -> Task:
        """The saved task, with the corrections."""
        saved, label_of, removed = self.saved, dict[Fields, Any](), set[Fields]()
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
        return digest_of(self._saved_labels(text))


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
