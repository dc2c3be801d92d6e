"""Changes to the examples while they are served. Each is on disk at once, and is learned in the background."""

import json
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from batchicl.cli.serving.corrections_file import CorrectionsFile, as_json
from batchicl.prediction.predictor import Predictor
from batchicl.prediction.rules import CERTAINTY
from batchicl.task.task import Task
from batchicl.task.template import Fields, as_given

Change = dict[str, Any]
"""`texts` with their `labels` and any `new_classes`; or `texts` alone, to remove them."""


class Corrections:
    """The task as it is now. The file is applied to the saved examples at every start."""

    def __init__(self, file: CorrectionsFile, check: Callable[[Task], Any]) -> None:
        """`check` refuses a task that could not be served."""
        file.path.touch(0o600)
        self._file, self.task, self._check = file, file.read(), check
        file.write(self.task)
        self.pending: dict[Fields, Any] = {}
        """The labels of the texts that have been corrected, and not yet learned."""
        self._lock = threading.Condition()

    def apply(self, change: Change) -> None:
        with self._lock:
            self._check(task := _changed(self.task, change))
            self._file.write(task)
            label_of, touched = (
                dict(zip(task.texts, task.plain_labels(), strict=True)),
                task.read_texts(change["texts"]),
            )
            self.task, self.pending = (
                task,
                {text: label_of[text] for text in [*self.pending, *touched] if text in label_of},
            )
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
                label, key = _plain(pending[text]), next(iter(answer))
                if self.task.kind.has_spans:
                    label = [span | {"text": text[0][span["start"] : span["end"]], "score": 1.0} for span in label]
                sure = {
                    name: value for name, value in (("confidence", CERTAINTY), ("finished", True)) if name in answer
                }
                answer |= dict.fromkeys(answer) | sure | {key: label}
        return answers

    def learn_in_background(
        self, fit: Callable[[Task], Predictor], serve: Callable[[Predictor], None], holds: bool
    ) -> None:
        """If the model itself `holds` a correction once it has learned it, that is then left to it."""

        def work(learned: Task) -> None:
            while True:
                with self._lock:
                    self._lock.wait_for(lambda learned=learned: self.task is not learned)  # type: ignore[misc]
                    learned = self.task
                try:
                    serve(fit(learned))
                except Exception:  # the old model goes on, and so do the corrections' own answers
                    traceback.print_exc()
                    continue
                with self._lock:
                    self.pending = {} if holds and self.task is learned else self.pending

        threading.Thread(target=work, args=[self.task], daemon=True).start()


def _changed(task: Task, change: Change) -> Task:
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
