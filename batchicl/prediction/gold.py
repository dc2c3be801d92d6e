"""The labelled rows on which fitted models are scored, without those that any of the models has learned from."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchicl.prediction.class_names import ClassNames
from batchicl.prediction.seen_texts import SeenTexts
from batchicl.task.inputs import as_several, as_text, check_labels, format_list, is_missing
from batchicl.task.kinds import TaskKind
from batchicl.task.markup import without_markup
from batchicl.task.span_counting import recount
from batchicl.task.spelling import compose, shorten, tidy
from batchicl.task.structured import as_answer, as_objects
from batchicl.task.task import Task, text_key
from batchicl.task.template import Fields

Items = frozenset[tuple[Any, ...]]
"""An answer is a set of items. Each is `(class,)`, `(start, end, class)` for a span, or `(generated answer,)`."""

_LEFT_OUT = {
    "learned": "that a model learned from",
    "picked": "picked as worth labelling, and not at random",
    "blank": "with no label or no text",
}


class Candidate(NamedTuple):
    """A candidate is what must be known of a model to choose the rows that can judge it. It needs no LM."""

    task: Task
    known_rows: Collection[str]
    """These are the digests of the texts that the model learned from. Those of the task itself may be missing."""


@dataclass(frozen=True)
class GoldRows:
    """Gold rows are labelled texts that are new to all the candidates, so that each is scored on the same rows."""

    candidates: Mapping[str, Candidate]
    task: Task
    """The texts have the fields of this candidate's task."""
    texts: list[Fields]
    wanted: list[Items]
    """Each text has this right answer."""
    places: list[str]
    """The places name the rows as the user knows them."""
    copy_groups: np.ndarray
    """Each row has a number here, which it shares with the copies of its text. The numbers count from 0."""
    class_names: ClassNames
    left_out: dict[str, int]
    """This counts the other rows by the reason: "learned", "picked" or "blank"."""

    @classmethod
    def read(
        cls,
        candidates: Mapping[str, Candidate],
        texts: Any,
        labels: Any,
        places: Sequence[str] = (),
        left_out: Mapping[str, int] | None = None,
    ) -> "GoldRows":
        """Check a user's labelled texts, and keep those that can judge all the candidates.

        A file's reader gives the rows' `places`, and counts the rows that it has `left_out` already.
        """
        task = reading_task(candidates)
        index = getattr(texts, "index", None) if hasattr(texts, "iloc") else None
        texts, labels = task.paired(texts, labels)
        places = places or [f"index {name}" for name in (range(len(texts)) if index is None else index)]
        labelled = [row for row, label in enumerate(labels) if not _is_blank(label) and any(map(str.strip, texts[row]))]
        labels = _checked_labels(task, texts, labels, labelled)

        learned = _find_learned(candidates, task, {texts[row] for row in labelled})
        kept = [row for row in labelled if texts[row] not in learned]
        counts = Counter(left_out) + Counter(learned=len(labelled) - len(kept), blank=len(texts) - len(labelled))
        if not kept:
            reasons = f": there are {_list_reasons(counts)}" if counts else ""
            raise ValueError(f"No row is left to score{reasons}. Give labelled rows that are new to the model.")

        gold_labels = [] if task.kind.generates else [name for row in kept for name in task.kind.names_in(labels[row])]
        class_names = ClassNames([candidate.task.classes for candidate in candidates.values()], gold_labels)
        _, copy_groups = np.unique([text_key(task.shown(texts[row])) for row in kept], return_inverse=True)
        gold = cls(
            candidates=candidates,
            task=task,
            texts=[texts[row] for row in kept],
            wanted=[as_items(labels[row], task, class_names) for row in kept],
            places=[places[row] for row in kept],
            copy_groups=copy_groups,
            class_names=class_names,
            left_out=dict(counts),
        )
        gold.check_classes()
        return gold

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def kind(self) -> TaskKind:
        """The kind of task is the same for all the candidates."""
        return self.task.kind

    @property
    def measure(self) -> str:
        """The measure is the name of the score for this kind of task."""
        if self.kind.generates:
            return "exact match"
        return "accuracy" if self.kind.single_label else "F1"

    def texts_for(self, task: Task) -> list[Fields]:
        """Return the texts with the fields that a candidate's task takes."""
        places = _field_places(task, self.task)
        return [tuple(text[at] for at in places) for text in self.texts]

    def class_sizes(self) -> Counter[str]:
        """Count each class's rows or spans. Generation has no classes."""
        return Counter(() if self.kind.generates else (item[-1] for items in self.wanted for item in items))

    def classes_of(self, task: Task) -> set[str]:
        """Return the names of a candidate's classes."""
        return {self.class_names[label] for label in task.classes}

    def check_classes(self) -> None:
        """Refuse labels of which a model knows none, since they are for another task or from the wrong column."""
        if self.kind.generates:
            return
        sizes = self.class_sizes()
        if not sizes:
            raise ValueError("Every row to score has an empty list as its label, so there is no F1 to measure.")
        for name, (task, _) in self.candidates.items():
            if self.classes_of(task).isdisjoint(sizes):
                raise ValueError(
                    f"None of the labels ({_quoted(sizes)}) is a class of {name} ({_quoted(self.classes_of(task))}). "
                    "Check that these are the labels, and that they are for this model's task."
                )

    def notes(self) -> list[str]:
        """Return sentences on the rows that were left out, and on labels that a model cannot give."""
        notes = []
        if self.left_out:
            total = len(self) + sum(self.left_out.values())
            notes.append(f"Scoring {len(self):,} of {total:,} rows. That leaves out {_list_reasons(self.left_out)}.")
        sizes = self.class_sizes()
        for name, (task, known_rows) in self.candidates.items():
            if unknown := sizes.keys() - self.classes_of(task):
                rows = sum(any(item[-1] in unknown for item in items) for items in self.wanted)
                notes.append(
                    f"There is no class in {name} for {_quoted(unknown)}, which counts against it on {rows:,} of "
                    "the rows."
                )
            if not (len(task) or known_rows):
                notes.append(f"There is no record in {name} of the texts that it learned from, so none is left out.")
        return notes


def reading_task(candidates: Mapping[str, Candidate]) -> Task:
    """Return the task by which to read the gold rows: the last that has the most fields. Refuse unlike tasks."""
    tasks = {name: candidate.task for name, candidate in candidates.items()}
    kinds = {name: f"{task.kind} as JSON" if task.schema else str(task.kind) for name, task in tasks.items()}
    if len(set(kinds.values())) > 1:
        listed = ", and ".join(f"{name} is for {kind}" for name, kind in kinds.items())
        raise ValueError(f"Only models for one kind of task can be compared, but {listed}.")
    widest = max(reversed(tasks.values()), key=lambda task: len(task.template.fields))
    for task in tasks.values():
        _field_places(task, widest)
    return widest


def as_items(answer: Any, task: Task, class_names: ClassNames) -> Items:
    """Convert a checked label, or a model's answer, to the items that are compared."""
    if task.kind.has_spans:
        return frozenset((span["start"], span["end"], class_names[span["label"]]) for span in answer)
    if not task.kind.generates:
        return frozenset((class_names[label],) for label in as_several(answer))
    if task.schema is None:
        return frozenset([(compose(tidy(as_text(answer))),)])
    # Neither the order of an object's keys counts, nor whether a whole number is written as a float.
    value = json.loads(json.dumps(as_answer(as_objects([answer])[0])), parse_float=_as_number)
    return frozenset([(compose(json.dumps(value, sort_keys=True, ensure_ascii=False)),)])


def _as_number(written: str) -> int | float:
    number = float(written)
    return int(number) if number.is_integer() else number


def _is_blank(label: Any) -> bool:
    return is_missing(label) or (isinstance(label, str) and not label.strip())


def _checked_labels(task: Task, texts: list[Fields], labels: list[Any], labelled: list[int]) -> list[Any]:
    """Check the form of the labels in the `labelled` rows, and return all labels, with any spans aligned."""
    if task.kind.has_spans:
        spans: list[Any] = [[] for _ in labels]
        for row in labelled:
            spans[row] = labels[row]
        return task.kind.aligned(texts, recount([text[0] for text in texts], spans, "labels"))
    for row in labelled:
        try:
            if task.schema is not None:
                as_objects([labels[row]])
            else:
                check_labels(as_several(labels[row]) if task.kind.multilabel else [labels[row]])
        except ValueError as error:
            raise type(error)(str(error).replace("labels[0]", f"labels[{row}]")) from error
    return labels


def _find_learned(candidates: Mapping[str, Candidate], read_by: Task, texts: set[Fields]) -> set[Fields]:
    """Return the texts that any candidate learned from, whatever their case, spacing and markup."""
    learned = set()
    for task, known_rows in candidates.values():
        seen = SeenTexts(task, known_rows)
        places = _field_places(task, read_by)
        for text in texts:
            own = tuple(text[at] for at in places)
            if any(form in seen for form in {own, without_markup(own)}):
                learned.add(text)
    return learned


def _field_places(task: Task, read_by: Task) -> list[int]:
    """Return where each of a task's fields is in texts that were read for another: by name, by column, or in order."""
    fields = task.template.fields
    available = read_by.template.fields
    if set(fields) <= set(available):
        return [available.index(name) for name in fields]
    if task.spec.columns and set(task.spec.columns) <= set(available):
        return [available.index(name) for name in task.spec.columns]
    if len(fields) == len(available):
        return list(range(len(fields)))
    raise ValueError(
        f"One model reads the fields {list(available)}, and another {list(fields)}, which are not among them. "
        "Score each model by itself."
    )


def _list_reasons(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{counts[reason]:,} {wording}" for reason, wording in _LEFT_OUT.items() if reason in counts)


def _quoted(names: Collection[str]) -> str:
    return format_list([repr(shorten(name)) for name in sorted(names)])
