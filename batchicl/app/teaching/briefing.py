"""What a teacher is, and what one that can be briefed is told about the task and about each text."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from batchicl.task.task import Task
from batchicl.task.template import Fields

Answer = tuple[int, ...] | None
"""An answer holds the indices of a text's classes. It is None if no class fits, or if the teacher gave no answer.

With one label for each text, the tuple has one index. With several, it is empty for a text that has none of them."""

TeacherFunction = Callable[[list[Any]], Sequence[Any]]
"""Any function can teach that takes a list of texts, and returns a label or None for each."""


@dataclass(frozen=True)
class Brief:
    """A brief describes a task to a teacher. It is the same for every text."""

    instruction: str
    fields: tuple[str, ...]
    """These are the names of a text's fields."""
    classes: tuple[Any, ...]
    wordings: tuple[str, ...]
    """Each class goes by this name in prompts."""
    descriptions: Mapping[Any, str]
    """Some or all of the classes have a description, which may be a long guideline."""
    multilabel: bool

    @classmethod
    def of(cls, task: Task) -> "Brief":
        """Return the brief for a task with classes."""
        fields = task.template.fields
        return cls(task.instruction, fields, task.classes, task.wordings, task.descriptions, task.kind.multilabel)


class Question(NamedTuple):
    """A question is a text to label, with the person's examples that are most like it."""

    text: Fields
    examples: Sequence[tuple[Fields, tuple[int, ...]]] = ()
    """Each example is a text with the indices of its classes. The nearest comes first, and none is the text itself."""


@runtime_checkable
class BriefedTeacher(Protocol):
    """A briefed teacher takes the task and the nearest examples, where a plain function gets only the texts."""

    reads_examples: bool
    """If false, the questions need no examples, which spares the search for the nearest."""

    @property
    def name(self) -> str:
        """The name is recorded as the source of this teacher's labels. It is saved, so it holds no address or key."""

    def announce(self, brief: Brief, candidates: Sequence[Question], calls: int) -> str:
        """Return a sentence on what will be sent where, if up to `calls` of these `candidates` are asked about.

        This is called once, before any text is sent, and must send nothing itself.
        """

    def one_warning(self) -> AbstractContextManager[Any]:
        """Return a context at whose end the teacher warns, once, of all the texts that got no usable answer."""

    def ask(self, brief: Brief, questions: Sequence[Question]) -> list[Answer]:
        """Return an answer for each question. Raise an `OSError` if the teacher cannot be reached at all."""
