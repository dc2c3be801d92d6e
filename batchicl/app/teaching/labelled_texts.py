"""Texts whose labels are known, as a student learns from them: checked, and with the copies of each text merged."""

import re
import warnings
from collections.abc import Collection, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any

import numpy as np

from batchicl.app.teaching.regression import TrainingRows
from batchicl.app.teaching.student_predictor import bare_spec
from batchicl.prediction.passages import PassageSelector
from batchicl.saved.folder import bare_task
from batchicl.task.classes import respell
from batchicl.task.defaults import infer_from_labels
from batchicl.task.inputs import MAX_CLASSES, as_list, as_several, format_list, is_missing, paired_lists, type_name
from batchicl.task.kinds import LABELLING
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import label_key, shorten
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils.feature_cache import FeatureCache
from batchicl.utils.hashing import row_digest, text_number

# A student learns from at most this many labelled rows. docs/app/student-reference.md has their time and memory.
MAX_ROWS = 1_000_000
# It needs this many distinct texts, so that some can be held out. It is a rough choice.
MIN_ROWS = 20


@dataclass(frozen=True, eq=False)
class LabelledTexts:
    """Any number of labelled texts up to `MAX_ROWS`, in the caller's order."""

    task: Task
    """The task has the kind, the fields and the classes, and no examples."""
    texts: list[Fields]
    """The texts are as a person would see them, without markup."""
    members: list[tuple[int, ...]]
    """Each text belongs to the classes with these indices."""
    digests: np.ndarray
    """The digests [texts, 2] are each text's `row_digest` as a number: as it was given, and without its markup."""

    @classmethod
    def parse(cls, texts: Any, labels: Any, spec: TaskSpec | None = None) -> "LabelledTexts":
        """Check a caller's texts and labels, which define the task. A row with no label is skipped."""
        texts, labels, has_label = _with_label_marks(_within_limit(texts, "texts"), _within_limit(labels, "labels"))
        texts = list(compress(texts, has_label))
        check_enough(len(texts))
        with _numbering_as_given(has_label):
            _check_are_classes(*infer_from_labels(texts, labels, spec or TaskSpec())[1:])
            task = Task.parse(texts, labels, spec)
        labelled = cls._of(task, task.texts, task.members)
        check_enough(labelled.distinct)
        return labelled

    @classmethod
    def for_task(cls, task: Task, texts: Any, labels: Any) -> tuple["LabelledTexts", list[Any]]:
        """Check texts and labels against a task. Return the rows that have a label, and the texts of the others."""
        texts, labels, has_label = _with_label_marks(texts, labels)
        check_row_count(sum(has_label))
        with _numbering_as_given(has_label):
            read, labels = task.paired(list(compress(texts, has_label)), labels)
            members = _members(labels, task)
        unlabelled = [text for text, is_labelled in zip(texts, has_label, strict=True) if not is_labelled]
        return cls._of(task, read, members), unlabelled

    @classmethod
    def _of(cls, task: Task, texts: list[Fields], members: Sequence[tuple[int, ...]]) -> "LabelledTexts":
        shown = list(map(task.shown, texts))
        digests = np.fromiter(map(_digests_of, texts, shown), np.dtype((np.uint64, 2)), len(texts))
        labelled = cls(bare_task(bare_spec(task)), shown, list(members), digests)
        has_text = np.fromiter((any(map(str.strip, text)) for text in shown), bool, len(shown))
        if not has_text.all():
            warnings.warn(f"Leaving out {(~has_text).sum():,} labelled rows that have no text.", stacklevel=4)
        return labelled._where(has_text)

    @property
    def distinct(self) -> int:
        """This many of the texts differ in more than case, spacing and the order of their fields."""
        return len(np.unique(self.digests[:, 1]))

    def has(self, texts: Sequence[Fields]) -> np.ndarray:
        """Mark those of some other texts [texts] that are among these."""
        return np.isin(_as_numbers(list(map(row_digest, texts))), self.digests)

    def without(self, texts: Collection[Fields]) -> "LabelledTexts":
        """Return the rows that are no copy of any of these texts."""
        digests = _as_numbers([row_digest(self.task.shown(text)) for text in texts])
        return self._where(~np.isin(self.digests[:, 1], digests))

    def training_rows(self, passages: PassageSelector) -> TrainingRows:
        """Return one row for each distinct text, in an order that is as good as random and depends on content alone.

        A row's target is the mean of its copies' labels. Its weight grows only with the logarithm of their number, or
        one automatic notice could outweigh the rest of a file.
        """
        messages = [_message_of(text, passages) for text in self.texts]
        numbers = np.fromiter(map(text_number, messages), np.uint64, len(messages))
        _, first_rows, places, copies = np.unique(numbers, return_index=True, return_inverse=True, return_counts=True)
        texts = [messages[row] for row in first_rows.tolist()]
        for row in np.flatnonzero(copies[places] > 1).tolist():  # whichever copy came first, the same one is kept
            texts[places[row]] = min(texts[places[row]], messages[row])

        votes = np.zeros((len(texts), len(self.task.classes)), np.float32)
        label_counts = np.fromiter(map(len, self.members), int, len(self.members))
        classes = np.fromiter((index for indices in self.members for index in indices), int)
        np.add.at(votes, (places.repeat(label_counts), classes), 1)
        votes /= copies[:, None]
        copies = copies / copies.min(initial=MAX_ROWS)  # so that a file that is given twice teaches what it does once
        return TrainingRows.of(texts, votes, weights=1 + np.log(copies), copies=copies)

    def _where(self, is_kept: np.ndarray) -> "LabelledTexts":
        texts = list(compress(self.texts, is_kept))
        return LabelledTexts(self.task, texts, list(compress(self.members, is_kept)), self.digests[is_kept])


def check_row_count(count: int) -> None:
    """Refuse more labelled rows than a student takes."""
    if count > MAX_ROWS:
        raise ValueError(f"A student learns from up to {MAX_ROWS:,} labelled rows, and there are more. Use a sample.")


def check_enough(count: int) -> None:
    """Refuse fewer distinct labelled texts than a student needs."""
    if count < MIN_ROWS:
        raise ValueError(
            f"A student needs at least {MIN_ROWS} distinct labelled texts, and there are {count}. With so few, fit a "
            "model on them as its examples, and distill that."
        )


def _within_limit(values: Any, name: str) -> Any:
    """Return a caller's rows, and refuse too many of them before they are read. An iterator becomes a list."""
    if getattr(values, "shape", ()):  # a sparse matrix has no length
        count = values.shape[0]
    else:
        if isinstance(values, Iterator):
            values = islice(values, MAX_ROWS + 1)
        if not isinstance(values, Sized):
            values = as_list(values, name)
        count = len(values)
    check_row_count(count)
    return values


def _with_label_marks(texts: Any, labels: Any) -> tuple[list[Any], Any, list[bool]]:
    """Return all the texts, the labels that are not missing, and whether each text has one."""
    texts, rows = paired_lists(texts, labels)
    has_label = [not (is_missing(label) or (isinstance(label, str) and not label.strip())) for label in rows]
    is_table = getattr(labels, "ndim", 1) == 2
    if is_table and all(has_label):  # its columns' titles may be the classes
        return texts, labels, has_label
    return texts, list(compress(rows, has_label)), has_label


@contextmanager
def _numbering_as_given(has_label: list[bool]) -> Iterator[None]:
    """Make an error about one of the labelled rows name it by its place among all rows."""
    try:
        yield
    except ValueError as error:
        rows = np.flatnonzero(has_label)
        error.args = (re.sub(r"^(texts|labels)\[(\d+)\]", lambda at: f"{at[1]}[{rows[int(at[2])]}]", str(error)),)
        raise


def _check_are_classes(labels: list[Any], spec: TaskSpec) -> None:
    """Refuse labels that are no classes, or too many classes, before their spellings are compared."""
    if spec.kind not in (None, *LABELLING):
        raise ValueError(f"A student learns one label or several for each text, and these labels are for {spec.kind}.")
    names = {str(name) for label in labels for name in as_several(label)}
    count = len(set(map(label_key, names))) if len(names) > MAX_CLASSES else len(names)
    if count > MAX_CLASSES:
        raise ValueError(
            f"A student takes up to {MAX_CLASSES} classes, not {count:,}. Check that these are the labels, or merge "
            "classes."
        )


def _members(labels: list[Any], task: Task) -> list[tuple[int, ...]]:
    """Return the indices of each row's classes, and refuse labels that are not among the task's."""
    index_of = {label: index for index, label in enumerate(task.classes)}
    rows = list(map(as_several, respell(labels, task.classes, task.classes)))
    names = (name for row in rows for name in row)
    unknown = {repr(shorten(name)) for name in names if type_name(name) is None or name not in index_of}
    if unknown:
        raise ValueError(
            f"The labels {format_list(sorted(unknown))} are not among the model's classes "
            f"({format_list(list(map(repr, task.classes)))}). Add examples of them to the model, or clear those labels."
        )
    return [tuple(sorted({index_of[name] for name in row})) for row in rows]


def _digests_of(text: Fields, shown: Fields) -> tuple[int, int]:
    as_given = int(row_digest(text), 16)
    return as_given, (as_given if shown == text else int(row_digest(shown), 16))


def _as_numbers(digests: list[str]) -> np.ndarray:
    return np.array([int(digest, 16) for digest in digests], np.uint64)


def _message_of(text: Fields, passages: PassageSelector) -> Fields:
    """Return a text without its greeting and footer, as the student will read it. One of several parts stays whole."""
    has_lines = any("\n" in value for value in text)
    if not has_lines or passages.splitter.is_long(text):
        return text
    parts = passages.select([passages.splitter.split(text)], FeatureCache()).parts
    return parts[0] if len(parts) == 1 else text
