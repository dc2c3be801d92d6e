"""All that differs between kinds of task."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from batchicl.task.inputs import MAX_FIELD_CHARACTERS, Label, as_several
from batchicl.task.options import Kind, TaskOptions
from batchicl.task.prior import Prior
from batchicl.task.spans import Span
from batchicl.task.structured import Schema
from batchicl.task.template import Fields


class EncodedLabels(NamedTuple):
    """The examples' labels, checked."""

    labels: list[Any]
    """As a task keeps them."""
    answers: list[str]
    """As prompts show them."""
    classes: tuple[Label, ...] = ()
    wordings: tuple[str, ...] = ()
    members: Sequence[tuple[int, ...]] = ()
    """For each example, the indices of its labels among the classes."""
    schema: Schema | None = None
    spans: Sequence[tuple[Span, ...]] = ()
    """For each example, with the index of a class as each one's label."""


class TaskKind(ABC):
    """Other code asks a kind what it has and does, and never for its name."""

    name: ClassVar[Kind]
    instruction: ClassVar[str]
    answer_title: ClassVar[str]
    """In the default template."""
    aggregator: ClassVar[str] = "reader"
    """What "auto" stands for."""
    method: ClassVar[str] = "predict"
    """The method of `AutoBatchICL`, the command and the server's route that answer."""
    has_classes: ClassVar[bool] = True
    """Whether answers are chosen from a fixed list."""
    has_spans: ClassVar[bool] = False
    """If so, texts are kept just as they are given, since offsets count in them."""
    generates: ClassVar[bool] = False
    pipeline: ClassVar[str] = "text-classification"
    """The Hub's name for it."""
    max_characters: ClassVar[int] = MAX_FIELD_CHARACTERS
    """In a field that is read whole."""
    single_label: ClassVar[bool] = False
    multilabel: ClassVar[bool] = False
    prompt_cost: ClassVar[int] = 1
    """How many times the usual memory a prompt takes."""
    max_held_out: ClassVar[int] = 500
    """The most rows that judge a training run."""

    def __repr__(self) -> str:
        return self.name

    def recognises(self, labels: list[Any], options: TaskOptions) -> bool:
        """Whether the form of the labels shows that they are of this kind."""
        return False

    def checked_options(self, options: TaskOptions) -> TaskOptions:
        if options.schema is not None:
            raise ValueError("schema= is for kind='generation'.")
        return options

    def check_extras(self, given: Sequence[str], prior: Prior | None) -> None:
        """Refuses those of `descriptions`, `off_topic`, `prior` and `unlabelled` that it has no use for."""
        return

    def aligned(self, texts: Sequence[Fields], labels: list[Any]) -> list[Any]:
        """Labels that refer to their texts, checked against those."""
        return labels

    def names_in(self, label: Any) -> list[Any]:
        """The classes that one example's label names."""
        return as_several(label)

    @abstractmethod
    def encode(self, labels: list[Any], options: TaskOptions, new_classes: Collection[Any] | None) -> EncodedLabels:
        """`new_classes` is as in `Task`."""

    def further_labels(self, labels: Any, classes: Sequence[Label]) -> Any:
        """Labels for a task that has its classes already, as `add_examples` and `calibrate` get them."""
        return labels

    def kept_form(self, label: Any) -> Any:
        """A label from a file or a save, as a task keeps it."""
        return label

    def stratum(self, label: Any) -> Any:
        """The group within which rows are drawn and held out."""
        return None


def indicator_matrix(labels: Sequence[Iterable[Any]], classes: Sequence[Any]) -> np.ndarray:
    """[texts, classes] Boolean, from each text's labels. A label that is no class is ignored."""
    column_of, matrix = (
        {label: column for column, label in enumerate(classes)},
        np.zeros((len(labels), len(classes)), bool),
    )
    for row, given in zip(matrix, labels, strict=True):
        row[[column_of[label] for label in given if label in column_of]] = True
    return matrix
