"""How a row's answer in the labels file and its marks on the page turn into each other, for each kind of task."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from batchicl.app.common.class_list import Classes
from batchicl.app.labelling.history import Mark
from batchicl.app.labelling.labels_file import LabelsFile, Record
from batchicl.data.labels_sheet import LABEL, NONE_FITS, SKIPPED, STATUS
from batchicl.data.table import is_blank
from batchicl.task.inputs import as_several
from batchicl.task.kinds import TaskKind
from batchicl.task.spans import checked_spans
from batchicl.task.spelling import shorten

LABELLED = "labelled"
# A message quotes this much of a span.
SAID_CHARACTERS = 30


def answer_in(record: Record | None) -> tuple[Any, ...]:
    """Give the cells that hold a record's answer, in a form that is all None if it has no answer."""
    cells = [(record or {}).get(name) for name in (LABEL, STATUS)]
    return tuple(None if is_blank(cell) else [cell] for cell in cells)


def rename_marks(marks: list[Mark], old: str, new: str) -> list[Mark]:
    """Rename a class. Where it merges into another label of the same text, one of the two is left."""
    renamed = [mark | {LABEL: new} if mark[LABEL] == old else mark for mark in marks]
    return [mark for at, mark in enumerate(renamed) if mark not in renamed[:at]]


@dataclass(frozen=True)
class Marking:
    """A marking reads and writes the answers of one kind of task, with each name spelled as its class is."""

    kind: TaskKind
    file: LabelsFile
    classes: Classes

    def names(self, record: Record) -> list[str]:
        """Return the names of the classes in a record's label."""
        return [] if is_blank(record[LABEL]) else list(map(self.classes.spell, self.kind.names_in(record[LABEL])))

    def present_names(self, labels: Iterable[Any]) -> list[str]:
        """Return the names that a saved model's labels have on the page, after any renames and merges."""
        names = set(map(self.classes.spell, labels))
        for old, new in self.classes.lasting_renames():
            names = {new if name == old else name for name in names}
        return sorted(names)

    def status(self, record: Record) -> str:
        """Say whether an answered record is labelled, was skipped, or has no class that fits."""
        if self.names(record):
            return LABELLED
        return SKIPPED if is_blank(record[LABEL]) and record.get(STATUS) != NONE_FITS else NONE_FITS

    def marks(self, record: Record) -> list[Mark]:
        """Return the marks with which the page shows a record's label."""
        if self.kind.has_spans and not is_blank(record[LABEL]):
            return self.check(record[LABEL], record)
        return [{LABEL: name} for name in self.names(record)]

    def label(self, marks: list[Mark]) -> Any:
        """Give the label that the file holds for these marks."""
        if self.kind.has_spans:
            return marks
        names = sorted({mark[LABEL] for mark in marks})
        return next(iter(names), None) if self.kind.single_label else names

    def check(self, label: Any, record: Record) -> Any:
        """Refuse a label that is not of this kind of task, and give it in the file's own form."""
        if self.kind.has_spans:
            spans = checked_spans(self.file.text_of(record)[0], label, "The answer")
            return [span._replace(label=self.classes.spell(span.label))._asdict() for span in spans]
        names = [label] if self.kind.single_label else as_several(label)
        if not all(isinstance(name, str) for name in names):
            raise ValueError("A label must be the name of a class.")
        return self.label([{LABEL: self.classes.spell(name)} for name in names])

    def say_marks(self, marks: list[Mark], record: Record) -> str:
        """Put some marks of a record's text into words."""
        if not self.kind.has_spans:
            return ", ".join(mark[LABEL] for mark in marks)
        text = self.file.text_of(record)[0]
        return ", ".join(f"{shorten(text[m['start'] : m['end']], SAID_CHARACTERS)} as {m[LABEL]}" for m in marks)

    def say(self, record: Record) -> str:
        """Put a record's answer into words."""
        return self.say_marks(self.marks(record), record) or self.status(record)
