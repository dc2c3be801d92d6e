"""Changes to the examples while they are served. Each is on disk at once, and is learned in the background."""

import copy
import json
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from batchicl.app.serving.corrections_file import CorrectionsFile, as_json
from batchicl.prediction.model import Model
from batchicl.prediction.rules import CERTAINTY
from batchicl.task.task import Task
from batchicl.task.template import Fields, as_given

Change = dict[str, Any]
"""A change has `texts` with their `labels` and any `new_classes`, or `texts` alone, to remove them."""


class Corrections:
    """The served task with all its corrections so far, some of which the model may not have learned yet.

    The file is applied to the saved examples at every start, so the given `model` has learned all that it holds.
    """

    def __init__(self, file: CorrectionsFile, model: Model) -> None:
        self._file = file
        self._model = model
        self.task = model.predictor_.task
        file.write(self.task)
        self.pending: dict[Fields, Any] = {}
        """The labels of the texts that have been corrected, and not yet learned."""
        self._lock = threading.Condition()

    def apply(self, change: Change) -> None:
        """Check a change, write it to disk, and wake the thread that learns it."""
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
        """Return each example's `text`, `label` and `source`, in a form that JSON can hold."""
        task = self.task
        return [
            {"text": as_given(task.template.fields, text), "label": _plain(label), "source": origin.source}
            for text, label, origin in zip(task.texts, task.plain_labels(), task.origins, strict=True)
        ]

    def overlaid(
        self, texts: Sequence[Fields], answers: list[dict[str, Any]], pending: dict[Fields, Any]
    ) -> list[dict[str, Any]]:
        """Give the texts that were `pending` their new labels, in place of the model's `answers`, and return those."""
        for text, answer in zip(texts, answers, strict=True):
            if text in pending:
                self._overlay(answer, text, _plain(pending[text]))
        return answers

    def learn_in_background(self, serve: Callable[[Model], None]) -> None:
        """Start a thread that refits the model after each change, and hands every new model to `serve`."""
        threading.Thread(target=self._keep_learning, args=[serve, self.task], daemon=True).start()

    def _overlay(self, answer: dict[str, Any], text: Fields, label: Any) -> None:
        """Put a corrected label under an answer's first key. The other keys are cleared, being the old model's."""
        if self.task.kind.has_spans:
            label = [span | {"text": text[0][span["start"] : span["end"]], "score": 1.0} for span in label]
        label_key = next(iter(answer))
        answer.update(dict.fromkeys(answer))
        if "confidence" in answer:
            answer["confidence"] = CERTAINTY
        if "finished" in answer:
            answer["finished"] = True
        answer[label_key] = label

    def _keep_learning(self, serve: Callable[[Model], None], learned: Task) -> None:
        # Only a model that gives its examples their own labels can take over the corrections that it has learned.
        keeps_labels = self._model.predictor_.uses_exact_matches
        while True:
            with self._lock:
                while self.task is learned:
                    self._lock.wait()
                learned = self.task
            try:
                model = copy.copy(self._model).fit_task(learned)
                serve(model)
                self._model = model
            except Exception:  # the old model goes on, and so do the corrections' own answers
                traceback.print_exc()
                continue
            with self._lock:
                if keeps_labels and self.task is learned:
                    self.pending = {}


def _apply_change(task: Task, change: Change) -> Task:
    texts = task.read_texts(change["texts"])
    if "labels" not in change:
        if not set(texts) <= set(task.texts):
            raise ValueError("One of these texts is not an example.")
        return task.without(set(texts))
    distinct_pairs = set(zip(texts, map(as_json, change["labels"]), strict=False))
    if len(distinct_pairs) > len(set(texts)):
        raise ValueError("One text has two different labels. Send one of them.")
    return task.corrected(texts, change["labels"], change.get("new_classes", ()))


def _plain(label: Any) -> Any:
    return json.loads(as_json(label))
