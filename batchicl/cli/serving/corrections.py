"""Changes to the examples while they are served. Each is on disk at once, and is learned in the background."""

import json
import os
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from batchicl.prediction.predictor import Predictor
from batchicl.prediction.rules import CERTAINTY
from batchicl.task.task import Task
from batchicl.task.template import Fields, as_given

Change = dict[str, Any]
"""`texts` with their `labels` and any `new_classes`; or `texts` alone, to remove them."""


class Corrections:
    """The file has a line of JSON for each change. It is applied to the saved examples at every start."""

    def __init__(self, path: Path, task: Task, check: Callable[[Task], Any]) -> None:
        """`check` refuses a task that could not be served."""
        self.path, self.task, self._check = path, task, check
        self.pending: dict[Fields, Any] = {}
        """The labels of the texts that have been corrected, and not yet learned."""
        self._lock = threading.Condition()
        path.touch(0o600)
        whole, _, torn = path.read_bytes().rpartition(b"\n")
        with suppress(ValueError):  # an editor may leave a whole last line without its end
            if isinstance(last := json.loads(torn), dict) and "texts" in last:
                with path.open("ab") as file:
                    file.write(b"\n")
                whole, torn = path.read_bytes()[:-1], b""
        for number, line in enumerate(whole.splitlines(), 1):
            try:
                self.task = _changed(self.task, json.loads(line), is_new=False)
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"Line {number} of {path} is no correction for this model: {error}") from error
        if torn and not b'{"texts"'.startswith(torn[:8]):
            raise ValueError(f"{path} is not a file of corrections. Choose another name.")
        os.truncate(path, len(whole) + bool(whole))  # a torn line was never acknowledged

    def apply(self, change: Change) -> None:
        with self._lock:
            self._check(task := _changed(self.task, change, is_new=True))
            with self.path.open("ab", buffering=0) as file:
                line, size = json.dumps(change).encode() + b"\n", file.tell()
                if file.write(line) < len(line):
                    file.truncate(size)
                    raise OSError(f"There is no room for {self.path}.")
                os.fsync(file.fileno())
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


def _changed(task: Task, change: Change, is_new: bool) -> Task:
    if "labels" in change:
        return task.corrected(change["texts"], change["labels"], change.get("new_classes", ()))
    gone = set(task.read_texts(change["texts"]))
    if is_new and not gone <= set(task.texts):
        raise ValueError("One of these texts is not an example.")
    kept = [at for at, text in enumerate(task.texts) if text not in gone]
    return task.with_examples([task.texts[at] for at in kept], [task.labels[at] for at in kept])


def _plain(label: Any) -> Any:
    return json.loads(json.dumps(label, default=lambda number: number.item()))
